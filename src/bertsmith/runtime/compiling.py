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
