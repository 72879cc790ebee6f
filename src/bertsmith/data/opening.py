"""Telling what kind of file this is. Corpora often have no extension, so the first lines decide."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

from bertsmith.data.files import NOT_TEXT_SUFFIXES
from bertsmith.data.formats import delimited, folders, label_studio
from bertsmith.data.formats.conll import has_slash_tags, is_conllu, looks_like_conll, read_conll, read_slash_tags
from bertsmith.data.formats.excel import read_sheet
from bertsmith.data.formats.fasttext import is_fasttext, read_fasttext
from bertsmith.data.formats.parquet import parquet_rows_at, read_label_names, read_parquet
from bertsmith.data.formats.prose import WIKI_TAG, Prose
from bertsmith.data.formats.squad import is_squad, questions_in
from bertsmith.data.formats.word_rows import has_a_word_a_row, sentences_of_table
from bertsmith.data.skipped import note_skipped
from bertsmith.data.tables.table import Grid, Objects, Table, first_rows
from bertsmith.errors import InputError
from bertsmith.files.lines import (
    content_suffix,
    first_object,
    objects_in,
    read_document,
    read_fragments,
    read_objects,
)
from bertsmith.labels import ColumnSchema
from bertsmith.options import ReadOptions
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

Sample = list[tuple[int, str]]  # the first lines that are not blank, with their numbers


def open_files_as_one(files: list[Path], options: ReadOptions, labelled: bool) -> Table | None:
    """For the forms in which each file is one row. None if the files are to be read one by one."""
    if options.format not in (None, "text"):
        return None
    skipped: Counter[str] = Counter()
    if folders.is_brat(files):
        table = folders.read_brat(files, options, skipped)
    elif labelled and not folders.has_class_folders(files):
        return None
    elif options.format == "text" or folders.are_plain_texts(files, partial(_is_plain_text, options=options)):
        table = folders.read_text_files(files, options, labelled, skipped)
    else:
        return None
    note_skipped(skipped)
    return table


def _is_plain_text(path: Path, options: ReadOptions) -> bool:
    if content_suffix(path) in _BY_SUFFIX:
        return False
    sample = _first_lines(path, options)
    lines = [line for _, line in sample]
    return _infer(path, sample, options, ColumnSchema()) == "text" and not delimited.likely_separator(lines)


def open_data_file(
    path: Path, options: ReadOptions, schema: ColumnSchema | None = None, labelled: bool = False
) -> Prose | Table:
    """With no `schema`, the file is wanted for its texts alone."""
    data = _open(path, options, schema)
    return data if isinstance(data, Prose) else in_its_own_form(data, options, schema, labelled)


def in_its_own_form(table: Table, options: ReadOptions, schema: ColumnSchema | None, labelled: bool) -> Table:
    """Some tools' tables have other rows than one for each example. Any other table is returned as it is."""
    if table.fields_used is not None:
        return table
    skipped: Counter[str] = Counter()
    if label_studio.is_full_export(table):
        table = label_studio.read_full_export(table, labelled, skipped)
    elif labelled and label_studio.is_flat_export(table):
        table = label_studio.read_flat_export(table, skipped)
    elif _may_have_tags(schema) and has_a_word_a_row(table):
        table = sentences_of_table(table, options, skipped)
    note_skipped(skipped)
    return table


def _may_have_tags(schema: ColumnSchema | None) -> bool:
    return schema is not None and (schema.task is None or label_kind(schema.task) is LabelKind.ENTITIES)


def _first_lines(path: Path, options: ReadOptions) -> Sample:
    fragments = read_fragments(path, options.codec, options.encoding_errors)
    return first_rows((number, line) for number, line in fragments if line.strip())


