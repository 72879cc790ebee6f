"""A packed batch as the tensors that the encoder reads, with the fastest attention that can serve it.

All of this is for speed, and none of it changes a result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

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
from bertsmith.runtime import native
from bertsmith.runtime.gpu import Compiled, to_device

# PyTorch compiles a kernel for each new shape, so a few filler rows keep the number of shapes small.
_ROW_STEP = 16
# Takes how many queries and how many keys each text has.
AttentionFor = Callable[[Ints, Ints], Attention]


def _call(block: nn.Module, *arguments: object) -> Tensor:
    return block(*arguments)


@dataclass(frozen=True)
class Layout:
    ids: Tensor  # [T]
    segments: Tensor  # [T]
    positions: Tensor  # [T]
    attention: Attention
    # A head often reads only some rows, and then the last block updates those alone.
    last_rows: Tensor | None = None
    last_attention: Attention | None = None
    wanted: Tensor | range | None = None  # the rows of the last block's output that the caller asked for
    run_block: Callable[..., Tensor] = _call

    def take_wanted(self, x: Tensor) -> Tensor:
        if isinstance(self.wanted, range):
            return x[: len(self.wanted)]
        return x if self.wanted is None else x.index_select(0, self.wanted)


@dataclass
class Planner:
    """Lays out the batches of one encoder."""

    config: Architecture
    for_cpu_inference: bool = False
    compiles: bool = False  # the blocks, when they learn on a GPU with packed attention

    @property
    def heads(self) -> int:
        return self.config.num_attention_heads

    def lay_out(self, batch: PackedBatch, rows: Ints | None, weight: Tensor, training: bool) -> Layout:
        """`rows` are those that the caller wants, or None for all. `weight` shows the encoder's device and type."""
        device = weight.device
        is_autocast = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if is_autocast else weight.dtype
        has_dropout = self.config.dropouts_when(training).attention_weights > 0
        # A window, a rotation and a bias all go by position, which a query loses when it is picked out of its text.
        goes_by_position = bool(self.config.block_kinds or self.config.relative_buckets)

        if goes_by_position and rows is not None:
            return replace(self.lay_out(batch, None, weight, training), wanted=to_device(rows, device))
        if kernels := native.for_type(dtype) if device.type == "cpu" else None:
            return _without_padding(batch, rows, partial(CpuAttention.of, kernels, heads=self.heads))
        if self.for_cpu_inference:
            return _without_padding(batch, rows, partial(SameLengthAttention, heads=self.heads))
        if kernel := self._packed_kernel(batch, device, dtype, has_dropout):
            return self._for_gpu(kernel, batch, rows, device)
        return self._in_groups(batch, rows, device, dtype)

    def _in_groups(self, batch: PackedBatch, rows: Ints | None, device: torch.device, dtype: torch.dtype) -> Layout:
        size = round_up(len(batch.ids), _ROW_STEP)
        attention = GroupedAttention.of(batch.lengths, size, self.heads, device, dtype)
        layout = _for_all_rows(batch, size, attention, device)
        if rows is None:
            return layout
        last_rows = _with_filler(rows, round_up(len(rows), _ROW_STEP), device)
        last_attention = attention.for_queries(batch.owners[rows], len(last_rows))
        return replace(layout, last_rows=last_rows, last_attention=last_attention, wanted=range(len(rows)))

    def _packed_kernel(
        self, batch: PackedBatch, device: torch.device, dtype: torch.dtype, has_dropout: bool
    ) -> PackedKernel | None:
        config = self.config
        if config.relative_buckets:
            return None
        has_window = any(kind.window is not None for kind in config.block_kinds)
        return choose_packed_kernel(
            device, dtype, config.head_width, len(batch.lengths), has_dropout=has_dropout, has_window=has_window
        )

    def _for_gpu(self, kernel: PackedKernel, batch: PackedBatch, rows: Ints | None, device: torch.device) -> Layout:
        """The last block updates every row, so that one compiled block serves all layers."""
        size = round_up(len(batch.ids), _ROW_STEP)
        attention = PackedAttention.of(kernel, batch.lengths, size, self.heads, device)
        layout = _for_all_rows(batch, size, attention, device)
        if self.compiles and torch.is_grad_enabled():
            layout = replace(layout, run_block=compiled_block())
        return layout if rows is None else replace(layout, wanted=to_device(rows, device))


def _without_padding(batch: PackedBatch, rows: Ints | None, attention_for: AttentionFor) -> Layout:
    """For the two kinds of attention on a CPU that need no filler, and each text's queries together."""
    lengths = batch.lengths
    ids, segments, positions = map(_as_tensor, (batch.ids, batch.segments, batch.positions))
    layout = Layout(ids, segments, positions, attention_for(lengths, lengths))
    if rows is None or np.array_equal(rows, np.arange(len(ids))):
        return layout
    order = np.argsort(rows, kind="stable")
    query_counts = np.bincount(batch.owners[rows], minlength=len(lengths))
    return replace(
        layout,
        last_rows=_as_tensor(rows[order]),
        last_attention=attention_for(query_counts, lengths),
        wanted=_as_tensor(np.argsort(order)),
    )


def _as_tensor(indices: Ints) -> Tensor:
    return torch.from_numpy(indices.astype(np.int64))


def _for_all_rows(batch: PackedBatch, size: int, attention: Attention, device: torch.device) -> Layout:
    return Layout(
        ids=_with_filler(batch.ids, size, device),
        segments=_with_filler(batch.segments, size, device),
        positions=_with_filler(batch.positions, size, device),
        attention=attention,
        wanted=range(len(batch.ids)),
    )


def _with_filler(indices: Ints, size: int, device: torch.device) -> Tensor:
    filled = np.zeros(size, dtype=np.int64)
    filled[: len(indices)] = indices
    return to_device(filled, device)


@cache
def compiled_block() -> Compiled:
    return Compiled(_call)
