"""A worker thread for each CPU core, for inference.

Cores that share one batch wait for each other, and for Python, at every operation. So each core gets its own batch.
"""

import heapq
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from threading import Barrier
from typing import TypeVar

import torch

Item = TypeVar("Item")

# Each worker reads all the weights for itself, which takes this many tokens to pay off.
_MIN_WORKER_TOKENS = 128
# The lightest load over the heaviest, below which cores would idle for longer than the workers save.
_MIN_LOAD_RATIO = 0.85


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
    """Each worker is a thread with one core. A single worker is the calling thread, with all the cores."""
    if workers == 1:
        for item in items:
            work(item)
        return
    futures = [_pool(workers, os.getpid()).submit(work, item) for item in items]
    try:
        for future in futures:
            future.result()
    finally:
        wait([future for future in futures if not future.cancel()])


@cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """It is kept, because starting threads can take milliseconds. A forked `process` needs its own."""
    threads = torch.get_num_threads()
    ready = Barrier(workers)

    def take_one_core(_: int) -> None:
        torch.get_num_threads()  # a thread's first call would undo the setting
        torch.set_num_threads(1)
        ready.wait()

    pool = ThreadPoolExecutor(workers)
    try:
        list(pool.map(take_one_core, range(workers)))
    finally:
        ready.abort()
        torch.set_num_threads(threads)  # because the last call also sets what new threads start with
    return pool
