"""A text's tokens, with where each stands in the text and which word it is part of."""

import unicodedata
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from tokenizers import Encoding

from bertsmith.text.spelling import Spelling, stands_alone


class Word(NamedTuple):
    tokens: range
    start: int
    end: int


@dataclass(frozen=True)
class Spans:
    ids: list[int]
    offsets: list[tuple[int, int]]  # in code points. A token that is only white space covers none
    word_ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)

    def characters(self, first: int, last: int) -> tuple[int, int]:
        """Where the tokens from `first` up to `last` start and end, widened to whole words."""
        words = self.word_ids
        while first > 0 and words[first - 1] == words[first]:
            first -= 1
        while last < len(words) and words[last] == words[last - 1]:
            last += 1
        return self.offsets[first][0], self.offsets[last - 1][1]

    def words(self) -> list[Word]:
        """White space between words belongs to none of them."""
        words, first = [], 0
        for _, group in groupby(self.word_ids):
            after = first + len(list(group))
            start, end = self.offsets[first][0], self.offsets[after - 1][1]
            if start < end:
                words.append(Word(range(first, after), start, end))
            first = after
        return words


def regrouped(text: str, encoding: Encoding, spelling: Spelling) -> Spans:
    """The spans of a tokenizer other than BERT's, with words of about the size of BERT's.

    To a tokenizer that splits only at spaces, `Oslo,` is one word, and so is a sentence of Chinese. Here a word
    also ends at punctuation and hanzi, and never within a character.
    """
    ids, offsets, word_ids = encoding.ids, [], []
    word, previous_word, previous_end, after_blank = -1, None, 0, False
    own_offsets = encoding.offsets
    next_starts = [start for start, _ in own_offsets[1:]] + [len(text)]
    for index, own_word, (start, end), next_start in zip(
        ids, encoding.word_ids, own_offsets, next_starts, strict=False
    ):
        # An accent that was stripped, or merged into its letter, is in no token's offsets.
        while end < next_start and _is_attached(text[end]):
            end += 1
        start, end = _trimmed(text, start, end)
        if not spelling.of(index).strip():
            end = start  # a lone `▁` is given the place of the character after it
        is_blank = start == end
        if word < 0:
            opens = True
        elif start < previous_end:
            opens = False
        elif is_blank or start > previous_end:
            opens = True
        elif after_blank:
            opens = own_word != previous_word
        elif _is_attached(text[start]):
            opens = False
        elif _is_attached(text[start - 1]):
            # Byte-level BPE splits at every accent, which is no end of a word.
            base = start - 1
            while base > 0 and _is_attached(text[base]):
                base -= 1
            opens = stands_alone(text[base]) or stands_alone(text[start])
        else:
            opens = own_word != previous_word or stands_alone(text[start - 1]) or stands_alone(text[start])
        word += opens
        end = max(end, previous_end)
        offsets.append((start, end))
        word_ids.append(word)
        previous_word, previous_end, after_blank = own_word, end, is_blank
    return Spans(ids, offsets, word_ids)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    covered = text[start:end]
    start += len(covered) - len(covered.lstrip())
    return start, start + len(covered.strip())


def _is_attached(character: str) -> bool:
    """Whether it is an accent, or another mark that changes the character before it."""
    return unicodedata.category(character)[0] == "M"
