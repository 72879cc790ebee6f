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
from bertsmith.data.files import BeirFolder, data_files
from bertsmith.data.headers import unused_name
from bertsmith.data.opening import open_data_file
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.table import Row, Table
from bertsmith.data.texts import InputFile, read_inputs
from bertsmith.errors import InputError, check_range
from bertsmith.files.paths import Stamp, list_files, user_path
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import as_iterable, is_frame
from bertsmith.notes import Counts, counted, note, option, quietly, warn, warn_counts
from bertsmith.options import ReadOptions, RerankOptions, SearchOptions
from bertsmith.results import Hit, Rank, SearchResult
from bertsmith.search.documents import Documents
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
from bertsmith.search.sources import beir_source, file_sources, memory_source, query_column
from bertsmith.search.vector_index import Indexer, VectorIndex, unreadable_reasons
from bertsmith.tasks.predictor import TextOptions
from bertsmith.text.tokenizer import check_readable

_MAX_TOP_K = 10_000
_RERANKED_HITS = 100
_HITS_AT_ONCE = 2**16
_MAX_QUERIES_AT_ONCE = 1024

# Each model's last searcher, with what it was made from. A further search of the same documents reads nothing.
_last_searchers: WeakKeyDictionary[LoadedModel, tuple[object, "_Searcher"]] = WeakKeyDictionary()


def search(
    model: LoadedModel,
    options: SearchOptions,
    reranker: LoadedModel | None,
    on_result: Callable[[str, SearchResult], None],
    query_file: Path | None = None,
    output: Path | None = None,
) -> None:
    """Gives `on_result` each query with its result, in order, and saves the hits in the table `output`.

    The queries are those of `query_file`, or else of `options`. They stream, so memory does not grow with them.
    """
    check_range(option("top_k"), options.top_k, 1, _MAX_TOP_K)
    queries = _open_queries(query_file, options) if query_file else _checked_strings(options.queries, "queries")
    hit_file = _plan_hit_file(output, queries) if output else None
    if isinstance(queries, InputFile):
        texts = ([query] for _, query in _query_rows(queries, Counts()))
        check_readable(model.tokenizer, texts, str(queries.path), model.bert.name)
    reranking = None
    if reranker:
        reranking = _Reranking(reranker.engine, scorer_for(reranker.bert, TextOptions(truncate=options.truncate)))
    searcher = _searcher_for(model, options)

    def results() -> Iterator[tuple[Row, SearchResult]]:
        skipped = Counts()
        to_search, rows = tee(_query_rows(queries, skipped))
        found = searcher.search((query for _, query in to_search), options.top_k, reranking)
        for result, (row, query) in zip(found, rows, strict=True):
            on_result(query, result)
            yield row, result
        warn_counts(skipped)

    if hit_file:
        _save_hits(results(), searcher.documents.field_names, hit_file)
    else:
        for _ in results():
            pass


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


def _open_queries(path: Path, options: SearchOptions) -> InputFile:
    """The other reading options describe the documents, so a file of queries gets only the encoding."""
    reading = ReadOptions(encoding=options.encoding, encoding_errors=options.encoding_errors)
    table = open_data_file(path, reading) if list_files(path) == [path] else None
    if not isinstance(table, Table):
        return read_inputs(path, reading)
    column = query_column(table)
    note(f"Reading {path} as {table.layout}, queries in column {table.title_of(column)}.")
    return InputFile(path, Stamp.of(path), table, (column,))


def _query_rows(queries: InputFile | list[str], skipped: Counts) -> Iterator[tuple[Row, str]]:
    if isinstance(queries, InputFile):
        return ((row, given["text"]) for row, given in queries.rows(skipped))
    return ((Row(number, [], {"query": query}), query) for number, query in enumerate(queries, 1))


