import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import bertsmith
from bertsmith import InputError
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.kernels import linear
from bertsmith.kernels.packed_linear import Int8Linear
from bertsmith.nn.batch import pack
from bertsmith.runtime.hardware import CPU, Hardware
from support.oracle import TOKENS, open_ours, padded_inputs, random_reference, save_reference
from support.outside import hub, shared
from support.samples import story
from support.tasks import TASKS, rows_for

needs_x86 = pytest.mark.skipif(not linear.HAS_ONEDNN, reason="needs oneDNN on an x86 CPU")


def cosines(one, other):
    return (one * other).sum(-1) / np.linalg.norm(one, axis=-1) / np.linalg.norm(other, axis=-1)


@pytest.fixture(
    scope="module",
    params=[
        ((), "gelu"),
        *(pytest.param(((torch.float32,), name), marks=needs_x86) for name in ("gelu", "gelu_new", "relu")),
    ],
    ids=str,
)
def twins(request, tmp_path_factory):
    onednn_types, activation = request.param
    reference = random_reference(hidden_act=activation)
    ours = open_ours(save_reference(reference, tmp_path_factory.mktemp("reference")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "_ONEDNN_TYPES", onednn_types)
        ours = optimize_for_inference(ours, CPU)
    return ours.network.bert, reference.bert


@given(lengths=st.lists(st.sampled_from([1, 2, 7, 7, 7, 40]), min_size=1, max_size=8), data=st.data())
def test_any_rows_in_any_order_equal_those_of_transformers(twins, lengths, data):
    random = np.random.default_rng(sum(lengths))
    batch = pack([random.integers(5, len(TOKENS), length) for length in lengths], [3] * len(lengths))
    rows = np.array(data.draw(st.lists(st.integers(0, sum(lengths) - 1), min_size=1, max_size=50)))
    ours, reference = twins
    with torch.no_grad():
        expected = reference(**padded_inputs(batch)).last_hidden_state[batch.owners, batch.positions]
        torch.testing.assert_close(ours.encode(batch), expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(ours.encode(batch, rows), expected[rows], atol=1e-5, rtol=0)


@needs_x86
@given(zero=st.sampled_from([24, 128]), rows=st.integers(1, 40), inputs=st.integers(1, 130), top=st.booleans())
def test_the_int8_kernel_is_exact_even_at_the_ends_of_its_range(zero, rows, inputs, top):
    limit = linear.INT8_WEIGHT_LIMIT
    with CPU.seeded(rows):
        codes = torch.randint(255 * top, 256, (rows, inputs))
        weight, scales = torch.randint(limit if top else -limit, limit + 1, (19, inputs)), torch.rand(19)
    found = linear.int8_matmul(codes.byte(), zero, linear.pack_int8_weight(weight.to(torch.int8)), scales)
    torch.testing.assert_close(found, (codes - zero) @ weight.T * scales)


@needs_x86
@pytest.mark.parametrize("activated", [False, True])
@torch.no_grad()
def test_int8_copes_with_a_loud_channel_a_loud_token_and_a_silent_one(activated):
    with CPU.seeded(0):
        layer, x = nn.Linear(256, 64), torch.randn(300, 256)
    if activated:
        x = nn.functional.gelu(x)
    else:
        x[:, 7] = 80 + 30 * x[:, 7]
        layer.weight[:, 7] /= 30
    quantized = Int8Linear([layer], x[:200], activated)
    x[-1] *= 1000
    x[-2] = 0
    gaps, sizes = (quantized(x[200:]) - layer(x[200:])).norm(dim=1), layer(x[200:]).norm(dim=1)
    assert (gaps / sizes.clamp(min=sizes.median())).max() < 0.03


@pytest.mark.parametrize("precision", ["bf16", pytest.param("int8", marks=needs_x86)])
def test_a_text_alone_equals_the_same_text_in_company(trained, precision):
    model = bertsmith.load(trained, precision=precision)
    assert cosines(model.embed("the owl"), model.embed([*story(9), "the owl", "the hen"])[-2]) > 0.999


@needs_x86
@pytest.mark.parametrize("task", TASKS)
def test_int8_scores_like_fp32_on_every_task(tuned, task):
    rows = rows_for(task, 100, seed=2)
    full, low = (bertsmith.load(tuned(task), precision=p).evaluate(rows=rows)["metrics"] for p in ("fp32", "int8"))
    # The rank correlation of near ties, and a small error of a price, move with any rounding.
    steady = full.keys() - {"spearman", "rmse"}
    assert {name: low[name] for name in steady} == pytest.approx({name: full[name] for name in steady}, abs=0.011)


@needs_x86
def test_int8_keeps_the_vectors_of_bert_base():
    name, lines = hub("google-bert/bert-base-uncased"), shared("sst2/dev.tsv").read_text("utf-8").splitlines()
    texts = ["hello", *(line.partition("\t")[0] for line in lines[1:18])]
    low = bertsmith.load(name, precision="int8")
    vectors = low.embed(texts)
    assert cosines(vectors, bertsmith.load(name, precision="fp32").embed(texts)).mean() > 0.995
    assert cosines(vectors[0], low.embed("hello")) > 0.9999


def test_int8_is_refused_for_training_and_without_its_kernel(monkeypatch):
    with pytest.raises(InputError, match="is for inference"):
        Hardware.for_training("cpu", "int8")
    monkeypatch.setattr("bertsmith.runtime.private.IS_X86_WITH_ONEDNN", False)
    with pytest.raises(InputError, match="x86"):
        Hardware.choose(None, "int8")


@pytest.mark.parametrize("precision", ["bf16", pytest.param("int8", marks=needs_x86)])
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
