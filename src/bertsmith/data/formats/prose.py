"""Files of running text: plain, hard-wrapped, or WikiExtractor's `<doc>` blocks."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from pathlib import Path

from bertsmith.data.cells import first_rows
from bertsmith.data.questions import ask, quoted
from bertsmith.files.lines import content_suffix, last_break, read_fragments
from bertsmith.notes import Counts, Event, option
from bertsmith.options import ReadOptions

WIKI_TAG = re.compile(r"\s*(?:<doc(?:\s[^\n]*)?>|</doc>)\s*")
MARKUP_SUFFIXES = (".md", ".markdown", ".mdx", ".rst")

_JOINED = Event("wrapped_line", "Joined {counted}. To keep a file's lines apart, pass {detail}.", "wrapped line")
_SAMPLE_LINES = 2000
_MAX_LINES_PER_PARAGRAPH = 50
_NARROWEST, _WIDEST = 30, 140  # the widths that text is wrapped at, in columns
_LONGEST_JOINED = 2**16
_WIDE = re.compile("[\u2e80-\u9fff\uff00-\uff60]")  # a character that takes two columns
_STOP_AT_END = re.compile(r"""[.!?:。！？：]["'”’)）」]*$""")
_STOP_INSIDE = re.compile(r"""[^\W\d] ?[.!?]["'”’)]* +\S|[。！？][^”’）」]""")


@dataclass(frozen=True, slots=True)
class Prose:
    path: Path
    options: ReadOptions
    wiki: bool

    @property
    def description(self) -> str:
        return "WikiExtractor documents" if self.wiki else "plain text, with a blank line between documents"

    def paragraphs(self, counts: Counts) -> Iterator[tuple[str, bool]]:
        """Yields each paragraph, and whether it opens a document."""
        lines = self._lines()
        if not (self.wiki or self.options.format == "text"):
            sample = first_rows(lines, _SAMPLE_LINES)
            lines = chain(sample, lines)
            if width := _wrap_width(sample):
                lines = _join_wrapped(lines, width, counts)

        opens_document = True
        for line in lines:
            if self.wiki and WIKI_TAG.fullmatch(line):
                opens_document = True
            elif line.strip():
                yield line, opens_document
                opens_document = False
            elif not self.wiki:
                opens_document = True

    def opening_lines(self) -> Iterator[int]:
        """Yields the number of the line on which each document of `paragraphs` opens."""
        opens_document = True
        previous = 0
        for number, text in read_fragments(self.path, self.options.codec, self.options.encoding_errors):
            if WIKI_TAG.fullmatch(text) if self.wiki else not text.strip() and number != previous:
                opens_document = True
            elif opens_document and text.strip():
                yield number
                opens_document = False
            previous = number

    def has_paragraphs(self) -> bool:
        """Whether blank lines separate the texts. Otherwise each line is one, and a blank line is a stray one."""
        if self.wiki or self.options.format:
            return self.options.format != "text"
        lines = first_rows(self._lines(), _SAMPLE_LINES)
        blocks = [list(block) for is_text, block in groupby(lines, lambda line: bool(line.strip())) if is_text]
        sizes = list(map(len, blocks))
        if len(blocks) < 2 or sum(sizes) > _MAX_LINES_PER_PARAGRAPH * len(blocks):
            return False
        is_habit = len(blocks) > 10 or (len(blocks) > 2 and len(set(sizes)) == 1) or max(sizes) == 1
        if is_habit or content_suffix(self.path) in MARKUP_SUFFIXES or _wrap_width(lines):
            return True
        if len(blocks) == 2:
            return False
        first, second, *_ = map(str.strip, blocks[sizes.index(max(sizes))])
        readings = [
            (f"{quoted(first, second)} as two", {"format": "text"}),
            ("those in one, up to the next blank line", {"format": "paragraphs"}),
        ]
        raise ask(str(self.path), "is a document a line, or a paragraph?", readings)

    def _lines(self) -> Iterator[str]:
        """A very long line comes in fragments, and a blank fragment is not a blank line."""
        previous = 0
        for number, text in read_fragments(self.path, self.options.codec, self.options.encoding_errors):
            if text.strip() or number != previous:
                yield text
            previous = number


def split_paragraphs(document: str, counts: Counts) -> Iterable[str]:
    """The paragraphs of a document that is one cell of a table."""
    lines = document.split("\n")
    width = _wrap_width(lines[:_SAMPLE_LINES]) if len(lines) > 1 else None
    return filter(str.strip, _join_wrapped(lines, width, counts) if width else lines)


def _wrap_width(lines: Sequence[str]) -> int | None:
    """The width that these lines were wrapped at, as in books and mail, or None if they are not wrapped.

    Wrapped lines are full, their sentences end inside them, and they break off in the middle of others.
    """
    continued = [pair for pair in pairwise(map(str.rstrip, lines)) if all(pair)]
    percentile = len(continued) * 9 // 10
    if len(continued) < 2 or sorted(len(line) for line, _ in continued)[percentile] > _WIDEST:
        return None
    width = sorted(_display_width(line) for line, _ in continued)[percentile]
    if not _NARROWEST <= width <= _WIDEST:
        return None

    full = [(line, after) for line, after in continued if _is_full(line, after, width)]
    broken_off = sum(not _STOP_AT_END.search(line) and not after.lstrip()[0].isupper() for line, after in full)
    stops_inside = sum(bool(_STOP_INSIDE.search(line)) for line, _ in continued)
    is_prose = stops_inside > 0.2 * len(continued) or _paragraphs_end_in_stops(lines)
    return width if is_prose and len(full) > 0.6 * len(continued) and broken_off > max(1, 0.1 * len(full)) else None


def _paragraphs_end_in_stops(lines: Sequence[str]) -> bool:
    """Whether there are several paragraphs, and each ends a sentence. Each may be a single long sentence."""
    last_lines = [line.rstrip() for line, after in pairwise([*lines, ""]) if line.strip() and not after.strip()]
    return len(last_lines) > 1 and all(map(_STOP_AT_END.search, last_lines))


def _display_width(text: str) -> int:
    return len(text) if text.isascii() else len(text) + len(_WIDE.findall(text))


def _is_full(line: str, after: str, width: int) -> bool:
    """Whether the next line's first word would hardly have fitted."""
    first_word = after.split(maxsplit=1)[0]
    if _WIDE.match(first_word):  # such a line can break anywhere
        return _display_width(line) >= 0.9 * width
    return _display_width(line) + 1 + len(first_word) > 0.85 * width


def _join_wrapped(lines: Iterable[str], width: int, counts: Counts) -> Iterator[str]:
    """Joins each full line to the next. Blank lines stay."""
    event = _JOINED.about(option("format", "text"))
    joined, previous = "", ""
    for line in map(str.rstrip, lines):
        if previous and line and _is_full(previous, line, width):
            line_start = line.lstrip()
            is_one_word = _WIDE.match(previous[-1]) and _WIDE.match(line_start)
            joined += line_start if is_one_word else f" {line_start}"
            counts[event] += 1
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
