"""What the masked-word head makes of hidden tokens."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.indexing import Ints, runs_within
from bertsmith.nn.batch import PackedBatch
from bertsmith.runtime.hardware import Hardware
from bertsmith.runtime.transfer import to_device
from bertsmith.store.folder import MASKED_WORD, TrainedBert
from bertsmith.tasks.protocol import Window, pack_windows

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
        runs = runs_within((len(window.ids) for window in windows), _TOKENS_AT_ONCE)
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
