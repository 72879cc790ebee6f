"""Reading texts without labels: the inputs of `predict` and `embed`, a corpus to pre-train on, and a dictionary."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.examples import texts_of
from bertsmith.data.files import data_files, files_or_rows, numbered_lines, summarize_paths
from bertsmith.data.formats.prose import WIKI_TAG, Prose, split_paragraphs
from bertsmith.data.opening import open_data_file, open_files_as_one, table_in_memory
from bertsmith.data.roles import Roles, find_roles
from bertsmith.data.table import Row, Table
from bertsmith.errors import InputError
from bertsmith.files.lines import content_suffix
from bertsmith.files.paths import Stamp, hash_files, hash_values, register_inputs, user_path
from bertsmith.inputs import as_iterable, is_frame, text_and_pair
from bertsmith.labels import NO_SCHEMA, ColumnSchema
from bertsmith.notes import Counts, Event, counted, note, option, warn, warn_counts
from bertsmith.options import AnyPath, Frame, Paths, ReadOptions, Texts

_WIKI_TAGS = Event("wiki_tag", "Skipped {counted}.", "<doc> tag")
_EMPTY_FILES = Event("empty_file", "Skipped {counted} with no text.", "file")
_EMPTY_TEXTS = Event("empty_text", "Skipped {counted} with an empty text.", "row")

# A table of up to so many rows and characters is read once. A larger one is streamed, and its first rows decide.
_HELD_IN_MEMORY = (100_000, 2**24)
_ONE_COLUMN = Roles(None, [[0]])
_MAX_TERMS = 2_000_000
_MAX_TERM_LENGTH = 200
# jieba's lines go on with a frequency and a part of speech. In English those could be the term's own words.
_JIEBA_LINE = re.compile(r"(\S*[\u3400-\u9fff]\S*)(?:\s+\d+)?(?:\s+[a-z]{1,4})?")
# A comma alone ends no term: 1,2,3-triazole has two.
_TERM_END = re.compile(r"\t|[,;，]\s*(?:\d+(?:[,;，]\s*[a-z]{1,4})?)?[,;，]{0,50}$")


@dataclass(frozen=True)
class InputFile:
    """A file or data frame that is read lazily, with one input in each line of plain text or row of a table."""

    path: Path
    stamp: Stamp | None  # None for a data frame
    data: Prose | Table
    roles: Roles = _ONE_COLUMN

    @property
    def description(self) -> str:
        return self.roles.describe(self.data) if isinstance(self.data, Table) else "one text a line"

    def rows(self, counts: Counts) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Yields each row with the input that it holds, and counts the skipped ones."""
        with self.stamp.unchanged() if self.stamp else nullcontext():
            if isinstance(self.data, Table):
                for row in self.data.rows(counts, self.roles.texts):
                    yield row, _as_input(texts_of(self.data, row, self.roles))
                return
            for number, line in numbered_lines(self.path, self.data.options):
                if self.data.wiki and WIKI_TAG.fullmatch(line):
                    counts[_WIKI_TAGS] += 1
                else:
                    text = line.removesuffix("\n")
                    yield Row(number, [text]), {"text": text}

    def quietly(self) -> Iterator[dict[str, Any]]:
        """The inputs, with no warning of skipped rows. For a look ahead."""
        return (given for _, given in self.rows(Counts()))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        counts = Counts()
        yield from (given for _, given in self.rows(counts))
        warn_counts(counts)


def _as_input(texts: Sequence[str]) -> dict[str, Any]:
    if len(texts) > 2:
        return {"text": texts[0], "choices": list(texts[1:])}
    return dict(zip(("text", "pair"), texts, strict=False))


def read_inputs(path: Path, options: ReadOptions, schema: ColumnSchema = NO_SCHEMA) -> InputFile:
    """Opens the file at once, so that a mistake shows early."""
    files = data_files(path)
    if len(files) > 1 or path.is_dir():
        table = open_files_as_one(files, options, labelled=False)
        if table is None:
            raise InputError(
                f"Give one file, or a folder of plain texts. {path} has {counted(len(files), 'file')}."
            )
        return _table_inputs(path, None, table, options, schema)

    (file,) = files
    stamp = Stamp.of(file)
    data = open_data_file(file, options, schema)
    if isinstance(data, Table):
        return _table_inputs(file, stamp, data, options, schema)
    note(f"Reading {file} as one text a line.")
    return InputFile(file, stamp, data)


def read_frame_inputs(frame: Any, options: ReadOptions, schema: ColumnSchema) -> InputFile:
    table = table_in_memory(frame)
    return _table_inputs(Path(table.name), None, table, options, schema)


def open_inputs(inputs: Any, options: ReadOptions, schema: ColumnSchema) -> InputFile:
    """Opens a path or a data frame."""
    if isinstance(inputs, os.PathLike):
        return read_inputs(user_path(inputs), options, schema)
    return read_frame_inputs(inputs, options, schema)


def _table_inputs(
    path: Path, stamp: Stamp | None, table: Table, options: ReadOptions, schema: ColumnSchema
) -> InputFile:
    table = table.loaded(_HELD_IN_MEMORY)
    roles = _text_roles(table, options, schema)
    note(f"Reading {path} as {roles.describe(table)}.")
    return InputFile(path, stamp, table, roles)


