"""Text that is wrapped at a fixed width, as books and mail are, where a line's end is no sentence's end."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from bertsmith.disk.lines import last_break

JOINED = "Wrapped lines were joined (--format text keeps a file's lines apart)."
SAMPLE_LINES = 2000
_NARROWEST, _WIDEST = 30, 140  # columns
_LONGEST_JOINED = 2**16
_WIDE = re.compile("[\u2e80-\u9fff\uff00-\uff60]")  # a character that takes two columns
_STOP_AT_END = re.compile(r"""[.!?:。！？：]["'”’)）」]*$""")
_STOP_INSIDE = re.compile(r"""[^\W\d] ?[.!?]["'”’)]* +\S|[。！？][^”’）」]""")


def wrap_width(lines: Sequence[str]) -> int | None:
    """The width that these lines were wrapped at, or None if they end where their writer chose.

    Wrapped lines are full, their sentences end inside them, and they break off in the middle of others.
    """
    continued = [pair for pair in pairwise(map(str.rstrip, lines)) if all(pair)]
    if len(continued) < 2:
        return None
    lengths = sorted(len(line) for line, _ in continued)
    if lengths[len(lengths) * 9 // 10] > _WIDEST:
        return None
    widths = sorted(_columns(line) for line, _ in continued)
    width = widths[len(widths) * 9 // 10]
    if not _NARROWEST <= width <= _WIDEST:
        return None

    full = [(line, after) for line, after in continued if _is_full(line, after, width)]
    broken_off = sum(not _STOP_AT_END.search(line) and not after.lstrip()[0].isupper() for line, after in full)
    stops_inside = sum(bool(_STOP_INSIDE.search(line)) for line, _ in continued)
    is_prose = stops_inside > 0.2 * len(continued) or _all_end_in_a_stop(lines)
    return width if is_prose and len(full) > 0.6 * len(continued) and broken_off > max(1, 0.1 * len(full)) else None


def _all_end_in_a_stop(lines: Sequence[str]) -> bool:
    """Whether there are several paragraphs, and each ends a sentence. Each may be a single long sentence."""
    last_lines = [line.rstrip() for line, after in pairwise([*lines, ""]) if line.strip() and not after.strip()]
    return len(last_lines) > 1 and all(map(_STOP_AT_END.search, last_lines))


def _columns(text: str) -> int:
    return len(text) if text.isascii() else len(text) + len(_WIDE.findall(text))


def _is_full(line: str, after: str, width: int) -> bool:
    """Whether the next line's first word would hardly have fitted."""
    first_word = after.split(maxsplit=1)[0]
    if _WIDE.match(first_word):  # such a line can break anywhere
        return _columns(line) >= 0.9 * width
    return _columns(line) + 1 + len(first_word) > 0.85 * width


def unwrapped(lines: Iterable[str], width: int, remarks: Counter[str]) -> Iterator[str]:
    """Joins each full line to the next. Blank lines stay."""
    joined, previous = "", ""
    for line in map(str.rstrip, lines):
        if previous and line and _is_full(previous, line, width):
            line_start = line.lstrip()
            is_one_word = _WIDE.match(previous[-1]) and _WIDE.match(line_start)
            joined += line_start if is_one_word else f" {line_start}"
            remarks[JOINED] += 1
        else:
            if joined:
                yield joined
            if not line:
                yield ""
            joined = line
        if len(joined) > _LONGEST_JOINED:
            cut = last_break(joined)
            yield joined[:cut]
            joined = joined[cut:]
        previous = line
    if joined:
        yield joined
