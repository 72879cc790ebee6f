"""The packed attention kernels and the compiler, on a GPU if there is one, and on the CPU."""

import copy
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import bertsmith
from bertsmith.kernels import gpu_attention, torch_attention
from bertsmith.kernels.gpu_attention import PackedAttention, efficient_kernel, flash_kernel
from bertsmith.nn import layout
from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.config import Architecture, BlockKind
from bertsmith.nn.layout import Compiled
from bertsmith.pretraining.objective import PretrainingLoss
from bertsmith.runtime import native
from bertsmith.runtime.hardware import CPU, Hardware
from support.attention_operators import attention_operators_on_the_cpu
from support.families import random_model
from support.gpu import HAS_GPU, pretraining_on
from support.oracle import open_ours, padded_inputs, random_batch, save_reference
from support.samples import SPECK, story
from support.tasks import QUICK, rows_for

KERNELS = {"flash": flash_kernel, "efficient": efficient_kernel}


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]


@pytest.fixture(params=["cpu", "cuda"])
def hardware(request, kernel, monkeypatch):
    """A device that has only `kernel`."""
    if request.param == "cuda":
        if not HAS_GPU:
            pytest.skip("needs a GPU")
        # Each kernel in the type that it usually gets: flash on Ampere or later, and the other on a T4.
        chosen = Hardware.choose("cuda", "bf16" if kernel is flash_kernel else "fp16")
        if kernel not in gpu_attention.usable_kernels(chosen.device, chosen.dtype, 64):
            pytest.skip("this GPU lacks the kernel")
    else:
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, **{"backend": "aot_eager"} | options))
        # In fp16 the CPU also takes the GPU's way to the loss.
        chosen = Hardware.choose("cpu", "fp16")

    def only_this_kernel(device, dtype, head_width):
        return (kernel,) if (device.type, dtype) == (chosen.device.type, chosen.dtype) else ()

    monkeypatch.setattr(gpu_attention, "usable_kernels", only_this_kernel)
    with attention_operators_on_the_cpu():
        yield chosen
    layout.compiled_block.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize("lengths", [[3, 150, 1, 40], [2], [5, 9], [114], [130, 200]], ids=str)
@pytest.mark.parametrize("window", [None, 4])
def test_a_packed_kernel_gives_the_formula_and_its_gradients(hardware, kernel, window, lengths):
    if window and kernel is efficient_kernel:
        pytest.skip("it is never given a window")
    batch = random_batch(lengths)
    tokens, rows = len(batch.ids), len(batch.ids) + 14
    inputs = torch.randn(4, rows, 128, generator=torch.Generator().manual_seed(0)).to(hardware.dtype)

    def results(attention, query, key, value, upstream):
        leaves = [x.clone().requires_grad_() for x in (query, key, value)]
        attended = attention(*leaves, window, None, 0.0)
        return torch.stack([attended, *torch.autograd.grad(attended, leaves, upstream)]).float().cpu()

    plain = PlainAttention(torch.from_numpy(batch.text_of_row), torch.from_numpy(batch.positions), 2)
    packed = PackedAttention.of(kernel, batch.lengths, rows, 2, hardware.device)
    got = results(packed, *inputs.to(hardware.device))
    assert got.isfinite().all()  # the padding rows too
    torch.testing.assert_close(got[:, :tokens], results(plain, *inputs[:, :tokens].float()), atol=0.05, rtol=0.02)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kernel", [flash_kernel])
def test_dropout_follows_the_seed_and_the_backward_pass_drops_the_same_weights(hardware, kernel, compiles):
    # With no scores and the identity for values, the output is the matrix of weights itself.
    zeros = torch.zeros(64, 64, device=hardware.device, dtype=hardware.dtype)
    identity = torch.eye(64).to(zeros)
    attention = PackedAttention.of(kernel, random_batch([64]).lengths, 64, 1, hardware.device)
    attend = PackedAttention.__call__
    if compiles:
        attend = torch.compile(attend, dynamic=True, fullgraph=True)

    def weights_and_gradient(seed):
        value = identity.clone().requires_grad_()
        with hardware.seeded(seed):
            weights = attend(attention, zeros, zeros, value, None, None, 0.25)
        return weights, torch.autograd.grad(weights, value, identity)[0]

    weights, gradient = weights_and_gradient(1)
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert weights.max().item() == pytest.approx(1 / 64 / 0.75, rel=0.02)
    torch.testing.assert_close(gradient, weights.T, atol=1e-3, rtol=0)
    assert torch.equal(weights, weights_and_gradient(1)[0])
    assert not torch.equal(weights, weights_and_gradient(2)[0])


