"""`likelihood`, and the phrases of `fill`."""

import itertools
import re

import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

import bertsmith
from support.commands import call
from support.oracle import random_reference, save_reference
from support.outside import hub
from support.samples import SPECIALS

TOKENS = (*SPECIALS, "the", "owl", "##s", "hunt", "北", "京", ".")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    network = random_reference(transformers.BertForMaskedLM, vocab_size=len(TOKENS), max_position_embeddings=16)
    folder = save_reference(network, tmp_path_factory.mktemp("reference"), TOKENS)
    return network, transformers.BertTokenizer.from_pretrained(folder), bertsmith.load(folder, precision="fp32")


@torch.no_grad()
def log_chances(network, inputs, row):
    return network(**inputs).logits[0, row].log_softmax(-1)


@pytest.mark.parametrize("pair", [None, "北京 hunts."])
def test_each_token_is_scored_as_transformers_scores_it_masked(reference, pair):
    network, tokenizer, model = reference
    sides = [" The OWLS hunt.", pair]
    result, expected = model.predict({"text": sides[0], "pair": pair}, task="likelihood"), []
    for row, truth in enumerate(tokenizer(*sides)["input_ids"]):
        if truth >= len(SPECIALS):
            inputs = tokenizer(*sides, return_tensors="pt")
            inputs["input_ids"][0, row] = tokenizer.mask_token_id
            chances = log_chances(network, inputs, row)
            expected.append((float(chances[truth]), TOKENS[5 + chances[5:].argmax()]))
    scores, best = zip(*expected, strict=True)
    assert result["log_likelihood"] == pytest.approx(sum(scores), abs=1e-4)
    assert [token["score"] for token in result["tokens"]] == pytest.approx(torch.tensor(scores).exp(), abs=1e-5)
    assert tuple(token["suggestions"][0]["token"] for token in result["tokens"]) == best
    quoted = [sides[token["segment"]][token["start"] : token["end"]] for token in result["tokens"]]
    assert quoted == [token["text"] for token in result["tokens"]]
    assert quoted == ["The", "OWL", "S", "hunt", "."] + ["北", "京", "hunt", "s", "."] * bool(pair)


@given(st.lists(st.sampled_from(["the", "owl" + "s" * 9, "北", "😀", "[MASK]", "[MASK][MASK]"]), max_size=12))
def test_at_any_length_every_token_is_scored_and_every_run_of_masks_is_a_phrase(reference, words):
    _, tokenizer, model = reference
    text = " ".join([*words, *["the"] * (2 * len(words) + 1)])  # so that most words are known
    scored = model.predict(text, task="likelihood")["tokens"]
    assert [token["token"] for token in scored] == model.tokenizer.tokenize(text)["tokens"][1:-1]
    groups = itertools.groupby(tokenizer.tokenize(text), lambda token: token == "[MASK]")
    sizes = [len(list(run)) for is_mask, run in groups if is_mask]
    assume(max(sizes, default=0) <= 4)  # a longer run may pass the edge of so small a window
    firsts = [sum(sizes[:n]) for n, size in enumerate(sizes) if size > 1]
    assert [phrase["masks"][0] for phrase in model.predict(text)["phrases"]] == firsts


def test_a_phrase_is_the_best_of_all_by_the_chain_rule(reference):
    network, tokenizer, model = reference
    text, joint = "[MASK] the {} [MASK] .", {}
    firsts = log_chances(network, tokenizer(text.format("[MASK]"), return_tensors="pt"), 3)
    for first in range(5, len(TOKENS)):
        inputs = tokenizer(text.format("[MASK]"), return_tensors="pt")
        inputs["input_ids"][0, 3] = first
        chances = (firsts[first] + log_chances(network, inputs, 4)).exp().tolist()
        joint |= {(TOKENS[first], TOKENS[second]): chances[second] for second in range(5, len(TOKENS))}
    best = sorted(joint, key=joint.get, reverse=True)[:5]
    (phrase,) = model.predict(text.format("[MASK]"))["phrases"]
    assert phrase["masks"] == [1, 2] and [tuple(guess["tokens"]) for guess in phrase["guesses"]] == best
    assert [guess["score"] for guess in phrase["guesses"]] == pytest.approx(
        [joint[pair] for pair in best], abs=1e-6
    )


def test_what_would_take_too_long_is_reported(reference, caplog):
    model = reference[2]
    assert model.predict("[MASK]" * 9)["phrases"] == []
    assert len(model.predict("[MASK][MASK] the " * 17)["phrases"]) == 16
    assert caplog.text.count("8 masks") == 2
    with pytest.raises(bertsmith.InputError, match="10,000 tokens"):
        model.predict("the " * 10_001, task="likelihood")


def test_our_own_model_finds_a_replaced_word(trained):
    lines = call("predict", trained, "--task", "likelihood", "The bee makes honey grass the barn.").out.splitlines()
    assert re.match(r"  unlikely: grass \S+, beside in ", lines[2])


@pytest.mark.parametrize(
    ("name", "text", "typo", "correction", "masked", "word"),
    [
        (
            "uncased",
            "I recieved your letter this morning.",
            "recieved",
            "received",
            "He moved to [MASK] [MASK] in 1990.",
            "san francisco",
        ),
        ("chinese", "今天天汽很好，我们去公园散步。", "汽", "气", "我们去[MASK][MASK][MASK]借书。", "图书馆"),
    ],
)
def test_googles_models_correct_a_typo_and_fill_a_word(name, text, typo, correction, masked, word):
    model = bertsmith.load(hub(f"google-bert/bert-base-{name}"), precision="fp32")
    (suspect,) = model.predict(text, task="likelihood")["suspects"]
    assert (suspect["text"], text[suspect["start"] : suspect["end"]]) == (typo, typo)
    assert suspect["suggestions"][0]["token"] == correction
    assert model.predict(text.replace(typo, correction) + " 😈", task="likelihood")["suspects"] == []
    assert model.predict(masked)["phrases"][0]["guesses"][0]["text"] == word
