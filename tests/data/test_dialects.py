"""Every reader, on files as Windows, Excel and people save them."""

import csv
import json
from functools import partial

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bertsmith import InputError
from bertsmith.data.texts import read_terms
from bertsmith.options import ReadOptions
from support.reading import answers, as_csv, as_windows_csv, as_xlsx, dataset, documents, texts, warned
from support.samples import write

TEXTS = [
    "The soup was cold, and it came an hour late.",
    "菜很好吃，下次还会再来，也会推荐给朋友们。",
    'They called it "fresh"; it was not fresh at all.',
    "A lovely place, with kind staff, and good bread.",
    "We waited for the bill until the lights went out.",
]
SCORES = [1.5, 4.5, 2.0, 5.0, 2.5]
HEADER, BODY = ["id", "text", "score"], [[n, *row] for n, row in enumerate(zip(TEXTS, SCORES, strict=True), 1)]
CLEAN, BARE = [HEADER, *BODY], [row[1:] for row in BODY]


def examples(path, **options):
    return dataset(path, **options).examples


# With what each gives for the clean table.
READERS = {
    "pretrain": (documents, [[text] for text in TEXTS]),
    "embed": (texts, TEXTS),
    "predict": (partial(texts, model_columns=("regress", 1, ["text"], "score")), TEXTS),
    "finetune": (partial(examples, task="regress"), [((text,), score) for text, score in BARE]),
}


# Each with what must be reported as skipped.
LAYOUTS = {
    "clean": (CLEAN, ""),
    "padded names": ([[" ID", "Text ", "SCORE"], *BODY], ""),
    "empty rows": ([[], HEADER, *BODY, ["", "", ""], []], "empty"),
    "title": ([["Reviews"], [], *CLEAN], "1 title row"),
    "details": ([["Exported", "2024-02-29"], ["By", "Ann"], *CLEAN], "2 title rows"),
    "two-row header": ([["Guest", "", "Verdict"], *CLEAN], "1 title row"),
    "full two-row header": ([["Details", "Values"], HEADER[1:], *BARE], "1 title row"),
    "dashes": ([HEADER, ["", "", "-"], *BODY], "1 row of units"),
    "units": ([HEADER, ["", "free text", "(1 to 5)"], *BODY], "1 row of units"),
    "two languages": ([HEADER, ["编号", "评论", "评分"], *BODY], "1 row of units"),
    "totals": ([*CLEAN, ["Total", "", 15.5], ["Mean", "", 3.1], []], "totals"),
    "totals among the texts": ([*CLEAN, ["", "合 计", 15.5]], "totals"),
    "title and no header": ([["Our guests, in May 2024"], [], *BARE], "1 title row"),
    "title like a header": ([["Reviews", ""], *BARE], ""),
}
DIALECTS = {
    "a.csv": lambda rows: "\ufeff" + as_windows_csv(rows),
    "quoted.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL, lineterminator="\r"),
    "german.csv": lambda rows: as_windows_csv(rows, ";").replace(".5", ",5").replace(".1", ",1"),
    "hinted.txt": lambda rows: "sep=;\r\n" + as_windows_csv(rows, ";"),
    "a.tsv": lambda rows: as_windows_csv(rows, "\t"),
    "a.xlsx": lambda rows: as_xlsx(a=rows),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DIALECTS)
def test_every_reader_gives_the_clean_tables_result(tmp_path, caplog, name, layout):
    rows, skipped = LAYOUTS[layout]
    path = write(tmp_path / name, DIALECTS[name](rows))
    for reader, (read, expected) in READERS.items():
        assert read(path) == expected, reader
    assert not skipped or warned(caplog, skipped)


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize("separator", ",;")
def test_a_header_shows_csv_under_another_name(tmp_path, name, separator):
    path = write(tmp_path / name, as_windows_csv(CLEAN, separator))
    for reader, (read, expected) in READERS.items():
        assert read(path) == expected, reader


@pytest.mark.parametrize("separator", ",;")
def test_without_a_header_the_separator_is_a_question_unless_there_must_be_labels(tmp_path, separator):
    path = write(tmp_path / "a.tsv", as_windows_csv(BARE, separator))
    for read, expected in READERS.values():
        assert read(path, format="csv") == expected
    for name in ("a.tsv", "a.txt"):
        path = path.rename(tmp_path / name)
        assert answers(texts, path) == [{"format": "csv"}, {"format": "text"}]
        assert examples(path) == READERS["finetune"][1]


# Texts and labels that look like names of columns, units or totals.
ODD_TEXTS = ["No.", "no", "评论", "Average", "Total", "mean", "Loved it", "(Applause)", "#happy", "还不错", "title"]
ODD_LABELS = ["-", "NR", "暂无", "n/a", "4 stars", "off topic", "deny_intent", "3.7", "0", "EUR"]
LABEL_HEADERS = {"4 stars", "off topic", "deny_intent"}
ODD_ROWS = st.lists(st.tuples(st.sampled_from(ODD_TEXTS), st.sampled_from(ODD_LABELS)), max_size=3)


