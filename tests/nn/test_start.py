import math

import numpy as np
import pytest
import torch

from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import shaped
from bertsmith.nn.hardware import CPU
from bertsmith.nn.start import start_at_token_frequency, start_reading_neighbours, start_with_sinusoids
from support.oracle import random_batch


def network(**shape):
    with CPU.seeded(0):
        return PretrainingBert(shaped("mini", **shape)).eval()


def test_sinusoids_follow_the_formula():
    bert = network(layers=1, hidden=64).bert
    start_with_sinusoids(bert)
    table = bert.embeddings.positions * 8
    assert table[0, :4].tolist() == [0, 1, 0, 1]
    angle = 300 / 10_000 ** (10 / 64)
    assert table[300, 10:12].tolist() == pytest.approx([math.sin(angle), math.cos(angle)])


@pytest.mark.parametrize("sinusoidal", [False, True])
@torch.no_grad()
def test_each_head_starts_on_its_own_neighbour(sinusoidal):
    bert = network(layers=1).bert
    if sinusoidal:
        start_with_sinusoids(bert)
    start_reading_neighbours(bert, sinusoidal)
    x = bert.embeddings(random_batch([128], words=30_000), tied=False)
    query, key = (layer(x).view(128, 4, 64) for layer in (bert.blocks[0].query, bert.blocks[0].key))
    offsets = torch.einsum("qad,kad->aqk", query, key).argmax(-1) - torch.arange(128)
    assert offsets.mode().values.tolist() == [1, -1, 2, -2]


def test_the_frequency_start_predicts_the_smoothed_counts():
    model = network(layers=1, hidden=64)
    start_at_token_frequency(model, np.array([0, 2, 5]))
    assert model.masked_word.bias[:3].softmax(0).tolist() == pytest.approx([0.1, 0.3, 0.6])
