"""The likeliest sequence of tags among those that are possible."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.labels.tags import bare_role, split_tag
from bertsmith.tasks.protocol import PAUSE, Stepwise


class TagPaths:
    def __init__(self, tags: Sequence[str], opens_with_inside: bool) -> None:
        self.bare = bare_role(tags)
        roles, labels = map(np.array, zip(*(split_tag(tag, self.bare) for tag in tags), strict=True))
        marks_ends = "E" in roles
        self._may_start = ~np.isin(roles, ["I", "E"]) | (opens_with_inside and not marks_ends)
        is_open = np.isin(roles, ["B", "I"])
        self._may_end = ~(is_open & marks_ends)
        # Any tag that may end leads to any that may start. Only the few other ways are listed, so that time and
        # memory grow with the number of tags and not with its square. -1 fills a row up.
        open_tags = defaultdict(list)
        for tag in np.flatnonzero(is_open):
            open_tags[labels[tag]].append(tag)
        self._continued = np.full((len(tags), max(map(len, open_tags.values()), default=0)), -1)
        for tag in np.flatnonzero(np.isin(roles, ["I", "E"])):
            self._continued[tag, : len(open_tags[labels[tag]])] = open_tags[labels[tag]]

    def _is_possible(self, path: NDArray[np.intp]) -> bool:
        before, after = path[:-1], path[1:]
        starts_anew = self._may_end[before] & self._may_start[after]
        continues = (self._continued[after] == before[:, None]).any(1)
        return bool(self._may_start[path[0]] and self._may_end[path[-1]] and (starts_anew | continues).all())

    def best(self, logits: NDArray[np.float32]) -> Stepwise[list[int]]:
        """By Viterbi's algorithm, from the logits [words, tags]."""
        likeliest = logits.argmax(1)
        if self._is_possible(likeliest):
            return likeliest.tolist()
        totals, pointers = np.where(self._may_start, logits[0].astype(np.float64), -np.inf), []
        for row in logits[1:]:
            best_end = np.where(self._may_end, totals, -np.inf).argmax()
            ways = np.column_stack(
                [np.where(self._may_start & self._may_end[best_end], best_end, -1), self._continued]
            )
            arriving = np.where(ways < 0, -np.inf, totals[ways])
            # There are at most 20,000 tags, and a pointer for each of them at each word.
            pointers.append(ways[np.arange(len(ways)), arriving.argmax(1)].astype(np.int16))
            totals = arriving.max(1) + row
            yield PAUSE
        path = [int(np.where(self._may_end, totals, -np.inf).argmax())]
        for previous in reversed(pointers):
            path.append(int(previous[path[-1]]))
        return path[::-1]
