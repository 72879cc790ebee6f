"""The training of a task's model, for `finetune` and `distill` alike."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bertsmith.notes import caveat, counted
from bertsmith.report.run_page import SettingRow
from bertsmith.runs import report_content, verdict
from bertsmith.runs.before import Before, say_if_no_better
from bertsmith.runs.judging import CrossValidation, HeldOut
from bertsmith.runs.run import EarlierRun, RunState, new_trainer
from bertsmith.runs.tuning import TuningOptions, TuningSettings
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.head import Head
from bertsmith.tasks.intervals import standard_error, with_intervals
from bertsmith.tasks.metric_table import metric
from bertsmith.tasks.objectives.finetuning import Finetuning, TokenizedDataset
from bertsmith.tasks.supervised.task import Report, Task
from bertsmith.training.best import Best


def keep_to_trained_positions(task: Task, dataset: TokenizedDataset) -> None:
    """Shortens the window to what training will reach, so that the model is validated as it will be saved."""
    reach = max(task.model.positions, dataset.longest())
    if reach < task.settings.length:
        task.set_window(reach)


def tuning_settings(
    options: TuningOptions,
    task: Task,
    dataset: TokenizedDataset,
    hardware: Hardware,
    earlier: EarlierRun | None,
    distilling: bool = False,
    adapting: bool = False,
    new_head: bool = False,
) -> TuningSettings:
    settings = TuningSettings.derive(options, task, dataset, hardware, distilling, adapting, new_head)
    if not earlier:
        return settings
    stored = earlier.settings["tuning"]
    if hardware.device.type == "cuda":  # the run may have begun on a GPU with more memory
        stored = stored | {"micro_batch_tokens": settings.micro_batch_tokens}
    return settings.restored(stored)


@dataclass(kw_only=True)
class TaskRun:
    objective: Finetuning
    options: TuningOptions
    settings: TuningSettings
    dropout: bool
    shape_why: str
    length_why: str
    validates_on: str = "validation rows"
    final_results: Callable[[], Report] = dict
    before: Before = field(default_factory=Before)
    judge: HeldOut | CrossValidation | None = None
    doubt: str = ""  # why the metrics may flatter the model
    stays_near_start: bool = False  # a model that already ranks loses by epochs that show no gain

    def __post_init__(self) -> None:
        task = self.objective.task
        self._best = None if self.settings.folds else Best(task.headline)
        self.trainer = new_trainer(task.head.network, self.objective, self.settings, self.dropout, best=self._best)
        self._note_start()  # a run that resumes has its metrics already

    def begin(self) -> None:
        self.before.measure(self.objective.hardware)
        self._note_start()

    def _note_start(self) -> None:
        if self._best and self.stays_near_start:
            self._best.start = self.before.metrics

    def state(self, finished: bool, output: Path) -> RunState:
        objective = self.objective
        delivery = self.judge.deliver(objective.task) if finished and self.judge else None
        if delivery:
            objective.task, objective.report = delivery.task, delivery.report
        elif objective.report:
            objective.report = with_intervals(objective.report)
        is_probe = bool(delivery and delivery.is_probe)
        model = objective.task.model
        head = objective.task.head
        # A run of less than an epoch may not have met its longest row. A probe has read them all, and trained none.
        positions = model.positions if is_probe else max(model.positions, self.trainer.progress.longest)
        length = head.settings.length if is_probe else min(head.settings.length, positions)
        head_settings = replace(head.settings, length=length)
        settings = {
            "head": asdict(head_settings),
            "tuning": self.settings.stored(),
            "length": objective.dataset.window,
            "training_rows": objective.dataset.rows,
            **self.before.stored,
        }
        results = {"task": head_settings.name, **objective.report, **self.before.stored, "best_epoch": None}
        if finished:
            kept_epoch = self._best.epoch if self._best else self.trainer.progress.epochs
            results["best_epoch"] = 0 if is_probe else kept_epoch
            results |= self.final_results()
            results["verdict"] = self._verdict(results, output)
            for warning in objective.report.get("warnings", ()):
                caveat(warning)
            say_if_no_better(results, objective.task.headline)
        saved = replace(model, positions=positions, head=Head(head_settings, head.network))
        ask = delivery.ask if delivery else None
        rows = self._rows(is_probe, length)
        return RunState(saved, settings, results, report_content.of_finetuning(objective, rows, finished, ask))

    def _verdict(self, results: Report, output: Path) -> str:
        headline = self.objective.task.headline
        progress = self.trainer.progress
        name = verdict.deciding_metric(results, headline)
        values = [row[name] for row in progress.history if name in row]
        if isinstance(self.judge, CrossValidation):
            values = [self.judge.earlier_metrics[name], values[-1]]
        trend = verdict.trend_of(
            values, metric(name, headline), standard_error(results["intervals"].get(name, [0, 0]))
        )
        run = results | {"epochs": progress.epochs}
        return verdict.of_task_run(run, headline, trend, output, self.objective.dataset.rows, self.doubt)

    def _rows(self, is_probe: bool, length: int) -> list[SettingRow]:
        task = self.objective.task
        learns = "the head, on a mix of the fixed layers" if task.settings.frozen else "the whole network"
        learns_why = self.options.set_by("freeze") or "That usually scores higher than a fixed encoder."
        if is_probe:
            learns, learns_why = "a linear probe on the frozen encoder", "Fine-tuning scored lower."
        elif (fixed := self.settings.fixed_blocks) is not None:
            layers = task.model.network.config.num_hidden_layers
            learns = f"the last {layers - fixed} of {counted(layers, 'layer')}, and the head"
            learns_why = "With few rows, the head starts from a linear probe and the lower layers stay as they are."
            if self.settings.contrasts:
                learns_why += " Rows with one label are drawn together, and then the head is fitted again."
        kept = SettingRow("Epoch kept", f"the best by {self._deciding_metric()}", f"On the {self.validates_on}.")
        if self.settings.folds:
            kept = SettingRow("Epoch kept", "the last", "Every row trains, and cross-validation gives the metrics.")
        if is_probe:
            kept = SettingRow("Epoch kept", "none", "The saved model is the probe.")
        length_why = self.options.set_by("max_length") or f"{self.length_why} A longer text is read in several."
        if length < self.objective.dataset.window:
            length_why = "The model has been trained on nothing longer. A longer text is read in several."
        return [
            SettingRow("Shape", report_content.shape_in_words(task.model), self.shape_why),
            SettingRow("What learns", learns, learns_why),
            SettingRow("Window", counted(length, "token"), length_why),
            kept,
            *self.settings.rows(),
        ]

    def _deciding_metric(self) -> str:
        task, report = self.objective.task, self.objective.report
        names = [verdict.deciding_metric(report, task.headline)] if report else task.headline
        return " or else ".join(metric(name.lstrip("-")).title for name in names)
