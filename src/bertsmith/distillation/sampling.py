"""The two samples of `distill`: the texts that fit in memory, and those of them that suit the budget."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from random import Random

from bertsmith.labels import Example

MAX_SIZE = 2**27  # of the unlabelled rows in memory, by `size_of`
_ROW_OVERHEAD = 200
_BYTES_PER_TOKEN = 4  # of UTF-8: a little more in English, and 3 in Chinese


def size_of(row: Example) -> int:
    """Roughly the memory that it takes."""
    return _ROW_OVERHEAD + sum(map(len, row.texts))


def estimated_tokens(row: Example) -> float:
    return sum(2 + len(text.encode(errors="replace")) / _BYTES_PER_TOKEN for text in row.texts)


def take_up_to(rows: Iterator[Example], limit: int) -> tuple[list[Example], bool]:
    """Returns the first rows, up to a size of `limit`, and whether those are all."""
    taken = []
    for row in rows:
        taken.append(row)
        limit -= size_of(row)
        if limit < 0:
            return taken, False
    return taken, True


def reservoir(rows: Iterable[Example], limit: int) -> list[Example]:
    """A random sample of a size up to `limit`, in one pass. It keeps its order, and is the same in every run."""
    random = Random(0)
    kept: list[tuple[float, int, Example]] = []
    size = 0
    lowest = 0.0  # else a short row could fill a gap that a long one has left
    for number, row in enumerate(rows):
        if (priority := random.random()) >= lowest:
            heapq.heappush(kept, (priority, number, row))
            size += size_of(row)
        while size > limit and len(kept) > 1:
            lowest, _, dropped = heapq.heappop(kept)
            size -= size_of(dropped)
    return [row for _, _, row in sorted(kept, key=lambda entry: entry[1])]


def even_sample(sources: Sequence[Sequence[Example]], tokens: float, seed: int) -> list[Example]:
    """Random rows of about so many tokens. Each source gives as many tokens as the others, or all that it has."""
    random = Random(seed)
    turns: list[tuple[float, float, Example]] = []
    for rows in sources:
        given = 0.0
        for row in random.sample(rows, len(rows)):
            size = estimated_tokens(row)
            turns.append((given, size, row))
            given += size
            if given >= tokens:
                break
    sample = []
    for _, size, row in sorted(turns, key=lambda turn: turn[0]):
        sample.append(row)
        tokens -= size
        if tokens <= 0:
            break
    return sample
