"""CoLA and the STS benchmark, whose publishers' files have no header and several columns that could be labels."""

from dataclasses import replace

from bertsmith.data.cells import as_text, is_boolean
from bertsmith.data.table import Table


def read(table: Table, labelled: bool) -> Table | None:
    if not labelled or table.names or table.width < 4:
        return None
    rows = [list(map(as_text, row.cells)) for row in table.sample[:200] if len(row.cells) >= 4]
    # CoLA: the source, 0 or 1, the mark of the sentence's author such as `*`, and the sentence.
    marks = {cells[2].strip() for cells in rows}
    if any(marks) and not "".join(marks).strip("*?%#()") and all(is_boolean(cells[1] or "0") for cells in rows):
        return replace(table, annotated=["2"])
    # STS: a genre such as `main-news`, a file, a year, a number, the score and the two sentences.
    if table.width >= 7 and all(cells[0].strip().lower().startswith("main-") for cells in rows):
        return replace(table, annotated=["5"])
    return None
