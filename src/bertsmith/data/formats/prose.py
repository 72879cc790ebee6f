"""Files of running text: plain, or WikiExtractor's `<doc>` blocks."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from bertsmith.data.formats.delimited import SEPARATOR_NAMES, likely_separator
from bertsmith.data.tables.table import first_rows
from bertsmith.files.lines import content_suffix, last_break, read_fragments
from bertsmith.options import ReadOptions

# Text that is wrapped at a fixed width, as books and mail are, where a line's end is no sentence's end.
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


WIKI_TAG = re.compile(r"\s*(?:<doc(?:\s[^\n]*)?>|</doc>)\s*")
_MARKUP_SUFFIXES = (".html", ".htm", ".xhtml", ".xml", ".sgm", ".rtf")
_CLOSING_TAG = re.compile(r"</[a-z][a-z0-9]*>|<br ?/?>", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Prose:
    path: Path
    options: ReadOptions
    wiki: bool
    separator: str | None = None  # that would split its first lines into columns
    has_markup: bool = False

    @staticmethod
    def open(path: Path, options: ReadOptions, wiki: bool, first_lines: list[str]) -> "Prose":
        separator = None if options.format else likely_separator(first_lines)
        tagged_lines = sum(bool(_CLOSING_TAG.search(line)) for line in first_lines)
        has_markup = content_suffix(path) in _MARKUP_SUFFIXES or (not wiki and 3 * tagged_lines > len(first_lines))
        return Prose(path, options, wiki, separator, has_markup)

    @property
    def description(self) -> str:
        return "WikiExtractor documents" if self.wiki else "plain text, with a blank line between documents"

    @property
    def doubts(self) -> list[str]:
        """Warnings, each with `{}` in place of the file's name."""
        doubts = []
        if self.separator:
            name = SEPARATOR_NAMES[self.separator]
            doubts.append(f"The lines of {{}} have a {name} in them. If it separates columns, pass --format csv.")
        if self.has_markup:
            doubts.append("There is markup such as HTML tags in {}, which is read as text. Strip it first.")
        return doubts

    def paragraphs(self, remarks: Counter[str]) -> Iterator[tuple[str, bool]]:
        """Each paragraph, and whether it opens a document."""
        lines = self._lines()
        if not (self.wiki or self.options.format == "text"):
            sample = first_rows(lines, SAMPLE_LINES)
            lines = chain(sample, lines)
            if width := wrap_width(sample):
                lines = unwrapped(lines, width, remarks)

        opens_document = True
        for line in lines:
            if self.wiki and WIKI_TAG.fullmatch(line):
                opens_document = True
            elif line.strip():
                yield line, opens_document
                opens_document = False
            elif not self.wiki:
                opens_document = True

    def _lines(self) -> Iterator[str]:
        """A very long line comes in fragments, of which a blank one is no blank line."""
        previous = 0
        for number, text in read_fragments(self.path, self.options.codec, self.options.encoding_errors):
            if text.strip() or number != previous:
                yield text
            previous = number