def _text_roles(table: Table, options: ReadOptions, schema: ColumnSchema) -> Roles:
    return find_roles(table, options, schema, labelled=False) if table.sample else _ONE_COLUMN


class Passage(NamedTuple):
    """A paragraph, or with `pair` a whole document of two sentences."""

    text: str
    opens_document: bool
    pair: str | None = None


@dataclass(frozen=True)
class Source:
    """A corpus, as files or as texts in memory."""

    name: str
    fingerprint: str  # of the files' bytes and the reading options
    files: Sequence[InputFile] = ()
    in_memory: Sequence[list[str]] = ()  # texts and pairs

    @property
    def stamps(self) -> list[Stamp]:
        return [file.stamp for file in self.files if file.stamp]

    def passages(self, counts: Counts) -> Iterator[Passage]:
        """Streams the corpus, and counts what it skips."""
        for texts in self.in_memory:
            yield from _row_passages(texts, counts)
        for file, stamp in zip(self.files, self.stamps, strict=True):
            is_empty = True
            with stamp.unchanged():
                for passage in _file_passages(file, counts):
                    is_empty = False
                    yield passage
            counts[_EMPTY_FILES] += is_empty


def _file_passages(file: InputFile, counts: Counts) -> Iterator[Passage]:
    if isinstance(file.data, Prose):
        for paragraph, opens_document in file.data.paragraphs(counts):
            yield Passage(paragraph, opens_document)
    else:
        for row in file.data.rows(counts, file.roles.texts):
            yield from _row_passages(list(texts_of(file.data, row, file.roles)), counts)


def _row_passages(texts: list[str], counts: Counts) -> Iterator[Passage]:
    if not all(map(str.strip, texts)):
        counts[_EMPTY_TEXTS] += 1
    elif len(texts) == 2:
        yield Passage(texts[0], True, texts[1])
    else:
        for index, paragraph in enumerate(split_paragraphs(texts[0], counts)):
            yield Passage(paragraph, index == 0)


def open_source(
    corpus: Paths | Frame | None, texts: Texts | None, options: ReadOptions, valid: Source | None = None
) -> Source:
    """Reads the start of every file, so that most mistakes show early. The files of `valid` are left out."""
    if (corpus is None) == (texts is None):
        raise InputError("Give either files or texts=, and not both.")
    paths, texts = files_or_rows(corpus) if texts is None else (None, texts)
    if texts is not None:
        frame = read_frame_inputs(texts, options, NO_SCHEMA) if is_frame(texts) else None
        frame = frame and replace(frame, roles=_without_titles(frame.roles, options))
        rows = list(map(text_and_pair, frame.quietly() if frame else as_iterable(texts)))
        return Source(str(frame.path) if frame else "the given texts", hash_values(rows), in_memory=rows)

    paths = data_files([] if paths is None else paths)
    if valid:
        paths = _without_validation_files(paths, valid)
    files = _open_corpus_files(paths, options)
    fingerprint = hash_values(hash_files(paths), list(map(content_suffix, paths)), options.explicit())
    source = Source(summarize_paths(paths), fingerprint, files)
    for stamp in source.stamps:
        stamp.check()
    return source


def _open_corpus_files(paths: list[Path], options: ReadOptions) -> list[InputFile]:
    """Reports each way of reading once, however many files are read that way."""
    files = []
    by_description: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        stamp = Stamp.of(path)
        data = open_data_file(path, options)
        if isinstance(data, Prose):
            files.append(InputFile(path, stamp, data))
            by_description[data.description].append(path)
            continue
        roles = _without_titles(_text_roles(data, options, NO_SCHEMA), options)
        files.append(InputFile(path, stamp, data, roles))
        by_description[roles.describe(data)].append(path)
    for description, alike in by_description.items():
        note(f"Reading {summarize_paths(alike)} as {description}.")
    return files


def _without_titles(roles: Roles, options: ReadOptions) -> Roles:
    """A title is no sentence of its document."""
    return roles if options.text_columns else roles._replace(segments=[own[-1:] for own in roles.segments])


def _without_validation_files(paths: list[Path], valid: Source) -> list[Path]:
    held_out = {file.path.resolve() for file in valid.files}
    kept = [path for path in paths if path.resolve() not in held_out]
    if not kept:
        raise InputError(
            f"{option('valid')} is the training text itself. Give other text, or a fraction such as 0.05."
        )
    if len(kept) < len(paths):
        warn(f"Left {counted(len(paths) - len(kept), 'file')} of {option('valid')} out of the training text.")
    return kept


def read_terms(given: AnyPath, options: ReadOptions) -> list[str]:
    """Reads a dictionary with one term on each line."""
    path = user_path(given)
    register_inputs([path])
    terms: set[str] = set()
    for number, line in numbered_lines(path, options):
        term = _TERM_END.split(line.strip(), maxsplit=1)[0].strip().strip('"')
        if len(term) > _MAX_TERM_LENGTH:
            raise InputError(
                f"{path}, line {number}: a term may have up to {_MAX_TERM_LENGTH} characters. Put one on each line."
            )
        if jieba_entry := _JIEBA_LINE.fullmatch(term):
            term = jieba_entry[1]
        if term:
            terms.add(term)
        if len(terms) > _MAX_TERMS:
            raise InputError(f"{path} has over {_MAX_TERMS:,} terms, which is the limit.")
    if not terms:
        raise InputError(f"The dictionary {path} is empty. Put one term on each line.")
    return sorted(terms)
