"""The training of a task's model, for `finetune` and `distill` alike."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

from bertsmith.notes import caveat, counted
from bertsmith.report.run_page import SettingRow
from bertsmith.runs import report_content
from bertsmith.runs.before import Before
from bertsmith.runs.run import EarlierRun, RunState, new_trainer
from bertsmith.runs.tuning import TuningOptions, TuningSettings
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.head import Head
from bertsmith.tasks.objectives.finetuning import Finetuning, TokenizedDataset
from bertsmith.tasks.supervised.task import Report, Task
from bertsmith.training.best import Best


def tuning_settings(
    options: TuningOptions,
    task: Task,
    dataset: TokenizedDataset,
    hardware: Hardware,
    earlier: EarlierRun | None,
    distilling: bool = False,
) -> TuningSettings:
    settings = TuningSettings.derive(options, task, dataset, hardware, distilling)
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

    def __post_init__(self) -> None:
        task = self.objective.task
        self._best = Best(task.headline)
        self.trainer = new_trainer(task.head.network, self.objective, self.settings, self.dropout, best=self._best)

    def begin(self) -> None:
        self.before.measure(self.objective.hardware)

    def state(self, finished: bool) -> RunState:
        objective = self.objective
        model = objective.task.model
        head = objective.task.head
        # A window never reaches a position that neither pre-training nor this run has trained.
        positions = max(model.positions, self.trainer.progress.longest)
        head_settings = replace(head.settings, length=min(head.settings.length, positions))
        settings = {
            "head": asdict(head_settings),
            "tuning": self.settings.stored(),
            "length": head.settings.length,
            "training_rows": objective.dataset.rows,
            **self.before.stored,
        }
        results = {"task": head_settings.name, **objective.report, **self.before.stored, "best_epoch": None}
        if finished:
            results["best_epoch"] = self._best.epoch
            results |= self.final_results()
            for warning in objective.report.get("warnings", ()):
                caveat(warning)
            self.before.say_if_no_better(objective.report["metrics"], objective.task.headline)
        saved = replace(model, positions=positions, head=Head(head_settings, head.network))
        return RunState(saved, settings, results, report_content.of_finetuning(objective, self._rows(), finished))

    def _rows(self) -> list[SettingRow]:
        task = self.objective.task
        learns = "the head, on a mix of the fixed layers" if task.settings.frozen else "the whole network"
        learns_why = self.options.set_by("freeze") or "That usually scores higher than a fixed encoder."
        length_why = self.options.set_by("max_length") or f"{self.length_why} A longer text is read in several."
        return [
            SettingRow("Shape", report_content.shape_in_words(task.model), self.shape_why),
            SettingRow("What learns", learns, learns_why),
            SettingRow("Window", counted(task.settings.length, "token"), length_why),
            SettingRow("Epoch kept", f"the best by {self._deciding_metric()}", f"On the {self.validates_on}."),
            *self.settings.rows(),
        ]

    def _deciding_metric(self) -> str:
        names = [name.lstrip("-") for name in self.objective.task.headline]
        metrics = self.objective.report.get("metrics")
        if not metrics:
            return " or else ".join(names)
        return next(name for name in names if name in metrics)
