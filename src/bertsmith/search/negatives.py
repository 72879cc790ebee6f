"""Mining hard negatives: documents that look like a query's answer, and are not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

import numpy as np

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.notes import counted, note, warn
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.index import Indexer
from bertsmith.search.judgements import Judgements, Query
from bertsmith.search.nearest import bm25_rankings, nearest, window_scores
from bertsmith.search.relevance import is_sentence_encoder
from bertsmith.search.scoring import SearchEncoder
from bertsmith.task_table import gives_embeddings
from bertsmith.training.split import twin_key

# A document that scores above a query's best right answer, or nearly as high, is probably right too (Moreira et
# al., 2024). The margin is a share of that answer's lead over the average document, because some models give even
# unrelated texts a cosine of 0.9.
MARGIN = 0.05
_AVERAGED_DOCUMENTS = 256
_SPARE_CANDIDATES = 20
_CANDIDATES_AT_ONCE = 2**20
_RERANKER_NEGATIVES = 3
_MOST_PAIRS_MINED_FOR = 25  # of one query


def with_mined_negatives(
    judgements: Judgements,
    task: str,
    count: int | None,
    start: TrainedBert,
    hardware: Hardware,
    seed: int = 0,
    first: int = 0,
) -> Judgements:
    """With `first`, only so many of the queries get any."""
    wanted: list[int] = []
    for query in judgements.queries:
        if not query.grades or 0 < first <= len(wanted):
            wanted.append(0)
        elif gives_embeddings(task):
            wanted.append(count or 0)
        else:
            # A reranker has no other negatives to learn from, and needs them in proportion to the right answers.
            default = 0 if query.negatives else _RERANKER_NEGATIVES
            each = default if count is None else count
            wanted.append(each * min(len(query.grades), _MOST_PAIRS_MINED_FOR))
    if not any(wanted):
        return judgements
    miner = Miner(judgements, wanted)
    if is_sentence_encoder(start) or gives_embeddings(task):
        return miner.by_model(start, hardware)
    return miner.by_bm25(seed)


class Miner:
    """Adds `wanted[n]` negatives to query n. None is a near-duplicate of a right answer, or of the query."""

    def __init__(self, judgements: Judgements, wanted: Sequence[int]) -> None:
        self._judgements = judgements
        self._wanted = wanted
        self._asked = [number for number, count in enumerate(wanted) if count]
        self._depth = _SPARE_CANDIDATES + max(
            (
                wanted[n] + len(judgements.queries[n].grades) + len(judgements.queries[n].negatives)
                for n in self._asked
            ),
            default=0,
        )
        self._right_by_twin: dict[str, set[int]] = defaultdict(set)
        for query in judgements.queries:
            self._right_by_twin[twin_key([query.text])].update(query.grades)
        self._twin_hashes: dict[int, int] = {}  # by document
        self._counts: Counter[str] = Counter()

    def by_model(self, model: TrainedBert, hardware: Hardware) -> Judgements:
        note(f"Mining negatives with {model.name}.")
        mined = self._with_negatives(self._model_candidates(model, hardware))
        self._say(model.name, ", and whatever scored about as high as one, or higher")
        return mined

    def by_bm25(self, seed: int) -> Judgements:
        note("Mining negatives with BM25.")
        mined = self._with_negatives(self._bm25_candidates(seed))
        self._say("BM25, and a third of them at random", "")
        return mined

    def _model_candidates(self, model: TrainedBert, hardware: Hardware) -> Iterator[list[int]]:
        indexer = Indexer.during_training(model, hardware)
        engine = indexer.engine
        encoder = SearchEncoder(engine.model)
        index = indexer.index(self._judgements.documents, encoder)
        depth = min(self._depth, len(self._judgements.documents))
        count = len(self._judgements.documents)
        sample = index.block_of(np.unique(np.linspace(0, count - 1, _AVERAGED_DOCUMENTS).round().astype(np.int64)))
        step = max(1, _CANDIDATES_AT_ONCE // max(depth, _AVERAGED_DOCUMENTS))
        for start in range(0, len(self._asked), step):
            queries = [self._judgements.queries[number] for number in self._asked[start : start + step]]
            vectors = encoder.embed_queries((query.text for query in queries), engine.ask)
            best_right = np.empty(len(queries), np.float32)
            for row, query in enumerate(queries):
                right = index.block_of(np.array(sorted(query.grades))).vectors
                best_right[row] = window_scores(vectors[row : row + 1], right, encoder.similarity).max()
            average = window_scores(vectors, sample.vectors, encoder.similarity).mean(1).numpy()
            ceilings = best_right - np.float32(MARGIN) * np.abs(best_right - average)
            for ranking in nearest(vectors, index.blocks(), encoder.similarity, depth, ceilings):
                yield ranking.documents.tolist()

    def _bm25_candidates(self, seed: int) -> Iterator[list[int]]:
        """If all negatives shared words with their query, a model would learn that shared words are a bad sign."""
        documents = self._judgements.documents
        texts = [self._judgements.queries[number].text for number in self._asked]
        random = Random(seed)
        for number, ranking in zip(self._asked, bm25_rankings(texts, documents.texts(), self._depth), strict=True):
            query = self._judgements.queries[number]
            hard = self._usable(query, ranking.documents.tolist(), self._wanted[number] - self._wanted[number] // 3)
            yield hard + random.sample(range(len(documents)), min(self._depth, len(documents)))

    def _with_negatives(self, candidates: Iterator[list[int]]) -> Judgements:
        queries = list(self._judgements.queries)
        for number, own in zip(self._asked, candidates, strict=True):
            query = queries[number]
            found = self._usable(query, own, self._wanted[number])
            self._counts["mined"] += len(found)
            self._counts["short"] += len(found) < self._wanted[number]
            queries[number] = replace(query, negatives=[*query.negatives, *found])
        return replace(self._judgements, queries=queries)

    def _usable(self, query: Query, candidates: list[int], most: int) -> list[int]:
        key = twin_key([query.text])
        taken = {hash(key), *map(self._twin_hash, (*self._right_by_twin[key], *query.negatives))}
        found: list[int] = []
        for document in candidates:
            if len(found) < most and document != query.itself and self._twin_hash(document) not in taken:
                taken.add(self._twin_hash(document))
                found.append(document)
        return found

    def _twin_hash(self, document: int) -> int:
        if document not in self._twin_hashes:
            self._twin_hashes[document] = hash(twin_key(list(self._judgements.documents.texts([document]))))
        return self._twin_hashes[document]

    def _say(self, miner: str, also_left_out: str) -> None:
        note(
            f"Mined {counted(self._counts['mined'], 'negative')} with {miner}. "
            f"Left out as likely right: near-duplicates of right answers{also_left_out}."
        )
        if self._counts["short"]:
            warn(f"Too few documents were left for {counted(self._counts['short'], 'query')}, which got fewer.")
