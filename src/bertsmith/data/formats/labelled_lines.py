"""A labelled text on each line: fastText's `__label__x`, or a class's number or code and a space, as in TREC."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertsmith.data.files import numbered_lines
from bertsmith.data.table import Records
from bertsmith.options import ReadOptions

FASTTEXT = re.compile(r"(?<!\S)__label__([^\s,]+)(?: ?,)?\s*")  # its own scripts leave a comma after it
LEADING = re.compile(r"^(-?\d{1,3}|[A-Z]+:[a-z]+) +")


def is_fasttext(first_lines: list[str]) -> bool:
    labelled = [bool(FASTTEXT.search(line)) for line in first_lines]
    has_header = not labelled[0] and "\t" in first_lines[0]
    return not has_header and 2 * sum(labelled) > len(first_lines)


def has_leading_labels(first_lines: list[str]) -> bool:
    found = [label for line in first_lines for label in LEADING.findall(line)]
    return len(found) == len(first_lines) >= 4 * len(set(found)) > 0


def read(label: re.Pattern[str], path: Path, options: ReadOptions) -> Records:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in numbered_lines(path, options):
            if line.strip():
                yield number, {"text": label.sub("", line).strip(), "label": label.findall(line) or None}

    kind = "fastText" if label is FASTTEXT else "a label and a text on each line"
    return Records.open(str(path), kind, "line", records, fields_used="")
