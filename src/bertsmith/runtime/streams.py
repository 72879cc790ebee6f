"""A batch for each core. Cores that share one batch wait for each other, and for Python, at every operation."""

import heapq
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import TypeVar

import torch

Item = TypeVar("Item")
# Each stream reads all the weights for itself, which takes this many tokens to pay off.
_FEWEST_TOKENS = 128
# The lightest share of the heaviest, below which cores would idle for longer than streams save.
_EVEN_ENOUGH = 0.85


def split_evenly(items: Sequence[Item], tokens: Callable[[Item], int], streams: int) -> list[list[Item]]:
    """A share for each stream, or one share where they would be small or uneven. Each is sorted by size."""
    ordered = sorted(items, key=tokens, reverse=True)
    shares: list[list[Item]] = [[] for _ in range(streams)]
    loads = [(0, stream) for stream in range(streams)]
    for item in ordered:
        load, stream = loads[0]
        shares[stream].append(item)
        heapq.heapreplace(loads, (load + tokens(item), stream))
    lightest = min(loads)[0]
    heaviest = max(loads)[0]
    return shares if lightest >= max(_FEWEST_TOKENS, _EVEN_ENOUGH * heaviest) else [ordered]


def side_by_side(work: Callable[[Item], None], items: Sequence[Item], streams: int) -> None:
    """Each stream is a thread with one core. A single stream is the caller, with all of them."""
    if streams == 1:
        for item in items:
            work(item)
        return
    threads = torch.get_num_threads()
    ready = Barrier(streams)

    def take_one_core(_: int) -> None:
        torch.get_num_threads()  # a thread's first call would undo the setting
        torch.set_num_threads(1)
        ready.wait()

    with ThreadPoolExecutor(streams) as pool:
        try:
            list(pool.map(take_one_core, range(streams)))
        finally:
            ready.abort()
            torch.set_num_threads(threads)  # because the last call also sets what new threads start with
        list(pool.map(work, items))
