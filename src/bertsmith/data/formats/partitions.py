"""A table that Hive, Spark or Arrow wrote in folders such as `label=good/`, whose names hold a column."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bertsmith.data.files import common_folder
from bertsmith.data.headers import distinct_names
from bertsmith.data.table import Records, Table
from bertsmith.notes import Counts


def read(files: list[Path], open_table: Callable[[Path], Table]) -> Table | None:
    root = common_folder(files)
    files = [path for path in files if not path.name.startswith("_")]  # such as _SUCCESS
    folders = {path: path.absolute().relative_to(root).parts[:-1] for path in files}
    if not folders or not all(own and all("=" in name for name in own) for own in folders.values()):
        return None

    def records() -> Iterator[dict[str, Any]]:
        for path, names in folders.items():
            pairs = (map(unquote, name.split("=", 1)) for name in names)
            constants = {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
            table = open_table(path)
            columns = distinct_names(table.names or [""] * table.width)
            for row in table.rows(Counts(), others=() if isinstance(table, Records) else [0]):
                yield dict(zip(columns, row.cells, strict=False)) | constants

    return Records.open(str(root), "a partitioned table", "row", lambda: enumerate(records(), 1))
