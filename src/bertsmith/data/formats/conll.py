"""A word on each line or row, with its tag: CoNLL, and tables of that shape."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import compress, count, groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from bertsmith.data.cells import SENTENCE_ENDS, as_text, commonest_width, first_rows, fraction
from bertsmith.data.files import numbered_lines, warn_file_counts
from bertsmith.data.headers import header_key
from bertsmith.data.heading import MAX_TITLE_ROWS
from bertsmith.data.questions import ask, quoted
from bertsmith.data.spans import is_by_character
from bertsmith.data.table import Records, Table
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, SplitText, is_tag, split_tag
from bertsmith.notes import Counts, Event, note, option
from bertsmith.options import ReadOptions

COMMENTS = Event("comment", "Skipped {counted} of titles, headers, comments or -DOCSTART-.", "line")
_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bioes", ".bmes")
_GAP = re.compile(r"[ \t]+")  # not `str.split`, because a no-break or an ideographic space can be a word
_METADATA = re.compile(r"-DOCSTART-|# ?[\w.]+ ?= ")
_TAG_SEQUENCE = re.compile(r"[ ,;|\x02](?:O\b|[BI]-)")
_WORD_HEADERS = ("word", "words", "token", "tokens", "form")
_TAG_HEADERS = ("ner_tags", "ner_tag", "ner", "tag", "tags", "label", "labels", "upos")
_SENTENCE_HEADER = re.compile(r"sent(?:ence)?[ _]?(?:id|idx|index|no|num|number|#)")
_CHARACTER_AND_POSITION = re.compile(r".\d{1,2}", re.DOTALL)


class Line(NamedTuple):
    number: int
    fields: list[str]


Block = list[Line]  # the lines between two blank ones


def _fields(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return [field.strip(" ") for field in line.split("\t")] if "\t" in line else _GAP.split(line)


def _is_tagged(fields: list[str]) -> bool:
    return len(fields) > 1 and is_tag(fields[-1])


def _is_header(fields: list[str]) -> bool:
    keys = list(map(header_key, fields))
    names_both = not set(keys).isdisjoint(_WORD_HEADERS) and not set(keys).isdisjoint(_TAG_HEADERS)
    return len(keys) > 1 and (keys[-1] in _TAG_HEADERS or names_both)


def _are_tags(cells: Sequence[str]) -> bool:
    """Whether these are entity tags: `B-PER` and `O`, or `PER` among many `O`. Parts of speech are not."""
    counts = Counter(cells)
    tags = sum(number for cell, number in counts.items() if is_tag(cell))
    return bool(cells) and (tags >= 0.8 * len(cells) or counts[OUTSIDE] >= 0.5 * len(cells))


def matches(sample: list[tuple[int, str]], suffix: str) -> bool:
    """`sample` has the first lines that are not blank, with their numbers."""
    rows = [_fields(line) for _, line in sample if not _METADATA.match(line) and not line.startswith("#")]
    if fraction(len(row) > 1 and bool(_TAG_SEQUENCE.search(row[-1])) for row in rows) > 0.5:
        return False  # a sentence a line
    width = commonest_width(rows)
    fields = list(zip(*(row for row in rows if len(row) == width), strict=True))
    if suffix in _SUFFIXES or width < 2 or len(fields[0]) < 0.8 * (len(rows) - 2):
        return suffix in _SUFFIXES
    # Parts of speech have no mark of their own, but their sentences end in a line that is a full stop.
    last_lines = [_fields(line) for (number, line), (after, _) in pairwise(sample) if after > number + 1]
    are_stops = [any(field in SENTENCE_ENDS for field in row[:2]) for row in last_lines]
    has_sentences = len(are_stops) > 1 and fraction(are_stops) > 0.5
    return has_sentences or any(_is_beside_words(fields, index) for index in range(min(width, 20)))


def _is_beside_words(fields: list[Any], index: int) -> bool:
    """Whether this field has tags, and those before it (or the one after the first) have single words."""
    tags = fields[index]
    # `O` and `E-commerce` may be the classes of a table, whose Chinese texts have no spaces either.
    is_certain = any(tag == OUTSIDE or len(tag) > 2 for tag in tags) or set(map(len, fields[0])) == {1}
    if not _are_tags(tags) or not is_certain or (index == 0 and OUTSIDE not in tags):
        return False
    return all(
        median(len(cell.encode(errors="replace")) for cell in cells) <= 12
        and fraction(" " in c for c in cells) < 0.2
        for cells in fields[: min(index, 2)] or fields[1:2]
    )


def read(path: Path, options: ReadOptions) -> Records:
    titles = _count_title_lines([line for _, line in first_rows(numbered_lines(path, options))])
    blocks: list[Block] = [[]]
    names: list[str] = []
    skipped = 0
    for number, line in numbered_lines(path, options):
        fields = _fields(line)
        if blocks == [[]] and _is_header(fields):
            names = list(map(header_key, fields))
            skipped += 1
        elif not line.strip(" \t\n") or _METADATA.match(line) or number <= titles:
            blocks += [[]] if blocks[-1] else []
            skipped += bool(line.strip())
        else:
            # An empty first field is a space that has a tag, or else an indent, or a sentence's number left out.
            is_indented = not fields[0] and len(fields) > max(2, len(names))
            blocks[-1].append(Line(number, fields[1:] if is_indented else fields))

    # A `#` line above a sentence is a comment, unless it has the shape of the other lines.
    rows = first_rows(line.fields for block in blocks for line in block if not line.fields[0].startswith("#"))
    shapes = {(len(row), _is_tagged(row)) for row in rows if not (len(row) > 2 and row[0].isdecimal())}
    for block in blocks if rows else ():
        are_words = (own[0][:1] != "#" or (len(own), _is_tagged(own)) in shapes for _, own in block)
        comments = next(compress(count(), are_words), len(block))
        del block[:comments]
        skipped += comments
    warn_file_counts(path, Counts({COMMENTS: skipped}))
    return sentence_table(str(path), "CoNLL", "line", blocks, names, options)


def _count_title_lines(lines: list[str]) -> int:
    """Counts the untagged lines at the top of a tagged file, if a blank line, a header or a # sets them apart."""
    top = next((n for n, line in enumerate(lines[: MAX_TITLE_ROWS + 1]) if _is_tagged(_fields(line))), 0)
    rest = [line for line in lines[top:] if line.strip() and not _METADATA.match(line)]
    if not top or not all(_is_tagged(_fields(line)) for line in rest):
        return 0
    last = lines[top - 1]
    return top if not last.strip() or last.startswith("#") or _is_header(_fields(last)) else 0


