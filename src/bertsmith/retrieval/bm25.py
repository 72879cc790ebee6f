"""BM25, the ranking by shared words that a model has to beat."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from bertsmith.retrieval.nearest import Ranking

_HANZI = "\u3400-\u9fff\U00020000-\U0003ffff"
# A run of hanzi, or a word of any other script.
_RUN = re.compile(rf"(?P<hanzi>[{_HANZI}]+)|[^\W_{_HANZI}]+")
_OTHER_WORD = 0


@lru_cache(maxsize=2**16)
def _singular(word: str) -> str:
    """Harman's S stemmer (1991), which takes the plural ending off an English word."""
    if len(word) < 4 or not word.endswith("s") or word.endswith(("us", "ss")):
        return word
    if word.endswith("ies") and not word.endswith(("aies", "eies")):
        return word[:-3] + "y"
    return word[:-1]


def words_of(text: str) -> list[str]:
    # These take a second to import, so only scoring does it.
    import rjieba
    from bm25s.stopwords import STOPWORDS_EN

    words = []
    for run in _RUN.finditer(unicodedata.normalize("NFKC", text).casefold()):
        if run["hanzi"]:
            words += rjieba.cut_for_search(run[0])
        elif run[0] not in STOPWORDS_EN:
            words.append(_singular(run[0]))
    return words


def bm25_rankings(queries: Sequence[str], documents: Iterable[str], count: int) -> Iterator[Ranking]:
    """Each query's `count` best documents, among those that share a word with it."""
    import bm25s

    # A word that no query has matters only for a document's length, so all such words are one.
    numbers = {"": _OTHER_WORD}
    asked = [[numbers.setdefault(word, len(numbers)) for word in words_of(query)] for query in queries]
    corpus = []
    for text in documents:
        words = [numbers.get(word, _OTHER_WORD) for word in words_of(text)]
        corpus.append(array("i", words or [_OTHER_WORD]))
    index = bm25s.BM25()
    index.index(bm25s.tokenization.Tokenized(corpus, numbers), show_progress=False)
    del corpus

    for words in asked:
        scores = index.get_scores_from_ids(words)
        found = np.flatnonzero(scores > 0)
        if len(found) > count:
            lowest = np.partition(scores[found], -count)[-count]
            found = found[scores[found] >= lowest]
        yield Ranking(found, scores[found]).in_order().first(count)
