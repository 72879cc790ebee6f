"""Choosing the tokens to predict, and hiding them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import rjieba
from numpy.typing import NDArray

from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.notes import counted, warn
from bertsmith.text.tokenizer import Tokenizer

# Where words start in a run of token ids, for whole-word masking. The ids stay those of the vocabulary.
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


_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1


@dataclass(frozen=True)
class MaskedBatch:
    packed: PackedBatch
    rows: Ints  # [R] where the chosen tokens stand
    targets: Ints  # [R] what they were
    next_labels: Ints  # [B]

    @staticmethod
    def joined(batches: list["MaskedBatch"]) -> "MaskedBatch":
        fields = zip(*(vars(batch.packed).values() for batch in batches), strict=True)
        starts = np.cumsum([0] + [len(batch.packed.ids) for batch in batches[:-1]])
        return MaskedBatch(
            PackedBatch(*map(np.concatenate, fields)),
            np.concatenate([batch.rows + start for batch, start in zip(batches, starts, strict=True)]),
            np.concatenate([batch.targets for batch in batches]),
            np.concatenate([batch.next_labels for batch in batches]),
        )

    def only(self, start: int, end: int) -> "MaskedBatch":
        """The texts from `start` up to `end`."""
        packed = self.packed
        low, high = int(packed.lengths[:start].sum()), int(packed.lengths[:end].sum())
        kept = (low <= self.rows) & (self.rows < high)
        part = PackedBatch(
            packed.ids[low:high], packed.segments[low:high], packed.positions[low:high], packed.lengths[start:end]
        )
        return MaskedBatch(part, self.rows[kept] - low, self.targets[kept], self.next_labels[start:end])


class Masker:
    def __init__(self, tokenizer: Tokenizer, rate: float, words: Words | None = None) -> None:
        """If `words` is given, each word is chosen whole or not at all."""
        self._rate = rate
        self._mask_id = tokenizer.mask_id
        self._words = words
        self._ordinary_ids = np.array(tokenizer.vocabulary.ordinary_ids, dtype=np.int64)
        self._is_ordinary = np.zeros(len(tokenizer), dtype=bool)
        self._is_ordinary[self._ordinary_ids] = True

    def __call__(self, packed: PackedBatch, next_labels: Ints, generator: np.random.Generator) -> MaskedBatch:
        rows = self._choose(packed, generator)
        targets = packed.ids[rows]
        fate = generator.random(len(rows))
        substitutes = np.where(fate < _MASKED_SHARE, self._mask_id, generator.choice(self._ordinary_ids, len(rows)))
        ids = packed.ids.copy()
        ids[rows] = np.where(fate < _MASKED_SHARE + _RANDOM_SHARE, substitutes, targets)
        return MaskedBatch(replace(packed, ids=ids), rows, targets, next_labels)

    def _choose(self, packed: PackedBatch, generator: np.random.Generator) -> Ints:
        eligible, owners = self._is_ordinary[packed.ids], packed.owners
        available = np.add.reduceat(eligible, packed.starts, dtype=np.int64)
        # Rounded up or down by chance, so that the rate holds for short texts too.
        wanted = available * self._rate + generator.random(len(available))
        draws = generator.random(len(owners))
        opens = eligible.copy()
        if self._words:
            opens[1:] &= self._words.starts(packed.ids)[1:] | ~eligible[:-1]
        rows, firsts = np.flatnonzero(eligible), np.flatnonzero(opens)
        word_of_row = np.cumsum(opens)[rows] - 1
        # Each text's words in random order. One is taken if its middle is within the wanted number, or it is first.
        order = np.argsort(2 * owners[firsts] + draws[firsts])
        sizes, texts = np.bincount(word_of_row)[order], owners[firsts][order]
        before = np.cumsum(sizes) - sizes - (np.cumsum(available) - available)[texts]
        taken = np.empty(len(order), dtype=bool)
        taken[order] = (before == 0) | (before + (sizes + 1) / 2 <= wanted[texts])
        return rows[taken[word_of_row]]


# Sampled softmax (Jean et al., 2015): a masked word competes with a sample of the vocabulary, and not all of it.
#
# With 32,768 tokens, the output layer is nearly half of the arithmetic of `mini`, and most tokens are rare.
# Rare tokens are drawn more often than they occur, so that none stands in for too many others.
_SMOOTHING_POWER = 0.75


class Candidates(NamedTuple):
    ids: Ints  # [C] in order, with every target among them
    log_chances: NDArray[np.float32]  # [C] subtracted from the logits, so that a token counts for those left out
    targets: Ints  # [R] places in `ids`


class CandidateSampler:
    def __init__(self, counts: Ints, draws: int) -> None:
        """`counts` are the corpus's. A sample has up to about `draws` tokens, beside the targets."""
        self._frequencies = counts / counts.sum()
        smoothed = (counts + 1) ** _SMOOTHING_POWER
        self._chances = np.minimum(1, draws * smoothed / smoothed.sum())

    def __call__(self, targets: Ints) -> Candidates:
        # The batch is its own seed, so a resumed run draws the same.
        generator = np.random.default_rng(targets.astype(np.uint32))
        is_candidate = generator.random(len(self._chances)) < self._chances
        is_candidate[targets] = True
        ids = np.flatnonzero(is_candidate)
        not_drawn = 1 - self._chances[ids]
        not_a_target = (1 - self._frequencies[ids]) ** len(targets)
        log_chances = np.log(1 - not_drawn * not_a_target)
        return Candidates(ids, log_chances.astype(np.float32), np.searchsorted(ids, targets))
