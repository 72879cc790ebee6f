"""Answering the rows of a file, and saving them with their answers."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import tee
from pathlib import Path
from typing import Any

from bertsmith.data.inputs import read_inputs, with_choices
from bertsmith.data.options import ReadOptions
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.skipped import note_skipped
from bertsmith.data.tables.table import Row, Table
from bertsmith.notes import counted, note
from bertsmith.tasks.selection import Selection
from bertsmith.tasks.text_options import TextOptions
from bertsmith.workflows.loaded import expected_input, stream_predictions
from bertsmith.workflows.model import Model

Given = dict[str, Any]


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
    note(f"Saved {counted(saved.write(answered()), 'row')} in {output}, as {saved.kind}.")
