"""The queries of `search` from a file, and their hits into one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import Any

from bertsmith.data.inputs import InputFile, read_inputs
from bertsmith.data.opening import open_data_file
from bertsmith.data.options import ReadOptions
from bertsmith.data.predictions import PredictionFile
from bertsmith.data.retrieval.sources import query_column
from bertsmith.data.skipped import note_skipped
from bertsmith.data.tables.cells import as_text
from bertsmith.data.tables.column_names import unused_name
from bertsmith.data.tables.table import Row, Table
from bertsmith.disk.paths import list_files
from bertsmith.disk.stamps import Stamp
from bertsmith.notes import counted, note
from bertsmith.results import SearchResult
from bertsmith.text.readability import check_readable
from bertsmith.workflows.loaded import LoadedModel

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
        options = ReadOptions(encoding=reading.encoding, encoding_errors=reading.encoding_errors)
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
