"""Every task, with each kind of tokenizer."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith import InputError
from bertsmith.checkpoint.sbert import Prompts
from bertsmith.explain import _GAP, _GapSkipper
from bertsmith.labels import Annotation, Answer, Entity, tag_set
from bertsmith.tasks.predictor import TextOptions, TextPreparer
from bertsmith.tasks.pretrained import Likelihood
from bertsmith.text.tokenizer import CountingTokenizer
from support.oracle import open_ours, task_on
from support.samples import story
from support.tasks import QUICK, as_input, rows_for, training_examples, windows_of
from support.tokenizer_kinds import KINDS, save_model

MARKS = re.compile("[ĠĊ▁\ufffd]|</w>|<0x")
LABELS = tag_set(["L"], "BIIB")
fillers = st.lists(st.sampled_from(["cat ", "the  ", "我", "😀", "。", "Ann, ", "\n"]), max_size=30).map("".join)
names = st.sampled_from(["Oslo", "北京", "the barn", "😀她"])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda kind: save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def model_of(folder_of):
    return cache(lambda kind: open_ours(folder_of(kind)))


@pytest.mark.parametrize("kind", KINDS)
@given(fillers, names, fillers)
def test_an_entity_is_encoded_and_decoded_once_as_its_text(model_of, kind, before, name, after):
    task, text = task_on(model_of(kind), "tag", labels=LABELS, length=24), f"{before}{name}, {after}"
    entity = Entity(len(before), len(before) + len(name), "L")
    examples, events = training_examples(task, [text], Annotation((entity,)))
    windows = [window for (window,), *_ in examples]
    answer = task.decode([text], windows, [20 * np.eye(len(LABELS))[tags] for _, tags, *_ in examples])
    assert all(len(window.ids) <= 24 for window in windows)
    assert [(found["text"], found["start"]) for found in answer["entities"]] == [(name, len(before))]
    assert not events


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_characters_tags_each_character_once(model_of, kind):
    task, text = task_on(model_of(kind), "tag", labels=LABELS, length=48, by_character=True), "我在北京 ab😀"
    (window,) = windows_of(task, text)
    assert [text[start:end] for start, end in window.offsets] == [*"我在北京ab😀"]


@pytest.mark.parametrize("kind", KINDS)
@given(fillers, fillers, names, fillers)
def test_an_answer_is_encoded_and_decoded_as_its_text(model_of, kind, question, before, name, after):
    task, sides = task_on(model_of(kind), "qa", length=48), (f"{name} {question}", f"{before}{name}, {after}")
    examples, _ = training_examples(task, sides, (Answer(name, len(before)),))
    windows, readings = [window for (window,), *_ in examples], []
    for (window,), target, *_ in examples:
        readings.append(np.zeros((len(window.rows), 2)))
        readings[-1][target, [0, 1]] = 9
    answer = task.decode(sides, windows, readings)
    assert all(len(window.ids) <= 48 for window in windows)
    assert (answer["answer"], answer["start"]) == (name, len(before))


@pytest.mark.parametrize("kind", KINDS)
@given(fillers, fillers, st.sampled_from(["left", "right"]))
def test_a_truncated_pair_fits_one_window(model_of, kind, text, pair, direction):
    model = model_of(kind)
    prepare = TextPreparer(model, Prompts(), 16, TextOptions(truncate=True, keep_end=direction == "left"))
    _, kept = prepare([text, pair], CountingTokenizer(model.tokenizer), Counter())
    assert len(model.tokenizer.template.wrap(kept)) == min(16, len(model.tokenizer.encode(text, pair)))
    for side, whole in zip(kept, model.tokenizer.pieces([text, pair]), strict=True):
        assert side == (whole[: len(side)] if direction == "right" else whole[len(whole) - len(side) :])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sides", [("The [MASK] drinks milk.",), ("今天[MASK]气好",), ("a cat", "the [MASK].")])
def test_a_mask_is_filled_as_transformers_fills_it(folder_of, kind, sides):
    folder, own = folder_of(kind), [side.replace("[MASK]", "<mask>") for side in sides]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(*own)])
    with torch.no_grad():
        logits = transformers.BertForMaskedLM.from_pretrained(folder)(ids).logits[ids == tokenizer.mask_token_id]
    model = bertsmith.load(folder, precision="fp32")
    for given_sides in (sides, own):
        (guesses,) = model.predict(dict(zip(("text", "pair"), given_sides, strict=False)), task="fill")["masks"]
        for guess in guesses:
            (index,) = np.flatnonzero(np.isclose(logits[0].softmax(0), guess["score"], rtol=1e-4))
            assert guess["token"] == tokenizer.decode([index]).strip() and not MARKS.search(guess["token"])


@pytest.mark.parametrize("kind", KINDS)
def test_guesses_and_the_explain_page_show_text(folder_of, kind):
    model, text = bertsmith.load(folder_of(kind), precision="fp32"), "The catt  在北京 😀"
    likelihood = model.predict(text, task="likelihood")
    assert len(likelihood["tokens"]) == len(model.tokenizer.encode(text)) - 2
    assert all(token["text"] == text[token["start"] : token["end"]] for token in likelihood["tokens"])
    shown = [likelihood, model.predict("我 [MASK] [MASK] cat"), model.explain(text, "the [MASK]")._repr_html_()]
    assert not MARKS.search(str(shown))


def test_a_window_with_no_room_beside_the_special_tokens_is_refused(model_of):
    task = task_on(model_of("bytes"), "qa", length=5)
    with pytest.raises(InputError, match="6 or more"):
        windows_of(task, "a", "b")


def test_likelihood_reads_a_long_model_in_short_windows(model_of):
    model = replace(model_of("unigram"), positions=8192)
    windows = Likelihood(model).encode(["cat " * 600], CountingTokenizer(model.tokenizer), Counter())
    assert {len(window.ids) for window in windows} == {512}


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
def test_a_model_is_adapted_and_opens_in_transformers(folder_of, tmp_path, kind):
    with pytest.raises(InputError, match="add_words"):
        bertsmith.pretrain(texts=story(4), output=tmp_path / "no", model=folder_of(kind), add_words=3)
    options = {"steps": 2, "masking": "word", "precision": "fp32"}
    model = bertsmith.pretrain(texts=story(8), output=tmp_path / "out", model=folder_of(kind), **options)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert model.tokenizer.encode("The cat", "北京") == reference.encode("The cat", "北京")
    assert not MARKS.search((tmp_path / "out" / "report.html").read_text(encoding="utf-8"))


@pytest.mark.parametrize("task", ["tag", "qa", "choice"])
def test_a_task_is_learned_and_explained_with_byte_level_tokens(folder_of, tmp_path, task):
    rows = rows_for(task, 12)
    model = bertsmith.finetune(rows, tmp_path / "out", model=folder_of("bytes"), task=task, epochs=1, **QUICK)
    assert not MARKS.search(str(model.predict(as_input(rows[0]))) + model.explain(as_input(rows[0]))._repr_html_())


def test_a_word_that_explain_leaves_out_leaves_no_token_of_space(model_of):
    tokenizer = model_of("bytes").tokenizer
    spans = _GapSkipper(tokenizer).spans(f"a {_GAP * 3} dog")
    assert (spans.ids, spans.offsets) == (tokenizer.pieces(["a dog"])[0], [(0, 1), (6, 9)])


def test_the_export_passes_its_check_with_byte_level_tokens(folder_of, tmp_path):
    assert bertsmith.load(folder_of("bytes"), precision="fp32").export(tmp_path)["difference"] < 1e-4
