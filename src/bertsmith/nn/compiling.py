"""`torch.compile`, for a machine that may lack the compilers it needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bertsmith.notes import warn


class Compiled:
    """One compilation serves any number of rows. If it fails, that is said and the plain function runs."""

    def __init__(self, plain: Callable[..., Tensor]) -> None:
        self._plain = plain
        self._compiled: Callable[..., Tensor] | None = torch.compile(plain, dynamic=True)

    def __call__(self, *arguments: Any) -> Tensor:
        if self._compiled:
            try:
                # A block is too small to be worth cutting up at DDP's buckets.
                with torch._dynamo.config.patch(optimize_ddp=False):
                    return self._compiled(*arguments)
            except torch._dynamo.exc.TorchDynamoException as error:
                self._compiled = None
                reason = str(error).strip().partition("\n")[0]
                warn(f"torch.compile failed, so training goes on without it, more slowly: {reason}")
        return self._plain(*arguments)
