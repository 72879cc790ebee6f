"""brat's standoff format: a `.ann` beside each `.txt` (https://brat.nlplab.org/standoff.html)."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.cells import sample_evenly
from bertsmith.data.files import common_folder, numbered_lines, whole_text
from bertsmith.data.table import Records
from bertsmith.errors import InputError
from bertsmith.notes import Counts, Event, warn_counts
from bertsmith.options import ReadOptions

_ENTITY = re.compile(r"T\S*\t(?P<label>\S+) (?P<offsets>\d+ \d+(?:;\d+ \d+)*)\t(?P<quote>.*)")
_NOT_BRAT = Event("not_brat", "Skipped {counted} other than a .txt with its .ann.", "file")
_NOT_ENTITY = Event("not_entity", "Skipped {counted} of relations, events, attributes or notes.", "line")
_DISCONTINUOUS = Event("discontinuous", "Read each fragment of {counted} as an entity.", "discontinuous span")

Entity = tuple[str, str, list[list[int]]]  # its label, its text, and the start and end of each of its fragments


def read(files: list[Path], options: ReadOptions) -> Records | None:
    candidates = [path for path in files if path.suffix in (".ann", ".txt")]
    if not any(map(_has_annotations, sample_evenly(candidates, 25))):
        return None
    annotated = list(filter(_has_annotations, candidates))
    counts = Counts({_NOT_BRAT: len(files) - len(annotated)})
    rows = []
    for path in dict.fromkeys(path.with_suffix(".txt") for path in annotated):
        entities = _read_entities(path.with_suffix(".ann"), options, counts)
        # brat counts a byte-order mark and a carriage return, unless the file got them afterwards.
        saved = whole_text(path, options, newline="")
        texts = [mark + text for mark in ("", " ") for text in (saved, saved.replace("\r\n", "\n"))]
        text = next((text for text in texts if all(_fits(entity, text) for entity in entities)), saved)
        spans = [span for entity in entities for span in _spans(entity, text, counts)]
        rows.append({"file": str(path), "text": text.rstrip(), "entities": spans})
    warn_counts(counts)
    name = str(common_folder(annotated))
    return Records.open(name, "brat", "file", partial(enumerate, rows, 1), fields_used="", task="tag")


def _has_annotations(path: Path) -> bool:
    return all(path.with_suffix(end).is_file() for end in (".ann", ".txt"))


def _read_entities(path: Path, options: ReadOptions, counts: Counts) -> list[Entity]:
    entities = []
    for number, line in numbered_lines(path, options):
        if found := _ENTITY.fullmatch(line.rstrip("\n")):
            fragments = [list(map(int, fragment.split())) for fragment in found["offsets"].split(";")]
            entities.append((found["label"], found["quote"], fragments))
        elif line.startswith("T"):
            raise InputError(
                f"{path}, line {number}: an entity is its id, a tab, `TYPE START END`, a tab and text."
            )
        elif line.strip():
            counts[_NOT_ENTITY] += 1
    return entities


def _fits(entity: Entity, text: str) -> bool:
    _, quote, fragments = entity
    return " ".join(text[start:end] for start, end in fragments) == quote


def _spans(entity: Entity, text: str, counts: Counts) -> list[dict[str, Any]]:
    """An entity that only a line break interrupts stays one. One with words between its fragments is split."""
    label, quote, fragments = entity
    first, last = fragments[0][0], fragments[-1][1]
    if text[first:last].split() == quote.split() or not _fits(entity, text):
        return [{"start": first, "end": last, "label": label, "text": quote}]
    counts[_DISCONTINUOUS] += 1
    return [{"start": start, "end": end, "label": label, "text": text[start:end]} for start, end in fragments]