def _open(path: Path, options: ReadOptions, schema: ColumnSchema | None) -> Prose | Table:
    suffix = content_suffix(path)
    name = str(path)
    if suffix in NOT_TEXT_SUFFIXES and not options.format:
        raise InputError(f"{path}: {suffix} files are not read. Save it as plain text or as CSV.")
    if suffix == ".ann" and schema and not options.format:
        raise InputError(f"{path} holds brat's annotations. Put their text beside it, as {path.stem}.txt.")
    headers = [
        *options.text_columns,
        *filter(None, [options.label_header]),
    ]
    if schema and not schema.width:
        headers += [*schema.texts, *filter(None, [schema.label])]
    format = options.format or _BY_SUFFIX.get(suffix)
    if format == "xlsx":
        return Grid.open(name, partial(enumerate, read_sheet(path, options.sheet_name), 1), None, options, headers)
    if format == "parquet":
        rows = Objects.open(name, "Parquet", "row", partial(read_parquet, path), label_names=read_label_names(path))
        return replace(rows, rows_at=partial(parquet_rows_at, path))

    sample = _first_lines(path, options)
    lines = [line for _, line in sample]
    format = options.format or _infer(path, sample, options, schema)
    if format in ("text", "tsv", "pairs") and options.format != "text":
        _refuse_typed_tabs(path, sample)
    match format:
        case "text" | "wiki":
            return Prose.open(path, options, format == "wiki", lines)
        case "conll":
            return read_conll(path, options)
        case "word/tag":
            return read_slash_tags(path, options)
        case "fasttext":
            return Objects.open(name, "fastText", "line", partial(read_fasttext, path, options), fields_used="")
        case "jsonl":
            read = partial(read_objects, path, options.codec, options.encoding_errors)
            return replace(Objects.open(name, "JSON Lines", "line", read), parse_row=first_object)
        case "json" | "squad":
            document = read_document(path, options.codec, options.encoding_errors)
            if format == "squad" or is_squad(document):
                return Objects.open(name, "SQuAD", "question", partial(enumerate, questions_in(document, path), 1))
            return Objects.open(name, "JSON", "item", partial(enumerate, objects_in(document, path), 1))
    if delimited.has_toutiao_separators(lines, options):
        separator = delimited.TOUTIAO_SEPARATOR
    else:
        separator = delimited.find_separator(lines) if format == "csv" else "\t"
    dialect = delimited.find_dialect(path, options, separator, lines)
    grid = Grid.open(name, partial(delimited.read_cells, path, options, dialect), separator, options, headers)
    return replace(grid, parse_row=partial(delimited.first_cells, dialect))


def _infer(path: Path, sample: Sample, options: ReadOptions, schema: ColumnSchema | None) -> str:
    suffix = content_suffix(path)
    by_suffix = _BY_SUFFIX.get(suffix)
    lines = [line for _, line in sample]
    if not lines:
        return "text"
    if by_suffix not in (None, "tsv"):
        return by_suffix
    if by_suffix is None and any(map(WIKI_TAG.fullmatch, lines[:3])):
        return "wiki"
    if by_suffix is None and (suffix == ".json" or _JSON_DOCUMENT.match("".join(lines[:3]))):
        return "jsonl" if _has_an_object_a_line(sample) else "json"
    if is_fasttext(lines):
        return "fasttext"
    if is_conllu(lines):
        return "conll"
    if delimited.has_toutiao_separators(lines, options):
        return "tsv"
    if _may_have_tags(schema) and looks_like_conll(sample, suffix):
        return "conll"
    if _may_have_tags(schema) and has_slash_tags(lines):
        return "word/tag"

    if 2 * sum("\t" in line.strip() for line in lines) >= len(lines):
        return "tsv"
    if by_suffix == "tsv":
        return _tsv_or_csv(path, lines)
    return "csv" if options.text_columns or options.header or delimited.has_separated_names(lines) else "text"


def _has_an_object_a_line(sample: Sample) -> bool:
    first_number = sample[0][0]
    first_line = "".join(fragment for number, fragment in sample if number == first_number)
    if not _JSON_OBJECT.match(first_line):
        return False
    if sample[-1][0] == first_number:
        return not _JSON_WRAPPER.match(first_line)
    return first_line.rstrip().endswith("}")


def _tsv_or_csv(path: Path, lines: list[str]) -> str:
    """For a `.tsv` file with few tabs or none."""
    separator = delimited.find_separator(lines)
    if separator == "\t":
        return "tsv"
    if delimited.has_separated_names(lines):
        return "csv"
    counts = {line.count(separator) for line in lines}
    as_many_in_each = len(lines) > 2 and len(counts) == 1 and 0 not in counts
    if not any("\t" in line for line in lines) and (as_many_in_each or delimited.likely_separator(lines)):
        raise InputError(
            f"{path} has no tabs, and a {delimited.SEPARATOR_NAMES[separator]} in its lines. Pass --format csv if "
            "that separates its columns, or --format tsv if it is part of the text."
        )
    return "tsv"


def _refuse_typed_tabs(path: Path, sample: Sample) -> None:
    numbers = [number for number, line in sample if _TYPED_TAB.fullmatch(line)]
    if len(numbers) > len(sample) / 2:
        raise InputError(
            f"{path}, line {numbers[0]}: this has a backslash and a t where a tab should be. "
            "Replace each \\t with a real tab to make pairs, or pass --format text."
        )
