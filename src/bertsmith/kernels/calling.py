"""What the modules that call a CPU kernel share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# A sum over rows is taken in shares, whose number does not go by the threads, so that runs repeat bit for bit.
_ROWS_IN_SHARE = 128


def with_plain_rows(x: Tensor) -> Tensor:
    """A kernel reads a row as one run of memory."""
    return x if x.stride(-1) == 1 else x.contiguous()


def new_column_sums(x: Tensor) -> Tensor:
    """For a kernel to fill, with a row for each share of the rows of `x`."""
    return x.new_empty((len(x) // _ROWS_IN_SHARE + 1, x.shape[1]), dtype=torch.float32)


def gradients_by_reference(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """For a backward pass that will itself be differentiated, as under a gradient penalty. No kernel's can be."""
    # Each input gets a node of its own, because one of them may have been computed from another.
    own = [None if tensor is None else tensor.float().view_as(tensor) for tensor in inputs]
    wanted = [tensor for tensor in own if tensor is not None and tensor.requires_grad]
    with torch.autocast("cpu", enabled=False):
        found = iter(torch.autograd.grad(reference(*own), wanted, grad.float(), create_graph=True))
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in own]
