"""The data for training and evaluating search: queries, documents, and which documents are relevant to which query.

It comes from a BEIR folder, or from a table of pairs or triples. A dry run reads it too, so this imports no torch.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from bertsmith.data.cells import as_text
from bertsmith.data.dataset import read_dataset
from bertsmith.data.files import BeirFolder
from bertsmith.data.headers import header_key
from bertsmith.data.opening import open_table
from bertsmith.errors import InputError
from bertsmith.files.paths import hash_values
from bertsmith.indexing import Ints
from bertsmith.inputs import reiterable
from bertsmith.labels import ColumnSchema, Dataset, Example, PairsDataset
from bertsmith.notes import Counts, Event, counted, note, option, warn, warn_counts
from bertsmith.options import ReadOptions
from bertsmith.search.documents import BEIR_ID, Corpus, Documents, check_length, read_beir_objects
from bertsmith.training.split import held_out_fraction

_QRELS_HEADER = ("query-id", "corpus-id", "score")
_MAX_GRADE = 1000
_REPEATED = Event("repeated_judgement", "Skipped {counted} that a later line repeats.", "judgement")


@dataclass(frozen=True)
class Query:
    text: str
    grades: Mapping[int, int]  # of its relevant documents, by their numbers
    negatives: Sequence[int] = ()  # documents that are known, or assumed, to be irrelevant
    missing_grades: Sequence[int] = ()  # of relevant documents that the corpus lacks
    own_copy: int | None = None  # the query itself among the documents, which never counts as a hit
    rows: int = 1  # how many rows of a table of pairs have it


@dataclass(frozen=True)
class Judgements:
    """Relevance judgements: the queries with their grades, and the documents."""

    name: str
    queries: Sequence[Query]
    documents: Documents
    tie_order: Ints  # of two documents with equal scores, the one with the lower value here ranks first
    is_beir: bool

    @staticmethod
    def from_pairs(
        name: str, examples: Iterable[Example], negatives: Mapping[tuple[str, ...], Sequence[str]] | None = None
    ) -> "Judgements":
        """The documents are the distinct second texts and negatives."""
        numbers: dict[str, int] = {}
        relevant: dict[str, dict[int, int]] = defaultdict(dict)
        irrelevant: dict[str, dict[int, None]] = defaultdict(dict)
        rows: Counter[str] = Counter()
        for texts, _ in examples:
            query, positive = texts
            rows[query] += 1
            relevant[query][numbers.setdefault(positive, len(numbers))] = 1
            for negative in negatives.get(texts, ()) if negatives else ():
                irrelevant[query][numbers.setdefault(negative, len(numbers))] = None
        queries = []
        for text, grades in relevant.items():
            own_negatives = [number for number in irrelevant.get(text, ()) if number not in grades]
            queries.append(Query(text, grades, own_negatives, rows=rows[text]))
        # In the file's order, a model that scores all documents alike would seem to get the early rows right.
        tie_order = np.random.default_rng(0).permutation(len(numbers))
        return Judgements(name, queries, Documents.from_texts(name, numbers), tie_order, is_beir=False)

    @property
    def pair_count(self) -> int:
        return sum(len(query.grades) for query in self.queries)

    def judged_documents(self) -> list[int]:
        return sorted({number for query in self.queries for number in (*query.grades, *query.negatives)})

    def query_examples(self) -> list[Example]:
        """The queries alone, because in search it is the query that must be new to a model."""
        return [Example((query.text,), None) for query in self.queries]

    def select(self, query_numbers: Iterable[int]) -> "Judgements":
        return replace(self, queries=[self.queries[number] for number in query_numbers])

    def sample_documents(self, limit: int, seed: int) -> "Judgements":
        """Keeps every judged document, and random others up to the limit."""
        if len(self.documents) <= limit:
            return self
        kept = set(self.judged_documents())
        for number in Random(seed).sample(range(len(self.documents)), limit):
            if len(kept) < limit:
                kept.add(number)
        old_numbers = sorted(kept)
        new_number = {old: new for new, old in enumerate(old_numbers)}
        queries = [
            replace(
                query,
                grades={new_number[number]: grade for number, grade in query.grades.items()},
                negatives=[new_number[number] for number in query.negatives],
                own_copy=None if query.own_copy is None else new_number.get(query.own_copy),
            )
            for query in self.queries
        ]
        documents = replace(self.documents, records=self.documents.records[old_numbers])
        return replace(self, queries=queries, documents=documents, tie_order=self.tie_order[old_numbers])


@dataclass(frozen=True)
class SearchData:
    pairs: PairsDataset  # each query with each of its relevant documents, and the task and layout to store
    judgements: Judgements
    beir: BeirFolder | None = None
    for_reranker: bool = False  # otherwise it is for a retriever, which is a sentence encoder

    def select(self, query_texts: Collection[str]) -> Judgements:
        """A BEIR folder keeps its whole corpus, and a table keeps only the documents of these queries."""
        if self.beir:
            queries = [query for query in self.judgements.queries if query.text in query_texts]
            return replace(self.judgements, queries=queries)
        examples = (pair for pair in self.pairs.examples if pair.texts[0] in query_texts)
        return Judgements.from_pairs(self.pairs.name, examples, self.pairs.negatives)

    def rows_hash(self) -> str:
        """Runs store this hash, so it must not change."""
        if self.beir:
            queries = [
                (query.text, list(query.grades.items()), query.negatives) for query in self.judgements.queries
            ]
            return hash_values(queries, self.judgements.documents.digests.tobytes().hex())
        if self.pairs.negatives:
            return hash_values(self.pairs.examples, list(self.pairs.negatives.items()))
        return hash_values(self.pairs.examples)


def read_beir(data: Any, reading: ReadOptions, task: str | None, split: str = "train") -> SearchData | None:
    """Returns None for any data but a BEIR folder. With the task classify, it is for a reranker."""
    if task not in (None, "similarity", "classify") or not (beir := BeirFolder.find(data)):
        return None
    return _for_task(_read_beir(beir, beir.judgements_file(split), reading), task)


def as_search_data(dataset: Dataset, task: str | None = None, negatives: int | None = None) -> SearchData | None:
    """Returns None for a dataset with labels, for which no `negatives` can be mined."""
    if isinstance(dataset, PairsDataset):
        judgements = Judgements.from_pairs(dataset.name, dataset.examples, dataset.negatives)
        return _for_task(SearchData(dataset, judgements), task)
    if negatives is not None:
        raise InputError(
            f"{option('negatives')} is for queries and their documents, and {dataset.name} has labels."
        )
    return None


def _for_task(data: SearchData, task: str | None) -> SearchData:
    if task != "classify":
        return data
    pairs = replace(data.pairs, task="classify", layout=ColumnSchema("classify", sides=2))
    return replace(data, pairs=pairs, for_reranker=True)


def read_validation(data: SearchData, valid: Any, reading: ReadOptions) -> SearchData | None:
    """Reads `valid`, or by default a BEIR folder's dev split. Returns None if queries are to be held out."""
    if valid is None and data.beir and (dev := data.beir.split("dev")) and not dev.samefile(data.pairs.name):
        return _read_beir(data.beir, dev, reading)
    if valid is None or held_out_fraction(valid) is not None:
        return None
    valid = reiterable(valid)
    if beir := BeirFolder.find(valid):
        return _read_beir(beir, beir.judgements_file("dev"), reading)
    dataset = read_dataset(valid, None, reading, replace(data.pairs.layout, task="similarity"))
    if found := as_search_data(dataset):
        return found
    raise InputError(
        f"{dataset.name} has scores, and the training data has none. Give {option('valid')} pairs without scores."
    )


