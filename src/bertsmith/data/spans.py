"""Parsing and validating the labels that point into a text: entities, as spans or as tags, and answers."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from bertsmith.data.cells import as_text, fraction, parse_nested, sample_evenly
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, Annotation, Answer, Entity, Example, is_tag
from bertsmith.notes import Counts, Event, option

MIN_EVIDENCE = 8  # rows, words or entities. Fewer prove no mistake
PADDLE_SEPARATOR = "\x02"
_TAG_SEPARATOR = re.compile(r"(?<=\w)[,;|]")
_OFFSET = re.compile(r"-?[0-9]{1,12}")
_TWO_UTF16_UNITS = re.compile("[\U00010000-\U0010ffff]")
_TWO_HANZI = re.compile("[\u3400-\u9fff]{2}")
# What annotation tools call the parts of a span. `entity` is the label unless another key is.
_OFFSET_SUFFIXES = ("", "_offset", "_idx", "_index", "_pos", "_position", "_char", "offset")
_START_KEYS = (*(f"start{suffix}" for suffix in _OFFSET_SUFFIXES), "begin")
_END_KEYS = tuple(f"end{suffix}" for suffix in _OFFSET_SUFFIXES)
_LABEL_KEYS = ("label", "type", "labels", "entity_type", "entity_group", "tag", "tag_name", "category", "entity")
_QUOTE_KEYS = ("text", "word", "mention", "entity")

_UNLABELLED = Event("unlabelled_span", "Skipped {counted} with no label.", "span")
_BLANK = Event("blank_span", "Skipped {counted} of only spaces.", "span")
_TRIMMED = Event("trimmed_span", "Trimmed the spaces around {counted}.", "span")
_DUPLICATE = Event("duplicate_span", "Skipped {counted}.", "duplicate span")
_MOVED = Event("moved_answer", "Moved {counted} from a wrong offset to the nearest match in the context.", "answer")
_ABSENT = Event("absent_answer", "{counted} {were} not in the context: scored, but not trained on.", "answer")
_REPEATED = Event("repeated_answer", "Took the first of several matches for {counted} with no offset.", "answer")


class Span(NamedTuple):
    start: int
    end: int
    labels: list[str]
    quote: str | None = None  # the text that the file says it covers

    def matches(self, text: str, extra: int = 0) -> bool:
        """Whether it covers its quote. Tools write a line break in a quote as a space, or as `\\n`."""
        covered = text[self.start : self.end + extra]
        quote = self.quote or ""
        return quote == covered or quote.replace("\\n", " ").split() == covered.split()


def listed_entities(cell: Any) -> list[Any] | None:
    """The spans or the tags in a cell, or None if it holds another kind of list or object."""
    value = parse_nested(cell)
    if isinstance(value, dict):
        return value["entities"] if isinstance(value.get("entities"), list) else _cluener_spans(value)
    if isinstance(value, list):
        return value
    text = as_text(cell).strip()
    if text.startswith(("[", "{")):
        return None
    if PADDLE_SEPARATOR in text:
        return text.split(PADDLE_SEPARATOR)
    separator = _TAG_SEPARATOR.search(text)
    return [tag.strip() for tag in text.split(separator[0])] if separator else text.split()


def _cluener_spans(by_label: dict[str, Any]) -> list[Any] | None:
    """CLUENER has `{label: {text: [[start, end], ...]}}`."""
    spans = []
    try:
        for label, by_quote in by_label.items():
            for quote, offsets in by_quote.items():
                spans += [{"start": start, "end": end, "label": label, "text": quote} for start, end in offsets]
    except (AttributeError, TypeError, ValueError):
        return None
    return spans


def is_tag_sequence(items: list[Any]) -> bool:
    tags = list(map(as_text, items))
    return OUTSIDE in tags and fraction(map(is_tag, tags)) > 0.7


def words_in(cell: Any, tags: int | None = None) -> list[str]:
    """A list's items, or a text split at spaces. It is split otherwise if only that gives a word for each tag."""
    value = parse_nested(cell)
    if isinstance(value, list):
        return list(map(as_text, value))
    text = as_text(cell)
    if PADDLE_SEPARATOR in text:
        return text.split(PADDLE_SEPARATOR)
    splits = (text.split(), list(text), text.split(","))
    return next((words for words in splits if len(words) == tags), splits[0])


