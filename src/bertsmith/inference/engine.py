"""Inputs to answers: in order, in packed batches, and in memory that does not grow with their number."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from bertsmith.errors import InputError
from bertsmith.files.sources import text_and_pair
from bertsmith.nn.batch import pack
from bertsmith.nn.hardware import Hardware
from bertsmith.notes import counted, note
from bertsmith.store.folder import TrainedBert
from bertsmith.store.weights import is_finite
from bertsmith.tasks.protocol import Predictor, Window
from bertsmith.text.unknowns import Unknowns

Input = str | Mapping[str, Any]
_BATCH_TOKENS = 2048
_MOST_WAITING = 1024


@dataclass
class _Job:
    predictor: Predictor
    windows: int
    readings: list[Any] = field(default_factory=list)


class Engine:
    def __init__(self, model: TrainedBert, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        model.network.to(hardware.device).eval().requires_grad_(False)
        # Cast once, not at each use. The norms and the heads stay in fp32.
        for layer in model.network.bert.blocks.modules():
            if isinstance(layer, nn.Linear):
                layer.to(hardware.dtype)

    def answers(self, inputs: Iterable[Input], choose: Callable[[list[str]], Predictor]) -> Iterator[Any]:
        jobs: deque[_Job] = deque()
        batch: list[tuple[_Job, Window]] = []
        size, remarks, unknowns = 0, Counter[str](), Unknowns(self.model.tokenizer)
        for given in inputs:
            sides = text_and_pair(given)
            predictor = choose(sides)
            windows = predictor.windows(sides, unknowns.pieces, remarks)
            jobs.append(job := _Job(predictor, len(windows)))
            for window in windows:
                if size + len(window.ids) > _BATCH_TOKENS:
                    self._read(batch)
                    size = 0
                batch.append((job, window))
                size += len(window.ids)
            if len(jobs) > _MOST_WAITING:
                self._read(batch)
                size = 0
            while jobs and len(jobs[0].readings) == jobs[0].windows:
                job = jobs.popleft()
                yield job.predictor.answer(job.readings)
        self._read(batch)
        yield from (job.predictor.answer(job.readings) for job in jobs)
        unknowns.say()
        for remark, count in (+remarks).items():
            note(f"{counted(count, 'input')} {'was' if count == 1 else 'were'} {remark}.")

    @torch.no_grad()
    def _read(self, batch: list[tuple[_Job, Window]]) -> None:
        """Hands each job its windows' readings, and empties the batch."""
        if not batch:
            return
        windows = [window for _, window in batch]
        packed = pack([window.ids for window in windows], [window.first_length for window in windows])
        rows = np.concatenate([start + np.array(w.rows) for start, w in zip(packed.starts, windows, strict=True)])
        with self.hardware.autocast():
            vectors = self.model.network.bert.encode(packed, rows if len(rows) < len(packed.ids) else None).float()
        if not is_finite(vectors):
            raise InputError(f"{self.model.name} overflows on {self.hardware}. Try --precision fp32.")
        for (job, _), own in zip(batch, vectors.split([len(window.rows) for window in windows]), strict=True):
            job.readings.append(job.predictor.read(own))
        batch.clear()
