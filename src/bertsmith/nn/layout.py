"""A packed batch as the tensors that the encoder reads, with the fastest attention that can serve it.

All of this is for speed, and none of it changes a result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.indexing import Ints, round_up
from bertsmith.kernels.cpu_attention import CpuAttention
from bertsmith.kernels.gpu_attention import PackedAttention, PackedKernel, choose_packed_kernel
from bertsmith.kernels.torch_attention import GroupedAttention, SameLengthAttention
from bertsmith.nn.attention import Attention
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.config import Architecture
from bertsmith.notes import warn
from bertsmith.runtime import native
from bertsmith.runtime.hardware import to_device

# PyTorch compiles a kernel for each new shape, so a few padding rows keep the number of shapes small.
_ROW_MULTIPLE = 16
# A batch's attention for a number of heads, which differs between the blocks of a pruned model.
AttentionByHeads = Callable[[int], Attention]
# Takes how many queries and how many keys each text has, and the number of heads.
AttentionFor = Callable[[Ints, Ints, int], Attention]


def _call(block: nn.Module, *arguments: object) -> Tensor:
    return block(*arguments)


@dataclass(frozen=True)
class Layout:
    ids: Tensor  # [T]
    segments: Tensor  # [T]
    positions: Tensor  # [T]
    attention: AttentionByHeads
    # A head often reads only some rows, and then the last block updates those alone.
    last_rows: Tensor | None = None
    last_attention: AttentionByHeads | None = None
    output_rows: Tensor | range | None = None  # the rows of the last block's output that the caller asked for
    run_block: Callable[..., Tensor] = _call

    def select_output(self, x: Tensor) -> Tensor:
        if isinstance(self.output_rows, range):
            return x[: len(self.output_rows)]
        return x if self.output_rows is None else x.index_select(0, self.output_rows)


@dataclass
class Planner:
    """Makes the `Layout` of each batch of one encoder."""

    config: Architecture
    for_cpu_inference: bool = False
    compiles: bool = False  # the blocks, when they train on a GPU with packed attention

    def lay_out(self, batch: PackedBatch, rows: Ints | None, weight: Tensor, training: bool) -> Layout:
        """`rows` are those that the caller wants, or None for all. `weight` shows the encoder's device and type."""
        device = weight.device
        is_autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_autocast else weight.dtype
        # A window, a rotation and a bias all need the position, which a query loses once it is selected.
        needs_positions = bool(self.config.block_kinds or self.config.relative_buckets)

        if needs_positions and rows is not None:
            return replace(self.lay_out(batch, None, weight, training), output_rows=to_device(rows, device))
        if kernels := native.for_type(dtype) if device.type == "cpu" else None:
            return _without_padding(batch, rows, partial(CpuAttention.of, kernels))
        if self.for_cpu_inference:
            return _without_padding(batch, rows, SameLengthAttention)

        size = round_up(len(batch.ids), _ROW_MULTIPLE)
        if kernel := self._packed_kernel(batch, device, dtype, training):
            packed_attention = cache(partial(PackedAttention.of, kernel, batch.lengths, size, device=device))
            layout = _with_padding(batch, size, packed_attention, device)
            # Each block of a pruned model would need its own compilation.
            if self.compiles and torch.is_grad_enabled() and not self.config.block_shapes:
                layout = replace(layout, run_block=compiled_block())
            # The last block updates every row, so that one compiled block serves all layers.
            return layout if rows is None else replace(layout, output_rows=to_device(rows, device))

        attention = cache(partial(GroupedAttention.of, batch.lengths, size, device=device, dtype=dtype))
        layout = _with_padding(batch, size, attention, device)
        if rows is None:
            return layout
        last_rows = _pad(rows, round_up(len(rows), _ROW_MULTIPLE), device)

        def last_attention(heads: int) -> Attention:
            return attention(heads).for_queries(batch.text_of_row[rows], len(last_rows))

        return replace(layout, last_rows=last_rows, last_attention=last_attention, output_rows=range(len(rows)))

    def _packed_kernel(
        self, batch: PackedBatch, device: torch.device, dtype: torch.dtype, training: bool
    ) -> PackedKernel | None:
        config = self.config
        if config.relative_buckets:
            return None
        has_dropout = config.dropouts_when(training).attention_weights > 0
        has_window = any(kind.window is not None for kind in config.block_kinds)
        return choose_packed_kernel(
            device, dtype, config.head_width, len(batch.lengths), has_dropout=has_dropout, has_window=has_window
        )


def _without_padding(batch: PackedBatch, rows: Ints | None, attention_for: AttentionFor) -> Layout:
    """For the two kinds of CPU attention that take no padding. They need each text's queries to be adjacent."""
    lengths = batch.lengths
    ids, segments, positions = map(_as_tensor, (batch.ids, batch.segments, batch.positions))
    attention = cache(partial(attention_for, lengths, lengths))
    if rows is None or np.array_equal(rows, np.arange(len(batch.ids))):
        return Layout(ids, segments, positions, attention)
    order = rows.argsort(kind="stable")
    query_counts = np.bincount(batch.text_of_row[rows], minlength=len(lengths))
    last_rows, last_attention = _as_tensor(rows[order]), partial(attention_for, query_counts, lengths)
    return Layout(ids, segments, positions, attention, last_rows, last_attention, _as_tensor(order.argsort()))


def _as_tensor(indices: Ints) -> Tensor:
    return torch.from_numpy(indices.astype(np.int64))


def _with_padding(batch: PackedBatch, size: int, attention: AttentionByHeads, device: torch.device) -> Layout:
    ids, segments, positions = (_pad(array, size, device) for array in (batch.ids, batch.segments, batch.positions))
    return Layout(ids, segments, positions, attention, output_rows=range(len(batch.ids)))


def _pad(indices: Ints, size: int, device: torch.device) -> Tensor:
    padded = np.zeros(size, dtype=np.int64)
    padded[: len(indices)] = indices
    return to_device(padded, device)


class Compiled:
    """`torch.compile` for any number of rows. Where it fails, as with no C compiler, the plain function runs."""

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


@cache
def compiled_block() -> Compiled:
    return Compiled(_call)
