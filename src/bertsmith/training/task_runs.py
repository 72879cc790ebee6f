"""A task's run once it is set up: scoring it, choosing the model to keep, and what it saves."""

from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head
from bertsmith.checkpoint.record import Record
from bertsmith.errors import InputError
from bertsmith.files.cache import keep
from bertsmith.finetuning.forgetting import keep_rows, shrink_update
from bertsmith.finetuning.judging import CrossValidation
from bertsmith.notes import counted, note, quietly, warn
from bertsmith.report import content as report_content
from bertsmith.report import verdict
from bertsmith.report.run_page import SettingRow
from bertsmith.results import Metrics
from bertsmith.tasks import lexical
from bertsmith.tasks.metrics import metric
from bertsmith.tasks.task import Report, Task
from bertsmith.training.checkpoint import BestEpoch
from bertsmith.training.fair_score import NO_SCORE, Seen, keys_of
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.run_folder import EarlierRun, RunState, new_trainer

if TYPE_CHECKING:
    from bertsmith.training.task_job import Method, Split, TaskJob

# On fewer validation rows, the best of a dozen epochs scores well even on labels that are coin flips.
_FEWEST_ROWS_TO_PICK_AN_EPOCH = 30


class Kept(Enum):
    """Which model a run saves."""

    TRAINED = auto()
    PROBE = auto()
    START = auto()


