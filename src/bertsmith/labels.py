"""Labelled examples, and pure functions on labels: sorting, merging variants, Python types and tag schemes.

`data/` produces these types, and tasks and model folders use them without importing any reader.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple
from unicodedata import normalize

from bertsmith.notes import counted, warn

OUTSIDE = "O"
# A tag scheme is four letters: for an entity's first, middle and last word, and for an entity of one word.
BIO = "BIIB"
_TAG_FORMS = (
    re.compile(r"(?P<letter>[BIESMLU])(?P<label>)"),
    re.compile(r"(?P<letter>[BIESMLU])[-_](?P<label>.+)", re.IGNORECASE),
    re.compile(r"(?P<label>.+)[-_](?P<letter>[BIESM])"),
)
_AS_BIOES = {"M": "I", "L": "E", "U": "S"}
_UNTYPED = "_"  # the label of tags that are just a letter, as in word segmentation

_INTEGER = re.compile(r"\+?(-?\d+)(?:\.0*)?")
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE][-+]\d\d")
_DECIMAL = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "是"), True) | dict.fromkeys(("0", "false", "no", "否"), False)
_LABEL_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": {"False": False, "True": True}.__getitem__,
}


class Example(NamedTuple):
    texts: tuple[str, ...]
    # classify: str. multilabel: a tuple of str. regress: float. choice: int. tag: Annotation.
    # qa: a tuple of Answer. similarity: float, or None for a pair with no score.
    label: Any


class Entity(NamedTuple):
    start: int
    end: int
    label: str


class Annotation(NamedTuple):
    entities: tuple[Entity, ...]  # with character offsets
    word_starts: Sequence[int] = ()  # if the file was split into words


class Answer(NamedTuple):
    text: str
    start: int | None  # None if the text is not in the context


class SplitText(str):
    """A text that remembers its file's word boundaries, so that a tagger can use the same words."""

    __slots__ = ("word_starts",)
    word_starts: Sequence[int]

    @staticmethod
    def of(words: Sequence[str], gap: str) -> "SplitText":
        text = SplitText(gap.join(words))
        text.word_starts = list(accumulate((len(word) + len(gap) for word in words), initial=0))[:-1]
        return text

    def word_ranges(self) -> Iterable[tuple[int, int]]:
        """The offsets of each word, including the gap after it."""
        return pairwise([*self.word_starts, len(self)])


@dataclass(frozen=True)
class ColumnSchema:
    """What is known of a file before it is opened, from a model or the previous file. Models store it."""

    task: str | None = None
    sides: int | None = None  # the number of texts in a row
    texts: Sequence[str] = ()  # the text columns: headers, or numbers from 1
    label: str | None = None
    width: int | None = None  # of a table with no header. The column numbers hold only for a table of this width
    first_choice: int = 0  # whether the choices are numbered from 0 or from 1
    label_names: Sequence[str] = ()  # by the number that the training file gave each label
    missing: Sequence[str] | None = None  # the cells that the user said mean "no label"
    decimal: str | None = None  # the labels' decimal mark, if they showed it or the user named it


NO_SCHEMA = ColumnSchema()


class Place(NamedTuple):
    """Where an example is in its file."""

    row: int  # from 0, counting labelled and unlabelled rows
    name: str  # the file and line


@dataclass(frozen=True)
class Dataset:
    name: str
    task: str
    examples: list[Example]
    layout: ColumnSchema  # what to expect of the next file
    scheme: str = BIO
    by_character: bool = False  # whether the file tags characters rather than words
    places: Sequence[Place] = ()  # of each labelled example, if `read_dataset` was asked for them
    rows_read: int = 0  # labelled or not
    label_type: str = "str"  # the Python type of labels that were given in memory


@dataclass(frozen=True)
class PairsDataset(Dataset):
    """Queries with their relevant documents, and no labels."""

    negatives: Mapping[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)  # by an example's texts


def label_key(label: str) -> str:
    """A key that is equal for variants of one label: ` Good` and `good.`, `1.0` and `1`."""
    label = " ".join(normalize("NFKC", label).split())
    label = label.rstrip(".。") or label
    if _EXPONENT.fullmatch(label):  # as a spreadsheet may format any number
        label = f"{float(label):.15g}"
    integer = _INTEGER.fullmatch(label)
    return integer[1] if integer else label.casefold()


def in_order(labels: Iterable[str]) -> list[str]:
    """Sorts labels: numbers first, by value, and then names."""
    return sorted(labels, key=lambda label: (float(label) if _DECIMAL.fullmatch(label) else math.inf, label))


