"""CoNLL and CoNLL-U, with a word a line, and the `word/tag` format of People's Daily, MSRA, Brown and NLTK."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import median

from bertsmith.data.cells import SENTENCE_ENDS, first_rows, fraction
from bertsmith.data.files import numbered_lines, warn_file_counts
from bertsmith.data.formats.word_rows import TAG_HEADERS, WORD_HEADERS, Block, Line, are_tags, sentence_table
from bertsmith.data.headers import MAX_TITLE_ROWS, header_key
from bertsmith.data.table import Records
from bertsmith.errors import InputError
from bertsmith.files.lines import content_suffix
from bertsmith.labels import OUTSIDE, is_tag
from bertsmith.notes import Counts, Event
from bertsmith.options import ReadOptions

_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bioes", ".bmes")
# Not `str.split`, because a no-break or an ideographic space can be a word.
_GAP = re.compile(r"[ \t]+")
_METADATA = re.compile(r"-DOCSTART-|# ?[\w.]+ ?= ")
_TAG_SEQUENCE = re.compile(r"[ ,;|\x02](?:O\b|[BI]-)")
_USUAL_WORD_BYTES = 12

# As in https://universaldependencies.org/format.html.
_CONLLU_FIELDS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CONLLU_ID = re.compile(r"\d+(?P<no_word>[-.]\d+)?")

# People's Daily puts a compound's words in brackets, with its own tag after them: `[中央/n 电视台/n]nt`.
_TOKEN = re.compile(r"(?P<opens>\[)?(?P<word>.+)/(?P<tag>[!-.0-\\^-~]{1,30})(?:\]/?(?P<compound>[a-zA-Z]+))?")
_LINE_ID = re.compile(r"\d{8}-\d+-\d+-\d+/m")

_COMMENTS = Event("comment", "Skipped {counted} of titles, headers, comments or -DOCSTART-.", "line")
_NOT_WORDS = Event("not_a_word", "Skipped {counted} of ranges such as 2-3, or empty nodes such as 8.1.", "line")
_LINE_IDS = Event("line_id", "Dropped the id at the start of {counted}.", "line")
_COMPOUNDS = Event("compound", "Found {counted} in brackets, whose words keep their own tags.", "compound")


def _fields(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else _GAP.split(line)


def _is_tagged(fields: list[str]) -> bool:
    return len(fields) > 1 and is_tag(fields[-1])


def _is_header(fields: list[str]) -> bool:
    keys = list(map(header_key, fields))
    names_both = not set(keys).isdisjoint(WORD_HEADERS) and not set(keys).isdisjoint(TAG_HEADERS)
    return len(keys) > 1 and (keys[-1] in TAG_HEADERS or names_both)


def _count_untagged_at_top(rows: list[list[str]]) -> int:
    return next((index for index, fields in enumerate(rows[: MAX_TITLE_ROWS + 1]) if _is_tagged(fields)), 0)


def is_conllu(lines: list[str]) -> bool:
    """Whether the lines have ten fields, of which the first numbers the words."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip() and not line.startswith("#")]
    fitting = [len(row) == len(_CONLLU_FIELDS) and bool(_CONLLU_ID.fullmatch(row[0])) for row in rows]
    return fraction(fitting) > 0.9 and any("_" in row for row in rows)


