"""Guessing the token behind each `[MASK]`, and the word or phrase behind several in a row."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import nlargest
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from bertsmith.checkpoint.folder import MASKED_WORD, TrainedBert
from bertsmith.indexing import Ints, batch_slices
from bertsmith.nn.batch import PackedBatch
from bertsmith.runtime.hardware import Hardware, to_device
from bertsmith.tasks.protocol import PAUSE, Abstaining, JoinedText, Stepwise, Window, pack_windows, read_in_windows
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import overlapping
from bertsmith.text.tokenizer import Tokenizer

# What the masked-word head makes of hidden tokens.
GUESSES = 5
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 2048, 64
_WIDE = "[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]"
_SPACE_IN_CHINESE = re.compile(f"(?<={_WIDE}) | (?={_WIDE})")
Guesses = list[dict[str, Any]]
# The likeliest ids for one place, best first, each with its log probability.
Candidates = list[tuple[int, float]]


class Guesser:
    def __init__(self, model: TrainedBert, hardware: Hardware) -> None:
        model.require(MASKED_WORD)
        self._network, self._tokenizer, self._hardware = model.network, model.tokenizer, hardware
        self._device = model.network.bert.embeddings.tokens.device
        self._candidates = torch.tensor(model.tokenizer.spelling.readable_ids, dtype=torch.long)

    @torch.no_grad()
    def vectors(self, windows: Sequence[Window]) -> Tensor:
        """[R, H], without the engine, for the few windows that a page shows."""
        runs = batch_slices((len(window.ids) for window in windows), _TOKENS_AT_ONCE)
        with self._hardware.autocast():
            return torch.cat([self._network.bert.encode(*pack_windows(windows[run])).float() for run in runs])

    @torch.no_grad()
    def log_probabilities(self, vectors: Tensor) -> Tensor:
        """[R, H] to [R, V] on the CPU."""
        return self._log_probabilities(vectors.to(self._device)).cpu()

    def _log_probabilities(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):
            return self._network.word_logits(vectors.float(), len(self._tokenizer)).log_softmax(-1)

    def best_of_batch(self, batch: PackedBatch, rows: Ints | None, count: int) -> Tensor:
        """What `best` gives, as one tensor [R, count, 2] on the device. An id is exact in fp32."""
        candidates = to_device(self._candidates, self._device)
        parts = []
        for vectors in self._network.bert.encode(batch, rows).split(_ROWS_AT_ONCE):
            best = self._log_probabilities(vectors).index_select(1, candidates).topk(min(count, len(candidates)))
            parts.append(torch.stack([candidates[best.indices].float(), best.values], dim=-1))
        return torch.cat(parts)

    def best(self, log_probabilities: Tensor, count: int) -> Iterator[Candidates]:
        """For each row, its likeliest ids that can be read as text, with their log probabilities."""
        best = log_probabilities[:, self._candidates].topk(min(count, len(self._candidates)))
        for ids, values in zip(self._candidates[best.indices].tolist(), best.values.tolist(), strict=True):
            yield list(zip(ids, values, strict=True))

    def judged(
        self, vectors: Tensor, truths: Sequence[int], count: int = GUESSES
    ) -> Iterator[tuple[float, Guesses]]:
        """For each row, the log probability of its true token, and its best guesses."""
        for start in range(0, len(vectors), _ROWS_AT_ONCE):
            scores = self.log_probabilities(vectors[start : start + _ROWS_AT_ONCE])
            own = scores[np.arange(len(scores)), list(truths[start : start + _ROWS_AT_ONCE])]
            yield from zip(own.tolist(), self.guesses(scores, count), strict=True)

    def guesses(self, log_probabilities: Tensor, count: int = GUESSES) -> list[Guesses]:
        return list(map(self.named, self.best(log_probabilities, count)))

    def named(self, candidates: Candidates) -> Guesses:
        shown = self._tokenizer.spelling.shown
        return [{"token": shown(index), "score": math.exp(value)} for index, value in candidates]

    def spelled(self, ids: Sequence[int]) -> str:
        if self._tokenizer.spelling.holds_spaces:
            return self._tokenizer.spelling.text(ids).strip()
        return _SPACE_IN_CHINESE.sub("", self._tokenizer.decode(ids))

    def hiding(self, window: Window, first: int, after: int) -> Window:
        """The window with one mask in place of these rows, and only its vector wanted."""
        ids = np.concatenate([window.ids[:first], [self._tokenizer.mask_id], window.ids[after:]]).astype(np.int32)
        shortened = after - first - 1 if first < window.first_length else 0
        return Window(ids, window.first_length - shortened, (first,))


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
