"""Opening a file or a data frame. Corpora often have no suffix, so a file's first lines decide its format."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.cells import first_rows, fraction, sample_evenly, to_builtin
from bertsmith.data.files import BINARY_SUFFIXES
from bertsmith.data.formats import conll, delimited, excel, folders, records
from bertsmith.data.formats.prose import WIKI_TAG, Prose
from bertsmith.data.headers import header_key
from bertsmith.data.table import Grid, Records, Table
from bertsmith.errors import InputError
from bertsmith.files.lines import content_suffix, read_fragments
from bertsmith.inputs import frame_columns, is_frame
from bertsmith.labels import ColumnSchema
from bertsmith.notes import option
from bertsmith.options import ReadOptions
from bertsmith.task_table import LabelKind, label_kind

_FORMAT_BY_SUFFIX = {
    **{f".{format}": format for format in ("csv", "tsv", "jsonl", "parquet")},
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "xlsx"),
    ".ndjson": "jsonl",
}
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_JSON_DOCUMENT = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')
# An object whose first fields hold rows or columns, and not the cells of one row.
_JSON_WRAPPER = re.compile(r'\s*\{\s*(?:"version"\s*:[^,]*,\s*)?"[^"]*"\s*:\s*[\[{]')
# Not `\t` as in LaTeX or a Windows path: once in the line, and with no other backslash but a final `\n`.
_TYPED_TAB = re.compile(r"[^\\\t]+\\t[^\\\t]+(?:\\n\s*)?")

Sample = list[tuple[int, str]]  # the first lines that are not blank, with their numbers


def open_data_file(
    path: Path, options: ReadOptions, schema: ColumnSchema | None = None, labelled: bool = False
) -> Prose | Table:
    """With no `schema`, only the file's texts are wanted."""
    data = _open(path, options, schema)
    return data if isinstance(data, Prose) else regroup_rows(data, options, schema, labelled)


def open_files_as_one(files: list[Path], options: ReadOptions, labelled: bool) -> Table | None:
    """Opens the formats in which each file is one row. None if the files are to be read one by one."""
    if options.format not in (None, "text"):
        return None
    if folders.is_brat(files):
        return folders.read_brat(files, options)
    if labelled and not folders.has_class_folders(files):
        return None
    probed = sample_evenly(files, folders.PROBED_FILES)
    if options.format == "text" or fraction(_is_plain_text(path, options) for path in probed) > 0.5:
        return folders.read_text_files(files, options, labelled)
    return None


def regroup_rows(table: Table, options: ReadOptions, schema: ColumnSchema | None, labelled: bool) -> Table:
    """Turns a table with a row for each word or annotation into one with a row for each example."""
    if table.fields_used is not None:
        return table
    if records.is_label_studio(table):
        return records.read_label_studio(table, labelled)
    if labelled and records.is_flat_label_studio(table):
        return records.read_flat_label_studio(table)
    if _may_have_tags(schema) and conll.has_one_word_per_row(table):
        return conll.read_word_table(table, options)
    return table


def _open(path: Path, options: ReadOptions, schema: ColumnSchema | None) -> Prose | Table:
    suffix = content_suffix(path)
    if suffix in BINARY_SUFFIXES and not options.format:
        raise InputError(f"{path}: {suffix} files are not read. Save it as plain text or as CSV.")
    if suffix == ".ann" and schema and not options.format:
        raise InputError(f"{path} holds brat's annotations. Put their text beside it, as {path.stem}.txt.")
    wanted = [*options.text_columns, *filter(None, [options.label_header])]
    if schema and not schema.width:
        wanted += [*schema.texts, *filter(None, [schema.label])]
    format = options.format or _FORMAT_BY_SUFFIX.get(suffix)
    if format == "xlsx":
        cells = excel.read_sheet(path, options.sheet_name)
        return Grid.open(str(path), partial(enumerate, cells, 1), None, options, wanted)
    if format == "parquet":
        return records.read_parquet(path)

    sample = _first_lines(path, options)
    lines = [line for _, line in sample]
    format = options.format or _detect_format(path, sample, options, schema)
    if format in ("text", "tsv", "pairs") and options.format != "text":
        _refuse_typed_tabs(path, sample)
    match format:
        case "text" | "wiki":
            return Prose.open(path, options, format == "wiki", lines)
        case "conll":
            return conll.read_conll(path, options)
        case "word/tag":
            return conll.read_slash_tags(path, options)
        case "fasttext":
            return records.read_fasttext(path, options)
        case "jsonl":
            return records.read_json_lines(path, options)
        case "json" | "squad":
            return records.read_json(path, options)
    dialect = delimited.find_dialect(path, options, format, lines)
    grid = Grid.open(
        str(path), partial(delimited.read_cells, path, options, dialect), dialect.separator, options, wanted
    )
    return replace(grid, parse_row=partial(delimited.parse_first_row, dialect))


