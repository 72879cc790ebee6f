"""Training on queries and documents: a sentence encoder that searches, and a cross-encoder that reranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.indexing import batch_slices
from bertsmith.labels import Example
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Heartbeat
from bertsmith.runtime.hardware import to_device
from bertsmith.search.judgements import Judgements
from bertsmith.search.scoring import SearchEncoder
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.embed import Embed
from bertsmith.tasks.protocol import Window, say_remarks
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import TrainingExample, targets
from bertsmith.text.readability import CountingTokenizer

IRRELEVANT, RELEVANT = "0", "1"
_NEVER = -1e4  # a logit that counts for nothing, and unlike minus infinity has a gradient
# A temperature of 0.07. Judgements miss many right documents, and a sharper softmax would push those away.
_SHARPNESS = 14


class Texts(NamedTuple):
    """The queries and the documents of a training example, by their numbers among the distinct texts."""

    queries: list[int]
    documents: list[int]


class Retriever(Similarity):
    """Each query learns to score its documents above all the others in its step, and each document its queries."""

    headline = ("ndcg_at_10",)

    def examples_of(self, judgements: Judgements, seed: int) -> list[TrainingExample]:
        """An example is a document, some of its queries, and a share of their negatives.

        A long document takes as many queries as have its own length in tokens. Where it answers many, that saves
        most of the work of reading it again for each.
        """
        self._windows: list[list[Window]] = []  # of each distinct text
        self._numbers: dict[bytes, int] = {}
        self._relevant: dict[int, set[int]] = defaultdict(set)
        encoder = SearchEncoder(self.model)
        used = sorted({number for query in judgements.queries for number in (*query.grades, *query.negatives)})
        tokenizer = CountingTokenizer(self.tokenizer)
        query_texts = (query.text for query in judgements.queries)
        queries = self._tokenize(query_texts, encoder.queries, tokenizer, "training query")
        document_texts = judgements.documents.texts(used)
        numbers = self._tokenize(document_texts, encoder.documents.embed, tokenizer, "training document")
        documents = dict(zip(used, numbers, strict=True))
        tokenizer.say()

        by_document: dict[int, list[Texts]] = defaultdict(list)
        for number, query in zip(queries, judgements.queries, strict=True):
            negatives = [documents[negative] for negative in query.negatives]
            for place, document in enumerate(query.grades):
                self._relevant[number].add(documents[document])
                by_document[documents[document]].append(Texts([number], negatives[place :: len(query.grades)]))
        random = Random(seed)
        examples = []
        for document, asked in by_document.items():
            random.shuffle(asked)
            for run in batch_slices((self._size(one.queries[0]) for one in asked), self._size(document)):
                examples.append(self._example([Texts([], [document]), *asked[run]]))
        return examples

    def _tokenize(self, texts: Iterable[str], embed: Embed, tokenizer: CountingTokenizer, noun: str) -> list[int]:
        """Texts with the same tokens are one text to the model, and get one number."""
        remarks: Counter[str] = Counter()
        heartbeat = Heartbeat("Tokenized", noun)
        numbers = []
        for text in tokenizer.read_ahead(texts, lambda text: [embed.prepare.prompt + text]):
            windows = embed.windows([text], tokenizer, remarks)
            # A list of ids takes nine times the memory.
            windows = [window._replace(ids=np.array(window.ids, np.int32)) for window in windows]
            tokens = np.concatenate([window.ids for window in windows]).tobytes()
            numbers.append(self._numbers.setdefault(tokens, len(self._windows)))
            if numbers[-1] == len(self._windows):
                self._windows.append(windows)
            heartbeat.add()
        say_remarks(remarks, noun)
        return numbers

    def _size(self, text: int) -> int:
        return sum(len(window.ids) for window in self._windows[text])

    def _example(self, parts: Sequence[Texts]) -> TrainingExample:
        queries = list(dict.fromkeys(chain.from_iterable(part.queries for part in parts)))
        documents = list(dict.fromkeys(chain.from_iterable(part.documents for part in parts)))
        windows = [window for text in (*queries, *documents) for window in self._windows[text]]
        return TrainingExample(windows, Texts(queries, documents))

    def as_step(self, examples: list[TrainingExample]) -> list[TrainingExample]:
        """One example, in which each text stands once."""
        return [self._example([example.target for example in examples])]

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        ((_, texts, _),) = examples
        logits = _SHARPNESS * self._cosines(outputs, texts)
        weights, is_negative = (to_device(matrix, outputs.device) for matrix in self._judged(texts))
        # Each relevant pair competes with the negatives of its row, and apart from that with those of its column.
        negatives = logits.masked_fill(~is_negative, _NEVER)
        among_documents = functional.softplus(negatives.logsumexp(1, keepdim=True) - logits)
        among_queries = functional.softplus(negatives.logsumexp(0, keepdim=True) - logits)
        return (weights * (among_documents + among_queries)).sum() / (2 * weights.sum())

    def _cosines(self, outputs: Tensor, texts: Texts) -> Tensor:
        """[Q, D]. As in search, a query has one vector, and a document scores by its best window."""
        rows = [sum(len(window.rows) for window in self._windows[query]) for query in texts.queries]
        rows += [len(window.rows) for document in texts.documents for window in self._windows[document]]
        vectors = self.unit_vectors(outputs, rows)
        queries, windows = vectors[: len(texts.queries)], vectors[len(texts.queries) :]
        window_counts = [len(self._windows[document]) for document in texts.documents]
        return reduce_groups(windows @ queries.T, window_counts, "amax").T

    def _judged(self, texts: Texts) -> Iterator[Tensor]:
        """Twice [Q, D]: the weight of each relevant pair, and whether a pair is a negative."""
        columns = {document: column for column, document in enumerate(texts.documents)}
        weights = np.zeros((len(texts.queries), len(columns)), np.float32)
        for row, query in enumerate(texts.queries):
            relevant = self._relevant[query]
            # Otherwise a few queries with hundreds of documents would be all that is learned.
            weights[row, [columns[document] for document in columns.keys() & relevant]] = len(relevant) ** -0.5
        yield torch.from_numpy(weights)
        yield torch.from_numpy((weights == 0) & np.not_equal.outer(texts.queries, texts.documents))


class Reranker(Classify):
    """A classifier of pairs as relevant or not. As in reranking, a long document counts by its best window."""

    headline = ("ndcg_at_10",)

    @staticmethod
    def labelled_pairs(judgements: Judgements) -> Iterator[Example]:
        for query in judgements.queries:
            for label, documents in ((RELEVANT, query.grades), (IRRELEVANT, query.negatives)):
                for text in judgements.documents.texts(documents):
                    yield Example((query.text, text), label)

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        window_counts = [len(example.windows) for example in examples]
        logits = reduce_groups(outputs[:, 1:] - outputs[:, :1], window_counts, "amax")[:, 0]
        return functional.binary_cross_entropy_with_logits(
            logits, targets(examples, outputs).float(), reduction="sum"
        )
