import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import PRESETS, shaped
from bertsmith.nn.start import (
    position_width,
    start_at_token_frequency,
    start_reading_neighbours,
    start_with_sinusoids,
    start_with_word_vectors,
)
from bertsmith.runtime.hardware import CPU
from support.oracle import random_batch


def network(**shape):
    with CPU.seeded(0):
        return PretrainingBert(replace(shaped("mini", **shape), vocab_size=1000)).eval()


def started(sinusoidal, **shape):
    model = network(**shape)
    width = model.config.hidden_size - position_width(model.config, sinusoidal)
    if sinusoidal:
        start_with_sinusoids(model.bert)
    start_with_word_vectors(model, torch.randn(1000, width, generator=torch.Generator().manual_seed(1)))
    start_reading_neighbours(model.bert, sinusoidal)
    return model


def test_sinusoids_follow_the_formula():
    bert = network(layers=1, hidden=64).bert
    start_with_sinusoids(bert)
    table = bert.embeddings.positions * 8
    assert table[0, :4].tolist() == [0, 1, 0, 1]
    angle = 300 / 10_000 ** (10 / 64)
    assert table[300, 10:12].tolist() == pytest.approx([math.sin(angle), math.cos(angle)])


@pytest.mark.parametrize("sinusoidal", [False, True])
@pytest.mark.parametrize("hidden", sorted({width for _, width in PRESETS.values()}))
@torch.no_grad()
def test_each_head_starts_on_its_own_neighbour(sinusoidal, hidden):
    bert, heads = started(sinusoidal, layers=1, hidden=hidden).bert, hidden // 64
    x = next(bert.hidden_states(random_batch([128], words=1000)))
    query, key = (layer(x).view(128, heads, 64) for layer in (bert.blocks[0].query, bert.blocks[0].key))
    offsets = torch.einsum("qad,kad->aqk", query, key).argmax(-1) - torch.arange(128)
    assert offsets.mode().values.tolist() == ([1, -1, 2, -2] * 4)[:heads]


@torch.no_grad()
def test_word_vectors_reach_the_head_so_a_token_in_view_is_guessed():
    model, batch = started(False, layers=2, hidden=128), random_batch([128], words=1000)
    guesses = model.word_logits(model.bert.encode(batch), 1000).argmax(-1)
    assert (guesses.numpy() == batch.ids).mean() > 0.9


def test_the_frequency_start_predicts_the_smoothed_counts():
    model = network(layers=1, hidden=64)
    start_at_token_frequency(model, np.array([0, 2, 5]))
    assert model.masked_word.bias[:3].softmax(0).tolist() == pytest.approx([0.1, 0.3, 0.6])
