"""The text of a web page or an XML file, without its markup, scripts and style sheets."""

import re
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple

from bertsmith.files.lines import content_suffix
from bertsmith.options import ReadOptions

_SUFFIXES = (".html", ".htm", ".xhtml", ".xml", ".sgm", ".sgml")
_START = re.compile(r"\s*<(?:!doctype html|html|\?xml)", re.IGNORECASE)
_HIDDEN = {"script", "style", "template", "noscript", "svg"}
_INLINE = re.compile(
    "a|abbr|b|bdi|cite|code|del|em|font|i|ins|kbd|mark|q|s|small|span|strong|su[bp]|time|u|var|wbr"
)
_HEADINGS = {f"h{level}": level for level in range(1, 7)}


class Block(NamedTuple):
    """A paragraph, a table's cell, a heading or the like."""

    text: str
    line: int  # on which it starts, from 1
    level: int = 0  # of a heading, where 1 is the outermost


def matches(path: Path, start: str, options: ReadOptions) -> bool:
    if options.format:
        return options.format == "html"
    return content_suffix(path) in _SUFFIXES or bool(_START.match(start))


def page_text(markup: str) -> str:
    """A line for each block."""
    return "\n".join(block.text for block in page_blocks(markup))


def page_blocks(markup: str) -> list[Block]:
    parser = _TextParser()
    parser.feed(markup)
    parser.close()
    parser.end_block()
    return parser.blocks


class _TextParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self._parts: list[str] = []  # of the open block
        self._line = 0  # of its first word
        self._level = 0  # of the open heading
        self._hidden = 0  # how many hidden elements are open

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._pass(tag, 1)

    def handle_endtag(self, tag: str) -> None:
        self._pass(tag, -1)

    def _pass(self, tag: str, depth: int) -> None:
        if tag in _HIDDEN:
            self._hidden = max(0, self._hidden + depth)
        elif not _INLINE.fullmatch(tag):
            self.end_block()
        if tag in _HEADINGS:
            self._level = _HEADINGS[tag] if depth > 0 else 0

    def handle_data(self, data: str) -> None:
        if self._hidden:
            return
        self._parts.append(data)
        if not self._line and data.strip():
            self._line = self.getpos()[0] + data.removesuffix(data.lstrip()).count("\n")

    def end_block(self) -> None:
        if self._line:
            self.blocks.append(Block(" ".join("".join(self._parts).split()), self._line, self._level))
        self._parts, self._line = [], 0
