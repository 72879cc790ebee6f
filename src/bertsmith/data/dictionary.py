"""A user's list of terms, one on each line."""

import re

from bertsmith.disk.lines import read_lines
from bertsmith.disk.overlap import will_read
from bertsmith.disk.paths import AnyPath, user_path
from bertsmith.errors import InputError

_MAX_TERMS = 2_000_000
_MAX_TERM_LENGTH = 200
# jieba's lines go on with a frequency and a part of speech. In English those could be the term's own words.
_JIEBA_LINE = re.compile(r"(\S*[\u3400-\u9fff]\S*)(?:\s+\d+)?(?:\s+[a-z]{1,4})?")
# A comma alone ends no term: 1,2,3-triazole has two.
_CELL_END = re.compile(r"\t|[,;，]\s*(?:\d+(?:[,;，]\s*[a-z]{1,4})?)?[,;，]{0,50}$")


def read_terms(given: AnyPath, encoding: str, errors: str = "strict") -> list[str]:
    path = user_path(given)
    will_read([path])
    terms: set[str] = set()
    for number, line in read_lines(path, encoding, errors):
        first_cell = _CELL_END.split(line.strip(), maxsplit=1)[0]
        term = first_cell.strip().strip('"')
        if len(term) > _MAX_TERM_LENGTH:
            raise InputError(
                f"{path}, line {number}: a term may have up to {_MAX_TERM_LENGTH} characters. Put one on each line."
            )
        jieba_entry = _JIEBA_LINE.fullmatch(term)
        if jieba_entry:
            term = jieba_entry[1]
        if term:
            terms.add(term)
        if len(terms) > _MAX_TERMS:
            raise InputError(f"{path} has over {_MAX_TERMS:,} terms, which is the limit.")
    if not terms:
        raise InputError(f"The dictionary {path} is empty. Put one term on each line.")
    return sorted(terms)
