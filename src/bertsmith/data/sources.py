"""A corpus as a stream of paragraphs and pairs, from files or from memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.formats.prose import Prose
from bertsmith.data.frames import Frame, files_or_rows, is_frame, table_in_memory
from bertsmith.data.opening import open_text_file
from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.text_tables import TextTable
from bertsmith.disk.paths import AnyPath, hash_files, hash_values, list_files
from bertsmith.disk.stamps import Stamp
from bertsmith.errors import InputError
from bertsmith.notes import caveat, counted, note, warn

Paths = AnyPath | Iterable[AnyPath]
Texts = Iterable[str | Sequence[str] | Mapping[str, Any]] | Frame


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
    fingerprint: str  # changes with the contents and with how they are read, not with a file's name
    parts: Sequence[Prose | TextTable | InMemory]
    stamps: Sequence[Stamp] = ()  # of each part's file, from before it was hashed

    def passages(self, skipped: Counter[str]) -> Iterator[Passage]:
        """Counts in `skipped`, by reason, whatever it leaves out."""
        for index, part in enumerate(self.parts):
            empty = True
            with self.stamps[index].unchanged() if self.stamps else nullcontext():
                for passage in _passages(part, skipped):
                    empty = False
                    yield passage
            skipped["files with no text"] += empty


def _passages(part: Prose | TextTable | InMemory, skipped: Counter[str]) -> Iterator[Passage]:
    if isinstance(part, Prose):
        yield from (Passage(*paragraph) for paragraph in part.paragraphs())
        return
    for cells in part.rows(skipped):
        if not all(map(str.strip, cells)):
            skipped["rows with an empty text"] += 1
        elif len(cells) == 2:
            yield Passage(cells[0], True, cells[1])
        else:
            paragraphs = filter(str.strip, cells[0].split("\n"))
            yield from (Passage(paragraph, index == 0) for index, paragraph in enumerate(paragraphs))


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
        note(f"Reading {table.name} as {columns.description}.")
        rows = list(columns.rows(Counter()))
        return Source(table.name, hash_values(rows), [InMemory(rows)])
    if texts is not None:
        rows = [text_and_pair(text) for text in listed(texts)]
        return Source("the given texts", hash_values(rows), [InMemory(rows)])
    files = list_files([] if paths is None else paths)
    if not files:
        raise InputError("Give at least one file.")
    files = _without(files, valid) if valid else files
    stamps = [Stamp.of(path) for path in files]
    parts = [open_text_file(path, options) for path in files]
    by_description = defaultdict(list)
    for part in parts:
        by_description[part.description].append(str(part.path))
    for description, names in by_description.items():
        note(f"Reading {_some(names)} as {description}.")
    fingerprint = hash_values(hash_files(files), [part.description for part in parts], options.encoding)
    for stamp in stamps:
        stamp.check()
    return Source(_some(list(map(str, files))), fingerprint, parts, stamps)


def _without(files: list[Path], valid: Source) -> list[Path]:
    held_out = {part.path.resolve() for part in valid.parts if not isinstance(part, InMemory)}
    kept = [path for path in files if path.resolve() not in held_out]
    if not kept:
        caveat("--valid is the training text itself, so the metrics show memory.")
    elif len(kept) < len(files):
        warn(f"Left {counted(len(files) - len(kept), 'file')} of --valid out of the training text.")
    return kept or files


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def is_one(texts: object) -> bool:
    return isinstance(texts, str | Mapping)


def listed(texts: Any) -> Iterable[Any]:
    """One text or many, as many."""
    if not isinstance(texts, Iterable):
        raise InputError(f"Give a string, a dict of text and pair, or a list of them, not {repr(texts)[:60]}.")
    return [texts] if is_one(texts) else texts


def text_and_pair(text: object) -> list[str]:
    """One string for a text, and two for a pair."""
    if isinstance(text, Mapping):
        pair = pair_of(text)
        sides: list[Any] = [text.get("text")] if pair is None else [text.get("text"), pair]
    else:
        sides = list(text) if isinstance(text, Sequence) and not is_one(text) and len(text) == 2 else [text]
    if all(isinstance(side, str) for side in sides):
        return sides
    raise InputError(
        f"A text is a string, two strings, or a dict with a string for text and for pair, not {repr(text)[:60]}."
    )


def pair_of(given: Mapping[str, Any]) -> Any:
    """`text_pair` is what `transformers` calls it."""
    pair, text_pair = given.get("pair"), given.get("text_pair")
    return text_pair if pair is None else pair


def note_skipped(skipped: Mapping[str, int]) -> None:
    if counts := [f"{reason}: {count:,}" for reason, count in skipped.items() if count]:
        warn(f"Skipped {'; '.join(counts)}.")
