"""A sentence a line, as `word/tag word/tag`: the People's Daily corpus, MSRA, Brown, and NLTK's output."""

import re
from collections import Counter
from pathlib import Path

from bertsmith.data.formats.word_rows import Block, Line, sentence_table
from bertsmith.data.labels.tags import OUTSIDE, is_tag
from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.columns import share
from bertsmith.data.tables.table import Objects
from bertsmith.disk.lines import read_lines
from bertsmith.errors import InputError
from bertsmith.notes import warn

# People's Daily puts a compound's words in brackets, with its own tag after them: `[中央/n 电视台/n]nt`.
_TOKEN = re.compile(r"(?P<opens>\[)?(?P<word>.+)/(?P<tag>[!-.0-\\^-~]{1,30})(?:\]/?(?P<compound>[a-zA-Z]+))?")
_LINE_ID = re.compile(r"\d{8}-\d+-\d+-\d+/m")


def has_slash_tags(lines: list[str]) -> bool:
    tokens = [token for line in lines for token in line.split() if len(token) < 200]
    are_sentences = len(tokens) > 2 * len(lines)
    return are_sentences and share(bool(_TOKEN.fullmatch(token)) for token in tokens) > 0.95


def read_slash_tags(path: Path, options: ReadOptions) -> Objects:
    blocks: list[Block] = []
    remarks: Counter[str] = Counter()
    for number, line in read_lines(path, options.encoding, options.encoding_errors):
        tokens = line.split()
        if tokens and _LINE_ID.fullmatch(tokens[0]):
            remarks["ids at the start of a line, which are dropped"] += 1
            del tokens[0]
        block = []
        for token in tokens:
            found = _TOKEN.fullmatch(token)
            if not found:
                raise InputError(f"{path}, line {number}: {token[:40]!r} has no tag. Write it as word/tag.")
            remarks["compounds in brackets, whose words keep their own tags"] += bool(found["compound"])
            block.append(Line(number, [found["word"], _with_a_prefix(found["tag"])]))
        if block:
            blocks.append(block)
    for remark, count in (+remarks).items():
        warn(f"In {path}, {remark}: {count:,}.")
    return sentence_table(str(path), "word/tag", "line", blocks, ["word", "tag"], ReadOptions())


def _with_a_prefix(tag: str) -> str:
    """A tag such as `nr` covers its one word, also next to another `nr`."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE
    return tag if is_tag(tag) and len(tag) > 1 else f"B-{tag}"
