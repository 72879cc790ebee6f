"""How the starting model did on the validation data, where it could do the task, and whether training helped."""

from collections.abc import Callable
from dataclasses import dataclass

from bertsmith.notes import caveat, keeping_notes, status
from bertsmith.results import Metrics
from bertsmith.runs.run import EarlierRun
from bertsmith.runs.verdict import deciding_metric, is_no_better_than_start
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.supervised.task import Report


@dataclass
class Before:
    start: TrainedBert | None = None
    score_start: Callable[[], Report] | None = None
    metrics: Metrics | None = None

    @staticmethod
    def of(start: TrainedBert, score_start: Callable[[], Report] | None, earlier: EarlierRun | None) -> "Before":
        """A run that resumes no longer has the starting weights, and has stored their metrics."""
        return Before(metrics=earlier.settings.get("metrics_before")) if earlier else Before(start, score_start)

    def measure(self, hardware: Hardware) -> None:
        """To be called before the first step, which changes the encoder that the two models share."""
        if not (self.start and self.score_start and hardware.ranks.leads):
            return
        status(f"Scoring {self.start.name} before training.")
        (self.start.head.network if self.start.head else self.start.network.bert).to(hardware.device).eval()
        with keeping_notes(quiet=True):  # validation says the same of these rows
            self.metrics = self.score_start()["metrics"]

    @property
    def stored(self) -> dict[str, Metrics]:
        return {"metrics_before": self.metrics} if self.metrics else {}


def say_if_no_better(results: Report, headline: tuple[str, ...]) -> None:
    if is_no_better_than_start(results, headline):
        name = deciding_metric(results, headline)
        before, after = results["metrics_before"][name], results["metrics"][name]
        caveat(
            f"Training did not help: {name} was {before:.4f} before it, and is {after:.4f} now. "
            "Keep the starting model, or try a lower --lr or more data."
        )
