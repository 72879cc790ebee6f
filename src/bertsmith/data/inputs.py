"""The inputs of `predict`, `embed` and `tokenize`: one for each line of plain text, or each row of a table."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertsmith.data.files import data_files
from bertsmith.data.formats.prose import WIKI_TAG, Prose
from bertsmith.data.frames import table_in_memory
from bertsmith.data.labels.examples import texts_of
from bertsmith.data.opening import open_data_file, open_files_as_one
from bertsmith.data.skipped import note_skipped
from bertsmith.data.tables.roles import find_roles
from bertsmith.data.tables.table import Row, Table
from bertsmith.data.tables.text_tables import TextTable
from bertsmith.errors import InputError
from bertsmith.files.lines import read_lines
from bertsmith.files.paths import Stamp, user_path
from bertsmith.inputs import inputs_in_memory, is_path_or_frame
from bertsmith.inputs import sides_of as sides_of
from bertsmith.inputs import unused_keys as unused_keys
from bertsmith.inputs import with_choices as with_choices
from bertsmith.labels import ColumnSchema
from bertsmith.notes import counted, note, warn
from bertsmith.options import ReadOptions


def as_input(sides: Sequence[str]) -> dict[str, Any]:
    if len(sides) > 2:
        return {"text": sides[0], "choices": list(sides[1:])}
    return dict(zip(("text", "pair"), sides, strict=False))


@dataclass(frozen=True)
class InputFile:
    path: Path
    stamp: Stamp | None  # a data frame has none
    data: Prose | Table
    columns: tuple[int, ...] = (0,)
    task: str | None = None

    def rows(self, skipped: Counter[str]) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Each row as it stands, and the input that it holds."""
        with self.stamp.unchanged() if self.stamp else nullcontext():
            yield from self._rows(skipped)

    def _rows(self, skipped: Counter[str]) -> Iterator[tuple[Row, dict[str, Any]]]:
        if isinstance(self.data, Table):
            for row in self.data.rows(skipped, self.columns):
                yield row, as_input(texts_of(self.data, row, self.columns, self.task))
            return
        for number, line in read_lines(self.path, self.data.options.codec, self.data.options.encoding_errors):
            if self.data.wiki and WIKI_TAG.fullmatch(line):
                skipped["<doc> tags"] += 1
            else:
                yield Row(number, [text := line.removesuffix("\n")]), {"text": text}

    def quietly(self) -> Iterator[dict[str, Any]]:
        """For a look ahead, which does not say what it skips."""
        return (given for _, given in self.rows(Counter()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        skipped: Counter[str] = Counter()
        yield from (given for _, given in self.rows(skipped))
        note_skipped(skipped)


def read_inputs(path: Path, options: ReadOptions, schema: ColumnSchema | None = None) -> InputFile:
    """Opens the file at once, so that a mistake shows early, and reads it as it is asked for."""
    files = data_files(path)
    if len(files) > 1 or path.is_dir():
        table = open_files_as_one(files, options, labelled=False)
        if table is None:
            raise InputError(
                f"--input takes one file, or a folder of plain texts. {path} has {counted(len(files), 'file')}."
            )
        return _table_inputs(path, None, table, options, schema)

    (file,) = files
    stamp = Stamp.of(file)
    data = open_data_file(file, options, schema)
    if isinstance(data, Prose):
        note(f"Reading {file} as one text a line.")
        _warn_of(data.doubts, file)
        return InputFile(file, stamp, data)
    return _table_inputs(file, stamp, data, options, schema)


def _warn_of(doubts: Sequence[str], path: Path) -> None:
    for doubt in doubts:
        warn(doubt.replace("{}", str(path), 1))


def read_frame_inputs(frame: Any, options: ReadOptions, schema: ColumnSchema | None) -> InputFile:
    table = table_in_memory(frame)
    return _table_inputs(Path(table.name), None, table, options, schema)


def given_in_python(inputs: Any, schema: ColumnSchema | None) -> Iterable[Any]:
    return open_inputs(inputs, schema) if is_path_or_frame(inputs) else inputs_in_memory(inputs)


def open_inputs(inputs: Any, schema: ColumnSchema | None) -> InputFile:
    if isinstance(inputs, os.PathLike):
        return read_inputs(user_path(inputs), ReadOptions(), schema)
    try:
        return read_frame_inputs(inputs, ReadOptions(), schema)
    except InputError as error:
        problem = " ".join(part for part in re.split(r"(?<=[.?]) ", str(error)) if "column=" not in part)
        raise InputError(f'{problem} Give just the columns to read, as in frame[["text"]].') from None


def _table_inputs(
    path: Path, stamp: Stamp | None, data: Table, options: ReadOptions, schema: ColumnSchema | None
) -> InputFile:
    if schema and data.sample:
        roles = find_roles(data, data.sample_rows, options, schema, labelled=False)
        note(f"Reading {path} as {roles.describe(data)}.")
        return InputFile(path, stamp, data, roles.texts, roles.task)
    texts = TextTable.of(path, data, options)
    note(f"Reading {path} as {texts.description}.")
    _warn_of(texts.doubts, path)
    return InputFile(path, stamp, data, texts.columns)
