"""Where words start in a run of token ids, for whole-word masking. The ids stay those of the vocabulary."""

import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import rjieba
from numpy.typing import NDArray

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.notes import counted, warn
from bertsmith.text.tokenizer import Tokenizer

_HANZI = re.compile("[\u3400-\u9fff]")
_NOT_HANZI = ord(" ")
# The first byte of a hanzi in UTF-8. It also starts kana and CJK punctuation, which jieba leaves single.
_FIRST_BYTES_OF_HANZI = range(0xE3, 0xEA)


class Words:
    """A word is a token with its later pieces, a Chinese word as jieba cuts it, or one of the user's `terms`."""

    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str] = ()) -> None:
        self._spelling = spelling = tokenizer.spelling
        if not spelling.marks_words:
            raise InputError("This model's tokens do not show where a word starts. Use --masking token.")
        if spelling.holds_spaces:
            self._opens_hanzi = np.array([bool(p) and p[0] in _FIRST_BYTES_OF_HANZI for p in spelling.table])
        else:
            self._characters = np.array(
                [ord(token) if _HANZI.fullmatch(token) else _NOT_HANZI for token in tokenizer.vocabulary.tokens],
                "<u4",
            )
        known = [ids for ids in tokenizer.pieces(terms) if ids and tokenizer.unk_id not in ids]
        if len(known) < len(terms):
            warn(f"Skipped {counted(len(terms) - len(known), 'dictionary term')} that the vocabulary cannot spell.")
        # Terms are matched by their spelling, as a term has other tokens after a space than without one.
        self._terms = {b"".join(map(spelling.of, ids)).strip() for ids in known}
        self._prefixes = {term[:length] for term in self._terms for length in range(len(term) + 1)}
        self._opens_term = np.array([piece.strip() in self._prefixes for piece in spelling.table])

    def starts(self, ids: Ints) -> NDArray[np.bool_]:
        starts = self._spelling.word_starts(ids)
        in_term = np.zeros(len(ids), dtype=bool)
        for start, end in self._find_terms(ids, starts):
            starts[start + 1 : end] = False
            in_term[start:end] = True
        if self._spelling.holds_spaces:
            self._join_pieces_of_hanzi(ids, starts, in_term)
        else:
            self._join_single_hanzi(ids, starts, in_term)
        return starts

    def _join_single_hanzi(self, ids: Ints, starts: NDArray[np.bool_], in_term: NDArray[np.bool_]) -> None:
        """In WordPiece one character stands for each token, so a word's length counts tokens."""
        characters = self._characters[ids]
        characters[in_term] = _NOT_HANZI
        hanzi = np.flatnonzero(characters != _NOT_HANZI)
        if len(hanzi):
            words = rjieba.cut(characters.tobytes().decode("utf-32-le"))
            cuts = np.zeros(len(ids) + 1, dtype=bool)
            cuts[[0, *accumulate(map(len, words))]] = True
            starts[hanzi] = cuts[hanzi]

    def _join_pieces_of_hanzi(self, ids: Ints, starts: NDArray[np.bool_], in_term: NDArray[np.bool_]) -> None:
        """A token may hold several hanzi, or a part of one, so places are counted in bytes."""
        hanzi = np.flatnonzero(self._opens_hanzi[ids] & ~in_term)
        if not len(hanzi):
            return
        table = self._spelling.table
        pieces = [
            b" " if taken else table[index] for index, taken in zip(ids.tolist(), in_term.tolist(), strict=True)
        ]
        places = np.cumsum([0, *map(len, pieces)])
        # Each byte of a character that was cut at the end of an example becomes one question mark.
        text = b"".join(pieces).decode(errors="surrogateescape").encode(errors="replace").decode()
        cuts = [0, *accumulate(len(word.encode()) for word in rjieba.cut(text))]
        starts[hanzi] &= np.isin(places[hanzi], cuts)

    def _find_terms(self, ids: Ints, starts: NDArray[np.bool_]) -> list[tuple[int, int]]:
        """From the left, and the longest where several start at one token."""
        candidates = np.flatnonzero(self._opens_term[ids] & starts).tolist()
        table = self._spelling.table
        tokens = ids.tolist() if candidates else []
        found, free = [], 0
        for start in candidates:
            if start < free:
                continue
            spelled = b""
            for end in range(start + 1, len(tokens) + 1):
                spelled += table[tokens[end - 1]]
                term = spelled.strip()
                if term not in self._prefixes:
                    break
                if term in self._terms and (end == len(tokens) or starts[end]):
                    free = end
            if free > start:
                found.append((start, free))
        return found
