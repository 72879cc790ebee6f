"""Learning from queries and documents: the retriever's task, the reranker's, and mining hard negatives for both."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.indexing import batch_slices
from bertsmith.labels import Example
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Counts, Heartbeat, counted, note, warn, warn_counts
from bertsmith.runtime.hardware import Hardware, to_device
from bertsmith.search.data import Judgements, Query
from bertsmith.search.ranking import BiEncoder, bm25_rankings, dense_rankings, window_scores
from bertsmith.search.vector_index import Indexer
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.embed import Embed
from bertsmith.tasks.predictor import Window
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import TrainingExample, is_sentence_encoder, targets
from bertsmith.text.tokenizer import CountingTokenizer
from bertsmith.training.split import duplicate_key

IRRELEVANT, RELEVANT = "0", "1"
_MASKED_LOGIT = -1e4  # counts for nothing, and unlike minus infinity has a gradient
# A temperature of 0.07. Judgements miss many relevant documents, and a sharper softmax would push those away.
_LOGIT_SCALE = 14

# A document that scores above a query's best positive, or nearly as high, is probably relevant too (Moreira et al.,
# 2024). The margin is a fraction of that positive's lead over the average document, because some models give even
# unrelated texts a cosine of 0.9.
_MARGIN = 0.05
_AVERAGED_DOCUMENTS = 256
_SPARE_CANDIDATES = 20
_CANDIDATES_AT_ONCE = 2**20
_NEGATIVES_PER_POSITIVE = 3  # a reranker's default
_MAX_POSITIVES_MINED_FOR = 25  # of one query


@dataclass(eq=False, slots=True)
class _Text:
    """A tokenized query or document. Texts with the same tokens share one of these."""

    windows: list[Window]
    positives: set["_Text"] = field(default_factory=set)  # if it is a query

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)


class _Group(NamedTuple):
    """The texts of a training example, or of a whole step."""

    queries: list[_Text]
    documents: list[_Text]


class Retriever(Similarity):
    """Each query learns to score its documents above all the others in its step, and each document its queries."""

    defaults = replace(Similarity.defaults, best_metric="ndcg_at_10")

    def examples_of(self, judgements: Judgements, seed: int) -> list[TrainingExample]:
        """An example is a document, some of its queries, and part of their negatives.

        A long document takes queries until they have as many tokens as it has. If it is relevant to many, that
        saves most of the work of reading it again for each.
        """
        encoder = BiEncoder(self.model)
        tokenizer = CountingTokenizer(self.tokenizer)
        known: dict[bytes, _Text] = {}
        query_texts = (query.text for query in judgements.queries)
        queries = _tokenize(query_texts, encoder.queries, tokenizer, known, "training query")
        judged = judgements.judged_documents()
        texts = _tokenize(
            judgements.documents.texts(judged), encoder.documents, tokenizer, known, "training document"
        )
        documents = dict(zip(judged, texts, strict=True))
        tokenizer.warn()

        by_positive: dict[_Text, list[_Group]] = defaultdict(list)
        for text, query in zip(queries, judgements.queries, strict=True):
            negatives = [documents[number] for number in query.negatives]
            for index, number in enumerate(query.grades):
                text.positives.add(documents[number])
                by_positive[documents[number]].append(_Group([text], negatives[index :: len(query.grades)]))
        random = Random(seed)
        examples = []
        for positive, groups in by_positive.items():
            random.shuffle(groups)
            for run in batch_slices((group.queries[0].tokens for group in groups), positive.tokens):
                examples.append(_merge([_Group([], [positive]), *groups[run]]))
        return examples

    def collate(self, examples: list[TrainingExample]) -> list[TrainingExample]:
        """A step is one example, so that a text which several examples have is encoded once."""
        return [_merge([example.target for example in examples])]

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        (example,) = examples
        logits = _LOGIT_SCALE * self._cosines(outputs, example.target)
        weights, is_negative = (to_device(matrix, outputs.device) for matrix in _pair_labels(example.target))
        # Each positive pair competes with the negatives of its row, and separately with those of its column.
        negatives = logits.masked_fill(~is_negative, _MASKED_LOGIT)
        among_documents = functional.softplus(negatives.logsumexp(1, keepdim=True) - logits)
        among_queries = functional.softplus(negatives.logsumexp(0, keepdim=True) - logits)
        return (weights * (among_documents + among_queries)).sum() / (2 * weights.sum())

    def _cosines(self, outputs: Tensor, group: _Group) -> Tensor:
        """[Q, D]. As in search, a query has one vector, and a document scores by its best window."""
        rows = [sum(len(window.rows) for window in query.windows) for query in group.queries]
        rows += [len(window.rows) for document in group.documents for window in document.windows]
        vectors = self.unit_vectors(outputs, rows)
        queries, windows = vectors[: len(group.queries)], vectors[len(group.queries) :]
        return reduce_groups(windows @ queries.T, [len(document.windows) for document in group.documents], "amax").T


def _tokenize(
    texts: Iterable[str], embed: Embed, tokenizer: CountingTokenizer, known: dict[bytes, _Text], noun: str
) -> list[_Text]:
    """`known` has the texts so far, by their tokens, and gains the new ones."""
    counts = Counts()
    heartbeat = Heartbeat("Tokenized", noun)
    tokenized = []
    for text in tokenizer.read_ahead(texts, lambda text: [embed.prepare.prompt + text]):
        windows = [window.compact() for window in embed.encode([text], tokenizer, counts)]
        tokens = np.concatenate([window.ids for window in windows]).tobytes()
        tokenized.append(known.setdefault(tokens, _Text(windows)))
        heartbeat.add()
    warn_counts(counts, noun)
    return tokenized


def _merge(groups: Sequence[_Group]) -> TrainingExample:
    queries = list(dict.fromkeys(query for group in groups for query in group.queries))
    documents = list(dict.fromkeys(document for group in groups for document in group.documents))
    windows = [window for text in (*queries, *documents) for window in text.windows]
    return TrainingExample(windows, _Group(queries, documents))


def _pair_labels(group: _Group) -> tuple[Tensor, Tensor]:
    """Returns, both [Q, D], the weight of each positive pair, and whether a pair is a negative."""
    columns = {document: column for column, document in enumerate(group.documents)}
    weights = np.zeros((len(group.queries), len(columns)), np.float32)
    for row, query in enumerate(group.queries):
        # Otherwise a few queries with hundreds of positives would be all that is learned.
        weights[row, [columns[text] for text in columns.keys() & query.positives]] = len(query.positives) ** -0.5
    is_same_text = np.equal.outer(list(map(id, group.queries)), list(map(id, group.documents)))
    return torch.from_numpy(weights), torch.from_numpy((weights == 0) & ~is_same_text)


class Reranker(Classify):
    """Classifies a pair as relevant or not. As in reranking, a long document counts by its best window."""

    defaults = replace(Classify.defaults, best_metric="ndcg_at_10")

    @staticmethod
    def labelled_pairs(judgements: Judgements) -> Iterator[Example]:
        for query in judgements.queries:
            for label, numbers in ((RELEVANT, query.grades), (IRRELEVANT, query.negatives)):
                for text in judgements.documents.texts(numbers):
                    yield Example((query.text, text), label)

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        window_counts = [len(example.windows) for example in examples]
        logits = reduce_groups(outputs[:, 1:] - outputs[:, :1], window_counts, "amax")[:, 0]
        labels = targets(examples, outputs).float()
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")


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
        rankings = bm25_rankings([query.text for query in self._queries], self._documents.texts(), self._depth)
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
