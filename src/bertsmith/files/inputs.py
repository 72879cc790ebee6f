"""The inputs of `predict`, `embed` and `tokenize`: one for each line of plain text, or each row of a table."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.files.formats import open_data_file
from bertsmith.files.lines import read_lines
from bertsmith.files.options import ReadOptions
from bertsmith.files.paths import list_files
from bertsmith.files.prose import WIKI_TAG, Prose
from bertsmith.files.sources import note_skipped
from bertsmith.files.tables import Table
from bertsmith.notes import note


def read_inputs(path: Path, options: ReadOptions) -> Iterator[dict[str, str]]:
    """Opens the file at once, so that a mistake shows before a model is loaded, and reads it as it is asked for."""
    if path.is_dir():
        raise InputError(f"--input takes one file, and {path} is a folder.")
    data = open_data_file(list_files(path)[0], options)
    note(f"Reading {path} as {'one text a line' if isinstance(data, Prose) else data.description}.")
    return _inputs(data)


def _inputs(data: Prose | Table) -> Iterator[dict[str, str]]:
    skipped: Counter[str] = Counter()
    if isinstance(data, Prose):
        for _, line in read_lines(data.path, data.encoding):
            if data.wiki and WIKI_TAG.fullmatch(line):
                skipped["<doc> tags"] += 1
            else:
                yield {"text": line.removesuffix("\n")}
    else:
        yield from (dict(zip(("text", "pair"), cells, strict=False)) for cells in data.rows(skipped))
    note_skipped(skipped)
