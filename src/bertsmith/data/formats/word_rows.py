"""Files with one word per row, as CoNLL or as a table: finding the words, the tags and the ends of sentences."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from bertsmith.data.cells import SENTENCE_ENDS, as_text, commonest_width, fraction
from bertsmith.data.files import warn_file_counts
from bertsmith.data.headers import header_key
from bertsmith.data.spans import is_by_character
from bertsmith.data.table import Records, Table
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, SplitText, entities_of, is_tag, split_tag
from bertsmith.notes import Counts, option, warn
from bertsmith.options import ReadOptions

WORD_HEADERS = ("word", "words", "token", "tokens", "form")
TAG_HEADERS = ("ner_tags", "ner_tag", "ner", "tag", "tags", "label", "labels", "upos")
_SENTENCE_HEADER = re.compile(r"sent(?:ence)?[ _]?(?:id|idx|index|no|num|number|#)")
_CHARACTER_AND_POSITION = re.compile(r"(.)(\d{1,2})", re.DOTALL)


class Line(NamedTuple):
    number: int
    fields: list[str]


Block = list[Line]  # the lines between two blank ones


def are_tags(cells: Sequence[str]) -> bool:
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
    words = next((cells for cells, key in zip(columns, keys, strict=True) if key in WORD_HEADERS), [])
    if words and (any(map(_SENTENCE_HEADER.fullmatch, keys)) or sum(word in SENTENCE_ENDS for word in words) > 2):
        return fraction(len(word.split()) < 2 for word in words) > 0.9
    has_tags = any(
        OUTSIDE in cells and any(c.startswith("B-") for c in cells) and are_tags(cells) for cells in columns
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
    return sentence_table(table.name, f"{table.kind}, a word a row", table.unit, blocks, names, options)


def sentence_table(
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

    tagged = [index for index, cells in enumerate(fields) if index not in numbering and are_tags(cells)]
    if len(tagged) == len(fields):
        tagged = tagged[1:]
    # The words are the first field with about as many different values as any.
    rest = [
        n for n, cells in enumerate(fields) if n not in tagged + numbering and not _are_word_numbers(cells)
    ] or [0]
    variety = {index: len(set(fields[index])) for index in rest}
    word = next(index for index in rest if 2 * variety[index] >= max(variety.values()))
    word = next((keys.index(key) for key in WORD_HEADERS if key in keys), word)

    named = [keys.index(key) for key in TAG_HEADERS if key in keys]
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
