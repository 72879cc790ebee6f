"""The CPU's resources: the memory and cores that this process may use, and a worker thread for each core.

Inside a container, the system still reports the host's memory and cores.
"""

import heapq
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Barrier
from typing import TypeVar

import joblib
import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By controller, which has no name in version 2 of cgroups.
_MEMORY_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
# Each worker reads all the weights for itself, which takes this many tokens to pay off.
_MIN_WORKER_TOKENS = 128
# The lightest load over the heaviest, below which cores would idle for longer than the workers save.
_MIN_LOAD_RATIO = 0.85


def usable_memory() -> int | None:
    """In bytes, or None if the system does not say."""
    if not hasattr(os, "sysconf"):
        return None
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_memory_limits()])


def _memory_limits() -> Iterator[int]:
    """Yields the limit of this process's cgroup, and of each above it. A container may see its own as the root."""
    for line in _MEMBERSHIPS.read_text(encoding="utf-8").splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _MEMORY_LIMIT_FILES:
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no limit is "max", or no file
                    yield int((_CGROUPS / controller / group / _MEMORY_LIMIT_FILES[controller]).read_bytes())


@cache
def keep_threads_within_quota() -> None:
    """PyTorch and OpenBLAS start a thread for each of the host's cores, even where two may be used."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    usable = joblib.cpu_count()
    if usable < torch.get_num_threads():
        torch.set_num_threads(usable)
    if usable < (os.cpu_count() or 1) and "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = str(usable)  # for SciPy's own copy, which loads later
        for library in ThreadpoolController().select(internal_api="openblas").lib_controllers:
            library.set_num_threads(min(usable, library.num_threads))


def split_evenly(items: Sequence[Item], tokens: Callable[[Item], int], workers: int) -> list[list[Item]]:
    """A list for each worker, or just one if their loads would be small or uneven. Each is sorted by size."""
    ordered = sorted(items, key=tokens, reverse=True)
    lists: list[list[Item]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for item in ordered:
        load, worker = loads[0]
        lists[worker].append(item)
        heapq.heapreplace(loads, (load + tokens(item), worker))
    lightest = min(loads)[0]
    heaviest = max(loads)[0]
    return lists if lightest >= max(_MIN_WORKER_TOKENS, _MIN_LOAD_RATIO * heaviest) else [ordered]


def run_in_workers(work: Callable[[Item], None], items: Sequence[Item], workers: int) -> None:
    """Each worker is a thread with one core. A single worker is the calling thread, with all the cores.

    Cores that share one batch wait for each other, and for Python, at every operation. So each gets its own.
    """
    if workers == 1:
        for item in items:
            work(item)
        return
    threads = torch.get_num_threads()
    ready = Barrier(workers)

    def take_one_core(_: int) -> None:
        torch.get_num_threads()  # a thread's first call would undo the setting
        torch.set_num_threads(1)
        ready.wait()

    with ThreadPoolExecutor(workers) as pool:
        try:
            list(pool.map(take_one_core, range(workers)))
        finally:
            ready.abort()
            torch.set_num_threads(threads)  # because the last call also sets what new threads start with
        list(pool.map(work, items))
