"""Inferring the columns and the task, and refusing implausible examples."""

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith import InputError
from support.reading import answers, as_csv, as_jsonl, dataset, dry_run, inputs, warned, warnings
from support.samples import write


def table(cells, header="label"):
    return [{"text": f"This is row {number}.", header: cell} for number, cell in enumerate(cells)]


def labels(found):
    return [example.get("label", example.get("labels")) for example in found["examples"]]


CODES = [100 * group + n for group in range(1, 6) for n in range(1, 7)]


@pytest.mark.parametrize(
    ("header", "cells", "tasks"),
    [
        ("language", [*range(30)] * 3, "classify"),
        ("user_age", [*range(30)] * 3, "regress"),
        ("price", [*range(500, 2000, 100)] * 2, "regress"),
        ("rating", [*range(101)] * 2, "regress"),
        ("rating", [1, 2, 3, 4, 5] * 9, "classify"),
        ("rating", ["5", "2", "3,5", "4,5"] * 9, "regress"),
        ("label", [*range(0, 116, 2)] * 3, "classify"),
        ("label", [*range(100, 115)] * 3, "classify"),
        ("label", CODES * 3, "classify regress"),
        ("label", [*range(18, 80)] * 3, "classify regress"),
        ("helpful", [*range(101)] * 2, "classify regress"),
        ("label", ["5", "2", "3,5", "4,5"] * 9, "multilabel regress"),
        ("label", ["4,27", "27", "3", "3,15", "15"] * 9, "multilabel"),
        ("label", ["1E+00", "0E+00"] * 9, "classify"),
        ("labels", ["5", "2", "3,5", "4,5"] * 9, "multilabel"),
        ("label", ["1", "2", "1,2", "0,1,2", "0,2,3"] * 9, "multilabel"),
        ("label", ["faq#price", "faq#refund", "order#price", "order#refund"], "multilabel classify"),
        ("label", ["fare", "flight", "flight#fare", "flight#fare"], "multilabel"),
        ("label", ["Food, Drink & Tobacco", "Food", "Toys"], "multilabel classify"),
        ("labels", ["billing", "billing, late delivery", "account"], "multilabel"),
        ("label", ["a", "b"] * 100 + ["a,b"] * 6, "multilabel"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_the_task_is_sure_or_is_a_question(caplog, header, cells, tasks):
    rows = table(cells, header)
    if " " in tasks:
        assert answers(dry_run, rows) == [{"task": task} for task in tasks.split()]
        assert [dry_run(rows, task)["task"] for task in tasks.split()] == tasks.split()
    else:
        assert dry_run(rows)["task"] == tasks
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200", "$950", "-$3"], [1200, 950, -3]),
        (["25,99 €", "3 €"], [25.99, 3]),
        (["17,0%", "4,5%"], [17, 4.5]),
        (["1.200", "12,5"], [1200, 12.5]),
        (["1,200", "12.5"], [1200, 12.5]),
        (["1.200", "12.5"], [1.2, 12.5]),
        (["1 200,5", "1.000.000"], [1200.5, 1e6]),
        (["−1.31", "2.5"], [-1.31, 2.5]),
        (["4,05", "3,5"], [4.05, 3.5]),
        (["1.915 €", "650 €"], [1915, 650]),
        (["1,200", "900"], [1200, 900]),
        ([1.915, 650], [1.915, 650]),
        (["3.800", "5.000"], [3.8, 5]),
    ],
    ids=ascii,
)
def test_amounts_with_units_and_separators_are_parsed(cells, values):
    found = dry_run(table(cells))
    assert (found["task"], labels(found)) == ("regress", values)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_round_trip_in_every_locale(cents, marks):
    cells = [f"{number / 100:,.2f}".translate(str.maketrans(",.", marks)) for number in cents]
    assert [label for _, label in dataset(table(cells), "regress").examples] == [number / 100 for number in cents]


def test_a_mark_that_may_be_decimal_is_a_question():
    rows = table(["1.915", "2.250"], "price")
    assert answers(dry_run, rows) == [{"decimal": "."}, {"decimal": ","}]
    assert [labels(dry_run(rows, decimal=mark)) for mark in ".,"] == [[1.915, 2.25], [1915, 2250]]


@pytest.mark.parametrize(
    ("cells", "odd", "task"),
    [([0, 1], "0.5", "regress"), (["pos", "neg"], "pos,neg", "multilabel")],
)
def test_one_odd_cell_that_would_change_the_task_is_an_error(cells, odd, task):
    rows = table([*cells * 1500, odd, *cells])
    with pytest.raises(InputError, match=rf"(?s)row 3001: .* 1 .*3,003 .*'{odd}'.*task=.{task}"):
        dry_run(rows)
    found = [dry_run(rows, **options) for options in answers(dry_run, rows)]
    assert [(own["task"], own["rows"]) for own in found] == [(task, 3003), ("classify", 3002)]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        *(([0, 1] * 10 + [marker], ["0", "1"]) for marker in ("NA", "n/a", "?", "None", "nan")),
        *((["yes", "no"] * 10 + [marker] * 30, ["no", "yes"]) for marker in ("NULL", "NaN", "#N/A", "\\N")),
        (["none", "mild"] * 10, ["mild", "none"]),
        (["yes", "no"] * 10 + ["-"], ["no", "yes"]),
        ([-1] + [1] * 10, ["-1", "1"]),
        ([-1] + [0, 1] * 10, ["-1", "0", "1"]),
        ([-2, -1, 0, 1, 2] * 10, ["-2", "-1", "0", "1", "2"]),
        (["+", "0"] * 10 + ["-"], ["0", "+", "-"]),
    ],
)
def test_a_missing_label_marker_is_not_a_class(cells, classes):
    found = dry_run(table(cells))
    assert (found["labels"], found["rows"]) == (classes, sum(str(cell) in classes for cell in cells))


