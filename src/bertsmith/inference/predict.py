"""`predict` and `embed`, on texts, a data frame or a file, and saving the results in a file.

`bertsmith.data` is imported late, so that a program that only passes texts starts without it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import islice, tee
from numbers import Real
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.checkpoint.head import MAX_LABELS
from bertsmith.errors import InputError, check_range
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import (
    choice_name,
    inputs_in_memory,
    is_path_or_frame,
    is_single_input,
    segments_of,
    text_and_pair,
    with_choices,
)
from bertsmith.labels import NO_SCHEMA, ColumnSchema, typed_labels, with_typed_labels
from bertsmith.notes import Counts, counted, note, option, warn_counts
from bertsmith.options import EmbedOptions, Input, Inputs, PredictOptions
from bertsmith.task_table import TASKS
from bertsmith.tasks.embed import Vector
from bertsmith.tasks.predictor import TextOptions
from bertsmith.text.tokenizer import CountingTokenizer, check_readable

if TYPE_CHECKING:
    from bertsmith.data.texts import InputFile

Given = dict[str, Any]  # `text`, and any `pair` or `choices`
_NULL_UNDER_MIN_SCORE = ("label", "choice", "answer", "start", "end")
_SCORES = ("score", "scores", "runner_up_score")
# The output's columns are fixed before any row is predicted. A longer table is not tokenized twice for that.
_ROWS_CHECKED_AHEAD = 10_000


def predict(model: LoadedModel, inputs: Inputs, options: PredictOptions) -> Any:
    """Returns a prediction for one input, or a list of them for many."""
    predictions = list(stream_predictions(model, _open_inputs(model, inputs, options), options))
    head = model.head.settings if model.head else None
    if head and options.task in (None, head.task) and (values := typed_labels(head.labels, head.label_type)):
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


def embed(model: LoadedModel, options: EmbedOptions) -> NDArray[np.float32]:
    """Returns an array [H] for one input, or [N, H] for many."""
    embedder = model.embedder(TextOptions.of(options))
    source = _open_inputs(model, options.inputs, options)
    row = np.dtype((np.float32, (embedder.width,)))
    vectors: NDArray[Any] = np.fromiter(model.engine.predict(map(text_and_pair, source), embedder), row)
    return vectors[0] if is_single_input(options.inputs) else vectors


def _open_inputs(model: LoadedModel, inputs: Inputs, options: PredictOptions | EmbedOptions) -> Iterable[Any]:
    if is_path_or_frame(inputs):
        return _open_file(model, inputs, options)
    if options.text_column is not None:
        raise InputError(f'{option("text_column")} is for a file or a frame. A dict has its text under "text".')
    return inputs_in_memory(inputs)


# Files and data frames.


def _open_file(model: LoadedModel, source: Any, options: PredictOptions | EmbedOptions) -> "InputFile":
    """Opens a path or a data frame, and refuses it if it is mostly unreadable."""
    from bertsmith.data.texts import open_inputs

    texts: Iterable[Sequence[str]]
    if isinstance(options, PredictOptions):
        file = open_inputs(source, options.reading, _expected_columns(model, options))
        texts = _texts_to_check(model, file.quietly(), options)
    else:
        file = open_inputs(source, options.reading, NO_SCHEMA)
        texts = map(text_and_pair, file.quietly())
    check_readable(model.tokenizer, texts, str(file.path), model.bert.name)
    return file


def _expected_columns(model: LoadedModel, options: PredictOptions) -> ColumnSchema:
    if options.choices is None and model.head and options.task in (None, model.head.settings.task):
        return model.head.settings.expected
    return ColumnSchema(options.task) if options.choices is None and options.task in TASKS else NO_SCHEMA


def predict_rows(
    model: LoadedModel,
    inputs: Path | list[Given],
    options: PredictOptions,
    output: Path | None,
    show: Callable[[Given, dict[str, Any]], None],
) -> None:
    """Passes each input and its prediction to `show`, and saves both to `output`, if given."""
    from bertsmith.data.table import Row, Table

    source = _open_file(model, inputs, options) if isinstance(inputs, Path) else inputs

    def rows(skipped: Counts) -> Iterator[tuple[Row, Given]]:
        if isinstance(source, list):
            return ((Row(number, [], given), given) for number, given in enumerate(source, 1))
        return source.rows(skipped)

    def predicted() -> Iterator[tuple[Row, Given, dict[str, Any]]]:
        skipped = Counts()
        asked, kept = tee(rows(skipped))
        predictions = stream_predictions(model, (given for _, given in asked), options)
        for prediction, (row, given) in zip(predictions, kept, strict=True):
            given = with_choices(given, options.choices)
            show(given, prediction)
            yield row, given, prediction
        warn_counts(skipped)

    if output is None:
        for _ in predicted():
            pass
        return
    from bertsmith.data.predictions import PredictionFile

    path, data = (None, None) if isinstance(source, list) else (source.path, source.data)
    table = data if isinstance(data, Table) else None
    file = PredictionFile.plan(output, path, table, (row for row, _ in rows(Counts())))
    may_skip = _may_skip_rows(model, _texts_to_check(model, (given for _, given in rows(Counts())), options))

    def columns(given: Given, prediction: dict[str, Any]) -> dict[str, Any]:
        if may_skip:
            prediction = prediction | {"reason": prediction.get("reason")}
        return (
            prediction
            if file.kind.startswith("JSON")
            else _round_scores(prediction | _runner_up(given, prediction))
        )

    results = ((row, columns(given, prediction)) for row, given, prediction in predicted())
    note(f"Saved {counted(file.write(results), 'row')} in {output}, as {file.kind}.")


def _runner_up(given: Given, prediction: dict[str, Any]) -> dict[str, Any]:
    """The columns of the second best label or choice, for the tasks that pick one."""
    if "scores" not in prediction or "labels" in prediction:
        return {}
    scores = prediction["scores"] or {}
    pairs = scores.items() if isinstance(scores, Mapping) else zip(given["choices"], scores, strict=True)
    name, score = (nlargest(2, pairs, itemgetter(1))[1:] or [(None, None)])[0]
    return {"runner_up": name, "runner_up_score": score}


def _round_scores(value: Any, is_score: bool = False) -> Any:
    """People read a table, and the further digits are noise."""
    if isinstance(value, dict):
        return {key: _round_scores(item, is_score or key in _SCORES) for key, item in value.items()}
    if isinstance(value, list):
        return [_round_scores(item, is_score) for item in value]
    return round(value, 4) if is_score and isinstance(value, float) else value


def embed_rows(
    model: LoadedModel,
    inputs: Path | list[Given],
    options: EmbedOptions,
    output: Path | None,
) -> Iterator[Vector]:
    """Yields each input's embedding, and saves them all to `output`, if given."""
    embedder = model.embedder(TextOptions.of(options))
    source = _open_file(model, inputs, options) if isinstance(inputs, Path) else inputs
    vectors = model.engine.predict(map(text_and_pair, source), embedder)
    if output is None:
        yield from vectors
        return
    from bertsmith.data.predictions import write_npy_rows

    count = 0
    for vector in write_npy_rows(vectors, embedder.width, output):
        count += 1
        yield vector
    note(f"Saved {counted(count, 'vector')} in {output}.")


def _texts_to_check(model: LoadedModel, rows: Iterable[Given], options: PredictOptions) -> Iterator[Sequence[str]]:
    choose = model.chooser(options.task)
    for given in rows:
        texts = segments_of(with_choices(given, options.choices))
        yield choose(texts).texts_to_check(texts)


def _may_skip_rows(model: LoadedModel, rows: Iterator[Sequence[str]]) -> bool:
    """Whether a row may get a null prediction, so that the output needs a column for the reason."""
    tokenizer = CountingTokenizer(model.tokenizer)
    for texts in tokenizer.read_ahead(islice(rows, _ROWS_CHECKED_AHEAD), list):
        if any(map(tokenizer.why_unreadable, texts)):
            return True
    return next(rows, None) is not None


# The options `min_score` and `top_k`.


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
                scores.setdefault(choice_name(choice), score)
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
