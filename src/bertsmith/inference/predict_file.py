"""`predict` and `embed` on the rows of a file or a data frame, and saving the results in a file."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path
from typing import Any

from bertsmith.data.predictions import PredictionFile, write_npy_rows
from bertsmith.data.table import Row, Table
from bertsmith.data.texts import InputFile, open_inputs, read_inputs
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inference.predict import stream_predictions
from bertsmith.inputs import segments_of, text_and_pair, with_choices
from bertsmith.labels import ColumnSchema
from bertsmith.notes import Counts, counted, note, warn_counts
from bertsmith.options import PredictOptions, PromptOptions, ReadOptions
from bertsmith.task_table import TASKS
from bertsmith.tasks.embed import Vector
from bertsmith.tasks.predictor import TextOptions
from bertsmith.text.tokenizer import CountingTokenizer, check_readable

Given = dict[str, Any]  # `text`, and any `pair` or `choices`
# A table's columns are settled before its rows are predicted. A longer table is not tokenized twice for that.
_ROWS_CHECKED_AHEAD = 10_000


def open_to_predict(
    model: LoadedModel, source: Any, options: PredictOptions, reading: ReadOptions | None = None
) -> InputFile:
    """Opens a path or a data frame by the model's columns, and refuses it if it is mostly unreadable."""
    schema = None
    if options.choices is None and model.head and options.task in (None, model.head.settings.task):
        schema = model.head.settings.expected
    elif options.choices is None and options.task in TASKS:
        schema = ColumnSchema(options.task)
    file = read_inputs(source, reading, schema) if reading else open_inputs(source, schema)
    check_readable(
        model.tokenizer, _texts_to_check(model, file.quietly(), options), str(file.path), model.bert.name
    )
    return file


def open_to_embed(model: LoadedModel, source: Any, reading: ReadOptions | None = None) -> InputFile:
    """Opens a path or a data frame, and refuses it if it is mostly unreadable."""
    file = read_inputs(source, reading) if reading else open_inputs(source, None)
    check_readable(model.tokenizer, map(text_and_pair, file.quietly()), str(file.path), model.bert.name)
    return file


def predict_rows(
    model: LoadedModel,
    inputs: Path | list[Given],
    reading: ReadOptions,
    options: PredictOptions,
    output: Path | None,
    show: Callable[[Given, dict[str, Any]], None],
) -> None:
    """Passes each input and its prediction to `show`, and saves the rows with their predictions in any `output`."""
    source = open_to_predict(model, inputs, options, reading) if isinstance(inputs, Path) else inputs

    def rows(skipped: Counts) -> Iterator[tuple[Row, Given]]:
        if isinstance(source, InputFile):
            return source.rows(skipped)
        return ((Row(number, [], given), given) for number, given in enumerate(source, 1))

    def predicted() -> Iterator[tuple[Row, dict[str, Any]]]:
        skipped = Counts()
        asked, kept = tee(rows(skipped))
        predictions = stream_predictions(model, (given for _, given in asked), options)
        for prediction, (row, given) in zip(predictions, kept, strict=True):
            show(with_choices(given, options.choices), prediction)
            yield row, prediction
        warn_counts(skipped)

    results = predicted()
    if output is None:
        for _ in results:
            pass
        return
    path, data = (source.path, source.data) if isinstance(source, InputFile) else (None, None)
    table = data if isinstance(data, Table) else None
    file = PredictionFile.plan(output, path, table, (row for row, _ in rows(Counts())))
    if _may_skip_rows(model, _texts_to_check(model, (given for _, given in rows(Counts())), options)):
        results = ((row, prediction | {"reason": prediction.get("reason")}) for row, prediction in results)
    note(f"Saved {counted(file.write(results), 'row')} in {output}, as {file.kind}.")


def embed_rows(
    model: LoadedModel,
    inputs: Path | list[Given],
    reading: ReadOptions,
    options: PromptOptions,
    output: Path | None,
) -> Iterator[Vector]:
    """Yields each input's embedding, and saves them all in any `output`."""
    embedder = model.embedder(TextOptions.of(options))
    source = open_to_embed(model, inputs, reading) if isinstance(inputs, Path) else inputs
    vectors = model.engine.predict(map(text_and_pair, source), embedder)
    count = 0
    for vector in write_npy_rows(vectors, embedder.width, output) if output else vectors:
        count += 1
        yield vector
    if output:
        note(f"Saved {counted(count, 'vector')} in {output}.")


def _texts_to_check(
    model: LoadedModel, inputs: Iterable[Given], options: PredictOptions
) -> Iterator[Sequence[str]]:
    choose = model.chooser(options.task)
    for given in inputs:
        texts = segments_of(with_choices(given, options.choices))
        yield choose(texts).texts_to_check(texts)


def _may_skip_rows(model: LoadedModel, rows: Iterator[Sequence[str]]) -> bool:
    """Whether a row may get a null prediction, so that the output needs a column for the reason."""
    tokenizer = CountingTokenizer(model.tokenizer)
    for texts in tokenizer.read_ahead(islice(rows, _ROWS_CHECKED_AHEAD), list):
        if any(map(tokenizer.why_unreadable, texts)):
            return True
    return next(rows, None) is not None
