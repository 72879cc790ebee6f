"""The parts that `bert.py` is built from: layers with BERT's initial weights, and two later position encodings."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bertsmith.kernels.fused_ops import LayerNorm, Linear
from bertsmith.nn.config import Architecture, BertConfig

# MPNet's last bucket takes every distance from here on.
_MAX_DISTANCE = 128


def table(rows: int, columns: int, config: BertConfig) -> nn.Parameter:
    """A weight matrix, drawn from a normal distribution with a small standard deviation."""
    weight = torch.empty(rows, columns)
    if not weight.is_meta:  # a model that is about to be loaded has shapes only
        weight.normal_(std=config.initializer_range)
    return nn.Parameter(weight)


def dense(inputs: int, outputs: int, config: BertConfig, bias: bool = True) -> Linear:
    layer = Linear(1, 1, bias=bias, device="meta")  # PyTorch's own initialization would warn of a pruned size of 0
    layer.in_features, layer.out_features = inputs, outputs
    layer.weight = table(outputs, inputs, config)
    if bias:
        layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


def layer_norm(width: int, config: Architecture, present: bool = True) -> nn.Module:
    if not present:
        return nn.Identity()
    kind = _UnbiasedLayerNorm if config.unbiased_norm else LayerNorm
    return kind(width, config.layer_norm_eps, bias=config.norm_bias)


def low_precision(x: Tensor) -> Tensor:
    """Casts to the type that the linear layers multiply in."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class _UnbiasedLayerNorm(nn.LayerNorm):
    """BERT-pytorch's norm, with the unbiased variance. It adds epsilon to the standard deviation."""

    def forward(self, input: Tensor) -> Tensor:
        x = input.float()
        centred = x - x.mean(-1, keepdim=True)
        deviation = (centred.square().sum(-1, keepdim=True) / (x.shape[-1] - 1)).sqrt()
        return (self.weight * centred / (deviation + self.eps) + self.bias).to(input.dtype)


class Rotation(NamedTuple):
    """Rotary positions (Su et al., 2021): queries and keys are rotated by angles that grow with their position."""

    # Both are [T, H], with the same angles for every head. PyTorch is slow to broadcast over so few dimensions.
    cos: Tensor
    sin: Tensor  # negative in the first half of each head
    head_width: int

    @staticmethod
    def of(positions: Tensor, base: float, config: Architecture) -> "Rotation":
        heads, head_width = config.num_attention_heads, config.head_width
        frequencies = 1 / base ** (torch.arange(0, head_width, 2, device=positions.device) / head_width)
        angles = positions[:, None] * frequencies  # [T, D / 2]
        cos, sin = low_precision(angles.cos()), low_precision(angles.sin())
        return Rotation(cos.repeat(1, 2 * heads), torch.cat([-sin, sin], dim=1).repeat(1, heads), head_width)

    def __call__(self, x: Tensor) -> Tensor:
        """[T, H] to [T, H]. Each dimension in a head's first half is paired with the same one in the second."""
        swapped = x.unflatten(-1, (-1, 2, self.head_width // 2)).flip(-2).flatten(-3)
        width = x.shape[-1]  # a pruned block has fewer heads
        return torch.addcmul(x * self.cos[:, :width], swapped, self.sin[:, :width])


def rotations_for(config: Architecture, positions: Tensor) -> dict[Any, Rotation]:
    """The rotation of each `BlockKind` that has rotary positions."""
    return {
        kind: Rotation.of(positions, kind.rotary_base, config)
        for kind in dict.fromkeys(config.block_kinds)
        if kind.rotary_base
    }


def relative_bias(table: Tensor) -> Tensor:
    """From a learned table [buckets, A] to a bias [A, 2M + 1] by distance, as in T5 (Raffel et al., 2020).

    Half of the buckets are for each direction. Near distances have a bucket each, and far ones share.
    """
    distances = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1, device=table.device)
    one_way = len(table) // 2
    near = one_way // 2
    sizes = distances.abs()
    log_fraction = torch.log(sizes.clamp(min=near) / near) / math.log(_MAX_DISTANCE / near)
    far_buckets = (near + (log_fraction * (one_way - near)).long()).clamp(max=one_way - 1)
    buckets = torch.where(sizes < near, sizes, far_buckets) + one_way * (distances > 0)
    return table[buckets].T
