"""The steps that fine-tuning, distillation and training for search share, from the run's record to its save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import Head
from bertsmith.checkpoint.record import MODEL, Record, base_model
from bertsmith.data.files import hash_input
from bertsmith.errors import InputError
from bertsmith.files.cache import find_entry, store_entry
from bertsmith.files.paths import hash_values
from bertsmith.inference.engine import Engine
from bertsmith.labels import Example
from bertsmith.nn.memory import check_memory
from bertsmith.notes import counted, note, option, quietly, warn
from bertsmith.options import DistillOptions, FinetuneOptions, files_of
from bertsmith.report import verdict
from bertsmith.report.page import ReportContent, task_setting_rows
from bertsmith.report.verdict import SavedModel
from bertsmith.results import Evaluation, Metrics, Run
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks import lexical
from bertsmith.tasks.metrics import metric
from bertsmith.tasks.task import Task
from bertsmith.training.labels import known_labels
from bertsmith.training.loop import BestEpoch, Prune, Trainer
from bertsmith.training.objective import RowWeights, TaskObjective
from bertsmith.training.run_folder import SPLIT_LOST, EarlierRun, RunFolder, Snapshot, check_ranks_agree
from bertsmith.training.settings import TuningSettings, stored_options
from bertsmith.training.split import ScoredRows, Split, has_markup, held_out_fraction, validation_data
from bertsmith.training.start import StartingModel

# On fewer validation rows, the best of a dozen epochs scores well even on labels that are coin flips.
_MIN_ROWS_TO_PICK_AN_EPOCH = 30
Options = TypeVar("Options", FinetuneOptions, DistillOptions)


@dataclass(frozen=True)
class TaskRun(Generic[Options]):
    """One call of `finetune` or `distill`: its options, the model that it starts from, and its output folder."""

    options: Options
    start: StartingModel  # in distillation, the teacher
    folder: RunFolder
    row_weights: RowWeights = field(default_factory=dict)
    reports: bool = True  # if not, there is no cross-validation, lexical baseline or entry in the cache

    @property
    def hardware(self) -> Hardware:
        return self.folder.hardware

    @property
    def earlier(self) -> EarlierRun | None:
        """The unfinished run that this one resumes. It is known after `begin`."""
        return self.folder.earlier

    def begin(self, task: str, rows_hash: str, valid_rows_hash: str | None) -> list[Path]:
        """Identifies the run to its folder, by its options and its inputs' hashes. Returns the data's files."""
        options, start = self.options, self.start
        valid_rows = valid_rows_hash or held_out_fraction(options.valid)
        data_files, data_hash = hash_input(options.data, options.reading)
        _, valid_hash = hash_input(validation_data(options.valid), options.reading)
        hashes = {"rows": rows_hash, "valid_rows": valid_rows, "data": data_hash or rows_hash}
        hashes["valid"] = valid_hash or valid_rows
        stored = stored_options(options)
        if isinstance(options, DistillOptions):
            hashes["teacher"] = start.weights_hash()
            if options.student is not None:
                hashes["student"] = StartingModel.at(files_of(options.student)).weights_hash()
            stored |= {"task": None, "freeze": False, "negatives": None, "balance": None}  # part of every run's id
        else:
            hashes["model"] = start.weights_hash()
            stored["task"] = task
        record = Record(MODEL, task=task, options=stored, hashes=hashes, base_model=base_model(start.files))
        self.folder.start(record)
        return data_files

    def model_to_train(self, frozen: bool) -> TrainedBert:
        """The starting model, or the one that the unfinished run has saved."""
        model = read_model(self.earlier.files)[0] if self.earlier else self.start.model
        if not frozen:
            check_memory(model.network.config, 0, self.hardware)
        return model

    def resume_settings(self, defaults: TuningSettings) -> TuningSettings:
        """The unfinished run's own settings, or else the defaults."""
        if not self.earlier:
            return defaults
        stored = self.earlier.settings["tuning"]
        if self.hardware.device.type == "cuda":  # the run may have begun on a GPU with more memory
            stored = stored | {"micro_batch_tokens": defaults.micro_batch_tokens}
        return defaults.restored(stored)


FinetuneRun = TaskRun[FinetuneOptions]


def predict_examples(
    task: Task, examples: Sequence[Example], hardware: Hardware, noun: str | None = None
) -> Iterator[Any]:
    """The task's prediction for each row. With a `noun`, it warns of what was odd about the rows."""
    return Engine(task.model, hardware, noun).predict((texts for texts, _ in examples), task)


