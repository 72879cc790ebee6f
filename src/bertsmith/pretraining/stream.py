"""An endless, shuffled stream of masked batches that can start again at any of them."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, pairwise
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.indexing import Ints, runs_within
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.masking import MaskedBatch, Masker, Words
from bertsmith.runtime.ranks import Ranks
from bertsmith.text.template import Template, even_cuts, trim_longer
from bertsmith.text.tokenizer import Tokenizer

# Cutting documents into examples of two segments, A and B, where B follows A half of the time.
NEXT, RANDOM, NO_LABEL = 0, 1, -1
SWAPPED = RANDOM  # the same head learns sentence order
_NEGATIVE_TRIES = 20


class SegmentPair(NamedTuple):
    """Two spans of the corpus's tokens. With no second segment, its span is empty."""

    first_start: int
    first_end: int
    second_start: int = 0
    second_end: int = 0
    label: int = NO_LABEL
    trimmed: int = 0  # tokens that did not fit


@dataclass(frozen=True)
class Sampling:
    max_length: int
    next_sentence: bool
    short_share: float = 0.0
    sentence_order: bool = False  # a false pair is a true one swapped (Lan et al., 2020)


class Sampler:
    def __init__(self, part: CorpusPart, sampling: Sampling, template: Template, random: Random) -> None:
        self._part = part
        self._corpus = part.corpus
        self._sampling = sampling
        self._random = random
        self._room = template.room(sampling.max_length, sides=2 if sampling.next_sentence else 1)

    def examples(self, run: int) -> Iterator[SegmentPair]:
        start, end = int(self._part.starts[run]), int(self._part.ends[run])
        document = self._document_of(start)
        while start < end:
            stop = min(end, int(self._corpus.document_edges[document + 1]))
            edges = self._corpus.sentence_edges[start : stop + 1].tolist()
            if not self._sampling.next_sentence:
                yield from self._single_segments(self._with_long_sentences_cut(edges))
            elif self._corpus.is_pair[document]:
                yield self._pair(document, edges[0], edges[1], edges[2], self._room)
            else:
                yield from self._pairs(document, self._with_long_sentences_cut(edges))
            start, document = stop, document + 1

    def _document_of(self, sentence: int) -> int:
        return int(self._corpus.document_edges.searchsorted(sentence, side="right")) - 1

    def _with_long_sentences_cut(self, edges: list[int]) -> list[int]:
        piece = self._room // 2 if self._sampling.next_sentence else self._room
        cut = edges[:1]
        for start, end in pairwise(edges):
            cut += [end] if end - start <= self._room else even_cuts(start, end, piece)[1:]
        return cut

    def _target(self) -> int:
        """Now and then an example is short, because the texts that a model meets later often are."""
        if self._random.random() < self._sampling.short_share:
            return self._random.randint(2, self._room)
        return self._room

    def _single_segments(self, edges: list[int]) -> Iterator[SegmentPair]:
        first = 0
        while first < len(edges) - 1:
            last = max(first + 1, bisect_right(edges, edges[first] + self._target()) - 1)
            yield SegmentPair(edges[first], edges[last])
            first = last

    def _pairs(self, document: int, edges: list[int]) -> Iterator[SegmentPair]:
        first = 0
        while first < len(edges) - 2:
            target = self._target()
            last = max(first + 2, bisect_right(edges, edges[first] + target) - 1)
            middle = self._random.randrange(first + 1, last)
            example = self._pair(document, edges[first], edges[middle], edges[last], target)
            yield example
            # Sentences that gave way to a random B begin the next example.
            first = middle if example.label == RANDOM and not self._sampling.sentence_order else last
        if first < len(edges) - 1:
            yield SegmentPair(edges[first], edges[first + 1])

    def _pair(self, document: int, start: int, middle: int, end: int, target: int) -> SegmentPair:
        one, other = (start, middle), (middle, end)
        if self._sampling.sentence_order:
            label = self._random.choice((NEXT, SWAPPED))
            if label == SWAPPED:
                one, other = other, one
        else:
            # Drawn before the coin is tossed, so that the labels stay even where no negative can be found.
            negative = self._negative(document, start, middle, end, target - (middle - start))
            label = NO_LABEL if negative is None else self._random.choice((NEXT, RANDOM))
            if negative and label == RANDOM:
                other = negative
        lengths = one[1] - one[0], other[1] - other[0]
        first, second = trim_longer(*lengths, self._room)
        # The ends that meet are kept: that is where a continuation shows.
        return SegmentPair(
            one[1] - first, one[1], other[0], other[0] + second, label, sum(lengths) - first - second
        )

    def _negative(self, document: int, start: int, middle: int, end: int, wanted: int) -> tuple[int, int] | None:
        """Sentences of another document, or in a lone document, sentences that do not touch A."""
        corpus, part, edges = self._corpus, self._part, self._corpus.sentence_edges
        total = int(part.sentences_before[-1])
        barred_start, barred_end = corpus.document_edges[document : document + 2].tolist()
        low, high = part.rank(barred_start), part.rank(barred_end)
        if high - low == total:
            first, second = (edges.searchsorted([start, middle], side="right") - 1).tolist()
            barred_start = first - 1
            low, high = part.rank(barred_start), part.rank(second + 1)
        if high - low >= total:
            return None
        for _ in range(_NEGATIVE_TRIES):
            rank = self._random.randrange(total - (high - low))
            sentence, stop = part.sentence_at(rank if rank < low else rank + high - low)
            other = self._document_of(sentence)
            stop = min(stop, int(corpus.document_edges[other + 1]), barred_start if rank < low else stop)
            if corpus.is_pair[document]:
                # An answer stands in for an answer. A question in its place would give the label away.
                sentence = stop - 1 if corpus.is_pair[other] else sentence
                stop = sentence + 1
            fitting = int(edges.searchsorted(edges[sentence] + wanted, side="right")) - 1
            span = int(edges[sentence]), int(edges[min(stop, max(sentence + 1, fitting))])
            if span[1] - span[0] != end - middle or not np.array_equal(
                corpus.tokens[span[0] : span[1]], corpus.tokens[middle:end]
            ):
                return span
        return None


