"""Masking: choosing the tokens to predict, singly or in whole words, and hiding them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import rjieba
from numpy.typing import NDArray

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.notes import counted, option, warn
from bertsmith.text.tokenizer import Tokenizer

Bools = NDArray[np.bool_]

NO_LABEL = -1  # of a text that is not a pair for the sentence objective
# What becomes of a chosen token. The remaining tenth stays as it is.
_MASK_PROBABILITY, _RANDOM_PROBABILITY = 0.8, 0.1
_HANZI = re.compile("[\u3400-\u9fff]")
_NOT_HANZI = ord(" ")
# The first byte of a hanzi in UTF-8. It also starts kana and CJK punctuation, which jieba never joins.
_FIRST_BYTES_OF_HANZI = range(0xE3, 0xEA)


@dataclass(frozen=True)
class MaskedBatch:
    packed: PackedBatch
    rows: Ints  # [R] the tokens to predict
    targets: Ints  # [R] their original ids
    next_labels: Ints  # [B]

    @property
    def pair_rows(self) -> Ints:
        """The [CLS] of each text that has a label."""
        return self.packed.starts[self.next_labels != NO_LABEL]

    @property
    def pair_labels(self) -> Ints:
        return self.next_labels[self.next_labels != NO_LABEL]

    @property
    def has_targets(self) -> bool:
        return bool(len(self.rows) or len(self.pair_labels))

    @staticmethod
    def concatenate(batches: list["MaskedBatch"]) -> "MaskedBatch":
        fields = zip(*(vars(batch.packed).values() for batch in batches), strict=True)
        starts = np.cumsum([0] + [len(batch.packed.ids) for batch in batches[:-1]])
        return MaskedBatch(
            PackedBatch(*map(np.concatenate, fields)),
            np.concatenate([batch.rows + start for batch, start in zip(batches, starts, strict=True)]),
            np.concatenate([batch.targets for batch in batches]),
            np.concatenate([batch.next_labels for batch in batches]),
        )

    def __getitem__(self, texts: slice) -> "MaskedBatch":
        packed = self.packed
        low, high = int(packed.lengths[: texts.start].sum()), int(packed.lengths[: texts.stop].sum())
        kept = (low <= self.rows) & (self.rows < high)
        rows = slice(low, high)
        part = PackedBatch(packed.ids[rows], packed.segments[rows], packed.positions[rows], packed.lengths[texts])
        return MaskedBatch(part, self.rows[kept] - low, self.targets[kept], self.next_labels[texts])


class Masker:
    """Chooses the fraction `rate` of each text's tokens. With `words`, a word is chosen whole or not at all."""

    def __init__(self, tokenizer: Tokenizer, rate: float, words: "Words | None" = None) -> None:
        self._rate = rate
        self._mask_id = tokenizer.mask_id
        self._words = words
        self._ordinary_ids = np.array(tokenizer.vocabulary.ordinary_ids, dtype=np.int64)
        self._is_ordinary = np.zeros(len(tokenizer), dtype=bool)
        self._is_ordinary[self._ordinary_ids] = True

    def __call__(self, packed: PackedBatch, next_labels: Ints, generator: np.random.Generator) -> MaskedBatch:
        rows = self._choose_rows(packed, generator)
        targets = packed.ids[rows]
        draws = generator.random(len(rows))
        random_ids = generator.choice(self._ordinary_ids, len(rows))
        replacements = np.where(draws < _MASK_PROBABILITY, self._mask_id, random_ids)
        ids = packed.ids.copy()
        ids[rows] = np.where(draws < _MASK_PROBABILITY + _RANDOM_PROBABILITY, replacements, targets)
        return MaskedBatch(replace(packed, ids=ids), rows, targets, next_labels)

    def _choose_rows(self, packed: PackedBatch, generator: np.random.Generator) -> Ints:
        eligible, text_of_row = self._is_ordinary[packed.ids], packed.text_of_row
        available = np.add.reduceat(eligible, packed.starts, dtype=np.int64)
        # Stochastic rounding, so that the rate holds for short texts too.
        wanted = available * self._rate + generator.random(len(available))
        draws = generator.random(len(text_of_row))
        starts_word = eligible.copy()
        if self._words:
            starts_word[1:] &= self._words.starts(packed.ids)[1:] | ~eligible[:-1]
        rows, word_starts = np.flatnonzero(eligible), np.flatnonzero(starts_word)
        word_of_row = np.cumsum(starts_word)[rows] - 1
        # Shuffle each text's words. Take the first, and each later one that is at least half within the budget.
        order = np.argsort(2 * text_of_row[word_starts] + draws[word_starts])
        sizes, texts = np.bincount(word_of_row)[order], text_of_row[word_starts][order]
        tokens_before = np.cumsum(sizes) - sizes - (np.cumsum(available) - available)[texts]
        taken = np.empty(len(order), dtype=bool)
        taken[order] = (tokens_before == 0) | (tokens_before + (sizes + 1) / 2 <= wanted[texts])
        return rows[taken[word_of_row]]


