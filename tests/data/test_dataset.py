"""Reading labelled data: formats, labels, and errors."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import example as always
from hypothesis import strategies as st

from bertsmith import InputError
from support.outside import shared
from support.reading import answers, as_windows_csv, as_xlsx, dataset, dry_run, entities, warned
from support.samples import write

ROWS = [
    ("The soup was cold and came late.", "bad"),
    ("菜很好吃，下次还会再来。", "good"),
    ("Never again, not once.", "bad"),
]


def labels_of(found):
    return [example.get("label", example.get("labels")) for example in found["examples"]]


def pairs(data):
    return [(*texts, label) for texts, label in data.examples]


OBJECTS = [{"Text": text, "label": label} for text, label in ROWS]
FORMS = {
    "a.csv": as_windows_csv([("text", "label"), *ROWS]),
    "bare.csv": as_windows_csv(ROWS),
    "semicolons.txt": "\ufeff"
    + as_windows_csv([("Reviews",), (), (" Comment ", "Sentiment"), *ROWS, ("", "")], ";"),
    "chinese.tsv": as_windows_csv(
        [("序号", "顾客留言", "情感倾向"), *((n, *row) for n, row in enumerate(ROWS))], "\t"
    ),
    "label-first.tsv": as_windows_csv([row[::-1] for row in ROWS], "\t"),
    "pandas.csv": as_windows_csv([("", "sentence", "verdict"), *((n, *row) for n, row in enumerate(ROWS))]),
    "lines.txt": "".join(json.dumps(row) + "\n" for row in OBJECTS),
    "lines.json": "".join(json.dumps(row) + "\n" for row in OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "columns.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(OBJECTS)} for key in OBJECTS[0]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_format_of_a_table_gives_the_same_rows(tmp_path, name):
    data = dataset(write(tmp_path / name, FORMS[name]))
    assert (data.task, pairs(data)) == ("classify", ROWS)


def test_parquet_excel_and_memory(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    book = write(tmp_path / "a.xlsx", as_xlsx(notes=[], reviews=[["Reviews"], [], ["text", "label"], *ROWS]))
    assert pairs(dataset(tmp_path / "a.parquet")) == pairs(dataset(book)) == ROWS
    assert pairs(dataset(OBJECTS)) == pairs(dataset(ROWS)) == ROWS


def test_sheets(tmp_path):
    book = write(
        tmp_path / "a.xlsx", as_xlsx(Train=ROWS, Test=[["text", "label"], [1984, 1], ["007", 2], ["lost"]])
    )
    assert answers(dataset, book) == [{"sheet": "Train"}, {"sheet": "Test"}]
    assert pairs(dataset(book, sheet="test")) == pairs(dataset(book, sheet=2)) == [("1984", "1"), ("007", "2")]


def test_fields_with_quotes_and_newlines_round_trip(tmp_path):
    texts = ["a, b", 'said "no"', "two\nlines", "two\r\nlines", "  indented", "long " * 40_000, "null", "NA", "007"]
    path = write(tmp_path / "a.csv", as_windows_csv([("text", "label"), *((text, "x") for text in texts)]))
    assert pairs(dataset(path)) == [(text, "x") for text in texts]
    path = write(tmp_path / "a.tsv", 'text\tlabel\n"so good\t1\nover"\t0\n')
    assert pairs(dataset(path)) == [('"so good', "1"), ('over"', "0")]


@given(
    st.lists(st.tuples(st.text("a中,;\t\"\n '").map("x{}x".format), st.sampled_from("pq")), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_csv_round_trips(tmp_path, rows, separator):
    # Such a field cannot be told from two rows with a stray quote each.
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text, _ in rows))
    assert pairs(dataset(write(tmp_path / "a.csv", as_windows_csv([("text", "label"), *rows], separator)))) == rows


@pytest.mark.parametrize(
    ("cells", "given_task", "task", "labels"),
    [
        (["1", "2", "5"], None, "classify", ["1", "2", "5"]),
        (["-1", "1"], None, "classify", ["-1", "1"]),
        (["0.0", "1.0", "1.0", "1"], None, "classify", ["0.0", "1.0", "1.0", "1.0"]),
        (["3.8", "4"], None, "regress", [3.8, 4.0]),
        (["正面", " 负面 "], None, "classify", ["正面", "负面"]),
        (["Good", "good.", "good", "good", "bad"], None, "classify", ["good", "good", "good", "good", "bad"]),
        (["4,27", "3", "", "1,2,3"], None, "multilabel", [["4", "27"], ["3"], [], ["1", "2", "3"]]),
        (["4,27", "3"], "regress", "regress", [4.27, 3.0]),
        (["joy; fear", "fear"], None, "multilabel", [["fear", "joy"], ["fear"]]),
        (["['a', 'b']", "[]"], None, "multilabel", [["a", "b"], []]),
        (["[0 2]", "[1]"], None, "multilabel", [["0", "2"], ["1"]]),
        (["0 1 1", "1 0 0"], None, "multilabel", [["1", "2"], ["0"]]),
        (["[0, 1, 1]", "[1, 0, 0]"], None, "multilabel", [["1", "2"], ["0"]]),
        (["a#b", "b", "C#"], None, "multilabel", [["a", "b"], ["b"], ["C#"]]),
        (['["pos"]', "[]", '["neg"]'], None, "classify", ["pos", "neg"]),
        (["Yes, fully", "Yes, partly", "No"], None, "classify", ["Yes, fully", "Yes, partly", "No"]),
        (["３．５", "4"], None, "regress", [3.5, 4.0]),
        (["$7.99", "$12"], None, "regress", [7.99, 12.0]),
        (["Arts, Culture", "Sport"], None, "classify", ["Arts, Culture", "Sport"]),
        ([str(n) for n in range(77)], None, "classify", [str(n) for n in range(77)]),
        ([str(n * 1000) for n in range(30)], "regress", "regress", [n * 1000.0 for n in range(30)]),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_the_task_is_inferred_from_the_labels(tmp_path, cells, given_task, task, labels):
    rows = [("text", "label"), *((f"row {n}", cell) for n, cell in enumerate(cells))]
    found = dry_run(write(tmp_path / "a.csv", as_windows_csv(rows)), given_task)
    assert (found["task"], labels_of(found)) == (task, labels[:5])
    if task == "classify":
        assert set(found["labels"]) == set(labels)


def test_a_number_in_json_is_the_same_label_as_in_csv():
    assert labels_of(dry_run([{"text": "a", "label": n} for n in (1, "1", 1.0, 0)])) == [*"1110"]


@pytest.mark.parametrize("labels", [("0", "2"), ("1", "3"), ("A", "c"), ("rain", "the sun")])
def test_the_right_choice_by_number_letter_or_text(tmp_path, labels):
    rows = [
        ("It is wet from", "rain", "a hose", "dew", labels[0]),
        ("It is hot from", "ice", "snow", "the sun", labels[1]),
    ]
    data = dataset(
        write(tmp_path / "a.csv", as_windows_csv(rows)), task="choice", text_column=[1, 2, 3, 4], header=False
    )
    assert [example.label for example in data.examples] == [0, 2]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "text,label\nfine,1\nlost\n", {}, r"a.csv, line 3: .*column 2"),
        ("a.csv", "text,label\nfine,1\nso, good,1\n", {}, r"line 3: 3 columns.* 2"),
        ("a.csv", "text,label\na,1.5\nb,high\nc,2.5\n", {}, r"line 3: .*'high'.*missing="),
        ("a.csv", 'text,label\na,"1,200"\nb,9\n', {"task": "regress"}, "line 2: .*1,200"),
        (
            "a.csv",
            "text,colour,size\na,red,big\nb,blue,small\n",
            {},
            r"(?s)'red'.*label_column='colour'.*'size'",
        ),
        ("a.csv", "text\nfine\n", {}, "label_column="),
        ("a.csv", "text,label\n", {}, "no rows"),
        ("a.csv", "text,label\nfine,\n", {}, "label_column="),
        ("a.csv", "text,label\nfine,1\n", {"label_column": "y"}, "'y'"),
        ("a.csv", "text,label\nfine,1\n", {"task": "qa"}, "text_column="),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', {}, r"line 2: .*'label'"),
        ("a.jsonl", '{"text": "a", "choices": ["b", "c"], "label": 7}\n', {}, r"line 1: .*'7'.* 2 choices"),
        ("a.json", '[{"text": "a", "label": 1},\n{"text": ]', {}, r"a.json, line 2: .*JSON"),
        ("a.jsonl", '{"text": "电影", "label": {"name": {"电影": 1}}}', {}, "line 1: .*电影"),
        ("a.csv", "title,question,context\nT,Who won?,Ann did.\n", {"task": "qa"}, "answers.*label_column="),
        ("a.xlsx", "PK", {}, "a.xlsx.*spreadsheet"),
        ("a.parquet", "PAR1", {}, "a.parquet.*Parquet"),
        ("a.conll", "Ann B-PER\nwent\n", {}, r"line 2: 'went'"),
        ("a.jsonl", '{"text": "😀我在北京", "label": [[4, 6, "LOC"]]}', {}, r"line 1: .*UTF-16"),
        ("a.jsonl", '{"text": "北京", "label": [[0, 3, "LOC"]]}', {}, r"\[0, 3\).* 2 characters"),
        ("a.jsonl", '{"tokens": ["a"], "ner_tags": [3]}', {}, "labels="),
        ("a.json", '{"data": [{"paragraphs": [{"qas": [{"question": "?"}]}]}]}', {}, "question 1: 'context'"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_an_error_names_the_line_and_the_remedy(tmp_path, name, content, options, message):
    with pytest.raises(InputError, match=message):
        dry_run(write(tmp_path / name, content), **options)


def test_skipped_rows_and_cells_are_counted(tmp_path, caplog):
    content = as_windows_csv(
        [*ROWS, ("We liked it a lot.", "good", "checked"), ("Nobody has read this one.", "")], "\t"
    )
    assert len(dataset(write(tmp_path / "a.tsv", content)).examples) == 4
    assert warned(caplog, "1 cell") and warned(caplog, "1 row", "no label")


@pytest.mark.parametrize(
    "tags",
    [
        "I-P I-P B-P O I-L I-L I-L",
        "B-P I-P B-P O B-L I-L I-L",
        "B-P E-P S-P O B-L I-L E-L",
        "B-P E-P S-P O B-L M-L E-L",
    ],
)
@pytest.mark.parametrize("line", ["{} {}\n", "{}\tNN\t{}\r\n"])
def test_every_tag_scheme_gives_the_same_entities(tmp_path, tags, line):
    lines = map(line.format, ["Ann", "Lee", "Bo", "in", "New", "York", "City"], tags.split())
    found = dry_run(write(tmp_path / "a.txt", "-DOCSTART- O\n\n" + "".join(lines) + "\t\n"))
    assert found["rows"] == 1
    assert entities(found) == [("Ann Lee", "P"), ("Bo", "P"), ("New York City", "L")]


def test_a_file_by_character_gives_running_text(tmp_path):
    path = write(tmp_path / "a.txt", "去 O\n北 B-L\n京 E-L\n  O\n5 O\n")
    found = dry_run(path)
    assert (found["examples"][0]["text"], entities(found)) == ("去北京 5", [("北京", "L")])
    assert dataset(path).by_character


@pytest.mark.parametrize(
    "fields",
    [
        {"label": [[2, 5, "P"], [9, 11, "L"]]},
        {"entities": [{"start_offset": 9, "end_offset": 11, "label": "L"}, {"start": 1, "end": 6, "label": "P"}]},
    ],
)
def test_character_spans(fields):
    (example,) = dataset([{"id": 1, "text": "  Ann  去了北京", **fields}]).examples
    assert example.label.entities == ((2, 5, "P"), (9, 11, "L"))


@given(
    st.text("a北", max_size=6),
    st.text("a北", min_size=1, max_size=3),
    st.text("a北", max_size=6),
    st.integers(0, 15),
)
@always("a", "aa", "", 2)
def test_an_answer_moves_to_the_nearest_match(before, text, after, offset):
    context = before + text + after
    row = {"question": "Where?", "context": context, "answers": [{"text": text, "answer_start": offset}]}
    (answer,) = dataset([row]).examples[0].label
    places = [place for place in range(len(context)) if context.startswith(text, place)]
    assert answer == (text, min(places, key=lambda place: abs(place - offset)))


@pytest.mark.parametrize(("offset", "reported"), [(8, False), (7, True)])
def test_an_answer_is_the_mention_at_its_offset(tmp_path, caplog, offset, reported):
    asked = {"id": "1", "question": "她在哪？", "answers": [{"text": "北京", "answer_start": offset}]}
    squad = {"data": [{"paragraphs": [{"context": "他在北京，她也在北京。", "qas": [asked]}]}]}
    assert dataset(write(tmp_path / "a.json", json.dumps(squad))).examples[0].label == (("北京", 8),)
    assert (warned(caplog, "1 answer", "offset")) == reported


def test_questions_in_a_spreadsheet(tmp_path):
    rows = [("Context", "Question", "Answer"), ("Born in 1984 in Oslo.", "When?", 1984), ("It rains.", "Who?", "")]
    data = dataset(write(tmp_path / "a.xlsx", as_xlsx(a=rows)))
    assert pairs(data) == [("When?", "Born in 1984 in Oslo.", (("1984", 8),)), ("Who?", "It rains.", ())]


@pytest.mark.parametrize(
    ("name", "task", "rows", "options"),
    [
        ("sst2/train.tsv.gz", "classify", 67_349, {}),
        ("mrpc/train.tsv", "classify", 3668, {}),
        ("cola/dev.tsv", "classify", 1043, {}),
        ("stsb/sts-train.csv", "regress", 5749, {}),
        ("stsb/sts-test.csv", "similarity", 1379, {"task": "similarity"}),
        ("chnsenticorp/dev.tsv", "classify", 1200, {}),
        ("goemotions/dev.tsv", "multilabel", 5426, {}),
        ("chemprot/train.txt", "classify", 4169, {}),
        ("wnut17/wnut17train.conll", "tag", 3394, {}),
        ("wnut17/emerging.test.annotated", "tag", 1287, {}),
        ("resume_ner/dev.char.bmes", "tag", 463, {}),
        ("squad1/dev-v1.1.json.gz", "qa", 10_570, {}),
        ("squad2/dev-v2.0-cs224n-half.json.gz", "qa", 6078, {}),
        ("cmrc2018/cmrc2018_dev.json.gz", "qa", 3219, {}),
        ("codah/fold_0/train.tsv", "choice", 1665, {}),
        ("zh_news/cnews.val.txt.gz", "classify", 1000, {}),
        ("zh_pairs/nlpcc2016.tsv", "similarity", 14_608, {}),
    ],
)
def test_real_files_give_their_task_and_their_published_counts(name, task, rows, options):
    data = dataset(shared(name), **options)
    assert (data.task, len(data.examples)) == (task, rows)


@pytest.mark.parametrize(
    "header",
    [
        "评价内容,好坏",
        "Post,Mood",
        "What did you think?,Sentiment",
        "reviews.text,reviews.rating",
        "说法,情感（0/1）",
        "0,1",
    ],
)
def test_an_unusual_header_is_skipped_even_when_repeated(tmp_path, header):
    rows = [(f"第{n}句话很短", "好差"[n % 2]) for n in range(10)]
    assert (
        pairs(dataset(write(tmp_path / "a.csv", f"{header}\n{as_windows_csv(rows)}".replace("\r", "") * 2)))
        == rows * 2
    )


def test_a_rare_label_on_the_first_row_is_not_a_header(tmp_path):
    rows = [("five stars from me", "odd"), *((f"row number {n}", "ab"[n % 2]) for n in range(10))]
    assert pairs(dataset(write(tmp_path / "a.csv", as_windows_csv(rows)))) == rows


ASKED, TOLD = "Who won the race today?", "Ann won it, by a mile or more."


@pytest.mark.parametrize(
    ("row", "options", "task", "expected"),
    [
        ({"index": 0, "question": ASKED, "sentence": TOLD, "label": "yes"}, {}, "classify", (ASKED, TOLD, "yes")),
        ({"Class Index": 3, "Title": ASKED, "Description": TOLD}, {}, "classify", (f"{ASKED} {TOLD}", "3")),
        ({"question": ASKED, "passage": TOLD, "answer": True}, {}, "classify", (ASKED, TOLD, "True")),
        ({"text": TOLD, "truth": "a", "predicted_label": "b"}, {}, "classify", (TOLD, "a")),
        ({"q1": ASKED, "q2": TOLD, "same": False}, {"task": "similarity"}, "similarity", (ASKED, TOLD, 0)),
        (
            {"text": TOLD, "rude": 1, "spam": 0, "long": 1},
            {"task": "multilabel"},
            "multilabel",
            (TOLD, ("rude", "long")),
        ),
        ({"text": TOLD, "labels": np.array([2, 5])}, {}, "multilabel", (TOLD, ("2", "5"))),
        (
            {"text": ASKED, "choices": "['the', 'an', 'a']", "answer": "a"},
            {},
            "choice",
            (ASKED, "the", "an", "a", 2),
        ),
        ({"question": ASKED, "A": 7, "B": 8, "C": 9, "answer": "B"}, {}, "choice", (ASKED, *"789", 1)),
        (
            {"startphrase": ASKED, "sent1": ASKED[:16], "ending0": "Ann", "ending1": "Bo", "label": 0},
            {},
            "choice",
            (ASKED, "Ann", "Bo", 0),
        ),
        (
            {"c": TOLD, "q": "Who won?", "answer": "it", "answer_start": "8.0"},
            {"task": "qa"},
            "qa",
            ("Who won?", TOLD, (("it", 8),)),
        ),
        (
            {
                "question": ASKED,
                "context": TOLD,
                "answers": "{'text': array(['it'], dtype=object), 'answer_start': [8]}",
            },
            {},
            "qa",
            (ASKED, TOLD, (("it", 8),)),
        ),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_the_columns_of_well_known_exports(row, options, task, expected):
    data = dataset([row], **options)
    assert (data.task, pairs(data)) == (task, [expected])


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", as_windows_csv([("tokens", "ner_tags"), (["Ann", "left"], ["B-P", "O"])]), {}),
        (
            "a.csv",
            as_windows_csv([("tokens", "ner_tags"), (np.array(["Ann", "left"]), np.array(["B-P", "O"]))]),
            {},
        ),
        ("a.csv", "text,tags\nAnn left,B-P O\n", {}),
        ("a.csv", 'text,label\n  Ann left,"[[2, 5, ""P""]]"\n', {}),
        ("a.conll", "1\tAnn\tP-B\n2\tleft\tO\n", {}),
        ("a.conll", "x Ann B-P NNP\nx left O VB\n", {"text_column": 2, "label_column": 3}),
    ],
)
def test_entities_in_other_layouts(tmp_path, name, content, options):
    found = dry_run(write(tmp_path / name, content), **options)
    assert (found["task"], entities(found)) == ("tag", [("Ann", "P")])


def test_classes_that_look_like_tags_are_not_conll(tmp_path):
    rows = [(f"这家网店的第{n}件商品", ("E-commerce", "E-learning")[n % 2]) for n in range(6)]
    assert pairs(dataset(write(tmp_path / "a.tsv", as_windows_csv(rows, "\t")))) == rows


@pytest.mark.parametrize(("text", "start", "end"), [("😀我在北京上班", 3, 5), ("😀 I left Lima today", 9, 13)])
def test_offsets_after_an_emoji_are_checked_against_the_words(text, start, end):
    assert entities(dry_run([{"text": text, "label": [[start, end, "LOC"]]}])) == [(text[start:end], "LOC")]
    with pytest.raises(InputError, match="UTF-16"):
        dry_run([{"text": text, "label": [[start + 1, end + 1, "LOC"]]}])


def test_a_column_that_is_not_used_is_named(caplog):
    dry_run([{"remark": ASKED, "text": TOLD, "label": 1}])
    assert "not using column remark" in caplog.text
