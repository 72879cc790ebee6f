"""Tables with other columns beside the text and the label, and files that can be read in two ways."""

import json
import shlex
import zipfile

import pandas
import pytest
import xlsxwriter

import bertsmith
from bertsmith.data.dataset import read_dataset
from bertsmith.options import ReadOptions
from support.commands import call
from support.reading import answers, as_csv, as_jsonl, dataset, dry_run, entities, texts, warned
from support.samples import write
from support.tasks import QUICK, rows_for, sentence

THINGS = ["kettle", "lamp", "drill", "chair", "clock", "radio", "scarf", "bench", "spade", "brush", "stove", "tent"]
FAQ = [
    {"question": f"How do I clean a {thing}?", "answer": f"Wipe the {thing} with a dry cloth."} for thing in THINGS
]


def beside(rows, name, cells):
    return [row | {name: cells[index % len(cells)]} for index, row in enumerate(rows)]


@pytest.mark.parametrize(("name", "cells"), [("views", [312, 45, 1290]), ("changed", ["2024-01-10", "2024-02-11"])])
def test_facts_beside_a_faq_are_no_labels(name, cells):
    assert dry_run(beside(FAQ, name, cells)) == dry_run(FAQ)


def test_a_category_beside_a_faq_is_a_question():
    rows = beside(FAQ, "category", ["home", "garden"])
    assert [dry_run(rows, **options)["task"] for options in answers(dry_run, rows)] == ["classify", "similarity"]
    assert dry_run(rows, "similarity") == dry_run(FAQ)


def test_a_title_goes_with_its_body_and_a_subject_of_one_word_does_not():
    rows = beside([{"body": row["answer"]} for row in FAQ], "label", ["a", "b"])
    titled = beside(rows, "subject", ["I was charged twice", "My parcel is late"])
    assert dry_run(titled)["examples"][0] == {
        "text": "I was charged twice Wipe the kettle with a dry cloth.",
        "label": "a",
    }
    assert dry_run(beside(rows, "subject", ["billing", "delivery"])) == dry_run(rows)
    assert dry_run(beside(rows, "product_title", ["A red kettle, 2 litres", "A tall lamp, in oak"])) == dry_run(
        rows
    )


def test_a_model_remembers_its_title_and_its_missing_labels(trained, tmp_path):
    rows = beside(rows_for("classify", 30), "title", ["a story of the barn", "the news of the day"])
    bertsmith.finetune(
        [*rows, rows[0] | {"label": "skip"}], tmp_path / "out", model=trained, missing="skip", steps=1, **QUICK
    )
    model = bertsmith.load(tmp_path / "out")
    new = [
        {"title": "the barn", "text": sentence("owl", place), "label": label}
        for place, label in (("cat", "skip"), ("hen", rows[0]["label"]))
    ]
    assert model.predict(pandas.DataFrame(new)) == model.predict([f"the barn {row['text']}" for row in new])
    assert model.evaluate(new)["rows"] == 1


RELATIONS = [
    {"sentence": f"Ann sold the {thing} to Bo.", "head": "Ann", "tail": tail, "relation": relation}
    for thing in THINGS
    for tail, relation in ((thing, "sold"), ("Bo", "met"))
]


@pytest.mark.parametrize("names", [("head", "tail"), ("left", "right")])
def test_a_column_that_the_label_depends_on_is_a_question(names):
    rows = [dict(zip(("sentence", *names, "relation"), row.values(), strict=True)) for row in RELATIONS]
    assert answers(dry_run, rows) == [{"text_column": "sentence"}, {"text_column": ["sentence", names[1]]}]
    assert dry_run(rows, text_column=["sentence", *names])["examples"][0]["pair"] == "Ann; kettle"


@pytest.mark.parametrize(
    ("name", "topics"), [("on", ["Cloth is best.", "Water is bad."]), ("topic", ["cloth", "water"])]
)
def test_the_topic_of_a_stance_is_a_question(name, topics):
    rows = beside(beside([{"text": row["answer"]} for row in FAQ], name, topics), "label", ["pro", "pro", "con"])
    assert answers(dry_run, rows) == [{"text_column": "text"}, {"text_column": ["text", name]}]


def test_a_third_text_beside_a_pair_is_a_question_and_a_parse_is_not():
    pairs = beside([{"s1": row["question"], "s2": row["answer"]} for row in FAQ], "label", [0, 1])
    assert dry_run([row | {"s1_parse": f"( {row['s1']} )"} for row in pairs]) == dry_run(pairs)
    rows = [row | {"before": f"The {thing} was dusty."} for row, thing in zip(pairs, THINGS, strict=True)]
    assert answers(dry_run, rows)[1] == {"text_column": ["s1", "s2", "before"]}


