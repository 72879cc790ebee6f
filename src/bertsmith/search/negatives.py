"""Mining hard negatives: documents that look relevant to a query, and are not."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from random import Random

import numpy as np

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.notes import counted, note, warn
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.data import Judgements, Query
from bertsmith.search.ranking import BiEncoder, dense_rankings, window_scores
from bertsmith.search.vector_index import Indexer
from bertsmith.search.word_index import WordIndex
from bertsmith.tasks.rerankers import is_sentence_encoder
from bertsmith.training.split import duplicate_key

# A document that scores above a query's best positive, or nearly as high, is probably relevant too (Moreira et al.,
# 2024). The margin is a fraction of that positive's lead over the average document, because some models give even
# unrelated texts a cosine of 0.9.
_MARGIN = 0.05
_AVERAGED_DOCUMENTS = 256
_SPARE_CANDIDATES = 20
_CANDIDATES_AT_ONCE = 2**20
_NEGATIVES_PER_POSITIVE = 3  # a reranker's default
_MAX_POSITIVES_MINED_FOR = 25  # of one query


def mine_negatives(
    judgements: Judgements,
    for_reranker: bool,
    count: int | None,
    model: TrainedBert,
    hardware: Hardware,
    seed: int = 0,
    max_queries: int | None = None,
) -> Judgements:
    """Adds `count` negatives to each query, or for a reranker to each positive. `model` is the starting model."""
    wanted = {}
    for number, query in enumerate(judgements.queries[:max_queries]):
        if negatives := _negatives_wanted(query, for_reranker, count):
            wanted[number] = negatives
    if not wanted:
        return judgements

    miner = _Miner(judgements, wanted)
    uses_model = is_sentence_encoder(model) or not for_reranker
    method = model.name if uses_model else "BM25, and a third of them at random"
    note(f"Mining negatives with {method}.")
    candidates = miner.dense_candidates(model, hardware) if uses_model else miner.bm25_candidates(seed)
    queries = list(judgements.queries)
    mined = short = 0
    for number, own_candidates in zip(wanted, candidates, strict=True):
        query = queries[number]
        found = miner.pick(query, own_candidates, wanted[number])
        queries[number] = replace(query, negatives=[*query.negatives, *found])
        mined += len(found)
        short += len(found) < wanted[number]

    high_scores = ", and documents that scored about as high as a positive, or higher" if uses_model else ""
    note(
        f"Mined {counted(mined, 'negative')} with {method}. "
        f"Left out as probably relevant: near-duplicates of positives{high_scores}."
    )
    if short:
        warn(f"Too few documents were left for {counted(short, 'query')}, which got fewer negatives.")
    return replace(judgements, queries=queries)


def _negatives_wanted(query: Query, for_reranker: bool, count: int | None) -> int:
    if not for_reranker:
        return count if count and query.grades else 0
    # A reranker has no in-batch negatives, and needs its own in proportion to the positives.
    if count is None:
        count = 0 if query.negatives else _NEGATIVES_PER_POSITIVE
    return count * min(len(query.grades), _MAX_POSITIVES_MINED_FOR)


class _Miner:
    def __init__(self, judgements: Judgements, wanted: dict[int, int]) -> None:
        """`wanted` is how many negatives to find, by the query's number."""
        self._documents = judgements.documents
        self._queries = [judgements.queries[number] for number in wanted]
        self._wanted = list(wanted.values())
        judged = [len(query.grades) + len(query.negatives) for query in self._queries]
        self._depth = min(int(np.add(judged, self._wanted).max()) + _SPARE_CANDIDATES, len(self._documents))
        self._positives: dict[str, set[int]] = defaultdict(set)  # of all the queries that are near-duplicates
        for query in judgements.queries:
            self._positives[duplicate_key([query.text])].update(query.grades)
        self._duplicate_hashes: dict[int, int] = {}  # by document

    def dense_candidates(self, model: TrainedBert, hardware: Hardware) -> Iterator[list[int]]:
        """Yields each query's nearest documents among those that score clearly under its best positive."""
        indexer = Indexer.for_training(model, hardware)
        encoder = BiEncoder(indexer.engine.model)
        index = indexer.index(self._documents, encoder)
        spread = np.linspace(0, len(self._documents) - 1, _AVERAGED_DOCUMENTS).round().astype(np.int64)
        sample = index.read_block(np.unique(spread)).vectors
        step = max(1, _CANDIDATES_AT_ONCE // max(self._depth, _AVERAGED_DOCUMENTS))
        for start in range(0, len(self._queries), step):
            queries = self._queries[start : start + step]
            vectors = encoder.embed_queries((query.text for query in queries), indexer.engine)
            best_positive = np.empty(len(queries), np.float32)
            for row, query in enumerate(queries):
                positives = index.read_block(np.array(sorted(query.grades))).vectors
                best_positive[row] = window_scores(vectors[row : row + 1], positives, encoder.similarity).max()
            average = window_scores(vectors, sample, encoder.similarity).mean(1).numpy()
            max_scores = best_positive - np.float32(_MARGIN) * np.abs(best_positive - average)
            for ranking in dense_rankings(vectors, index.blocks(), encoder.similarity, self._depth, max_scores):
                yield ranking.documents.tolist()

    def bm25_candidates(self, seed: int) -> Iterator[list[int]]:
        """A third are random. If all shared words with their query, a model would learn to penalize that."""
        words = WordIndex.of(self._documents)
        rankings = (words.match(query.text, self._depth).bm25 for query in self._queries)
        random = Random(seed)
        for query, count, ranking in zip(self._queries, self._wanted, rankings, strict=True):
            hard = self.pick(query, ranking.documents.tolist(), count - count // 3)
            yield hard + random.sample(range(len(self._documents)), self._depth)

    def pick(self, query: Query, candidates: list[int], count: int) -> list[int]:
        """The first candidates that do not nearly duplicate the query, a positive or another negative."""
        key = duplicate_key([query.text])
        taken = {hash(key), *map(self._duplicate_hash, (*self._positives[key], *query.negatives))}
        found: list[int] = []
        for document in candidates:
            if len(found) < count and document != query.own_copy and self._duplicate_hash(document) not in taken:
                taken.add(self._duplicate_hash(document))
                found.append(document)
        return found

    def _duplicate_hash(self, document: int) -> int:
        if document not in self._duplicate_hashes:
            self._duplicate_hashes[document] = hash(duplicate_key(list(self._documents.texts([document]))))
        return self._duplicate_hashes[document]
