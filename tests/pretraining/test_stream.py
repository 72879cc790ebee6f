from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise, takewhile
from threading import Barrier

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertsmith.pretraining import stream as stream_module
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.stream import MASKING_BATCH_TOKENS, Sampling, Stream
from bertsmith.runtime.ranks import Ranks
from support.samples import corpus_of, numbered_documents, numbered_tokenizer

TOKENIZER, FEW_WORDS = numbered_tokenizer(12_000), numbered_tokenizer(1080)


def stream(next_sentence=True, batch_tokens=512, seed=0):
    part = CorpusPart.whole(corpus_of(numbered_documents([[6] * 10] * 200), TOKENIZER))
    return Stream(part, TOKENIZER, Sampling(32, next_sentence), 0.15, batch_tokens, seed)


def unmasked(batch):
    ids = batch.packed.ids.copy()
    ids[batch.rows] = batch.targets
    return ids


def epoch(steps, number):
    steps = takewhile(lambda step: step.cursor.epoch <= number, steps)
    return [batch for step in steps if step.cursor.epoch == number for batch in step.batches]


def test_an_example_is_cls_a_sep_b_sep_with_its_segments():
    batch = next(stream().steps()).batches[0]
    cuts = batch.packed.starts[1:]
    for ids, segments in zip(np.split(unmasked(batch), cuts), np.split(batch.packed.segments, cuts), strict=True):
        separators = np.flatnonzero(ids == TOKENIZER.sep_id)
        assert ids[0] == TOKENIZER.cls_id
        assert len(separators) <= 2 and separators[-1] == len(ids) - 1
        np.testing.assert_array_equal(segments, np.arange(len(ids)) > separators[0])


def test_each_epoch_has_every_token_once_in_a_new_order_under_new_masks():
    epochs = [epoch(stream(next_sentence=False).steps(), number) for number in (0, 1)]
    orders = [np.concatenate([unmasked(batch) for batch in batches]) for batches in epochs]
    for order in orders:
        np.testing.assert_array_equal(np.sort(order[order >= 5]), np.arange(5, 12_005))
    assert not np.array_equal(*orders)
    before, after = ({int(target) for batch in batches for target in batch.targets} for batches in epochs)
    assert len(before & after) / len(before) == pytest.approx(0.15, abs=0.04)


def test_the_seed_changes_the_batches():
    assert not np.array_equal(*(next(stream(seed=seed).steps()).batches[0].targets for seed in (0, 1)))


def test_the_stream_resumes_from_any_cursor(monkeypatch):
    monkeypatch.setattr(stream_module, "_BUFFER_CHUNKS", 10)
    source = stream(batch_tokens=2000)
    steps = list(islice(source.steps(), 30))
    assert steps[-1].cursor.epoch >= 2 and max(step.cursor.buffer for step in steps) >= 2
    for step, following in pairwise(steps):
        again = next(source.steps(list(step.cursor)))
        assert again.cursor == following.cursor
        np.testing.assert_array_equal(again.batches[0].packed.ids, following.batches[0].packed.ids)


def test_a_large_step_comes_in_bounded_pieces():
    step = next(stream(batch_tokens=10_000).steps())
    assert 2 * MASKING_BATCH_TOKENS < step.tokens <= 10_000
    assert all(len(batch.packed.ids) <= MASKING_BATCH_TOKENS for batch in step.batches)


@pytest.mark.parametrize(("max_tokens", "fewest", "most"), [(65_536, 1, 1), (4096, 3, 3), (500, 17, 24)])
def test_micro_batches_of_any_size_hold_the_same_masked_texts(max_tokens, fewest, most):
    def contents(batches):
        fields = [(b.packed.ids, b.packed.lengths, b.packed.ids[b.rows], b.targets, b.next_labels) for b in batches]
        return [np.concatenate(field).tolist() for field in zip(*fields, strict=True)]

    step = next(stream(batch_tokens=10_000).steps())
    batches = step.micro_batches(max_tokens)
    assert contents(batches) == contents(step.batches)
    assert fewest <= len(batches) <= most
    assert all(len(batch.packed.ids) <= max_tokens for batch in batches)


def texts_in(batches):
    """Each text as the network sees it, with what it is asked."""
    texts = []
    for batch in batches:
        packed, targets = batch.packed, dict(zip(batch.rows.tolist(), batch.targets.tolist(), strict=True))
        for start, length, label in zip(packed.starts, packed.lengths, batch.next_labels, strict=True):
            rows = range(start, start + length)
            assert packed.positions[rows].tolist() == list(range(length))
            texts.append(
                (packed.ids[rows].tolist(), packed.segments[rows].tolist(), list(map(targets.get, rows)), label)
            )
    return texts


@given(
    shapes=st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=6), min_size=1, max_size=6),
    batch_tokens=st.integers(16, 400),
    max_tokens=st.integers(16, 200),
    ranks=st.integers(1, 4),
)
def test_any_ranks_and_micro_batches_pack_each_text_of_a_step_once(shapes, batch_tokens, max_tokens, ranks):
    part = CorpusPart.whole(corpus_of(numbered_documents(shapes), FEW_WORDS))
    step = next(Stream(part, FEW_WORDS, Sampling(16, True), 0.15, batch_tokens, 0).steps())
    batches = [batch for shard in step.shards(ranks) for batch in shard.micro_batches(max_tokens)]
    assert 0 < step.tokens <= batch_tokens
    assert all(len(batch.packed.ids) <= max_tokens for batch in batches)
    assert texts_in(batches) == texts_in(step.batches)


@pytest.mark.parametrize("steps_before", [0, 2, 3, 4])
def test_each_rank_builds_only_its_own_buffers_and_gets_its_shard_of_every_step(monkeypatch, steps_before):
    source = stream(batch_tokens=6000)
    steps = list(islice(source.steps(), steps_before + 25))
    cursor = steps[steps_before - 1].cursor if steps_before else ()
    outboxes, barrier, drawn = {}, Barrier(3, timeout=60), []

    def exchange(ranks, for_each_rank):
        outboxes[ranks.rank] = for_each_rank
        barrier.wait()
        received = [outboxes[sender][ranks.rank] for sender in range(3)]
        barrier.wait()
        return received

    buffer_steps = Stream._buffer_steps
    monkeypatch.setattr(Ranks, "exchange", exchange)
    monkeypatch.setattr(
        Stream,
        "_buffer_steps",
        lambda self, start, chunks: drawn.append(start) or buffer_steps(self, start, chunks),
    )
    with ThreadPoolExecutor(3) as pool:
        by_rank = list(pool.map(lambda r: list(islice(source.sharded_steps(cursor, Ranks(r, 3)), 25)), range(3)))

    assert len(drawn) == len(set(drawn)) > 3
    for step, *shards in zip(steps[steps_before:], *by_rank, strict=True):
        assert texts_in([batch for shard in shards for batch in shard.batches]) == texts_in(step.batches)
        for name in ("tokens", "longest", "tallies", "cursor", "epochs"):
            assert [getattr(shard, name) for shard in shards] == [getattr(step, name)] * 3
