"""Two later ways to tell attention where tokens stand. BERT needs neither: it adds a vector for each position."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertsmith.nn.architecture import Architecture
from bertsmith.nn.layers import low_precision

# MPNet's last bucket takes every distance from here on.
_FARTHEST = 128


class Rotation(NamedTuple):
    """Rotary positions (Su et al., 2021): queries and keys are turned by angles that grow with their position."""

    cos: Tensor  # [T, 1, 1, D / 2]
    sin: Tensor  # [T, 1, 2, D / 2], negative for the first half of a head

    @staticmethod
    def of(positions: Tensor, base: float, head_width: int) -> "Rotation":
        frequencies = 1 / base ** (torch.arange(0, head_width, 2, device=positions.device) / head_width)
        angles = positions[:, None, None, None] * frequencies
        sin = angles.sin()
        return Rotation(low_precision(angles.cos()), low_precision(torch.cat([-sin, sin], dim=2)))

    def __call__(self, x: Tensor) -> Tensor:
        """[T, H] to [T, H]. Each dimension in a head's first half turns together with its like in the second."""
        halves = x.unflatten(-1, (-1, 2, self.cos.shape[-1]))
        return torch.addcmul(halves * self.cos, halves.flip(-2), self.sin).flatten(-3)


def rotations_for(config: Architecture, positions: Tensor) -> dict[Any, Rotation]:
    """By `BlockKind`, for those that have one."""
    return {
        kind: Rotation.of(positions, kind.rotary_base, config.head_width)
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
