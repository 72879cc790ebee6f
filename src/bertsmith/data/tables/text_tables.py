"""A table, read for its texts alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.column_names import header_key
from bertsmith.data.tables.columns import Columns, choose_text_columns
from bertsmith.data.tables.table import Objects, Table
from bertsmith.errors import InputError
from bertsmith.keywords import either


def first_columns(table: Table) -> Columns:
    """The table's first rows, with only their strings."""
    rows = [[cell if isinstance(cell, str) else "" for cell in cells] for cells in table.sample]
    return Columns.of(table.name, table.names, rows, table.width)


@dataclass(frozen=True)
class TextTable:
    path: Path
    table: Table
    columns: tuple[int, ...]

    @staticmethod
    def of(path: Path, table: Table, options: ReadOptions) -> "TextTable":
        if len(options.text_columns) > 2:
            how = either("once for a text, or twice", "one column for a text, or a list of two")
            raise InputError(f"Give --text-column {how} for a pair.")
        wanted = options.text_columns or (("1", "2") if options.format == "pairs" else ())
        return TextTable(path, table, choose_text_columns(first_columns(table), wanted) if table.sample else (0,))

    @property
    def description(self) -> str:
        titles = " and ".join(map(self.table.title_of, self.columns))
        held = "pairs in columns" if len(self.columns) == 2 else "text in column"
        return f"{self.table.layout}, {held} {titles}"

    @property
    def fingerprint(self) -> str:
        # Stored runs have hashed these very strings. They are no messages, and must never change.
        titles = [self.table.title_of(column) for column in self.columns]
        if isinstance(self.table, Objects):
            layout = self.table.kind
            titles = list(map(header_key, titles))
        else:
            layout = f"{self.table.kind} {'with' if self.table.names else 'without'} a header"
        if len(titles) == 2:
            return f"{layout}, pairs in columns {titles[0]} and {titles[1]}"
        return f"{layout}, text in column {titles[0]}"

    @property
    def doubts(self) -> list[str]:
        return []

    def rows(self, skipped: Counter[str]) -> Iterator[list[str]]:
        for row in self.table.rows(skipped, self.columns):
            yield [self.table.text(row, column) for column in self.columns]
