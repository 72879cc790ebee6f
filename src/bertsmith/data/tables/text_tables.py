"""A table, read for its texts alone."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.tables.roles import find_roles
from bertsmith.data.tables.table import Table
from bertsmith.options import ReadOptions


@dataclass(frozen=True)
class TextTable:
    path: Path
    table: Table
    columns: tuple[int, ...]
    doubts: tuple[str, ...] = ()  # warnings, each with `{}` in place of the file's name

    @staticmethod
    def of(path: Path, table: Table, options: ReadOptions) -> "TextTable":
        """The first rows decide, because a corpus may be far larger than memory."""
        if not table.sample:
            return TextTable(path, table, (0,))
        roles = find_roles(table, table.sample_rows, options, None, labelled=False)
        doubts = (f"Only one column of {{}} is read. {roles.doubt}",) if roles.doubt else ()
        return TextTable(path, table, roles.texts, doubts)

    @property
    def description(self) -> str:
        titles = " and ".join(map(self.table.title_of, self.columns))
        held = "pairs in columns" if len(self.columns) == 2 else "text in column"
        return f"{self.table.layout}, {held} {titles}"

    def rows(self, skipped: Counter[str]) -> Iterator[list[str]]:
        for row in self.table.rows(skipped, self.columns):
            yield [self.table.text(row, column) for column in self.columns]
