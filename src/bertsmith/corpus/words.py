"""Where words start in a run of token ids, for whole-word masking. The ids stay those of the vocabulary."""

import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import rjieba
from numpy.typing import NDArray

from bertsmith.indexing import Ints
from bertsmith.notes import counted, warn
from bertsmith.text.tokenizer import Tokenizer

_HANZI = re.compile("[\u3400-\u9fff]")
_NOT_HANZI = ord(" ")


class Words:
    """A word is a token with its `##` pieces, a Chinese word as jieba cuts it, or one of the user's `terms`."""

    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str] = ()) -> None:
        self._continues = np.array(tokenizer.vocabulary.continues)
        self._characters = np.array(
            [ord(token) if _HANZI.fullmatch(token) else _NOT_HANZI for token in tokenizer.vocabulary.tokens], "<u4"
        )
        spellings = tokenizer.pieces(terms)
        known = [tuple(ids) for ids in spellings if ids and tokenizer.unk_id not in ids]
        if len(known) < len(terms):
            warn(f"Skipped {counted(len(terms) - len(known), 'dictionary term')} that the vocabulary cannot spell.")
        self._terms = set(known)
        self._prefixes = {term[:length] for term in known for length in range(1, len(term) + 1)}
        self._opens_term = np.zeros(len(tokenizer), dtype=bool)
        self._opens_term[[term[0] for term in known]] = True

    def starts(self, ids: Ints) -> NDArray[np.bool_]:
        starts, characters = ~self._continues[ids], self._characters[ids]
        for start, end in self._find_terms(ids):
            starts[start + 1 : end], characters[start:end] = False, _NOT_HANZI
        hanzi = np.flatnonzero(characters != _NOT_HANZI)
        if len(hanzi):
            # One character stands for each token, so a word's length counts tokens.
            words = rjieba.cut(characters.tobytes().decode("utf-32-le"))
            cuts = np.zeros(len(ids) + 1, dtype=bool)
            cuts[[0, *accumulate(map(len, words))]] = True
            starts[hanzi] = cuts[hanzi]
        return starts

    def _find_terms(self, ids: Ints) -> list[tuple[int, int]]:
        """From the left, and the longest where several start at one token."""
        candidates = np.flatnonzero(self._opens_term[ids]).tolist()
        tokens = tuple(ids.tolist()) if candidates else ()
        found, free = [], 0
        for start in candidates:
            if start < free:
                continue
            for end in range(start + 1, len(tokens) + 1):
                if tokens[start:end] not in self._prefixes:
                    break
                if tokens[start:end] in self._terms and (end == len(tokens) or not self._continues[tokens[end]]):
                    free = end
            if free > start:
                found.append((start, free))
        return found
