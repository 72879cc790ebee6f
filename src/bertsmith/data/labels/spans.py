"""The entities of a text, from tags on its words or from character spans."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from bertsmith.data.tables.cells import as_text, structured
from bertsmith.errors import InputError
from bertsmith.labels import BIO as BIO
from bertsmith.labels import OUTSIDE as OUTSIDE
from bertsmith.labels import Annotation as Annotation
from bertsmith.labels import Entity as Entity
from bertsmith.labels import SplitText as SplitText
from bertsmith.labels import bare_role as bare_role
from bertsmith.labels import entities_of as entities_of
from bertsmith.labels import from_tags as from_tags
from bertsmith.labels import is_tag as is_tag
from bertsmith.labels import scheme_of as scheme_of
from bertsmith.labels import split_tag as split_tag
from bertsmith.labels import tag_set as tag_set
from bertsmith.labels import tags_of as tags_of

# Tag schemes: IOB1, BIO, BIOES, BMES and BILOU, to spans and back.
_AFTER_EMOJI = "entities after an emoji or a rare hanzi, which are misplaced if the offsets count UTF-16 units"
_UTF16 = "The offsets count UTF-16 units, as JavaScript does, where an emoji is two. Export them as code points."
_TWO_UTF16_UNITS = re.compile("[\U00010000-\U0010ffff]")
# What the tools call the parts of a span. `entity` is the label unless another key is.
_EDGE_KEYS = ("{}", "{}_offset", "{}_idx", "{}_index", "{}_pos", "{}_char", "{}offset")
_LABEL_KEYS = ("label", "type", "labels", "entity_type", "entity_group", "tag", "category", "entity")
_QUOTE_KEYS = ("text", "word", "mention", "entity")
_OFFSET = re.compile(r"-?[0-9]{1,12}")
_TAG_SEPARATOR = re.compile(r"(?<=\w)[,;|]")
_PADDLE_SEPARATOR = "\x02"


class Span(NamedTuple):
    start: int
    end: int
    label: str
    quote: str | None = None  # the text that the file says it covers


def listed_entities(cell: Any) -> list[Any] | None:
    """The spans or the tags in a cell, or None if it holds another kind of list or object."""
    value = structured(cell)
    if isinstance(value, dict):
        return value["entities"] if isinstance(value.get("entities"), list) else _cluener_spans(value)
    if isinstance(value, list):
        return value
    text = as_text(cell).strip()
    if text.startswith(("[", "{")):
        return None
    if _PADDLE_SEPARATOR in text:
        return text.split(_PADDLE_SEPARATOR)
    separator = _TAG_SEPARATOR.search(text)
    return [tag.strip() for tag in text.split(separator[0])] if separator else text.split()


def _cluener_spans(by_label: dict[str, Any]) -> list[Any] | None:
    """CLUENER has `{label: {text: [[start, end], ...]}}`."""
    spans = []
    try:
        for label, by_quote in by_label.items():
            for quote, places in by_quote.items():
                spans += [{"start": start, "end": end, "label": label, "text": quote} for start, end in places]
    except (AttributeError, TypeError, ValueError):
        return None
    return spans


def words_in(cell: Any, tags: int | None = None) -> list[str]:
    """A list, or a text split at its spaces. It is split otherwise if only that gives as many words as `tags`."""
    value = structured(cell)
    if isinstance(value, list):
        return list(map(as_text, value))
    text = as_text(cell)
    if _PADDLE_SEPARATOR in text:
        return text.split(_PADDLE_SEPARATOR)
    splits = (text.split(), list(text), text.split(","))
    return next((words for words in splits if len(words) == tags), splits[0])


def as_span(item: Any) -> Span | None:
    """From doccano's `[start, end, label]`, or from an object with such fields."""
    quote = None
    if isinstance(item, dict):
        fields = {str(key).lower(): value for key, value in item.items() if value is not None}
        start = _take(fields, [key.format("start") for key in _EDGE_KEYS] + ["begin"])
        end = _take(fields, [key.format("end") for key in _EDGE_KEYS])
        label = _take(fields, _LABEL_KEYS)
        quote = _take(fields, _QUOTE_KEYS)
        if isinstance(label, list) and label:
            label = label[0]
    elif isinstance(item, list | tuple) and len(item) >= 3:
        start, end, label = item[:3]
    else:
        return None
    if not _OFFSET.fullmatch(as_text(start)) or not _OFFSET.fullmatch(as_text(end)):
        return None
    return Span(int(start), int(end), as_text(label).strip(), quote if isinstance(quote, str) else None)


def _take(fields: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def quotes(span: Span, text: str, extra: int = 0) -> bool:
    """Whether the span's quote is what it covers. Tools write a line break in a quote as a space, or as `\\n`."""
    covered = text[span.start : span.end + extra]
    quote = span.quote or ""
    return quote == covered or quote.replace("\\n", " ").split() == covered.split()


def ends_are_inclusive(rows: Iterable[tuple[str, Sequence[Any]]]) -> bool:
    """Whether the spans' own quotes show that their ends are inclusive. A row is a text and its spans."""
    inclusive = exclusive = 0
    for text, items in rows:
        for span in map(as_span, items):
            if span and span.quote:
                inclusive += quotes(span, text, extra=1)
                exclusive += quotes(span, text)
    return inclusive > exclusive


def from_spans(text: str, items: Sequence[Any], remarks: Counter[str], inclusive_ends: bool = False) -> Annotation:
    entities = set()
    first_emoji = _TWO_UTF16_UNITS.search(text)
    for item in items:
        span = as_span(item)
        if span is None or not span.label:
            raise InputError(f"{repr(item)[:60]} is no entity. Give each as [start, end, label].")
        if inclusive_ends:
            span = span._replace(end=span.end + 1)
        _check(span, text)

        covered = text[span.start : span.end]
        if span.quote is None and first_emoji and first_emoji.start() < span.end:
            # No row can prove it, so the user is shown the first.
            shown = next((remark for remark in remarks if remark.startswith(_AFTER_EMOJI)), None)
            remarks[shown or f"{_AFTER_EMOJI} (check that {covered[:40]!r} is meant)"] += 1
        remarks["entities that were trimmed of spaces"] += covered != covered.strip()
        start = span.end - len(covered.lstrip())
        entities.add(Entity(start, start + len(covered.strip()), span.label))
    remarks["entities that are given twice, and count once"] += len(items) - len(entities)
    return Annotation(tuple(sorted(entities)))


def _check(span: Span, text: str) -> None:
    start, end, _, quote = span
    if 0 <= start < end <= len(text) and text[start:end].strip() and (quote is None or quotes(span, text)):
        return
    units = text.encode("utf-16-le", "surrogatepass")
    in_utf16 = units[2 * start : 2 * end].decode("utf-16-le", "replace")
    has_long_characters = len(units) // 2 != len(text)
    fits_utf16 = has_long_characters and 0 <= start < end <= len(units) // 2 and quote in (None, in_utf16)
    fault = f"is {text[start:end][:40]!r}" if end <= len(text) else f"ends past the text's {len(text)} characters"
    remedy = _UTF16 if fits_utf16 else "Offsets count characters from 0, and the end is not included."
    quoted = f" for {quote[:40]!r}" if quote else ""
    raise InputError(f"the entity [{start}, {end}){quoted} {fault}. {remedy}")
