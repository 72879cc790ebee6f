"""Two later ways to tell attention where tokens stand. BERT needs neither: it adds a vector for each position."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertsmith.nn.config import Architecture
from bertsmith.nn.layers import low_precision

# MPNet's last bucket takes every distance from here on.
_FARTHEST = 128


class Rotation(NamedTuple):
    """Rotary positions (Su et al., 2021): queries and keys are turned by angles that grow with their position."""

    # Both are [T, H], with the same angles for every head. PyTorch is slow to broadcast over so few dimensions.
    cos: Tensor
    sin: Tensor  # negative in the first half of each head
    heads: int

    @staticmethod
    def of(positions: Tensor, base: float, config: Architecture) -> "Rotation":
        heads, head_width = config.num_attention_heads, config.head_width
        frequencies = 1 / base ** (torch.arange(0, head_width, 2, device=positions.device) / head_width)
        angles = positions[:, None] * frequencies  # [T, D / 2]
        cos, sin = low_precision(angles.cos()), low_precision(angles.sin())
        return Rotation(cos.repeat(1, 2 * heads), torch.cat([-sin, sin], dim=1).repeat(1, heads), heads)

    def __call__(self, x: Tensor) -> Tensor:
        """[T, H] to [T, H]. Each dimension in a head's first half turns together with its like in the second."""
        swapped = x.unflatten(-1, (self.heads, 2, -1)).flip(-2).flatten(-3)
        return torch.addcmul(x * self.cos, swapped, self.sin)


def rotations_for(config: Architecture, positions: Tensor) -> dict[Any, Rotation]:
    """By `BlockKind`, for those that have one."""
    return {
        kind: Rotation.of(positions, kind.rotary_base, config)
        for kind in dict.fromkeys(config.block_kinds)
        if kind.rotary_base
    }


def relative_bias(table: Tensor) -> Tensor:
    """From a learned table [buckets, A] to a bias [A, 2M + 1] by distance, as in T5 (Raffel et al., 2020).

    Half of the buckets are for each direction. Near distances have a bucket each, and far ones share.
    """
    distances = torch.arange(-_FARTHEST, _FARTHEST + 1, device=table.device)
    one_way = len(table) // 2
    near = one_way // 2
    sizes = distances.abs()
    log_share = torch.log(sizes.clamp(min=near) / near) / math.log(_FARTHEST / near)
    far_buckets = (near + (log_share * (one_way - near)).long()).clamp(max=one_way - 1)
    buckets = torch.where(sizes < near, sizes, far_buckets) + one_way * (distances > 0)
    return table[buckets].T
