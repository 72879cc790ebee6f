"""`search` and `rerank`: read the queries, index the documents, rank them, rerank the best, and save the hits."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bertsmith.data.cells import as_text
from bertsmith.data.headers import unused_name
from bertsmith.data.opening import open_data_file
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.questions import Question
from bertsmith.data.table import Row, Table
from bertsmith.data.texts import InputFile, read_inputs
from bertsmith.errors import InputError, check_range
from bertsmith.files.paths import Stamp, list_files, user_path
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import as_iterable, is_frame
from bertsmith.labels import ColumnSchema
from bertsmith.notes import Counts, counted, note, option, quietly, warn, warn_counts
from bertsmith.options import ReadOptions, RerankOptions, SearchOptions
from bertsmith.results import Hit, Rank, SearchResult
from bertsmith.search.documents import Corpus, Documents
from bertsmith.search.ranking import (
    BiEncoder,
    Floats,
    Ranking,
    Scorer,
    best_first,
    check_can_search,
    dense_rankings,
    scorer_for,
    window_scores,
)
from bertsmith.search.vector_index import Indexer, VectorIndex, unreadable_reasons
from bertsmith.tasks.predictor import TextOptions
from bertsmith.text.tokenizer import check_readable

_QUERY_HEADERS = ("query", "question", "问题")
_MAX_TOP_K = 10_000
_RERANKED_HITS = 100
_HITS_AT_ONCE = 2**16
_MAX_QUERIES_AT_ONCE = 1024

# Each model's last searcher, with what it was made from. A further search of the same documents reads nothing.
_last_searchers: WeakKeyDictionary[LoadedModel, tuple[object, "_Searcher"]] = WeakKeyDictionary()


class Search:
    """One call of `search`. It validates its input before it takes a model, as loading one may mean a download."""

    def __init__(self, options: SearchOptions, query_file: Path | None = None, output: Path | None = None) -> None:
        """The queries are those of `query_file`, or else of `options`. The hits are saved in the table `output`."""
        check_range(option("top_k"), options.top_k, 1, _MAX_TOP_K)
        self._options = options
        self._text_options = TextOptions.of(options)
        self._reranker: _Reranker | None = None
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
        self._reranker = _Reranker(replace(model.engine, noun="hit"), scorer)

    def run(self, model: LoadedModel, on_result: Callable[[str, SearchResult], None]) -> None:
        """Gives `on_result` each query with its result, in order. Queries stream, so memory use is bounded."""
        if self._file:
            texts = ([query] for _, query in self._query_rows(Counts()))
            check_readable(model.tokenizer, texts, str(self._file.path), model.bert.name)
        searcher = self._searcher(model)

        def results() -> Iterator[tuple[Row, SearchResult]]:
            skipped = Counts()
            to_search, rows = tee(self._query_rows(skipped))
            found = searcher.search((query for _, query in to_search), self._options.top_k, self._reranker)
            for result, (row, query) in zip(found, rows, strict=True):
                on_result(query, result)
                yield row, result
            warn_counts(skipped)

        if self._hit_file:
            _save_hits(results(), searcher.documents.field_names, self._hit_file)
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

    def _searcher(self, model: LoadedModel) -> "_Searcher":
        """Reads and indexes the documents, unless they are those of the model's last search."""
        # There is no quick way to tell whether a data frame has changed.
        contents = object() if is_frame(self._documents) else self._documents
        key = (contents, self._options.reading, self._text_options, self._options.document_prompt)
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
        searcher = _Searcher(model.engine, encoder, documents, Indexer.for_loaded(model).index(documents, encoder))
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


class _Reranker(NamedTuple):
    engine: Engine
    scorer: Scorer


