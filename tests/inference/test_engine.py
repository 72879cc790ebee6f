import re
from itertools import count, islice

import numpy as np
import pytest

import bertsmith
from bertsmith import InputError
from bertsmith.inference.engine import Engine
from bertsmith.inference.predict import stream_predictions
from bertsmith.model import loaded_model
from bertsmith.options import PredictOptions
from support.samples import story


@pytest.fixture(scope="module")
def model(trained):
    return bertsmith.load(trained, precision="fp32")


def test_each_input_gets_its_own_prediction_in_order_across_batches(model):
    texts = [text[: 7 * index] for index, text in enumerate(story(120))]
    np.testing.assert_allclose(model.embed(texts), [model.embed(text) for text in texts], atol=1e-5)


def test_inputs_without_a_mask_keep_their_place_and_are_counted(model, caplog):
    results = model.predict(["", "[MASK]", "the barn", "[MASK] [MASK]", " "])
    assert [result["masks"] and len(result["masks"]) for result in results] == [None, 1, [], 2, None]
    assert re.search(r"\b1 input.*\[MASK\]", caplog.text)
    assert re.search(r"\b2 inputs.*blank", caplog.text)


def test_no_inputs(model):
    assert model.predict([]) == []
    assert model.embed([]).shape == (0, 64)


@pytest.mark.parametrize("rest", ["[MASK]", ""])
def test_predictions_stream_before_the_inputs_end(model, rest):
    asked = count()
    inputs = (rest if next(asked) else "[MASK]" for _ in range(100_000))
    assert len(list(islice(stream_predictions(loaded_model(model), inputs, PredictOptions()), 5))) == 5
    assert next(asked) < 2000


@pytest.mark.parametrize("given", [None, 7, [None], [{"pair": "a"}], b"bytes"], ids=repr)
def test_what_is_not_text_is_refused(model, given):
    with pytest.raises(InputError, match="string"):
        model.predict(given)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_stays_close(trained, model, precision):
    texts = ["", *story(3)]
    low, full = bertsmith.load(trained, precision=precision).embed(texts), model.embed(texts)
    assert ((low * full).sum(1) / np.linalg.norm(low, axis=1) / np.linalg.norm(full, axis=1)).min() > 0.999


def test_progress_is_logged_once_a_minute(model, monkeypatch, caplog):
    monkeypatch.setattr("bertsmith.notes.monotonic", count().__next__)
    model.embed(["a barn"] * 50)
    assert "so far" not in caplog.text
    model.embed(["a barn"] * 150)
    assert caplog.text.count("so far") == 2


def test_the_overlapped_order_of_a_gpu_gives_the_same_predictions(model, monkeypatch):
    texts = [text[: 9 * index] for index, text in enumerate(story(60))]  # some need several windows
    expected = model.embed(texts)
    monkeypatch.setattr(Engine, "_on_cuda", True)
    monkeypatch.setattr(Engine, "batch_tokens", 200)
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-5)
    assert [len(result["masks"]) for result in model.predict(["owl", "[MASK] [MASK]", "owl"])] == [0, 2, 0]
