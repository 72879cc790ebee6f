"""`fill`, `next` and `embed`, from raw text, against `transformers`."""

import json

import numpy as np
import pytest
import torch
import transformers

import bertsmith
from bertsmith import InputError
from support.oracle import TOKENS, random_reference, save_reference
from support.samples import write

pytestmark = pytest.mark.usefixtures("_no_gradients")
LENGTH = 16


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def reference():
    return random_reference(vocab_size=len(TOKENS) + 4, max_position_embeddings=LENGTH)


@pytest.fixture
def folder(tmp_path, reference):
    return save_reference(reference, tmp_path, (*TOKENS, *"今天气好"))


@pytest.fixture
def model(folder):
    return bertsmith.load(folder, precision="fp32")


@pytest.fixture
def encode(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return lambda *sides: tokenizer(*sides, return_tensors="pt")


@pytest.mark.parametrize("sides", [("The [MASK] drinks [MASK].",), ("今天[MASK]气好",), ("the cat", "[MASK] milk")])
def test_fill_gives_the_likeliest_words(model, reference, encode, sides):
    inputs = encode(*sides)
    expected = reference(**inputs).prediction_logits[inputs["input_ids"] == 4].softmax(-1)[:, 5:].topk(5)
    masks = model.predict(dict(zip(("text", "pair"), sides, strict=False)))["masks"]
    assert [[model.tokenizer.vocab[g["token"]] for g in mask] for mask in masks] == (expected.indices + 5).tolist()
    np.testing.assert_allclose([[g["score"] for g in mask] for mask in masks], expected.values, atol=1e-5)


def test_a_masks_brackets_are_not_counted_as_unknown(model, caplog):
    model.predict("the [MASK] ☃")
    assert "1 of 2 tokens" in caplog.text


def test_every_mask_of_a_long_text_is_filled_in_order(model, caplog):
    masks = model.predict("[MASK] " + "cat " * 100 + "[MASK] " + "dog " * 100 + "[MASK]")["masks"]
    assert "16 tokens" in caplog.text
    assert len(masks) == 3
    for mask, window in ((masks[0], "[MASK]" + " cat" * 13), (masks[2], "dog " * 13 + "[MASK]")):
        assert [g["score"] for g in mask] == pytest.approx([g["score"] for g in model.predict(window)["masks"][0]])


def test_next_is_class_zero(model, reference, encode):
    follows = reference(**encode("the cat", "the dog")).seq_relationship_logits.softmax(-1)[0, 0].item()
    result = model.predict({"text": "the cat", "pair": "the dog"})
    assert result["scores"]["next"] == pytest.approx(follows, abs=1e-5)
    assert result["label"] == ("next" if follows > 0.5 else "random")
    assert result["score"] == pytest.approx(max(follows, 1 - follows), abs=1e-5)


def test_a_long_pair_is_judged_where_its_texts_meet(model, caplog):
    long = model.predict({"text": "owl " * 40 + "cat " * 9, "pair": "dog " * 4})
    assert "16 tokens" in caplog.text
    assert long["score"] == pytest.approx(model.predict({"text": "cat " * 9, "pair": "dog " * 4})["score"])


def test_next_needs_a_pair(model):
    with pytest.raises(InputError, match="pair"):
        model.predict("the cat", task="next")


def test_the_default_embedding_is_the_mean_over_all_tokens(model, reference, encode):
    expected = reference.bert(**encode("the cat drinks")).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(model.embed("the cat drinks"), expected, atol=1e-5)


@pytest.mark.parametrize(("mode", "pool"), [("cls_token", lambda x: x[0]), ("max_tokens", lambda x: x.amax(0))])
def test_a_declared_pooling_and_normalisation_hold(folder, reference, encode, mode, pool):
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in modules.items()]
    write(folder / "modules.json", json.dumps(listed))
    write(
        folder / "1_Pooling/config.json",
        json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_mean_tokens": False}),
    )
    expected = pool(reference.bert(**encode("the cat drinks")).last_hidden_state[0])
    got = bertsmith.load(folder, precision="fp32").embed("the cat drinks")
    np.testing.assert_allclose(got, expected / expected.norm(), atol=1e-5)


def test_a_long_text_is_embedded_whole(model):
    halves = model.embed(["cat " * 14, "dog " * 14])
    np.testing.assert_allclose(model.embed("cat " * 14 + "dog " * 14), halves.mean(0), atol=1e-5)