def test_a_list_joins_the_second_text_only_when_it_is_named():
    rows = [
        {"abst": row["answer"], "keyword": [thing, "cloth"], "label": n % 2}
        for n, (row, thing) in enumerate(zip(FAQ, THINGS, strict=True))
    ]
    alone, joined = (dry_run(rows, **options)["examples"][0] for options in answers(dry_run, rows))
    assert "pair" not in alone and joined["pair"] == "kettle; cloth"
    assert (
        dry_run([row | {"keyword": str(row["keyword"])} for row in rows], text_column=["abst", "keyword"])[
            "examples"
        ][0]
        == joined
    )


def test_listed_candidates_are_choices_and_a_passage_is_part_of_the_prompt():
    rows = [
        {"passage": "It rains.", "question": "Take what?", "candidates": ["hat", "coat", "fan"], "answer": n}
        for n in range(3)
    ]
    assert dry_run(rows)["examples"][1] == {
        "text": "It rains. Take what?",
        "choices": ["hat", "coat", "fan"],
        "label": 1,
    }


def test_two_more_texts_and_a_label_of_two_values_are_a_question():
    rows = beside(beside(FAQ, "other", ["Leave it in the rain."]), "label", [0, 1])
    columns = ["question", "answer", "other"]
    assert answers(dry_run, rows, text_column=columns) == [{"task": "choice"}, {"task": "classify"}]


def test_choices_that_may_count_from_0_or_1_are_a_question():
    rows = [{"question": "Take what?", "choices": ["hat", "coat", "fan"], "label": label} for label in (1, 2)]
    assert [dry_run(rows, **options)["examples"][0]["label"] for options in answers(dry_run, rows)] == [1, 0]


@pytest.mark.parametrize("more", [{}, {"wrong_ids": [1]}])
def test_corrections_are_refused(more):
    rows = [
        {"original_text": f"我以经把第{n}个水壶放好了。", "correct_text": f"我已经把第{n}个水壶放好了。", **more}
        for n in range(9)
    ]
    with pytest.raises(bertsmith.InputError, match="corrected"):
        dry_run(rows)
    assert dry_run(rows, **answers(dry_run, rows)[0])["task"] == "similarity"


@pytest.mark.parametrize(("done", "empty"), [(["a", "a,b", "b"], ""), ([[[0, 4, "ACT"]]], [])])
def test_empty_rows_are_negatives_unless_they_stand_together(done, empty):
    rows = [{"text": row["answer"]} for row in FAQ * 2]
    assert dry_run(beside(rows, "labels", [*done, empty]))["rows"] == 24
    half = beside(rows[:12], "labels", done) + beside(rows[12:], "labels", [empty])
    assert [dry_run(half, **options)["rows"] for options in answers(dry_run, half)] == [12, 24]


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("text,comment\n,The soup was cold.\n", "comment"),
        ("id,customer\n1,Ann Lee\n2,Bo Ray\n", "customer"),
        ("id\n1\n2\n", "id"),
    ],
)
def test_a_column_that_may_be_no_text_is_a_question(tmp_path, content, column):
    assert {"text_column": column} in answers(texts, write(tmp_path / "a.csv", content))


ANSWERS = [f"Wipe the {thing} with a {cloth} cloth." for thing in THINGS for cloth in ("dry", "damp")]
REVIEWS = beside([{"text": text} for text in ANSWERS], "label", ["good", "bad"])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("status", ["approved", "approved", "rejected"]),
        ("correct", [1, 1, 0]),
        ("corrected_label", ["", "", "good", "bad", ""]),
    ],
)
def test_a_verdict_or_a_correction_is_a_question(name, cells):
    rows = beside(REVIEWS, name, cells)
    assert answers(dry_run, rows) == [{"label_column": "label"}, {"label_column": name}]
    assert dry_run(rows, label_column="label") == dry_run(REVIEWS)


@pytest.mark.parametrize("cell", ["Checked by: Ann", "24", "--", "未标注", "TBD"])
def test_a_footer_or_a_placeholder_is_no_class_unasked(cell):
    rows = [*REVIEWS, {"text": "The last row.", "label": cell}]
    assert [dry_run(rows, **options)["rows"] for options in answers(dry_run, rows)] == [24, 25]


