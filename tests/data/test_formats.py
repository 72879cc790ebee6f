"""Each named format, in the shape that its own documentation gives."""

import json

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from bertsmith import InputError
from support.reading import answers, as_csv, as_jsonl, dataset, dry_run, entities, inputs, texts, warned
from support.samples import write

SENTENCES = [
    [("Mira", "B-PER"), ("Voss", "I-PER"), ("left", "O"), ("Bern", "B-LOC"), (".", "O")],
    [("#", "O"), ("rain", "O"), ("in", "O"), ("Graz", "B-LOC"), ("all", "O"), ("day", "O"), (".", "O")],
    [("So", "O"), ("says", "O"), ("Omar", "B-PER"), (".", "O")],
]
TEXTS = [" ".join(word for word, _ in sentence) for sentence in SENTENCES]
FIRST = [("Mira Voss", "PER"), ("Bern", "LOC")]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def lines(template, above="", between="\n"):
    return between.join(
        above
        + "".join(
            template.format(word=word, tag=tag, n=n, s=s, first=f"Sentence: {s}" if n == 1 else "") + "\n"
            for n, (word, tag) in enumerate(sentence, 1)
        )
        for s, sentence in enumerate(SENTENCES)
    )


def cells(separator):
    return [[separator.join(column) for column in zip(*sentence, strict=True)] for sentence in SENTENCES]


def spans(sentence, text):
    found = {"Mira Voss": "PER", "Bern": "LOC", "Graz": "LOC", "Omar": "PER"}
    return [
        (text.index(name), text.index(name) + len(name), label, name)
        for name, label in found.items()
        if name in text
    ]


SPANNED = [(text, spans(sentence, text)) for sentence, text in zip(SENTENCES, TEXTS, strict=True)]
REGIONS = [
    (text, [{"start": a, "end": b, "text": name, "labels": [label]} for a, b, label, name in own])
    for text, own in SPANNED
]


def task(text, *results, **annotation):
    return {"id": 1, "data": {"source": "web", "body": text}, "annotations": [{"result": results, **annotation}]}


def result(control, kind, value):
    return {"from_name": control, "to_name": "body", "type": kind, "value": value}


