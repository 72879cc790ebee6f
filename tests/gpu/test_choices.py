"""Which GPU is taken, how large its batches are, and when it compiles."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bertsmith import InputError
from bertsmith.nn.config import preset_config
from bertsmith.nn.memory import finetuning_micro_batch_tokens, inference_batch_tokens
from bertsmith.runtime import hardware
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.runtime.ranks import ALONE
from bertsmith.training.budget import Budget
from bertsmith.training.loop import compiling_pays
from support.gpu import pretraining_on

BASE = replace(preset_config("base"), vocab_size=30_522)


@pytest.fixture
def two_gpus(monkeypatch):
    """`touched` lists the GPUs that were tried, and each try raises `error` if that is set."""
    machine = SimpleNamespace(touched=[], error=None)

    def ones(size, device):
        machine.touched.append(str(device))
        if machine.error:
            raise RuntimeError(machine.error)
        return torch.zeros(1)

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr("torch.ones", ones)
    return machine


def test_a_gpu_that_pytorch_has_no_kernels_for_is_not_chosen(two_gpus, caplog):
    assert str(Hardware.choose(None, "auto")) == "cuda in fp16"
    two_gpus.error = "CUDA error: no kernel image is available for execution on the device"
    assert Hardware.choose(None, "auto").device.type == "cpu"
    assert "CPU" in caplog.text and "Tesla V100" in caplog.text
    with pytest.raises(InputError, match=r"Tesla V100.*CUDA 12\.6"):
        Hardware.choose("cuda", "auto")


def test_a_gpu_that_is_busy_raises_an_error(two_gpus):
    two_gpus.error = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nMore advice"
    with pytest.raises(InputError, match=r"cuda.*busy or unavailable$"):
        Hardware.choose(None, "auto")


def test_each_rank_touches_only_its_own_gpu(two_gpus, monkeypatch):
    launcher = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1", "MASTER_ADDR": "unused"}
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(hardware, "join", lambda device: ALONE)
    for asked in (None, "auto", "cuda"):
        assert str(Hardware.for_training(asked, "auto").device) == "cuda:1"
    assert set(two_gpus.touched) == {"cuda:1"}
    with pytest.raises(InputError, match=r"cuda:0.*CUDA_VISIBLE_DEVICES"):
        Hardware.for_training("cuda:0", "auto")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")  # one rank on each machine may name its GPU
    assert str(Hardware.for_training("cuda:0", "auto").device) == "cuda:0"


def test_the_graphs_of_mps_are_dropped_now_and_then(monkeypatch):
    emptied = []
    monkeypatch.setattr("torch.mps.empty_cache", lambda: emptied.append(True))
    for _ in range(96):
        CPU.after_batch()
        Hardware(torch.device("mps"), "fp32").after_batch()
    assert len(emptied) == 3


def test_batches_grow_with_the_memory_of_the_gpu(monkeypatch):
    gpu = Hardware(torch.device("cuda"), "fp16")
    finetuning, inference = [], []
    for gigabytes in (2, 4, 15, 80):
        monkeypatch.setattr(Hardware, "memory", gigabytes * 2**30)
        finetuning.append(finetuning_micro_batch_tokens(BASE, 512, gpu))
        inference.append(inference_batch_tokens(BASE, 512, gpu))
    assert finetuning_micro_batch_tokens(BASE, 512, CPU) == 2560  # with memory to spare
    # A token keeps 12 * (16 * 768 + 2 * 3072 + 3 * 12 * 512) values of 2 bytes, in 60% of what 110M weights leave.
    assert finetuning == pytest.approx([512, 1718, 9728, 57_060], rel=0.01)
    # It takes 8 * 768 + 3 * 3072 + 12 * 512 values in inference, in 15% of the memory.
    assert inference == [7489, 14_979, 32_768, 32_768]


@pytest.mark.parametrize(
    ("seconds", "whole_run", "pays"),
    [
        (0, 3600, False),
        (5, 3600, False),
        (20, 3600, True),
        (120, 130, False),
        (120, 600, True),
        (3500, 3600, False),
    ],
)
def test_compiling_needs_enough_of_the_run_to_be_left(seconds, whole_run, pays):
    assert compiling_pays(seconds, seconds / whole_run) == pays


def test_a_run_that_has_compiled_stays_compiled_to_its_end(corpus_file):
    trainer = pretraining_on(CPU, corpus_file)
    trainer.budget = Budget(time=600)
    compiles = []
    for trainer.progress.seconds in (0, 30, 590):
        trainer.step()
        compiles.append(trainer.network.bert.planner.compiles)
    assert compiles == [False, True, True]
