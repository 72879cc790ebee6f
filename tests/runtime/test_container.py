import json
import os

import pytest
import torch

import bertsmith
from bertsmith import BertConfig, InputError
from bertsmith.nn.memory import finetuning_micro_batch_tokens
from bertsmith.runtime import hardware
from bertsmith.runtime.hardware import CPU
from support.commands import python
from support.samples import story, write

pytestmark = pytest.mark.skipif(not hasattr(os, "sysconf"), reason="the system does not tell its memory")
GB = 2**30
NO_LIMIT = 9223372036854771712  # in version 1 of cgroups


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Puts the process on a host of 64 GB, with these lines in /proc/self/cgroup and these files in /sys."""

    def enter(memberships, files):
        monkeypatch.setattr(hardware, "_MEMBERSHIPS", write(tmp_path / "memberships", memberships))
        monkeypatch.setattr(hardware, "_CGROUPS", tmp_path / "cgroup")
        for name, limit in files.items():
            write(tmp_path / "cgroup" / name, f"{limit}\n")

    sysconf, host = os.sysconf, {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 64 * GB // 4096}
    monkeypatch.setattr(os, "sysconf", lambda name: host.get(name) or sysconf(name))
    return enter


@pytest.mark.parametrize(
    ("memberships", "files", "gigabytes"),
    [
        ("0::/\n", {"memory.max": 2 * GB}, 2),
        ("0::/\n", {"memory.max": "max"}, 64),
        ("0::/\n", {"memory.max": 100 * GB}, 64),
        ("0::/job/step\n", {"job/memory.max": 3 * GB, "job/step/memory.max": "max", "other/memory.max": GB}, 3),
        ("4:memory:/docker/id\n1:cpu,cpuacct:/\n0::/\n", {"memory/memory.limit_in_bytes": 4 * GB}, 4),
        ("4:memory:/job\n", {"memory/memory.limit_in_bytes": NO_LIMIT, "memory/job/memory.limit_in_bytes": GB}, 1),
        ("", {}, 64),
    ],
)
def test_memory_is_the_lowest_limit_over_this_process(cgroups, memberships, files, gigabytes):
    cgroups(memberships, files)
    assert CPU.memory == gigabytes * GB


def test_a_model_too_large_for_the_container_is_refused(cgroups, tmp_path):
    cgroups("0::/\n", {"memory.max": GB // 2})
    with pytest.raises(InputError, match=r"cpu .*0\.5"):
        bertsmith.pretrain(texts=story(3), output=tmp_path / "model", preset="base", steps=1)


def test_fine_tuning_takes_smaller_micro_batches_only_in_a_small_container(cgroups):
    tokens = []
    for gigabytes in (3, 8, 64):
        cgroups("0::/\n", {"memory.max": gigabytes * GB})
        tokens.append(finetuning_micro_batch_tokens(BertConfig(), 128, CPU))
    assert tokens[0] < 1100 and tokens[1:] == [2560, 2560]


@pytest.mark.parametrize(
    ("memberships", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000"}, 2),
        ("0::/\n", {"cpu.max": "max 100000"}, 8),
        ("0::/\n", {"cpu.max": "1600000 100000"}, 8),
        ("0::/job/step\n", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}, 1),
        ("1:cpu,cpuacct:/docker/id\n", {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ("1:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_the_cores_are_the_lowest_quota_over_this_process(cgroups, monkeypatch, memberships, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    cgroups(memberships, files)
    assert hardware._usable_cores() == cores


@pytest.mark.skipif(torch.cpu.get_capabilities().get("num_physical_cores", 1) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("asked", "pytorch", "openblas"),
    [({}, 1, 1), ({"OMP_NUM_THREADS": "2"}, 2, 2), ({"OPENBLAS_NUM_THREADS": "2"}, 1, 2)],
)
def test_threads_stay_within_the_quota_unless_the_user_sets_them(monkeypatch, asked, pytorch, openblas):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    code = """
import threadpoolctl, torch
from bertsmith.runtime import hardware
hardware._usable_cores = lambda: 1
hardware.Hardware.choose("cpu", "fp32")
import scipy.linalg
pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"]
print([torch.get_num_threads(), *pools])
"""
    threads, *pools = json.loads(python(code, **asked).out)
    assert threads == pytorch and set(pools) <= {openblas}
