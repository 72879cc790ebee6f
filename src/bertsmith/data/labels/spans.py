"""The entities of a text, from tags on its words or from character spans."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from bertsmith.data.labels.tags import OUTSIDE, Entity, entities_of, is_tag
from bertsmith.data.tables.cells import as_text, structured
from bertsmith.errors import InputError

_AFTER_EMOJI = "entities after an emoji or a rare hanzi, which are misplaced if the offsets count UTF-16 units"
_UTF16 = "The offsets count UTF-16 units, as JavaScript does, where an emoji is two. Export them as code points."
_TWO_UTF16_UNITS = re.compile("[\U00010000-\U0010ffff]")


class Annotation(NamedTuple):
    entities: tuple[Entity, ...]  # in characters
    word_starts: Sequence[int] = ()  # if the file gave words


def from_tags(words: Sequence[str], tags: Sequence[str], gap: str, bare: str) -> tuple[str, Annotation]:
    starts = list(accumulate((len(word) + len(gap) for word in words), initial=0))
    entities = (
        Entity(starts[start], starts[end] - len(gap), label) for start, end, label in entities_of(tags, bare)
    )
    return gap.join(words), Annotation(tuple(entities), starts[:-1])


def is_span(value: Any) -> bool:
    if isinstance(value, dict):
        return "start" in value or "start_offset" in value
    return isinstance(value, list | tuple) and len(value) >= 3 and all(isinstance(n, int) for n in value[:2])


def listed_entities(cell: Any) -> list[Any] | None:
    """The spans or the tags in a cell, or None if it holds something else."""
    value = structured(cell)
    value = value.get("entities") if isinstance(value, dict) else value
    if isinstance(value, list):
        return value
    return None if as_text(cell).lstrip().startswith(("[", "{")) else as_text(cell).split()


def holds_entities(cell: Any, words: int) -> bool:
    """Spans, tags, or a list with an item for each of the `words` beside it."""
    items = listed_entities(cell) or []
    tags = len(items) > 1 and OUTSIDE in items and all(isinstance(item, str) and is_tag(item) for item in items)
    return tags or any(map(is_span, items[:1])) or (isinstance(cell, list) and len(items) == words > 0)


def from_spans(text: str, spans: Sequence[Any], remarks: Counter[str]) -> Annotation:
    """doccano's `[start, end, label]`, or objects with those fields."""
    entities = set()
    first_emoji = _TWO_UTF16_UNITS.search(text)
    for span in spans:
        start, end, label = _checked(text, span)
        quoted = text[start:end]
        if not (isinstance(span, dict) and "text" in span) and first_emoji and first_emoji.start() < end:
            # No row can prove it, so the user is shown one.
            doubt = f"{_AFTER_EMOJI} (check that {quoted[:40]!r} is meant)"
            remarks[next((remark for remark in remarks if remark.startswith(_AFTER_EMOJI)), doubt)] += 1
        remarks["entities that were trimmed of spaces"] += quoted != quoted.strip()
        start += len(quoted) - len(quoted.lstrip())
        entities.add(Entity(start, start + len(quoted.strip()), label))
    remarks["entities that are given twice, and count once"] += len(spans) - len(entities)
    return Annotation(tuple(sorted(entities)))


def _checked(text: str, span: Any) -> Entity:
    quoted = None
    if isinstance(span, dict):
        start, end = (span.get(edge, span.get(f"{edge}_offset")) for edge in ("start", "end"))
        label, quoted = span.get("label", span.get("type")), span.get("text")
    else:
        start, end, label = span[:3] if is_span(span) else (None, None, None)
    if not isinstance(start, int) or not isinstance(end, int) or not as_text(label).strip():
        raise InputError(f"{repr(span)[:60]} is no entity. Give each as [start, end, label].")
    if 0 <= start < end <= len(text) and text[start:end].strip() and quoted in (None, text[start:end]):
        return Entity(start, end, as_text(label).strip())
    units = text.encode("utf-16-le", "surrogatepass")
    in_utf16 = units[2 * start : 2 * end].decode("utf-16-le", "replace")
    fits_utf16 = 0 <= start < end <= len(units) // 2 != len(text) and quoted in (None, in_utf16)
    fault = f"is {text[start:end][:40]!r}" if end <= len(text) else f"ends past the text's {len(text)} characters"
    remedy = _UTF16 if fits_utf16 else "Offsets count characters from 0, and the end is not included."
    raise InputError(f"the entity [{start}, {end}){f' for {quoted!r}' if quoted else ''} {fault}. {remedy}")
