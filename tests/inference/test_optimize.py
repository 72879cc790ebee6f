import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith.inference.loaded import optimize_for_inference
from bertsmith.nn.batch import pack
from bertsmith.runtime import native
from bertsmith.runtime.hardware import CPU, Hardware
from support.oracle import TOKENS, open_ours, padded_inputs, random_reference, save_reference
from support.outside import hub, shared
from support.samples import story
from support.tasks import TASKS, rows_for


def cosines(one, other):
    return (one * other).sum(-1) / np.linalg.norm(one, axis=-1) / np.linalg.norm(other, axis=-1)


@pytest.fixture(scope="module", params=["gelu", "gelu_new", "relu", "without kernels"])
def ours_and_reference(request, tmp_path_factory):
    is_plain = request.param == "without kernels"
    reference = random_reference(hidden_act="gelu" if is_plain else request.param)
    ours = open_ours(save_reference(reference, tmp_path_factory.mktemp("reference")))
    kernels = None if is_plain else native.active()
    with native.using(kernels):
        return optimize_for_inference(ours, CPU).network.bert, reference.bert, kernels


@given(lengths=st.lists(st.sampled_from([1, 2, 7, 7, 7, 40]), min_size=1, max_size=8), data=st.data())
def test_any_rows_in_any_order_equal_those_of_transformers(ours_and_reference, lengths, data):
    random = np.random.default_rng(sum(lengths))
    batch = pack([random.integers(5, len(TOKENS), length) for length in lengths], [3] * len(lengths))
    rows = np.array(data.draw(st.lists(st.integers(0, sum(lengths) - 1), min_size=1, max_size=50)))
    ours, reference, kernels = ours_and_reference
    with torch.no_grad(), native.using(kernels):
        expected = reference(**padded_inputs(batch)).last_hidden_state[batch.text_of_row, batch.positions]
        torch.testing.assert_close(ours.encode(batch), expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(ours.encode(batch, rows), expected[rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "int16", "int8"])
def test_a_text_alone_equals_the_same_text_in_a_batch(trained, precision):
    model = bertsmith.load(trained, precision=precision)
    assert cosines(model.embed("the owl"), model.embed([*story(9), "the owl", "the hen"])[-2]) > 0.999


@pytest.mark.parametrize("task", TASKS)
def test_int8_scores_like_fp32_on_every_task(tuned, task):
    rows = rows_for(task, 100, seed=2)
    full, low = (bertsmith.load(tuned(task), precision=p).evaluate(rows=rows)["metrics"] for p in ("fp32", "int8"))
    # The rank correlation of near ties, and a small error of a price, move with any rounding.
    steady = full.keys() - {"spearman", "rmse"}
    assert {name: low[name] for name in steady} == pytest.approx({name: full[name] for name in steady}, abs=0.011)


@pytest.mark.parametrize(("precision", "least"), [("int16", 0.99999), ("int8", 0.998)])
def test_integers_keep_the_vectors_of_bert_base(precision, least):
    name, lines = hub("google-bert/bert-base-uncased"), shared("sst2/dev.tsv").read_text("utf-8").splitlines()
    texts = ["hello", *(line.partition("\t")[0] for line in lines[1:18])]
    low = bertsmith.load(name, precision=precision)
    vectors = low.embed(texts)
    assert cosines(vectors, bertsmith.load(name, precision="fp32").embed(texts)).mean() > least
    assert cosines(vectors[0], low.embed("hello")) > 0.9999


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_integers_need_the_kernels(precision, caplog):
    with native.using(None):
        assert (
            Hardware.choose(None, precision)
            == Hardware.for_training(None, precision)
            == Hardware.choose("cpu", "auto")
        )
    assert precision in caplog.text and "kernels" in caplog.text


def test_on_avx2_the_default_infers_in_int16(trained):
    if "avx2" not in native.runnable_sets():
        pytest.skip("needs AVX2")
    with native.using(native.load("avx2")):
        vectors = {
            name: bertsmith.load(trained, precision=name).embed("the owl") for name in ("auto", "int16", "fp32")
        }
    assert np.array_equal(vectors["auto"], vectors["int16"])
    assert not np.array_equal(vectors["auto"], vectors["fp32"])


@pytest.mark.parametrize("precision", ["bf16", "int16", "int8"])
def test_the_stored_model_stays_whole(tuned, precision):
    stored, untouched = open_ours(tuned("classify")), open_ours(tuned("classify"))
    optimize_for_inference(stored, Hardware.choose("cpu", precision))
    batch = pack([[2, 9, 8, 3]], [4])
    torch.testing.assert_close(stored.head.network.state_dict(), untouched.head.network.state_dict())
    assert torch.equal(stored.network.bert.encode(batch), untouched.network.bert.encode(batch))


def test_explain_and_export_need_no_folder(tuned, tmp_path):
    model = bertsmith.load(shutil.copytree(tuned("classify"), tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    assert "owl" in model.explain("The owl.")
    assert model.export(tmp_path / "onnx")["difference"] < 1e-4
