"""A BEIR folder (Thakur et al., 2021): corpus.jsonl, queries.jsonl, and judgements in qrels/SPLIT.tsv."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.data.opening import open_data_file
from bertsmith.data.options import ReadOptions
from bertsmith.data.retrieval.sources import Document, DocumentSource, Part, within_limit
from bertsmith.data.skipped import note_skipped
from bertsmith.data.tables.cells import as_text
from bertsmith.data.tables.column_names import header_key
from bertsmith.data.tables.table import Table
from bertsmith.disk.archives import is_archive, unpacked
from bertsmith.disk.json_files import first_object, read_objects
from bertsmith.disk.lines import content_suffix
from bertsmith.disk.overlap import will_read
from bertsmith.disk.paths import user_path
from bertsmith.errors import InputError

ID = "_id"
_QRELS = "qrels"
_QRELS_HEADER = ("query-id", "corpus-id", "score")
_MAX_GRADE = 1000


@dataclass(frozen=True)
class BeirFolder:
    folder: Path
    corpus: Path
    chosen_split: Path | None = None  # the file of judgements, if the user named it in place of the folder

    @staticmethod
    def find(given: Any) -> "BeirFolder | None":
        """From the folder, an archive of it, or a file in its qrels. None for anything else."""
        if isinstance(given, list | tuple) and len(given) == 1:
            given = given[0]  # the command line gives a list of paths
        if not isinstance(given, str | os.PathLike):
            return None
        path = user_path(given)
        split = None
        if os.path.isfile(path) and is_archive(path):
            path = _without_wrapper(unpacked(path, quiet=True))
        elif os.path.isfile(path) and path.absolute().parent.name == _QRELS:
            split = path
            path = Path(os.path.normpath(path.parent / ".."))
        corpus = _named(path, "corpus", ".jsonl")
        if corpus and (_named(path, "queries", ".jsonl") or os.path.isdir(path / _QRELS)):
            will_read([corpus, *path.glob("queries.jsonl*"), *path.glob(f"{_QRELS}/*")], [path, path / _QRELS])
            return BeirFolder(path, corpus, split)
        return None

    def split(self, name: str) -> Path | None:
        return _named(self.folder / _QRELS, name, ".tsv")

    def judgements_file(self, default_split: str) -> Path:
        found = self.chosen_split or self.split(default_split)
        if found:
            return found
        others = sorted(map(str, (self.folder / _QRELS).glob("*.tsv*")))
        remedy = f"To use another split, give its file in place of the folder: {', '.join(others[:10])}."
        raise InputError(f"{self.folder} has no {_QRELS}/{default_split}.tsv. {remedy if others else 'Add it.'}")

    def documents(self, options: ReadOptions) -> DocumentSource:
        """A document is its title and its text, as in BEIR's own evaluation."""

        def read(skipped: Counter[str]) -> Iterator[Document]:
            for line, where, fields in _objects(self.corpus, options):
                text = f"{as_text(fields.get('title'))} {as_text(fields.pop('text'))}".strip()
                yield Document(within_limit(text, where), fields, line)

        def fields_in(lines: str) -> dict[str, Any]:
            return {key: value for key, value in _with_text_id(first_object(lines)).items() if key != "text"}

        part = Part(read, "BEIR", self.corpus, fields_in)
        return DocumentSource(str(self.folder), [part], [self.corpus], [str(self.folder.absolute())])

    def queries(self, options: ReadOptions) -> dict[str, str]:
        """By id."""
        path = _named(self.folder, "queries", ".jsonl")
        if path is None:
            raise InputError(f"{self.folder} has no queries.jsonl. Add it.")
        queries: dict[str, str] = {}
        for _, where, fields in _objects(path, options):
            text = within_limit(as_text(fields["text"]), where)
            if queries.setdefault(fields[ID], text) != text:
                raise InputError(f"{where}: another query has the {ID} {fields[ID][:80]!r}. Give each its own.")
        return queries


def _without_wrapper(folder: Path) -> Path:
    inside = [path for path in folder.iterdir() if path.name != "__MACOSX"]
    return inside[0] if len(inside) == 1 else folder


def _named(folder: Path, stem: str, suffix: str) -> Path | None:
    """The file, whether it is compressed or not."""
    if not os.path.isdir(folder):
        return None
    found = sorted(folder.glob(f"{stem}{suffix}*"))
    return next((path for path in found if content_suffix(path) == suffix and path.is_file()), None)


def _objects(path: Path, options: ReadOptions) -> Iterator[tuple[int, str, dict[str, Any]]]:
    remedy = "A BEIR file has one whole object a line."
    for number, fields in read_objects(path, options.encoding, options.encoding_errors, remedy):
        where = f"{path}, line {number}"
        for key in (ID, "text"):
            if key not in fields or isinstance(fields[key], list | dict):
                raise InputError(f"{where}: there is no string {key!r}, which each line of a BEIR file has.")
        yield number, where, _with_text_id(fields)


def _with_text_id(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {ID: as_text(fields[ID]).strip()}


def read_qrels(path: Path, options: ReadOptions) -> dict[str, dict[str, int]]:
    """For each query's id, the grade of each judged document's id. A grade above 0 is relevant."""
    table = open_data_file(path, replace(options, format="tsv", header=False, text_columns=()))
    assert isinstance(table, Table)
    skipped: Counter[str] = Counter()
    grades: dict[str, dict[str, int]] = {}
    columns: list[int] = []  # where the header puts the three, if it has BEIR's names
    for index, row in enumerate(table.rows(skipped)):
        cells = [cell.strip() for cell in row.cells]
        if index == 0:
            keys = [header_key(cell).replace("_", "-") for cell in cells]
            if set(_QRELS_HEADER) <= set(keys):
                columns = list(map(keys.index, _QRELS_HEADER))
        if columns:
            cells = [cells[column] for column in columns if column < len(cells)]
        while cells and not cells[-1]:
            cells.pop()
        grade = _grade(cells[2]) if len(cells) == 3 else None
        if grade is None and index == 0 and len(cells) == 3:
            continue  # the header
        if grade is None:
            raise InputError(
                f"{table.where(row)}: a judgement is a query's id, a document's id and a whole number up to "
                f"{_MAX_GRADE:,}, with tabs between."
            )
        of_query = grades.setdefault(cells[0], {})
        skipped["judgements that a later line repeats"] += cells[1] in of_query
        of_query[cells[1]] = grade
    note_skipped(skipped)
    return grades


def _grade(cell: str) -> int | None:
    try:
        number = float(cell)
    except ValueError:
        return None
    return int(number) if number.is_integer() and abs(number) <= _MAX_GRADE else None
