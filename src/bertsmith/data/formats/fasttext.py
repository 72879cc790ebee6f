"""fastText's form: a text a line, in which each word that starts with `__label__` is a label."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertsmith.files.lines import read_lines
from bertsmith.options import ReadOptions

# fastText's own scripts leave a comma after the label.
_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?: ?,)?\s*")


def is_fasttext(lines: list[str]) -> bool:
    """A table may have such labels too, but under a header."""
    labelled = [bool(_LABEL.search(line)) for line in lines]
    has_header = not labelled[0] and "\t" in lines[0]
    return not has_header and 2 * sum(labelled) > len(lines)


def read_fasttext(path: Path, options: ReadOptions) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in read_lines(path, options.codec, options.encoding_errors):
        if line.strip():
            yield number, {"text": _LABEL.sub("", line).strip(), "label": _LABEL.findall(line)}
