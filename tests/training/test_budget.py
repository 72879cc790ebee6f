import pytest

from bertsmith import InputError
from bertsmith.training.budget import Budget


def given(**limit):
    return Budget.given(**{"time": None, "tokens": None, "steps": None, "epochs": None} | limit)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90s", 90), ("5m", 300), ("1h30m", 5400), ("1.5H", 5400), ("10 minutes", 600), ("2d", 172_800), (45, 45)],
)
def test_times(typed, seconds):
    assert given(time=typed).time == seconds


@pytest.mark.parametrize("typed", ["3M", "3m", "3,000,000", "3_000k", "3e6", "0.003B", 3e6])
def test_tokens(typed):
    assert given(tokens=typed).tokens == 3_000_000


@pytest.mark.parametrize(
    "limit",
    [
        *({"time": typed} for typed in ("", "0", "-5m", "soon", "1h30", "1,5h", "5ms", "nan", float("inf"))),
        {"tokens": "3 pages"},
        {"steps": 0},
        {"epochs": -1},
        {"time": "5m", "steps": 10},
    ],
    ids=str,
)
def test_mistakes_name_the_option(limit):
    with pytest.raises(InputError, match=f"{next(iter(limit))}="):
        given(**limit)
