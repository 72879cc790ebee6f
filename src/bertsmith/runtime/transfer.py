"""Between the host and a GPU, with no wait for the work that the GPU has queued.

The host can then draw the next batch while the GPU trains on this one.
"""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    x = torch.as_tensor(values, dtype=dtype)
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


class Download:
    """Numbers on their way to the host. Reading them waits for the work that made them, and for none after it."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=x.is_cuda)
        self._arrival = None
        if x.is_cuda:
            self._arrival = torch.cuda.current_stream(x.device).record_event()

    def wait(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy

    def read(self) -> list[float]:
        return self.wait().tolist()