def merge_label_variants(labels: Iterable[str], known: Sequence[str], source: str) -> dict[str, str]:
    """Maps each variant of a label to its standard spelling: a known label, or else the most frequent variant."""
    counts = Counter(labels)
    exact = set(known)
    by_key = {label_key(label): label for label in known}
    standard = {}
    for label, _ in counts.most_common():
        standard[label] = label if label in exact else by_key.setdefault(label_key(label), label)
    if variants := [label for label in standard if standard[label] != label]:
        merged = counted(sum(counts[label] for label in variants), "label variant")
        warn(f"Merged {merged} in {source}, such as {variants[0]!r} into {standard[variants[0]]!r}.")
    return standard


def as_boolean(label: str) -> bool | None:
    """True for a label such as `1` or `yes`, False for `0` or `no`, and None for any other."""
    return _BOOLEANS.get(label_key(label))


def typed_labels(labels: Sequence[str], label_type: str) -> dict[str, Any]:
    """Maps each label to the number or boolean that it was given as in Python. Empty if the labels stay strings."""
    try:
        return {label: _LABEL_TYPES[label_type](label) for label in labels}
    except (KeyError, ValueError):
        return {}


def with_typed_labels(prediction: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The prediction with its labels replaced by their `typed_labels`."""
    if "reason" in prediction:
        return prediction
    typed = prediction | {"scores": {values[label]: score for label, score in prediction["scores"].items()}}
    if "labels" in prediction:
        return typed | {"labels": [values[label] for label in prediction["labels"]]}
    return typed | {"label": values.get(prediction["label"])}


@lru_cache(maxsize=2**16)
def _letter_and_label(tag: str) -> tuple[str, str]:
    """`("B", "PER")` for `B-PER`, and `("", "PER")` for a tag with no prefix."""
    for form in _TAG_FORMS:
        if found := form.fullmatch(tag):
            return found["letter"].upper(), found["label"] or _UNTYPED
    return "", tag


def is_tag(text: str) -> bool:
    """Whether the text is a tag of IOB1, BIO, BIOES, BMES or BILOU."""
    letter, _ = _letter_and_label(text)
    return text.upper() == OUTSIDE or bool(letter)


def split_tag(tag: str, bare: str = "I") -> tuple[str, str]:
    """A tag's role, one of B, I, E, S and O, and its label. A tag with no prefix has the role `bare`."""
    if tag.upper() == OUTSIDE:
        return OUTSIDE, ""
    letter, label = _letter_and_label(tag)
    if not letter:
        return bare, label
    return _AS_BIOES.get(letter, letter), label


def bare_role(tags: Iterable[str]) -> str:
    """The role of unprefixed tags. With O tags, a run of `PER` is one entity. Without, each word is its own."""
    return "I" if OUTSIDE in map(str.upper, tags) else "S"


def scheme_of(tags: Iterable[str]) -> str:
    letters = {_letter_and_label(tag)[0] for tag in tags} - {""}
    if letters <= {"B", "I"}:
        return BIO
    if letters & {"L", "U"}:
        return "BILU"
    return "BMES" if "M" in letters else "BIES"


def entities_of(tags: Sequence[str], bare: str = "I") -> list[Entity]:
    """Entities with word offsets. As in conlleval, a tag that cannot continue an entity starts a new one."""
    entities: list[Entity] = []
    is_open = False
    split = {tag: split_tag(tag, bare) for tag in set(tags)}
    for index, tag in enumerate(tags):
        role, label = split[tag]
        if role in "IE" and is_open and entities[-1].label == label:
            entities[-1] = Entity(entities[-1].start, index + 1, label)
        elif role != OUTSIDE:
            entities.append(Entity(index, index + 1, label))
        is_open = role in "BI"
    return entities


def tags_of(entities: Iterable[Entity], words: int, scheme: str) -> list[str]:
    """The inverse of `entities_of`, for a sentence of this many words."""
    first, middle, last, single = list(scheme)
    tags = [OUTSIDE] * words
    for start, end, label in entities:
        length = end - start
        letters = single if length == 1 else first + middle * (length - 2) + last
        tags[start:end] = [f"{letter}-{label}" for letter in letters]
    return tags


def tag_set(labels: Iterable[str], scheme: str) -> list[str]:
    """Every tag that the scheme has for these entity types."""
    letters = dict.fromkeys(scheme)
    return [OUTSIDE, *(f"{letter}-{label}" for label in labels for letter in letters)]


def from_tags(words: Sequence[str], tags: Sequence[str], gap: str, bare: str) -> tuple[str, Annotation]:
    """Joins tagged words into a text, and returns it with its entities."""
    text = SplitText.of(words, gap)
    starts = text.word_starts
    entities = []
    for first, after, label in entities_of(tags, bare):
        entities.append(Entity(starts[first], starts[after - 1] + len(words[after - 1]), label))
    return text, Annotation(tuple(entities), starts)