@pytest.mark.parametrize(
    ("classes", "marker"), [("012", "-1"), ("123", "-1"), ("ab", "NA"), ("ab", "None"), ("ab", "?")]
)
@pytest.mark.parametrize("count", [1, 30])
def test_a_marker_that_may_be_a_class_is_a_question_however_common_it_is(classes, marker, count):
    rows = table([*classes] * 10 + [marker] * count)
    without, kept = (dry_run(rows, **options) for options in answers(dry_run, rows))
    assert (without["labels"], without["rows"]) == ([*classes], 10 * len(classes))
    assert (set(kept["labels"]), kept["rows"]) == ({*classes, marker}, len(rows))


@pytest.mark.parametrize(
    ("cells", "named"), [([2, 0, -1], ["c", "a"]), ([1, 3], ["a", "c"]), (["0,2", "1"], [["a", "c"], ["b"]])]
)
def test_numbered_classes_take_their_names(cells, named):
    assert labels(dry_run(table(cells), labels=["a", "b", "c"])) == named


def test_a_label_that_first_appears_late_is_the_label(tmp_path, caplog):
    rows = [
        {"text": f"Row {n}.", "source": "ab"[n % 2]} | ({"label": "xy"[n % 2]} if n >= 200 else {})
        for n in range(230)
    ]
    for data in (write(tmp_path / "a.jsonl", as_jsonl(rows)), rows, pandas.DataFrame(rows)):
        found = dry_run(data)
        assert (found["labels"], found["rows"]) == (["x", "y"], 30)
    assert warned(caplog, "200 rows", "line 1")


def test_a_column_that_is_partly_filled_may_be_the_label():
    rows = [
        {"review": f"This is row {n}.", "mood": ["up", "down", "", "", ""][n % 5], "source": "ab"[n % 2]}
        for n in range(100)
    ]
    assert answers(dry_run, rows) == [{"label_column": "mood"}, {"label_column": "source"}]


def test_a_command_that_may_read_one_or_two_texts_asks(tmp_path):
    path = write(tmp_path / "a.csv", "query,text,label\nwhere is it,It is past the shops.,1\n")
    assert dry_run(path)["examples"][0]["pair"] == "It is past the shops."
    assert [options["text_column"] for options in answers(inputs, path)] == ["query", "text", ["query", "text"]]


OTHERS = [(f"Where is my card number {n}?", ("lost_card", "new_pin")[n % 2]) for n in range(300)]


@pytest.mark.parametrize(
    "rows",
    [
        [("What is my credit score?", "credit_score"), *OTHERS[:99], ("And mine?", "credit_score")],
        [("他们分手以后再也没有见过面。", "情感"), *((f"第{n}场比赛打得很好。", "体育") for n in range(9))],
    ],
    ids=range(2),
)
def test_a_class_named_like_a_column_is_not_a_header(tmp_path, rows):
    assert dry_run(write(tmp_path / "a.csv", as_csv(rows)))["rows"] == len(rows)


def test_a_short_first_row_with_a_rare_class_is_a_question(tmp_path):
    path = write(tmp_path / "a.csv", as_csv([("my rating", "credit_score"), *OTHERS]))
    assert [dry_run(path, **options)["rows"] for options in answers(dry_run, path)] == [300, 301]


def test_a_repeated_header_in_another_case_is_skipped(tmp_path):
    rows = [("text", "label"), *OTHERS[:4], ("Text", " LABEL"), *OTHERS[4:8]]
    assert dry_run(write(tmp_path / "a.csv", as_csv(rows)))["labels"] == ["lost_card", "new_pin"]


