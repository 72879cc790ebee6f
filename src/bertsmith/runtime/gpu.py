"""`torch.compile`, for a machine that may lack the compilers it needs."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from bertsmith.notes import warn

# The private parts of PyTorch that our kernels call, and which of them this PyTorch lacks.
ATTENTION_OPERATORS = ("ops.aten._flash_attention_forward", "ops.aten._efficient_attention_forward")


def missing(*names: str) -> list[str]:
    """The names, each relative to `torch`, that do not exist."""
    absent = []
    for name in names:
        try:
            attrgetter(name)(torch)
        except AttributeError:
            absent.append(f"torch.{name}")
    return absent


def cpu_has(feature: str) -> bool:
    """`avx512_bf16` or `amx_tile`. Where PyTorch cannot tell, no is the safe answer."""
    query = getattr(torch.cpu, f"_is_{feature}_supported", None)
    return bool(query and query())


# Between the host and a GPU, with no wait for the work that the GPU has queued.
#
# The host can then draw the next batch while the GPU trains on this one.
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


class Compiled:
    """One compilation serves any number of rows. If it fails, that is said and the plain function runs."""

    def __init__(self, plain: Callable[..., Tensor]) -> None:
        self._plain = plain
        self._compiled: Callable[..., Tensor] | None = None
        try:
            # This raises RuntimeError on a Python that is too new for it. The names after it are private.
            compiled = torch.compile(plain, dynamic=True)
            self._compiler_error = torch._dynamo.exc.TorchDynamoException
            self._config = torch._dynamo.config
            self._config.optimize_ddp  # noqa: B018
        except (AttributeError, RuntimeError) as error:
            _warn_of_failure(error)
        else:
            self._compiled = compiled

    def __call__(self, *arguments: Any) -> Tensor:
        if self._compiled:
            try:
                # A block is too small to be worth cutting up at DDP's buckets.
                with self._config.patch(optimize_ddp=False):
                    return self._compiled(*arguments)
            except self._compiler_error as error:
                self._compiled = None
                _warn_of_failure(error)
        return self._plain(*arguments)


def _warn_of_failure(error: Exception) -> None:
    reason = str(error).strip().partition("\n")[0]
    warn(f"torch.compile failed, so training goes on without it, more slowly: {reason}")
