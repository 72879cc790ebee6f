"""`search` and `rerank`: read the queries, index the documents, rank them, rerank the best, and save the hits."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import tee
from numbers import Real
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from bertsmith.data.cells import as_text
from bertsmith.data.headers import unused_name
from bertsmith.data.opening import open_data_file
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.questions import Question
from bertsmith.data.table import Row, Table
from bertsmith.data.texts import InputFile, read_inputs
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.files.paths import list_files, user_path
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import as_iterable, is_frame
from bertsmith.labels import ColumnSchema
from bertsmith.notes import Counts, counted, note, option, quietly, warn_counts
from bertsmith.options import ReadOptions, RerankOptions, SearchOptions
from bertsmith.results import Rank, SearchResult
from bertsmith.search.documents import Corpus, Documents
from bertsmith.search.ranking import (
    BiEncoder,
    best_first,
    check_can_search,
    scorer_for,
)
from bertsmith.search.searcher import METHODS, PairModel, Searcher
from bertsmith.tasks.predictor import TextOptions
from bertsmith.text.tokenizer import check_readable

_QUERY_HEADERS = ("query", "question", "问题")
_MAX_TOP_K = 10_000

# Each model's last searcher, with what it was made from. A further search of the same documents reads nothing.
_last_searchers: WeakKeyDictionary[LoadedModel, tuple[object, Searcher]] = WeakKeyDictionary()


class Search:
    """One call of `search`. It validates its input before it takes a model, as loading one may mean a download."""

    def __init__(self, options: SearchOptions, query_file: Path | None = None, output: Path | None = None) -> None:
        """The queries are those of `query_file`, or else of `options`. The hits are saved in the table `output`."""
        check_range(option("top_k"), options.top_k, 1, _MAX_TOP_K)
        check_choice(option("method"), options.method, METHODS)
        score = options.min_score
        if score is not None and not (isinstance(score, Real) and math.isfinite(score)):
            raise InputError(f"{option('min_score')} must be a number, such as 0.3, not {repr(score)[:60]}.")
        self._options = options
        self._text_options = TextOptions.of(options)
        self._reranker: PairModel | None = None
        self._corpus: Corpus | None = None
        given: Any = options.documents
        self._paths = _as_paths(given)
        if self._paths:
            with quietly():
                self._documents: Any = list_files(self._paths)
        elif is_frame(given):
            self._documents = given
        elif isinstance(given, Iterable) and not isinstance(given, Mapping | bytes):
            self._documents = list(as_iterable(given))
        else:
            raise InputError(f"Give the documents as a path, a data frame or a list, not {repr(given)[:60]}.")
        self._file = _open_queries(query_file, options) if query_file else None
        self._queries = [] if query_file else _checked_strings(options.queries, "queries")
        self._hit_file = self._plan_hit_file(output) if output else None

    def open_documents(self) -> Corpus:
        """`run` does this only if the model has not just searched them. Call it earlier to refuse a bad file."""
        if not self._paths:
            return Corpus.from_memory(self._documents, self._options.reading)
        if self._corpus is None:
            self._corpus = Corpus.from_paths(self._paths, self._options.reading)
        return self._corpus

    def set_reranker(self, model: LoadedModel) -> None:
        scorer = scorer_for(model.bert, TextOptions(truncate=self._options.truncate))
        self._reranker = PairModel(replace(model.engine, noun="hit"), scorer)

    def run(self, model: LoadedModel, on_result: Callable[[str, SearchResult], None]) -> None:
        """Gives `on_result` each query with its result, in order. Queries stream, so memory use is bounded."""
        if self._file:
            texts = ([query] for _, query in self._query_rows(Counts()))
            check_readable(model.tokenizer, texts, str(self._file.path), model.bert.name)
        searcher = self._searcher(model)

        def results() -> Iterator[tuple[Row, SearchResult]]:
            skipped = Counts()
            to_search, rows = tee(self._query_rows(skipped))
            found = searcher.search((query for _, query in to_search), self._options, self._reranker)
            for result, (row, query) in zip(found, rows, strict=True):
                on_result(query, result)
                yield row, result
            warn_counts(skipped)

        if self._hit_file:
            _save_hits(results(), searcher.documents, self._hit_file)
        else:
            for _ in results():
                pass

    def _query_rows(self, skipped: Counts) -> Iterator[tuple[Row, str]]:
        if self._file:
            return ((row, given["text"]) for row, given in self._file.rows(skipped))
        return ((Row(number, [], {"query": query}), query) for number, query in enumerate(self._queries, 1))

    def _plan_hit_file(self, output: Path) -> PredictionFile:
        file = self._file
        table = file.data if file and isinstance(file.data, Table) else None
        rows = (row for row, _ in self._query_rows(Counts()))
        return replace(PredictionFile.plan(output, file.path if file else None, table, rows), prefix="")

    def _searcher(self, model: LoadedModel) -> Searcher:
        """Reads and indexes the documents, unless they are those of the model's last search."""
        # There is no quick way to tell whether a data frame has changed.
        contents = object() if is_frame(self._documents) else self._documents
        key = (
            contents,
            self._options.reading,
            self._text_options,
            self._options.document_prompt,
            self._options.method,
        )
        if last := _last_searchers.get(model):
            with suppress(ValueError, TypeError):  # some cells, such as arrays, have no plain equality
                if last[0] == key and last[1].is_current():
                    return last[1]
        # Frees the last searcher's vectors and cache entries before new ones are made.
        del last
        _last_searchers.pop(model, None)

        check_can_search(model.bert)
        encoder = BiEncoder(model.bert, self._text_options, self._options.document_prompt)
        documents = self.open_documents().read()
        searcher = Searcher.open(model, encoder, documents, self._options.method)
        _last_searchers[model] = (deepcopy(key), searcher)
        return searcher


