"""Tagged words: CoNLL, CoNLL-U, `word/tag` (People's Daily, MSRA, Brown), and tables with one word per row.

Each reader splits its file into blocks of lines. `_sentence_table` then finds the words, tags and sentences.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from bertsmith.data.cells import SENTENCE_ENDS, as_text, commonest_width, first_rows, fraction
from bertsmith.data.files import numbered_lines, warn_file_counts
from bertsmith.data.headers import MAX_TITLE_ROWS, header_key
from bertsmith.data.spans import is_by_character
from bertsmith.data.table import Records, Table
from bertsmith.errors import InputError
from bertsmith.files.lines import content_suffix
from bertsmith.labels import OUTSIDE, SplitText, entities_of, is_tag, split_tag
from bertsmith.notes import Counts, Event, option, warn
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

_WORD_HEADERS = ("word", "words", "token", "tokens", "form")
_TAG_HEADERS = ("ner_tags", "ner_tag", "ner", "tag", "tags", "label", "labels", "upos")
_SENTENCE_HEADER = re.compile(r"sent(?:ence)?[ _]?(?:id|idx|index|no|num|number|#)")
_CHARACTER_AND_POSITION = re.compile(r"(.)(\d{1,2})", re.DOTALL)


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
    return _sentence_table(str(path), "CoNLL", "line", list(filter(None, blocks)), names, options)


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
    has_entities = _are_tags([line.fields[-1] for block in blocks for line in block])
    names = [*_CONLLU_FIELDS[:-1], "ner"] if has_entities else _CONLLU_FIELDS
    return _sentence_table(str(path), "CoNLL-U", "line", blocks, names, options)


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
    return _sentence_table(str(path), "word/tag", "line", blocks, ["word", "tag"], ReadOptions())


def _with_prefix(tag: str) -> str:
    """A tag such as `nr` covers its one word, also next to another `nr`."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE
    return tag if is_tag(tag) and len(tag) > 1 else f"B-{tag}"


def _are_tags(cells: Sequence[str]) -> bool:
    """Whether these are entity tags: `B-PER` and `O`, or `PER` among many `O`. Parts of speech are not."""
    counts = Counter(cells)
    tags = sum(count for cell, count in counts.items() if is_tag(cell))
    return bool(cells) and (tags >= 0.95 * len(cells) or counts[OUTSIDE] >= 0.5 * len(cells))


def has_one_word_per_row(table: Table) -> bool:
    """Whether it has single words beside a column of tags, or a column named `word` that forms sentences."""
    rows = [cells for cells in table.sample if len(cells) >= table.width]
    if not rows or any(isinstance(cell, list | dict) for cell in rows[0]):
        return False
    keys = table.keys
    columns = [[as_text(cells[index]).strip() for cells in rows] for index in range(table.width)]
    words = next((cells for cells, key in zip(columns, keys, strict=True) if key in _WORD_HEADERS), [])
    if words and (any(map(_SENTENCE_HEADER.fullmatch, keys)) or sum(word in SENTENCE_ENDS for word in words) > 2):
        return fraction(len(word.split()) < 2 for word in words) > 0.9
    has_tags = any(
        OUTSIDE in cells and any(c.startswith("B-") for c in cells) and _are_tags(cells) for cells in columns
    )
    return has_tags and all(fraction(len(cell.split()) < 3 for cell in cells) > 0.9 for cells in columns)


def read_word_table(table: Table, options: ReadOptions) -> Records:
    blocks: list[Block] = []
    counts = Counts()
    previous = None
    for row in table.rows(counts):
        if row.number - 1 != previous:  # an empty row came between
            blocks.append([])
        fields = [as_text(cell).strip() for cell in row.cells[: table.width]]
        blocks[-1].append(Line(row.number, fields + [""] * (table.width - len(fields))))
        previous = row.number
    warn_file_counts(table.name, counts)
    names = table.keys if table.names else []
    return _sentence_table(table.name, f"{table.kind}, a word a row", table.unit, blocks, names, options)


def _sentence_table(
    name: str, kind: str, unit: str, blocks: list[Block], names: list[str], options: ReadOptions
) -> Records:
    """A row for each sentence, with its `text`, its `tokens` and, if the file has them, its `tags`."""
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
    word = _given_field(name, names, "".join(options.text_columns[:1]), word)
    tag = _given_field(name, names, options.label_header, tag)
    if tag == width - 1 > 0:
        tag = -1  # a word with a space in it makes its line longer, and the last field is still the last
    needed = word + 1 if tag is None else max(word + 1, tag + 1, 2)
    for number, own in lines:
        if len(own) < needed:
            raise InputError(f"{name}, {unit} {number}: {own[0][:40]!r} has no tag. Put its tag after it.")
    if any(map(_SENTENCE_HEADER.fullmatch, keys)) and len(blocks) < len(_runs(fields[numbering[0]])):
        blocks = [lines]  # the numbers end the sentences, and an empty row is a mistake
    has_word_numbers = len(blocks) == 1 and word != 0 and _are_word_numbers(fields[0])
    blocks = [part for block in blocks for part in _split_sentences(block, numbering, has_word_numbers)]

    sentences = _without_affixes(name, [[line.fields[word] or " " for line in block] for block in blocks])
    gap = "" if is_by_character(sentences) else " "
    records: list[tuple[int, dict[str, Any]]] = []
    for block, words in zip(blocks, sentences, strict=True):
        sentence: dict[str, Any] = {"text": SplitText.of(words, gap), "tokens": words}
        if tag is not None:
            sentence["tags"] = [line.fields[tag] for line in block]
        records.append((block[0].number, sentence))

    used = f"words in field {_title(word, names)}"
    if tag is not None:
        used += f"; tags in field {_title(tag % width, names)}"
    return Records.open(name, kind, unit, partial(iter, records), fields_used=used)


