"""Letting a model read further than it was trained to, if its position embeddings started as waves.

Training changes every position that it reaches in much the same way: by a linear function of that position's waves.
The others are left behind, and the model no longer understands them. So they are given the same change.
"""

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.nn.bert import Bert
from bertsmith.pretraining.initialization import Dimensions, wave_frequencies, waves

# The first and last positions of the training examples also learn that they are the ends, which the others are not.
_FIRST_END, _LAST_END = 4, 8
# Slow waves are much alike over a short stretch. This keeps their weights from growing apart to fit noise.
_RIDGE = 3.0
# What rounding to 16 bits leaves, as a share of the embeddings' length.
_MOST_MISFIT = 0.01


def can_continue_positions(bert: Bert, trained: int) -> bool:
    """Whether the untrained positions are waves, and there are enough of both kinds to fit a linear function to."""
    table = bert.embeddings.positions
    if table is None:
        return False
    basis = _basis(bert)
    if min(trained - _FIRST_END - _LAST_END, len(table) - trained) < 1.5 * basis.shape[1]:
        return False
    untrained = table[trained:].detach().cpu().double()
    misfit = untrained - basis[trained:] @ _fit(basis[trained:], untrained)
    variation = untrained - untrained.mean(0)
    return bool(misfit.norm() < _MOST_MISFIT * variation.norm())


@torch.no_grad()
def continue_positions(bert: Bert, trained: int) -> None:
    """Changes only the positions from `trained` on, so that a shorter text gets the vectors that it got before."""
    table = bert.embeddings.positions
    assert table is not None
    basis = _basis(bert)
    now = table.cpu().double()
    at_start = basis @ _fit(basis[trained:], now[trained:])
    middle = slice(_FIRST_END, trained - _LAST_END)
    change = basis @ _fit(basis[middle], (now - at_start)[middle], _RIDGE)
    table[trained:] = (at_start + change)[trained:]


def _basis(bert: Bert) -> Tensor:
    """[positions, W + 1]: each position's waves, and a constant."""
    assert bert.embeddings.positions is not None
    frequencies = wave_frequencies(Dimensions(bert.config))
    return functional.pad(waves(len(bert.embeddings.positions), frequencies), (0, 1), value=1).double()


def _fit(inputs: Tensor, outputs: Tensor, ridge: float = 1e-6) -> Tensor:
    """The weights of a least-squares fit."""
    penalty = ridge * torch.eye(inputs.shape[1], dtype=inputs.dtype)
    return torch.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ outputs)