def rerank(model: LoadedModel, options: RerankOptions) -> list[Rank]:
    """Returns the texts in the order of their relevance to the query."""
    scorer = scorer_for(model.bert, TextOptions.of(options))
    (query,) = _checked_strings([options.query], "queries")
    texts = _checked_strings(options.texts, "texts")
    scores = list(replace(model.engine, noun="text").predict(((query, text) for text in texts), scorer))
    ranks: list[Rank] = []
    for index in best_first(scores):
        ranks.append({"index": index, "text": texts[index], "score": scores[index].value(options.raw_scores)})
        if reason := scores[index].reason:
            ranks[-1]["reason"] = reason
    return ranks


def _checked_strings(given: Any, noun: str) -> list[str]:
    if is_frame(given):
        raise InputError(f"Give the {noun} as a list of strings, or as one column of the data frame.")
    texts = list(as_iterable(given))
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"The {noun} must be strings, and one is {repr(text)[:60]}.")
    return texts


def _as_paths(documents: Any) -> list[Path]:
    """Empty for documents in memory. One string is a path, but a list of strings is a list of texts."""
    if isinstance(documents, str | os.PathLike):
        return [user_path(documents)]
    if isinstance(documents, list | tuple) and all(isinstance(item, os.PathLike) for item in documents):
        return list(map(user_path, documents))
    return []


def _open_queries(path: Path, options: SearchOptions) -> InputFile:
    """The other reading options describe the documents, so a file of queries gets only the encoding."""
    reading = ReadOptions(encoding=options.encoding, encoding_errors=options.encoding_errors)
    schema = ColumnSchema(texts=["query"])
    try:
        with quietly():
            table = open_data_file(path, reading, schema) if list_files(path) == [path] else None
        named = [header for header in _QUERY_HEADERS if isinstance(table, Table) and header in table.keys]
        return read_inputs(path, reading, replace(schema, texts=named[:1]) if named else schema)
    except Question as question:
        remedy = (
            "The reading options are for the documents, so give the queries in one table, under the header query."
        )
        raise InputError(f"{str(question).splitlines()[0]} {remedy}") from None


def _save_hits(results: Iterable[tuple[Row, SearchResult]], documents: Documents, file: PredictionFile) -> None:
    """Writes a row for each hit, which repeats its query's row. A query with no hit gets one row."""
    keys = ["row", "score", "text", *(["line", "heading"] if documents.records["line"].any() else [])]
    taken = {"rank", *keys}
    columns = {name: f"hit_{unused_name(name, taken)}" for name in documents.field_names}

    def cells(rank: int | None, hit: Mapping[str, Any]) -> dict[str, Any]:
        own = {"hit_rank": rank} | {f"hit_{key}": hit.get(key) for key in keys}
        for name, column in columns.items():
            value = hit.get("fields", {}).get(name)
            own[column] = value if file.kind.startswith("JSON") else as_text(value)
        return own

    def rows() -> Iterator[tuple[Row, dict[str, Any]]]:
        for row, result in results:
            for rank, hit in enumerate(result["hits"], 1):
                yield row, cells(rank, hit)
            if not result["hits"]:
                yield row, cells(None, {})

    note(f"Saved {counted(file.write(rows()), 'row')} in {file.path}, as {file.kind}.")
