"""Files of running text: plain, or WikiExtractor's `<doc>` blocks."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from bertsmith.data.formats.delimited import SEPARATOR_NAMES, likely_separator
from bertsmith.data.formats.wrapping import SAMPLE_LINES, unwrapped, wrap_width
from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.table import first_rows
from bertsmith.disk.lines import content_suffix, read_fragments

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
        for number, text in read_fragments(self.path, self.options.encoding, self.options.encoding_errors):
            if text.strip() or number != previous:
                yield text
            previous = number
