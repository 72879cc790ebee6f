import json
from dataclasses import asdict
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval

import bertsmith
from bertsmith.labels import Annotation, Entity, Example, entities_of, from_tags, tag_set, tags_of
from bertsmith.tasks.predictor import run_steps
from bertsmith.tasks.tag import Viterbi
from bertsmith.tasks.tag_words import WordRules
from support.oracle import untrained_task
from support.samples import write
from support.tasks import QUICK, rows_for, training_examples, windows_of

LABELS = tag_set(["L", "P"], "BIIB")
TOKENS = ("ann", "7", ".", "25", "os", "##lo", "iphone", "##15", "w", "去", "了", "北", "京", "i", "p", "e")


def tagged_tokens(task, text, annotation):
    """Each trained token with its tag, and the codes of the events."""
    examples, events = training_examples(task, [text], annotation)
    tokens = task.tokenizer.vocabulary.tokens
    rows = [
        (window.ids[row], tag)
        for (window,), tags, *_ in examples
        for row, tag in zip(window.rows, tags, strict=True)
    ]
    return [(tokens[token], LABELS[tag]) for token, tag in rows], events


def decoded(task, text, tag_of_token):
    """What the task answers if the network is sure of these tags."""
    windows, tokens = (
        windows_of(task, text),
        task.tokenizer.vocabulary.tokens,
    )
    tags = [[LABELS.index(tag_of_token.get(tokens[w.ids[row]], "O")) for row in w.rows] for w in windows]
    entities = task.decode([text], windows, [9 * np.eye(len(LABELS))[own] for own in tags])["entities"]
    assert all(text[entity["start"] : entity["end"]] == entity["text"] for entity in entities)
    return [(entity["start"], entity["end"], entity["label"]) for entity in entities]


def test_an_invisible_word_or_a_split_one_shifts_no_tag():
    text, annotation = from_tags(["Ann", "\u200b", "7.25", "Oslo"], ["B-P", "O", "O", "B-L"], " ", "I")
    rows, _ = tagged_tokens(untrained_task("tag", TOKENS, labels=LABELS), text, annotation)
    assert rows == [("ann", "B-P"), ("7", "O"), ("os", "B-L")]
    rows, _ = tagged_tokens(
        untrained_task("tag", TOKENS, labels=LABELS, word_rules={"joins_words": False}), text, annotation
    )
    assert [token for token, _ in rows] == ["ann", "7", ".", "25", "os"]  # as a model of the first release does


def raw_words(rules, text):
    task = untrained_task("tag", TOKENS, labels=LABELS, word_rules=asdict(rules))
    (window,) = windows_of(task, text)
    return " ".join(text[start:end] for start, end in window.offsets)


def rules_of(sentence, tags=None, rows=10):
    """Learned from so many rows, which differ in a last word."""
    words = sentence.split()
    tags = [*(tags or ["O"] * len(words)), "O"]
    tagged = [from_tags([*words, str(row)], tags, " ", "I") for row in range(rows)]
    return WordRules.learn([Example((text,), annotation) for text, annotation in tagged])


def test_the_rules_list_only_words_of_many_rows_and_no_contact_details():
    sentence = "Acme Inc. +1(555)010 ann@acme!"
    assert rules_of(sentence, rows=10).whole_words == ["Inc."]
    assert rules_of(sentence, rows=9).whole_words == []


RAW = "R. Lee's @un_x (U.N.) e-mail: Yahoo!, 1,200,so 北-京."


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        (WordRules(), "R. Lee 's @ un_x ( U.N. ) e-mail : Yahoo ! , 1,200 , so 北 - 京 ."),
        (
            rules_of("plain words , - 's"),
            "R . Lee ' s @ un _ x ( U . N . ) e - mail : Yahoo ! , 1 , 200 , so 北 - 京 .",
        ),
        (
            rules_of("@a_b U.S. Ann's Yahoo! x-y 3,5"),
            "R. Lee's @un_x ( U.N. ) e-mail : Yahoo! , 1,200 , so 北 - 京 .",
        ),
    ],
)
def test_raw_text_is_split_as_the_training_file_was(rules, words):
    assert raw_words(rules, RAW) == words


