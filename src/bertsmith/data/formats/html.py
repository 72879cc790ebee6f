"""The text of a web page or an XML file, without its markup, scripts and style sheets."""

import re
from html.parser import HTMLParser
from pathlib import Path

from bertsmith.files.lines import content_suffix
from bertsmith.options import ReadOptions

_SUFFIXES = (".html", ".htm", ".xhtml", ".xml", ".sgm", ".sgml")
_START = re.compile(r"\s*<(?:!doctype html|html|\?xml)", re.IGNORECASE)
_HIDDEN = {"script", "style", "template", "noscript", "svg"}
_INLINE = re.compile(
    "a|abbr|b|bdi|cite|code|del|em|font|i|ins|kbd|mark|q|s|small|span|strong|su[bp]|time|u|var|wbr"
)


def matches(path: Path, start: str, options: ReadOptions) -> bool:
    if options.format:
        return options.format == "html"
    return content_suffix(path) in _SUFFIXES or bool(_START.match(start))


def page_text(markup: str) -> str:
    """A line for each block, such as a paragraph or a table's cell."""
    parser = _TextParser()
    parser.feed(markup)
    parser.close()
    return "\n".join(filter(None, (" ".join("".join(block).split()) for block in parser.blocks)))


class _TextParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[list[str]] = [[]]
        self._hidden = 0  # how many hidden elements are open

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._pass(tag, 1)

    def handle_endtag(self, tag: str) -> None:
        self._pass(tag, -1)

    def _pass(self, tag: str, depth: int) -> None:
        if tag in _HIDDEN:
            self._hidden = max(0, self._hidden + depth)
        elif not _INLINE.fullmatch(tag):
            self.blocks.append([])

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.blocks[-1].append(data)
