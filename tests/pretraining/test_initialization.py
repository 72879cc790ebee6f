import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.nn.batch import pack
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import PRESETS, preset_config
from bertsmith.pretraining.initialization import (
    Feature,
    HiddenLayout,
    init_fixed_positions,
    init_output_bias,
    initialize,
)
from bertsmith.runtime.hardware import CPU
from support.oracle import random_batch

WIDTHS = sorted({width for _, width in PRESETS.values()})
# Tokens under 10 make most of the text, and the others are rare.
COUNTS = np.array([0] * 5 + [100_000] * 5 + [100] * 990)


def network(**shape):
    with CPU.seeded(0):
        return PretrainingBert(replace(preset_config("mini", **shape), vocab_size=1000)).eval()


def initialized(sinusoidal=False, **shape):
    model = network(**shape)
    layout = HiddenLayout(model.config, sinusoidal)
    if sinusoidal:
        init_fixed_positions(model.bert)
    with CPU.seeded(1):
        initialize(model, layout, torch.randn(1000, layout.word_width), COUNTS)
    return model


def pairs(*texts):
    """[CLS] A [SEP] B [SEP], with ids 2 and 3 for the special tokens."""
    ids = [np.array([2, *first, 3, *second, 3]) for first, second in texts]
    return pack(ids, [len(first) + 2 for first, _ in texts])


@torch.no_grad()
def features(model, batch, feature, block, sinusoidal=False):
    return list(model.bert.hidden_states(batch))[block] @ HiddenLayout(model.config, sinusoidal).read_vector(
        feature
    )


@torch.no_grad()
def attended_offsets(bert, depth):
    """For each head of a block, where most tokens look."""
    x, block = list(bert.hidden_states(random_batch([128], words=1000)))[depth], bert.blocks[depth]
    query, key = (layer(x).view(128, -1, 64) for layer in (block.query, block.key))
    offsets = torch.einsum("qad,kad->aqk", query, key).argmax(-1) - torch.arange(128)
    return offsets.mode().values.tolist()


def test_sinusoids_follow_the_formula():
    bert = network(layers=1, hidden=64).bert
    init_fixed_positions(bert)
    table = bert.embeddings.positions * 8
    assert table[0, :4].tolist() == [0, 1, 0, 1]
    angle = 300 / 10_000 ** (10 / 64)
    assert table[300, 10:12].tolist() == pytest.approx([math.sin(angle), math.cos(angle)])


@pytest.mark.parametrize("sinusoidal", [False, True])
@pytest.mark.parametrize("hidden", WIDTHS)
def test_each_head_starts_on_its_own_neighbour(sinusoidal, hidden):
    bert = initialized(sinusoidal, layers=1, hidden=hidden).bert
    assert attended_offsets(bert, 0) == ([1, -1, 2, -2] * 4)[: hidden // 64]


def test_a_model_with_one_head_left_in_each_layer_looks_both_ways():
    bert = initialized(layers=2, hidden=128).bert
    assert [attended_offsets(bert, depth)[0] for depth in (0, 1)] == [1, -1]


@pytest.mark.parametrize("layers, hidden", [(2, 128), (4, 256), (24, 128), (2, 1024)])
@torch.no_grad()
def test_word_vectors_reach_the_head_so_an_unmasked_token_is_predicted(layers, hidden):
    model, batch = initialized(layers=layers, hidden=hidden), random_batch([128], words=1000)
    guesses = model.word_logits(model.bert.encode(batch), 1000).argmax(-1)
    assert (guesses.numpy() == batch.ids).mean() > 0.9


@pytest.mark.parametrize("sinusoidal", [False, True])
@pytest.mark.parametrize("hidden", WIDTHS)
def test_a_token_matches_if_the_other_segment_has_it(sinusoidal, hidden):
    first, second = range(100, 140), range(120, 160)
    batch = pairs((first, second))
    match = features(initialized(sinusoidal, layers=2, hidden=hidden), batch, Feature.MATCH, 1, sinusoidal)
    shared = np.isin(batch.ids, range(120, 140))
    alone = (batch.ids >= 100) & ~shared
    assert match[shared].median() > 1.2
    assert match[alone].median() < 0.4


def test_a_repeat_within_one_text_is_no_match():
    batch = pairs(([100, 101, 102] * 5, range(200, 215)))
    assert features(initialized(layers=2), batch, Feature.MATCH, 1)[1:16].mean() < 0.4


@pytest.mark.parametrize("layers, hidden", [(2, 128), (4, 256), (4, 512), (12, 256)])
@torch.no_grad()
def test_the_more_two_texts_share_the_likelier_one_follows_the_other(layers, hidden):
    model = initialized(layers=layers, hidden=hidden)
    batch = pairs(*((range(100, 130), range(130 - shared, 160 - shared)) for shared in (0, 10, 20)))
    is_next = model.next_logits(model.bert.encode(batch, batch.starts)).softmax(-1)[:, 0]
    assert is_next[0] < is_next[1] < is_next[2]


def test_rare_tokens_count_for_more_of_the_overlap_than_common_ones():
    common, rare = [5, 6, 7, 8, 9], [100, 101, 102, 103, 104]
    batch = pairs((common + rare, [*common, *range(200, 205)]), (common + rare, [*rare, *range(200, 205)]))
    sharing_common, sharing_rare = features(initialized(layers=2), batch, Feature.OVERLAP, 2)[batch.starts]
    assert sharing_rare > sharing_common + 1


@given(st.integers(1, 3), st.integers(1, 4), st.sampled_from([1, 2, 3, 16, 31, 32, 33, 64]), st.booleans())
@torch.no_grad()
def test_any_shape_starts_with_finite_outputs(layers, heads, head_size, sinusoidal):
    model = initialized(sinusoidal, layers=layers, hidden=heads * head_size, heads=heads)
    assert model.bert.encode(pairs(([100, 101], [101]))).isfinite().all()


def test_the_output_bias_predicts_the_smoothed_counts():
    model = network(layers=1, hidden=64)
    init_output_bias(model, np.array([0, 2, 5]))
    assert model.masked_word.bias[:3].softmax(0).tolist() == pytest.approx([0.1, 0.3, 0.6])