TAGGED = {
    "tag first.bio": lines("{tag}\t{word}"),
    "tag first.txt": lines("{tag} {word}"),
    "numbered.tsv": lines("{n}\t{word}\t{tag}\tO", above="#\tsomewhere\t[2024]\n"),
    "chunks.txt": lines("{word} NN B-NP {tag}", above="# a remark\n"),
    "annotator last.iob2": lines("{n}\t{word}\t{tag}\t-\tsomeone", above="# text = any\n"),
    "document first.conll": lines("doc/7 0 {n} {word} {tag}"),
    "numbers restart.tsv": lines("{n}\t{word}\t{tag}", between=""),
    "three fields.conllu": lines("{n}\t{word}\t{tag}"),
    "ner.conllu": lines("{n}\t{word}\t_\tX\t_\t_\t0\tdep\t_\t{tag}"),
    "misc.conllu": lines("{n}\t{word}\t_\tX\t_\t_\t0\tdep\t_\tSpaceAfter=No|name={tag}"),
    "positions.jsonl": as_jsonl(
        {
            "text": text,
            "entities": [{"entity_type": c, "start_position": a, "end_position": b} for a, b, c, _ in own],
        }
        for text, own in SPANNED
    ),
    "standoff.jsonl": as_jsonl(
        {"text": text, "entities": [["T1", c, a, b, name] for a, b, c, name in own]} for text, own in SPANNED
    ),
    "ids.csv": "sentence_id,words,labels\n" + lines("{s},{word},{tag}", between=""),
    "ids.tsv": "sentence_id\twords\tlabels\n" + lines("{s}\t{word}\t{tag}", between=""),
    "a stray empty row.csv": "sentence_id,words,labels\n"
    + lines("{s},{word},{tag}", between="").replace("\n", "\n\n", 1),
    "remarks last.tsv": "sentence_id\twords\tlabels\tremark\n" + lines("{s}\t{word}\t{tag}\tfine", between=""),
    "floats.jsonl": as_jsonl(
        {"text": text, "label": [[float(a), str(b), c] for a, b, c, _ in own]} for text, own in SPANNED
    ),
    "no header.csv": lines("{s},{word},{tag}", between=""),
    "first row.csv": "Sentence #,Word,POS,Tag\n" + lines("{first},{word},NN,{tag}", between=""),
    "first row.tsv": "Sentence #\tWord\tPOS\tTag\n" + lines("{first}\t{word}\tNN\t{tag}", between=""),
    "empty rows.csv": "word,tag\n" + lines("{word},{tag}", between=",\n"),
    "words.jsonl": lines('{{"sentence_id": {s}, "token": "{word}", "tag": "{tag}"}}', between=""),
    "commas.csv": as_csv(
        [("sentence", "gold"), *((text, tags) for text, (_, tags) in zip(TEXTS, cells(","), strict=True))]
    ),
    "bars.csv": as_csv([("text", "labels"), *zip(TEXTS, (tags for _, tags in cells("|")), strict=True)]),
    "wikiann.txt": lines("en:{word}\t{tag}"),
    "spacy.json": json.dumps([(text, {"entities": [span[:3] for span in own]}) for text, own in SPANNED]),
    "paddle.tsv": as_csv([("text_a", "label"), *cells("\x02")], "\t"),
    "spaces.txt": as_csv(cells(" "), "\t"),
    "atis.iob": "".join(f"BOS {words} EOS\tO {tags} ask\n" for words, tags in cells(" ")),
    "slashes.txt": "".join(" ".join(map("/".join, sentence)) + "\n" for sentence in SENTENCES),
    "cluener.json": as_jsonl(
        {"text": text, "label": {label: {name: [[a, b - 1]]} for a, b, label, name in own}} for text, own in SPANNED
    ),
    "cmeee.json": json.dumps(
        [
            {
                "text": text,
                "entities": [
                    {"start_idx": a, "end_idx": b - 1, "type": label, "entity": name} for a, b, label, name in own
                ],
            }
            for text, own in SPANNED
        ]
    ),
    "studio.json": json.dumps([task(text, *(result("who", "labels", r) for r in own)) for text, own in REGIONS]),
    "studio-min.json": json.dumps(
        [{"text": t, "who": own, "annotator": 1, "annotation_id": 4} for t, own in REGIONS]
    ),
    "studio.csv": as_csv(
        [("annotation_id", "annotator", "text", "who"), *((4, 1, t, json.dumps(own)) for t, own in REGIONS)]
    ),
}


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("windows", [False, True])
def test_every_format_gives_the_same_entities_and_inputs(tmp_path, name, windows):
    path = write(tmp_path / name, "\ufeff" + TAGGED[name].replace("\n", "\r\n") if windows else TAGGED[name])
    found = dry_run(path)
    assert (found["task"], found["labels"], entities(found)) == ("tag", ["LOC", "PER"], FIRST)
    assert [example["text"] for example in found["examples"]] == TEXTS
    assert texts(path, ("tag", 1)) == TEXTS


def test_a_data_frame_may_have_a_word_a_row():
    rows = [(s, word, tag) for s, sentence in enumerate(SENTENCES) for word, tag in sentence]
    found = dry_run(pandas.DataFrame(rows, columns=["sentence_id", "words", "labels"]))
    assert (found["rows"], entities(found)) == (3, FIRST)


def test_an_inner_layer_of_tags_is_left_out_and_any_other_is_a_question(tmp_path):
    path = write(tmp_path / "a.tsv", "1\tBern\tB-ORG\tB-LOC\n2\tZoo\tI-ORG\tO\n3\tin\tO\tO\n4\tBern\tB-LOC\tO\n")
    assert entities(dry_run(path)) == [("Bern Zoo", "ORG"), ("Bern", "LOC")]
    assert entities(dry_run(path, label_column=4)) == [("Bern", "LOC")]
    write(path, "Bern\tB-LOC\tO\nis\tO\tO\nfine\tO\tB-GOOD\n")
    assert answers(dry_run, path) == [{"label_column": 2}, {"label_column": 3}]


def test_positions_after_characters_are_dropped(tmp_path, caplog):
    found = dry_run(write(tmp_path / "a.txt", "去0\tO\n无0\tB-LOC\n锡1\tI-LOC\n20\tO\n01\tO\n天0\tO\n"))
    assert (found["examples"][0]["text"], entities(found)) == ("去无锡20天", [("无锡", "LOC")])
    assert "去0" in caplog.text


