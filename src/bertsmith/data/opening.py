"""Telling what kind of file this is. Corpora often have no extension, so the first lines decide."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bertsmith.data.files import NOT_TEXT_SUFFIXES
from bertsmith.data.formats.conll import looks_like_conll, read_sentences
from bertsmith.data.formats.delimited import (
    SEPARATOR_NAMES,
    find_dialect,
    find_separator,
    has_separated_names,
    likely_separator,
    read_cells,
)
from bertsmith.data.formats.excel import read_sheet
from bertsmith.data.formats.parquet import read_parquet
from bertsmith.data.formats.prose import WIKI_TAG, Prose
from bertsmith.data.formats.squad import is_squad, questions_in
from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.table import Grid, Objects, Table, first_rows
from bertsmith.data.tables.text_tables import TextTable
from bertsmith.disk.json_files import objects_in, read_document, read_objects
from bertsmith.disk.lines import content_suffix, read_fragments
from bertsmith.errors import InputError
from bertsmith.task_table import LabelKind, label_kind

_BY_SUFFIX = {
    **{f".{format}": format for format in ("csv", "tsv", "jsonl", "parquet")},
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "xlsx"),
    ".ndjson": "jsonl",
}
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_JSON_DOCUMENT = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')
# An object whose first fields hold rows or columns, and not the cells of one row.
_JSON_WRAPPER = re.compile(r'\s*\{\s*(?:"version"\s*:[^,]*,\s*)?"[^"]*"\s*:\s*[\[{]')
# Not `\t` as LaTeX or a Windows path has it: once in the line, and no other backslash but in a last `\n`.
_TYPED_TAB = re.compile(r"[^\\\t]+\\t[^\\\t]+(?:\\n\s*)?")


def open_text_file(path: Path, options: ReadOptions) -> Prose | TextTable:
    data = open_data_file(path, options)
    return data if isinstance(data, Prose) else TextTable.of(path, data, options)


def open_data_file(
    path: Path, options: ReadOptions, task: str | None = "", known: Sequence[str] = ()
) -> Prose | Table:
    """`task` is None for labelled data of any task, and empty for mere text. `known` are headers to look for."""
    suffix, name, encoding = content_suffix(path), str(path), options.encoding
    if suffix in NOT_TEXT_SUFFIXES and not options.format:
        raise InputError(f"{path}: {suffix} files are not read. Save it as plain text or as CSV.")
    wanted = [*options.text_columns, *filter(None, [options.label_column]), *known]
    format = options.format or _BY_SUFFIX.get(suffix)
    if format == "xlsx":
        return Grid.open(name, partial(enumerate, read_sheet(path, options.sheet), 1), None, options.header, wanted)
    if format == "parquet":
        return Objects.open(name, "Parquet", "row", partial(read_parquet, path))

    sample = first_rows(
        (n, line) for n, line in read_fragments(path, encoding, options.encoding_errors) if line.strip()
    )
    lines = [line for _, line in sample]
    format = options.format or _infer(path, sample, options, task)
    typed_tabs = [number for number, line in sample if _TYPED_TAB.fullmatch(line)]
    if format in ("text", "tsv", "pairs") and options.format != "text" and len(typed_tabs) > len(lines) / 2:
        raise InputError(
            f"{path}, line {typed_tabs[0]}: this has a backslash and a t where a tab should be. "
            "Replace each \\t with a real tab to make pairs, or pass --format text."
        )
    if format in ("text", "wiki"):
        return Prose.open(path, options, format == "wiki", lines)
    if format == "jsonl":
        return Objects.open(
            name, "JSON Lines", "line", partial(read_objects, path, encoding, options.encoding_errors)
        )
    if format == "conll":
        return Objects.open(name, "CoNLL", "line", partial(iter, read_sentences(path, options)))
    if format in ("json", "squad"):
        document = read_document(path, encoding, options.encoding_errors)
        if format == "squad" or is_squad(document):
            return Objects.open(name, "SQuAD", "question", partial(enumerate, questions_in(document, path), 1))
        return Objects.open(name, "JSON", "item", partial(enumerate, objects_in(document, path), 1))
    dialect = find_dialect(path, options, find_separator(lines) if format == "csv" else "\t", lines)
    read = partial(read_cells, path, options, dialect)
    return Grid.open(name, read, dialect.separator, options.header, wanted, 2 if format == "pairs" else 1)


def _infer(path: Path, sample: list[tuple[int, str]], options: ReadOptions, task: str | None) -> str:
    suffix, lines = content_suffix(path), [line for _, line in sample]
    by_suffix = _BY_SUFFIX.get(suffix)
    if not lines:
        return "text"
    if (
        label_kind(task) in (None, LabelKind.ENTITIES)
        and by_suffix in (None, "tsv")
        and looks_like_conll(lines, suffix)
    ):
        return "conll"
    tabbed = sum("\t" in line.strip() for line in lines)
    if by_suffix == "tsv" and 2 * tabbed < len(lines) and find_separator(lines) != "\t":
        if has_separated_names(lines):
            return "csv"
        if not any("\t" in line for line in lines):
            _refuse_other_separator(path, lines)
    if by_suffix:
        return by_suffix
    if any(map(WIKI_TAG.fullmatch, lines[:3])):
        return "wiki"
    if suffix == ".json" or _JSON_DOCUMENT.match("".join(lines[:3])):
        first_line = "".join(line for number, line in sample if number == sample[0][0])
        several = sample[-1][0] > sample[0][0]
        one_a_line = first_line.rstrip().endswith("}") if several else not _JSON_WRAPPER.match(first_line)
        return "jsonl" if _JSON_OBJECT.match(first_line) and one_a_line else "json"
    if 2 * tabbed >= len(lines):
        return "tsv"
    return "csv" if options.text_columns or options.header or has_separated_names(lines) else "text"


def _refuse_other_separator(path: Path, lines: list[str]) -> None:
    separator = find_separator(lines)
    as_many_in_each = (
        len(lines) > 2 and separator in lines[0] and len({line.count(separator) for line in lines}) == 1
    )
    if as_many_in_each or likely_separator(lines):
        raise InputError(
            f"{path} has no tabs, and a {SEPARATOR_NAMES[separator]} in its lines. Pass --format csv if that "
            "separates its columns, or --format tsv if it is part of the text."
        )
