"""The lexical baseline: what a bag of words scores, with no pre-trained model.

Words are hashed, so a saved baseline holds none. scikit-learn takes a second to import, so it is imported late.
"""

import re
import unicodedata
import warnings
import zlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bertsmith.labels import Example
from bertsmith.results import Metrics
from bertsmith.task_table import LabelKind
from bertsmith.tasks.task import Task
from bertsmith.text.vocabulary import without_surrogates

Arrays = dict[str, NDArray[Any]]
Rows = Sequence[Sequence[str]]  # the texts of each row
Sparse = Any  # SciPy's CSR matrix

_FILE = "lexical.npz"
_LETTER = r"[^\W\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"  # of a script that has spaces
_TOKEN = re.compile(rf"{_LETTER}+|\S")
_WORD = re.compile(rf"{_LETTER}{{2,}}")
_BUCKETS = 2**20
_BATCH = 1000

# These bound its time and memory on any data.
_MAX_TEXT_LENGTH = 10_000
_MAX_CHARACTERS = 8_000_000
_MAX_CHARACTERS_FOR_SUBWORDS = 1_000_000  # subwords cost five times as much, and more data has no need of them
_MAX_FEATURES = 300_000
_MAX_WORK = 150_000_000  # nonzero features of the training rows, summed over the labels' classifiers
_MIN_NEGATIVES = 200
_MAX_WEIGHTS = 2_000_000


@dataclass(frozen=True)
class Lexical(ABC):
    """A fitted baseline."""

    arrays: Arrays

    @classmethod
    @abstractmethod
    def fit(cls, examples: Sequence[Example]) -> Self: ...

    @abstractmethod
    def predict_batch(self, rows: Rows) -> Iterator[Any]:
        """Yields predictions with just the keys that the task's metrics need."""

    def predict(self, examples: Sequence[Example]) -> Iterator[Any]:
        for start in range(0, len(examples), _BATCH):
            yield from self.predict_batch([example.texts for example in examples[start : start + _BATCH]])

    def score(self, task: Task, examples: Sequence[Example]) -> Metrics:
        return _score(task, examples, self.predict(examples))

    def save(self, folder: Path) -> None:
        np.savez_compressed(folder / _FILE, **self.arrays)  # type: ignore[arg-type]


def fit(task: Task, examples: Sequence[Example]) -> Lexical | None:
    """Returns None for a task that has no lexical baseline."""
    kind = _baseline_class(task)
    if kind is None or not examples or examples[0].label is None:  # bare pairs are for search, which has BM25
        return None
    shuffled = [examples[row] for row in np.random.default_rng(0).permutation(len(examples))]
    sizes = np.cumsum([_characters(example.texts) for example in shuffled])
    return kind.fit(shuffled[: np.searchsorted(sizes, _MAX_CHARACTERS) + 1])


def load(task: Task, folder: Path) -> Lexical:
    kind = _baseline_class(task)
    assert kind is not None
    with np.load(folder / _FILE) as file:
        return kind(dict(file))


def cross_validate(task: Task, examples: Sequence[Example], folds: Sequence[Sequence[int]]) -> Metrics | None:
    """Each fold has the indices of examples, which are predicted by a baseline that is fitted on all the others."""
    predictions: list[Any] = []
    for fold in folds:
        held_out = set(fold)
        baseline = fit(task, [example for row, example in enumerate(examples) if row not in held_out])
        if baseline is None:
            return None
        predictions += baseline.predict([examples[row] for row in fold])
    return _score(task, [examples[row] for fold in folds for row in fold], predictions) if predictions else None


def _score(task: Task, examples: Sequence[Example], predictions: Iterable[Any]) -> Metrics:
    metrics = task.compute_metrics(examples, predictions)["metrics"]
    return {name: value for name, value in metrics.items() if name != "ece"}  # a baseline gives no probabilities


def _characters(texts: Sequence[str]) -> int:
    return sum(min(len(text), _MAX_TEXT_LENGTH) for text in texts)


def _counts(rows: Rows, subwords: bool) -> list[Sparse]:
    """Returns each segment's hashed counts of words, of word bigrams, and perhaps of character 3- to 5-grams."""
    from scipy import sparse
    from sklearn.feature_extraction.text import HashingVectorizer

    hashing = partial(HashingVectorizer, n_features=_BUCKETS, alternate_sign=False, norm=None)
    segments = []
    for segment in zip(*rows, strict=True):
        texts = [unicodedata.normalize("NFKC", without_surrogates(text[:_MAX_TEXT_LENGTH])) for text in segment]
        words = hashing(token_pattern=_TOKEN.pattern, ngram_range=(1, 2)).transform(texts)
        of_letters = [" ".join(_WORD.findall(text)) if subwords else "" for text in texts]
        letters = hashing(analyzer="char_wb", ngram_range=(3, 5)).transform(of_letters)
        segments.append(sparse.hstack([words, letters], "csr"))
    return segments