def gradient(network, words, step, hardware):
    (loss,) = (compute() for compute in PretrainingLoss(network, words, hardware, 1000).per_micro_batch(step))
    (loss * 256).backward()
    return loss.item(), torch.cat([p.grad.to_dense().flatten().cpu() for p in network.parameters()])


@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_has_the_loss_and_gradients_of_the_cpu(hardware, corpus_file, compiles, caplog):
    objective = pretraining_on(CPU, corpus_file).objective
    network, words = objective.model.network.eval(), len(objective.model.tokenizer)
    step = next(step for step in objective.steps(()) if step.tokens % 16)  # so that there are padding rows
    twin = copy.deepcopy(network).to(hardware.device)
    twin.bert.planner.compiles = compiles
    loss, got = gradient(twin, words, step, hardware)
    expected_loss, expected = gradient(network, words, step, CPU)
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert (got - expected).norm() < 0.05 * expected.norm()
    assert layout.compiled_block.cache_info().currsize == compiles
    assert "torch.compile" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["cpu"], indirect=True)
def test_inductor_compiles_a_block_around_the_operator(hardware, corpus_file, caplog, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="inductor"))
    test_a_step_has_the_loss_and_gradients_of_the_cpu(hardware, corpus_file, True, caplog)


def test_one_graph_with_the_attention_in_it_serves_every_block_and_batch(
    hardware, kernel, corpus_file, monkeypatch
):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    compile = torch.compile
    backend = aot_autograd(fw_compiler=record, bw_compiler=record)
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend=backend, **options))
    trainer = pretraining_on(hardware, corpus_file)
    trainer.step()
    assert not graphs
    trainer.compiles = True
    for _ in range(4):
        trainer.step()
    forward, backward = graphs
    name = "flash" if kernel is flash_kernel else "efficient"
    assert f"_{name}_attention_forward" in forward
    assert f"_{name}_attention_backward" in backward


@pytest.mark.parametrize("compiles", [False, True])
def test_a_batch_of_few_rows_trains_between_larger_ones(hardware, corpus_file, compiles, caplog):
    bert = pretraining_on(CPU, corpus_file).objective.model.network.bert.to(hardware.device).eval()
    bert.planner.compiles = compiles
    for lengths in ([30, 7], [30] * 9, [3]):
        bert.zero_grad()
        with hardware.autocast():
            bert.encode(random_batch(lengths)).float().square().mean().backward()
        assert all(p.grad.isfinite().all() for p in bert.blocks.parameters())
    assert "torch.compile" not in caplog.text


