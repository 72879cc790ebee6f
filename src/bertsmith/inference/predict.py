"""`predict` and `embed`. The readers of files are imported only for a path or a data frame."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import tee
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.checkpoint.head import MAX_LABELS
from bertsmith.errors import InputError, check_range
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import (
    inputs_in_memory,
    is_path_or_frame,
    is_single_input,
    segments_of,
    text_and_pair,
    with_choices,
)
from bertsmith.labels import typed_labels, with_typed_labels
from bertsmith.notes import option
from bertsmith.options import Input, Inputs, PredictOptions, PromptOptions
from bertsmith.tasks.predictor import TextOptions

_NULL_UNDER_MIN_SCORE = ("label", "choice", "answer", "start", "end")


def predict(model: LoadedModel, inputs: Inputs, options: PredictOptions) -> Any:
    """Returns a prediction for one input, or a list of them for many."""
    given: Iterable[Input]
    if is_path_or_frame(inputs):
        from bertsmith.inference.predict_file import open_to_predict

        given = open_to_predict(model, inputs, options)
    else:
        given = inputs_in_memory(inputs)
    predictions = list(stream_predictions(model, given, options))
    own = model.head.settings if model.head else None
    if own and options.task in (None, own.task) and (values := typed_labels(own.labels, own.label_type)):
        predictions = [with_typed_labels(prediction, values) for prediction in predictions]
    return predictions[0] if is_single_input(inputs) else predictions


def stream_predictions(
    model: LoadedModel, inputs: Iterable[Input], options: PredictOptions
) -> Iterator[dict[str, Any]]:
    """Validates the options at once, and then reads the inputs only as far as predictions are asked for."""
    score = options.min_score
    if score is not None and (isinstance(score, bool) or not isinstance(score, Real) or not 0 <= score <= 1):
        raise InputError(f"{option('min_score')} must be from 0 to 1, such as 0.8, not {repr(score)[:60]}.")
    if options.top_k is not None:
        check_range(option("top_k"), options.top_k, 1, MAX_LABELS)
    asked, kept = tee(segments_of(with_choices(given, options.choices)) for given in inputs)
    predictions = model.engine.predict(asked, model.chooser(options.task, TextOptions.of(options)))
    return (filter_prediction(one, next(kept), options.min_score, options.top_k) for one in predictions)


def embed(model: LoadedModel, inputs: Inputs, options: PromptOptions) -> NDArray[np.float32]:
    """Returns an array [H] for one input, or [N, H] for many."""
    embedder = model.embedder(TextOptions.of(options))
    given: Iterable[Input]
    if is_path_or_frame(inputs):
        from bertsmith.inference.predict_file import open_to_embed

        given = open_to_embed(model, inputs)
    else:
        given = inputs_in_memory(inputs)
    row = np.dtype((np.float32, (embedder.width,)))
    vectors: NDArray[Any] = np.fromiter(model.engine.predict(map(text_and_pair, given), embedder), row)
    return vectors[0] if is_single_input(inputs) else vectors


def filter_prediction(
    prediction: dict[str, Any], texts: Sequence[str], min_score: float | None, top_k: int | None
) -> dict[str, Any]:
    """Drops whatever scores under `min_score`, and all but the `top_k` best scores."""
    if "reason" in prediction:
        return prediction
    if min_score is not None:
        prediction = _apply_min_score(prediction, min_score)
    if top_k is not None:
        prediction = _apply_top_k(prediction, texts, top_k)
    return prediction


def _apply_min_score(prediction: dict[str, Any], min_score: float) -> dict[str, Any]:
    match prediction:
        case {"labels": labels, "scores": scores}:
            return prediction | {"labels": [label for label in labels if scores[label] >= min_score]}
        case {"entities": entities}:
            return prediction | {"entities": [entity for entity in entities if entity["score"] >= min_score]}
        case {"score": score}:
            best = score
        case {"choice": _, "scores": scores}:
            best = max(scores)
        case _:
            raise InputError(f"{option('min_score')} is for the tasks classify, multilabel, choice, tag and qa.")
    if best >= min_score:
        return prediction
    return prediction | {key: None for key in _NULL_UNDER_MIN_SCORE if key in prediction}


def _apply_top_k(prediction: dict[str, Any], texts: Sequence[str], top_k: int) -> dict[str, Any]:
    match prediction:
        case {"scores": Mapping() as by_label}:
            scores = dict(by_label)
        case {"choice": _, "scores": by_choice}:
            scores = {}  # by each choice's text, as a shorter list would lose the choices' places
            for choice, score in zip(texts[1:], by_choice, strict=True):
                scores.setdefault(choice, score)
        case _:
            raise InputError(f"{option('top_k')} is for the tasks classify, multilabel and choice.")
    best = nlargest(top_k, scores, scores.__getitem__)
    if "labels" in prediction:
        # Each label has its own threshold, so a predicted label need not be among the best scores.
        labels = prediction["labels"][:top_k]
        others = [label for label in best if label not in labels][: top_k - len(labels)]
        best = sorted([*labels, *others], key=lambda label: -scores[label])
        prediction = prediction | {"labels": labels}
    return prediction | {"scores": {label: scores[label] for label in best}}
