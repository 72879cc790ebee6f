"""An input file written again, row by row, with the answers beside it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.format import write_array_header_1_0
from numpy.typing import NDArray

from bertsmith.data.formats.delimited import write_cells
from bertsmith.data.formats.excel import EXCEL_CHARACTERS, EXCEL_COLUMNS, EXCEL_ROWS, write_sheet
from bertsmith.data.formats.parquet import arrow
from bertsmith.data.tables.cells import PREDICTED, as_text, distinct_names, encodable, header_key, unused_name
from bertsmith.data.tables.table import Grid, Objects, Row, Table
from bertsmith.errors import InputError
from bertsmith.files.atomic import OutputFile
from bertsmith.files.lines import MAX_COLUMNS, content_suffix, json_line, wide_table, writing_text
from bertsmith.notes import counted, note, warn


# Writing a `.npy` file row by row.
def saved_as_they_pass(
    rows: Iterable[NDArray[np.float32]], width: int, path: Path
) -> Iterator[NDArray[np.float32]]:
    """Yields each row after writing it. The file appears once the last row has been yielded."""
    with OutputFile.checked(path, [".npy"]).writing() as file:
        # NumPy pads the header so that the number of rows can grow in place.
        header = {"descr": "<f4", "fortran_order": False}
        count = 0
        write_array_header_1_0(file, header | {"shape": (count, width)})
        for row in rows:
            file.write(row.astype("<f4").tobytes())
            count += 1
            yield row
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (count, width)})


_KINDS = {
    ".csv": "CSV",
    ".tsv": "TSV",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".json": "JSON",
    ".xlsx": "Excel",
    ".parquet": "Parquet",
}
# Parquet's type for each key of a prediction that is not a string.
_NUMERIC_TYPES = {
    "score": "float64",
    "value": "float64",
    "similarity": "float64",
    "log_likelihood": "float64",
    "start": "int64",
    "end": "int64",
    "choice": "int64",
    "hit_rank": "int64",
    "hit_row": "int64",
    "hit_score": "float64",
}
_ROW_GROUP = 4096
_ROOM_FOR_PREDICTIONS = 8  # columns

Answered = Iterable[tuple[Row, Mapping[str, Any]]]


def _output_kind(path: Path, source_path: Path | None, source: Table | None) -> str:
    """The format that the suffix names. With no telling suffix, the output has the input's format."""
    suffix = content_suffix(path)
    input_kind = source.kind if source else "TSV"
    is_misnamed = (input_kind, suffix) in (("JSON Lines", ".json"), ("TSV", ".csv"))
    has_same_suffix = source is not None and source_path is not None and content_suffix(source_path) == suffix
    if suffix not in ("", ".txt") and not (is_misnamed and has_same_suffix):
        kind = _KINDS.get(suffix)
    elif input_kind in _KINDS.values():
        kind = input_kind
    else:
        kind = "JSON" if input_kind == "SQuAD" else "JSON Lines"
    is_compressed = suffix != path.suffix.lower()
    if not kind or (kind in ("Excel", "Parquet") and is_compressed):
        raise InputError(f"-o takes a file that ends in {', '.join(_KINDS)}, not {path.name}.")
    return kind


