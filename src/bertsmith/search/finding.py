"""Telling queries with their documents from labelled rows, for a model that could take either."""

from typing import Any

from bertsmith.data.cells import as_text
from bertsmith.data.files import data_files, files_or_rows
from bertsmith.data.headers import header_key
from bertsmith.data.opening import open_data_file, table_in_memory
from bertsmith.data.roles import find_roles
from bertsmith.data.table import Table
from bertsmith.data.tables.cells import names_positives
from bertsmith.errors import InputError
from bertsmith.labels import ColumnSchema
from bertsmith.notes import quietly
from bertsmith.options import ReadOptions

# With fewer distinct second texts than this share, they may be the classes of the first.
_DISTINCT_SHARE = 0.8


def holds_queries_and_documents(data: Any, rows: Any, options: ReadOptions) -> bool:
    """Whether these are pairs or triples with no label, by their first rows. Neither may be an iterator."""
    if options.label_header or options.label_names or (data is None) == (rows is None):
        return False
    with quietly():
        try:
            table = _first_table(data, rows, options)
            if table is None or not table.sample:
                return False
            roles = find_roles(table, table.sample_rows, options, ColumnSchema(), labelled=True)
        except InputError:
            return False  # reading them for their labels says what is wrong
    if roles.labels or len(roles.texts) != 2:
        return False
    column = roles.texts[1]
    if roles.negatives or len(options.text_columns) == 2 or names_positives(header_key(table.title_of(column))):
        return True
    seconds = {as_text(cells[column]) for cells in table.sample if column < len(cells)}
    return len(seconds) > _DISTINCT_SHARE * len(table.sample)


def _first_table(data: Any, rows: Any, options: ReadOptions) -> Table | None:
    paths, rows = files_or_rows(data) if rows is None else (None, rows)
    if rows is not None:
        return table_in_memory(rows)
    opened = open_data_file(data_files(paths or [])[0], options, ColumnSchema(), labelled=True)
    return opened if isinstance(opened, Table) else None
