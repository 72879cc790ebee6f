"""An endless, shuffled stream of masked batches that can start again at any of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bertsmith.corpus.masking import MaskedBatch, Masker
from bertsmith.corpus.pairs import NO_LABEL, Sampler, Sampling, SegmentPair
from bertsmith.corpus.parts import CorpusPart
from bertsmith.corpus.words import Words
from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.text.template import Template
from bertsmith.text.tokenizer import Tokenizer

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