def _check_fits_excel(row: Row, rows: int, width: int) -> None:
    has_long_cell = any(len(as_text(cell)) > EXCEL_CHARACTERS for cell in row.cells)
    if rows >= EXCEL_ROWS or width > EXCEL_COLUMNS - _ROOM_FOR_PREDICTIONS or has_long_cell:
        raise InputError(
            f"Row {row.number} of the input is past what Excel holds: {EXCEL_ROWS - 1:,} rows, "
            f"{EXCEL_COLUMNS:,} columns, and {EXCEL_CHARACTERS:,} characters a cell. Give -o a .csv or .jsonl file."
        )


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
            arrow()  # fails if it is not installed

        fields: dict[str, None] = {}
        width = source.width if source else 0
        for total, row in enumerate(rows, 1):
            fields |= dict.fromkeys(row.fields or ())
            width = max(width, len(row.cells), len(fields))
            if width > MAX_COLUMNS and not kind.startswith("JSON"):
                raise wide_table(f"Row {row.number} of the input")
            if kind == "Excel":
                _check_fits_excel(row, total, width)

        if isinstance(source, Grid):
            names = list(source.names or [])
            names += [f"column_{index + 1}" for index in range(len(names), width)]
        else:
            names = list(fields) or ["text"]
        return PredictionFile(path, kind, source, names)

    def write(self, answered: Answered) -> int:
        """Returns the number of rows. The file appears once it is complete."""
        answered = iter(answered)
        first = list(islice(answered, 1))
        added = self._added_columns(first[0][1] if first else {})
        written = 0

        def rows() -> Answered:
            nonlocal written
            for pair in chain(first, answered):
                written += 1
                yield pair

        remarks: Counter[str] = Counter()
        with OutputFile(self.path).writing() as draft:
            if self.kind in ("CSV", "TSV"):
                self._write_delimited(draft, rows(), added, remarks)
            elif self.kind == "Excel":
                write_sheet(draft, self._grid(rows(), added), remarks)
            elif self.kind == "Parquet":
                self._write_parquet(draft, rows(), added)
            else:
                self._write_json(draft, rows(), added)
        for remark, cells in remarks.items():
            if cells:
                warn(f"In {self.path}, {counted(cells, 'cell')} {remark}.")
        return written

    def _added_columns(self, answer: Mapping[str, Any]) -> dict[str, str]:
        """From each key of a prediction to the name of its column."""
        taken = set(map(header_key, self.names))
        added = {key: unused_name(self.prefix + key, taken) for key in answer}
        clashes = [self.prefix + key for key, name in added.items() if name != self.prefix + key]
        if clashes:
            warn(f"The input has its own {', '.join(clashes)}, so the new columns have a number after their names.")
        return added

    def _cells(self, row: Row) -> list[Any]:
        if row.fields is not None:
            return list(map(row.fields.get, self.names))
        return row.cells + [""] * (len(self.names) - len(row.cells))

    def _distinct_names(self) -> list[str]:
        if isinstance(self.source, Objects):
            return self.names
        return distinct_names(self.names)

    def _grid(self, rows: Answered, added: dict[str, str]) -> Iterator[list[Any]]:
        if self.source is None or self.source.names:
            yield [*self.names, *added.values()]
        else:
            new_names = ", ".join(added.values())
            note(f"{self.path} has no header, as the input has none. Its last columns: {new_names}.")
        for row, answer in rows:
            yield self._cells(row) + _answer_cells(answer, added)

    def _write_delimited(
        self, draft: IO[bytes], rows: Answered, added: dict[str, str], remarks: Counter[str]
    ) -> None:
        separator = "\t" if self.kind == "TSV" else ","
        if self.kind == "CSV" and isinstance(self.source, Grid) and self.source.kind == "CSV":
            separator = self.source.separator or separator
        # Excel takes a CSV file without a byte-order mark for the local code page.
        encoding = "utf-8-sig" if self.kind == "CSV" else "utf-8"
        with writing_text(draft, self.path.suffix, encoding) as file:
            write_cells(file, separator, self._grid(rows, added), remarks)

    def _json_lines(self, rows: Answered, added: dict[str, str]) -> Iterator[str]:
        names = self._distinct_names()
        for row, answer in rows:
            fields = dict(row.fields or zip(names, self._cells(row), strict=True))
            for key, value in answer.items():
                fields[added.get(key, self.prefix + key)] = value
            yield json_line(fields)

    def _write_json(self, draft: IO[bytes], rows: Answered, added: dict[str, str]) -> None:
        lines = self._json_lines(rows, added)
        with writing_text(draft, self.path.suffix, "utf-8") as file:
            if self.kind == "JSON Lines":
                file.writelines(f"{line}\n" for line in lines)
                return
            file.write("[")
            for index, line in enumerate(lines):
                file.write(f",\n{line}" if index else f"\n{line}")
            file.write("\n]\n")

    def _write_parquet(self, draft: IO[bytes], rows: Answered, added: dict[str, str]) -> None:
        pyarrow = arrow()
        keeps_types = self.source is not None and self.source.kind == "Parquet"
        if self.source and keeps_types:
            fields = list(pyarrow.parquet.read_schema(self.source.name))
        else:
            fields = [(name, "string") for name in self._distinct_names()]
        fields += [(name, _NUMERIC_TYPES.get(key, "string")) for key, name in added.items()]
        schema = pyarrow.schema(fields)

        rows = iter(rows)
        with pyarrow.parquet.ParquetWriter(draft, schema) as writer:
            while batch := list(islice(rows, _ROW_GROUP)):
                table = []
                for row, answer in batch:
                    cells = self._cells(row) if keeps_types else list(map(as_text, self._cells(row)))
                    table.append(cells + _answer_cells(answer, added))
                columns = [list(map(encodable, column)) for column in zip(*table, strict=True)]
                writer.write_table(pyarrow.table(columns, schema=schema))


def _answer_cells(answer: Mapping[str, Any], keys: Iterable[str]) -> list[Any]:
    return [_flattened(key, answer.get(key)) for key in keys]


def _flattened(key: str, value: Any) -> Any:
    """Labels are written as the training data has them, and any other list or object as JSON."""
    if key == "labels" and value is not None and not any("," in label for label in value):
        return ",".join(value)
    return as_text(value) if isinstance(value, list | dict) else value
