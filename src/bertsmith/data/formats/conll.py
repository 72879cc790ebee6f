"""CoNLL: a word or a character a line, its tag last, and a blank line between sentences."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from bertsmith.data.labels.tags import OUTSIDE, is_tag
from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.column_names import header_key
from bertsmith.data.tables.header import MOST_TITLE_ROWS
from bertsmith.data.tables.table import first_rows
from bertsmith.disk.lines import read_lines
from bertsmith.errors import InputError
from bertsmith.notes import warn

_SUFFIXES = (".conll", ".bio", ".iob", ".iob2", ".bioes", ".bmes")
# Not `str.split`, to which a no-break or an ideographic space is no word.
_GAP = re.compile(r"[ \t]+")
_REMARK = re.compile(r"-DOCSTART-|# ?[\w.]+ ?= ")
_USUAL_WORD_BYTES = 12
_HEADERS = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags")

Block = list[tuple[int, list[str]]]


def _fields(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else _GAP.split(line)


def _is_tagged(fields: list[str]) -> bool:
    return len(fields) > 1 and is_tag(fields[-1])


def _untagged_at_top(rows: list[list[str]]) -> int:
    return next((n for n, fields in enumerate(rows[: MOST_TITLE_ROWS + 1]) if _is_tagged(fields)), 0)


def looks_like_conll(lines: list[str], suffix: str) -> bool:
    rows = [_fields(line) for line in lines if not _REMARK.match(line)]
    rows = rows[_untagged_at_top(rows[: len(rows) // 2]) :]
    tagged = [row for row in rows if _is_tagged(row) and " " not in row[0]]
    # `O` and `E-commerce` may be the classes of a table, whose Chinese texts have no spaces either.
    certain = any(row[-1] == OUTSIDE or len(row[-1]) > 2 for row in tagged)
    words = certain and median(len(row[0].encode()) for row in tagged) <= _USUAL_WORD_BYTES
    return suffix in _SUFFIXES or (words and len(tagged) >= 0.8 * len(rows))


def is_by_character(sentences: Sequence[Sequence[str]]) -> bool:
    lengths = Counter(len(word) == 1 for words in sentences for word in words)
    return lengths[True] > 50 * lengths[False]


def read_sentences(path: Path, options: ReadOptions) -> list[tuple[int, dict[str, Any]]]:
    """Each with its first line, as `text`, `tokens` and, if the file has them, `tags`."""
    names, blocks = _read_blocks(path, options)
    numbered = all(len(fields) > 2 and fields[0].isdecimal() for block in blocks for _, fields in block)
    word = _field_number(path, names, "".join(options.text_columns[:1]), int(numbered))
    tag = _field_number(path, names, options.label_column, -1)
    has_tags = any(len(fields) > 1 for block in blocks for _, fields in block)
    for number, fields in (line for block in blocks for line in block):
        if len(fields) <= max(word, tag, has_tags):
            raise InputError(
                f"{path}, line {number}: {fields[0][:40]!r} has no tag. Put a space and its tag after it."
            )
    words = [[fields[word] or " " for _, fields in block] for block in blocks]
    gap = "" if is_by_character(words) else " "
    return [
        (
            block[0][0],
            {"text": gap.join(own), "tokens": own} | ({"tags": [f[tag] for _, f in block]} if has_tags else {}),
        )
        for block, own in zip(blocks, words, strict=True)
    ]


def _read_blocks(path: Path, options: ReadOptions) -> tuple[list[str], list[Block]]:
    """The header's names, if there is one, and each sentence's lines."""
    blocks: list[Block] = [[]]
    remarks, names = 0, []
    titles = _title_lines(path, options)
    for number, line in read_lines(path, options.encoding, options.encoding_errors):
        fields = _fields(line)
        if blocks == [[]] and len(fields) > 1 and fields[-1].casefold() in _HEADERS:
            names, remarks = list(map(header_key, fields)), remarks + 1
        elif not line.strip(" \t\n") or _REMARK.match(line) or number <= titles:
            blocks += [[]] if blocks[-1] else []
            remarks += bool(line.strip())
        else:
            # An empty first field is a space that has a tag, or else an indent.
            blocks[-1].append((number, fields[1:] if not fields[0] and len(fields) > 2 else fields))
    if remarks:
        warn(f"Skipped titles, headers, comments and -DOCSTART- lines in {path}: {remarks:,}.")
    return names, list(filter(None, blocks))


def _title_lines(path: Path, options: ReadOptions) -> int:
    """Those without a tag at the top of a tagged file, if a blank line, a header or a # sets them apart."""
    lines = [line for _, line in first_rows(read_lines(path, options.encoding, options.encoding_errors))]
    rows = list(map(_fields, lines))
    top = _untagged_at_top(rows)
    rest = (
        row for row, line in zip(rows[top:], lines[top:], strict=True) if line.strip() and not _REMARK.match(line)
    )
    if not top or not all(map(_is_tagged, rest)):
        return 0
    last = lines[top - 1]
    return top if not last.strip() or last.startswith("#") or rows[top - 1][-1].casefold() in _HEADERS else 0


def _field_number(path: Path, names: list[str], given: str | None, usual: int) -> int:
    if not given:
        return usual
    if header_key(given) in names:
        return names.index(header_key(given))
    if not given.isdecimal() or int(given) < 1:
        raise InputError(f"{path} is CoNLL, and has no column {given!r}. Give the number of a field, from 1.")
    return int(given) - 1
