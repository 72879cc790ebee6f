"""Checking what was read, whatever the format: a reading that cannot be what the user meant stops the command."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from bertsmith.data.labels.examples import Reader
from bertsmith.data.labels.numbers import is_number
from bertsmith.data.labels.spans import listed_entities
from bertsmith.data.tables.cells import SENTENCE_ENDS, as_text, looks_numeric, usual_words
from bertsmith.data.tables.columns import share, spread
from bertsmith.data.tables.table import Grid, Row
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, Example, is_tag
from bertsmith.notes import warn
from bertsmith.task_table import LabelKind, label_kind

_ENOUGH = 8  # rows, words or entities. Fewer prove nothing
_HANZI = re.compile("[\u3400-\u9fff]{2}")


def check_outcome(reader: Reader, rows: Sequence[Row], examples: Sequence[Example]) -> None:
    """`rows` are all that were read, and `examples` those of them with a label."""
    kind = label_kind(reader.roles.task)
    try:
        if kind is LabelKind.ENTITIES and examples[0].label.word_starts:
            _check_words(examples)
            _check_sentences(reader, examples)
        elif kind is LabelKind.ENTITIES and not reader.spans_are_quoted:
            _check_spans(examples)
        elif kind in (LabelKind.CLASS, LabelKind.LABEL_SET) and len(reader.roles.labels) == 1:
            _check_labels(reader, rows)
        if kind is not LabelKind.ENTITIES:
            _check_texts(reader, examples)
    except InputError as error:
        raise InputError(f"{reader.table.name}: {error}") from None
    if isinstance(reader.table, Grid) and kind is LabelKind.CLASS:
        _check_quotes(reader, reader.table, rows)


def _words_of(example: Example) -> list[str]:
    text = example.texts[0]
    return [text[start:end].strip() for start, end in pairwise([*example.label.word_starts, len(text)])]


def _check_words(examples: Sequence[Example]) -> None:
    words = [word for example in spread(examples, 200) for word in _words_of(example)]
    if len(words) < _ENOUGH:
        return
    remedy = f"as in {' '.join(words[:6])!r}. Give --text-column the field of words."
    counts_up = [a.isdecimal() and b.isdecimal() and 0 <= int(b[:9]) - int(a[:9]) <= 1 for a, b in pairwise(words)]
    if share(counts_up) > 0.5:
        raise InputError(f"its words would be row numbers, {remedy}")
    if OUTSIDE in words and share(map(is_tag, words)) > 0.9:
        raise InputError(f"its words would be tags, {remedy}")
    if len(examples) >= _ENOUGH and all(len(example.label.word_starts) == 1 for example in examples):
        raise InputError("each of its sentences would be one word. Leave blank lines between sentences only.")
    labels = [entity.label for example in spread(examples, 200) for entity in example.label.entities]
    if len(labels) >= _ENOUGH and len(set(labels)) > max(2 * len(set(words)), _ENOUGH):
        raise InputError(f"its tags would be words, such as {labels[0]!r}. Give --label-column the field of tags.")


def _check_sentences(reader: Reader, examples: Sequence[Example]) -> None:
    if len(examples) > 1 or reader.table.fields_used is None or reader.options.format == "conll":
        return
    words = _words_of(examples[0])
    stops = sum(word in SENTENCE_ENDS for word in words)
    if stops < _ENOUGH:
        return
    problem = (
        f"all its {len(words):,} words would be one sentence, although {stops:,} of them end one. Put a blank line "
        "between sentences, or number them in a column sentence_id. If it is one text, pass --format conll."
    )
    if not reader.known_labels:
        raise InputError(problem)
    warn(f"{reader.table.name}: {problem}")


def _check_spans(examples: Sequence[Example]) -> None:
    """Spans with no text of their own can only be checked by where they start and end."""
    spans = spread([(example.texts[0], entity) for example in examples for entity in example.label.entities], 300)
    if len(spans) < _ENOUGH:
        return
    if all(text[start:end] == label for text, (start, end, label) in spans):
        raise InputError("each entity's label would be its own text. Give each as [start, end, label].")
    cut = [(text, e) for text, e in spans if _is_inside_a_word(text, e.start) or _ends_inside_a_word(text, e.end)]
    if len(cut) > len(spans) / 2:
        text, (start, end, _) = cut[0]
        raise InputError(
            f"most entities start or end inside a word, as {text[start:end][:40]!r} does in "
            f"{text[max(0, start - 10) : end + 10][:60]!r}. Offsets count from 0, and the end is not included. "
            'Correct them, or give each span its "text", to be checked against.'
        )


def _is_inside_a_word(text: str, place: int) -> bool:
    """Between two digits, or two letters that have case. Scripts that are written without spaces have none."""
    around = text[max(0, place - 1) : place + 1]
    return len(around) == 2 and (around.isdigit() or all(char.lower() != char.upper() for char in around))


def _ends_inside_a_word(text: str, end: int) -> bool:
    if not _HANZI.fullmatch(text[end - 1 : end + 1]):
        return _is_inside_a_word(text, end)
    import rjieba

    # A segmenter errs too often to be trusted with more than a word that lacks just its last character.
    first = max(0, end - 20)
    stretch = text[first : end + 20].encode(errors="replace").decode()
    ends = {first + word_end for _, _, word_end in rjieba.tokenize(stretch)}
    return end not in ends and end + 1 in ends


def _check_labels(reader: Reader, rows: Sequence[Row]) -> None:
    cells = list(filter(None, map(reader.spelled, spread(rows))))
    sequences = [list(map(as_text, listed_entities(cell) or [])) for cell in cells]
    are_tags = [len(tags) > 2 and OUTSIDE in tags and share(map(is_tag, tags)) > 0.7 for tags in sequences]
    if share(are_tags) > 0.5:
        raise InputError(f"its labels would be sequences of tags, such as {cells[0][:60]!r}. Pass --task tag.")
    if OUTSIDE in cells and any(cell.startswith("B-") for cell in cells):
        warn("The labels look like tags, and are read as classes. For entities, give a word a row.")

    is_deliberate = reader.known_labels or (reader.schema.task and reader.options.label_header)
    if is_deliberate or len(cells) < _ENOUGH or len(set(cells)) <= len(cells) / 2:
        return
    are_sentences = share(cell.endswith(SENTENCE_ENDS) for cell in cells) > 0.5
    is_a_set = label_kind(reader.roles.task) is LabelKind.LABEL_SET
    if (are_sentences and usual_words(cells) >= 2) or (usual_words(cells) >= 5 and not is_a_set):
        raise InputError(
            f"its labels would be sentences, such as {cells[0][:60]!r}. For pairs, give both to --text-column. "
            "If these are classes, pass --task classify with --label-column."
        )
    are_ids = len(set(map(reader.spelled, rows))) == len(rows) >= 2 * _ENOUGH and not all(map(is_number, cells))
    if are_ids and not is_a_set:
        raise InputError(
            f"no two rows would have the same label, such as {cells[0][:60]!r}. "
            "If these are classes, pass --task classify with --label-column."
        )


def _check_texts(reader: Reader, examples: Sequence[Example]) -> None:
    texts = [example.texts[0] for example in spread(examples)]
    if not reader.options.text_columns and len(texts) >= _ENOUGH and all(map(looks_numeric, texts)):
        raise InputError(f"its texts would be numbers, such as {texts[0]!r}. Name the texts with --text-column.")


def _check_quotes(reader: Reader, table: Grid, rows: Sequence[Row]) -> None:
    """Two stray quotes make one field of the rows between them, whose lines then hold labels."""
    labels = Counter(map(reader.spelled, rows))
    for row in rows:
        lines = table.rows_inside(row)
        if lines and all(cells[reader.roles.labels[0]].strip() in labels for cells in lines[1:-1] or lines):
            raise InputError(
                f"{table.where(row)}: a quote opens here and closes {len(lines) - 1:,} lines later, around what "
                'are rows of their own. Put each text with a " in quotes, and write the " inside it as "".'
            )
