"""Queries, documents, and which of those answer which query: from a BEIR folder, or from pairs and triples."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import numpy as np

from bertsmith.data.labels.examples import Example
from bertsmith.data.options import ReadOptions
from bertsmith.data.retrieval.beir import ID, BeirFolder, read_qrels
from bertsmith.data.retrieval.documents import Documents
from bertsmith.data.skipped import note_skipped
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.notes import counted, note, warn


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
    if options.text_columns or options.label_column or options.format:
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
