"""Laying tokens out as a model's input: the special tokens around one text or two, truncation, and windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import tokenizers
from tokenizers import models, processors

from bertsmith.errors import InputError
from bertsmith.notes import option


@dataclass(frozen=True)
class Template:
    """BERT has `[CLS] A [SEP] B [SEP]`, with B of token type 1. RoBERTa has `<s> A </s></s> B </s>`."""

    opening: tuple[int, ...]
    separator: tuple[int, ...]
    closing: tuple[int, ...]
    # How many of the separator's tokens have token type 0. None if the model has only that type.
    separator_in_first: int | None

    @staticmethod
    def from_post_processor(post_processor: processors.PostProcessor | None) -> "Template | None":
        """Encodes a pair to see what is added. None unless tokens go before, between and after the texts."""
        first_id, second_id = 2**31, 2**31 + 1  # no special token has these
        probe = tokenizers.Tokenizer(models.WordLevel({"a": first_id, "b": second_id}, unk_token="a"))
        if post_processor is not None:
            probe.post_processor = post_processor
        single, pair = probe.encode("a"), probe.encode("a", "b")
        if first_id not in pair.ids or second_id not in pair.ids:
            return None
        first, second = pair.ids.index(first_id), pair.ids.index(second_id)
        template = Template(
            opening=tuple(pair.ids[:first]),
            separator=tuple(pair.ids[first + 1 : second]),
            closing=tuple(pair.ids[second + 1 :]),
            separator_in_first=pair.type_ids.index(1) - first - 1 if 1 in pair.type_ids else None,
        )
        if not (template.opening and template.separator and template.closing):
            return None
        texts = [[first_id], [second_id]]
        expected = [(template.wrap(ids), template.token_types([1] * len(ids))) for ids in (texts[:1], texts)]
        return template if [(single.ids, single.type_ids), (pair.ids, pair.type_ids)] == expected else None

    @property
    def ids(self) -> frozenset[int]:
        return frozenset(self.opening + self.separator + self.closing)

    def size(self, segments: int = 1) -> int:
        """How many special tokens go with this many texts."""
        return len(self.opening) + (segments - 1) * len(self.separator) + len(self.closing)

    def room(self, length: int, segments: int = 1) -> int:
        """How many tokens of text fit into a window of this length."""
        specials = self.size(segments)
        if length - specials < segments:
            raise InputError(
                f"A window of {length} tokens has no room for text beside this model's {specials} special tokens. "
                f"Set {option('max_length')} to {specials + segments} or more."
            )
        return length - specials

    def join(self, segments: Sequence[Sequence[int]]) -> list[int]:
        """The texts with the separator between them."""
        ids = list(segments[0])
        for segment in segments[1:]:
            ids += self.separator
            ids += segment
        return ids

    def wrap(self, segments: Sequence[Sequence[int]]) -> list[int]:
        """The model's input for one text or two."""
        return [*self.opening, *self.join(segments), *self.closing]

    def unwrap(self, ids: Sequence[int], first_length: int) -> list[list[int]]:
        """The inverse of `wrap`."""
        inner = list(ids[len(self.opening) : -len(self.closing)])
        if self.separator_in_first is None:
            end = inner.index(self.separator[0]) if self.separator[0] in inner else None
        else:
            end = first_length - len(self.opening) - self.separator_in_first if first_length < len(ids) else None
        return [inner] if end is None else [inner[:end], inner[end + len(self.separator) :]]

    def starts(self, lengths: Sequence[int]) -> list[int]:
        """Where each text starts in the model's input, for texts of these lengths."""
        steps = (length + len(self.separator) for length in lengths[:-1])
        return list(accumulate(steps, initial=len(self.opening)))

    def first_length(self, lengths: Sequence[int]) -> int:
        """How many tokens of the model's input have token type 0."""
        if len(lengths) == 1 or self.separator_in_first is None:
            return sum(lengths) + self.size(len(lengths))
        return len(self.opening) + lengths[0] + self.separator_in_first

    def token_types(self, lengths: Sequence[int]) -> list[int]:
        first = self.first_length(lengths)
        total = sum(lengths) + self.size(len(lengths))
        return [0] * first + [1] * (total - first)


class Span(NamedTuple):
    """A window over the tokens from `start` to `end`. Its predictions are used for the tokens in `owned`."""

    start: int
    end: int
    owned: range


def truncate_pair(first: int, second: int, room: int) -> tuple[int, int]:
    """The two lengths after `longest_first` truncation: tokens are taken from the longer text until both fit."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def truncate_lengths(lengths: Sequence[int], room: int) -> list[int]:
    """`truncate_pair`, for one text or two."""
    return list(truncate_pair(lengths[0], sum(lengths[1:]), room))[: len(lengths)]


def even_cuts(start: int, end: int, room: int) -> list[int]:
    """The boundaries, including `start` and `end`, of the fewest pieces of equal size that fit."""
    pieces = max(1, -(-(end - start) // room))
    return [start + (end - start) * index // pieces for index in range(pieces + 1)]


def overlapping(length: int, room: int) -> list[Span]:
    """Full windows that overlap by half or more. Each token is owned by one that gives it context on both sides."""
    if length <= room:
        return [Span(0, length, range(length))]
    spans = []
    for low, high in pairwise(even_cuts(0, length, max(1, room // 2))):
        start = min(max(0, (low + high - room) // 2), length - room)
        spans.append(Span(start, start + room, range(low, high)))
    return spans


def paired_cuts(lengths: list[int], room: int) -> list[list[slice]]:
    """For each window, the slice of each text that it holds. Every token is in some window.

    A short text is repeated beside each piece of a long one. Two long texts advance together.
    """
    if sum(lengths) <= room:
        return [[slice(None)] * len(lengths)]
    rooms = truncate_lengths(lengths, room)
    segments = [list(pairwise(even_cuts(0, size, max(1, own)))) for size, own in zip(lengths, rooms, strict=True)]
    windows = max(map(len, segments))
    return [[slice(*segment[index * len(segment) // windows]) for segment in segments] for index in range(windows)]