class _TfIdf(Lexical):
    """The cosine of a pair's TF-IDF vectors. Each subclass fits a linear model to the vectors instead."""

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        rows = [example.texts for example in examples]
        subwords = sum(map(_characters, rows)) <= _MAX_CHARACTERS_FOR_SUBWORDS
        segments = _counts(rows, subwords)
        frequencies = np.bincount(np.concatenate([counts.indices for counts in segments]), minlength=2 * _BUCKETS)
        idf = 1 + np.log((1 + len(rows) * len(segments)) / (1 + frequencies))
        kept = min(_MAX_FEATURES, np.count_nonzero(frequencies) or 1)
        features = np.sort(np.argsort(idf, kind="stable")[:kept])
        baseline = cls({"subwords": np.array(subwords), "idf": idf.astype(np.float32), "features": features})
        baseline.arrays.update(baseline.learn(baseline.inputs(segments), [example.label for example in examples]))
        return baseline

    def predict_batch(self, rows: Rows) -> Iterator[Any]:
        return self.decode(self.inputs(_counts(rows, bool(self.arrays["subwords"]))))

    def learn(self, inputs: Sparse, labels: Sequence[Any]) -> Arrays:
        return {}

    def decode(self, inputs: Sparse) -> Iterator[Any]:
        return ({"similarity": cosine} for cosine in inputs[:, -1].toarray()[:, 0].tolist())

    def inputs(self, segments: Sequence[Sparse]) -> Sparse:
        """Returns the features. A pair has its texts' vectors, their difference, and last their cosine."""
        from scipy import sparse

        vectors = [self._vectors(counts) for counts in segments]
        known = [vector[:, self.arrays["features"]] for vector in vectors]
        if len(segments) == 1:
            return known[0]
        cosines = sparse.csr_matrix(vectors[0].multiply(vectors[1]).sum(1))
        return sparse.hstack([*known, abs(known[0] - known[1]), cosines], "csr")

    def _vectors(self, counts: Sparse) -> Sparse:
        from sklearn.preprocessing import normalize

        counts.data = (1 + np.log(counts.data)) * self.arrays["idf"][counts.indices]
        counts.data[counts.indices >= _BUCKETS] /= 2  # a word has many subwords, which would outweigh it
        return normalize(counts)


class _Regressor(_TfIdf):
    def learn(self, inputs: Sparse, labels: Sequence[float]) -> Arrays:
        from sklearn.linear_model import Ridge

        ridge = Ridge(solver="lsqr", tol=1e-3, max_iter=100).fit(inputs, labels)
        return {"weights": ridge.coef_, "bias": np.array(ridge.intercept_)}

    def decode(self, inputs: Sparse) -> Iterator[Any]:
        return ({"value": value} for value in (inputs @ self.arrays["weights"] + self.arrays["bias"]).tolist())


