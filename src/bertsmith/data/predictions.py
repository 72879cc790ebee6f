"""Writing predictions: the input's rows with new columns beside them, or embeddings as a `.npy` file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

from bertsmith.data.cells import as_text, decimal_marks, escape_surrogates
from bertsmith.data.columns import Columns, Kind
from bertsmith.data.formats.delimited import write_cells
from bertsmith.data.formats.excel import EXCEL_CHARACTERS, EXCEL_COLUMNS, EXCEL_ROWS, write_sheets
from bertsmith.data.formats.parquet import import_pyarrow
from bertsmith.data.headers import PREDICTED, distinct_names, header_key, unused_name
from bertsmith.data.label_cells import are_lists_of_ids
from bertsmith.data.table import Grid, Records, Row, Table
from bertsmith.errors import InputError
from bertsmith.files.atomic import OutputFile
from bertsmith.files.lines import MAX_COLUMNS, content_suffix, json_line, too_many_columns, writing_text
from bertsmith.files.paths import user_path
from bertsmith.notes import Counts, counted, note, option, warn, warn_counts
from bertsmith.options import AnyPath

_KIND_BY_SUFFIX = {
    ".csv": "CSV",
    ".tsv": "TSV",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".json": "JSON",
    ".xlsx": "Excel",
    ".parquet": "Parquet",
}
# Parquet's type for each key of a prediction. Any other key is written as a string.
_PARQUET_TYPES = {
    **dict.fromkeys(("score", "runner_up_score", "value", "similarity", "log_likelihood", "hit_score"), "float64"),
    **dict.fromkeys(("start", "end", "choice", "hit_rank", "hit_row", "hit_line"), "int64"),
}
_ROW_GROUP = 4096
_NEW_COLUMNS = 8  # the room that predictions may need
_ENTITY_KEYS = ("text", "label", "start", "end", "score")

Predictions = Iterable[tuple[Row, Mapping[str, Any]]]


@dataclass
class PredictionFile:
    path: Path
    kind: str
    source: Table | None  # None for typed texts and for plain text
    names: list[str]  # of the input's columns
    prefix: str = PREDICTED  # of the new columns' names

    @staticmethod
    def plan(path: Path, source_path: Path | None, source: Table | None, rows: Iterable[Row]) -> "PredictionFile":
        """Reads the input through once, so that a bad row or a limit shows before any work is done."""
        path = OutputFile.checked(path).path
        kind = _output_kind(path, source_path, source)
        if kind == "Parquet":
            import_pyarrow()  # which raises if it is not installed

        fields: dict[str, None] = {}
        width = source.width if source else 0
        for total, row in enumerate(rows, 1):
            fields |= dict.fromkeys(row.fields or ())
            width = max(width, len(row.cells), len(fields))
            if width > MAX_COLUMNS and not kind.startswith("JSON"):
                raise too_many_columns(f"Row {row.number} of the input")
            if kind == "Excel":
                _check_fits_excel(row, total, width)

        if isinstance(source, Grid):
            names = list(source.names or [])
            names += [f"column_{index + 1}" for index in range(len(names), width)]
        else:
            names = list(fields) or ["text"]
        return PredictionFile(path, kind, source, names)

    @staticmethod
    def for_records(output: AnyPath) -> "PredictionFile":
        """Checks an output for `save_records`, before any work is done."""
        return PredictionFile.plan(user_path(output), None, None, ())

    def write(self, predictions: Predictions) -> int:
        """Returns the number of rows. The file appears once it is complete."""
        predictions = iter(predictions)
        first = list(islice(predictions, 1))
        added = self._new_columns(first[0][1] if first else {})
        written = count()
        rows = (pair for pair, _ in zip(chain(first, predictions), written, strict=False))
        counts = Counts()
        with OutputFile(self.path).writing() as file:
            if self.kind in ("CSV", "TSV"):
                self._write_delimited(file, self._grid(rows, added), counts)
            elif self.kind == "Excel":
                write_sheets(file, self._sheets(rows, added), counts)
            elif self.kind == "Parquet":
                self._write_parquet(file, rows, added)
            else:
                self._write_json(file, rows, added)
        warn_counts(counts)
        return next(written)

    def _new_columns(self, prediction: Mapping[str, Any]) -> dict[str, str]:
        """Maps each key of a prediction to the name of its column."""
        taken = set(map(header_key, self.names))
        added = {key: unused_name(self.prefix + key, taken) for key in prediction}
        if clashes := [self.prefix + key for key, name in added.items() if name != self.prefix + key]:
            warn(f"The input has its own {', '.join(clashes)}, so the new columns have a number after their names.")
        return added

    def _cells(self, row: Row) -> list[Any]:
        if row.fields is not None:
            return list(map(row.fields.get, self.names))
        return row.cells + [""] * (len(self.names) - len(row.cells))

    def _distinct_names(self) -> list[str]:
        return self.names if isinstance(self.source, Records) else distinct_names(self.names)

    def _grid(self, rows: Predictions, added: dict[str, str]) -> Iterator[list[Any]]:
        if self.source is None or self.source.names:
            yield [*self.names, *added.values()]
        else:
            note(
                f"{self.path} has no header, as the input has none. Its last columns: {', '.join(added.values())}."
            )
        for row, prediction in rows:
            yield self._cells(row) + [as_cell(key, prediction.get(key)) for key in added]

    def _sheets(self, rows: Predictions, added: dict[str, str]) -> Iterator[tuple[str | None, Iterable[list[Any]]]]:
        """Entities are listed again on a second sheet, each with the number that its row has on the first."""
        entities: list[list[Any]] = []

        def noting_entities() -> Predictions:
            first_row = 2 if self.source is None or self.source.names else 1
            for number, (row, prediction) in enumerate(rows, first_row):
                entities.extend([number, *map(one.get, _ENTITY_KEYS)] for one in prediction.get("entities") or ())
                yield row, prediction

        yield None, self._grid(noting_entities(), added)
        names: set[str] = set()
        for start in range(0, len(entities) or int("entities" in added), EXCEL_ROWS - 1):
            own = entities[start : start + EXCEL_ROWS - 1]
            yield unused_name(f"{PREDICTED}entities", names), [["sheet_row", *_ENTITY_KEYS], *own]

    def _write_delimited(self, file: IO[bytes], grid: Iterable[list[Any]], counts: Counts) -> None:
        separator = "\t" if self.kind == "TSV" else ","
        if self.kind == "CSV" and isinstance(self.source, Grid) and self.source.kind == "CSV":
            separator = self.source.separator or separator
        if isinstance(self.source, Grid) and _has_decimal_commas(self.source):
            grid = (
                [str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in grid
            )
        # Excel reads a CSV file without a byte-order mark in the local code page.
        with writing_text(file, self.path.suffix, "utf-8-sig" if self.kind == "CSV" else "utf-8") as text:
            write_cells(text, separator, grid, counts)

    def _write_json(self, file: IO[bytes], rows: Predictions, added: dict[str, str]) -> None:
        names = self._distinct_names()
        is_array = self.kind == "JSON"
        with writing_text(file, self.path.suffix, "utf-8") as text:
            text.write("[" if is_array else "")
            for index, (row, prediction) in enumerate(rows):
                fields = dict(row.fields or zip(names, self._cells(row), strict=True))
                fields |= {added.get(key, self.prefix + key): value for key, value in prediction.items()}
                line = json_line(fields)
                text.write(f"{',' if index else ''}\n{line}" if is_array else f"{line}\n")
            text.write("\n]\n" if is_array else "")

    def _write_parquet(self, file: IO[bytes], rows: Predictions, added: dict[str, str]) -> None:
        pyarrow = import_pyarrow()
        typed_source = self.source if self.source and self.source.kind == "Parquet" else None
        if typed_source:
            fields = list(pyarrow.parquet.read_schema(typed_source.name))
        else:
            fields = [(name, "string") for name in self._distinct_names()]
        schema = pyarrow.schema(fields + [(name, _PARQUET_TYPES.get(key, "string")) for key, name in added.items()])

        rows = iter(rows)
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            while batch := list(islice(rows, _ROW_GROUP)):
                table = []
                for row, prediction in batch:
                    cells = self._cells(row) if typed_source else list(map(as_text, self._cells(row)))
                    table.append(cells + [_as_parquet_cell(key, prediction.get(key)) for key in added])
                columns = [list(map(escape_surrogates, column)) for column in zip(*table, strict=True)]
                writer.write_table(pyarrow.table(columns, schema=schema))


def save_records(records: Sequence[Mapping[str, Any]], path: Path, empty_header: Sequence[str] = ()) -> None:
    """Saves a table that has only our own columns."""
    rows = [Row(number, [], record) for number, record in enumerate(records, 1)]
    file = PredictionFile.plan(path, None, None, rows)
    file.names = file.names if rows else list(empty_header)
    note(f"Saved {counted(file.write((row, {}) for row in rows), 'row')} in {path}, as {file.kind}.")


def _output_kind(path: Path, source_path: Path | None, source: Table | None) -> str:
    """The format that the suffix names. With `.txt` or no suffix, the output has the input's format."""
    suffix = content_suffix(path)
    input_kind = source.kind if source else "TSV"
    is_misnamed = (input_kind, suffix) in (("JSON Lines", ".json"), ("TSV", ".csv"))
    has_same_suffix = source is not None and source_path is not None and content_suffix(source_path) == suffix
    if suffix not in ("", ".txt") and not (is_misnamed and has_same_suffix):
        kind = _KIND_BY_SUFFIX.get(suffix)
    elif input_kind in _KIND_BY_SUFFIX.values():
        kind = input_kind
    else:
        kind = "JSON" if input_kind == "SQuAD" else "JSON Lines"
    is_compressed = suffix != path.suffix.lower()
    if not kind or (kind in ("Excel", "Parquet") and is_compressed):
        raise InputError(
            f"{option('output')} takes a file that ends in {', '.join(_KIND_BY_SUFFIX)}, not {path.name}."
        )
    return kind


