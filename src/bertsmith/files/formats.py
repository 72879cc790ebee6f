"""Telling what kind of file this is. Corpora often have no extension, so the first lines decide."""

import re
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.files.delimited import SEPARATOR_NAMES, find_separator
from bertsmith.files.lines import content_suffix, read_fragments
from bertsmith.files.options import ReadOptions
from bertsmith.files.prose import WIKI_TAG, Prose
from bertsmith.files.tables import DelimitedTable, JsonTable, Table, first_rows

_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_UNREAD = (".xlsx", ".xls", ".ods", ".parquet", ".pdf", ".doc", ".docx", ".zip", ".tar", ".7z", ".zst")
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
# Not `\t` as LaTeX or a Windows path has it: once in the line, and no other backslash.
_TYPED_TAB = re.compile(r"[^\\\t]+\\t[^\\\t]+")


def open_data_file(path: Path, options: ReadOptions) -> Prose | Table:
    if content_suffix(path) in _UNREAD and not options.format:
        raise InputError(f"{path}: {content_suffix(path)} files are not read. Save it as plain text or as CSV.")
    sample = first_rows((n, line) for n, line in read_fragments(path, options.encoding) if line.strip())
    lines = [line for _, line in sample]
    format = options.format or _infer(path, lines, options)
    typed_tabs = [number for number, line in sample if _TYPED_TAB.fullmatch(line)]
    if format in ("text", "tsv", "pairs") and options.format != "text" and len(typed_tabs) > len(lines) / 2:
        raise InputError(
            f"{path}, line {typed_tabs[0]}: this has a backslash and a t where a tab should be. "
            "Replace each \\t with a real tab to make pairs, or pass --format text."
        )
    if format in ("text", "wiki"):
        return Prose(path, options.encoding, wiki=format == "wiki")
    if format == "jsonl":
        return JsonTable.open(path, options)
    return DelimitedTable.open(path, find_separator(lines) if format == "csv" else "\t", options)


def _infer(path: Path, lines: list[str], options: ReadOptions) -> str:
    by_suffix = _BY_SUFFIX.get(content_suffix(path))
    if not lines:
        return "text"
    if by_suffix == "tsv":
        _check_tabs(path, lines)
    if by_suffix:
        return by_suffix
    if any(map(WIKI_TAG.fullmatch, lines[:3])):
        return "wiki"
    if _JSON_OBJECT.match(lines[0]):
        return "jsonl"
    if 2 * sum("\t" in line.strip() for line in lines) >= len(lines):
        return "tsv"
    return "csv" if options.text_columns or options.header else "text"


def _check_tabs(path: Path, lines: list[str]) -> None:
    if len(lines) < 3 or any("\t" in line for line in lines):
        return
    separator = find_separator(lines)
    if separator in lines[0] and len({line.count(separator) for line in lines}) == 1:
        raise InputError(
            f"{path} has no tabs, and a {SEPARATOR_NAMES[separator]} in every line. Pass --format csv if that "
            "separates its columns, or --format tsv if it is part of the text."
        )
