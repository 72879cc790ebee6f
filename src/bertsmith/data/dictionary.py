"""A user's list of terms, one on each line."""

import re

from bertsmith.disk.lines import read_lines
from bertsmith.disk.paths import AnyPath, user_path
from bertsmith.errors import InputError

_MOST_TERMS, _LONGEST_TERM = 2_000_000, 200
# jieba's lines go on with a frequency and a part of speech. In English those could be the term's own words.
_JIEBA_LINE = re.compile(r"(\S*[\u3400-\u9fff]\S*)(?:\s+\d+)?(?:\s+[a-z]{1,4})?")
# A comma alone ends no term: 1,2,3-triazole has two.
_CELL_END = re.compile(r"\t|[,;，]\s*(?:\d+(?:[,;，]\s*[a-z]{1,4})?)?[,;，]{0,50}$")


def read_terms(given: AnyPath, encoding: str) -> list[str]:
    path = user_path(given)
    terms: set[str] = set()
    for number, line in read_lines(path, encoding):
        term = _CELL_END.split(line.strip(), maxsplit=1)[0].strip().strip('"')
        if len(term) > _LONGEST_TERM:
            raise InputError(
                f"{path}, line {number}: a term may have up to {_LONGEST_TERM} characters. Put one on each line."
            )
        if term:
            terms.add(entry[1] if (entry := _JIEBA_LINE.fullmatch(term)) else term)
        if len(terms) > _MOST_TERMS:
            raise InputError(f"{path} has over {_MOST_TERMS:,} terms, which is the limit.")
    if not terms:
        raise InputError(f"The dictionary {path} is empty. Put one term on each line.")
    return sorted(terms)
