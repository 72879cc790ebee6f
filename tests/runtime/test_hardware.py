from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import bertsmith
from bertsmith import InputError
from bertsmith.nn.bert import Embeddings
from bertsmith.runtime import hardware, native, ranks
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.runtime.instruction_sets import SETS_WITH_BF16
from support.samples import SPECK, story


@pytest.mark.parametrize(("avx", "amx", "chosen"), [(0, 0, "fp32"), (1, 0, "bf16"), (0, 1, "bf16")])
def test_bf16_only_where_the_processor_has_it(monkeypatch, avx, amx, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": avx, "amx_tile": amx})
    with native.using(None):
        assert Hardware.choose("cpu", "auto").precision == chosen


@pytest.mark.parametrize(
    ("kernels", "asked", "multiplies_in", "around"),
    [
        ("avx2", "auto", "int8", "fp32"),
        ("avx512_bf16", "auto", "int8", "bf16"),
        ("amx", "auto", None, "bf16"),
        ("neon_dot", "auto", "int8", "fp32"),
        ("amx", "int8", "int8", "bf16"),
        ("avx2", "int16", "int16", "fp32"),
        ("avx512_bf16", "fp32", None, "fp32"),
        ("avx512_bf16", "bf16", None, "bf16"),
    ],
)
def test_auto_trains_in_int8_where_that_is_fastest(monkeypatch, kernels, asked, multiplies_in, around):
    monkeypatch.setattr(native, "sys", SimpleNamespace(platform="linux"))
    with native.using(SimpleNamespace(name=kernels, has_bf16=kernels in SETS_WITH_BF16)):
        chosen = Hardware.for_training("cpu", asked)
    assert (chosen.integers, chosen.precision) == (multiplies_in, around)


def test_a_mac_trains_in_floats_for_its_matrix_unit(monkeypatch):
    monkeypatch.setattr(native, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(native, "_requested_set", lambda: "")
    with native.using(SimpleNamespace(name="neon_dot", has_bf16=False)):
        assert str(Hardware.for_training("cpu", "auto")) == "cpu in fp32 (torch kernels)"


def test_a_missing_device_lists_those_that_exist(tmp_path):
    with pytest.raises(InputError, match=r"cuda:99.*cpu"):
        bertsmith.pretrain(texts=story(3), output=tmp_path, device="cuda:99")


def test_seeding_leaves_the_callers_random_numbers_alone():
    before = torch.get_rng_state()
    with CPU.seeded(5):
        torch.rand(3)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_join_by_a_backend_that_the_build_has(monkeypatch, has_nccl, backend):
    distributed = Mock(is_nccl_available=lambda: has_nccl, is_initialized=lambda: False, get_rank=lambda: 0)
    monkeypatch.setattr(ranks, "distributed", distributed)
    monkeypatch.setattr("torch.cuda.set_device", Mock())
    monkeypatch.setattr("atexit.register", Mock())
    ranks.join.__wrapped__(torch.device("cuda:0"))
    distributed.init_process_group.assert_called_once_with(backend)


def test_ranks_refuse_mps(monkeypatch):
    monkeypatch.setattr(hardware, "launched_rank", lambda: 0)
    with pytest.raises(InputError, match=r"mps.*torchrun"):
        Hardware.for_training("mps", "auto")


def test_an_out_of_memory_error_gives_a_remedy(trained, tmp_path, monkeypatch):
    model = bertsmith.load(trained)
    monkeypatch.setattr(Embeddings, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"memory of cpu.*smaller model"):
        model.embed("The cat.")
    with pytest.raises(InputError, match=r"memory.*batch_tokens="):
        bertsmith.pretrain(texts=story(3), output=tmp_path, steps=1, recipe="paper", **SPECK)
    monkeypatch.setattr(Embeddings, "forward", lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="must match"):
        model.embed("The cat.")


def test_weights_larger_than_the_machine_are_not_read(trained, monkeypatch):
    monkeypatch.setattr(Hardware, "memory", 1000)
    with pytest.raises(InputError, match="smaller model"):
        bertsmith.load(trained)