# Examples are shuffled within a block of this many runs, which are drawn from all over the corpus.
_BLOCK_RUNS = 256
# A larger step is masked in pieces of this size, whatever the device. A CPU gains nothing from larger ones.
MICRO_BATCH_TOKENS = 4096


class Cursor(NamedTuple):
    epoch: int = 0
    block: int = 0
    step: int = 0


class Block(NamedTuple):
    """Runs of sentences whose examples are shuffled together. Its steps depend on no other block."""

    start: Cursor
    runs: Ints
    blocks_an_epoch: int


@dataclass(frozen=True)
class MaskedStep:
    """The data of one update of the weights."""

    batches: list[MaskedBatch]
    trimmed: int
    cursor: Cursor  # where the next step starts
    epochs: float  # how many will be done once this step is

    @property
    def tokens(self) -> int:
        return sum(len(batch.packed.ids) for batch in self.batches)

    @property
    def longest(self) -> int:
        return max(int(batch.packed.lengths.max()) for batch in self.batches)

    @property
    def tallies(self) -> dict[str, int]:
        return {
            "targets": sum(len(batch.targets) for batch in self.batches),
            "pairs": sum(int((batch.next_labels != NO_LABEL).sum()) for batch in self.batches),
            "trimmed": self.trimmed,
        }


@dataclass(frozen=True)
class Stream:
    part: CorpusPart
    tokenizer: Tokenizer
    sampling: Sampling
    mask_rate: float
    batch_tokens: int
    seed: int
    words: Words | None = None  # for whole-word masking

    def steps(self, start: Sequence[int] = ()) -> Iterator[MaskedStep]:
        for block in self.blocks(start):
            yield from self.steps_in(block)

    def blocks(self, start: Sequence[int] = ()) -> Iterator[Block]:
        start = Cursor(*start)
        runs = len(self.part.starts)
        for epoch in count(start.epoch):
            order = np.random.default_rng([self.seed, epoch]).permutation(runs)
            blocks = np.array_split(order, -(-runs // _BLOCK_RUNS))
            for number in range(start.block if epoch == start.epoch else 0, len(blocks)):
                first_step = start.step if (epoch, number) == start[:2] else 0
                yield Block(Cursor(epoch, number, first_step), blocks[number], len(blocks))

    def steps_in(self, block: Block) -> Iterator[MaskedStep]:
        epoch, number, first_step = block.start
        template = self.tokenizer.template
        steps = _grouped(self._examples(block.runs.tolist(), epoch, number), self.batch_tokens, template)
        for index in range(first_step, len(steps)):
            generator = np.random.default_rng([self.seed, epoch, number, index + 1])
            batches = [
                self._masker(self._pack(group), np.array([example.label for example in group]), generator)
                for group in _grouped(steps[index], MICRO_BATCH_TOKENS, template)
            ]
            trimmed = sum(example.trimmed for example in steps[index])
            epochs = epoch + (number + (index + 1) / len(steps)) / block.blocks_an_epoch
            yield MaskedStep(batches, trimmed, Cursor(epoch, number, index + 1), epochs)

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer, self.mask_rate, self.words)

    def _examples(self, runs: list[int], epoch: int, block: int) -> list[SegmentPair]:
        random = Random(f"{self.seed} {epoch} {block}")
        sampler = Sampler(self.part, self.sampling, self.tokenizer.template, random)
        examples = [example for run in runs for example in sampler.examples(run)]
        random.shuffle(examples)
        return examples

    def _pack(self, examples: list[SegmentPair]) -> PackedBatch:
        tokens, template = self.part.corpus.tokens, self.tokenizer.template
        opening, separator, closing = map(np.array, (template.opening, template.separator, template.closing))
        texts: list[NDArray[Any]] = []
        first_lengths = []
        for example in examples:
            first = tokens[example.first_start : example.first_end]
            second = tokens[example.second_start : example.second_end]
            if len(second):
                texts.append(np.concatenate((opening, first, separator, second, closing)))
                first_lengths.append(template.first_length((len(first), len(second))))
            else:
                texts.append(np.concatenate((opening, first, closing)))
                first_lengths.append(len(texts[-1]))
        return pack(texts, first_lengths)


def _grouped(examples: list[SegmentPair], most_tokens: int, template: Template) -> list[list[SegmentPair]]:
    """Groups of about equal size, so that the last is no tiny, noisy step. Each has at least one example."""
    around_one, around_two = template.size(1), template.size(2)
    lengths = []
    for first_start, first_end, second_start, second_end, _, _ in examples:
        second = second_end - second_start
        lengths.append(first_end - first_start + second + (around_two if second else around_one))
    total = sum(lengths)
    limit = min(most_tokens, total / -(-total // most_tokens) + max(lengths))
    groups: list[list[SegmentPair]] = [[]]
    size = 0
    for example, length in zip(examples, lengths, strict=True):
        if size and size + length > limit:
            groups.append([])
            size = 0
        groups[-1].append(example)
        size += length
    return groups


# Dividing the steps of a stream between ranks, and a rank's share into micro-batches.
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