def cached_baseline(task: Task, record: Record | None) -> lexical.Lexical | None:
    """The lexical baseline that was fitted on a model's training rows."""
    entry = find_entry("lexical", record.run_id) if record else None
    return lexical.load(task, entry) if entry else None


@dataclass
class Outcome:
    """The model to save, and how it scored."""

    task: Task
    scores: Evaluation  # on the validation rows. Its metrics are empty if there are none
    model: SavedModel = SavedModel.TRAINED
    details: Run = field(default_factory=Run)  # what else the command reports, such as the temperature


class TaskTraining:
    """Fits an objective in a run's folder, and saves the outcome with its verdict and report."""

    def __init__(
        self,
        run: TaskRun[Any],
        split: Split,
        objective: TaskObjective,
        score: Callable[[Task], Evaluation] | None = None,
        best_metric: str | None = None,
        prune: Prune | None = None,
    ) -> None:
        """Restores the unfinished run, if there is one. `score` and `best_metric` replace the task's own."""
        task, settings = objective.task, objective.settings
        self.run = run
        self.split = split
        self.objective = objective
        self._score = score or self._validate
        self._best_metric = best_metric or task.defaults.best_metric
        self._split_hash = self._confirm_split()
        self._metrics_before: Metrics | None = None
        if run.earlier and run.earlier.has_same_data(self._split_hash):
            self._metrics_before = run.earlier.settings.get("metrics_before")

        self._best = None
        if split.valid.examples and not split.folds:
            too_few = len(np.unique(split.valid.hashes)) < _MIN_ROWS_TO_PICK_AN_EPOCH
            self._best = None if prune else BestEpoch(self._best_metric, keeps_last=too_few)
            objective.score = self._score
        if task.model.sinusoidal:
            task.head.network.bert.embeddings.train_positions(False)
        note(
            f"Training {'the head alone ' if task.settings.frozen else ''}on {run.hardware} for {settings.budget}: "
            f"{counted(int(objective.dataset.sizes.sum()), 'token')} an epoch, {settings.batch_tokens:,} a step, "
            f"length {task.settings.length}, learning rate {settings.describe_lr()}, seed {settings.seed}."
        )
        self._trainer = Trainer(
            task.head.network, objective, run.hardware, settings, objective.dropout, self._best, prune=prune
        )
        run.folder.prepare(self._trainer, self._split_hash)

    def _validate(self, task: Task) -> Evaluation:
        rows = self.split.valid.examples
        return task.validation_metrics(rows, predict_examples(task, rows, self.run.hardware, "validation row"))

    def _confirm_split(self) -> str:
        """Returns the split's hash. A resumed run that may have trained on today's held-out rows gets no score."""
        split, folder = self.split, self.run.folder
        held_out = split.valid if split.is_held_out else ScoredRows()
        arrays = (split.train_hashes, held_out.hashes, self.objective.dataset.token_ids)
        split_hash = hash_values([array.tobytes().hex() for array in arrays], self.objective.task.settings.labels)
        caches_differ = (
            "The ranks hold out different rows, as only some know what the starting model was trained on. "
            f"Give {option('valid')}, or set BERTSMITH_CACHE to a folder that all the machines share."
        )
        check_ranks_agree(folder.hardware.ranks, split_hash, caches_differ)

        self._trained_hashes = split.train_hashes
        if not (folder.earlier and split.is_held_out):
            return split_hash
        if "split" in folder.earlier.settings:
            is_same = folder.earlier.has_same_data(split_hash)
        else:  # format 1 has only a hash of all its rows
            texts = (text for texts, _ in (*split.train, *held_out.examples) for text in texts)
            same_rows = folder.earlier.record.hashes["rows"] == folder.record.hashes["rows"]
            is_same = same_rows and not any(map(has_markup, texts))
        if is_same:
            return split_hash
        self._trained_hashes = np.concatenate([split.train_hashes, held_out.hashes])
        split.valid = ScoredRows()
        split.why_unscored = SPLIT_LOST
        return ""

    def score_start(self, task: Task | None, stay_near: bool = False) -> None:
        """Scores the starting model, if it can do the task. Call it before `fit`, which trains the same encoder.

        With `stay_near`, an epoch that scores no higher than the start loses a tie to an earlier one.
        """
        if not (self._best and self.run.hardware.ranks.is_main):
            return
        if task and self._metrics_before is None:
            note(f"Scoring {task.model.name} before training.")
            self._metrics_before = self.score(task)["metrics"]
        if stay_near:
            self._best.start_metrics = self._metrics_before

    def score(self, task: Task) -> Evaluation:
        task.head.network.to(self.run.hardware.device).eval()
        with quietly():  # validation gives the same warnings about these rows
            return self._score(task)

    def fit(self) -> Outcome:
        """Trains, and returns the best epoch. Only rank 0 has its scores, and goes on to `save`."""
        objective, folder = self.objective, self.run.folder
        if self.run.hardware.ranks.is_main and self.run.reports:
            self.split.seen.plus(self._trained_hashes).remember_for(folder.record)
        folder.fit(lambda: self._snapshot(Outcome(objective.task, objective.scores)))
        return Outcome(objective.task, objective.scores)

    def is_worse_than_start(self, outcome: Outcome) -> bool:
        if not self._metrics_before:
            return False
        name = self._best_metric
        return metric(name).gain(outcome.scores["metrics"][name], self._metrics_before[name]) < 0

    def revert_to(self, starting_task: Task | None) -> Outcome:
        assert starting_task is not None  # it has been scored before
        return Outcome(starting_task, self.score(starting_task), SavedModel.START)

    def save(self, outcome: Outcome, baseline: lexical.Lexical | None = None) -> None:
        """Scores the lexical baseline on the same rows, adds the verdict, and saves the finished run."""
        task, split = outcome.task, self.split
        snapshot = self._snapshot(outcome)
        results = snapshot.results
        epochs = self._trainer.progress.epochs
        best_epoch = self._best.epoch if self._best else epochs
        results["best_epoch"] = best_epoch if outcome.model is SavedModel.TRAINED else 0
        if outcome.model is SavedModel.START:
            results["kept_start"] = True

        if baseline:
            with suppress(InputError):  # with no cache to write in, `evaluate` fits its own
                store_entry("lexical", self.run.folder.record.run_id, baseline.save)
            if split.folds:
                results["lexical"] = lexical.cross_validate(task, split.train, split.folds)
            elif split.valid.examples:
                results["lexical"] = baseline.score(task, split.valid.examples)

        if results["metrics"]:
            report = results | {"epochs": epochs}
            labels = known_labels(task.settings)
            results["verdict"] = verdict.of_finetuned(report, self._best_metric, labels, outcome.model)
        else:
            results["verdict"] = verdict.of_unscored(split.why_unscored)
        for warning in results.get("warnings", ()):
            warn(warning)
        self.run.folder.save(snapshot)

    def _snapshot(self, outcome: Outcome) -> Snapshot:
        task, dataset = outcome.task, self.objective.dataset
        # A run of less than an epoch may not have reached its longest row. A probe trains no position.
        positions = task.model.positions
        if outcome.model is SavedModel.TRAINED:
            positions = max(positions, self._trainer.progress.longest)
        length = task.settings.length if outcome.model is SavedModel.PROBE else min(task.settings.length, positions)
        head = Head(replace(task.settings, length=length), task.head.network)

        before = {"metrics_before": self._metrics_before} if self._metrics_before else {}
        settings = {
            "head": head.settings.stored(),
            "tuning": self.objective.settings.stored(),
            "length": dataset.max_length,
            "training_rows": dataset.rows,
            "split": self._split_hash,
            "lineage": self.split.seen.lineage,
            **before,
        }
        scores: dict[str, Any] = {"rows": 0, "metrics": {}}
        if outcome.scores["metrics"]:
            scores = self.split.valid.describe(outcome.scores)
        results = {"task": task.settings.task, **scores, **outcome.details, **before, "best_epoch": None}

        trivial = scores.get("baseline", {"metrics": {}})
        baselines = {name: (trivial["name"], value) for name, value in trivial["metrics"].items() if name != "ece"}
        is_last = not self._best or (self._best.keeps_last and self._best.step == self._trainer.progress.steps)
        rows = task_setting_rows(
            task.model.network.config,
            settings,
            self.objective.settings.reasons,
            outcome.model,
            scored_rows=len(self.split.valid.examples),
            best_metric=None if is_last else self._best_metric,
        )
        report = ReportContent(rows + self.objective.settings.report_rows(self.run.options), baselines)
        return Snapshot(replace(task.model, positions=positions, head=head), settings, results, report)