def _first_lines(path: Path, options: ReadOptions) -> Sample:
    fragments = read_fragments(path, options.codec, options.encoding_errors)
    return first_rows((number, line) for number, line in fragments if line.strip())


def _detect_format(path: Path, sample: Sample, options: ReadOptions, schema: ColumnSchema | None) -> str:
    suffix = content_suffix(path)
    by_suffix = _FORMAT_BY_SUFFIX.get(suffix)
    lines = [line for _, line in sample]
    if not lines:
        return "text"
    if by_suffix not in (None, "tsv"):
        return by_suffix
    if by_suffix is None and any(map(WIKI_TAG.fullmatch, lines[:3])):
        return "wiki"
    if by_suffix is None and (suffix == ".json" or _JSON_DOCUMENT.match("".join(lines[:3]))):
        return "jsonl" if _is_json_lines(sample) else "json"
    if records.is_fasttext(lines):
        return "fasttext"
    if conll.is_conllu(lines):
        return "conll"
    if delimited.has_toutiao_separators(lines, options):
        return "tsv"
    if _may_have_tags(schema) and conll.looks_like_conll(sample, suffix):
        return "conll"
    if _may_have_tags(schema) and conll.has_slash_tags(lines):
        return "word/tag"

    if 2 * sum("\t" in line.strip() for line in lines) >= len(lines):
        return "tsv"
    if by_suffix == "tsv":
        return _tsv_or_csv(path, lines)
    return "csv" if options.text_columns or options.header or delimited.has_csv_header(lines) else "text"


def _may_have_tags(schema: ColumnSchema | None) -> bool:
    return schema is not None and (schema.task is None or label_kind(schema.task) is LabelKind.ENTITIES)


def _is_plain_text(path: Path, options: ReadOptions) -> bool:
    if content_suffix(path) in _FORMAT_BY_SUFFIX:
        return False
    sample = _first_lines(path, options)
    lines = [line for _, line in sample]
    return _detect_format(path, sample, options, ColumnSchema()) == "text" and not delimited.likely_separator(lines)


def _is_json_lines(sample: Sample) -> bool:
    first_number = sample[0][0]
    first_line = "".join(fragment for number, fragment in sample if number == first_number)
    if not _JSON_OBJECT.match(first_line):
        return False
    if sample[-1][0] == first_number:
        return not _JSON_WRAPPER.match(first_line)
    return first_line.rstrip().endswith("}")


def _tsv_or_csv(path: Path, lines: list[str]) -> str:
    """The format of a `.tsv` file with few tabs or none."""
    separator = delimited.find_separator(lines)
    if separator == "\t":
        return "tsv"
    if delimited.has_csv_header(lines):
        return "csv"
    counts = {line.count(separator) for line in lines}
    as_many_in_each = len(lines) > 2 and len(counts) == 1 and 0 not in counts
    if not any("\t" in line for line in lines) and (as_many_in_each or delimited.likely_separator(lines)):
        raise InputError(
            f"{path} has no tabs, and a {delimited.SEPARATOR_NAMES[separator]} in its lines. Pass "
            f"{option('format', 'csv')} if that separates its columns, or {option('format', 'tsv')} if it is text."
        )
    return "tsv"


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
        names = {header_key(column): records.class_names(feature) for column, feature in features.items()}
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