@given(st.sampled_from([["text", "label"], ["Satz", "Klasse"]]), ODD_ROWS, ODD_ROWS)
@example(["text", "label"], [("Loved it", "-")], [("Average", "3")])
@example(["Satz", "Klasse"], [("Loved it", "1"), ("No.", "off topic")], [])
def test_a_clean_table_gives_back_every_row(tmp_path, header, first, last):
    rows = [*first, *BARE, *BARE, *last]
    path = write(tmp_path / "a.csv", as_windows_csv([header, *rows]))
    assert texts(path, text_column=1, header=True) == [row[0] for row in rows]


def test_the_header_option_keeps_a_data_row_that_looks_like_a_header(tmp_path):
    path = write(tmp_path / "a.csv", as_csv([["Satz", "Klasse"], ["No.", "4 stars"], *BARE]))
    assert texts(path, text_column=1, header=True) == ["No.", *TEXTS]


def test_a_first_row_with_no_label_is_not_a_title(tmp_path):
    path = write(tmp_path / "a.tsv", as_windows_csv([["Not bad at all"], *BARE], "\t"))
    assert texts(path, text_column=1) == ["Not bad at all", *TEXTS]


def test_a_title_with_a_comma_and_decimals_beside_semicolons_need_no_option(tmp_path):
    expected = READERS["finetune"][1]
    titled = write(tmp_path / "a.csv", "Reviews, March 2024\n\n" + as_windows_csv([["Satz", "Note"], *BARE]))
    german = write(tmp_path / "b.csv", DIALECTS["german.csv"](CLEAN))
    assert examples(titled) == examples(german) == expected


@pytest.mark.parametrize(
    ("last", "rows"),
    [(["Total", 14.5], 5), (["Total (5 guests)", 15.5], 5), (["Total waste", 1], 6), (["Average", 3.5], 6)],
)
def test_totals_stand_out_from_their_column(tmp_path, last, rows):
    assert len(examples(write(tmp_path / "a.csv", as_windows_csv([["text", "score"], *BARE, last])))) == rows


def test_prose_with_commas_is_not_a_table(tmp_path):
    lines = ["No, comments", "It rained, so we stayed in.", "Then it stopped, and we left."]
    assert texts(write(tmp_path / "a.txt", "\n".join(lines))) == lines


def test_the_first_row_of_one_column(tmp_path):
    def under(first):
        return write(tmp_path / "a.csv", as_windows_csv([[first], *zip(TEXTS)]))

    assert texts(under("Great food")) == ["Great food", *TEXTS]
    assert texts(under("Feedback")) == texts(under("guest_says")) == TEXTS
    assert [texts(under("Satz"), **options) for options in answers(texts, under("Satz"))] == [
        TEXTS,
        ["Satz", *TEXTS],
    ]


def test_a_title_above_one_column(tmp_path):
    path = write(tmp_path / "a.csv", as_windows_csv([["May 2024"], [], ["text"], *zip(TEXTS)]))
    assert texts(path) == TEXTS


CONLL = "Ann\tB-PER\nleft\tO\n北京\tB-LOC\n\nShe\tO\nflew\tO\n"
SQUAD = {"context": "他在北京。", "qas": [{"question": "哪？", "answers": [{"text": "北京", "answer_start": 2}]}]}
OBJECTS = [{"text": text, "label": score} for text, score in BARE]
FILES = {
    "prose.txt": (documents, "\n\n".join(TEXTS)),
    "lines.txt": (texts, "\n".join(TEXTS)),
    "wiki_00": (documents, f'<doc id="1">\n{TEXTS[1]}\n</doc>\n'),
    "pairs.txt": (documents, "".join(map("{}\t{}\n".format, TEXTS, reversed(TEXTS)))),
    "unicode-text.txt": (examples, as_csv(CLEAN, "\t")),
    "a.csv": (examples, as_csv(CLEAN)),
    "a.jsonl": (examples, "\n".join(json.dumps(row, ensure_ascii=False) for row in OBJECTS)),
    "a.json": (examples, json.dumps(OBJECTS, ensure_ascii=False, indent=1)),
    "spans.jsonl": (examples, '{"text": "他去了北京", "label": [[3, 5, "LOC"]]}\n'),
    "squad.json": (examples, json.dumps({"data": [{"paragraphs": [SQUAD]}]}, ensure_ascii=False, indent=1)),
    "conll.txt": (examples, CONLL),
    "terms.txt": (lambda path, **options: read_terms(path, ReadOptions(**options)), "图书馆\nNew York\n"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_windows_line_ends_and_encodings(tmp_path, name, encoding):
    read, content = FILES[name]
    expected = read(write(tmp_path / name, content))
    path = write(tmp_path / name, content.replace("\n", "\r\n").encode(encoding))
    if encoding != "utf-8-sig":
        with pytest.raises(InputError, match=rf"{name}, line \d+: .*encoding="):
            read(path)
    assert read(path, encoding=encoding.removesuffix("-sig")) == expected != []


@pytest.mark.parametrize("top", ["Our names\n\n", "# Exported in May\n", "Names\nword\ttag\n"])
def test_a_title_above_conll_is_skipped(tmp_path, caplog, top):
    clean, titled = (write(tmp_path / name, text) for name, text in (("a.txt", CONLL), ("b.txt", top + CONLL)))
    assert examples(titled) == examples(clean)
    assert warned(caplog, titled, "titles")