class TaskRun:
    def __init__(
        self,
        job: "TaskJob",
        task: Task,
        dataset: TokenizedDataset,
        split: "Split",
        method: "Method",
        seen: Seen,
        split_hash: str,
        earlier: EarlierRun | None,
    ) -> None:
        self._job, self._split, self._method, self._seen, self._split_hash = job, split, method, seen, split_hash
        self.settings = settings = method.settings
        self.objective = method.objective(task, job.hardware, dataset, self._validate, settings.batching)
        self._best = None
        if split.valid.examples and not split.folds:
            distinct_rows = len(set(keys_of(split.valid.examples).tolist()))
            self._best = BestEpoch(task.headline, keeps_last=distinct_rows < _FEWEST_ROWS_TO_PICK_AN_EPOCH)
        self.trainer = new_trainer(task.head.network, self.objective, settings, job.dropout, best=self._best)
        self.has_same_data = bool(earlier and earlier.has_same_data(split_hash))
        self._before: Metrics | None = (
            earlier.settings.get("metrics_before") if earlier and self.has_same_data else None
        )
        self._noun: str | None = "validation row"

    def begin(self, record: Record) -> None:
        """Comes before the first step, which changes the encoder of the starting model."""
        self._run_id = record.run_id
        self._seen.remember_for(record)
        keep_rows(record, self.objective.task, self._split.train, self._job.files)
        if self._best and self._before is None and (untrained := self._untrained(self._job.start.model)):
            note(f"Scoring {untrained.model.name} before training.")
            with quietly():  # validation says the same of these rows
                self._before = self._job.score(untrained, self._split.valid)["metrics"]
        if self._best and self._method.stays_near_start:
            self._best.start_metrics = self._before

    def _untrained(self, start: TrainedBert) -> Task | None:
        with quietly():
            task = self._job.untrained(start, self.objective.task.settings.length)
        if task:
            task.head.network.to(self._job.hardware.device).eval()
        return task

    def _validate(self) -> Report:
        if isinstance(self._method.judge, CrossValidation):
            return self._method.judge.score()
        if not self._split.valid.examples:
            return dict(NO_SCORE)
        noun, self._noun = self._noun, None  # it has then said all there is to say of these rows
        return self._job.score(self.objective.task, self._split.valid, noun)

    def state(self, finished: bool) -> RunState:
        objective = self.objective
        kept = self._choose_model() if finished else Kept.TRAINED
        task = objective.task
        is_scored = bool(objective.report.get("metrics"))
        report = self._split.valid.describe(objective.report) if is_scored else NO_SCORE | objective.report

        # A run of less than an epoch may not have met its longest row. A probe has read them all, and trained none.
        positions = task.model.positions
        if kept is Kept.TRAINED:
            positions = max(positions, self.trainer.progress.longest)
        length = task.settings.length if kept is Kept.PROBE else min(task.settings.length, positions)
        head = Head(replace(task.settings, length=length), task.head.network)
        before = {"metrics_before": self._before} if self._before else {}
        settings = {
            "head": head.settings.stored(),
            "tuning": self.settings.stored(),
            "length": objective.dataset.window,
            "training_rows": objective.dataset.rows,
            "split": self._split_hash,
            "lineage": self._seen.lineage,
            **before,
        }
        results = {"task": task.settings.task, **report, **before, "best_epoch": None}
        if finished:
            results |= self._final_results(kept, report)
            run = results | {"epochs": self.trainer.progress.epochs}
            results["verdict"] = verdict.of_finetuned(
                run, task.headline, task.settings.labels, why_unscored=self._split.why_unscored
            )
            for warning in report.get("warnings", ()):
                warn(warning)
        content = report_content.of_finetuning(objective, self._rows(kept, length))
        return RunState(replace(task.model, positions=positions, head=head), settings, results, content)

    def _choose_model(self) -> Kept:
        """Leaves the model to save, and its report, in the objective."""
        objective, method = self.objective, self._method
        kept = Kept.TRAINED
        if objective.kept_outputs:
            examples = [*self._split.train, *method.rehearsed]
            shrink_update(objective.task, self._job.start.read_again(), examples, self._job.hardware)
            objective.report = self._validate()
        if method.judge:
            delivery = method.judge.deliver(objective.task)
            objective.task, objective.report = delivery.task, delivery.report
            kept = Kept.PROBE if delivery.is_probe else kept
        elif changes := method.finish():
            objective.report = self._validate() | changes
        if not self._before or self.settings.balance:  # a shift that was asked for may cost some score
            return kept

        headline = objective.task.headline
        name = verdict.deciding_metric(objective.report, headline)
        if metric(name, headline).gain(objective.report["metrics"][name], self._before[name]) >= 0:
            return kept
        untrained = self._untrained(self._job.start.read_again())
        assert untrained is not None
        objective.task, objective.report = untrained, self._job.score(untrained, self._split.valid)
        return Kept.START

    def _final_results(self, kept: Kept, report: Report) -> Report:
        task, split = self.objective.task, self._split
        results: Report = {"best_epoch": self._best.epoch if self._best else self.trainer.progress.epochs}
        if kept is not Kept.TRAINED:
            results["best_epoch"] = 0
        if kept is Kept.START:
            results["kept_start"] = True
        if baseline := self._job.lexical(task, split):
            with suppress(InputError):  # with no cache to write in, `evaluate` fits its own
                keep("lexical", self._run_id, baseline.save)
            if split.folds:
                results["lexical"] = lexical.cross_validate(task, split.train, split.folds)
            elif split.valid.examples:
                results["lexical"] = baseline.score(task, split.valid.examples)
        return results | self._job.final_results(task, split.valid, report)

    def _rows(self, kept: Kept, length: int) -> list[SettingRow]:
        job, task = self._job, self.objective.task
        length_why = job.options.set_by("max_length") or f"{job.length_why} A longer text is read in several."
        if length < self.objective.dataset.window:
            length_why = "The model has been trained on nothing longer. A longer text is read in several."
        scored = len(self._split.valid.examples)
        data = f"{counted(self.objective.dataset.rows, 'training row')}, {scored:,} to score on"
        return [
            SettingRow("Data", data, "Rows that the model is known to have trained on are not scored."),
            SettingRow("Shape", report_content.shape_in_words(task.model), job.shape_why),
            SettingRow("What learns", *self._what_learns(kept)),
            SettingRow("Window", counted(length, "token"), length_why),
            SettingRow("Epoch kept", *self._epoch_kept(kept)),
            *self.settings.rows(),
        ]

    def _what_learns(self, kept: Kept) -> tuple[str, str]:
        task = self.objective.task
        if kept is Kept.PROBE:
            return "a linear probe on the frozen encoder", "Fine-tuning scored lower."
        if (fixed := self.settings.fixed_blocks) is not None:
            layers = task.model.network.config.num_hidden_layers
            why = "With few rows, the head starts from a linear probe and the lower layers stay as they are."
            if self.settings.contrasts:
                why += " Rows with one label are drawn together, and then the head is fitted again."
            return f"the last {layers - fixed} of {counted(layers, 'layer')}, and the head", why
        learns = "the head, on a mix of the fixed layers" if task.settings.frozen else "the whole network"
        return learns, self._job.options.set_by("freeze") or "That usually scores higher than a fixed encoder."

    def _epoch_kept(self, kept: Kept) -> tuple[str, str]:
        if kept is not Kept.TRAINED:
            return "none", f"The saved model is the {'probe' if kept is Kept.PROBE else 'starting model'}."
        if self._split.folds:
            return "the last", "Every row trains, and cross-validation gives the metrics."
        if not self._best or (self._best.keeps_last and self._best.step == self.trainer.progress.steps):
            return "the last", "There are too few validation rows to choose by."
        headline, report = self.objective.task.headline, self.objective.report
        names = [verdict.deciding_metric(report, headline)] if report.get("metrics") else headline
        return (
            f"the best by {' or else '.join(metric(name.lstrip('-')).title for name in names)}",
            "On the validation data.",
        )
