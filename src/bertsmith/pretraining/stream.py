"""The data loader of pre-training: an endless, shuffled stream of masked batches, which can resume at any step.

An example is two segments, A and B, where B follows A half of the time. Without a sentence objective it is A alone.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice, pairwise
from random import Random
from typing import NamedTuple

import numpy as np

from bertsmith.indexing import Ints, batch_slices
from bertsmith.nn.batch import PackedBatch, pack
from bertsmith.nn.bert import IS_NEXT, NOT_NEXT
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.masking import NO_LABEL, MaskedBatch, Masker, Words
from bertsmith.runtime.ranks import Ranks
from bertsmith.text.template import Template, even_cuts, truncate_pair
from bertsmith.text.tokenizer import Tokenizer

# A larger step is masked in batches of this size, so that the masks are the same on every device.
MASKING_BATCH_TOKENS = 4096
# Examples are shuffled within a buffer of this many chunks, which are drawn from all over the corpus.
_BUFFER_CHUNKS = 256
_NEGATIVE_TRIES = 20


class SegmentPair(NamedTuple):
    """One example, as two spans of the corpus's tokens. With no second segment, its span is empty."""

    first_start: int
    first_end: int
    second_start: int = 0
    second_end: int = 0
    label: int = NO_LABEL
    trimmed: int = 0  # tokens that did not fit


@dataclass(frozen=True)
class Sampling:
    """How documents are cut into examples."""

    max_length: int
    next_sentence: bool
    short_probability: float = 0.0  # of a shorter example, because downstream texts are often short
    sentence_order: bool = False  # a negative is a true pair swapped (Lan et al., 2020)


