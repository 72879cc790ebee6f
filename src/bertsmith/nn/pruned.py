"""Blocks that have lost attention heads or feed-forward units, and how a standard checkpoint holds them.

A standard config gives every block the same shape. So what was pruned is stored as zeros, which change no output,
and is cut out again when the model is read.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from bertsmith.nn.bert import Bert, Block
from bertsmith.nn.config import Architecture, BlockShape

_ATTENTION_INPUTS = ("query", "key", "value")
_FEED_FORWARD_INPUTS = ("expand", "gate")


@dataclass(frozen=True, eq=False)
class Sublayer:
    """A block's attention or its feed-forward network. A unit is a head of the first, or a neuron of the second."""

    block: Block
    is_attention: bool

    @property
    def input_layers(self) -> list[nn.Linear]:
        """The layers that compute the units."""
        names = _ATTENTION_INPUTS if self.is_attention else _FEED_FORWARD_INPUTS
        return [layer for name in names if (layer := getattr(self.block, name))]

    @property
    def output_layer(self) -> nn.Linear:
        """The layer that reads the units."""
        return self.block.attention_output if self.is_attention else self.block.contract

    @property
    def unit_width(self) -> int:
        return self.block.config.head_width if self.is_attention else 1

    @property
    def units(self) -> int:
        return len(self.block.shape.heads) if self.is_attention else self.block.shape.units

    def columns(self, units: Tensor) -> Tensor:
        """The output layer's columns that read these units."""
        return _columns(units, self.unit_width)

    @torch.no_grad()
    def keep(self, units: Tensor) -> None:
        """Removes all other units. Call `record_shapes` afterwards."""
        columns = self.columns(units)
        for layer in self.input_layers:
            layer.weight = _selected(layer.weight, 0, columns)
            if layer.bias is not None:
                layer.bias = _selected(layer.bias, 0, columns)
            layer.out_features = len(columns)
        self.output_layer.weight = _selected(self.output_layer.weight, 1, columns)
        self.output_layer.in_features = len(columns)
        if self.is_attention:
            self.block.shape = self.block.shape._replace(heads=tuple(self.block.shape.heads[n] for n in units))
        else:
            self.block.shape = self.block.shape._replace(units=len(units))


def _columns(units: Tensor, width: int) -> Tensor:
    return (units[:, None] * width + torch.arange(width, device=units.device)).flatten()


def _selected(parameter: Tensor, axis: int, indices: Tensor) -> nn.Parameter:
    return nn.Parameter(parameter.index_select(axis, indices), parameter.requires_grad)


def sublayers_of(bert: Bert) -> list[Sublayer]:
    return [Sublayer(block, is_attention) for block in bert.block_list for is_attention in (True, False)]


def record_shapes(bert: Bert, *networks: nn.Module) -> None:
    """Brings the config of an encoder, and of the networks around it, up to date with its blocks."""
    config = bert.architecture
    blocks = bert.block_list
    config = replace(
        config,
        num_hidden_layers=len(blocks),
        block_kinds=tuple(block.kind for block in blocks) if config.block_kinds else (),
        intermediate_size=max(1, *(block.shape.units for block in blocks)),
        block_shapes=(),
    )
    shapes = tuple(block.shape for block in blocks)
    if set(shapes) != {config.shape_of_block(0)}:
        config = replace(config, block_shapes=shapes)
    for part in (bert, bert.embeddings, bert.planner, *blocks, *networks):
        part.config = config  # type: ignore[attr-defined]


@torch.no_grad()
def remove_zeros(bert: Bert, *networks: nn.Module) -> None:
    """Cuts out the units whose weights are all zero. They could not learn either, as they get no gradient."""
    is_pruned = False
    for sublayer in sublayers_of(bert):
        weight = sublayer.output_layer.weight
        if weight[0].all():  # the usual case, seen without a pass over the weights
            continue
        is_used = weight.any(0)
        for layer in sublayer.input_layers:
            is_used |= layer.weight.any(1)
            if layer.bias is not None:
                is_used |= layer.bias != 0
        is_used = is_used.view(-1, sublayer.unit_width).any(1)
        if not is_used.all():
            sublayer.keep(is_used.nonzero()[:, 0])
            is_pruned = True
    if is_pruned:
        record_shapes(bert, *networks)


def with_zeros(tensors: Mapping[str, Tensor], config: Architecture) -> dict[str, Tensor]:
    """From a network's tensors, by our names, to those of the standard model with the same outputs."""
    standard = dict(tensors)
    for index, shape in enumerate(config.block_shapes):
        for layer, axis, places, size in _places(shape, config):
            for kind in ("weight", "bias") if axis == 0 else ("weight",):
                name = f"bert.blocks.{index}.{layer}.{kind}"
                if name in tensors:
                    tensor = tensors[name].cpu()
                    zeros = tensor.new_zeros(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
                    standard[name] = zeros.index_copy_(axis, places, tensor)
    return standard


def _places(shape: BlockShape, config: Architecture) -> list[tuple[str, int, Tensor, int]]:
    """For each layer of a block: its axis of units, their places on the standard axis, and that axis's length."""
    heads = _columns(torch.tensor(shape.heads, dtype=torch.int64), config.head_width), config.hidden_size
    units = torch.arange(shape.units), config.intermediate_size
    return [
        *((name, 0, *heads) for name in _ATTENTION_INPUTS),
        ("attention_output", 1, *heads),
        *((name, 0, *units) for name in _FEED_FORWARD_INPUTS),
        ("contract", 1, *units),
    ]