def _read_beir(beir: BeirFolder, qrels_file: Path, options: ReadOptions) -> SearchData:
    if options.text_columns or options.label_header or options.format:
        refused = f"{option('text_column')}, {option('label_column')} or {option('format')}"
        raise InputError(f"{beir.folder} is a BEIR folder, which takes no {refused}.")
    qrels = _read_qrels(qrels_file, options)
    query_texts = _read_beir_queries(beir, options)
    documents = Corpus.from_beir(beir, options).read()
    numbers: dict[str, int] = {}  # by id
    for number, fields in enumerate(documents.fields_as_json(np.arange(len(documents)))):
        document_id = json.loads(fields)[BEIR_ID]
        if numbers.setdefault(document_id, number) != number:
            raise InputError(f"{beir.corpus}: two documents have the {BEIR_ID} {document_id[:80]!r}. Rename one.")

    queries = [
        _beir_query(query_id, query_texts[query_id], grades, numbers, documents)
        for query_id, grades in qrels.items()
        if query_texts.get(query_id, "").strip()
    ]
    # As in trec_eval, ties go to the id that sorts last.
    tie_order = np.argsort([numbers[document_id] for document_id in sorted(numbers, reverse=True)])
    judgements = Judgements(str(qrels_file), queries, documents, tie_order, is_beir=True)
    if not judgements.pair_count:
        examples = (
            f" Its first line has the query {query_id[:80]!r} and the document {next(iter(grades))[:80]!r}."
            for query_id, grades in qrels.items()
        )
        raise InputError(
            f"{qrels_file} marks no document of {beir.corpus.name} as relevant to a query of queries.jsonl. "
            f"Its columns are the query's id, the document's id and a grade above 0.{next(examples, '')}"
        )

    note(
        f"Reading {qrels_file} as BEIR judgements: {counted(judgements.pair_count, 'relevant pair')} of "
        f"{counted(len(queries), 'query')} and {counted(len(documents), 'document')}."
    )
    if textless := len(qrels) - len(queries):
        warn(f"Skipped {counted(textless, 'judged query')} with no text in queries.jsonl.")
    if missing := sum(len(query.missing_grades) for query in queries):
        warn(f"{beir.corpus.name} lacks {counted(missing, 'relevant document')}, which no search can find.")
    if copies := sum(query.own_copy is not None for query in queries):
        warn(f"The corpus has {counted(copies, 'query')} under the same id. No query counts as its own hit.")
    return SearchData(_as_pairs(judgements), judgements, beir)


