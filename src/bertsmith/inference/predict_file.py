"""Answering the rows of a file, and saving them with their answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, tee
from pathlib import Path
from typing import Any

from bertsmith.data.predictions import PredictionFile
from bertsmith.data.skipped import note_skipped
from bertsmith.data.table import Row, Table
from bertsmith.data.texts import read_inputs
from bertsmith.inference.loaded import expected_input, refuse_unreadable_file, stream_predictions, texts_to_read
from bertsmith.inference.selection import Selection
from bertsmith.inputs import with_choices
from bertsmith.model import Model
from bertsmith.notes import counted, note
from bertsmith.options import ReadOptions
from bertsmith.tasks.text_options import TextOptions
from bertsmith.text.readability import CountingTokenizer

Given = dict[str, Any]
# A table's columns are settled before its rows are answered. A longer one is not tokenized twice for that.
_ROWS_CHECKED_AHEAD = 10_000


def answer_rows(
    model: Model,
    inputs: Path | list[Given],
    reading: ReadOptions,
    task: str | None,
    output: Path | None,
    show: Callable[[Given, dict[str, Any]], None],
    options: TextOptions,
    selection: Selection,
    choices: list[str] | None = None,
) -> None:
    schema = None if choices else expected_input(model, task)
    file = read_inputs(inputs, reading, schema) if isinstance(inputs, Path) else None
    if file:
        refuse_unreadable_file(model, file, task, choices)

    def rows(skipped: Counter[str]) -> Iterator[tuple[Row, Given]]:
        if file:
            yield from ((row, with_choices(given, choices)) for row, given in file.rows(skipped))
        elif isinstance(inputs, list):
            for number, given in enumerate(inputs, 1):
                yield Row(number, [], given), given

    def answered() -> Iterator[tuple[Row, dict[str, Any]]]:
        skipped: Counter[str] = Counter()
        asked, kept = tee(rows(skipped))
        results = stream_predictions(model, (given for _, given in asked), task, options, selection)
        for result, (row, given) in zip(results, kept, strict=True):
            show(given, result)
            yield row, result
        note_skipped(skipped)

    if output is None:
        for _ in answered():
            pass
        return
    table = file.data if file and isinstance(file.data, Table) else None
    saved = PredictionFile.plan(output, file.path if file else None, table, (row for row, _ in rows(Counter())))
    results = answered()
    if _may_have_reasons(model, texts_to_read(model, (given for _, given in rows(Counter())), task, None)):
        results = ((row, result | {"reason": result.get("reason")}) for row, result in results)
    note(f"Saved {counted(saved.write(results), 'row')} in {output}, as {saved.kind}.")


def _may_have_reasons(model: Model, rows: Iterator[Sequence[str]]) -> bool:
    tokenizer = CountingTokenizer(model.tokenizer)
    for texts in tokenizer.read_ahead(islice(rows, _ROWS_CHECKED_AHEAD), list):
        if any(map(tokenizer.why_unreadable, texts)):
            return True
    return next(rows, None) is not None
