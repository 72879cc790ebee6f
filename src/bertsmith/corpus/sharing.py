"""Dividing the steps of a stream between ranks, and a rank's share into micro-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from bertsmith.corpus.masking import MaskedBatch
from bertsmith.corpus.stream import Cursor, MaskedStep, Stream
from bertsmith.indexing import runs_within
from bertsmith.runtime.ranks import Ranks


@dataclass(frozen=True)
class StepShare:
    """One rank's texts of a step. All fields but `batches` describe the whole step."""

    batches: list[MaskedBatch]
    tokens: int
    longest: int
    tallies: dict[str, int]
    cursor: Cursor
    epochs: float


def split_step(step: MaskedStep, rank_count: int) -> list[StepShare]:
    """A share for each rank. It may have no text."""
    whole = MaskedBatch.joined(step.batches)
    description = step.tokens, step.longest, step.tallies, step.cursor, step.epochs
    shares = []
    for rank in range(rank_count):
        own = Ranks(rank, rank_count).share(whole.packed.lengths)
        batches = [whole.only(own.start, own.stop)] if own.start < own.stop else []
        shares.append(StepShare(batches, *description))
    return shares


def shared_steps(stream: Stream, ranks: Ranks, start: Sequence[int]) -> Iterator[StepShare]:
    """This rank's share of each step. All ranks must take their steps together.

    Each rank draws one of the next blocks, and sends the others their shares of its steps. So the work is
    divided, and yet the examples and masks are those of a single process.
    """
    blocks = stream.blocks(start)
    while True:
        own_block = list(islice(blocks, ranks.size))[ranks.rank]
        drawn = [split_step(step, ranks.size) for step in stream.steps_in(own_block)]
        for_each_rank = [[shares[rank] for shares in drawn] for rank in range(ranks.size)]
        for received in ranks.exchange(for_each_rank):
            yield from received


def micro_batches(batches: list[MaskedBatch], most_tokens: int) -> list[MaskedBatch]:
    """The same texts in the same order, joined or cut into batches of up to `most_tokens`."""
    sizes = [len(batch.packed.ids) for batch in batches]
    wholes = [MaskedBatch.joined(batches[run]) for run in runs_within(sizes, most_tokens)]
    return [
        whole.only(run.start, run.stop)
        for whole in wholes
        for run in runs_within(whole.packed.lengths.tolist(), most_tokens)
    ]
