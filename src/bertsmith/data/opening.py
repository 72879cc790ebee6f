"""Opening a file or a data frame. Corpora often have no suffix, so a file's first lines decide its format."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.cells import first_rows, fraction, sample_evenly, to_builtin
from bertsmith.data.files import BINARY_SUFFIXES
from bertsmith.data.formats import (
    ai2,
    brat,
    conll,
    conllu,
    delimited,
    excel,
    glue,
    html,
    json_files,
    label_studio,
    labelled_lines,
    parquet,
    partitions,
    prodigy,
    slash_tags,
    spacy_cats,
    text_files,
)
from bertsmith.data.formats.prose import MARKUP_SUFFIXES, WIKI_TAG, Prose
from bertsmith.data.headers import header_key
from bertsmith.data.questions import ask, quoted
from bertsmith.data.table import Grid, Records, Table
from bertsmith.errors import InputError
from bertsmith.files.lines import content_suffix, read_fragments
from bertsmith.inputs import frame_columns, is_frame
from bertsmith.labels import NO_SCHEMA, ColumnSchema
from bertsmith.notes import option
from bertsmith.options import ReadOptions
from bertsmith.task_table import LabelKind, label_kind

_FORMAT_BY_SUFFIX = {
    **{f".{format}": format for format in ("csv", "jsonl", "parquet")},
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "xlsx"),
    ".ndjson": "jsonl",
}
_TEXT_FORMATS = (None, "text", "html")
_READERS: dict[str, Callable[[Path, ReadOptions], Table]] = {
    "jsonl": json_files.read_lines,
    "json": json_files.read_document,
    "squad": json_files.read_document,
    "conll": conll.read,
    "conllu": conllu.read,
    "word/tag": slash_tags.read,
    "fasttext": partial(labelled_lines.read, labelled_lines.FASTTEXT),
    "leading labels": partial(labelled_lines.read, labelled_lines.LEADING),
}
# Formats that come as a table. Each returns None unless it sees its sign.
_EXPORTS = (label_studio.read, prodigy.read, spacy_cats.read, ai2.read, glue.read)
# Not `\t` as in LaTeX or a Windows path: once in the line, and with no other backslash but a final `\n`.
_TYPED_TAB = re.compile(r"[^\\\t]+\\t[^\\\t]+(?:\\n\s*)?")

Sample = list[tuple[int, str]]  # the first lines that are not blank, with their numbers


def open_data_file(
    path: Path, options: ReadOptions, schema: ColumnSchema = NO_SCHEMA, labelled: bool = False
) -> Prose | Table:
    """A `labelled` table is read whole. Of any other, only the start is read."""
    options = options if labelled else replace(options, label_column=options.label_column or "")
    data = _open(path, options, schema, labelled)
    return data if isinstance(data, Prose) else read_export(data, options, schema, labelled)


def open_files_as_one(files: list[Path], options: ReadOptions, labelled: bool) -> Table | None:
    """Opens the formats that take several files. None if the files are to be read one by one."""
    if table := open_linked_files(files, options):
        return table
    if (text_files.has_class_folders(files) or not labelled) and are_texts(files, options):
        return text_files.read(files, options, labelled)
    return None


def open_linked_files(files: list[Path], options: ReadOptions) -> Table | None:
    """Opens the parts of one table, or texts with their annotations."""
    if table := partitions.read(files, partial(open_table, options=options)):
        return table
    return brat.read(files, options) if options.format in _TEXT_FORMATS else None


def are_texts(files: list[Path], options: ReadOptions) -> bool:
    """Whether these are mostly plain texts or web pages, and not tables."""
    if options.format:
        return options.format in _TEXT_FORMATS
    return fraction(_is_plain_text(path, options) for path in sample_evenly(files, 25)) > 0.5


def open_table(path: Path, options: ReadOptions, schema: ColumnSchema = NO_SCHEMA, labelled: bool = False) -> Table:
    data = open_data_file(path, options, schema, labelled)
    if isinstance(data, Prose):
        remedy = f"Put a tab between each text and its label, or pass {option('format', 'csv')} if it has commas."
        raise InputError(f"{path} is read as plain text, which has no column of labels. {remedy}")
    return data


def read_export(table: Table, options: ReadOptions, schema: ColumnSchema, labelled: bool) -> Table:
    """Gives a row for each example, where the table has one for each word or annotation."""
    table = table.loaded() if labelled else table
    if table.fields_used is not None or not table.sample or options.label_header == "answer":
        return table
    exported = next(filter(None, (read(table, labelled) for read in _EXPORTS)), None)
    return exported or (_may_have_tags(schema) and conll.read_table(table, options)) or table


def _open(path: Path, options: ReadOptions, schema: ColumnSchema, labelled: bool) -> Prose | Table:
    suffix = content_suffix(path)
    if suffix in BINARY_SUFFIXES and not options.format:
        raise InputError(f"{path}: {suffix} files are not read. Save it as plain text or as CSV.")
    if suffix == ".ann" and labelled and not options.format:
        raise InputError(f"{path} holds brat's annotations. Put their text beside it, as {path.stem}.txt.")
    wanted = [*options.text_columns, *filter(None, [options.label_header])]
    if not schema.width:
        wanted += [*schema.texts, *filter(None, [schema.label])]
    format = options.format or _FORMAT_BY_SUFFIX.get(suffix)
    if format == "xlsx":
        cells = excel.read_sheet(path, options.sheet_name)
        return Grid.open(str(path), partial(enumerate, cells, 1), None, options, wanted)
    if format == "parquet":
        return parquet.read(path)

    sample = _first_lines(path, options)
    lines = [line for _, line in sample]
    format = (format if lines else options.format) or _detect_format(path, sample, options, schema)
    if format == "conll" and conllu.matches(lines):
        format = "conllu"
    if format in ("text", "tsv", "pairs") and options.format != "text":
        _refuse_typed_tabs(path, sample)
    if format == "text" and not options.format:
        format = _text_or_csv(path, lines, schema, labelled)
    if format in ("text", "paragraphs", "wiki"):
        return Prose(path, options, format == "wiki")
    if format == "html":
        return replace(text_files.read([path], options, labelled=False), name=str(path), kind="HTML")
    if format in _READERS:
        return _READERS[format](path, options)
    dialect = delimited.find_dialect(path, options, format, lines)
    grid = Grid.open(
        str(path), partial(delimited.read_cells, path, options, dialect), dialect.separator, options, wanted
    )
    return replace(grid, parse_row=partial(delimited.parse_first_row, dialect))


def _first_lines(path: Path, options: ReadOptions) -> Sample:
    fragments = read_fragments(path, options.codec, options.encoding_errors)
    return first_rows((number, line) for number, line in fragments if line.strip())


def _detect_format(path: Path, sample: Sample, options: ReadOptions, schema: ColumnSchema) -> str:
    suffix = content_suffix(path)
    lines = [line for _, line in sample]
    if not lines:
        return "text"
    if any(map(WIKI_TAG.fullmatch, lines[:3])):
        return "wiki"
    if html.matches(path, lines[0], options):
        return "html"
    if suffix == ".json" or json_files.START.match("".join(lines[:3])):
        return "jsonl" if json_files.has_an_object_a_line(sample) else "json"
    if labelled_lines.is_fasttext(lines):
        return "fasttext"
    if conllu.matches(lines) or (_may_have_tags(schema) and conll.matches(sample, suffix)):
        return "conll"
    if _may_have_tags(schema) and slash_tags.matches(lines):
        return "word/tag"
    has_tabs = fraction("\t" in line.strip() for line in lines) >= 0.5
    if has_tabs or delimited.has_toutiao_separators(lines, options):
        return "tsv"
    if delimited.has_csv_header(lines):
        return "csv"
    if suffix == ".tsv" and not delimited.likely_separator(lines):
        return "tsv"
    return "csv" if options.text_columns or options.header else "text"


def _text_or_csv(path: Path, lines: list[str], schema: ColumnSchema, labelled: bool) -> str:
    """The format of a file that shows no sign of one. With labels, it cannot be plain text."""
    if labelled and label_kind(schema.task) is LabelKind.ENTITIES:
        return "conll"
    if labelled and labelled_lines.has_leading_labels(lines):
        return "leading labels"
    separator = delimited.likely_separator(lines)
    if separator and not labelled:
        readings = [
            (f"the columns {quoted(*lines[-1].strip().split(separator)[:4])}", {"format": "csv"}),
            (f"the text {quoted(lines[-1].strip())}", {"format": "text"}),
        ]
        raise ask(str(path), f"does the {delimited.SEPARATOR_NAMES[separator]} separate columns?", readings)
    return "csv" if separator else "text"


def _may_have_tags(schema: ColumnSchema) -> bool:
    return schema.task is None or label_kind(schema.task) is LabelKind.ENTITIES


def may_be_text(path: Path) -> bool:
    """By its name alone."""
    return content_suffix(path) not in _FORMAT_BY_SUFFIX and content_suffix(path) not in BINARY_SUFFIXES


def _is_plain_text(path: Path, options: ReadOptions) -> bool:
    if not may_be_text(path):
        return False
    if content_suffix(path) in MARKUP_SUFFIXES and not options.text_columns:
        return True
    sample = _first_lines(path, options)
    format = _detect_format(path, sample, options, NO_SCHEMA)
    return format == "html" or (format == "text" and not delimited.likely_separator([line for _, line in sample]))


def _refuse_typed_tabs(path: Path, sample: Sample) -> None:
    numbers = [number for number, line in sample if _TYPED_TAB.fullmatch(line)]
    if len(numbers) > len(sample) / 2:
        raise InputError(
            f"{path}, line {numbers[0]}: this has a backslash and a t where a tab should be. "
            f"Replace each \\t with a real tab to make pairs, or pass {option('format', 'text')}."
        )


def table_in_memory(rows: Any) -> Table:
    """Opens a data frame, an array, or a list of dicts or tuples."""
    if is_frame(rows):
        given = list(map(to_builtin, _frame_records(rows)))
        features = rows.features if hasattr(type(rows), "features") else {}  # of a Hugging Face dataset
        names = {header_key(column): parquet.class_names(feature) for column, feature in features.items()}
        return Records.open("the data frame", "objects", "row", partial(enumerate, given, 1), label_names=names)

    given = list(map(to_builtin, rows)) if isinstance(rows, Iterable) else [rows]
    if all(isinstance(row, dict) for row in given):
        return Records.open("rows=", "objects", "row", partial(enumerate, given, 1))
    if all(isinstance(row, list) for row in given):
        grid = Grid.open("rows=", partial(enumerate, given, 1), None, ReadOptions(header=False))
        return replace(grid, kind="tuples")
    raise InputError('rows= takes a list of dicts, such as {"text": "Fine.", "label": "good"}, or a data frame.')


def _frame_records(frame: Any) -> Iterable[Any]:
    if isinstance(frame, Mapping):
        raise InputError(f"Give one of the splits {', '.join(map(str, frame))}, and not all of them.")
    if hasattr(type(frame), "collect"):  # polars' lazy frames, and Spark's
        raise InputError("This data frame has not been computed yet. Give the result of its collect().")
    names = list(frame_columns(frame))
    if repeated := [str(name) for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The data frame has more than one column named {repeated[0]!r}. Rename or drop one.")
    if hasattr(type(frame), "to_dicts"):  # polars
        return frame.to_dicts()
    if hasattr(type(frame), "to_pylist"):  # pyarrow
        return frame.to_pylist()
    if isinstance(frame, np.ndarray):
        return (dict(zip(names, row, strict=True)) for row in frame.tolist())
    if hasattr(type(frame), "column_names"):  # a dataset, whose rows may be formatted as tensors or frames
        return frame.with_format(None)
    return frame.to_dict("records")