def read_table(table: Table, options: ReadOptions) -> Records | None:
    """If it has single words beside a column of tags, or a column named `word` that forms sentences."""
    rows = [row.cells for row in table.sample[:200] if len(row.cells) >= table.width]
    if not rows or any(isinstance(cell, list | dict) for cell in rows[0]):
        return None
    columns = [[as_text(cells[index]).strip() for cells in rows] for index in range(table.width)]
    words = next((cells for cells, key in zip(columns, table.keys, strict=True) if key in _WORD_HEADERS), [])
    has_sentences = any(map(_SENTENCE_HEADER.fullmatch, table.keys)) or sum(w in SENTENCE_ENDS for w in words) > 2
    has_tags = any(OUTSIDE in own and any(c[:2] in ("B-", "I-") for c in own) and _are_tags(own) for own in columns)
    short = [words] if words and has_sentences else columns if has_tags else [[]]
    if not all(fraction(len(cell) < 40 and len(cell.split()) < 3 for cell in cells) > 0.9 for cells in short):
        return None

    blocks: list[Block] = []
    counts = Counts()
    previous = None
    for row in table.rows(counts):
        fields = [as_text(cell).strip() for cell in row.cells[: table.width]]
        if row.is_data and any(fields):
            blocks += [] if row.number - 1 == previous else [[]]  # an empty row came between
            blocks[-1].append(Line(row.number, fields + [""] * (table.width - len(fields))))
            previous = row.number
    warn_file_counts(table.name, counts)
    names = table.keys if table.names else []
    return sentence_table(table.name, f"{table.kind}, a word a row", table.unit, blocks, names, options)


