"""Tag schemes: IOB1, BIO, BIOES, BMES and BILOU, to spans and back."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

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