@dataclass(frozen=True)
class _Searcher:
    """A model with the vectors of one set of documents."""

    engine: Engine
    encoder: BiEncoder
    documents: Documents
    index: VectorIndex

    def is_current(self) -> bool:
        """Whether the user's files and the cache's are as they were."""
        stamps = (*self.documents.stamps, *self.documents.cache_stamps, self.index.stamp)
        return all(Stamp.of(stamp.path) == stamp for stamp in stamps)

    def search(self, queries: Iterator[str], top_k: int, reranker: _Reranker | None) -> Iterator[SearchResult]:
        depth = min(max(top_k, _RERANKED_HITS) if reranker else top_k, len(self.documents))
        skipped = 0
        while batch := list(islice(queries, min(_MAX_QUERIES_AT_ONCE, _HITS_AT_ONCE // depth))):
            reasons = list(unreadable_reasons(self.engine.model.tokenizer, batch))
            readable = [query for query, reason in zip(batch, reasons, strict=True) if not reason]
            skipped += len(batch) - len(readable)

            vectors = self.encoder.embed_queries(readable, replace(self.engine, noun="query"))
            rankings = dense_rankings(vectors, self.index.blocks(), self.encoder.similarity, depth)
            # One pass over the user's file gives the fields of all the batch's hits.
            numbers = sorted({number for ranking in rankings for number in ranking.documents.tolist()})
            fields = dict(zip(numbers, self.documents.fields_as_json(np.array(numbers, np.int64)), strict=True))
            if reranker:
                results = self._reranked_results(readable, rankings, fields, reranker, top_k)
            else:
                results = self._dense_results(vectors, rankings, fields)
            for reason in reasons:
                yield {"hits": [], "reason": reason} if reason else next(results)
        if skipped:
            warn(f"Found nothing for {counted(skipped, 'blank or unreadable query')}.")

    def _dense_results(
        self, vectors: Floats, rankings: list[Ranking], fields: dict[int, str]
    ) -> Iterator[SearchResult]:
        for vector, (numbers, scores) in zip(vectors, rankings, strict=True):
            hits = []
            for number, score, text in zip(numbers.tolist(), scores, self.documents.texts(numbers), strict=True):
                span = (0, len(text))
                if self.index.window_counts[number] > 1:
                    windows = self.index.read_block(np.array([number])).vectors
                    best = window_scores(vector[None], windows, self.encoder.similarity).argmax()
                    span = self.encoder.window_span("", text, int(best))
                hits.append(self._hit(number, text, span, float(score), fields[number]))
            yield {"hits": hits}

    def _reranked_results(
        self, queries: list[str], rankings: list[Ranking], fields: dict[int, str], reranker: _Reranker, top_k: int
    ) -> Iterator[SearchResult]:
        candidates = [(query, ranking.documents) for query, ranking in zip(queries, rankings, strict=True)]
        pairs = ((query, text) for query, numbers in candidates for text in self.documents.texts(numbers))
        all_scores = iter(list(reranker.engine.predict(pairs, reranker.scorer)))
        for query, numbers in candidates:
            scores = list(islice(all_scores, len(numbers)))
            best = [index for index in best_first(scores)[:top_k] if not scores[index].reason]
            hits = []
            for index, text in zip(best, self.documents.texts(numbers[best]), strict=True):
                span = reranker.scorer.window_span(query, text, scores[index].window)
                hits.append(self._hit(numbers[index], text, span, scores[index].shown, fields[numbers[index]]))
            reason = scores[0].reason if scores and not hits else None
            yield {"hits": [], "reason": reason} if reason else {"hits": hits}

    def _hit(self, number: int, text: str, span: tuple[int, int], score: float, fields: str) -> Hit:
        start, end = span
        row = int(self.documents.records["row"][number])
        return Hit(row=row, text=text[start:end], score=score, start=start, end=end, fields=json.loads(fields))


def _save_hits(
    results: Iterable[tuple[Row, SearchResult]], field_names: Sequence[str], file: PredictionFile
) -> None:
    """Writes a row for each hit, which repeats its query's row. A query with no hit gets one row."""
    taken = {"rank", "row", "score", "text"}
    columns = {name: f"hit_{unused_name(name, taken)}" for name in field_names}

    def cells(rank: int | None, hit: Mapping[str, Any]) -> dict[str, Any]:
        own = {"hit_rank": rank} | {f"hit_{key}": hit.get(key) for key in ("row", "score", "text")}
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