def test_a_files_own_words_hold_whatever_the_rules_but_each_hanzi_is_tagged():
    text, _ = from_tags(["a,b", ":)", "北京", "-", "x"], ["O"] * 5, " ", "I")
    assert raw_words(rules_of("plain"), text) == "a,b :) 北 京 - x"


def test_an_entity_starts_with_punctuation_only_as_the_training_file_has_it():
    tags = {".": "B-P", "ann": "I-P"}
    assert decoded(untrained_task("tag", TOKENS, labels=LABELS), ". Ann w .", tags) == [(2, 5, "P")]
    task = untrained_task("tag", TOKENS, labels=LABELS, word_rules=asdict(rules_of(".NET", ["B-P"])))
    assert decoded(task, ". Ann w", tags) == [(0, 5, "P")]


@pytest.mark.parametrize(
    ("entities", "event"),
    [([(0, 6, "P")], "entity_inside_word"), ([(0, 8, "P"), (0, 8, "P")], "overlapping_entities")],
)
def test_what_cannot_be_encoded_exactly_is_reported(entities, event):
    task = untrained_task("tag", TOKENS, labels=LABELS)
    rows, events = tagged_tokens(task, "iPhone15", Annotation(tuple(Entity(*entity) for entity in entities)))
    assert rows == [("iphone", "B-P")] and events == [event]


def test_a_model_by_character_splits_raw_text_so():
    task = untrained_task("tag", TOKENS, labels=LABELS, by_character=True)
    assert decoded(task, "去 iP7", {"i": "B-P", "p": "I-P"}) == [(2, 4, "P")]


def test_offsets_count_the_text_as_given():
    task = untrained_task("tag", TOKENS, labels=LABELS)
    tags = {"ann": "B-P", "北": "B-L", "京": "I-L", "e": "B-P"}
    assert decoded(task, "  Ann  去了北京", tags) == [(2, 5, "P"), (9, 11, "L")]
    assert decoded(task, "😀 e\u0301 北京", tags) == [(2, 4, "P"), (5, 7, "L")]
    assert decoded(task, " ", tags) == []


@given(st.text("ipe7. 北😀\u0301\u200b\u00a0İ\ud83d\n", max_size=40), st.booleans())
def test_the_words_of_any_text_are_in_order_and_hold_all_that_is_visible(text, by_character):
    task = untrained_task("tag", TOKENS, labels=LABELS, length=8, by_character=by_character)
    places = [place for window in windows_of(task, text) for place in window.offsets]
    edges = [0, *(edge for place in places for edge in place), len(text)]
    assert edges == sorted(edges)
    assert all(text[start:end] == text[start:end].strip() != "" for start, end in places)
    between = "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    assert set(between) <= set(" \u0301\u200b\u00a0\ud83d\n")


@given(st.integers(0, 996))
def test_each_entity_of_a_long_text_is_encoded_once_and_decoded_once(place):
    task, words = untrained_task("tag", TOKENS, labels=LABELS, length=32), ["w"] * 999 + ["ann"]
    words[place : place + 3] = "北京京"
    tags = [{"北": "B-L", "京": "I-L", "ann": "B-P"}.get(word, "O") for word in words]
    text, annotation = from_tags(words, tags, " ", "I")
    assert tagged_tokens(task, text, annotation)[0] == list(zip(words, tags, strict=True))
    assert decoded(task, text, dict(zip(words, tags, strict=True))) == list(annotation.entities)


