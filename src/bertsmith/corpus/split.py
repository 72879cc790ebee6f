"""Setting labelled rows aside for validation."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from numbers import Real
from random import Random

from bertsmith.errors import InputError

_NOT_A_LETTER = re.compile(r"[\W_]+")
_SHARE = re.compile(r"(?P<number>\d*[.,]?\d+)(?P<percent>%?)")
_MOST_ROWS, _ENOUGH_ROWS = 2000, 50


def held_out_share(valid: object) -> float | None:
    """The share that --valid asks for, as in `0.2` or `20%`. None if it gives files or rows instead."""
    if isinstance(valid, list | tuple) and len(valid) == 1:
        valid = valid[0]  # the command line gives a list of paths
    if isinstance(valid, Real):
        share = float(valid)
    elif isinstance(valid, str | os.PathLike) and not os.path.exists(valid):
        found = _SHARE.fullmatch(os.fspath(valid))
        if not found:
            return None
        share = float(found["number"].replace(",", ".")) / (100 if found["percent"] else 1)
    else:
        return None
    if not 0 < share < 1:
        raise InputError(f"A share for --valid lies between 0 and 1, such as 0.2 or 20%, and this is {valid}.")
    return share


def twin_key(texts: Sequence[str]) -> str:
    """Equal for texts that differ only in punctuation, spacing and case, and for a pair in either order."""
    return "\n".join(sorted(_NOT_A_LETTER.sub("", text).casefold() or text.strip() for text in texts))


def validation_rows(
    keys: Sequence[str], classes: Sequence[Sequence[Hashable]], seed: int, share: float | None = None
) -> set[int]:
    """This share of each class. By default it is a tenth of the rows, or up to a fifth of a small set.

    Rows with one key stay together. Every class keeps a row for training.
    """
    if share is None:
        share = min(max(0.1 * len(keys), min(0.2 * len(keys), _ENOUGH_ROWS)), _MOST_ROWS) / len(keys)
    left = Counter(name for names in classes for name in names)
    groups, strata = defaultdict(list), defaultdict(list)
    for row, key in enumerate(keys):
        groups[key].append(row)
    for rows in groups.values():
        strata[min((name for row in rows for name in classes[row]), key=left.__getitem__, default=None)].append(
            rows
        )
    random, chosen, owed = Random(seed), set[int](), 0.0
    for stratum in sorted(strata.values(), key=len):
        random.shuffle(stratum)
        owed += share * sum(map(len, stratum))
        for rows in stratum:
            if owed < 0.5:
                break
            taken = Counter(name for row in rows for name in classes[row])
            fits = len(rows) <= max(2 * owed, 0 if chosen else len(keys) / 3)
            if fits and all(left[name] > number for name, number in taken.items()):
                chosen.update(rows)
                left.subtract(taken)
                owed -= len(rows)
    return chosen