def looks_like_conll(sample: list[tuple[int, str]], suffix: str) -> bool:
    """`sample` has the first lines that are not blank, with their numbers."""
    rows = [_fields(line) for _, line in sample if not _METADATA.match(line)]
    if fraction(len(row) > 1 and bool(_TAG_SEQUENCE.search(row[-1])) for row in rows) > 0.5:
        return False  # a sentence a line
    if suffix in _SUFFIXES:
        return True
    rows = rows[_count_untagged_at_top(rows[: len(rows) // 2]) :]
    rows = [row for row in rows if row[0] != "#"]
    width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    whole = [row for row in rows if len(row) == width]
    if width < 2 or len(whole) < 0.8 * len(rows):
        return False
    fields = [[row[index] for row in whole] for index in range(width)]
    return any(_is_beside_words(fields, index) for index in range(min(width, 20))) or _has_sentences(sample)


def _is_beside_words(fields: list[list[str]], index: int) -> bool:
    """Whether this field has tags, and those before it (or the one after the first) have single words."""
    tags = fields[index]
    # `O` and `E-commerce` may be the classes of a table, whose Chinese texts have no spaces either.
    is_certain = any(tag == OUTSIDE or len(tag) > 2 for tag in tags) or set(map(len, fields[0])) == {1}
    if fraction(map(is_tag, tags)) < 0.8 or not is_certain or (index == 0 and OUTSIDE not in tags):
        return False
    return all(map(_are_words, fields[: min(index, 2)] or fields[1:2]))


def _are_words(cells: list[str]) -> bool:
    is_short = median(len(cell.encode(errors="replace")) for cell in cells) <= _USUAL_WORD_BYTES
    return is_short and fraction(" " not in cell for cell in cells) >= 0.8


def _has_sentences(sample: list[tuple[int, str]]) -> bool:
    """Whether blank lines follow lines that are a full stop, as in a file of parts of speech."""
    last_lines = [_fields(line) for (number, line), (after, _) in pairwise(sample) if after > number + 1]
    are_stops = [any(field in SENTENCE_ENDS for field in row[:2]) for row in last_lines]
    return len(are_stops) > 1 and fraction(are_stops) > 0.5


def read_conll(path: Path, options: ReadOptions) -> Records:
    first_lines = [line for _, line in first_rows(numbered_lines(path, options))]
    if content_suffix(path) == ".conllu" or is_conllu(first_lines):
        return _read_conllu(path, options)
    titles = _count_title_lines(first_lines)
    blocks: list[Block] = [[]]
    names: list[str] = []
    skipped = 0
    for number, line in numbered_lines(path, options):
        fields = _fields(line)
        if blocks == [[]] and _is_header(fields):
            names = list(map(header_key, fields))
            skipped += 1
        elif not line.strip(" \t\n") or _METADATA.match(line) or number <= titles:
            if blocks[-1]:
                blocks.append([])
            skipped += bool(line.strip())
        else:
            # An empty first field is a space that has a tag, or else an indent, or a sentence's number left out.
            is_indented = not fields[0] and len(fields) > max(2, len(names))
            blocks[-1].append(Line(number, fields[1:] if is_indented else fields))
    skipped += _drop_comments(blocks)
    warn_file_counts(path, Counts({_COMMENTS: skipped}))
    return sentence_table(str(path), "CoNLL", "line", list(filter(None, blocks)), names, options)


def _drop_comments(blocks: list[Block]) -> int:
    """Drops the `#` lines above each sentence that do not look like a tagged word. Returns their number."""
    rows = first_rows(line.fields for block in blocks for line in block if not line.fields[0].startswith("#"))
    if not rows:
        return 0
    width = Counter(map(len, rows)).most_common(1)[0][0]
    is_numbered = width > 2 and all(row[0].isdecimal() for row in rows)
    ends_in_a_tag = all(map(_is_tagged, rows))

    def is_comment(fields: list[str]) -> bool:
        is_no_word = is_numbered or len(fields) != width or (ends_in_a_tag and not _is_tagged(fields))
        return fields[0].startswith("#") and is_no_word

    dropped = 0
    for block in blocks:
        comments = next((index for index, line in enumerate(block) if not is_comment(line.fields)), len(block))
        del block[:comments]
        dropped += comments
    return dropped


def _count_title_lines(lines: list[str]) -> int:
    """Counts the untagged lines at the top of a tagged file, if a blank line, a header or a # sets them apart."""
    top = _count_untagged_at_top(list(map(_fields, lines)))
    rest = [line for line in lines[top:] if line.strip() and not _METADATA.match(line)]
    if not top or not all(_is_tagged(_fields(line)) for line in rest):
        return 0
    last = lines[top - 1]
    stands_apart = not last.strip() or last.startswith("#") or _is_header(_fields(last))
    return top if stands_apart else 0


def _read_conllu(path: Path, options: ReadOptions) -> Records:
    blocks: list[Block] = [[]]
    counts = Counts()
    for number, line in numbered_lines(path, options):
        fields = line.rstrip("\n").split("\t")
        word_id = _CONLLU_ID.fullmatch(fields[0].strip())
        if not line.strip():
            blocks.append([])
        elif line.startswith("#") or (blocks == [[]] and not word_id and len(fields) == 1):
            counts[_COMMENTS] += 1
        elif not word_id or len(fields) < len(_CONLLU_FIELDS):
            raise InputError(f"{path}, line {number}: CoNLL-U has a word's number and nine more fields, with tabs.")
        elif word_id["no_word"]:
            counts[_NOT_WORDS] += 1
        else:
            blocks[-1].append(Line(number, [field.strip() for field in fields[: len(_CONLLU_FIELDS)]]))
    warn_file_counts(path, counts)
    blocks = list(filter(None, blocks))
    # Some corpora keep the tags of entities in the last field.
    has_entities = are_tags([line.fields[-1] for block in blocks for line in block])
    names = [*_CONLLU_FIELDS[:-1], "ner"] if has_entities else _CONLLU_FIELDS
    return sentence_table(str(path), "CoNLL-U", "line", blocks, names, options)


def has_slash_tags(lines: list[str]) -> bool:
    tokens = [token for line in lines for token in line.split() if len(token) < 200]
    are_sentences = len(tokens) > 2 * len(lines)
    return are_sentences and fraction(bool(_TOKEN.fullmatch(token)) for token in tokens) > 0.95


def read_slash_tags(path: Path, options: ReadOptions) -> Records:
    blocks: list[Block] = []
    counts = Counts()
    for number, line in numbered_lines(path, options):
        tokens = line.split()
        if tokens and _LINE_ID.fullmatch(tokens[0]):
            counts[_LINE_IDS] += 1
            del tokens[0]
        block = []
        for token in tokens:
            found = _TOKEN.fullmatch(token)
            if not found:
                raise InputError(f"{path}, line {number}: {token[:40]!r} has no tag. Write it as word/tag.")
            if found["compound"]:
                counts[_COMPOUNDS] += 1
            block.append(Line(number, [found["word"], _with_prefix(found["tag"])]))
        if block:
            blocks.append(block)
    warn_file_counts(path, counts)
    return sentence_table(str(path), "word/tag", "line", blocks, ["word", "tag"], ReadOptions())


def _with_prefix(tag: str) -> str:
    """A tag such as `nr` covers its one word, also next to another `nr`."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE
    return tag if is_tag(tag) and len(tag) > 1 else f"B-{tag}"
