"""scikit-learn estimators: `TextClassifier` and `TextRegressor` on `finetune`, and `TextEncoder` on `embed`."""

import shutil
import tempfile
import weakref
from collections import defaultdict
from statistics import fmean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from bertsmith.api import load
from bertsmith.data.cells import as_text, to_builtin
from bertsmith.errors import InputError
from bertsmith.finetuning.run import fit
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import reiterable
from bertsmith.labels import ColumnSchema, Dataset, Example, label_key
from bertsmith.model import Model
from bertsmith.options import AnyPath, FinetuneOptions, files_of

_SEGMENTS = ("text", "pair")


class _TextEstimator(BaseEstimator):
    model_: Model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = tags.input_tags.string = True
        return tags

    def _inputs(self, texts: Any) -> list[dict[str, str]]:
        check_is_fitted(self)
        return [dict(zip(_SEGMENTS, row, strict=False)) for row in _rows_of(texts)]


class _Finetuner(_TextEstimator):
    def __init__(
        self,
        model: AnyPath | Model | None = None,
        *,
        epochs: float | None = None,
        steps: int | None = None,
        time: str | float | None = None,
        lr: float | None = None,
        batch_tokens: int | None = None,
        max_length: int | None = None,
        freeze: bool = False,
        seed: int = 0,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        self.model = model
        self.epochs = epochs
        self.steps = steps
        self.time = time
        self.lr = lr
        self.batch_tokens = batch_tokens
        self.max_length = max_length
        self.freeze = freeze
        self.seed = seed
        self.device = device
        self.precision = precision

    def _finetune(self, task: str, texts: Any, labels: list[Any], weights: NDArray[np.float64]) -> None:
        """The model's folder lasts as long as the model, whose pickle holds the files."""
        rows = _rows_of(texts)
        check_consistent_length(rows, labels)
        examples = [Example(*row) for *row, weight in zip(rows, labels, weights, strict=True) if weight]
        weights_by_row = defaultdict(list)
        for example, weight in zip(examples, weights[weights > 0] / weights[weights > 0].mean(), strict=True):
            weights_by_row[example].append(weight)
        is_even = np.ptp(weights[weights > 0]) == 0
        row_weights = {} if is_even else {example: fmean(own) for example, own in weights_by_row.items()}

        sides = len(rows[0])
        data = Dataset("X", task, examples, ColumnSchema(task, sides, _SEGMENTS[:sides], "label"))
        folder = tempfile.mkdtemp(prefix="bertsmith-")
        # The user's weights say how much each label counts, and a shift towards rare labels would undo them.
        balance = 0 if row_weights and task == "classify" else None
        try:
            options = FinetuneOptions(output=folder, balance=balance, **self.get_params(deep=False))
            loaded = LoadedModel(*fit(options, data, row_weights))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        weakref.finalize(loaded, shutil.rmtree, folder, ignore_errors=True)
        self.model_ = Model(loaded)


class TextClassifier(ClassifierMixin, _Finetuner):
    """Fine-tunes `model` to classify texts, or pairs in two columns. The keywords are those of `finetune`.

    Attributes:
        model_: The trained `bertsmith.Model`.
        classes_: The labels, in the order of the columns of `predict_proba`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on the texts `X`. A row counts in the loss by its weight."""
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        weights = _checked_weights(sample_weight, y)
        classes, codes = np.unique(y, return_inverse=True)
        # A label's name counts as an example. Names that `finetune` would take for one label give way to numbers.
        names = list(map(str, classes))
        if len({label_key(name) for name in names if name.strip()}) < len(names):
            names = list(map(str, range(len(names))))
        self._finetune("classify", X, [names[code] for code in codes], weights)
        self.classes_ = classes
        self._keys = list(map(label_key, names))
        self._prior = np.bincount(codes, weights) / weights.sum()
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Returns [N, classes]. A blank or unreadable text gets the labels' frequencies."""
        inputs = self._inputs(X)
        labels = list(map(label_key, self.model_.info()["labels"]))
        # The starting model may have had further labels, and one whose rows all weigh 0 has no output.
        outputs = [labels.index(key) if key in labels else -1 for key in self._keys]
        probabilities = np.tile(self._prior, (len(inputs), 1))
        for row, prediction in enumerate(self.model_.predict(inputs)):
            if "reason" not in prediction:
                probabilities[row] = np.array([*prediction["scores"].values(), 0])[outputs]
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Any) -> NDArray[Any]:
        """Returns each text's label, in the type that it was given in."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


class TextRegressor(RegressorMixin, _Finetuner):
    """Fine-tunes `model` to give a text, or a pair in two columns, a number. The keywords are those of `finetune`.

    Attributes:
        model_: The trained `bertsmith.Model`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Trains on the texts `X`. A row counts in the loss by its weight."""
        values = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=np.float64, input_name="y")
        weights = _checked_weights(sample_weight, values)
        self._finetune("regress", X, values.tolist(), weights)
        self._mean = np.average(values, weights=weights)
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """A blank or unreadable text gets the mean."""
        inputs = self._inputs(X)
        return np.array([self._mean if "reason" in one else one["value"] for one in self.model_.predict(inputs)])


class TextEncoder(TransformerMixin, _TextEstimator):
    """Turns texts into the embeddings of `model`. It learns nothing. The keywords are those of `load` and `embed`.

    Attributes:
        model_: The loaded `bertsmith.Model`.
    """

    def __init__(
        self,
        model: AnyPath | Model | None = None,
        *,
        truncate: bool = False,
        prompt: str | None = None,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        self.model = model
        self.truncate = truncate
        self.prompt = prompt
        self.device = device
        self.precision = precision

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Loads the model."""
        if self.model is None:
            raise InputError("Give TextEncoder a model, such as sentence-transformers/all-MiniLM-L6-v2.")
        if isinstance(self.model, Model) and (self.device, self.precision) == (None, "auto"):
            self.model_ = self.model
        else:
            self.model_ = load(files_of(self.model), device=self.device, precision=self.precision)
        return self

    def transform(self, X: Any) -> NDArray[np.float32]:
        """Returns [N, H]."""
        inputs = self._inputs(X)
        return self.model_.embed(inputs, truncate=self.truncate, prompt=self.prompt)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        """Returns a name for each dimension."""
        check_is_fitted(self)
        return np.array([f"textencoder{index}" for index in range(self.model_.embed([]).shape[1])], object)


def _rows_of(texts: Any) -> list[tuple[str, ...]]:
    """Takes one column of texts, or two of pairs. A missing cell is a blank text."""
    table = np.asarray(reiterable(texts), object)
    if table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2 or table.shape[1] not in (1, 2):
        raise InputError(f"X must be a column of texts, or two columns of pairs, and its shape is {table.shape}.")
    cells = [to_builtin(cell) for cell in table.flat]
    if odd := [cell for cell in cells if not isinstance(cell, str) and as_text(cell)]:
        raise InputError(f"X must hold strings, and one is {repr(odd[0])[:60]}.")
    return [
        tuple(map(as_text, cells[start : start + table.shape[1]])) for start in range(0, len(cells), table.shape[1])
    ]


def _checked_weights(given: Any, labels: NDArray[Any]) -> NDArray[np.float64]:
    weights = np.ones(len(labels)) if given is None else check_array(given, ensure_2d=False, dtype=np.float64)
    if weights.shape != labels.shape or (weights < 0).any() or not weights.any():
        raise InputError(
            "Give at least one row, and in sample_weight a weight for each: none negative, not all zero."
        )
    return weights
