"""Inferring the columns and the task, and refusing implausible examples."""

import re

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith import InputError
from bertsmith.data.cells import decimal_marks, parse_number
from support.reading import as_csv, as_jsonl, dry_run, inputs, warned, warnings
from support.samples import write


def table(cells, header="label"):
    return [{"text": f"This is row {number}.", header: cell} for number, cell in enumerate(cells)]


def labels(found):
    return [example.get("label", example.get("labels")) for example in found["examples"]]


CODES = [100 * group + n for group in range(1, 6) for n in range(1, 7)]


@pytest.mark.parametrize(
    ("header", "cells", "task", "warning"),
    [
        ("language", [*range(30)] * 3, "classify", ""),
        ("country", [*range(30)] * 3, "classify", ""),
        ("user_age", [*range(30)] * 3, "regress", ""),
        ("label", [*range(0, 116, 2)] * 3, "classify", "task=.regress"),
        ("label", CODES * 3, "classify", "task=.regress"),
        ("label", [*range(18, 80)] * 3, "regress", "task=.classify"),
        ("weight", CODES * 3, "regress", "task=.classify"),
        ("label", ["faq#price", "faq#refund", "order#price", "order#refund"], "classify", "task=.multilabel"),
        ("label", ["faq", "faq#price", "faq#price"], "classify", "task=.multilabel"),
        ("label", ["fare", "flight", "flight#fare", "flight#fare"], "multilabel", ""),
        ("label", ["Food, Drink & Tobacco", "Food", "Toys"], "classify", "task=.multilabel"),
        ("label", ["joy, fear", "joy"], "multilabel", "task=.classify"),
        ("label", [0, 1] * 50 + ["n/a"], "classify", " 1 .*'n/a'"),
        ("label", ["a", "b"] * 50 + ["NaN"], "classify", " 1 .*'NaN'"),
        ("label", ["1", "2", "1,2", "0,1,2", "0,2,3"] * 9, "multilabel", ""),
        ("label", ["a", "b"] * 100 + ["a,b"] * 6, "multilabel", " 6 .*'a,b'"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_an_ambiguous_task_warns_and_names_the_other_option(caplog, header, cells, task, warning):
    assert dry_run(table(cells, header))["task"] == task
    assert re.search(warning, "".join(warnings(caplog))) and bool(warning) == bool(warnings(caplog))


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
    ],
    ids=ascii,
)
def test_amounts_with_units_and_separators_are_parsed(cells, values):
    found = dry_run(table(cells))
    assert (found["task"], labels(found)) == ("regress", values)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_round_trip_in_every_locale(cents, marks):
    cells = [f"{number / 100:,.2f}".translate(str.maketrans(",.", marks)) for number in cents]
    assert [parse_number(cell, decimal_marks(cells)) for cell in cells] == [number / 100 for number in cents]


@pytest.mark.parametrize(
    ("cells", "odd", "task"),
    [([0, 1], "0.5", "regress"), (["pos", "neg"], "pos,neg", "multilabel"), ([0, 1], "0,1", "multilabel")],
)
def test_one_odd_cell_that_would_change_the_task_is_an_error(cells, odd, task):
    rows = table([*cells * 1500, odd, *cells])
    with pytest.raises(InputError, match=rf"row 3001: .* 1 .*3,003 .*'{odd}'.*task=.{task}"):
        dry_run(rows)
    assert dry_run(rows, task)["task"] == task


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ([0, 1, 2] * 10 + [-1] * 2, ["0", "1", "2"]),
        (["yes", "no"] * 10 + ["-"], ["no", "yes"]),
        ([-1] + [1] * 10, ["-1", "1"]),
        ([-1] + [0, 1] * 10, ["-1", "0", "1"]),
        ([-1, 0, 1, 2] * 10, ["-1", "0", "1", "2"]),
        (["+", "0"] * 10 + ["-"], ["0", "+", "-"]),
    ],
)
def test_a_missing_label_marker_is_not_a_class(cells, classes):
    found = dry_run(table(cells))
    assert (found["labels"], found["rows"]) == (classes, sum(str(cell) in classes for cell in cells))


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
    with pytest.raises(InputError, match=r"label_column=.*mood.*source"):
        dry_run(rows)


def test_a_command_that_reads_one_of_two_text_columns_says_so(tmp_path, caplog):
    path = write(tmp_path / "a.csv", "query,text,label\nwhere is it,It is past the shops.,1\n")
    assert dry_run(path)["examples"][0]["pair"] == "It is past the shops."
    assert inputs(path) == [{"text": "It is past the shops."}]
    assert warned(caplog, "query", "text", "text_column=")


OTHERS = [(f"Where is my card number {n}?", ("lost_card", "new_pin")[n % 2]) for n in range(300)]


@pytest.mark.parametrize(
    "rows",
    [
        [("What is my credit score?", "credit_score"), *OTHERS],
        [("my rating", "credit_score"), *OTHERS, ("and mine", "credit_score")],
        [("他们分手以后再也没有见过面。", "情感"), *((f"第{n}场比赛打得很好。", "体育") for n in range(9))],
    ],
    ids=range(3),
)
def test_a_class_named_like_a_column_is_not_a_header(tmp_path, rows):
    assert dry_run(write(tmp_path / "a.csv", as_csv(rows)))["rows"] == len(rows)


def test_a_repeated_header_in_another_case_is_skipped(tmp_path):
    rows = [("text", "label"), *OTHERS[:4], ("Text", " LABEL"), *OTHERS[4:8]]
    assert dry_run(write(tmp_path / "a.csv", as_csv(rows)))["labels"] == ["lost_card", "new_pin"]


STRAY = 'text,label\nFine.,up\nAwful.,down\n"Best ever,up\nIt broke.,down\nA screen of 15",up\n'


def test_rows_between_stray_quotes_are_named_in_a_corpus_too(tmp_path, caplog):
    inputs(write(tmp_path / "a.csv", STRAY))
    assert warned(caplog, "quote", "line 4")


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
            "sentences.*text_column=.*label_column=",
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
            "'u0'.*task=.classify",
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
