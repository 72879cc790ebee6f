"""Cutting a document into passages, at its headings and paragraphs."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from bertsmith.data.files import numbered_lines, whole_text
from bertsmith.data.formats import html
from bertsmith.data.formats.html import Block
from bertsmith.data.formats.prose import MARKUP_SUFFIXES
from bertsmith.files.lines import content_suffix, read_fragments
from bertsmith.options import ReadOptions

_HASH_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(\S.{0,200}?)(?: #+)?")
_CHAPTER = re.compile(r"\s*第[\d零〇一二三四五六七八九十百千]+([章回节])(?:[\s:：、][^。]*)?")
_UNDERLINE = re.compile(r"""([-=~^*+"#])\1{2,}""")
_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")
_SENTENCE_ENDS = tuple(".!?。！？”")
_MAX_HEADING = 200
# In bytes, which say about as much in Chinese as in English. A shorter paragraph is joined to the next. A longer
# one is cut after a line that ends a sentence, and at twice that length after any line.
_SHORTEST, _LONGEST = 16, 800


class Passage(NamedTuple):
    text: str
    line: int  # on which it starts, from 1
    headings: tuple[str, ...]  # that it stands under, the outermost first


def read_passages(path: Path, options: ReadOptions) -> Iterator[Passage]:
    if is_page(path, options):
        return cut_passages(html.page_blocks(whole_text(path, options)))
    lines = (line.rstrip() for _, line in numbered_lines(path, options))
    return cut_passages(text_blocks(lines, content_suffix(path)))


def is_page(path: Path, options: ReadOptions) -> bool:
    fragments = read_fragments(path, options.codec, options.encoding_errors)
    return html.matches(path, next((text for _, text in fragments if text.strip()), ""), options)


def cut_passages(blocks: Iterable[Block]) -> Iterator[Passage]:
    """A heading with nothing under it is a passage itself, so that no word is lost."""
    headings: list[Block] = []
    paragraphs: list[Block] = []
    is_empty = False  # whether the last heading has no passage yet

    def passage() -> Passage:
        own = paragraphs or headings[-1:]
        text = "\n".join(block.text for block in own)
        return Passage(text, own[0].line, tuple(heading.text.rstrip("¶ ") for heading in headings))

    for block in blocks:
        if block.level and len(block.text) <= _MAX_HEADING:
            if paragraphs or (is_empty and block.level <= headings[-1].level):
                yield passage()
            headings = [*(heading for heading in headings if heading.level < block.level), block]
            paragraphs, is_empty = [], True
            continue
        paragraphs.append(block)
        size = sum(len(paragraph.text.encode(errors="replace")) for paragraph in paragraphs)
        if size >= (_LONGEST if block.text.endswith((":", "：")) else _SHORTEST):
            yield passage()
            paragraphs, is_empty = [], False
    if paragraphs or is_empty:
        yield passage()


def _hash_heading(line: str, suffix: str) -> re.Match[str] | None:
    """Outside Markdown, the line may be a comment in code, or start with `# of`."""
    marked = _HASH_HEADING.fullmatch(line) if suffix != ".rst" else None
    return marked if marked and (suffix in MARKUP_SUFFIXES or not marked[2][0].islower()) else None


def text_blocks(lines: Iterable[str], suffix: str = ".md") -> Iterator[Block]:
    """The headings and paragraphs of plain text, Markdown or reStructuredText. Fenced code has no headings."""
    is_plain = suffix not in MARKUP_SUFFIXES
    paragraph: list[str] = []
    first = size = 0
    fence = ""
    underlines = ["="]  # their characters, which rank by their first use
    is_underline = False
    for number, (line, following) in enumerate(pairwise(chain(lines, [""])), 1):
        heading = None
        if is_underline:
            line, is_underline = "", False
        elif fence:
            fence = "" if line.strip().startswith(fence) else fence
        elif suffix != ".rst" and (opening := _FENCE.match(line)):
            fence = opening[1]
        elif _UNDERLINE.fullmatch(line):  # a rule, or the line over a title
            line = ""
        elif marked := _hash_heading(line, suffix):
            heading = Block(marked[2], number, len(marked[1]))
        elif chapter := _CHAPTER.fullmatch(line):
            heading = Block(line.strip(), number, 2 if chapter[1] == "节" else 1)
        elif line and not paragraph and _UNDERLINE.fullmatch(following):
            underlines += [] if following[0] in underlines else [following[0]]
            heading, is_underline = Block(line.strip(), number, 1 + underlines.index(following[0])), True

        if not heading and (line or (fence and paragraph)):
            first = first if paragraph else number
            paragraph.append(line)
            size += len(line.encode(errors="replace"))
        is_one_line = is_plain and len(paragraph) == 1  # plain text often has no blank line between paragraphs
        is_full = size >= 2 * _LONGEST or (line.endswith(_SENTENCE_ENDS) and (size >= _LONGEST or is_one_line))
        if paragraph and (heading or is_full or not (line or fence)):
            yield Block("\n".join(paragraph).strip(), first)
            paragraph, size = [], 0
        if heading:
            yield heading
    if paragraph:
        yield Block("\n".join(paragraph).strip(), first)
