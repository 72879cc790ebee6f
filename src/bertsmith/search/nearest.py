"""Exact search: every query is scored against every document, a block of documents at a time."""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.indexing import Ints

Floats = NDArray[np.float32]
BLOCK_WINDOWS = 2**14
_SCORES_AT_ONCE = 2**22


class Block(NamedTuple):
    """Consecutive documents, each with a vector for each of its windows."""

    vectors: Floats  # [W, D]
    windows: Ints  # [N], how many each document has
    hidden: Sequence[int] = ()  # the documents that are never a hit

    @staticmethod
    def of(documents: list[Floats]) -> "Block":
        return Block(np.concatenate(documents), np.array(list(map(len, documents)), np.int64))

    @property
    def starts(self) -> Ints:
        """Each document's first window."""
        return np.cumsum(self.windows) - self.windows


class Ranking(NamedTuple):
    """One query's best documents, best first."""

    documents: Ints
    scores: Floats

    def without(self, document: int | None) -> "Ranking":
        kept = self.documents != document
        return Ranking(self.documents[kept], self.scores[kept])

    def first(self, count: int) -> "Ranking":
        return Ranking(self.documents[:count], self.scores[:count])

    def in_order(self, tie_order: Ints | None = None) -> "Ranking":
        """By score, and then by `tie_order`, or by the documents' numbers."""
        ties = self.documents if tie_order is None else tie_order[self.documents]
        order = np.lexsort((ties, -self.scores))
        return Ranking(self.documents[order], self.scores[order])


def in_blocks(documents: Iterable[Floats]) -> Iterator[Block]:
    """From each document's vectors [W, D]."""
    waiting: list[Floats] = []
    windows = 0
    for vectors in documents:
        waiting.append(vectors)
        windows += len(vectors)
        if windows >= BLOCK_WINDOWS:
            yield Block.of(waiting)
            waiting = []
            windows = 0
    if waiting:
        yield Block.of(waiting)


def window_scores(queries: Floats, vectors: Floats, similarity: str) -> Tensor:
    """[Q, D] and [W, D] to [Q, W]. For the cosine both must be unit vectors. Distances count as negative."""
    firsts, seconds = torch.from_numpy(queries), torch.from_numpy(vectors)
    if similarity in ("euclidean", "manhattan"):
        return -torch.cdist(firsts, seconds, 2 if similarity == "euclidean" else 1)
    scores = firsts @ seconds.T
    return scores.clamp_(-1, 1) if similarity == "cosine" else scores


def _document_scores(queries: Floats, block: Block, similarity: str) -> Tensor:
    """[Q, N]: a document scores by its best window."""
    scores = window_scores(queries, block.vectors, similarity)
    if len(block.windows) < len(block.vectors):
        scores = torch.from_numpy(np.maximum.reduceat(scores.numpy(), block.starts, axis=1))
    if block.hidden:
        scores[:, block.hidden] = -torch.inf
    return scores


def nearest(
    queries: Floats, blocks: Iterable[Block], similarity: str, count: int, ceilings: Floats | None = None
) -> list[Ranking]:
    """Each query's `count` best documents. With `ceilings` [Q], only those that score no higher than its own."""
    best_scores = torch.full((len(queries), count), -torch.inf)
    best_documents = torch.zeros((len(queries), count), dtype=torch.int64)
    first_document = 0
    for block in blocks:
        step = max(1, _SCORES_AT_ONCE // len(block.vectors))
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            scores = _document_scores(queries[rows], block, similarity)
            if ceilings is not None:
                scores.masked_fill_(scores > torch.from_numpy(ceilings[rows])[:, None], -torch.inf)
            new = scores.topk(min(count, scores.shape[1]), sorted=False)
            merged = torch.cat([best_scores[rows], new.values], 1).topk(count, sorted=False)
            candidates = torch.cat([best_documents[rows], first_document + new.indices], 1)
            best_scores[rows] = merged.values
            best_documents[rows] = candidates.gather(1, merged.indices)
        first_document += len(block.windows)

    rankings = []
    for documents, own_scores in zip(best_documents.numpy(), best_scores.numpy(), strict=True):
        found = own_scores > -np.inf
        rankings.append(Ranking(documents[found], own_scores[found]).in_order())
    return rankings


# BM25, the ranking by shared words that a model has to beat.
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