def sentence_table(
    name: str, kind: str, unit: str, blocks: list[Block], names: list[str], options: ReadOptions
) -> Records:
    """A row for each sentence, with its `text`, its `tokens` and, if the file has them, its `tags`."""
    blocks = list(filter(None, blocks))
    lines = [line for block in blocks for line in block]
    rows = [line.fields for line in lines if len(line.fields) > 1]
    width = commonest_width(rows)
    whole = [line.fields for line in lines if len(line.fields) == width]
    if len(whole) < 0.8 * len(rows):
        raise InputError(f"{name} has no word a row: its lines differ in their fields. Check {option('format')}.")
    fields = [[own[index] for own in whole] for index in range(width)]
    keys = names if len(names) == width else [""] * width

    numbering = _sentence_fields(fields, keys) if len(blocks) == 1 or any(keys) else []
    word, tag = _find_fields(name, fields, keys, numbering, options)
    titles = [keys[index] or index + 1 for index in (word, tag) if index is not None]
    used = "; ".join(map("{} in field {}".format, ("words", "tags"), titles))
    if tag == width - 1 > 0:
        tag = -1  # a word with a space in it makes its line longer, and the last field is still the last
    needed = word + 1 if tag is None else max(word + 1, tag + 1, 2)
    if short := next((line for line in lines if len(line.fields) < needed), None):
        raise InputError(
            f"{name}, {unit} {short.number}: {short.fields[0][:40]!r} has no tag. Put its tag after it."
        )
    if numbering and len(blocks) < len(_runs(fields[numbering[0]])):
        blocks = [lines]  # the numbers end the sentences, and an empty row is a mistake
    has_word_numbers = len(blocks) == 1 and word != 0 and _are_word_numbers(fields[0])
    blocks = [part for block in blocks for part in _split_sentences(block, numbering, has_word_numbers)]

    sentences = _without_affixes(name, [[line.fields[word] or " " for line in block] for block in blocks])
    gap = "" if is_by_character(sentences) else " "
    records: list[tuple[int, dict[str, Any]]] = []
    for block, words in zip(blocks, sentences, strict=True):
        tags = {} if tag is None else {"tags": [line.fields[tag] for line in block]}
        records.append((block[0].number, {"text": SplitText.of(words, gap), "tokens": words, **tags}))
    return Records.open(name, kind, unit, partial(iter, records), fields_used=used, task="tag")


def _without_affixes(name: str, sentences: list[list[str]]) -> list[list[str]]:
    """Drops the positions that the Weibo corpus appends (`苏0 州1 。0`), and WikiANN's language (`en:York`)."""
    words = [word for own in sentences for word in own]
    have_positions = fraction(bool(_CHARACTER_AND_POSITION.fullmatch(word)) for word in words) > 0.9
    if have_positions and not "".join(words).isascii():
        note(f"In {name}, each character ends in its position in the word ({words[0]!r}), which is dropped.")
        return [[word[0] + word[1:].rstrip("0123456789") for word in own] for own in sentences]
    prefix = re.match(r"[a-z-]{2,12}:", words[0]) if len(words) > 2 else None
    if prefix and all(word.startswith(prefix[0]) for word in words):
        note(f"In {name}, every word starts with {prefix[0]!r}, which is dropped.")
        return [[word.removeprefix(prefix[0]) or " " for word in own] for own in sentences]
    return sentences


