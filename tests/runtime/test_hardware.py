import pytest
import torch

import bertsmith
from bertsmith import InputError
from bertsmith.nn.bert import Embeddings
from bertsmith.runtime import hardware, native
from bertsmith.runtime.hardware import CPU, Hardware
from support.samples import SPECK, story


@pytest.mark.parametrize(("avx", "amx", "chosen"), [(0, 0, "fp32"), (1, 0, "bf16"), (0, 1, "bf16")])
def test_bf16_only_where_the_processor_has_it(monkeypatch, avx, amx, chosen):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    with native.using(None):
        assert Hardware.choose("cpu", "auto").precision == chosen


def test_a_missing_device_lists_those_that_exist():
    with pytest.raises(InputError, match=r"no device 'cuda:99'.*cpu"):
        Hardware.choose("cuda:99", "auto")


def test_seeding_leaves_the_callers_random_numbers_alone():
    before = torch.get_rng_state()
    with CPU.seeded(5):
        torch.rand(3)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("quota", "asked", "started"), [(2, None, [2]), (64, None, []), (2, "64", [])])
def test_threads_stay_within_a_containers_quota_unless_the_user_sets_them(monkeypatch, quota, asked, started):
    counts = []
    monkeypatch.setenv("OMP_NUM_THREADS", asked or "")
    if not asked:
        monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("joblib.cpu_count", lambda: quota)
    monkeypatch.setattr("torch.get_num_threads", lambda: 64)
    monkeypatch.setattr("torch.set_num_threads", counts.append)
    hardware._keep_threads_within_quota.cache_clear()
    Hardware.choose("cpu", "fp32")
    assert counts == started


def test_running_out_of_memory_says_what_to_change(trained, tmp_path, monkeypatch):
    model = bertsmith.load(trained)
    monkeypatch.setattr(Embeddings, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"does not fit in the free memory of cpu.*smaller model"):
        model.embed("The cat.")
    with pytest.raises(InputError, match="Lower batch_tokens="):
        bertsmith.pretrain(texts=story(3), output=tmp_path, steps=1, recipe="paper", **SPECK)
    monkeypatch.setattr(Embeddings, "forward", lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="must match"):
        model.embed("The cat.")


def test_weights_larger_than_the_machine_are_not_read(trained, monkeypatch):
    monkeypatch.setattr(Hardware, "memory", 1000)
    with pytest.raises(InputError, match="Use a smaller model"):
        bertsmith.load(trained)
