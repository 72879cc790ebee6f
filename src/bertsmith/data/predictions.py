"""An input file written again, row by row, with the answers beside it."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any

from bertsmith.data.formats.delimited import write_cells
from bertsmith.data.formats.excel import EXCEL_CHARACTERS, EXCEL_COLUMNS, EXCEL_ROWS, write_sheet
from bertsmith.data.formats.parquet import arrow
from bertsmith.data.tables.cells import as_text, encodable
from bertsmith.data.tables.column_names import PREDICTED, header_key
from bertsmith.data.tables.table import Grid, Objects, Row, Table
from bertsmith.disk.json_files import json_line
from bertsmith.disk.limits import MAX_COLUMNS, wide_table
from bertsmith.disk.lines import content_suffix, writing_text
from bertsmith.disk.output_file import OutputFile
from bertsmith.errors import InputError
from bertsmith.notes import counted, note, warn

_KINDS = {".csv": "CSV", ".tsv": "TSV", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines", ".json": "JSON"}
_KINDS |= {".xlsx": "Excel", ".parquet": "Parquet"}
_NUMBERS = {"score": "float64", "value": "float64", "similarity": "float64", "start": "int64", "end": "int64"}
_NUMBERS |= {"choice": "int64", "log_likelihood": "float64"}
_ROW_GROUP = 4096

Answered = Iterable[tuple[Row, Mapping[str, Any]]]


def _unused(name: str, taken: set[str]) -> str:
    free = next(n for n in chain([name], (f"{name}_{n}" for n in count(2))) if header_key(n) not in taken)
    taken.add(header_key(free))
    return free


def _kind_of(path: Path, source_path: Path | None, source: Table | None) -> str:
    """By its suffix. One that says nothing, or that the input has with other content, follows the input."""
    suffix, own = content_suffix(path), source.kind if source else "TSV"
    kind = _KINDS.get(suffix)
    misnamed = (own, suffix) in (("JSON Lines", ".json"), ("TSV", ".csv"))
    if suffix in ("", ".txt") or (source and source_path and misnamed and content_suffix(source_path) == suffix):
        kind = {"CoNLL": "JSON Lines", "SQuAD": "JSON"}.get(own, own)
    if not kind or (kind in ("Excel", "Parquet") and suffix != path.suffix.lower()):
        raise InputError(f"-o takes a file that ends in {', '.join(_KINDS)}, not {path.name}.")
    return kind


@dataclass
class PredictionFile:
    path: Path
    kind: str
    source: Table | None  # None for typed texts and for plain text
    names: list[str]  # of the input's columns

    @staticmethod
    def plan(path: Path, source_path: Path | None, source: Table | None, rows: Iterable[Row]) -> "PredictionFile":
        """Reads the input through once, so that a bad row or a limit shows before any work is done."""
        path = OutputFile.checked(path).path
        if source_path and os.path.exists(path) and path.samefile(source_path):
            raise InputError(f"-o would write over the input {source_path}. Give it another name.")
        kind = _kind_of(path, source_path, source)
        if kind == "Parquet":
            arrow()
        fields: dict[str, None] = {}
        width, total = source.width if source else 0, 0
        for row in rows:
            fields |= dict.fromkeys(row.fields or ())
            width, total = max(width, len(row.cells), len(fields)), total + 1
            if width > MAX_COLUMNS and not kind.startswith("JSON"):
                raise wide_table(f"Row {row.number} of the input")
            if kind == "Excel" and (total >= EXCEL_ROWS or width > EXCEL_COLUMNS - 8 or _too_long(row.cells)):
                raise InputError(
                    f"Row {row.number} of the input is past what Excel holds: {EXCEL_ROWS - 1:,} rows, "
                    f"{EXCEL_COLUMNS:,} columns, and "
                    f"{EXCEL_CHARACTERS:,} characters a cell. Give -o a .csv or .jsonl file."
                )
        given = list(source.names or []) if isinstance(source, Grid) else list(fields) or ["text"]
        unnamed = [f"column_{n + 1}" for n in range(len(given), width)] if isinstance(source, Grid) else []
        return PredictionFile(path, kind, source, given + unnamed)

    def write(self, answered: Answered) -> int:
        """The file appears once it is whole. Returns the number of rows."""
        answered, written, remarks = iter(answered), count(), Counter[str]()
        first = list(islice(answered, 1))
        taken = set(map(header_key, self.names))
        added = {key: _unused(PREDICTED + key, taken) for _, answer in first for key in answer}
        if earlier := [PREDICTED + key for key, name in added.items() if name != PREDICTED + key]:
            warn(f"The input has its own {', '.join(earlier)}, so the new columns have a number after their names.")
        rows = (pair for pair, _ in zip(chain(first, answered), written, strict=False))
        writers: dict[str, Callable[[IO[bytes], Answered, dict[str, str], Counter[str]], None]] = {
            **dict.fromkeys(("CSV", "TSV"), self._delimited),
            **dict.fromkeys(("JSON", "JSON Lines"), self._json),
            "Excel": self._excel,
            "Parquet": self._parquet,
        }
        with OutputFile(self.path).writing() as draft:
            writers[self.kind](draft, rows, added, remarks)
        for remark, cells in (+remarks).items():
            warn(f"In {self.path}, {counted(cells, 'cell')} {remark}.")
        return next(written)

    def _cells(self, row: Row) -> list[Any]:
        if row.fields is not None:
            return list(map(row.fields.get, self.names))
        return row.cells + [""] * (len(self.names) - len(row.cells))

    def _distinct_names(self) -> list[str]:
        taken: set[str] = set()
        own = isinstance(self.source, Objects)
        return self.names if own else [_unused(n or f"column_{i}", taken) for i, n in enumerate(self.names, 1)]

    def _grid(self, rows: Answered, added: dict[str, str]) -> Iterator[list[Any]]:
        if self.source is None or self.source.names:
            yield [*self.names, *added.values()]
        else:
            note(
                f"{self.path} has no header, as the input has none. Its last columns: {', '.join(added.values())}."
            )
        for row, answer in rows:
            yield [*self._cells(row), *(_flat(key, answer.get(key)) for key in added)]

    def _delimited(self, draft: IO[bytes], rows: Answered, added: dict[str, str], remarks: Counter[str]) -> None:
        own = self.source.separator if isinstance(self.source, Grid) and self.source.kind == "CSV" else None
        # Excel takes a CSV file without a byte-order mark for the local code page.
        with writing_text(draft, self.path.suffix, "utf-8-sig" if self.kind == "CSV" else "utf-8") as file:
            write_cells(file, "\t" if self.kind == "TSV" else own or ",", self._grid(rows, added), remarks)

    def _json(self, draft: IO[bytes], rows: Answered, added: dict[str, str], remarks: Counter[str]) -> None:
        names, is_array = self._distinct_names(), self.kind == "JSON"
        with writing_text(draft, self.path.suffix, "utf-8") as file:
            file.write("[" * is_array)
            for index, (row, answer) in enumerate(rows):
                fields = row.fields or dict(zip(names, self._cells(row), strict=True))
                line = json_line(
                    {**fields, **{added.get(key, PREDICTED + key): value for key, value in answer.items()}}
                )
                file.write(f"{',' * bool(index)}\n{line}" if is_array else f"{line}\n")
            file.write("\n]\n" * is_array)

    def _excel(self, draft: IO[bytes], rows: Answered, added: dict[str, str], remarks: Counter[str]) -> None:
        write_sheet(draft, self._grid(rows, added), remarks)

    def _parquet(self, draft: IO[bytes], rows: Answered, added: dict[str, str], remarks: Counter[str]) -> None:
        pyarrow, rows = arrow(), iter(rows)
        typed = self.source is not None and self.source.kind == "Parquet"
        own = pyarrow.parquet.read_schema(self.source.name) if self.source and typed else None
        fields = list(own) if own else [(name, "string") for name in self._distinct_names()]
        schema = pyarrow.schema(fields + [(name, _NUMBERS.get(key, "string")) for key, name in added.items()])
        with pyarrow.parquet.ParquetWriter(draft, schema) as writer:
            while batch := list(islice(rows, _ROW_GROUP)):
                table = [
                    [
                        *(self._cells(row) if typed else map(as_text, self._cells(row))),
                        *(_flat(key, answer.get(key)) for key in added),
                    ]
                    for row, answer in batch
                ]
                columns = [list(map(encodable, column)) for column in zip(*table, strict=True)]
                writer.write_table(pyarrow.table(columns, schema=schema))


def _too_long(cells: Iterable[Any]) -> bool:
    return any(len(as_text(cell)) > EXCEL_CHARACTERS for cell in cells)


def _flat(key: str, value: Any) -> Any:
    """Labels stand as the training data has them, and whatever else is nested as JSON."""
    if key == "labels" and not any("," in label for label in value):
        return ",".join(value)
    return as_text(value) if isinstance(value, list | dict) else value
