"""The queries of `search` from a file, and their hits into one."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import islice, repeat, tee
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.cells import as_text
from bertsmith.data.headers import unused_name
from bertsmith.data.opening import open_data_file
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.skipped import note_skipped
from bertsmith.data.sources import listed
from bertsmith.data.table import Row, Table
from bertsmith.data.texts import InputFile, read_inputs
from bertsmith.errors import InputError, check_range
from bertsmith.files.paths import Stamp, list_files
from bertsmith.indexing import Ints
from bertsmith.inference.engine import Engine
from bertsmith.inference.loaded import LoadedModel
from bertsmith.inputs import is_frame
from bertsmith.notes import counted, note, quietly, warn
from bertsmith.options import ReadOptions
from bertsmith.results import Hit, Rank, SearchResult
from bertsmith.search.index import VectorIndex, reasons_of
from bertsmith.search.judgements import BeirFolder
from bertsmith.search.nearest import Floats, Ranking, nearest, window_scores
from bertsmith.search.old_documents import Documents, StoredDocument
from bertsmith.search.old_sources import as_paths, open_files, open_in_memory, query_column
from bertsmith.search.relevance import Relevance, best_first, is_cross_encoder, is_sentence_encoder, relevance_of
from bertsmith.search.scoring import SearchEncoder
from bertsmith.tasks.text_options import TextOptions
from bertsmith.text.readability import check_readable

# Searching documents, and reranking texts.
MAX_TOP_K = 10_000
RERANKED_HITS = 100
_HITS_AT_ONCE = 2**16
_MOST_QUERIES_AT_ONCE = 1024


@dataclass(frozen=True)
class Searcher:
    """A model with the vectors of one set of documents."""

    engine: Engine
    encoder: SearchEncoder
    documents: Documents
    index: VectorIndex

    def search(
        self, queries: Iterable[str], top_k: int, reranking: "Reranking | None" = None
    ) -> Iterator[SearchResult]:
        depth = min(max(top_k, RERANKED_HITS) if reranking else top_k, len(self.documents))
        ask = replace(self.engine, noun="query").ask
        waiting = iter(queries)
        unanswered = 0
        while batch := list(islice(waiting, min(_MOST_QUERIES_AT_ONCE, _HITS_AT_ONCE // depth))):
            reasons = list(reasons_of(self.engine.model.tokenizer, batch))
            asked = [query for query, reason in zip(batch, reasons, strict=True) if not reason]
            unanswered += len(batch) - len(asked)
            vectors = self.encoder.embed_queries(asked, ask)
            rankings = nearest(vectors, self.index.blocks(), self.encoder.similarity, depth)
            if reranking:
                results = reranking.results(asked, rankings, self.documents, top_k)
            else:
                results = map(self._result, vectors, rankings, repeat(_Found(self.documents, rankings)))
            for reason in reasons:
                yield {"hits": [], "reason": reason} if reason else next(results)
        if unanswered:
            warn(f"Found nothing for {counted(unanswered, 'blank or unreadable query')}.")

    def is_current(self) -> bool:
        """Whether the files that it reads, the user's and the cache's, are as they were."""
        return all(Stamp.of(stamp.path) == stamp for stamp in (*self.documents.stamps, self.index.stamp))

    def _result(self, query: Floats, ranking: Ranking, found: "_Found") -> SearchResult:
        hits = []
        for number, score, document in zip(*ranking, found.documents(ranking.documents), strict=True):
            span = (0, len(document.text))
            if self.index.windows[number] > 1:
                windows = self.index.block_of(np.array([number])).vectors
                best = window_scores(query[None], windows, self.encoder.similarity).argmax()
                span = self.encoder.passage(document.text, int(best))
            hits.append(_hit(document, float(score), span))
        return {"hits": hits}


@dataclass(frozen=True)
class Reranking:
    model: LoadedModel
    relevance: Relevance

    @staticmethod
    def by(model: LoadedModel, options: TextOptions) -> "Reranking":
        return Reranking(model, relevance_of(model._bert, options))

    def ranks(self, query: str, texts: Sequence[str], raw_scores: bool) -> list[Rank]:
        ask = replace(self.model._engine, noun="text").ask
        scores = list(ask(((query, text) for text in texts), self.relevance))
        ranks: list[Rank] = []
        for index in best_first(scores):
            ranks.append({"index": index, "text": texts[index], "score": scores[index].given(raw_scores)})
            if reason := scores[index].reason:
                ranks[-1]["reason"] = reason
        return ranks

    def results(
        self, queries: Sequence[str], rankings: Sequence[Ranking], documents: Documents, top_k: int
    ) -> Iterator[SearchResult]:
        def pairs() -> Iterator[tuple[str, str]]:
            for query, ranking in zip(queries, rankings, strict=True):
                for text in documents.texts(ranking.documents):
                    yield query, text

        all_scores = iter(list(replace(self.model._engine, noun="hit").ask(pairs(), self.relevance)))
        found = _Found(documents, rankings)
        for query, ranking in zip(queries, rankings, strict=True):
            scores = list(islice(all_scores, len(ranking.documents)))
            best = [index for index in best_first(scores)[:top_k] if not scores[index].reason]
            hits = []
            for index, document in zip(best, found.documents(ranking.documents[best]), strict=True):
                span = self.relevance.passage(query, document.text, scores[index].window)
                hits.append(_hit(document, scores[index].shown, span))
            reason = scores[0].reason if scores and not hits else None
            yield {"hits": [], "reason": reason} if reason else {"hits": hits}


class _Found:
    """The documents that a batch of queries found. Their fields are read from the source in one pass."""

    def __init__(self, documents: Documents, rankings: Sequence[Ranking]) -> None:
        self._documents = documents
        numbers = sorted({number for ranking in rankings for number in ranking.documents.tolist()})
        self._fields = dict(zip(numbers, documents.fields(np.array(numbers, np.int64)), strict=True))

    def documents(self, numbers: Ints) -> Iterator[StoredDocument]:
        for number, text in zip(numbers.tolist(), self._documents.texts(numbers), strict=True):
            yield StoredDocument(int(self._documents.index["row"][number]), text, json.loads(self._fields[number]))


def _hit(document: StoredDocument, score: float, span: tuple[int, int]) -> Hit:
    start, end = span
    text = document.text[start:end]
    return {
        "row": document.row,
        "text": text,
        "score": score,
        "start": start,
        "end": end,
        "fields": document.fields,
    }


def check_top_k(top_k: int) -> None:
    check_range("--top-k", top_k, 1, MAX_TOP_K)


def checked_texts(given: Any, noun: str) -> list[str]:
    if is_frame(given):
        raise InputError(f"Give the {noun} as a list of strings, or as one column of the data frame.")
    texts = list(listed(given))
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"The {noun} are strings, and one is {repr(text)[:60]}.")
    return texts


def read_documents(given: Any, reading: ReadOptions) -> Documents:
    if beir := BeirFolder.find(given if as_paths(given) else None):
        if reading.text_columns:
            return Documents.of(open_files([beir.corpus], reading), reading)
        note(f"Reading {beir.folder} as a BEIR folder, searching each document's title and text.")
        return Documents.of(beir.documents(reading), reading)
    if paths := as_paths(given):
        return Documents.of(open_files(paths, reading), reading)
    return Documents.of(open_in_memory(given, reading), reading)


def search_encoder(model: LoadedModel, options: TextOptions) -> SearchEncoder:
    if is_cross_encoder(model._bert):
        raise InputError(
            f"{model._bert.name} scores pairs, and gives no vectors that are fit for search. "
            "Search with a sentence encoder, and give this model to --rerank."
        )
    if not is_sentence_encoder(model._bert):
        warn(
            f"{model._bert.name} was not trained as a sentence encoder, so its hits may be poor. "
            "`bertsmith finetune --task similarity` trains one."
        )
    return SearchEncoder(model._bert, options)


def searcher_for(model: LoadedModel, documents: Any, reading: ReadOptions, options: TextOptions) -> Searcher:
    """The model keeps its last one, so that a further search of the same documents reads and hashes nothing."""
    if paths := as_paths(documents):
        with quietly():
            contents: Any = list_files(paths)
    elif is_frame(documents):
        contents = object()  # there is no quick way to tell whether it has changed
    else:
        contents = documents = _as_list(documents)
    if last := model._last_search:
        with suppress(ValueError, TypeError):  # some cells, such as arrays, have no plain equality
            if last[0] == (contents, reading, options) and last[1].is_current():
                return last[1]

    model._last_search = last = None  # frees its vectors and its entries of the cache first
    encoder = search_encoder(model, replace(options, query_only=True))
    read = read_documents(documents, reading)
    searcher = Searcher(model._engine, encoder, read, model._indexer.index(read, encoder))
    model._last_search = ((deepcopy(contents), reading, options), searcher)
    return searcher


def _as_list(documents: Any) -> list[Any]:
    if isinstance(documents, Mapping | bytes) or not isinstance(documents, Iterable):
        raise InputError(f"Give the documents as a path, a data frame or a list, not {repr(documents)[:60]}.")
    return list(listed(documents))


_HIT_KEYS = ("rank", "row", "score", "text")


@dataclass(frozen=True)
class Queries:
    typed: Sequence[str]
    file: InputFile | None

    @staticmethod
    def read(typed: Sequence[str], path: Path | None, reading: ReadOptions) -> "Queries":
        """The other reading options describe the documents, so a file of queries gets only the encoding."""
        if path is None:
            return Queries(typed, None)
        options = ReadOptions(encoding=reading.codec, encoding_errors=reading.encoding_errors)
        files = list_files(path)
        data = open_data_file(path, options) if files == [path] else None
        if not isinstance(data, Table):
            return Queries((), read_inputs(path, options))
        columns = (query_column(data),)
        note(f"Reading {path} as {data.layout}, queries in column {data.title_of(columns[0])}.")
        return Queries((), InputFile(path, Stamp.of(path), data, columns))

    def rows(self, skipped: Counter[str]) -> Iterator[tuple[Row, str]]:
        if self.file:
            return ((row, given["text"]) for row, given in self.file.rows(skipped))
        return ((Row(number, [], {"query": query}), query) for number, query in enumerate(self.typed, 1))

    def check_readable(self, model: LoadedModel) -> None:
        if self.file:
            queries = ([query] for _, query in self.rows(Counter()))
            check_readable(model.tokenizer, queries, str(self.file.path), model._bert.name)

    def plan_output(self, output: Path) -> PredictionFile:
        file = self.file
        table = file.data if file and isinstance(file.data, Table) else None
        rows = (row for row, _ in self.rows(Counter()))
        return replace(PredictionFile.plan(output, file.path if file else None, table, rows), prefix="")


def answer_queries(
    queries: Queries,
    search: Callable[[Iterable[str]], Iterator[SearchResult]],
    field_names: Sequence[str],
    saved: PredictionFile | None,
    show: Callable[[str, SearchResult], None],
) -> None:
    """The saved table has a row for each hit, which repeats its query's row."""
    taken = set(_HIT_KEYS)
    columns = {name: f"hit_{unused_name(name, taken)}" for name in field_names}
    keeps_types = saved is not None and saved.kind.startswith("JSON")

    def cells(rank: int | None, hit: Any) -> dict[str, Any]:
        answer = {f"hit_{key}": rank if key == "rank" else hit.get(key) for key in _HIT_KEYS}
        for name, column in columns.items():
            value = hit.get("fields", {}).get(name)
            answer[column] = value if keeps_types else as_text(value)
        return answer

    def answered() -> Iterator[tuple[Row, dict[str, Any]]]:
        skipped: Counter[str] = Counter()
        asked, kept = tee(queries.rows(skipped))
        for result, (row, query) in zip(search(query for _, query in asked), kept, strict=True):
            show(query, result)
            for rank, hit in enumerate(result["hits"], 1):
                yield row, cells(rank, hit)
            if not result["hits"]:
                yield row, cells(None, {})
        note_skipped(skipped)

    if saved:
        note(f"Saved {counted(saved.write(answered()), 'row')} in {saved.path}, as {saved.kind}.")
        return
    for _ in answered():
        pass