def is_by_character(sentences: Iterable[Sequence[str]]) -> bool:
    """Whether nearly every word is one character, as in Chinese corpora."""
    lengths = [len(word) for words in sentences for word in words]
    return lengths.count(1) > 50 * (len(lengths) - lengths.count(1))


def as_span(item: Any) -> Span | None:
    """Parses doccano's `[start, end, label]`, or an object with such fields."""
    quote = None
    if isinstance(item, dict):
        values = (value[0] if isinstance(value, list) and len(value) == 1 else value for value in item.values())
        inner = next((value for value in values if isinstance(value, dict)), {})  # may hold the offsets
        fields = {str(key).lower(): value for key, value in (inner | item).items() if value is not None}
        start, end, label, quote = (
            _pop(fields, keys) for keys in (_START_KEYS, _END_KEYS, _LABEL_KEYS, _QUOTE_KEYS)
        )
    elif isinstance(item, list) and list(map(type, item)) == [str, str, int, int, str]:  # a line of brat's
        _, label, start, end, quote = item
    elif isinstance(item, list | tuple) and len(item) >= 3:
        start, end, label = item[:3]
    else:
        return None
    if not _OFFSET.fullmatch(as_text(start)) or not _OFFSET.fullmatch(as_text(end)):
        return None
    labels = [as_text(own).strip() for own in (label if isinstance(label, list) else [label])]
    return Span(
        int(start),
        int(end),
        [own for own in labels if own not in ("", OUTSIDE)],
        quote if isinstance(quote, str) else None,
    )


def _pop(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def parse_spans(text: str, items: Sequence[Any], counts: Counts, inclusive_ends: bool) -> Annotation:
    entities = []
    for item in items:
        span = as_span(item)
        if span is None:
            raise InputError(f"{repr(item)[:60]} is no entity. Give each as [start, end, label].")
        span = span._replace(end=span.end + inclusive_ends)
        covered = text[span.start : span.end]
        if covered.isspace() and (span.quote is None or span.quote.isspace()) and len(items) > 1:
            counts[_BLANK] += 1
            continue
        _check_offsets(span, text)
        counts[_TRIMMED] += covered != covered.strip()
        counts[_UNLABELLED] += not span.labels
        start = span.end - len(covered.lstrip())
        entities += [Entity(start, start + len(covered.strip()), label) for label in span.labels]
    counts[_DUPLICATE] += len(entities) - len(set(entities))
    return Annotation(tuple(sorted(set(entities))))


def _check_offsets(span: Span, text: str) -> None:
    start, end, _, quote = span
    is_inside = 0 <= start < end <= len(text) and bool(text[start:end].strip())
    if is_inside and (span.matches(text) if quote is not None else not _TWO_UTF16_UNITS.search(text, 0, end)):
        return
    # JavaScript counts an emoji as two. Without a quote, only the words' boundaries can show that a tool did.
    units = text.encode("utf-16-le", "surrogatepass")
    first, last = (len(units[: 2 * offset].decode("utf-16-le", "replace")) for offset in (start, end))
    fits_units = last < end <= len(units) // 2 and (
        quote == text[first:last] if quote else _is_words(text, first, last)
    )
    if is_inside and quote is None and (_is_words(text, start, end) or not fits_units):
        return
    remedy = "Offsets count characters from 0, and the end is not included."
    if fits_units:
        remedy = "The offsets count UTF-16 units, as JavaScript does, where an emoji is two. Export code points."
    fault = f"is {text[start:end][:40]!r}" if end <= len(text) else f"ends past the text's {len(text)} characters"
    quoted = f" for {quote[:40]!r}" if quote else ""
    raise InputError(f"the entity [{start}, {end}){quoted} {fault}. {remedy}")


def _is_words(text: str, start: int, end: int) -> bool:
    """Whether a span starts and ends where words do."""
    covered = text[start:end]
    return covered == covered.strip() and not _is_inside_a_word(text, start) and not _ends_inside_a_word(text, end)


def words_of(example: Example) -> list[str]:
    text = example.texts[0]
    return [text[start:end].strip() for start, end in pairwise([*example.label.word_starts, len(text)])]