CONLLU = """# text = We can't
1\tWe\twe\tPRON\tPRP\t_\t2\tnsubj\t_\t_
2-3\tcan't\t_\t_\t_\t_\t_\t_\t_\t_
2\tca\tcan\tAUX\tMD\t_\t0\troot\t_\t_
3\tn't\tnot\tPART\tRB\t_\t2\tadvmod\t_\t_
3.1\tgo\tgo\tVERB\tVB\t_\t_\t_\t2:xcomp\t_
4\t#\t#\tSYM\tNN\t_\t2\tdep\t_\t_

"""


@pytest.mark.parametrize("name", ["a.conllu", "a.txt"])
def test_conllu_gives_words_and_parts_of_speech(tmp_path, name):
    path = write(tmp_path / name, CONLLU * 2)
    assert entities(dry_run(path), 1) == [("We", "PRON"), ("ca", "AUX"), ("n't", "PART"), ("#", "SYM")]
    assert dry_run(path, label_column="xpos")["labels"] == ["MD", "NN", "PRP", "RB"]


@pytest.mark.parametrize(
    "content",
    [
        "We\tPRON\nleft\tVERB\n.\tPUNCT\n\n" * 3,
        "PRON\tWe\nVERB\tleft\nPUNCT\t.\n\n" + "".join(f"PRON\tI{n}\nVERB\tran{n}\nPUNCT\t.\n\n" for n in range(4)),
        "We/PRON left/VERB ./PUNCT\n" * 3,
    ],
)
def test_parts_of_speech(tmp_path, content):
    assert entities(dry_run(write(tmp_path / "a.txt", content))) == [
        ("We", "PRON"),
        ("left", "VERB"),
        (".", "PUNCT"),
    ]


def test_the_tags_of_word_segmentation_need_no_o(tmp_path):
    found = dry_run(write(tmp_path / "a.txt", "去\tS\n无\tB\n锡\tE\n"))
    assert [text for text, _ in entities(found)] == ["去", "无锡"]


def test_peoples_daily(tmp_path):
    found = dry_run(write(tmp_path / "a.txt", "19980102-03-004-005/m  [无锡/ns  车站/n]nt  王/nr  平/nr  1/2/m\n"))
    assert entities(found) == [("无锡", "ns"), ("车站", "n"), ("王", "nr"), ("平", "nr"), ("1/2", "m")]


NUMBERED = [
    {
        "tokens": [word for word, _ in own],
        "pos_tags": [7] * len(own),
        "ner_tags": [NAMES.index(tag) for _, tag in own],
    }
    for own in SENTENCES
]


def test_numbered_tags_get_their_names_from_the_option_the_file_or_the_model(tmp_path):
    path = write(tmp_path / "a.jsonl", as_jsonl(NUMBERED))
    with pytest.raises(InputError, match=r"a.jsonl.*labels="):
        dry_run(path)
    with pytest.raises(InputError, match=r"line 1: .*'2'.* 2 names"):
        dry_run(path, labels="O,B-PER")
    assert entities(dry_run(path, labels=",".join(NAMES))) == FIRST

    config = {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate(NAMES))}
    write(tmp_path / "model" / "config.json", json.dumps(config))
    assert entities(dry_run(path, model=tmp_path / "model")) == FIRST

    feature = {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "Sequence"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(NUMBERED, metadata=metadata), tmp_path / "a.parquet")
    assert entities(dry_run(tmp_path / "a.parquet", valid=path)) == FIRST


def test_label_studio_counts_what_is_not_annotated(tmp_path, caplog):
    good, bad = (result("mood", "choices", {"choices": [name]}) for name in ("good", "bad"))
    twice = task("Twice.", good, ground_truth=True)
    twice["annotations"].append({"result": [bad]})
    tasks = [twice, task("Bad.", bad), task("Skipped.", was_cancelled=True), task("New.") | {"annotations": []}]
    path = write(tmp_path / "a.json", json.dumps(tasks))
    assert dry_run(path)["examples"] == [{"text": "Twice.", "label": "good"}, {"text": "Bad.", "label": "bad"}]
    assert warned(caplog, "1 cancelled") and warned(caplog, "2 tasks")
    assert len(inputs(path, ("classify", 1))) == 4

    write(path, json.dumps([task("Both.", good, result("stars", "rating", {"rating": 4}))]))
    with pytest.raises(InputError, match=r"(?s)label_column=.*mood.*stars"):
        dry_run(path)


def test_label_studios_csv_has_one_choice_as_a_name_and_several_as_json(tmp_path):
    rows = [(1, 1, "Both.", '{"choices": ["a, b", "c"]}'), (2, 1, "One.", "a, b"), ("", "", "New.", "")]
    found = dry_run(write(tmp_path / "a.csv", as_csv([("annotation_id", "annotator", "text", "x"), *rows])))
    assert [example["labels"] for example in found["examples"]] == [["a, b", "c"], ["a, b"]]


