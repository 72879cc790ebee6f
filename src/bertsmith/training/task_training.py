"""The steps that fine-tuning, distillation and training for search share, from the run's record to its save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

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
from bertsmith.options import DistillOptions, FinetuneOptions
from bertsmith.report import verdict
from bertsmith.report.page import ReportContent, SettingRow, describe_network
from bertsmith.report.verdict import SavedModel
from bertsmith.results import Evaluation, Metrics, Run
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks import lexical
from bertsmith.tasks.metrics import metric
from bertsmith.tasks.task import Task
from bertsmith.training.loop import BestEpoch, Trainer
from bertsmith.training.objective import TaskObjective, TokenizedDataset, all_windows
from bertsmith.training.run_folder import SPLIT_LOST, RunFolder, Snapshot, check_ranks_agree
from bertsmith.training.settings import TuningSettings, set_by, stored_options
from bertsmith.training.split import ScoredRows, Split, has_markup, held_out_fraction, validation_data
from bertsmith.training.start import DEFAULT_MAX_LENGTH, StartingModel

# On fewer validation rows, the best of a dozen epochs scores well even on labels that are coin flips.
_MIN_ROWS_TO_PICK_AN_EPOCH = 30


def start_run(
    folder: RunFolder,
    options: FinetuneOptions | DistillOptions,
    start: StartingModel,
    task: str,
    rows_hash: str,
    valid_rows_hash: str | None,
) -> list[Path]:
    """Tells the folder which run this is, by its options and the hashes of its inputs. Returns the data's files."""
    valid_rows = valid_rows_hash or held_out_fraction(options.valid)
    data_files, data_hash = hash_input(options.data, options.reading)
    _, valid_hash = hash_input(validation_data(options.valid), options.reading)
    hashes = {"rows": rows_hash, "valid_rows": valid_rows, "data": data_hash or rows_hash}
    hashes["valid"] = valid_hash or valid_rows
    stored = stored_options(options)
    if isinstance(options, DistillOptions):
        hashes["teacher"] = start.weights_hash()
        stored |= {"task": None, "freeze": False, "negatives": None, "balance": None}  # part of every run's id
    else:
        hashes["model"] = start.weights_hash()
        stored["task"] = task
    folder.start(Record(MODEL, task=task, options=stored, hashes=hashes, base_model=base_model(start.files)))
    return data_files


def model_to_train(folder: RunFolder, start: StartingModel, frozen: bool) -> TrainedBert:
    """The starting model, or the one that an unfinished run has saved."""
    model = read_model(folder.earlier.files)[0] if folder.earlier else start.model
    if not frozen:
        check_memory(model.network.config, 0, folder.hardware)
    return model


def limit_window(head: Head, trained_positions: int, dataset: TokenizedDataset) -> None:
    """Shortens the head's window to what training reaches, so that validation reads as the saved model will."""
    reach = max(trained_positions, max(len(window.ids) for window in all_windows(dataset.examples)))
    head.settings = replace(head.settings, length=min(head.settings.length, reach))


def resumed_settings(folder: RunFolder, settings: TuningSettings) -> TuningSettings:
    """An unfinished run's own settings take the place of today's defaults."""
    if not folder.earlier:
        return settings
    stored = folder.earlier.settings["tuning"]
    if folder.hardware.device.type == "cuda":  # the run may have begun on a GPU with more memory
        stored = stored | {"micro_batch_tokens": settings.micro_batch_tokens}
    return settings.restored(stored)


