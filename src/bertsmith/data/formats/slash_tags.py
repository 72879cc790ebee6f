"""A sentence on each line as `word/tag`: People's Daily, MSRA and the Brown corpus."""

import re
from pathlib import Path

from bertsmith.data.cells import fraction
from bertsmith.data.files import numbered_lines, warn_file_counts
from bertsmith.data.formats.conll import Block, Line, sentence_table
from bertsmith.data.table import Records
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, is_tag
from bertsmith.notes import Counts, Event
from bertsmith.options import ReadOptions

# People's Daily puts a compound's words in brackets, with its own tag after them: `[中央/n 电视台/n]nt`.
_TOKEN = re.compile(r"\[?(?P<word>.+)/(?P<tag>[!-.0-\\^-~]{1,30})(?:\]/?(?P<compound>[a-zA-Z]+))?")
_LINE_ID = re.compile(r"\d{8}-\d+-\d+-\d+/m")
_COMPOUNDS = Event("compound", "Found {counted} in brackets, whose words keep their own tags.", "compound")


def matches(lines: list[str]) -> bool:
    tokens = [token for line in lines for token in line.split() if len(token) < 200]
    return len(tokens) > 2 * len(lines) and fraction(bool(_TOKEN.fullmatch(token)) for token in tokens) > 0.95


def read(path: Path, options: ReadOptions) -> Records:
    blocks: list[Block] = []
    counts = Counts()
    for number, line in numbered_lines(path, options):
        blocks.append([])
        for token in line.split():
            if not (found := _TOKEN.fullmatch(token)):
                raise InputError(f"{path}, line {number}: {token[:40]!r} has no tag. Write it as word/tag.")
            counts[_COMPOUNDS] += bool(found["compound"])
            if not _LINE_ID.fullmatch(token):
                blocks[-1].append(Line(number, [found["word"], _with_prefix(found["tag"])]))
    warn_file_counts(path, counts)
    return sentence_table(str(path), "word/tag", "line", blocks, ["word", "tag"], ReadOptions())


def _with_prefix(tag: str) -> str:
    """A tag such as `nr` covers its one word, also next to another `nr`."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE
    return tag if is_tag(tag) and len(tag) > 1 else f"B-{tag}"
