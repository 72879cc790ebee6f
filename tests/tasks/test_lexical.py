import gzip
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from bertsmith.checkpoint.folder import read_model
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.files.model_files import ModelFiles
from bertsmith.labels import Annotation, Entity, Example
from bertsmith.tasks import lexical
from bertsmith.tasks.task import task_of
from support.outside import shared


@pytest.fixture(scope="module")
def task(trained):
    """An untrained one, which is enough to score answers."""
    model, _ = read_model(ModelFiles.locate(trained))

    def named(name):
        head = Head.new(model.network.bert, HeadSettings(name, 32, ["O", "B-PER"]))
        return task_of(replace(model, head=head))

    return named


def rows(*pairs):
    return [Example((texts,) if isinstance(texts, str) else texts, label) for texts, label in pairs]


def tagged(text, **labels):
    entities = [Entity(text.index(words), text.index(words) + len(words), label) for label, words in labels.items()]
    return Example((text,), Annotation(tuple(entities)))


def test_the_baseline_learns_words_their_forms_and_chinese(task):
    train = rows(
        ("a wonderful film", "good"), ("a terrible film", "bad"), ("这家店很好", "good"), ("这家店很差", "bad")
    )
    test = rows(("Wonderfully made", "good"), ("terribly made", "bad"), ("真好", "good"), ("太差了\ud83d", "bad"))
    metrics = lexical.fit(task("classify"), train).score(task("classify"), test)
    assert metrics == {"accuracy": 1, "macro_f1": 1, "matthews": 1}


def test_a_pair_is_known_by_what_its_texts_share_even_in_new_words(task):
    def pairs(words):
        return rows(*(((f"{n}", f"{n + n % 2 * 5000}"), ["same", "other"][n % 2]) for n in words))

    baseline = lexical.fit(task("classify"), pairs(range(1000, 1040)))
    assert baseline.score(task("classify"), pairs(range(2000, 2020)))["accuracy"] == 1


def test_a_text_may_have_several_labels_or_none(task):
    train = (
        rows(("owl", ("bird",)), ("cow", ("barn",)), ("owl and cow", ("barn", "bird")), ("rain and sun", ())) * 5
    )
    test = rows(("cow owl", ("barn", "bird")), ("sun", ()), ("owl", ("barn",)))
    # Two of the three labels given are right, and two of the three true ones are found.
    assert lexical.fit(task("multilabel"), train).score(task("multilabel"), test)["micro_f1"] == pytest.approx(
        2 / 3
    )


def test_a_number_is_learned_in_its_own_units(task):
    train = rows(("cheap", 1e9), ("dear", 1e9 + 20)) * 50
    assert lexical.fit(task("regress"), train).score(task("regress"), train)["rmse"] < 1


def test_similarity_is_the_cosine(task):
    pairs = rows((("a b", "a b"), 5.0), (("a b", "a c"), 2.0), (("a b", "c d"), 0.0))
    baseline = lexical.fit(task("similarity"), pairs)
    assert [a["similarity"] for a in baseline.predict_batch([("x y", "x y"), ("x", "y")])] == pytest.approx([1, 0])
    assert baseline.score(task("similarity"), pairs)["spearman"] == pytest.approx(1)


def test_the_gazetteer_takes_the_longest_phrase_and_no_word_that_is_seldom_an_entity(task):
    train = [tagged("New York Times", ORG="New York Times"), tagged("in New York", LOC="New York")]
    train += [tagged("May came", PER="May"), tagged("May I? May we?"), tagged("他在北京", LOC="北京")]
    (answer,) = lexical.fit(task("tag"), train).predict_batch(
        [("New York Times, New York, New Yorker, May, 去北京了",)]
    )
    assert [tuple(entity.values()) for entity in answer["entities"]] == [
        (0, 14, "ORG"),
        (16, 24, "LOC"),
        (44, 46, "LOC"),
    ]


def test_no_fold_is_predicted_from_its_own_rows(task):
    random = Random(0)
    noise = rows(*((chr(0x4E00 + n), random.choice("ab")) for n in range(200)))
    assert lexical.fit(task("classify"), noise).score(task("classify"), noise)["accuracy"] > 0.95
    assert lexical.cross_validate(task("classify"), noise, [range(100), range(100, 200)])["accuracy"] < 0.65


def test_many_labels_each_train_on_a_sample_of_negatives(task, monkeypatch):
    monkeypatch.setattr(lexical, "_MAX_WORK", 1)
    train = rows(*((f"{chr(0x4E00 + n % 50)} case {n % 7}", str(n % 50)) for n in range(600)))
    assert lexical.fit(task("classify"), train).score(task("classify"), train)["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("name", "train"),
    [
        ("classify", rows(("Zebedee rang", "a"), ("nobody rang", "b"))),
        ("classify", rows(("", "a"), (" ", "a"))),
        ("multilabel", rows(("Zebedee", ()), ("nobody", ()))),
        ("regress", rows(("Zebedee", 1.0))),
        ("tag", [tagged("Zebedee rang", PER="Zebedee")]),
        ("tag", [tagged("Zebedee rang")]),
    ],
)
def test_a_saved_baseline_predicts_alike_and_holds_no_word(task, tmp_path, name, train):
    baseline = lexical.fit(task(name), train)
    baseline.save(tmp_path)
    loaded = lexical.load(task(name), tmp_path)
    texts = [("Zebedee rang",), ("nobody",), ("",)]
    assert list(loaded.predict_batch(texts)) == list(baseline.predict_batch(texts))
    assert not any(b"ebedee" in np.asarray(array).tobytes().replace(b"\0", b"") for array in loaded.arrays.values())


def test_other_tasks_have_none(task):
    assert lexical.fit(task("choice"), rows((("a", "b", "c"), 0))) is None
    assert lexical.cross_validate(task("similarity"), rows((("a", "b"), None)) * 2, [[0], [1]]) is None


def test_the_baseline_is_as_strong_as_published_bags_of_words_on_sst2(task):
    def read(content):
        return rows(*(line.split("\t") for line in content.decode().splitlines()[1:]))

    train = read(gzip.decompress(shared("sst2/train.tsv.gz").read_bytes()))
    dev = read(shared("sst2/dev.tsv").read_bytes())
    assert lexical.fit(task("classify"), train).score(task("classify"), dev)["accuracy"] > 0.8