def _searcher_for(model: LoadedModel, options: SearchOptions) -> "_Searcher":
    """Reads and indexes the documents, unless they are those of the model's last search."""
    given: Any = options.documents
    paths = _as_paths(given)
    if paths:
        with quietly():
            contents: object = list_files(paths)
    elif is_frame(given):
        contents = object()  # there is no quick way to tell whether a data frame has changed
    elif isinstance(given, Iterable) and not isinstance(given, Mapping | bytes):
        contents = given = list(as_iterable(given))
    else:
        raise InputError(f"Give the documents as a path, a data frame or a list, not {repr(given)[:60]}.")
    reading, text_options = options.reading, TextOptions.of(options)
    key = (contents, reading, text_options, options.document_prompt)
    if last := _last_searchers.get(model):
        with suppress(ValueError, TypeError):  # some cells, such as arrays, have no plain equality
            if last[0] == key and last[1].is_current():
                return last[1]
    # Frees the last searcher's vectors and cache entries before new ones are made.
    del last
    _last_searchers.pop(model, None)

    check_can_search(model.bert)
    encoder = BiEncoder(model.bert, text_options, options.document_prompt)
    if paths:
        documents = _read_files(paths, reading)
    else:
        documents = Documents.from_memory(memory_source(given, reading), reading)
    searcher = _Searcher(model.engine, encoder, documents, Indexer.for_loaded(model).index(documents, encoder))
    _last_searchers[model] = (deepcopy(key), searcher)
    return searcher


def _as_paths(documents: Any) -> list[Path]:
    """Empty for documents in memory. One string is a path, but a list of strings is a list of texts."""
    if isinstance(documents, str | os.PathLike):
        return [user_path(documents)]
    if isinstance(documents, list | tuple) and all(isinstance(item, os.PathLike) for item in documents):
        return list(map(user_path, documents))
    return []


def _read_files(paths: list[Path], reading: ReadOptions) -> Documents:
    if beir := BeirFolder.find(paths):
        if not reading.text_columns:
            note(f"Reading {beir.folder} as a BEIR folder, searching each document's title and text.")
            return Documents.from_files([beir_source(beir.corpus, reading)], [beir.corpus], [beir.folder], reading)
        paths = [beir.corpus]
    files = data_files(paths)
    return Documents.from_files(file_sources(files, reading), files, paths, reading)


class _Reranking(NamedTuple):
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
        return all(Stamp.of(stamp.path) == stamp for stamp in (*self.documents.stamps, self.index.stamp))

    def search(self, queries: Iterator[str], top_k: int, reranking: _Reranking | None) -> Iterator[SearchResult]:
        depth = min(max(top_k, _RERANKED_HITS) if reranking else top_k, len(self.documents))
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
            if reranking:
                results = self._reranked_results(readable, rankings, fields, reranking, top_k)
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
        self, queries: list[str], rankings: list[Ranking], fields: dict[int, str], reranking: _Reranking, top_k: int
    ) -> Iterator[SearchResult]:
        candidates = [(query, ranking.documents) for query, ranking in zip(queries, rankings, strict=True)]
        pairs = ((query, text) for query, numbers in candidates for text in self.documents.texts(numbers))
        all_scores = iter(list(replace(reranking.engine, noun="hit").predict(pairs, reranking.scorer)))
        for query, numbers in candidates:
            scores = list(islice(all_scores, len(numbers)))
            best = [index for index in best_first(scores)[:top_k] if not scores[index].reason]
            hits = []
            for index, text in zip(best, self.documents.texts(numbers[best]), strict=True):
                span = reranking.scorer.window_span(query, text, scores[index].window)
                hits.append(self._hit(numbers[index], text, span, scores[index].shown, fields[numbers[index]]))
            reason = scores[0].reason if scores and not hits else None
            yield {"hits": [], "reason": reason} if reason else {"hits": hits}

    def _hit(self, number: int, text: str, span: tuple[int, int], score: float, fields: str) -> Hit:
        start, end = span
        row = int(self.documents.records["row"][number])
        return Hit(row=row, text=text[start:end], score=score, start=start, end=end, fields=json.loads(fields))


def _plan_hit_file(output: Path, queries: InputFile | list[str]) -> PredictionFile:
    file = queries if isinstance(queries, InputFile) else None
    table = file.data if file and isinstance(file.data, Table) else None
    rows = (row for row, _ in _query_rows(queries, Counts()))
    return replace(PredictionFile.plan(output, file.path if file else None, table, rows), prefix="")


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