@given(st.sampled_from(["BIIB", "BMES"]), st.integers(1, 3), st.integers(0, 10**6))
def test_decoding_finds_the_best_possible_sequence(scheme, words, seed):
    tags = tag_set("XY", scheme)
    logits = np.random.default_rng(seed).normal(size=(words, len(tags)))
    paths = [(path, [tags[n] for n in path]) for path in product(range(len(tags)), repeat=words)]
    possible = [path for path, named in paths if tags_of(entities_of(named), words, scheme) == named]
    best = max(possible, key=lambda path: logits[range(words), path].sum())
    assert tuple(run_steps(Viterbi(tags, opens_with_inside=False).best_path(logits))) == best


@given(st.integers(1, 80), st.floats(0, 4), st.integers(0, 10**6))
def test_mending_the_faults_of_a_long_text_equals_a_search_of_all_of_it(words, outside_bonus, seed):
    tags = tag_set("XY", "BMES")
    logits = np.random.default_rng(seed).normal(size=(words, len(tags)))
    logits[:, tags.index("O")] += outside_bonus

    def may_follow(before, after):
        return after[0] in "ME" and after[1:] == before[1:] if before[0] in "BM" else after[0] in "OBS"

    totals = {"O": 0}
    for row in logits:
        totals = {
            tag: logit + max((total for last, total in totals.items() if may_follow(last, tag)), default=-np.inf)
            for tag, logit in zip(tags, row, strict=True)
        }
    path = run_steps(Viterbi(tags, opens_with_inside=False).best_path(logits))
    best = max(total for tag, total in totals.items() if may_follow(tag, "O"))
    assert logits[range(words), path].sum() == pytest.approx(best)


def test_a_third_party_model_may_open_an_entity_with_i():
    viterbi = Viterbi(["O", "B-X", "I-X"], opens_with_inside=True)
    assert run_steps(viterbi.best_path(np.array([[1.0, 0, 2]]))) == [2]


def test_entity_metrics_equal_seqevals(tuned, tmp_path):
    model, random = bertsmith.load(tuned("tag"), precision="fp32"), np.random.default_rng(0)
    sentences = [row["text"].split(".")[0].split() for row in rows_for("tag", 40, seed=5)]
    right = ["O", "B-WHO", "O", "O", "B-WHERE", "I-WHERE", "I-WHERE"]
    truths = [[tag if random.random() < 0.8 else str(random.choice(right)) for tag in right] for _ in sentences]
    lines = ("".join(map("{} {}\n".format, words, tags)) for words, tags in zip(sentences, truths, strict=True))
    report, guesses = model.evaluate(write(tmp_path / "a.conll", "\n".join(lines))), []
    for words in sentences:
        guesses.append(["O"] * len(words))
        for entity in model.predict(text := " ".join(words))["entities"]:
            first, size = text.count(" ", 0, entity["start"]), len(entity["text"].split())
            guesses[-1][first : first + size] = [f"B-{entity['label']}"] + [f"I-{entity['label']}"] * (size - 1)
    expected = seqeval.classification_report(truths, guesses, output_dict=True)
    assert 0.3 < report["metrics"]["f1"] < 0.9
    for name, ours in {"micro avg": report["metrics"], **report["labels"]}.items():
        theirs = expected[name]
        assert (ours["precision"], ours["recall"], ours["f1"]) == pytest.approx(
            (theirs["precision"], theirs["recall"], theirs["f1-score"])
        )


def test_the_scheme_and_the_split_by_character_survive_saving(trained, tmp_path):
    path = write(tmp_path / "a.bmes", "c B-X\na M-X\nt E-X\n. O\n\nq S-X\n")
    bertsmith.finetune(path, tmp_path / "out", model=trained, steps=1, **QUICK)
    assert bertsmith.load(tmp_path / "out").info()["labels"] == ["O", "B-X", "M-X", "E-X", "S-X"]
    assert json.loads((tmp_path / "out" / "bertsmith.json").read_text("utf-8"))["settings"]["head"]["by_character"]
