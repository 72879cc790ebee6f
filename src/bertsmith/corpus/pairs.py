"""Cutting documents into examples of two segments, A and B, where B follows A half of the time."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import NamedTuple

import numpy as np

from bertsmith.corpus.parts import CorpusPart
from bertsmith.text.template import Template
from bertsmith.text.windows import even_cuts, trim_longer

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
