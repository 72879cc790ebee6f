"""What a token's written form says of it: the runs of letters that it shares, and how often it is capitalised."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bertsmith.text.tokenizer import Tokenizer

_SAMPLE_CHARACTERS = 2**25
_LONGEST_WORD = 40
# The first word of a sentence is capitalised whatever it is, so only words that follow another count.
_LATER_WORD = re.compile(rf"(?<=[\w,;] )[^\W\d_]{{1,{_LONGEST_WORD}}}")
_NGRAM_LENGTHS = (4, 5, 6)
# A run of letters that more tokens share than this, such as an ending, does not tell their meaning.
_MOST_SHARERS = 30


class WordForms(NamedTuple):
    spelling: sparse.csr_array  # [V, N]: the character n-grams of each token, with a norm of at most 1
    capital_shares: NDArray[np.float64]  # [V]

    @staticmethod
    def of(tokenizer: Tokenizer, texts: Iterable[str]) -> "WordForms":
        return WordForms(character_ngrams(tokenizer), capital_shares(tokenizer, texts))


def character_ngrams(tokenizer: Tokenizer) -> sparse.csr_array:
    numbers: dict[str, int] = {}
    rows, columns = [], []
    for token in tokenizer.vocabulary.ordinary_ids:
        # The spelling has a space in front if the token opens a word.
        written = tokenizer.spelling.text([token]).lower()[:_LONGEST_WORD] + " "
        ngrams = (written[start : start + n] for n in _NGRAM_LENGTHS for start in range(len(written) - n + 1))
        for ngram in dict.fromkeys(ngrams):
            rows.append(token)
            columns.append(numbers.setdefault(ngram, len(numbers)))
    has_ngram = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(tokenizer), len(numbers)))
    sharers = has_ngram.sum(axis=0)
    lengths = np.sqrt(has_ngram.sum(axis=1).clip(min=1))
    telling = np.flatnonzero((sharers > 1) & (sharers <= _MOST_SHARERS))
    return sparse.csr_array(has_ngram[:, telling] / lengths[:, None], dtype=np.float32)


def capital_shares(tokenizer: Tokenizer, texts: Iterable[str]) -> NDArray[np.float64]:
    """For each token, the share of its uses that are in a capitalised word. An uncased model cannot see that."""
    words: Counter[str] = Counter()
    characters_left = _SAMPLE_CHARACTERS
    for text in texts:
        words.update(_LATER_WORD.findall(text, 0, characters_left))
        characters_left -= len(text)
        if characters_left <= 0:
            break
    uses = np.zeros(len(tokenizer))
    capitalised = np.zeros(len(tokenizer))
    for (word, count), pieces in zip(words.items(), tokenizer.pieces(list(words)), strict=True):
        uses[pieces] += count
        if word[0].isupper():
            capitalised[pieces] += count
    return capitalised / (uses + 1)
