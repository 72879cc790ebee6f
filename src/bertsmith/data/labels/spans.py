"""The entities of a text, from tags on its words or from character spans."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from bertsmith.data.tables.cells import as_text, structured
from bertsmith.errors import InputError

# Tag schemes: IOB1, BIO, BIOES, BMES and BILOU, to spans and back.
OUTSIDE = "O"
# The letters for an entity's first, middle and last word, and for an entity of one word.
BIO = "BIIB"
_FORMS = (
    re.compile(r"(?P<letter>[BIESMLU])(?P<label>)"),
    re.compile(r"(?P<letter>[BIESMLU])[-_](?P<label>.+)", re.IGNORECASE),
    re.compile(r"(?P<label>.+)[-_](?P<letter>[BIESM])"),
)
_ROLES = {"M": "I", "L": "E", "U": "S"}
# The label of bare tags, which mark words and have no type.
_UNTYPED = "_"


class Entity(NamedTuple):
    start: int
    end: int
    label: str


@lru_cache(maxsize=2**16)
def _letter_and_label(tag: str) -> tuple[str, str]:
    """`("B", "PER")` for `B-PER`, and `("", "PER")` for a tag with no prefix."""
    for form in _FORMS:
        found = form.fullmatch(tag)
        if found:
            return found["letter"].upper(), found["label"] or _UNTYPED
    return "", tag


def is_tag(text: str) -> bool:
    letter, _ = _letter_and_label(text)
    return text.upper() == OUTSIDE or bool(letter)


def split_tag(tag: str, bare: str = "I") -> tuple[str, str]:
    """A tag's role, one of B, I, E, S and O, and its label. A tag with no prefix has the role `bare`."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE, ""
    letter, label = _letter_and_label(tag)
    if not letter:
        return bare, label
    return _ROLES.get(letter, letter), label


def bare_role(tags: Iterable[str]) -> str:
    """Beside O, a run of `PER` is one entity. With no O, as in parts of speech, each word stands alone."""
    return "I" if OUTSIDE in map(str.upper, tags) else "S"


def scheme_of(tags: Iterable[str]) -> str:
    letters = {_letter_and_label(tag)[0] for tag in tags} - {""}
    if letters <= {"B", "I"}:
        return BIO
    if letters & {"L", "U"}:
        return "BILU"
    return "BMES" if "M" in letters else "BIES"


def entities_of(tags: Sequence[str], bare: str = "I") -> list[Entity]:
    """Entities in word positions. As in conlleval, a tag that cannot continue an entity starts a new one."""
    entities: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        role, label = split_tag(tag, bare)
        if role in "IE" and is_open and entities[-1].label == label:
            entities[-1] = Entity(entities[-1].start, index + 1, label)
        elif role != OUTSIDE:
            entities.append(Entity(index, index + 1, label))
        is_open = role in "BI"
    return entities


def tags_of(entities: Iterable[Entity], words: int, scheme: str) -> list[str]:
    first, middle, last, single = list(scheme)
    tags = [OUTSIDE] * words
    for start, end, label in entities:
        length = end - start
        letters = single if length == 1 else first + middle * (length - 2) + last
        tags[start:end] = [f"{letter}-{label}" for letter in letters]
    return tags


def tag_set(labels: Iterable[str], scheme: str) -> list[str]:
    letters = dict.fromkeys(scheme)
    return [OUTSIDE, *(f"{letter}-{label}" for label in labels for letter in letters)]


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


class Annotation(NamedTuple):
    entities: tuple[Entity, ...]  # in characters
    word_starts: Sequence[int] = ()  # if the file gave words


class SplitText(str):
    """A text that remembers the words of the file that it came from, so that a tagger can keep to them."""

    __slots__ = ("word_starts",)
    word_starts: Sequence[int]

    @staticmethod
    def of(words: Sequence[str], gap: str) -> "SplitText":
        text = SplitText(gap.join(words))
        text.word_starts = list(accumulate((len(word) + len(gap) for word in words), initial=0))[:-1]
        return text

    def word_ranges(self) -> Iterable[tuple[int, int]]:
        """Each word with the gap after it."""
        return pairwise([*self.word_starts, len(self)])


class Span(NamedTuple):
    start: int
    end: int
    label: str
    quote: str | None = None  # the text that the file says it covers


def from_tags(words: Sequence[str], tags: Sequence[str], gap: str, bare: str) -> tuple[str, Annotation]:
    text = SplitText.of(words, gap)
    starts = text.word_starts
    entities = []
    for first, after, label in entities_of(tags, bare):
        entities.append(Entity(starts[first], starts[after - 1] + len(words[after - 1]), label))
    return text, Annotation(tuple(entities), starts)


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