@pytest.mark.parametrize("cell", ["k.A.", 99, -999])
def test_a_word_or_a_sentinel_among_ratings_is_a_question(cell):
    rows = beside(REVIEWS, "label", [1, 2, 3, 4, 5, cell])
    assert dry_run(rows, **answers(dry_run, rows)[0])["labels"] == [*"12345"]


@pytest.mark.parametrize(
    "both",
    [
        "{late,rude}",
        "{'late', 'rude'}",
        "('late', 'rude')",
        "late;#rude",
        "late\nrude",
        "late / rude",
        "late rude",
        {"late", "rude"},
    ],
)
def test_sets_as_other_programs_write_them(both):
    found = dry_run(beside(REVIEWS, "label", [both, "late", "rude"]))
    assert (found["labels"], found["examples"][0]["labels"]) == (["late", "rude"], ["late", "rude"])


def test_amounts_with_a_unit_that_is_not_read_are_no_classes_unasked():
    assert answers(dry_run, beside([{"text": text} for text in ANSWERS], "salary", ["45k", "60k"])) == [
        {"task": "classify"}
    ]


@pytest.mark.parametrize(("yes", "no"), [(1, 0), (1, ""), ("x", ""), ("√", "")])
def test_a_column_for_each_label(yes, no):
    rows = [
        {"text": text} | {name: yes if n % 4 == at else no for at, name in enumerate(("late", "rude", "lost"))}
        for n, text in enumerate(ANSWERS)
    ]
    assert [example["labels"] for example in dry_run(rows)["examples"]] == [
        ["late"],
        ["rude"],
        ["lost"],
        [],
        ["late"],
    ]
    half = rows + [{"text": text, "late": "", "rude": "", "lost": ""} for text in ANSWERS]
    if no == 0:
        assert dry_run(half)["rows"] == 24
    else:
        assert {"missing": ""} in answers(dry_run, half)


def test_a_blank_among_zeros_and_ones_is_a_question():
    rows = beside(beside([{"text": text} for text in ANSWERS], "late", [1, 0, 1]), "rude", [0, 1, ""])
    found = [dry_run(rows, "multilabel", **options)["rows"] for options in answers(dry_run, rows, "multilabel")]
    assert found == [16, 24]


def test_lettered_labels_are_no_choices_and_a_span_tagged_o_is_no_entity():
    rows = [{"text": text, "A": n % 2, "B": n % 3 % 2, "C": n % 5 % 2} for n, text in enumerate(ANSWERS)]
    assert dry_run(rows)["labels"] == [*"ABC"]
    assert dry_run([{"text": "Omar left.", "label": [[0, 4, "PER"], [5, 9, "O"]]}])["labels"] == ["PER"]


def test_the_kinds_of_one_class_are_not_labels_beside_it():
    kinds = [{"ironic": 0}, {"ironic": 1, "satire": 1, "pun": 0}, {"ironic": 1, "satire": 0, "pun": 1}]
    rows = [{"text": text, "satire": "", "pun": ""} | kinds[n % 3] for n, text in enumerate(ANSWERS)]
    assert {"label_column": "ironic"} in answers(dry_run, rows)


def test_a_stray_nul_or_a_span_of_spaces_does_not_stop_a_file(tmp_path, caplog):
    assert texts(write(tmp_path / "a.csv", "text\nThe log says \0 again.\n")) == ["The log says \0 again."]
    found = dry_run([{"text": "Omar left.", "label": [[0, 4, "PER"], [4, 5, "PER"]]}])
    assert entities(found) == [("Omar", "PER")] and warned(caplog, "1 span", "spaces")


def test_unfinished_rows_in_the_middle_are_a_question():
    rows = beside(REVIEWS, "label", ["a", "a,b", "b"])
    assert answers(dry_run, rows + beside(REVIEWS, "label", [""]) + rows[:2])[0] == {"missing": ""}


def test_a_named_column_of_a_few_remarks_does_not_beat_the_text():
    rows = beside([{"verbatim": text} for text in ANSWERS], "comment", ["Checked by Ann.", "Please look again."])
    assert {"text_column": "verbatim"} in answers(dry_run, beside(rows, "label", ["a", "a", "b"]))


def test_a_column_for_each_class_is_no_pair():
    with pytest.raises(bertsmith.InputError, match="each class has a column"):
        dry_run([{"positive": row["answer"], "negative": row["question"]} for row in FAQ])


