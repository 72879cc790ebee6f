"""bertsmith's own file readers, which are private, for the benchmarks that need the rows themselves."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bertsmith.data.dataset import read_dataset
from bertsmith.data.texts import open_source
from bertsmith.labels import ColumnSchema, Dataset
from bertsmith.options import ReadOptions


def read_labelled(path: Path, task: str | None = None) -> Dataset:
    return read_dataset(path, None, ReadOptions(), ColumnSchema(task))


def read_corpus(path: Path) -> Iterator[str]:
    """Yields the text of each paragraph or row."""
    for passage in open_source(path, None, ReadOptions()).passages(Counter()):
        yield passage.text
