"""What a GPU does. Without one, the same code runs on the CPU with a plain stand-in for the flash kernel."""

import copy
import logging
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from bertsmith.data.options import ReadOptions
from bertsmith.data.sources import open_source
from bertsmith.kernels import flash_attention, linear
from bertsmith.nn import layout
from bertsmith.nn.architecture import Architecture
from bertsmith.runs.pretraining import PretrainJob
from bertsmith.runs.recipes import PretrainOptions
from bertsmith.runtime.compiling import Compiled
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.tasks.objectives.pretraining import step_losses
from bertsmith.training import loop
from support.oracle import random_batch

HAS_FLASH = torch.cuda.is_available() and flash_attention.has_flash(torch.device("cuda"))


@torch.compiler.disable
def plain_varlen(query, key, value, query_offsets, key_offsets, longest_query, longest_key):
    assert query_offsets.dtype == torch.int32 and query.dtype.itemsize == 2
    edges = key_offsets.tolist()
    assert edges[-1] == len(key)
    assert all(0 < end - start <= longest_key for start, end in pairwise(edges))
    texts = [[x[start:end].transpose(0, 1).float() for x in (query, key, value)] for start, end in pairwise(edges)]
    with torch.autocast("cpu", enabled=False):
        parts = [functional.scaled_dot_product_attention(*text).transpose(0, 1) for text in texts]
    return torch.cat(parts).to(query.dtype)


@pytest.fixture(params=["cpu", "cuda"])
def hardware(request, monkeypatch):
    if request.param == "cuda":
        if not HAS_FLASH:
            pytest.skip("needs a GPU with flash attention")
        yield Hardware.choose("cuda", "bf16")
    else:
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend="aot_eager", **options))
        monkeypatch.setattr(flash_attention, "has_flash", lambda device: True)
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", plain_varlen)
        monkeypatch.setattr(linear, "_ONEDNN_TYPES", ())
        # In fp16 the CPU also takes the GPU's way to the loss.
        yield Hardware.choose("cpu", "fp16")
    layout.compiled_block.cache_clear()


def run_on(hardware, corpus_file, **options):
    options = PretrainOptions(layers=2, hidden=64, max_length=32, batch_tokens=200, steps=100, **options)
    run = PretrainJob(options, hardware, open_source(corpus_file, None, ReadOptions())).set_up()
    return run.trainer, run.objective


def gradient(network, words, step, hardware):
    (loss,) = (compute() for compute in step_losses(network, words, step, hardware, 1000))
    (loss * 256).backward()
    return loss.item(), torch.cat([p.grad.to_dense().flatten().cpu() for p in network.parameters()])


@pytest.mark.parametrize("compiles", [False, True])
def test_flash_attention_gives_the_loss_and_gradients_of_the_cpu(hardware, corpus_file, compiles, caplog):
    _, objective = run_on(CPU, corpus_file)
    network, words = objective.start.network.eval(), len(objective.start.tokenizer)
    step = next(step for step in objective.steps(()) if step.tokens % 16)  # so that there are filler rows
    twin = copy.deepcopy(network).to(hardware.device)
    twin.bert.planner.compiles = compiles
    with caplog.at_level(logging.INFO, "bertsmith"):
        loss, got = gradient(twin, words, step, hardware)
    expected_loss, expected = gradient(network, words, step, CPU)
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert (got - expected).norm() < 0.05 * expected.norm()
    assert layout.compiled_block.cache_info().currsize == compiles
    assert "torch.compile failed" not in caplog.text


def test_only_what_the_kernel_can_do_is_sent_to_it(hardware):
    def attention(lengths=(3, 9), dtype=hardware.dtype, head_width=32, training=False, **architecture):
        batch, weight = random_batch(lengths), torch.zeros(1, device=hardware.device, dtype=dtype)
        config = Architecture(hidden_size=2 * head_width, num_attention_heads=2, **architecture)
        return layout.Planner(config).lay_out(batch, None, weight, training).attention

    assert attention().offsets.tolist() == [0, 3, 12, 16]
    assert attention(lengths=(7, 9)).offsets.tolist() == [0, 7, 16]
    for unsuited in (
        attention(training=True),
        attention(dtype=torch.float32),
        attention(head_width=4),
        attention(relative_buckets=32),
    ):
        assert not isinstance(unsuited, flash_attention.FlashAttention)


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert operator.overloadpacket not in (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)
        return operator(*arguments, **options or {})


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_step_does_not_wait_for_the_device(hardware, corpus_file):
    trainer, _ = run_on(hardware, corpus_file)
    trainer.step()
    with no_waiting() if hardware.device.type == "cuda" else NoReading():
        trainer.step()
    assert trainer.progress.steps == 2


def test_only_a_long_run_calls_the_compiler(hardware, corpus_file, monkeypatch):
    graphs = []

    def recording(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **options: torch._dynamo.optimize(recording, **options)(f))
    trainer, _ = run_on(hardware, corpus_file)
    trainer.step()
    assert not graphs
    trainer.progress.seconds = loop.SECONDS_BEFORE_COMPILING
    trainer.step()
    assert graphs


def test_a_missing_compiler_is_said_once_and_stops_nothing(monkeypatch, caplog):
    def missing(graph, inputs):
        raise RuntimeError("no C compiler")

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend=missing, **options))
    doubled = Compiled(lambda x: 2 * x)
    with caplog.at_level(logging.INFO, "bertsmith"):
        assert [doubled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert caplog.text.count("torch.compile failed") == 1


def test_starting_up_does_not_load_the_compiler():
    script = "import sys, bertsmith.workflows.model; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], encoding="utf-8").strip() == "False"
