"""Queries, documents, and which of those answer which query: from a BEIR folder, or from pairs and triples."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from bertsmith.data.cells import as_text
from bertsmith.data.headers import header_key
from bertsmith.data.opening import open_data_file
from bertsmith.data.skipped import note_skipped
from bertsmith.data.table import Table
from bertsmith.errors import InputError
from bertsmith.files.archives import is_archive, unpack_archive
from bertsmith.files.lines import content_suffix, first_object, read_objects
from bertsmith.files.paths import register_inputs, user_path
from bertsmith.indexing import Ints
from bertsmith.labels import Example
from bertsmith.notes import counted, note, warn
from bertsmith.options import ReadOptions
from bertsmith.search.old_documents import Documents
from bertsmith.search.old_sources import Document, DocumentSource, Part, within_limit

# A BEIR folder (Thakur et al., 2021): corpus.jsonl, queries.jsonl, and judgements in qrels/SPLIT.tsv.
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
            path = _without_wrapper(unpack_archive(path, quiet=True))
        elif os.path.isfile(path) and path.absolute().parent.name == _QRELS:
            split = path
            path = Path(os.path.normpath(path.parent / ".."))
        corpus = _named(path, "corpus", ".jsonl")
        if corpus and (_named(path, "queries", ".jsonl") or os.path.isdir(path / _QRELS)):
            register_inputs(
                [corpus, *path.glob("queries.jsonl*"), *path.glob(f"{_QRELS}/*")], [path, path / _QRELS]
            )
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
    for number, fields in read_objects(path, options.codec, options.encoding_errors, remedy):
        where = f"{path}, line {number}"
        for key in (ID, "text"):
            if key not in fields or isinstance(fields[key], list | dict):
                raise InputError(f"{where}: there is no string {key!r}, which each line of a BEIR file has.")
        yield number, where, _with_text_id(fields)


def _with_text_id(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {ID: as_text(fields[ID]).strip()}


def read_qrels(path: Path, options: ReadOptions) -> dict[str, dict[str, int]]:
    """For each query's id, the grade of each judged document's id. A grade above 0 is relevant."""
    table = open_data_file(path, replace(options, format="tsv", header=False, text_column=None))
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


@dataclass(frozen=True)
class Query:
    text: str
    grades: Mapping[int, int]  # by document, for the relevant ones
    negatives: Sequence[int] = ()  # documents that are known, or taken, to be wrong
    missing: Sequence[int] = ()  # the grades of relevant documents that the corpus lacks
    itself: int | None = None  # its own copy among the documents, which is no hit
    rows: int = 1  # how many rows of a file of pairs have it


@dataclass(frozen=True)
class Judgements:
    name: str
    queries: Sequence[Query]
    documents: Documents
    tie_order: Ints  # of two documents with one score, that with the lower number here comes first
    from_pairs: bool

    @property
    def pairs(self) -> int:
        return sum(len(query.grades) for query in self.queries)

    @staticmethod
    def of_pairs(
        name: str, examples: Iterable[Example], negatives: Mapping[tuple[str, ...], Sequence[str]]
    ) -> "Judgements":
        """The documents are the distinct second texts and negatives."""
        numbers: dict[str, int] = {}
        right: dict[str, dict[int, int]] = {}
        wrong: dict[str, dict[int, None]] = {}
        rows: Counter[str] = Counter()
        for texts, _ in examples:
            query, answer = texts
            rows[query] += 1
            right.setdefault(query, {})[numbers.setdefault(answer, len(numbers))] = 1
            for negative in negatives.get(texts, ()):
                wrong.setdefault(query, {})[numbers.setdefault(negative, len(numbers))] = None
        queries = []
        for text, grades in right.items():
            own_negatives = [number for number in wrong.get(text, ()) if number not in grades]
            queries.append(Query(text, grades, own_negatives, rows=rows[text]))
        # In the file's order, a model that gives all one score would seem to find each early row's answer.
        tie_order = np.random.default_rng(0).permutation(len(numbers))
        return Judgements(name, queries, Documents.of_texts(name, numbers), tie_order, from_pairs=True)

    def judged_documents(self) -> list[int]:
        return sorted({number for query in self.queries for number in (*query.grades, *query.negatives)})

    def of_queries(self, numbers: Iterable[int]) -> "Judgements":
        return replace(self, queries=[self.queries[number] for number in numbers])

    def among_at_most(self, most: int, seed: int) -> "Judgements":
        """Keeps every judged document, and a sample of the others."""
        if len(self.documents) <= most:
            return self
        kept = {number for query in self.queries for number in (*query.grades, *query.negatives)}
        for number in Random(seed).sample(range(len(self.documents)), most):
            if len(kept) < most:
                kept.add(number)
        old_numbers = sorted(kept)
        new_number = {old: new for new, old in enumerate(old_numbers)}
        queries = [
            replace(
                query,
                grades={new_number[number]: grade for number, grade in query.grades.items()},
                negatives=[new_number[number] for number in query.negatives],
                itself=None if query.itself is None else new_number.get(query.itself),
            )
            for query in self.queries
        ]
        documents = self.documents.subset(old_numbers)
        return replace(self, queries=queries, documents=documents, tie_order=self.tie_order[old_numbers])


def read_judgements(beir: BeirFolder, file: Path, options: ReadOptions) -> Judgements:
    if options.text_columns or options.label_header or options.format:
        raise InputError(
            f"{beir.folder} is a BEIR folder, which takes no --text-column, --label-column or --format."
        )
    graded = read_qrels(file, options)
    texts = beir.queries(options)
    documents = Documents.of(beir.documents(options), options)
    numbers = _numbers_by_id(documents, beir.corpus)

    skipped: Counter[str] = Counter()
    queries = []
    for query_id, grades in graded.items():
        if texts.get(query_id, "").strip():
            queries.append(_query(query_id, texts[query_id], grades, numbers, documents))
        else:
            skipped["judged queries with no text in queries.jsonl"] += 1
    # As in trec_eval, ties go to the id that sorts last.
    tie_order = np.empty(len(numbers), np.int64)
    tie_order[[numbers[name] for name in sorted(numbers, reverse=True)]] = np.arange(len(numbers))
    judgements = Judgements(str(file), queries, documents, tie_order, from_pairs=False)
    if not judgements.pairs:
        examples = (
            f" Its first line has the query {query_id[:80]!r} and the document {next(iter(grades))[:80]!r}."
            for query_id, grades in graded.items()
        )
        raise InputError(
            f"{file} marks no document of {beir.corpus.name} as relevant to a query of queries.jsonl. "
            f"Its columns are the query's id, the document's id and a grade above 0.{next(examples, '')}"
        )

    note(
        f"Reading {file} as BEIR judgements: {counted(judgements.pairs, 'relevant pair')} of "
        f"{counted(len(queries), 'query')} and {counted(len(documents), 'document')}."
    )
    note_skipped(skipped)
    if missing := sum(len(query.missing) for query in queries):
        warn(f"Relevant documents that {beir.corpus.name} lacks, and so no search finds: {missing:,}.")
    if copies := sum(query.itself is not None for query in queries):
        warn(f"Queries that stand in the corpus under their own id, and are no hits for themselves: {copies:,}.")
    return judgements


def _numbers_by_id(documents: Documents, corpus: Path) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for number, document in enumerate(documents.read()):
        name = document.fields[ID]
        if numbers.setdefault(name, number) != number:
            raise InputError(f"{corpus}: two documents have the {ID} {name[:80]!r}. Give each its own.")
    return numbers


def _query(
    name: str, text: str, graded: Mapping[str, int], numbers: Mapping[str, int], documents: Documents
) -> Query:
    grades = {}
    negatives = []
    missing = []
    for document, grade in graded.items():
        if document in numbers and grade > 0:
            grades[numbers[document]] = grade
        elif document in numbers:
            negatives.append(numbers[document])
        elif grade > 0:
            missing.append(grade)
    # Where ids are numbers, a query and an unrelated document may share one.
    itself = numbers.get(name)
    if itself is not None and (itself in grades or not next(documents.texts([itself])).endswith(text.strip())):
        itself = None
    return Query(text, grades, negatives, missing, itself)