class Sampler:
    """Cuts chunks into examples. `edges` are always the token offsets at which sentences start and end."""

    def __init__(self, part: CorpusPart, sampling: Sampling, template: Template, random: Random) -> None:
        self._part = part
        self._corpus = part.corpus
        self._sampling = sampling
        self._random = random
        self._max_tokens = template.room(sampling.max_length, 2 if sampling.next_sentence else 1)

    def examples(self, chunk: int) -> Iterator[SegmentPair]:
        start, end = int(self._part.starts[chunk]), int(self._part.ends[chunk])
        document = int(self._corpus.document_of(start))
        while start < end:
            stop = min(end, int(self._corpus.document_edges[document + 1]))
            edges = self._corpus.sentence_edges[start : stop + 1].tolist()
            if not self._sampling.next_sentence:
                yield from self._single_segments(self._cut_long_sentences(edges))
            elif self._corpus.is_pair[document]:
                yield self._pair(document, edges[0], edges[1], edges[2], self._max_tokens)
            else:
                yield from self._pairs(document, self._cut_long_sentences(edges))
            start, document = stop, document + 1

    def _cut_long_sentences(self, edges: list[int]) -> list[int]:
        piece = self._max_tokens // 2 if self._sampling.next_sentence else self._max_tokens
        cuts = edges[:1]
        for start, end in pairwise(edges):
            cuts += [end] if end - start <= self._max_tokens else even_cuts(start, end, piece)[1:]
        return cuts

    def _target_length(self) -> int:
        if self._random.random() < self._sampling.short_probability:
            return self._random.randint(2, self._max_tokens)
        return self._max_tokens

    def _single_segments(self, edges: list[int]) -> Iterator[SegmentPair]:
        first = 0
        while first < len(edges) - 1:
            last = max(first + 1, bisect_right(edges, edges[first] + self._target_length()) - 1)
            yield SegmentPair(edges[first], edges[last])
            first = last

    def _pairs(self, document: int, edges: list[int]) -> Iterator[SegmentPair]:
        first = 0
        while first < len(edges) - 2:
            length = self._target_length()
            last = max(first + 2, bisect_right(edges, edges[first] + length) - 1)
            middle = self._random.randrange(first + 1, last)
            example = self._pair(document, edges[first], edges[middle], edges[last], length)
            yield example
            # Sentences that were replaced by a random B begin the next example.
            first = middle if example.label == NOT_NEXT and not self._sampling.sentence_order else last
        if first < len(edges) - 1:
            yield SegmentPair(edges[first], edges[first + 1])

    def _pair(self, document: int, start: int, middle: int, end: int, length: int) -> SegmentPair:
        a, b = (start, middle), (middle, end)
        if self._sampling.sentence_order:
            label = self._random.choice((IS_NEXT, NOT_NEXT))
            if label == NOT_NEXT:
                a, b = b, a
        else:
            # Drawn before the label, so that the labels stay balanced where no negative can be found.
            negative = self._negative(document, start, middle, end, length - (middle - start))
            label = NO_LABEL if negative is None else self._random.choice((IS_NEXT, NOT_NEXT))
            if negative and label == NOT_NEXT:
                b = negative
        lengths = a[1] - a[0], b[1] - b[0]
        kept_a, kept_b = truncate_pair(*lengths, self._max_tokens)
        # The end of A and the start of B are kept: that is where a continuation shows.
        return SegmentPair(a[1] - kept_a, a[1], b[0], b[0] + kept_b, label, sum(lengths) - kept_a - kept_b)

    def _negative(self, document: int, start: int, middle: int, end: int, length: int) -> tuple[int, int] | None:
        """A random B: sentences of another document, or if there is just one, sentences that do not touch A."""
        corpus, part, edges = self._corpus, self._part, self._corpus.sentence_edges
        total = part.sentences
        excluded_start, excluded_end = corpus.document_edges[document : document + 2].tolist()
        low, high = part.index_of(excluded_start), part.index_of(excluded_end)
        if high - low == total:
            first, second = (edges.searchsorted([start, middle], side="right") - 1).tolist()
            excluded_start = first - 1
            low, high = part.index_of(excluded_start), part.index_of(second + 1)
        if high - low >= total:
            return None
        for _ in range(_NEGATIVE_TRIES):
            index = self._random.randrange(total - (high - low))
            sentence, stop = part.sentence_at(index if index < low else index + high - low)
            other = int(corpus.document_of(sentence))
            stop = min(stop, int(corpus.document_edges[other + 1]), excluded_start if index < low else stop)
            if corpus.is_pair[document]:
                # An answer replaces an answer. A question in its place would give the label away.
                sentence = stop - 1 if corpus.is_pair[other] else sentence
                stop = sentence + 1
            fitting = int(edges.searchsorted(edges[sentence] + length, side="right")) - 1
            b_start, b_end = int(edges[sentence]), int(edges[min(stop, max(sentence + 1, fitting))])
            same_length = b_end - b_start == end - middle
            if not (same_length and np.array_equal(corpus.tokens[b_start:b_end], corpus.tokens[middle:end])):
                return b_start, b_end
        return None


class Cursor(NamedTuple):
    """A position in the stream. The steps of a shuffle buffer depend on no other buffer."""

    epoch: int = 0
    buffer: int = 0
    step: int = 0


@dataclass(frozen=True)
class MaskedStep:
    """The data of one optimizer step. A rank holds only its own `batches`. The other fields cover all ranks."""

    batches: list[MaskedBatch]
    tokens: int
    longest: int
    tallies: dict[str, int]
    cursor: Cursor  # where the next step starts
    epochs: float  # how many are done after this step

    @staticmethod
    def of(batches: list[MaskedBatch], trimmed: int, cursor: Cursor, epochs: float) -> "MaskedStep":
        lengths = np.concatenate([batch.packed.lengths for batch in batches])
        tallies = {
            "targets": sum(len(batch.targets) for batch in batches),
            "pairs": sum(len(batch.pair_labels) for batch in batches),
            "trimmed": trimmed,
        }
        return MaskedStep(batches, int(lengths.sum()), int(lengths.max()), tallies, cursor, epochs)

    def shards(self, world_size: int) -> list["MaskedStep"]:
        """Returns each rank's part of the step, which may have no text."""
        whole = MaskedBatch.concatenate(self.batches)
        slices = (Ranks(rank, world_size).shard(whole.packed.lengths) for rank in range(world_size))
        return [replace(self, batches=[whole[texts]] if texts.start < texts.stop else []) for texts in slices]

    def micro_batches(self, max_tokens: int) -> list[MaskedBatch]:
        """The same texts in the same order, joined or cut into batches of up to `max_tokens`."""
        sizes = [len(batch.packed.ids) for batch in self.batches]
        joined = [MaskedBatch.concatenate(self.batches[group]) for group in batch_slices(sizes, max_tokens)]
        return [
            batch[texts] for batch in joined for texts in batch_slices(batch.packed.lengths.tolist(), max_tokens)
        ]