def predict_rows(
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
        folder: RunFolder,
        options: FinetuneOptions | DistillOptions,
        split: Split,
        objective: TaskObjective,
        score: Callable[[Task], Evaluation],
        best_metric: str | None = None,
    ) -> None:
        """`score` evaluates a task on the split's validation rows. This resumes the run that the folder holds."""
        task, settings, hardware = objective.task, objective.settings, folder.hardware
        self._folder = folder
        self._options = options
        self._split = split
        self._objective = objective
        self._score = score
        self._best_metric = best_metric or task.defaults.best_metric
        self._split_hash = self._confirm_split()
        self._metrics_before: Metrics | None = None
        if folder.earlier and folder.earlier.has_same_data(self._split_hash):
            self._metrics_before = folder.earlier.settings.get("metrics_before")

        self._best = None
        if split.valid.examples and not split.folds:
            too_few = len(np.unique(split.valid.hashes)) < _MIN_ROWS_TO_PICK_AN_EPOCH
            self._best = BestEpoch(self._best_metric, keeps_last=too_few)
            objective.score = score
        if task.model.sinusoidal:
            task.head.network.bert.embeddings.train_positions(False)
        note(
            f"Training {'the head alone ' if task.settings.frozen else ''}on {hardware} for {settings.budget}: "
            f"{counted(int(objective.dataset.sizes.sum()), 'token')} an epoch, {settings.batch_tokens:,} a step, "
            f"length {task.settings.length}, learning rate {settings.describe_lr()}, seed {settings.seed}."
        )
        self._trainer = Trainer(task.head.network, objective, hardware, settings, objective.dropout, self._best)
        folder.prepare(self._trainer, self._split_hash)

    def _confirm_split(self) -> str:
        """Returns the split's hash. A resumed run that may have trained on today's held-out rows gets no score."""
        split, folder = self._split, self._folder
        held_out = split.valid if split.is_held_out else ScoredRows()
        arrays = (split.train_hashes, held_out.hashes, self._objective.dataset.token_ids)
        split_hash = hash_values([array.tobytes().hex() for array in arrays], self._objective.task.settings.labels)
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
        if not (self._best and self._folder.hardware.ranks.is_main):
            return
        if task and self._metrics_before is None:
            note(f"Scoring {task.model.name} before training.")
            self._metrics_before = self.score(task)["metrics"]
        if stay_near:
            self._best.start_metrics = self._metrics_before

    def score(self, task: Task) -> Evaluation:
        task.head.network.to(self._folder.hardware.device).eval()
        with quietly():  # validation says the same of these rows
            return self._score(task)

    def fit(self) -> Outcome:
        """Trains, and returns the best epoch. Only rank 0 has its scores, and goes on to `save`."""
        objective, folder = self._objective, self._folder
        if folder.hardware.ranks.is_main:
            self._split.seen.plus(self._trained_hashes).remember_for(folder.record)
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
        task, split = outcome.task, self._split
        snapshot = self._snapshot(outcome)
        results = snapshot.results
        epochs = self._trainer.progress.epochs
        best_epoch = self._best.epoch if self._best else epochs
        results["best_epoch"] = best_epoch if outcome.model is SavedModel.TRAINED else 0
        if outcome.model is SavedModel.START:
            results["kept_start"] = True

        if baseline:
            with suppress(InputError):  # with no cache to write in, `evaluate` fits its own
                store_entry("lexical", self._folder.record.run_id, baseline.save)
            if split.folds:
                results["lexical"] = lexical.cross_validate(task, split.train, split.folds)
            elif split.valid.examples:
                results["lexical"] = baseline.score(task, split.valid.examples)

        if results["metrics"]:
            run = results | {"epochs": epochs}
            results["verdict"] = verdict.of_finetuned(run, self._best_metric, task.settings.labels, outcome.model)
        else:
            results["verdict"] = verdict.of_unscored(split.why_unscored)
        for warning in results.get("warnings", ()):
            warn(warning)
        self._folder.save(snapshot)

    def _snapshot(self, outcome: Outcome) -> Snapshot:
        task, dataset = outcome.task, self._objective.dataset
        # A run of less than an epoch may not have met its longest row. A probe has read them all, and trained none.
        positions = task.model.positions
        if outcome.model is SavedModel.TRAINED:
            positions = max(positions, self._trainer.progress.longest)
        length = task.settings.length if outcome.model is SavedModel.PROBE else min(task.settings.length, positions)
        head = Head(replace(task.settings, length=length), task.head.network)

        before = {"metrics_before": self._metrics_before} if self._metrics_before else {}
        settings = {
            "head": head.settings.stored(),
            "tuning": self._objective.settings.stored(),
            "length": dataset.max_length,
            "training_rows": dataset.rows,
            "split": self._split_hash,
            "lineage": self._split.seen.lineage,
            **before,
        }
        scores: dict[str, Any] = {"rows": 0, "metrics": {}}
        if outcome.scores["metrics"]:
            scores = self._split.valid.describe(outcome.scores)
        results = {"task": task.settings.task, **scores, **outcome.details, **before, "best_epoch": None}

        trivial = scores.get("baseline", {"metrics": {}})
        baselines = {name: (trivial["name"], value) for name, value in trivial["metrics"].items() if name != "ece"}
        report = ReportContent(self._report_rows(outcome, length), baselines)
        return Snapshot(replace(task.model, positions=positions, head=head), settings, results, report)

    def _report_rows(self, outcome: Outcome, length: int) -> list[SettingRow]:
        settings, dataset = self._objective.settings, self._objective.dataset
        data = f"{counted(dataset.rows, 'training row')}, {len(self._split.valid.examples):,} to score on"
        shape = describe_network(outcome.task.model.network.config)
        default_why = f"As long as the model was trained on, up to {DEFAULT_MAX_LENGTH}."
        if dataset.max_length > outcome.task.model.positions:
            default_why = (
                f"Up to {DEFAULT_MAX_LENGTH}, so that a pair is read whole. The model learns the new positions."
            )
        default_why = settings.reasons.get("length", default_why)
        length_why = set_by(self._options, "max_length") or f"{default_why} A longer text is read in several."
        if length < dataset.max_length:
            length_why = "The model has been trained on nothing longer. A longer text is read in several."
        return [
            SettingRow("Data", data, "Rows that the model is known to have trained on are not scored."),
            SettingRow("Shape", shape, settings.reasons.get("shape", "That of the --model.")),
            SettingRow("What learns", *self._what_learns(outcome)),
            SettingRow("Window", counted(length, "token"), length_why),
            SettingRow("Epoch kept", *self._epoch_kept(outcome)),
            *settings.report_rows(self._options),
        ]

    def _what_learns(self, outcome: Outcome) -> tuple[str, str]:
        settings = self._objective.settings
        if outcome.model is SavedModel.PROBE:
            return "a linear probe on the frozen encoder", "Fine-tuning scored lower."
        if settings.fixed_blocks is not None:
            layers = outcome.task.model.network.config.num_hidden_layers
            learns = f"the last {layers - settings.fixed_blocks} of {counted(layers, 'layer')}, and the head"
            return learns, settings.reasons["fixed_blocks"]
        if outcome.task.settings.frozen:
            return "the head, on a mix of the frozen layers", "Set by --freeze."
        return "the whole network", "That usually scores higher than a frozen encoder."

    def _epoch_kept(self, outcome: Outcome) -> tuple[str, str]:
        if outcome.model is not SavedModel.TRAINED:
            return "none", f"The saved model is {outcome.model.value}."
        if self._split.folds:
            return "the last", "Every row trains, and cross-validation gives the metrics."
        if not self._best or (self._best.keeps_last and self._best.step == self._trainer.progress.steps):
            return "the last", "There are too few validation rows to choose by."
        return f"the best by {metric(self._best_metric).title}", "On the validation data."
