"""The processes that `torchrun` starts to train one model. Only rank 0 validates, logs and saves."""

import atexit
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from bertsmith.errors import InputError
from bertsmith.indexing import Ints

# A rank may wait through a whole preparation or validation. A rank that dies is still noticed at once.
_TIMEOUT = timedelta(days=14)
Message = TypeVar("Message")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo process group, so that waiting keeps no GPU busy

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_max(self, *values: float) -> list[float]:
        """Waits for every rank, and returns the maximum of each value over the ranks."""
        if self.size == 1:
            return list(values)
        message = torch.tensor(values, dtype=torch.float64)
        with self._explain_lost_rank():
            distributed.all_reduce(message, distributed.ReduceOp.MAX, self.control)
        return message.tolist()

    def exchange(self, for_each_rank: list[Message]) -> list[Message]:
        """Sends each rank its message, and returns the message from each."""
        received = []
        with self._explain_lost_rank():
            for sender in range(self.size):
                inbox: list[Any] = [None]
                outbox = for_each_rank if sender == self.rank else None
                distributed.scatter_object_list(inbox, outbox, src=sender, group=self.control)
                received += inbox
        return received

    @contextmanager
    def _explain_lost_rank(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            raise InputError(f"Rank {self.rank} has lost another rank, whose own message says why.") from None

    def all_min(self, value: float) -> float:
        return -self.all_max(-value)[0]

    def barrier(self) -> None:
        self.all_max(0)

    def all_sum(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place, with no gradient."""
        if self.size > 1:
            distributed.all_reduce(x)
        return x

    def shard(self, sizes: Sequence[int] | Ints) -> slice:
        """This rank's slice of the items. All ranks' slices have about the same total size. One may be empty."""
        middles = np.cumsum(sizes) - np.asarray(sizes) / 2
        edges = np.sum(sizes) * np.array([self.rank, self.rank + 1]) / self.size
        return slice(*np.searchsorted(middles, edges).tolist())


ALONE = Ranks()


def launched_rank() -> int | None:
    """This process's rank, or None unless it is one of several."""
    several = os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["RANK"]) if several else None


@cache
def join(device: torch.device) -> Ranks:
    """Joins the process group, and silences the log on every rank but 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # no build for Windows has it
        distributed.init_process_group("nccl" if has_nccl else "gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    control = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size(), control)
    logging.getLogger("bertsmith").disabled |= not ranks.is_main
    return ranks
