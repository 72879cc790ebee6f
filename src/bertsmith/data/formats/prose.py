"""Files of running text: plain, or WikiExtractor's `<doc>` blocks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.formats.delimited import SEPARATOR_NAMES
from bertsmith.disk.lines import read_fragments
from bertsmith.notes import warn

WIKI_TAG = re.compile(r"\s*(?:<doc(?:\s[^\n]*)?>|</doc>)\s*")


@dataclass(frozen=True)
class Prose:
    path: Path
    encoding: str
    wiki: bool
    separator: str | None = None  # that would split its first lines into columns

    @property
    def description(self) -> str:
        return "WikiExtractor documents" if self.wiki else "plain text, with a blank line between documents"

    def say_doubt(self) -> None:
        if self.separator:
            name = SEPARATOR_NAMES[self.separator]
            warn(f"The lines of {self.path} have a {name} in them. If it separates columns, pass --format csv.")

    def paragraphs(self) -> Iterator[tuple[str, bool]]:
        """Each paragraph, and whether it opens a document."""
        opens, previous = True, 0
        for number, text in read_fragments(self.path, self.encoding):
            if self.wiki and WIKI_TAG.fullmatch(text):
                opens = True
            elif text.strip():
                yield text, opens
                opens = False
            elif not self.wiki and number != previous:
                opens = True
            previous = number
