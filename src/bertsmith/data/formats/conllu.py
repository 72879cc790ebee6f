"""CoNLL-U, as in https://universaldependencies.org/format.html."""

import re
from pathlib import Path

from bertsmith.data.cells import fraction
from bertsmith.data.files import numbered_lines, warn_file_counts
from bertsmith.data.formats.conll import COMMENTS, Block, Line, sentence_table
from bertsmith.data.table import Records
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE
from bertsmith.notes import Counts, Event
from bertsmith.options import ReadOptions

_FIELDS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_ID = re.compile(r"\d+(?P<no_word>[-.]\d+)?")
# The format has no field for entities. Corpora keep them in `misc`, alone or as `name=`, `NE=` or `ner=`.
_ENTITY = re.compile(r"(?:^|\|)(?:(?i:name|ner?)=)?([BIESLU]-[^|]+)")
_NOT_WORDS = Event("not_a_word", "Skipped {counted} of ranges such as 2-3, or empty nodes such as 8.1.", "line")


def matches(lines: list[str]) -> bool:
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip() and not line.startswith("#")]
    fitting = [len(row) == len(_FIELDS) and bool(_ID.fullmatch(row[0])) for row in rows]
    return fraction(fitting) > 0.9 and any("_" in row for row in rows)


def read(path: Path, options: ReadOptions) -> Records:
    blocks: list[Block] = [[]]
    counts = Counts()
    for number, line in numbered_lines(path, options):
        fields = [field.strip() for field in line.split("\t")]
        word_id = _ID.fullmatch(fields[0])
        if not line.strip():
            blocks.append([])
        elif line.startswith("#") or (blocks == [[]] and not word_id and len(fields) == 1):
            counts[COMMENTS] += 1
        elif not word_id or len(fields) < len(_FIELDS):
            raise InputError(f"{path}, line {number}: CoNLL-U has a word's number and nine more fields, with tabs.")
        elif word_id["no_word"]:
            counts[_NOT_WORDS] += 1
        else:
            entity = _ENTITY.search(fields[len(_FIELDS) - 1])
            blocks[-1].append(Line(number, [*fields[: len(_FIELDS)], entity[1] if entity else OUTSIDE]))
    warn_file_counts(path, counts)
    has_entities = any(line.fields[-1] != OUTSIDE for block in blocks for line in block)
    return sentence_table(str(path), "CoNLL-U", "line", blocks, [*_FIELDS, "ner" if has_entities else ""], options)
