from random import Random

import pytest
import transformers

from bertsmith import InputError, train_vocab
from bertsmith.text import learning
from support.commands import spawn
from support.samples import SPECIALS, story, write

HANZI = [chr(0x4E00 + index) for index in range(3000)]


@pytest.fixture(scope="module")
def mixed_text(tmp_path_factory):
    random = Random(0)
    words = ["".join(random.choices("abcdefgh", k=random.randint(2, 9))) for _ in range(6000)]
    units = [*HANZI, *HANZI[:300] * 9, *words]
    random.shuffle(units)
    lines = [" ".join(units[start : start + 20]) for start in range(0, len(units), 20)]
    return write(tmp_path_factory.mktemp("mixed") / "text.txt", "\n".join(lines))


def test_two_processes_learn_identical_files_and_lose_no_character(tmp_path, mixed_text):
    for name in "12":
        done = spawn(
            "vocab", mixed_text, "-o", tmp_path / name, "--vocab-size", 5000, "--json", PYTHONHASHSEED=name
        )
        assert done.json["vocab_size"] == 5000
    for file in ("vocab.txt", "tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "1" / file).read_bytes() == (tmp_path / "2" / file).read_bytes()
    assert set(HANZI) <= set((tmp_path / "1" / "vocab.txt").read_text(encoding="utf-8").split())


def test_a_small_size_keeps_the_commonest_characters_and_reports_coverage(caplog):
    tokenizer = train_vocab(texts=["".join(HANZI), "".join(HANZI[-495:])], vocab_size=500)
    assert set(tokenizer.vocab) == {*SPECIALS, *HANZI[-495:]}
    # 990 of 3,495 characters.
    assert "28.32%" in caplog.text


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("word", ["cat", "[UNK]", "猫", "狗"]),
        ("char", ["c", "##a", "##t", "c", "##a", "##t", "##s", "猫", "狗"]),
        ("wordpiece", ["cat", "cat", "##s", "猫", "狗"]),
    ],
)
def test_each_kind_is_stored_as_a_standard_tokenizer(tmp_path, kind, expected):
    tokenizer = train_vocab(texts=["cat cat is 猫狗 猫狗"], output=tmp_path, kind=kind)
    assert tokenizer.tokenize("Cat cats 猫狗")["tokens"][1:-1] == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).tokenize("Cat cats 猫狗") == expected


def test_cased_keeps_capitals_and_accents():
    assert train_vocab(texts=["Café café"], cased=True).tokenize("Café")["tokens"][1] == "Café"
    assert train_vocab(texts=["Café café"]).tokenize("Café")["tokens"][1] == "cafe"


def test_the_sample_is_bounded_but_reaches_the_end_and_every_character(monkeypatch):
    monkeypatch.setattr(learning, "_SAMPLE_CHARACTERS", 2000)
    sample, character_counts = learning._scan_corpus(["early words"] * 3001 + ["鱻"] + ["late words"] * 3000)
    assert sum(map(len, sample)) <= 2000
    assert sample.count("late words") == pytest.approx(len(sample) / 2, abs=2)
    assert character_counts["鱻"] == 1


@pytest.mark.parametrize(("words", "size"), [(60_000, 2048), (70_000, 4096)])
def test_the_default_size_doubles_at_65_536_words(words, size):
    random = Random(0)
    texts = [" ".join("".join(random.choices("abcdefgh", k=6)) for _ in range(20)) for _ in range(words // 20)]
    assert len(learning.learn_vocabulary(texts, "the text", "wordpiece", None, False).tokens) == size


def test_a_size_that_the_text_cannot_fill_is_reported(caplog):
    assert len(train_vocab(texts=story(3), vocab_size=5000)) < 300
    assert "5,000 tokens" in caplog.text


def test_no_text_is_an_error():
    with pytest.raises(InputError, match="no text"):
        train_vocab(texts=[" ", "\u200b"])