def test_rows_with_no_entity_are_counted(caplog):
    dry_run([{"text": "Omar left.", "label": [[0, 4, "PER"]]}, {"text": "Not yet.", "label": []}])
    assert warned(caplog, "1 row", "no entity")


@pytest.mark.parametrize(("saved", "counted"), [("\n", "\n"), ("\r\n", "\r\n"), ("\r\n", "\n")])
def test_brat(tmp_path, caplog, saved, counted):
    text = "So.\nMira\nVoss saw North and South Bend.\n"
    at = text.replace("\n", counted).index
    write(tmp_path / "a.txt", text.replace("\n", saved))
    write(
        tmp_path / "a.ann",
        f"T1\tPER {at('Mira')} {at('Mira') + 4};{at('Voss')} {at('Voss') + 4}\tMira Voss\n"
        f"T2\tLOC {at('North')} {at('North') + 5};{at('Bend')} {at('Bend') + 4}\tNorth Bend\n"
        "R1\tSees Arg1:T1 Arg2:T2\n",
    )
    write(tmp_path / "annotation.conf", "[entities]\n")
    assert entities(dry_run(tmp_path)) == [(f"Mira{counted}Voss", "PER"), ("North", "LOC"), ("Bend", "LOC")]
    assert warned(caplog, 1, "relations")
    write(tmp_path / "a.ann", "T1\tPER 0 2\tMira\n")
    with pytest.raises(InputError, match=r"a.txt: .*\[0, 2\).*'Mira'.*'So'"):
        dry_run(tmp_path / "a.ann")
    with pytest.raises(InputError, match=r"b\.txt"):
        dry_run((tmp_path / "a.ann").rename(tmp_path / "b.ann"))


def test_fasttext(tmp_path):
    path = write(tmp_path / "a.txt", "__label__1 , Cold, and late.\nKind staff\t__label__2\n")
    assert dry_run(path)["examples"] == [
        {"text": "Cold, and late.", "label": "1"},
        {"text": "Kind staff", "label": "2"},
    ]
    write(path, "__label__b __label__a Cold.\nKind __label__a staff\n")
    assert dry_run(path)["examples"] == [
        {"text": "Cold.", "labels": ["a", "b"]},
        {"text": "Kind staff", "labels": ["a"]},
    ]
    assert texts(path) == ["Cold.", "Kind staff"]


def test_a_folder_for_each_class(tmp_path, caplog):
    files = {"a, b/1.txt": "Cold, and late.\nNever again.\n", "c/2": "Kind, and quick.", "c/3.txt": "Fine."}
    for name, text in (files | {"unsup/4.txt": "Who knows?", "urls.txt": "none"}).items():
        write(tmp_path / "train" / name, text)
    found = dry_run(tmp_path / "train")
    assert (found["task"], found["rows"], found["labels"]) == ("classify", 3, ["a, b", "c"])
    assert found["examples"][0]["text"] == "Cold, and late.\nNever again."
    assert warned(caplog, "1 file", "folder") and warned(caplog, "1 file", "unsup")
    assert len(inputs(tmp_path / "train", ("classify", 1))) == 5

    write(tmp_path / "test" / "c" / "5.txt", "Fine.")
    assert dry_run(tmp_path) == found


def test_folders_of_tables_are_not_classes(tmp_path):
    for name in ("2023/a.txt", "2024/a.txt"):
        write(tmp_path / name, "Cold and late.\tbad\nKind and quick.\tgood\n" * 2)
    assert dry_run(tmp_path)["labels"] == ["bad", "good"]


TRIPLES = [
    (f"where is gate {n}", f"Gate {n} is past the shops.", f"Lunch is served at {n} today.") for n in range(6)
]


