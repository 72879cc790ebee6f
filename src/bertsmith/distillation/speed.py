"""Timing a student beside its teacher, as `predict` runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.distillation.sampling import estimated_tokens, even_sample
from bertsmith.inference.loaded import optimize_for_inference
from bertsmith.labels import Example
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.task import Task, task_of
from bertsmith.training.task_training import predict_examples

_TIMED_TOKENS = 5000  # on fewer, a fast student would not reach its full speed
_MAX_CHARACTERS = 10_000  # of a timed text
_ROUNDS = 4


@dataclass(frozen=True)
class Stopwatch:
    teacher: Task
    rows: Sequence[Example]
    hardware: Hardware

    @staticmethod
    def of(teacher: Task, rows: Sequence[Example], hardware: Hardware) -> "Stopwatch":
        sample = even_sample([rows], _TIMED_TOKENS, seed=0)
        cut = [Example(tuple(text[:_MAX_CHARACTERS] for text in texts), None) for texts, _ in sample]
        repeats = round(_TIMED_TOKENS / sum(map(estimated_tokens, cut)))
        return Stopwatch(teacher, cut * max(1, repeats), hardware)

    def tokens_per_second(self) -> float:
        """The teacher's."""
        return sum(map(estimated_tokens, self.rows)) / min(self._seconds(self.teacher) for _ in range(2))

    def rows_per_second(self, student: TrainedBert) -> tuple[float, float]:
        """The teacher's and the student's best. A short turn would be luckier, so the student repeats its own."""
        task = task_of(optimize_for_inference(student, self.hardware))
        teacher_turns, student_turns = [], []
        for _ in range(_ROUNDS):
            teacher_turns.append(self._seconds(self.teacher))
            times = [self._seconds(task)]
            while sum(times) < teacher_turns[-1] / 2:
                times.append(self._seconds(task))
            student_turns.append(median(times))
        return len(self.rows) / min(teacher_turns), len(self.rows) / min(student_turns)

    def _seconds(self, task: Task) -> float:
        started = perf_counter()
        list(predict_examples(task, self.rows, self.hardware))
        return perf_counter() - started