def _without_affixes(name: str, sentences: list[list[str]]) -> list[list[str]]:
    """Drops the positions that the Weibo corpus appends (`苏0 州1 。0`), and WikiANN's language (`en:York`)."""
    if _end_in_positions(sentences):
        warn(f"In {name}, each character ends in its position in the word ({sentences[0][0]!r}), which is dropped.")
        sentences = [[word[0] + word[1:].rstrip("0123456789") for word in words] for words in sentences]
    all_words = [word for words in sentences for word in words]
    prefix = re.match(r"[a-z-]{2,12}:", all_words[0]) if len(all_words) > 2 else None
    if prefix and all(word.startswith(prefix[0]) for word in all_words):
        warn(f"In {name}, every word starts with {prefix[0]!r}, which is dropped.")
        sentences = [[word.removeprefix(prefix[0]) or " " for word in words] for words in sentences]
    return sentences


def _end_in_positions(sentences: list[list[str]]) -> bool:
    fitting = []
    for words in sentences:
        expected = 0
        for word in words:
            found = _CHARACTER_AND_POSITION.fullmatch(word)
            fitting.append(bool(found and int(found[2]) in (0, expected)))
            expected = int(found[2]) + 1 if found else 0
    return fraction(fitting) > 0.9


def _title(field: int, names: list[str]) -> str:
    return names[field] if field < len(names) and names[field] else str(field + 1)


def _given_field(name: str, names: list[str], given: str | None, found: Any) -> Any:
    """The index of the field that an option names, or else `found`."""
    if not given:
        return found
    if header_key(given) in names:
        return names.index(header_key(given))
    if not given.isdecimal() or int(given) < 1:
        raise InputError(f"{name} has a word a row, and no field {given!r}. Give the number of a field, from 1.")
    return int(given) - 1


def _find_fields(
    name: str, fields: list[list[str]], keys: list[str], numbering: list[int], options: ReadOptions
) -> tuple[int, int | None]:
    """The index of the words' field, and of the tags' field if there is one."""
    if len(fields) == 1:
        return 0, None

    tagged = [index for index, cells in enumerate(fields) if index not in numbering and _are_tags(cells)]
    if len(tagged) == len(fields):
        tagged = tagged[1:]
    # The words are the first field with about as many different values as any.
    rest = [
        n for n, cells in enumerate(fields) if n not in tagged + numbering and not _are_word_numbers(cells)
    ] or [0]
    variety = {index: len(set(fields[index])) for index in rest}
    word = next(index for index in rest if 2 * variety[index] >= max(variety.values()))
    word = next((keys.index(key) for key in _WORD_HEADERS if key in keys), word)

    named = [keys.index(key) for key in _TAG_HEADERS if key in keys]
    if named or options.label_header:
        return word, next(iter(named), None)
    if not tagged:
        others = [n for n in rest if n != word and n not in numbering and not _are_word_numbers(fields[n])]
        return word, others[-1] if others else None
    tag = tagged[-1]
    for other in reversed(tagged[:-1]):
        if _is_inner_layer(fields[tag], fields[other]):
            tag = other
    alternatives = [
        index for index in dict.fromkeys([*tagged, len(fields) - 1]) if index not in (tag, word, *numbering)
    ]
    if alternatives:
        shown = ", ".join(f"field {_title(n, keys)} ({_commonest(fields[n])})" for n in alternatives)
        warn(f"{name}: using the tags of field {_title(tag, keys)}. For {shown}, pass {option('label_column')}.")
    return word, tag


def _commonest(tags: list[str]) -> str:
    return ", ".join(tag[:20] for tag, _ in Counter(tags).most_common(3))


def _is_inner_layer(inner: list[str], outer: list[str]) -> bool:
    """Whether `inner` has fewer entities, of the same types. Chunks such as `B-NP` have types of their own."""
    outer_types = {split_tag(tag)[1] for tag in set(outer)}
    entities = entities_of(inner)
    has_other_types = fraction(entity.label not in outer_types for entity in entities) > 0.5
    return len(entities) < len(entities_of(outer)) and not has_other_types


def _are_word_numbers(cells: list[str]) -> bool:
    """Whether these are numbers that go up by one, except where they start again."""
    if not all(cell.isdecimal() and len(cell) < 12 for cell in cells):
        return False
    numbers = list(map(int, cells))
    steps = [after == before + 1 for before, after in pairwise(numbers) if after > 1]
    return fraction(steps) > 0.8


def _sentence_fields(fields: list[list[str]], keys: list[str]) -> list[int]:
    """The fields that number sentences or documents: each value fills one run of rows, or only its first row."""
    found = []
    for index, cells in enumerate(fields):
        runs = _runs(cells)
        has_runs = 1 < len(runs) <= len(cells) / 2 and len(set(runs)) == len(runs)
        is_numbered = all(any(map(str.isdigit, value)) for value in runs)
        if _SENTENCE_HEADER.fullmatch(keys[index]) or (has_runs and is_numbered):
            found.append(index)
    return found


def _runs(cells: list[str]) -> list[str]:
    return [value for value, _ in groupby(filter(None, cells))]


def _split_sentences(block: Block, numbering: list[int], has_word_numbers: bool) -> list[Block]:
    """Starts a sentence wherever its number changes, or where the words' numbers start again."""
    sentences: list[Block] = []
    current: dict[int, str] = {}
    for line in block:
        values = {
            index: line.fields[index] for index in numbering if index < len(line.fields) and line.fields[index]
        }
        restarts = has_word_numbers and line.fields[0] == block[0].fields[0]
        if not sentences or restarts or not values.items() <= current.items():
            sentences.append([])
        current |= values
        sentences[-1].append(line)
    return sentences