@pytest.mark.parametrize(
    "content",
    [
        as_csv(TRIPLES, "\t"),
        as_csv([("sent0", "sent1", "hard_neg"), *TRIPLES], "\t"),
        as_csv(
            [("id", "negative_1", "question", "answer"), *((n, c, a, b) for n, (a, b, c) in enumerate(TRIPLES))],
            "\t",
        ),
        as_jsonl({"query": a, "pos": [b], "neg": [c]} for a, b, c in TRIPLES),
        as_jsonl(
            {"query": a, "positive_passages": [{"text": b}], "negative_passages": [{"text": c}]}
            for a, b, c in TRIPLES
        ),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("given_task", [None, "similarity"])
def test_triplets(tmp_path, content, given_task):
    path = write(tmp_path / "a.txt", content)
    if content == as_csv(TRIPLES, "\t") and not given_task:
        given_task = answers(dry_run, path)[-1]["task"]
    found = dry_run(path, given_task)
    query, answer, wrong = TRIPLES[0]
    assert (found["task"], found["rows"]) == ("similarity", 6)
    assert found["examples"][0] == {"text": query, "pair": answer, "negatives": [wrong]}
    assert inputs(path, ("similarity", 2))[0] == {"text": query, "pair": answer}


def test_columns_between_toutiaos_separators(tmp_path):
    rows = [
        '6551700932705387022_!_101_!_news_culture_!_"京城"最值得去的博物馆，你去过几个？_!_博物馆,文化',
        "6552368441838272771_!_103_!_news_sports_!_谁会赢得今年的冠军_!_",
        "6552310157706002702_!_101_!_news_culture_!_上联：春风又绿江南岸，怎么对下联？_!_对联",
        "6552309039697494532_!_103_!_news_sports_!_这场比赛为什么踢成了平局？_!_足球,联赛",
    ]
    path = write(tmp_path / "toutiao_cat_data.txt", "\n".join(rows) + "\n")
    found = dry_run(path, text_column=4, label_column=3)
    assert (found["rows"], found["labels"]) == (4, ["news_culture", "news_sports"])
    assert found["examples"][0] == {"text": '"京城"最值得去的博物馆，你去过几个？', "label": "news_culture"}


def test_an_amount_beside_questions_and_answers_is_a_question(tmp_path):
    rows = "".join(f"{query}\t{answer}\t{price}.5\n" for price, (query, answer, _) in enumerate(TRIPLES))
    assert (
        dry_run(write(tmp_path / "a.tsv", f"question\tanswer\tscore\n{rows}"), "similarity")["examples"][0]["label"]
        == 0.5
    )
    path = write(tmp_path / "faq.tsv", f"question\tanswer\tPrice\n{rows}")
    assert answers(dry_run, path, "similarity") == [{"label_column": "Price"}, {"label_column": ""}]
    assert "label" not in dry_run(path, label_column="")["examples"][0]


def prodigy(text, answer, **fields):
    return {"text": text, "_input_hash": len(text), "_task_hash": 1, "answer": answer, **fields}


def test_prodigy_trains_on_what_was_accepted(tmp_path, caplog):
    def read(*tasks):
        return dry_run(write(tmp_path / "a.jsonl", as_jsonl(tasks)))["examples"]

    late, broken = prodigy("It is late.", "accept", label="LATE"), prodigy("It broke.", "accept", label="BROKEN")
    wrong, ignored = prodigy("It is fine.", "reject", label="LATE"), prodigy("Hm.", "ignore", label="LATE")
    assert [example["label"] for example in read(late, wrong, broken, ignored)] == ["LATE", "BROKEN"]
    assert warned(caplog, "2 annotations", "rejected")
    assert [example["label"] for example in read(late, wrong, ignored)] == ["accept", "reject"]
    assert read(late, broken, late | {"label": "BROKEN"})[0]["labels"] == ["BROKEN", "LATE"]

    options = [{"id": name, "text": name} for name in "ab"]
    chosen = [prodigy(text, "accept", options=options, accept=list(text)) for text in ("ab", "b")]
    assert [example["labels"] for example in read(*chosen)] == [["a", "b"], ["b"]]

    span = {"start": 0, "end": 4, "label": "PER"}
    tasks = [
        prodigy("Omar left.", "accept", spans=[span]),
        prodigy("Rain fell.", "reject", spans=[span]),
        prodigy("So.", "accept"),
    ]
    assert [len(example["entities"]) for example in read(*tasks)] == [1, 0]
    with pytest.raises(InputError, match=r"ner\.teach"):
        read(prodigy("Omar met Ann.", "accept", spans=[span | {"score": 0.5}]))


def test_spacys_cats(tmp_path):
    rows = [("Late.", {"LATE": 1.0, "RUDE": 0.0}), ("Rude.", {"LATE": False, "RUDE": True}), ("New.", {})]
    found = dry_run(write(tmp_path / "a.json", json.dumps([(text, {"cats": cats}) for text, cats in rows])))
    assert (found["task"], [example["label"] for example in found["examples"]]) == ("classify", ["LATE", "RUDE"])
    rows = [{"text": text, "cats": cats} for text, cats in [*rows, ("Fine.", {"LATE": 0, "RUDE": 0})]]
    assert [example["labels"] for example in dry_run(rows)["examples"]] == [["LATE"], ["RUDE"], []]
    with pytest.raises(InputError, match=r"row 1: .*0\.7"):
        dry_run([{"text": "Late.", "cats": {"LATE": 0.7}}])


def test_label_studio_trains_on_the_control_and_not_on_an_imported_label(tmp_path):
    records = [
        {
            "text": f"It is day {n}.",
            "label": "old",
            "id": n,
            "mood": "ab"[n % 2],
            "annotator": 1,
            "annotation_id": n,
        }
        for n in range(1, 9)
    ]
    records[0]["label"] = "older"
    assert dry_run(write(tmp_path / "a.json", json.dumps(records)))["labels"] == ["a", "b"]
    names = sorted(records[0])
    path = write(tmp_path / "a.csv", as_csv([names, *(map(record.get, names) for record in records)]))
    assert answers(dry_run, path) == [{"label_column": "label"}, {"label_column": "mood"}]


def test_label_studios_csv_has_no_entities_only_where_a_task_was_annotated(tmp_path):
    rows = [(1, 1, json.dumps(REGIONS[0][1]), TEXTS[0]), (2, 1, "", "So it is."), ("", "", "", "New.")]
    found = dry_run(write(tmp_path / "a.csv", as_csv([("annotation_id", "annotator", "label", "text"), *rows])))
    assert [len(example["entities"]) for example in found["examples"]] == [2, 0]


def test_a_region_may_have_two_labels_or_none(caplog):
    regions = [{"start": 0, "end": 4, "labels": ["PER", "ORG"]}, {"start": 5, "end": 9, "labels": []}]
    (example,) = dataset([task("Omar left.", *(result("who", "labels", region) for region in regions))]).examples
    assert example.label.entities == ((0, 4, "ORG"), (0, 4, "PER")) and warned(caplog, "1 span", "no label")


def test_doccanos_members_give_each_text_once(tmp_path):
    def member(name, *labels):
        rows = [{"id": n, "text": f"It is day {n}.", "label": own, "Comments": []} for n, own in enumerate(labels)]
        write(tmp_path / f"{name}.jsonl", as_jsonl(rows))

    member("admin")
    member("first", ["a"], [], ["b"], [])
    member("second", ["a"], ["b"], [], [])
    assert [example["label"] for example in dry_run(tmp_path)["examples"]] == ["a", "b", "b"]
    member("third", ["b"], [], [], [])
    with pytest.raises(InputError, match=r"third.jsonl, line 1: another member"):
        dry_run(tmp_path)


def test_brat_counts_a_byte_order_mark(tmp_path):
    write(tmp_path / "a.txt", "\ufeffOmar left.")
    for start in (0, 1):
        write(tmp_path / "a.ann", f"T1\tPER {start} {start + 4}\tOmar\n")
        assert entities(dry_run(tmp_path)) == [("Omar", "PER")]


def test_parquet_in_folders_that_name_a_column_and_with_binary_strings(tmp_path):
    table = pyarrow.table({"text": ["很好吃".encode(), b"Cold and late."], "label": ["good/fine", "bad"]})
    pyarrow.parquet.write_to_dataset(table, tmp_path, partition_cols=["label"])
    write(tmp_path / "_SUCCESS", "")
    assert dry_run(tmp_path)["examples"] == [
        {"text": "Cold and late.", "label": "bad"},
        {"text": "很好吃", "label": "good/fine"},
    ]


def test_choices_inside_the_question():
    choices = [{"label": letter, "text": text} for letter, text in zip("ABC", ["rain", "ice", "sun"], strict=True)]
    (example,) = dry_run([{"id": "q", "question": {"stem": "What dries?", "choices": choices}, "answerKey": "C"}])[
        "examples"
    ]
    assert example == {"text": "What dries?", "choices": ["rain", "ice", "sun"], "label": 2}


def test_a_class_number_and_a_space_before_each_text(tmp_path):
    path = write(tmp_path / "a.txt", "".join(f"{n % 2} How far is gate {n} ?\n" for n in range(8)))
    assert dry_run(path)["examples"][1] == {"text": "How far is gate 1 ?", "label": "1"}
