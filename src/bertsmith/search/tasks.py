"""The two tasks that train on queries and documents: a retriever, which embeds them apart, and a reranker."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import batch_slices
from bertsmith.labels import Example
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Counts, Heartbeat, warn_counts
from bertsmith.runtime.hardware import to_device
from bertsmith.search.data import Judgements
from bertsmith.search.ranking import BiEncoder
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.embed import Embed
from bertsmith.tasks.predictor import Window
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import TrainingExample, targets
from bertsmith.text.tokenizer import CountingTokenizer

IRRELEVANT, RELEVANT = "0", "1"
_MASKED_LOGIT = -1e4  # counts for nothing, and unlike minus infinity has a gradient
# A temperature of 0.07. Judgements miss many relevant documents, and a sharper softmax would push those away.
_LOGIT_SCALE = 14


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