def check_tagged_words(examples: Sequence[Example]) -> None:
    """Raises if the wrong fields seem to have been taken as the words and the tags."""
    sample = sample_evenly(examples, 200)
    words = [word for example in sample for word in words_of(example)]
    if len(words) < MIN_EVIDENCE:
        return
    remedy = f"as in {' '.join(words[:6])!r}. Give {option('text_column')} the field of words."
    count_up = [a.isdecimal() and b.isdecimal() and 0 <= int(b[:9]) - int(a[:9]) <= 1 for a, b in pairwise(words)]
    if fraction(count_up) > 0.5:
        raise InputError(f"its words would be row numbers, {remedy}")
    if OUTSIDE in words and fraction(map(is_tag, words)) > 0.9:
        raise InputError(f"its words would be tags, {remedy}")
    if len(examples) >= MIN_EVIDENCE and all(len(example.label.word_starts) == 1 for example in examples):
        raise InputError("each of its sentences would be one word. Leave blank lines between sentences only.")
    labels = [entity.label for example in sample for entity in example.label.entities]
    if len(set(labels)) > max(2 * len(set(words)), MIN_EVIDENCE):
        raise InputError(f"its tags would be words, such as {labels[0]!r}. Give {option('label_column')} the tags.")


def check_unquoted_spans(examples: Sequence[Example]) -> None:
    """Spans that do not quote their text can only be checked by where they start and end."""
    spans = sample_evenly([(text, entity) for (text, *_), label in examples for entity in label.entities], 300)
    if len(spans) < MIN_EVIDENCE:
        return
    if all(text[start:end] == label for text, (start, end, label) in spans):
        raise InputError("each entity's label would be its own text. Give each as [start, end, label].")
    cut = [(text, e) for text, e in spans if not _is_words(text, e.start, e.end)]
    if len(cut) > len(spans) / 2:
        text, (start, end, _) = cut[0]
        raise InputError(
            f"most entities start or end inside a word, as {text[start:end][:40]!r} does in "
            f"{text[max(0, start - 10) : end + 10][:60]!r}. Offsets count from 0, and the end is not included. "
            'Correct them, or give each span its "text", to be checked against.'
        )


def _is_inside_a_word(text: str, offset: int) -> bool:
    """Whether it is between two digits, or two letters that have case. Scripts without spaces have no case."""
    around = text[max(0, offset - 1) : offset + 1]
    return len(around) == 2 and (around.isdigit() or all(char.lower() != char.upper() for char in around))


def _ends_inside_a_word(text: str, end: int) -> bool:
    if not _TWO_HANZI.fullmatch(text[end - 1 : end + 1]):
        return _is_inside_a_word(text, end)
    import rjieba

    # A segmenter errs too often to be trusted with more than a word that lacks just its last character.
    first = max(0, end - 20)
    around = text[first : end + 20].encode(errors="replace").decode()
    ends = {first + word_end for _, _, word_end in rjieba.tokenize(around)}
    return end not in ends and end + 1 in ends


def parse_answers(cell: Any, offset: Any, context: str, counts: Counts) -> tuple[Answer, ...]:
    """Parses a list of objects, an object of lists, or a text with its `offset`. An empty cell is "no answer"."""
    if isinstance(cell, dict):
        given = list(zip_longest(_as_list(cell["text"]), _as_list(cell.get("answer_start"))))
    elif isinstance(cell, list):
        given = [(one["text"], one.get("answer_start")) if isinstance(one, dict) else (one, None) for one in cell]
    else:
        given = [(cell, offset)]

    answers = []
    for text, start in given:
        if as_text(text).strip():
            start = int(float(as_text(start))) if as_text(start).strip() else None
            answers.append(_locate_answer(as_text(text), start, context, counts))
    return tuple(answers)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _locate_answer(text: str, start: int | None, context: str, counts: Counts) -> Answer:
    if start is not None and start >= 0 and context.startswith(text, start):
        return Answer(text, start)
    text = text.strip()
    matches = [found.start() for found in re.finditer(f"(?={re.escape(text)})", context)]
    if not matches:
        counts[_ABSENT] += 1
    elif start is not None:
        counts[_MOVED] += 1
    elif len(matches) > 1:
        counts[_REPEATED] += 1
    return Answer(text, min(matches, key=lambda match: abs(match - (start or 0)), default=None))