@pytest.mark.parametrize("variant", ["bert", "modernbert", "mpnet"])
def test_inference_gives_the_vectors_of_transformers(hardware, variant, tmp_path):
    reference = random_model(variant, "Model")
    bert = open_ours(save_reference(reference, tmp_path)).network.bert.to(hardware.device)
    batch = random_batch([3, 150, 40])
    inputs = padded_inputs(batch, reference.config.pad_token_id)
    if variant != "bert":
        del inputs["token_type_ids"]
    with torch.inference_mode():
        expected = reference(**inputs).last_hidden_state[inputs["attention_mask"].bool()]
        with hardware.autocast():
            got = bert.encode(batch).float().cpu()
    assert (got - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("hardware", ["cuda"], indirect=True)
def test_a_step_on_a_real_gpu_never_waits(hardware, corpus_file):
    trainer = pretraining_on(hardware, corpus_file)
    trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.progress.steps == 2


def test_only_what_a_kernel_can_do_is_sent_to_it(hardware, kernel):
    def attention(lengths=(3, 9), training=False, **architecture):
        weight = torch.zeros(1, device=hardware.device, dtype=hardware.dtype)
        config = Architecture(hidden_size=64, num_attention_heads=2, num_hidden_layers=1, **architecture)
        return layout.Planner(config).lay_out(random_batch(lengths), None, weight, training).attention(2)

    assert attention().offsets.tolist() == [0, 3, 12, 16]
    assert attention(lengths=(7, 9)).offsets.tolist() == [0, 7, 16]
    assert isinstance(attention(block_kinds=(BlockKind(rotary_base=10_000),)), PackedAttention)
    for needs_flash in (attention(training=True), attention(block_kinds=(BlockKind(window=4),))):
        assert isinstance(needs_flash, PackedAttention) == (kernel is flash_kernel)
    assert not isinstance(attention(relative_buckets=32), PackedAttention)
    assert not isinstance(attention(lengths=[1] * 65_535), PackedAttention)


@pytest.mark.parametrize("head_width", [4, 20, 136])
def test_an_odd_head_width_is_padded(head_width):
    assert gpu_attention.usable_kernels(torch.device("cuda"), torch.float16, head_width) == ()


def test_a_pytorch_without_the_operators_warns_once(monkeypatch, caplog):
    assert all(hasattr(torch.ops.aten, name) for name in gpu_attention._OPERATORS)
    monkeypatch.setattr(gpu_attention, "_OPERATORS", ("_renamed_attention",))
    for _ in range(2):
        assert gpu_attention.usable_kernels(torch.device("cuda:7"), torch.float16, 64) == ()
    assert caplog.text.count("_renamed_attention") == 1


def test_padded_attention_avoids_cudnn_and_too_many_texts(monkeypatch):
    calls = []
    attend = torch.nn.functional.scaled_dot_product_attention

    def watched(query, *arguments):
        calls.append((len(query), torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, *arguments)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    query, key, value = torch.randn(3, 65_540, 1, 2, 8, device="cuda" if HAS_GPU else "cpu")
    bias = torch.randn(65_540, 1, 1, 2, device=query.device)
    got = gpu_attention.padded_gpu_kernel(query, key, value, bias, 0.0)
    torch.testing.assert_close(got, (query @ key.mT / 8**0.5 + bias).softmax(-1) @ value, atol=1e-3, rtol=0)
    assert calls == [(65_535, False), (5, False)]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_few_rows_train_where_attention_has_no_dropout_without_a_gradient(tmp_path, monkeypatch):
    attend, frozen_calls = torch.nn.functional.scaled_dot_product_attention, []

    def as_on_mps(query, key, value, bias=None, dropout=0.0):
        if dropout and not (torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))):
            raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
        return attend(query, key, value, bias, dropout)

    def watched(query, key, value, bias, dropout):
        frozen_calls.append(dropout > 0 and not query.requires_grad)
        return gpu_attention.padded_gpu_kernel(query, key, value, bias, dropout)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", as_on_mps)
    monkeypatch.setattr(torch_attention, "cpu_training_kernel", watched)
    start = bertsmith.pretrain(texts=story(4), output=tmp_path / "start", steps=1, **SPECK | {"layers": 3})
    with native.using(None):
        bertsmith.finetune(rows=rows_for("classify", 30), output=tmp_path / "tuned", model=start, steps=2, **QUICK)
    assert any(frozen_calls)


def test_padded_attention_with_dropout_is_that_of_pytorch():
    query, key, value, bias = torch.randn(4, 3, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    with CPU.seeded(0):
        expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, bias, 0.25)
    with CPU.seeded(0):
        torch.testing.assert_close(gpu_attention.padded_gpu_kernel(query, key, value, bias, 0.25), expected)


def test_a_missing_compiler_warns_once_and_stops_nothing(monkeypatch, caplog):
    def missing(graph, inputs):
        raise RuntimeError("no C compiler")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend=missing, **options))
    doubled = Compiled(lambda x: 2 * x)
    assert [doubled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert caplog.text.count("torch.compile") == 1


def test_starting_up_does_not_load_the_compiler():
    script = "import sys, bertsmith; bertsmith.Model; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], encoding="utf-8").strip() == "False"


@pytest.mark.parametrize(
    "compiler",
    [SimpleNamespace(), SimpleNamespace(exc=SimpleNamespace(TorchDynamoException=OSError), config=object())],
)
def test_a_compiler_without_the_private_names_that_we_use_is_not_used(monkeypatch, caplog, compiler):
    monkeypatch.setattr(torch, "compile", lambda function, **options: pytest.fail)
    monkeypatch.setattr(torch, "_dynamo", compiler)
    doubled = Compiled(lambda x: 2 * x)
    assert [doubled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert caplog.text.count("torch.compile") == 1