def _find_fields(
    name: str, fields: list[list[str]], keys: list[str], numbering: list[int], options: ReadOptions
) -> tuple[int, int | None]:
    """The index of the words' field, and of the tags' field if there is one."""

    def given(titles: Sequence[str | None], known: Sequence[str]) -> int | None:
        for title in filter(None, titles):
            if header_key(title) not in keys and not (title.isdecimal() and 1 <= int(title) <= len(keys)):
                raise InputError(f"{name} has a word a row, and no field {title!r}. Give a field's number, from 1.")
            return keys.index(header_key(title)) if header_key(title) in keys else int(title) - 1
        return next((keys.index(key) for key in known if key in keys), None)

    free = [n for n, cells in enumerate(fields) if n not in numbering and not _are_word_numbers(cells)] or [0]
    tagged = [n for n in free if _are_tags(fields[n])]
    word = given(options.text_columns, _WORD_HEADERS)
    if word is None:  # the first field with about as many different values as any
        variety = {n: len(set(fields[n])) for n in [n for n in free if n not in tagged] or free[:1]}
        word = next(n for n in variety if 2 * variety[n] >= max(variety.values()))
    if (tag := given([options.label_header], _TAG_HEADERS)) is not None or options.label_header == "":
        return word, tag

    found = [n for n in tagged if n != word] or [n for n in free if n != word]
    # CoNLL-2003 has chunks such as `B-NP` beside its entities, and GermEval the entities inside other entities.
    found = [n for n in found if "NP" not in {split_tag(tag)[1] for tag in set(fields[n])}] or found
    found = [n for n in found if not any(_is_inside(fields[n], fields[other]) for other in found[:20])]
    if len(found) > 1:
        row = next((row for row, tag in enumerate(fields[found[-1]]) if tag != OUTSIDE), 0)
        readings = (
            (f"{quoted(fields[word][row])} -> {quoted(fields[n][row])}", {"label_column": keys[n] or n + 1})
            for n in found
        )
        raise ask(name, "which field holds the tags?", readings)
    return word, found[0] if found else None


def _is_inside(inner: list[str], outer: list[str]) -> bool:
    marked = [other != OUTSIDE for tag, other in zip(inner, outer, strict=True) if tag != OUTSIDE]
    return OUTSIDE in outer and inner.count(OUTSIDE) > outer.count(OUTSIDE) and sum(marked) >= 0.99 * len(marked)


def _are_word_numbers(cells: list[str]) -> bool:
    """Whether these are numbers that go up by one, except where they start again."""
    if not all(cell.isdecimal() and len(cell) < 12 for cell in cells):
        return False
    return fraction(after == before + 1 for before, after in pairwise(map(int, cells)) if after > 1) > 0.8


def _sentence_fields(fields: list[list[str]], keys: list[str]) -> list[int]:
    """The fields that number sentences or documents: each value fills one run of rows, or only its first row."""
    found = []
    for index, cells in enumerate(fields):
        runs = _runs(cells)
        has_runs = 1 < len(runs) <= len(cells) / 2 and len(set(runs)) == len(runs)
        if _SENTENCE_HEADER.fullmatch(keys[index]) or (
            has_runs and all(any(map(str.isdigit, own)) for own in runs)
        ):
            found.append(index)
    return found


def _runs(cells: list[str]) -> list[str]:
    return [value for value, _ in groupby(filter(None, cells))]


def _split_sentences(block: Block, numbering: list[int], has_word_numbers: bool) -> list[Block]:
    """Starts a sentence wherever its number changes, or where the words' numbers start again."""
    sentences: list[Block] = []
    current: dict[int, str] = {}
    for line in block:
        values = {n: line.fields[n] for n in numbering if n < len(line.fields) and line.fields[n]}
        restarts = has_word_numbers and line.fields[0] == block[0].fields[0]
        if not sentences or restarts or not values.items() <= current.items():
            sentences.append([])
        current |= values
        sentences[-1].append(line)
    return sentences