def test_files_with_other_labels_are_not_pooled(tmp_path):
    write(tmp_path / "a.jsonl", as_jsonl(REVIEWS))
    write(tmp_path / "b.jsonl", as_jsonl(beside(REVIEWS, "label", [0, 1])))
    with pytest.raises(bertsmith.InputError, match=r"b\.jsonl has none of the labels"):
        dry_run(tmp_path)


def test_a_surveys_questions_are_its_header(tmp_path):
    rows = [("What did you think of it?", "How do you feel overall?"), *(row.values() for row in REVIEWS)]
    assert dry_run(write(tmp_path / "a.csv", as_csv(rows))) == dry_run(REVIEWS)


def test_a_subtotal_is_no_example_and_keeps_its_place_among_inputs(tmp_path):
    rows = [("text", "price"), *((text, 100 + n) for n, text in enumerate(ANSWERS))]
    rows.insert(7, ("North total", 615))
    path = write(tmp_path / "a.csv", as_csv(rows))
    assert dry_run(path)["rows"] == 24 and texts(path) == [*ANSWERS[:6], "", *ANSWERS[6:]]


def test_a_total_mess_is_a_row_and_a_subtotal_keeps_its_cells(tuned, tmp_path):
    rows = [
        ("text", "votes"),
        *((sentence("owl", "barn"), n) for n in (1, 2, 4)),
        ("Subtotal", 7),
        ("a total mess", 200),
    ]
    source = write(tmp_path / "in.csv", as_csv(rows))
    assert texts(source)[3:] == ["", "a total mess"]
    write(source, as_csv([*rows[:-1], rows[1]]))
    assert call("predict", tuned("classify"), "--input", source, "-o", tmp_path / "out.csv").code == 0
    assert pandas.read_csv(tmp_path / "out.csv")["votes"].tolist() == [1, 2, 4, 7, 1]


