"""Guessing the token behind each `[MASK]`, and the word or phrase behind several in a row."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import islice
from typing import Any, ClassVar

from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.nn.batch import PackedBatch
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.pretrained.guessing import GUESSES, Candidates, Guesser, Guesses
from bertsmith.tasks.protocol import PAUSE, Abstaining, JoinedText, Stepwise, Window, read_in_windows
from bertsmith.text.counting import CountingTokenizer
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.windows import overlapping

# Each mask of a phrase costs a pass for every beam.
_BEAMS, _LONGEST_PHRASE, _MOST_PHRASES = 8, 8, 16


def mask_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    return re.compile(rf"\[MASK\]|{re.escape(tokenizer.vocabulary.specials.mask)}", re.IGNORECASE)


def pieces_with_masks(side: str, tokenizer: Tokenizer, counting: CountingTokenizer) -> list[int]:
    """The ids of a text in which `[MASK]` and the model's own mask token both stand for a mask."""
    stretches = mask_pattern(tokenizer).split(side)
    strips_before, strips_after = tokenizer.vocabulary.mask_strips
    if strips_before:
        stretches[:-1] = [stretch.rstrip() for stretch in stretches[:-1]]
    if strips_after:
        stretches[1:] = [stretch.lstrip() for stretch in stretches[1:]]
    ids, *others = counting.pieces(stretches)
    ids = list(ids)
    for other in others:
        ids += [tokenizer.mask_id, *other]
    return ids


class Fill(Abstaining):
    answer_keys = ("masks", "phrases")
    needs_both_texts = False
    takes_pieces: ClassVar[bool] = False

    def __init__(self, model: TrainedBert, hardware: Hardware) -> None:
        self._guesser = Guesser(model, hardware)
        self._tokenizer = model.tokenizer
        self._length = model.positions

    def outputs(self, batch: PackedBatch, rows: Ints | None) -> Tensor:
        return self._guesser.best_of_batch(batch, rows, _BEAMS)

    def texts_to_read(self, sides: Sequence[str]) -> Sequence[str]:
        """What stands around the masks. Masks alone ask what the model expects of any text."""
        mask = mask_pattern(self._tokenizer)
        return [rest for side in sides if (rest := mask.sub(" ", side)).strip() or rest == side]

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        template, mask_id = self._tokenizer.template, self._tokenizer.mask_id
        text = JoinedText(template, [pieces_with_masks(side, self._tokenizer, tokenizer) for side in sides])
        spans = overlapping(len(text.ids), template.room(self._length))
        windows = []
        for span in spans:
            if rows := [text.row(span, place) for place in span.owned if text.ids[place] == mask_id]:
                windows.append(text.window(span, rows))
        remarks["without a [MASK] to fill"] += not windows and bool(text.ids)
        remarks[read_in_windows(self._length)] += bool(windows) and len(spans) > 1
        sizes = [len(rows) for _, _, rows in self._adjacent(windows)]
        too_many = f"over {_LONGEST_PHRASE} masks in a row or over {_MOST_PHRASES} rows of them"
        remarks[f"given {too_many}, and those are filled singly only"] += (
            len(sizes) > _MOST_PHRASES or max(sizes, default=0) > _LONGEST_PHRASE
        )
        return windows

    def _adjacent(self, windows: list[Window]) -> Iterator[tuple[int, Window, range]]:
        """For each run of masks: the number of its first, the window that owns that, and its rows there."""
        mask_id = self._tokenizer.mask_id
        masks = [(window, row) for window in windows for row in window.rows]
        for number, (window, row) in enumerate(masks):
            if window.ids[row - 1] != mask_id and window.ids[row + 1] == mask_id:
                after = next(n for n in range(row, len(window.ids)) if window.ids[n] != mask_id)
                yield number, window, range(row, after)

    def read(self, vectors: Tensor) -> list[Candidates]:
        return [[(int(index), value) for index, value in row] for row in vectors.tolist()]

    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[list[Candidates]]
    ) -> Stepwise[dict[str, Any]]:
        masks, guesses = [], []
        for reading in readings:
            masks += reading
            guesses += [self._guesser.named(candidates[:GUESSES]) for candidates in reading]
            yield PAUSE
        runs = (run for run in self._adjacent(windows) if len(run[2]) <= _LONGEST_PHRASE)
        phrases = []
        for first, window, rows in islice(runs, _MOST_PHRASES):
            together = yield from self._together(window, rows, masks[first])
            phrases.append({"masks": list(range(first, first + len(rows))), "guesses": together})
        return {"masks": guesses, "phrases": phrases}

    def _together(self, window: Window, rows: range, firsts: Candidates) -> Stepwise[Guesses]:
        """A beam search from the left: each mask is guessed with the guesses before it written in."""
        beams = [(value, [index]) for index, value in firsts]
        for row in rows[1:]:
            readings = yield [
                Window([*window.ids[: rows.start], *ids, *window.ids[row:]], window.first_length, (row,))
                for _, ids in beams
            ]
            longer = (
                (so_far + value, [*ids, index])
                for (so_far, ids), (candidates,) in zip(beams, readings, strict=True)
                for index, value in candidates
            )
            beams = nlargest(_BEAMS, longer)
        shown, spelled = self._tokenizer.spelling.shown_in_turn, self._guesser.spelled
        return [
            {"text": spelled(ids), "tokens": shown(ids), "score": math.exp(value)} for value, ids in beams[:GUESSES]
        ]