def _read_qrels(path: Path, options: ReadOptions) -> dict[str, dict[str, int]]:
    """Returns the grades by query id and document id. A grade above 0 means relevant."""
    table = open_table(path, replace(options, format="tsv", header=False))
    skipped = Counts()
    qrels: dict[str, dict[str, int]] = defaultdict(dict)
    columns: list[int] = []  # where the header puts the three, if it has BEIR's names
    for index, row in enumerate(row for row in table.rows(skipped) if any(row.cells)):
        cells = [cell.strip() for cell in row.cells]
        if index == 0:
            keys = [header_key(cell).replace("_", "-") for cell in cells]
            if set(_QRELS_HEADER) <= set(keys):
                columns = list(map(keys.index, _QRELS_HEADER))
        if columns:
            cells = [cells[column] for column in columns if column < len(cells)]
        while cells and not cells[-1]:
            cells.pop()
        if len(cells) == 3 and (grade := _parse_grade(cells[2])) is not None:
            query_id, document_id, _ = cells
            skipped[_REPEATED] += document_id in qrels[query_id]
            qrels[query_id][document_id] = grade
        elif index > 0 or len(cells) != 3:  # otherwise it is the header
            raise InputError(
                f"{table.where(row)}: a judgement is a query's id, a document's id and a whole number up to "
                f"{_MAX_GRADE:,}, with tabs between."
            )
    warn_counts(skipped)
    return qrels


def _parse_grade(cell: str) -> int | None:
    try:
        number = float(cell)
    except ValueError:
        return None
    return int(number) if number.is_integer() and abs(number) <= _MAX_GRADE else None


def _read_beir_queries(beir: BeirFolder, options: ReadOptions) -> dict[str, str]:
    """Returns the queries' texts by id."""
    path = beir.queries
    if path is None:
        raise InputError(f"{beir.folder} has no queries.jsonl. Add it.")
    texts: dict[str, str] = {}
    for line, fields in read_beir_objects(path, options):
        where, query_id = f"{path}, line {line}", fields[BEIR_ID]
        text = check_length(as_text(fields["text"]), where)
        if texts.setdefault(query_id, text) != text:
            raise InputError(f"{where}: another query has the {BEIR_ID} {query_id[:80]!r}. Rename one.")
    return texts


def _beir_query(
    query_id: str, text: str, grades_by_id: Mapping[str, int], numbers: Mapping[str, int], documents: Documents
) -> Query:
    judged = {numbers[key]: grade for key, grade in grades_by_id.items() if key in numbers}
    grades = {number: grade for number, grade in judged.items() if grade > 0}
    negatives = [number for number in judged if number not in grades]
    missing_grades = [grade for key, grade in grades_by_id.items() if key not in numbers and grade > 0]
    # Where ids are numbers, a query and an unrelated document may share one.
    own_copy = numbers.get(query_id)
    if own_copy is not None and (
        own_copy in grades or not next(documents.texts([own_copy])).endswith(text.strip())
    ):
        own_copy = None
    return Query(text, grades, negatives, missing_grades, own_copy)


def _as_pairs(judgements: Judgements) -> PairsDataset:
    judged = judgements.judged_documents()
    texts = dict(zip(judged, judgements.documents.texts(judged), strict=True))
    examples = []
    negatives: dict[tuple[str, ...], tuple[str, ...]] = {}
    for query in judgements.queries:
        pairs = [(query.text, texts[number]) for number in query.grades]
        examples += [Example(pair, None) for pair in pairs]
        if query.negatives:
            negatives |= dict.fromkeys(pairs, tuple(texts[number] for number in query.negatives))
    layout = ColumnSchema("similarity", sides=2)
    return PairsDataset(judgements.name, "similarity", examples, layout, negatives=negatives)