STRAY = 'text,label\nFine.,up\nAwful.,down\n"Best ever,up\nIt broke.,down\nA screen of 15",up\n'


@pytest.mark.parametrize(
    ("content", "line"), [(STRAY, 4), ('id,text\n1,"Best ever\n2,A screen of 15"\n3,Fine\n', 2)]
)
def test_rows_between_stray_quotes_are_refused_without_labels_too(tmp_path, content, line):
    with pytest.raises(InputError, match=f"line {line}: a quote"):
        inputs(write(tmp_path / "a.csv", content))


NUMBERED = "".join(f"{n}\tword{n}\t{'O' if n % 2 else 'B-X'}\n" for n in range(1, 12))
SPANS = [{"text": f"Marta left on day {n}.", "label": [[0, 4, "PER"]]} for n in range(9)]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.conll", NUMBERED, {"text_column": 1}, "row numbers.*text_column="),
        ("a.conll", NUMBERED, {"text_column": 3, "label_column": 2}, "tags.*'O B-X.*text_column="),
        ("a.conll", "Omar B-PER\nleft O\n. O\n" * 9, {}, "27 words.*format=.conll"),
        ("a.conll", "Omar B-PER\n\nleft O\n\n" * 9, {}, "one word"),
        ("a.csv", "text,label\nOmar has left,B-PER O O\n", {"task": "classify"}, "'B-PER O O'.*task=.tag"),
        (
            "a.csv",
            as_csv([("text", "label"), *((t, f"It is {t[:-1]}.") for t, _ in OTHERS)]),
            {},
            "(?s)sentences.*text_column=.*label_column=",
        ),
        ("a.csv", as_csv([("text", "label"), *((n, n % 2) for n in range(9))]), {}, "numbers.*'0'.*text_column="),
        ("a.csv", STRAY, {}, "line 4: .*quote.* 2 lines"),
        ("a.jsonl", as_jsonl(SPANS), {}, "inside a word.*'Mart'"),
        ("a.jsonl", as_jsonl([{"text": "Omar left", "label": [[1, 5, "PER"]]}] * 9), {}, "'mar'"),
        ("a.jsonl", as_jsonl([{"text": "Omar left", "label": [[0, 4, "Omar", "PER"]]}] * 9), {}, "its own text"),
        ("a.jsonl", as_jsonl([{"tokens": ["Omar", "left"], "spans": [[0, 1, "PER"]]}] * 9), {}, "count words"),
        (
            "a.csv",
            as_csv([("text", "user"), *((t, f"u{n}") for n, (t, _) in enumerate(OTHERS))]),
            {},
            "(?s)never repeat.*'u0'.*task=.classify",
        ),
        ("a.jsonl", as_jsonl([{"text": "他去了北京大学", "label": [[3, 6, "ORG"]]}] * 9), {}, "inside a word"),
        (
            "a.jsonl",
            '{"text": "Omar left", "spans": [{"start": 1, "end": 5, "type": "P", "word": "Omar"}]}',
            {},
            "'Omar'.*'mar '",
        ),
        ("a.txt", "I-X\nO\nB-X\nO\n\nO\nB-X\nO\n", {}, "a.txt.*plain text"),
        ("a.txt", "It rained, so we stayed in.\nThen it stopped, and we left.\n", {}, "plain text.*format=.csv"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_implausible_examples_are_an_error(tmp_path, name, content, options, message):
    with pytest.raises(InputError, match=message):
        dry_run(write(tmp_path / name, content), **options)


def test_the_suggested_options_override_the_checks(tmp_path):
    assert dry_run(write(tmp_path / "a.conll", "Omar B-PER\nleft O\n. O\n" * 9), format="conll")["rows"] == 1
    rows = [{"text": text, "label": f"It is {text[:-1]}."} for text, _ in OTHERS]
    assert dry_run(rows, "classify", label_column="label")["rows"] == 300
    quoted = [row | {"label": [{"start": 0, "end": 4, "label": "PER", "text": "Mart"}]} for row in SPANS]
    assert dry_run(quoted)["rows"] == 9


def test_prices_are_not_a_second_text(tmp_path):
    lines = [f"A fine red chair, number {number}.;{number + 20},99 €\n" for number in range(30)]
    found = dry_run(write(tmp_path / "a.csv", "description;price\n" + "".join(lines)))
    assert (found["task"], labels(found)[0]) == ("regress", 20.99)


def test_timestamps_are_neither_text_nor_label(tmp_path):
    lines = [f"{n % 2 * 4},Mon Apr 06 22:{n}:45 PDT 2009,We met at 9:{n} in the old town\n" for n in range(10, 40)]
    found = dry_run(write(tmp_path / "a.csv", "".join(lines)))
    assert found["examples"][0] == {"text": "We met at 9:10 in the old town", "label": "0"}
