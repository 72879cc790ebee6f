"""The two ways to rank documents for a query: exact nearest neighbours of vectors, and BM25."""

import math
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.indexing import Ints

Floats = NDArray[np.float32]
BLOCK_WINDOWS = 2**14
_SCORES_AT_ONCE = 2**22
_HANZI = "\u3400-\u9fff\U00020000-\U0003ffff"
_HANZI_OR_WORD = re.compile(rf"(?P<hanzi>[{_HANZI}]+)|[^\W_{_HANZI}]+")


class Ranking(NamedTuple):
    """One query's best documents, by their numbers, and their scores."""

    documents: Ints
    scores: Floats

    def take(self, index: slice | NDArray[np.integer | np.bool_]) -> "Ranking":
        return Ranking(self.documents[index], self.scores[index])

    def best(self, count: int | None = None, tie_order: Ints | None = None) -> "Ranking":
        """Sorts by score. Ties go by `tie_order`, or else by the documents' numbers."""
        ties = self.documents if tie_order is None else tie_order[self.documents]
        return self.take(np.lexsort((ties, -self.scores))[:count])


class Block(NamedTuple):
    """Consecutive documents, with a vector for each window of each."""

    vectors: Floats  # [W, D]
    window_counts: Ints  # [N]
    hidden: Sequence[int] = ()  # the documents that are never a hit

    @property
    def starts(self) -> Ints:
        """Each document's first window."""
        return np.cumsum(self.window_counts) - self.window_counts


def to_blocks(documents: Iterable[Floats], max_seconds: float = math.inf) -> Iterator[Block]:
    """Groups each document's vectors [W, D] into blocks. A block ends early if it has taken `max_seconds`."""
    remaining = iter(documents)
    while True:
        group = []
        windows = 0
        deadline = monotonic() + max_seconds
        for vectors in remaining:
            group.append(vectors)
            windows += len(vectors)
            if windows >= BLOCK_WINDOWS or monotonic() > deadline:
                break
        if not group:
            return
        yield Block(np.concatenate(group), np.array(list(map(len, group)), np.int64))


def window_scores(queries: Floats, windows: Floats, similarity: str) -> Tensor:
    """[Q, D] and [W, D] to [Q, W]. For the cosine both must be unit vectors. Distances count as negative."""
    firsts, seconds = torch.from_numpy(queries), torch.from_numpy(windows)
    if similarity in ("euclidean", "manhattan"):
        return -torch.cdist(firsts, seconds, 2 if similarity == "euclidean" else 1)
    scores = firsts @ seconds.T
    return scores.clamp_(-1, 1) if similarity == "cosine" else scores


def _document_scores(queries: Floats, block: Block, similarity: str) -> Tensor:
    """[Q, N]: a document scores by its best window."""
    scores = window_scores(queries, block.vectors, similarity)
    if len(block.window_counts) < len(block.vectors):
        scores = torch.from_numpy(np.maximum.reduceat(scores.numpy(), block.starts, axis=1))
    if block.hidden:
        scores[:, block.hidden] = -torch.inf
    return scores


def dense_rankings(
    queries: Floats, blocks: Iterable[Block], similarity: str, count: int, max_scores: Floats | None = None
) -> list[Ranking]:
    """Returns each query's `count` nearest documents. With `max_scores` [Q], none that scores above the query's."""
    best_scores = torch.full((len(queries), count), -torch.inf)
    best_documents = torch.zeros((len(queries), count), dtype=torch.int64)
    first_document = 0
    for block in blocks:
        step = max(1, _SCORES_AT_ONCE // len(block.vectors))
        for start in range(0, len(queries), step):
            rows = slice(start, start + step)
            scores = _document_scores(queries[rows], block, similarity)
            if max_scores is not None:
                scores.masked_fill_(scores > torch.from_numpy(max_scores[rows])[:, None], -torch.inf)
            new = scores.topk(min(count, scores.shape[1]), sorted=False)
            merged = torch.cat([best_scores[rows], new.values], 1).topk(count, sorted=False)
            candidates = torch.cat([best_documents[rows], first_document + new.indices], 1)
            best_scores[rows] = merged.values
            best_documents[rows] = candidates.gather(1, merged.indices)
        first_document += len(block.window_counts)
    rankings = map(Ranking, best_documents.numpy(), best_scores.numpy())
    return [ranking.take(ranking.scores > -np.inf).best() for ranking in rankings]


def bm25_rankings(queries: Sequence[str], documents: Iterable[str], count: int) -> Iterator[Ranking]:
    """Yields each query's `count` best documents, among those that share a term with it."""
    import bm25s

    # A term that no query has matters only for a document's length, so all such terms get the id 0.
    vocabulary = {"": 0}
    query_ids = [[vocabulary.setdefault(term, len(vocabulary)) for term in terms] for terms in bm25_terms(queries)]
    corpus = [array("i", [vocabulary.get(term, 0) for term in terms] or [0]) for terms in bm25_terms(documents)]
    index = bm25s.BM25()
    index.index(bm25s.tokenization.Tokenized(corpus, vocabulary), show_progress=False)
    del corpus

    for ids in query_ids:
        scores = index.get_scores_from_ids(ids)
        found = np.flatnonzero(scores > 0)
        if len(found) > count:
            lowest = np.partition(scores[found], -count)[-count]
            found = found[scores[found] >= lowest]
        yield Ranking(found, scores[found]).best(count)


def bm25_terms(texts: Iterable[str]) -> Iterator[list[str]]:
    """Yields each text's terms: Chinese words, and the English stems of other words that are no stop words."""
    # These take a second to import, so only BM25 does it.
    import rjieba
    from bm25s.stopwords import STOPWORDS_EN
    from Stemmer import Stemmer

    stemmer, stop_words = Stemmer("english"), set(STOPWORDS_EN)
    for text in texts:
        terms = []
        for match in _HANZI_OR_WORD.finditer(unicodedata.normalize("NFKC", text).casefold()):
            if match["hanzi"]:
                terms += rjieba.cut_for_search(match[0])
            elif match[0] not in stop_words:
                terms.append(stemmer.stemWord(match[0]))
        yield terms
