"""A corpus as a stream of paragraphs and pairs, from files or from memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bertsmith.data.files import data_files, some_of
from bertsmith.data.formats.prose import SAMPLE_LINES, Prose, unwrapped, wrap_width
from bertsmith.data.frames import files_or_rows, table_in_memory
from bertsmith.data.opening import open_data_file
from bertsmith.data.tables.text_tables import TextTable
from bertsmith.errors import InputError
from bertsmith.files.lines import content_suffix
from bertsmith.files.paths import Stamp, hash_files, hash_values
from bertsmith.inputs import as_iterable, is_frame
from bertsmith.inputs import is_one as is_one
from bertsmith.inputs import text_and_pair as text_and_pair
from bertsmith.notes import counted, note, warn
from bertsmith.options import Frame, ReadOptions, Texts
from bertsmith.options import Paths as Paths


class Passage(NamedTuple):
    """A paragraph, or with `pair` a whole document of two sentences."""

    text: str
    opens_document: bool
    pair: str | None = None


@dataclass(frozen=True)
class InMemory:
    texts: list[list[str]]

    def rows(self, skipped: Counter[str]) -> Iterator[list[str]]:
        return iter(self.texts)


@dataclass(frozen=True)
class Source:
    name: str
    fingerprint: str  # of the files' bytes and the reading options
    parts: Sequence[Prose | TextTable | InMemory]
    options: ReadOptions
    stamps: Sequence[Stamp] = ()  # of each part's file, from before it was hashed

    def passages(self, skipped: Counter[str]) -> Iterator[Passage]:
        """Counts in `skipped`, by reason, whatever it leaves out."""
        for index, part in enumerate(self.parts):
            empty = True
            with self.stamps[index].unchanged() if self.stamps else nullcontext():
                for passage in self._passages_of(part, skipped):
                    empty = False
                    yield passage
            skipped["files with no text"] += empty

    def _passages_of(self, part: Prose | TextTable | InMemory, skipped: Counter[str]) -> Iterator[Passage]:
        if isinstance(part, Prose):
            for paragraph, opens_document in part.paragraphs(skipped):
                yield Passage(paragraph, opens_document)
            return
        for cells in part.rows(skipped):
            if not all(map(str.strip, cells)):
                skipped["rows with an empty text"] += 1
            elif len(cells) == 2:
                yield Passage(cells[0], True, cells[1])
            else:
                for index, paragraph in enumerate(self._paragraphs_in(cells[0], skipped)):
                    yield Passage(paragraph, index == 0)

    def _paragraphs_in(self, document: str, remarks: Counter[str]) -> Iterable[str]:
        lines = document.split("\n")
        width = wrap_width(lines[:SAMPLE_LINES])
        return filter(str.strip, unwrapped(lines, width, remarks) if width else lines)


def open_source(
    corpus: Paths | Frame | None, texts: Texts | None, options: ReadOptions, valid: Source | None = None
) -> Source:
    """Looks at the start of every file, so that most mistakes show early. The files of `valid` are left out."""
    if (corpus is None) == (texts is None):
        raise InputError("Give either files or texts=, and not both.")
    paths, texts = files_or_rows(corpus) if texts is None else (None, texts)
    if is_frame(texts):
        table = table_in_memory(texts)
        columns = TextTable.of(Path(table.name), table, options)
        _describe([columns])
        rows = list(columns.rows(Counter()))
        return Source(table.name, hash_values(rows), [InMemory(rows)], options)
    if texts is not None:
        rows = [text_and_pair(text) for text in listed(texts)]
        return Source("the given texts", hash_values(rows), [InMemory(rows)], options)

    files = data_files([] if paths is None else paths)
    if valid:
        files = _without(files, valid)
    stamps = [Stamp.of(path) for path in files]
    parts = [_open_text_file(path, options) for path in files]
    _describe(parts)
    fingerprint = hash_values(hash_files(files), list(map(content_suffix, files)), options.explicit())
    for stamp in stamps:
        stamp.check()
    return Source(some_of(list(map(str, files))), fingerprint, parts, options, stamps)


def _open_text_file(path: Path, options: ReadOptions) -> Prose | TextTable:
    data = open_data_file(path, options)
    return data if isinstance(data, Prose) else TextTable.of(path, data, options)


def _describe(parts: Sequence[Prose | TextTable]) -> None:
    """Says each thing once, however many files it is true of."""
    by_description = defaultdict(list)
    by_doubt = defaultdict(list)
    for part in parts:
        by_description[part.description].append(str(part.path))
        for doubt in part.doubts:
            by_doubt[doubt].append(str(part.path))
    for description, names in by_description.items():
        note(f"Reading {some_of(names)} as {description}.")
    for doubt, names in by_doubt.items():
        warn(doubt.replace("{}", some_of(names), 1))


def _without(files: list[Path], valid: Source) -> list[Path]:
    held_out = {part.path.resolve() for part in valid.parts if not isinstance(part, InMemory)}
    kept = [path for path in files if path.resolve() not in held_out]
    if not kept:
        raise InputError("--valid is the training text itself. Give it other text, or a share such as 0.05.")
    if len(kept) < len(files):
        warn(f"Left {counted(len(files) - len(kept), 'file')} of --valid out of the training text.")
    return kept


listed = as_iterable