class Words:
    """Word boundaries in token ids, for whole-word masking.

    A word is a token with its continuation pieces, a Chinese word as jieba cuts it, or one of the user's `terms`.
    """

    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str] = ()) -> None:
        self._spelling = spelling = tokenizer.spelling
        if not spelling.marks_words:
            remedy = option("masking", "token")
            raise InputError(f"This model's tokens do not show where a word starts. Use {remedy}.")
        if spelling.holds_spaces:
            self._starts_hanzi = np.array([bool(p) and p[0] in _FIRST_BYTES_OF_HANZI for p in spelling.table])
        else:
            codes = [ord(token) if _HANZI.fullmatch(token) else _NOT_HANZI for token in tokenizer.vocabulary.tokens]
            self._characters = np.array(codes, "<u4")
        known = [ids for ids in tokenizer.pieces(terms) if ids and tokenizer.unk_id not in ids]
        if len(known) < len(terms):
            warn(f"Skipped {counted(len(terms) - len(known), 'dictionary term')} with unknown tokens.")
        # Terms are matched by their bytes, as a term has other tokens after a space than without one.
        self._terms = {b"".join(map(spelling.of, ids)).strip() for ids in known}
        self._prefixes = {term[:length] for term in self._terms for length in range(len(term) + 1)}
        self._starts_term = np.array([piece.strip() in self._prefixes for piece in spelling.table])

    def starts(self, ids: Ints) -> Bools:
        """Returns whether each token starts a word."""
        starts = self._spelling.word_starts(ids)
        in_term = np.zeros(len(ids), dtype=bool)
        for start, end in self._find_terms(ids, starts):
            starts[start + 1 : end] = False
            in_term[start:end] = True
        if self._spelling.holds_spaces:
            self._join_hanzi_bytes(ids, starts, in_term)
        else:
            self._join_single_hanzi(ids, starts, in_term)
        return starts

    def _join_single_hanzi(self, ids: Ints, starts: Bools, in_term: Bools) -> None:
        """For WordPiece, where each hanzi is one token, so that a word's length counts tokens."""
        characters = self._characters[ids]
        characters[in_term] = _NOT_HANZI
        hanzi = np.flatnonzero(characters != _NOT_HANZI)
        if len(hanzi):
            words = rjieba.cut(characters.tobytes().decode("utf-32-le"))
            cuts = np.zeros(len(ids) + 1, dtype=bool)
            cuts[[0, *accumulate(map(len, words))]] = True
            starts[hanzi] = cuts[hanzi]

    def _join_hanzi_bytes(self, ids: Ints, starts: Bools, in_term: Bools) -> None:
        """For BPE and SentencePiece, where a token may hold several hanzi or a part of one. Offsets count bytes."""
        hanzi = np.flatnonzero(self._starts_hanzi[ids] & ~in_term)
        if not len(hanzi):
            return
        table = self._spelling.table
        pieces = [b" " if taken else table[id_] for id_, taken in zip(ids.tolist(), in_term.tolist(), strict=True)]
        offsets = np.cumsum([0, *map(len, pieces)])
        # Each byte of a character that was cut at the end of an example becomes one question mark.
        text = b"".join(pieces).decode(errors="surrogateescape").encode(errors="replace").decode()
        cuts = [0, *accumulate(len(word.encode()) for word in rjieba.cut(text))]
        starts[hanzi] &= np.isin(offsets[hanzi], cuts)

    def _find_terms(self, ids: Ints, starts: Bools) -> list[tuple[int, int]]:
        """Returns the token span of each term, by the longest match from the left."""
        candidates = np.flatnonzero(self._starts_term[ids] & starts).tolist()
        table = self._spelling.table
        tokens = ids.tolist() if candidates else []
        spans, matched_to = [], 0
        for start in candidates:
            if start < matched_to:
                continue
            spelled = b""
            for end in range(start + 1, len(tokens) + 1):
                spelled += table[tokens[end - 1]]
                term = spelled.strip()
                if term not in self._prefixes:
                    break
                if term in self._terms and (end == len(tokens) or starts[end]):
                    matched_to = end
            if matched_to > start:
                spans.append((start, matched_to))
        return spans