@dataclass(frozen=True)
class Stream:
    part: CorpusPart
    tokenizer: Tokenizer
    sampling: Sampling
    mask_rate: float
    batch_tokens: int
    seed: int
    words: Words | None = None  # for whole-word masking

    def steps(self, cursor: Sequence[int] = ()) -> Iterator[MaskedStep]:
        for start, chunks in self._buffers(Cursor(*cursor)):
            yield from self._buffer_steps(start, chunks)

    def sharded_steps(self, cursor: Sequence[int], ranks: Ranks) -> Iterator[MaskedStep]:
        """Yields this rank's shard of each step. All ranks must take their steps together.

        Each rank builds one of the next buffers, and sends the others their shards of its steps. So the work is
        divided, and yet the examples and masks are those of a single process.
        """
        buffers = self._buffers(Cursor(*cursor))
        while True:
            own_buffer = list(islice(buffers, ranks.size))[ranks.rank]
            steps = [step.shards(ranks.size) for step in self._buffer_steps(*own_buffer)]
            for received in ranks.exchange([[shards[rank] for shards in steps] for rank in range(ranks.size)]):
                yield from received

    @property
    def _buffers_per_epoch(self) -> int:
        return -(-len(self.part.starts) // _BUFFER_CHUNKS)

    def _buffers(self, start: Cursor) -> Iterator[tuple[Cursor, Ints]]:
        """Yields the first step to take from each shuffle buffer, and the buffer's chunks."""
        for epoch in count(start.epoch):
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.part.starts))
            for buffer, chunks in enumerate(np.array_split(order, self._buffers_per_epoch)):
                if (epoch, buffer) >= start[:2]:
                    yield max(start, Cursor(epoch, buffer)), chunks

    def _buffer_steps(self, start: Cursor, chunks: Ints) -> Iterator[MaskedStep]:
        epoch, buffer, first_step = start
        random = Random(f"{self.seed} {epoch} {buffer}")
        sampler = Sampler(self.part, self.sampling, self.tokenizer.template, random)
        examples = [example for chunk in chunks.tolist() for example in sampler.examples(chunk)]
        random.shuffle(examples)
        steps = self._group(examples, self.batch_tokens)
        for done, step in enumerate(steps[first_step:], first_step + 1):
            generator = np.random.default_rng([self.seed, epoch, buffer, done])
            batches = [
                self._masker(self._pack(group), np.array([example.label for example in group]), generator)
                for group in self._group(step, MASKING_BATCH_TOKENS)
            ]
            trimmed = sum(example.trimmed for example in step)
            epochs = epoch + (buffer + done / len(steps)) / self._buffers_per_epoch
            yield MaskedStep.of(batches, trimmed, Cursor(epoch, buffer, done), epochs)

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.tokenizer, self.mask_rate, self.words)

    def _group(self, examples: list[SegmentPair], max_tokens: int) -> list[list[SegmentPair]]:
        """Makes groups of about equal size, so that the last is no tiny, noisy step."""
        specials_of_one, specials_of_two = map(self.tokenizer.template.size, (1, 2))
        lengths = []
        for first_start, first_end, second_start, second_end, _, _ in examples:
            second = second_end - second_start
            lengths.append(first_end - first_start + second + (specials_of_two if second else specials_of_one))
        total = sum(lengths)
        limit = min(max_tokens, total / -(-total // max_tokens) + max(lengths))
        return [examples[group] for group in batch_slices(lengths, int(limit))]

    def _pack(self, examples: list[SegmentPair]) -> PackedBatch:
        tokens, template = self.part.corpus.tokens, self.tokenizer.template
        opening, separator, closing = map(np.array, (template.opening, template.separator, template.closing))
        texts: list[Ints] = []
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