@pytest.mark.parametrize("task", ["choice", "qa", "tag", "similarity"])
def test_an_empty_row_gets_its_own_answer_in_every_task(tuned, tmp_path, task):
    first, second = (
        [json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows_for(task, 2)
    )
    path = write(tmp_path / "a.csv", as_csv([list(rows_for(task, 1)[0]), first, [""] * len(first), second]))
    assert ["reason" in answer for answer in bertsmith.load(tuned(task)).predict(path)] == [False, True, False]


def test_validation_data_has_the_training_files_decimal_mark(tmp_path):
    rows = beside(REVIEWS, "label", ["6.775", "1.250.000"])
    training = dataset(rows)
    valid = read_dataset(rows[:1], None, ReadOptions(), training.layout)
    assert training.examples[0].label == valid.examples[0].label == 6775


def test_a_file_may_lack_a_models_title_and_not_its_body(tmp_path):
    model = ("classify", 1, ["title", "body"], "label")
    assert texts(write(tmp_path / "a.csv", "body\nThe owl hunts mice.\n"), model) == ["The owl hunts mice."]
    with pytest.raises(bertsmith.InputError, match="no 'body'"):
        texts(write(tmp_path / "a.csv", "title\nThe owl hunts mice.\n"), model)


def test_a_label_beside_a_question_its_context_and_its_answer():
    rows = beside([row | {"context": f"So: {row['answer']}"} for row in FAQ], "label", ["yes", "no"])
    assert [dry_run(rows, **options)["task"] for options in answers(dry_run, rows)[:1]] == ["qa"]
    assert dry_run(rows, text_column=["question", "answer", "context"])["labels"] == ["no", "yes"]


def test_json_rows_by_their_ids_or_under_a_count(tmp_path):
    for document in ({f"k{n}": row for n, row in enumerate(REVIEWS)}, {"count": 24, "results": REVIEWS}):
        assert dry_run(write(tmp_path / "a.json", json.dumps(document))) == dry_run(REVIEWS)


def test_an_unquoted_comma_without_a_header_is_refused_at_its_line(tmp_path):
    lines = [f"The {thing} is fine.,good\n" for thing in THINGS]
    with pytest.raises(bertsmith.InputError, match="line 13: 3 columns"):
        dry_run(write(tmp_path / "a.csv", "".join(lines) + "Slow, but worth the wait.,good\n"))


def test_a_merged_cell_fills_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:B1", "Our shop")
        sheet.write_column("A2", ["text", "Where is it?", "It is late.", "It broke.", "Not yet read."])
        sheet.write_column("B2", ["label", "", "", "broken"])
        sheet.merge_range("B3:B4", "late")
    assert [label for _, label in dataset(tmp_path / "a.xlsx").examples] == ["late", "late", "broken"]

    def cell(text, spans=1):
        attributes = f'office:value-type="string" table:number-rows-spanned="{spans}"'
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    rows = [
        cell("text") + cell("label"),
        cell("Where?") + cell("late", 2),
        cell("Late.") + "<table:covered-table-cell/>",
    ]
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        archive.writestr("content.xml", f'<table:table table:name="a">{body}</table:table>')
    assert [label for _, label in dataset(tmp_path / "a.ods").examples] == ["late", "late"]


def test_a_dry_run_shows_what_would_train(caplog):
    assert entities(dry_run([{"text": "Bern Zoo", "label": [[0, 4, "LOC"], [0, 8, "ORG"]]}])) == [
        ("Bern Zoo", "ORG")
    ]
    assert warned(caplog, "1 row", "overlapping")
    dry_run(
        [{"text": text, "label": label} for text, label in (("So.", "a"), ("So.", "b"), ("Hm.", "a"), ("Hm.", "A"))]
    )
    assert warned(caplog, "1 text", "conflicting", "So.")


def test_the_options_of_a_question_can_be_pasted_into_a_shell(tmp_path):
    names = ["my mood", "$(size) it's"]
    path = write(
        tmp_path / "a.csv",
        as_csv([("text", *names), *((row["answer"], "ab"[n % 2], "xyz"[n % 3]) for n, row in enumerate(FAQ))]),
    )
    outcome = call("finetune", path, "--dry-run")
    pasted = [shlex.split(line.rpartition(", pass ")[2]) for line in outcome.err.splitlines() if ", pass " in line]
    assert outcome.code == 2 and pasted == [["--label-column", name] for name in names]
    assert json.loads(call("finetune", path, "--dry-run", "--json", *pasted[1]).out)["labels"] == [*"xyz"]
    assert "'$(size)" in outcome.err  # in single quotes, where a shell runs nothing

    write(path, as_jsonl(beside([{"text": row["answer"]} for row in FAQ], "label", [0, 1, 2, -1])))
    for given, rows in (("-1", 9), ("", 12)):
        assert (
            json.loads(call("finetune", path, "--format", "jsonl", "--dry-run", "--json", "--missing", given).out)[
                "rows"
            ]
            == rows
        )


def test_predictions_take_the_inputs_decimal_mark(tuned, tmp_path):
    source = write(tmp_path / "in.csv", f"betrag;text\n12,50;{sentence('owl', 'barn')}\n")
    assert call("predict", tuned("classify"), "--input", source, "-o", tmp_path / "out.csv").code == 0
    saved = pandas.read_csv(tmp_path / "out.csv", sep=";", decimal=",")
    assert saved["betrag"][0] == 12.5 and 0.5 < saved["predicted_score"][0] <= 1


@pytest.fixture
def searched(trained):
    model = bertsmith.load(trained)
    return lambda path, **options: sorted(
        model.search("owl", path, top_k=50, **options)["hits"], key=lambda hit: hit["row"]
    )


def test_the_documents_of_a_text_file(searched, tmp_path):
    def saved(*sizes):
        return write(tmp_path / "a.txt", "\n".join("the owl hunts.\n" * size for size in sizes))

    assert len(searched(saved(5, 7))) == 12
    assert len(searched(saved(2, 2, 2))) == 3
    assert [len(searched(saved(2, 5, 3), **options)) for options in answers(searched, saved(2, 5, 3))] == [10, 3]


def test_search_reads_a_partitioned_table(searched, tmp_path):
    pandas.DataFrame({"review": ["the owl hunts.", "the cat sleeps."], "year": [1, 2]}).to_parquet(
        tmp_path, partition_cols=["year"]
    )
    assert [hit["fields"] for hit in searched(tmp_path)] == [{"year": "1"}, {"year": "2"}]


def test_search_reads_titles_and_pages(searched, tmp_path):
    (hit,) = searched(write(tmp_path / "a.csv", "title,body,id\nthe barn,the owl hunts mice.,7\n"))
    assert (hit["text"], hit["fields"]) == ("the barn the owl hunts mice.", {"id": "7"})
    for name in ("birds/a.html", "beasts/b.html"):
        write(tmp_path / "site" / name, "<style>p{}</style><p>the owl</p>")
    assert [(hit["text"], list(hit["fields"])) for hit in searched(tmp_path / "site")] == [
        ("the owl", ["file"])
    ] * 2