class _Multilabel(_TfIdf):
    """A linear SVM for each label. The weights are sparse, as there may be thousands of labels."""

    def learn(self, inputs: Sparse, labels: Sequence[Sequence[str]]) -> Arrays:
        rows_by_label = defaultdict(list)
        for row, names in enumerate(labels):
            for name in names:
                rows_by_label[name].append(row)
        count = max(1, len(rows_by_label))
        negatives = max(_MIN_NEGATIVES, _MAX_WORK * len(labels) // (count * max(1, inputs.nnz)))
        generator = np.random.default_rng(0)
        columns, weights, biases = [], [], []
        for rows in rows_by_label.values():
            # With many labels, each SVM trains on a sample of the negative rows.
            sample = np.union1d(rows, generator.choice(len(labels), min(negatives, len(labels)), replace=False))
            coefficients, bias = _svm(inputs[sample], np.isin(sample, rows))
            used = np.flatnonzero(coefficients)
            columns.append(used[np.argsort(-abs(coefficients[used]))[: _MAX_WEIGHTS // count]])
            weights.append(coefficients[columns[-1]])
            biases.append(bias)
        return {
            "labels": np.array(list(rows_by_label), str),
            "weights": np.concatenate([np.empty(0), *weights], dtype=np.float32),
            "columns": np.concatenate([np.empty(0, int), *columns], dtype=np.int32),
            "starts": np.cumsum([0, *map(len, columns)]),
            "biases": np.array(biases),
            "never_empty": np.array(all(labels)),
        }

    def _margins(self, inputs: Sparse) -> NDArray[np.float64]:
        from scipy import sparse

        arrays = self.arrays
        shape = (len(arrays["labels"]), inputs.shape[1])
        weights = sparse.csr_matrix((arrays["weights"], arrays["columns"], arrays["starts"]), shape)
        return (inputs @ weights.T).toarray() + arrays["biases"]

    def decode(self, inputs: Sparse) -> Iterator[Any]:
        for margins in self._margins(inputs):
            least = min(0, margins.max()) if self.arrays["never_empty"] else 0
            yield {"labels": self.arrays["labels"][margins >= least].tolist()}


class _Classifier(_Multilabel):
    def learn(self, inputs: Sparse, labels: Sequence[Any]) -> Arrays:
        return super().learn(inputs, [(label,) for label in labels])

    def decode(self, inputs: Sparse) -> Iterator[Any]:
        labels = self.arrays["labels"][self._margins(inputs).argmax(1)]
        return ({"label": label, "score": 1.0} for label in labels.tolist())


def _svm(inputs: Sparse, is_positive: NDArray[np.bool_]) -> tuple[NDArray[np.float64], float]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    if is_positive.all():
        return np.zeros(inputs.shape[1]), 1.0
    rarity = (1 / is_positive.mean() - 1) ** 0.5  # so that a rare label is predicted too
    svm = LinearSVC(C=0.4, class_weight={True: rarity}, dual=True, tol=0.1, max_iter=30, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # more passes gain nothing
        svm.fit(inputs, is_positive)
    return svm.coef_[0], float(svm.intercept_[0])


class _Gazetteer(Lexical):
    """Tags each phrase that was an entity in at least half of its occurrences, the longest first."""

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> Self:
        prefixes: set[int] = set()
        labels_by_phrase: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for (text,), annotation in examples:
            for start, end, label in annotation.entities:
                if hashes := list(_running_hashes(_TOKEN.findall(text[start:end]))):
                    prefixes.update(hashes)
                    labels_by_phrase[hashes[-1]][label] += 1
        occurrences = Counter(
            phrase for (text,), _ in examples for phrase, _, _ in _matches(text, prefixes, labels_by_phrase)
        )
        phrases = [key for key, labels in labels_by_phrase.items() if 2 * labels.total() >= occurrences[key]]
        labels = [labels_by_phrase[phrase].most_common(1)[0][0] for phrase in phrases]
        return cls({"prefixes": np.array(list(prefixes)), "phrases": np.array(phrases), "labels": np.array(labels)})

    def predict_batch(self, rows: Rows) -> Iterator[Any]:
        prefixes = set(self.arrays["prefixes"].tolist())
        labels = dict(zip(self.arrays["phrases"].tolist(), self.arrays["labels"].tolist(), strict=True))
        for (text,) in rows:
            found = _matches(text, prefixes, labels)
            yield {"entities": [{"start": start, "end": end, "label": labels[key]} for key, start, end in found]}


def _running_hashes(tokens: Iterable[str]) -> Iterator[int]:
    """Yields the hash of the first token, of the first two, and so on."""
    running = 0
    for token in tokens:
        running = zlib.crc32(token.encode(errors="replace") + b" ", running)
        yield running


def _matches(text: str, prefixes: set[int], phrases: Container[int]) -> Iterator[tuple[int, int, int]]:
    """Yields the hash, start and end of each longest phrase, from left to right."""
    tokens = list(_TOKEN.finditer(text))
    first = 0
    while first < len(tokens):
        hashes = _running_hashes(tokens[index][0] for index in range(first, len(tokens)))
        known = enumerate(takewhile(prefixes.__contains__, hashes), first)
        last, phrase = max(((index, phrase) for index, phrase in known if phrase in phrases), default=(first, None))
        if phrase is not None:
            yield phrase, tokens[first].start(), tokens[last].end()
        first = last + 1


def _baseline_class(task: Task) -> type[Lexical] | None:
    """Picks by the kind of label and a prediction's first key, so an added task gets a baseline too."""
    classes: dict[tuple[object, ...], type[Lexical]] = {
        (LabelKind.CLASS, "label"): _Classifier,
        (LabelKind.LABEL_SET, "labels"): _Multilabel,
        (LabelKind.NUMBER, "value"): _Regressor,
        (LabelKind.NUMBER, "similarity"): _TfIdf,
        (LabelKind.ENTITIES, "entities"): _Gazetteer,
    }
    return classes.get((task.settings.spec.label, *task.keys[:1]))