def _has_decimal_commas(table: Grid) -> bool:
    """Only beside semicolons is `4,27` surely a number, and no list."""
    numbers = [column.counts for column in Columns(table).all if table.separator and column.kind is Kind.NUMBERS]
    amounts = (
        cell for counts in numbers if table.separator == ";" or not are_lists_of_ids(counts) for cell in counts
    )
    return decimal_marks(amounts) == {","}


def _check_fits_excel(row: Row, rows: int, width: int) -> None:
    has_long_cell = any(len(as_text(cell)) > EXCEL_CHARACTERS for cell in row.cells)
    if rows >= EXCEL_ROWS or width > EXCEL_COLUMNS - _NEW_COLUMNS or has_long_cell:
        raise InputError(
            f"Row {row.number} of the input is past what Excel holds: {EXCEL_ROWS - 1:,} rows, {EXCEL_COLUMNS:,} "
            f"columns, and {EXCEL_CHARACTERS:,} characters a cell. Give {option('output')} a .csv or .jsonl file."
        )


def as_cell(key: str, value: Any) -> Any:
    """Labels are written as training data has them, and any other list or object as JSON."""
    if key == "labels" and value is not None and not any("," in label for label in value):
        return ",".join(value)
    return as_text(value) if isinstance(value, list | dict) else value


def _as_parquet_cell(key: str, value: Any) -> Any:
    cell = as_cell(key, value)
    return cell if key in _PARQUET_TYPES or cell is None else as_text(cell)


def write_npy_rows(rows: Iterable[NDArray[np.float32]], width: int, path: Path) -> Iterator[NDArray[np.float32]]:
    """Yields each row after writing it. The file appears once the last row has been yielded."""
    with OutputFile.checked(path, [".npy"]).writing() as file:
        # NumPy pads the header so that the number of rows can grow in place.
        header = {"descr": "<f4", "fortran_order": False}
        write_array_header_1_0(file, header | {"shape": (0, width)})
        written = 0
        for row in rows:
            file.write(row.astype("<f4").tobytes())
            written += 1
            yield row
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (written, width)})
