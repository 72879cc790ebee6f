import pytest
import torch

from bertsmith import InputError
from bertsmith.nn import hardware
from bertsmith.nn.hardware import CPU, Hardware


@pytest.mark.parametrize(("avx", "amx", "chosen"), [(0, 0, "fp32"), (1, 0, "bf16"), (0, 1, "bf16")])
def test_bf16_only_where_the_processor_has_it(monkeypatch, avx, amx, chosen):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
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
