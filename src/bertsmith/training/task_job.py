"""The one path to a task's model, for `finetune` and `distill`: split, build, tokenize and choose settings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.record import MODEL, Record, base_model
from bertsmith.data.files import fingerprint, given_files
from bertsmith.errors import InputError
from bertsmith.files.paths import hash_values
from bertsmith.finetuning.judging import CrossValidation, HeldOut
from bertsmith.inference.engine import Engine
from bertsmith.labels import Example
from bertsmith.nn.memory import check_memory
from bertsmith.notes import counted, note, quietly
from bertsmith.options import ReadOptions
from bertsmith.runtime.hardware import Hardware
from bertsmith.search.judgements import Judgements
from bertsmith.tasks.lexical import Lexical
from bertsmith.tasks.task import Report, Task
from bertsmith.training.fair_score import FairRows, Seen, keys_of
from bertsmith.training.objective import Finetuning, TokenizedDataset
from bertsmith.training.run_folder import SPLIT_LOST, EarlierRun, check_ranks_agree
from bertsmith.training.split import held_out_share, validation_rows
from bertsmith.training.start import LONGEST_DEFAULT, StartingModel
from bertsmith.training.task_runs import TaskRun
from bertsmith.training.tuning import TuningOptions, TuningSettings

_CACHES_DIFFER = (
    "The ranks hold out different rows, as only some know what the starting model was trained on. "
    "Give --valid, or set BERTSMITH_CACHE to a folder that all the machines share."
)
TOO_FEW = "It had too few distinct rows to hold any out."
ALL_SEEN = "The model that it learned from was trained on the rows that could be held out."


@dataclass(frozen=True)
class Split:
    train: Sequence[Example]  # in search, the queries
    valid: FairRows
    is_held_out: bool = False  # whether `valid` was taken out of the run's own data
    folds: Sequence[list[int]] = ()  # of cross-validation, in which every row trains
    judgements: Judgements | None = None  # of the training queries
    why_unscored: str = ""


@dataclass(frozen=True)
class Method:
    """How a job trains its task, and what it does to the trained model."""

    settings: TuningSettings
    objective: Callable[..., Finetuning] = Finetuning
    judge: HeldOut | CrossValidation | None = None  # calibrates the model, and compares it with a linear probe
    finish: Callable[[], Report] = dict  # where there is no judge
    rehearsed: Sequence[Example] = ()  # more training rows, if the data lacks some of the model's labels
    stays_near_start: bool = False  # a model that already ranks loses by epochs that show no gain


@dataclass(kw_only=True)
class TaskJob(ABC):
    options: TuningOptions
    hardware: Hardware
    start: StartingModel
    task_name: str
    hashes: dict[str, Any]  # see `Record.hashes`
    files: Sequence[Path] = ()  # of the data, unless it is in memory

    start_role: ClassVar[str] = "model"
    dropout: ClassVar[bool] = True
    shape_why: ClassVar[str] = "That of the --model."

    def identify(self, data: Any, valid: Any, reading: ReadOptions) -> None:
        """`data` and `valid` are what the job was read from."""
        self.files = given_files(data)
        self.hashes["data"] = fingerprint(data, reading) or self.hashes["rows"]
        files = None if held_out_share(valid) else valid
        self.hashes["valid"] = fingerprint(files, reading) or self.hashes["valid_rows"]

    def record(self) -> Record:
        hashes = self.hashes | {self.start_role: self.start.weights_hash()}
        origin = base_model(self.start.files)
        return Record(MODEL, task=self.task_name, options=asdict(self.options), hashes=hashes, base_model=origin)

    def set_up(self, earlier: EarlierRun | None = None) -> TaskRun:
        model = read_model(earlier.files)[0] if earlier else self.start.model
        if not self.options.freeze:
            check_memory(model.network.config, 0, self.hardware)
        split = self.split(model, earlier)
        with quietly() if earlier else nullcontext():
            task, new_outputs = self.new_task(model, earlier.settings["length"] if earlier else None)
        if earlier and new_outputs and len(new_outputs) == len(task.settings.labels):
            raise InputError(
                f"{earlier.files.name} holds an unfinished run on other labels. "
                "Pass --overwrite to replace it, or give -o another folder."
            )
        dataset = self.tokenize(task, split)
        if not dataset.examples:
            raise InputError("No row has anything to train on. Check --text-column and --max-length.")
        # So that the model is validated with the window that it will be saved with.
        reach = max(task.model.positions, dataset.longest())
        if reach < task.settings.length:
            task.set_window(reach)

        trained = keys_of(split.train)
        held_out = keys_of(split.valid.examples if split.is_held_out else ())
        arrays = (trained, held_out, dataset.token_ids)
        split_hash = hash_values([array.tobytes().hex() for array in arrays], task.settings.labels)
        check_ranks_agree(self.hardware.ranks, split_hash, _CACHES_DIFFER)
        if earlier and split.is_held_out and not earlier.has_split(split_hash, self.hashes["rows"]):
            trained = np.concatenate([trained, held_out])
            split = replace(split, valid=FairRows(), why_unscored=SPLIT_LOST)
            split_hash = ""

        method = self.method(task, dataset, new_outputs, split, earlier)
        if model.sinusoidal:
            task.model.network.bert.embeddings.train_positions(False)
        note(f"{self.activity} {method.settings.describe(dataset, task, self.hardware)}")
        return TaskRun(self, task, dataset, split, method, self.seen.plus(trained), split_hash, earlier)

    @property
    @abstractmethod
    def seen(self) -> Seen:
        """The rows on which the starting model learned this job."""

    @property
    def activity(self) -> str:
        return "Training the head alone" if self.options.freeze else "Training"

    @property
    def length_why(self) -> str:
        return f"As long as the model was trained on, up to {LONGEST_DEFAULT}."

    @abstractmethod
    def split(self, model: TrainedBert, earlier: EarlierRun | None) -> Split: ...

    @abstractmethod
    def new_task(self, model: TrainedBert, length: int | None) -> tuple[Task, list[int]]:
        """The task to train, and those of its outputs that `model` has not learned."""

    @abstractmethod
    def tokenize(self, task: Task, split: Split) -> TokenizedDataset: ...

    @abstractmethod
    def method(
        self,
        task: Task,
        dataset: TokenizedDataset,
        new_outputs: list[int],
        split: Split,
        earlier: EarlierRun | None,
    ) -> Method:
        """Also readies the task's network to learn."""

    def score(self, task: Task, valid: FairRows, noun: str | None = None) -> Report:
        """With a `noun`, it says what was odd about the rows."""
        return task.validate(valid.examples, Engine(task.model, self.hardware, noun).ask)

    def untrained(self, start: TrainedBert, length: int) -> Task | None:
        """The task as the starting model does it. None if it cannot."""
        return None

    def lexical(self, task: Task, split: Split) -> Lexical | None:
        return None

    def final_results(self, task: Task, valid: FairRows, report: Report) -> Report:
        return {}

    def restored(self, settings: TuningSettings, earlier: EarlierRun | None) -> TuningSettings:
        if not earlier:
            return settings
        stored = earlier.settings["tuning"]
        if self.hardware.device.type == "cuda":  # the run may have begun on a GPU with more memory
            stored = stored | {"micro_batch_tokens": settings.micro_batch_tokens}
        return settings.restored(stored)


def hold_out(
    examples: Sequence[Example],
    keys: Sequence[str],
    classes: Sequence[Sequence[Hashable]],
    seen: Seen,
    seed: int,
    share: float | None,
) -> Split:
    """Rows with one key stay together. A row that the starting model has seen is never held out."""
    chosen = sorted(validation_rows(keys, classes, seed, share))
    if share and not chosen:
        raise InputError(
            f"A share of {share:g} for --valid holds out none of the {counted(len(keys), 'row')}, as "
            "near-duplicates stay together and each label keeps a row for training. Give a larger share, or a file."
        )
    is_seen = seen.among([examples[row] for row in chosen])
    seen_keys = {keys[row] for row, was_seen in zip(chosen, is_seen, strict=True) if was_seen}
    held_out = {row for row in chosen if keys[row] not in seen_keys}
    train = [example for row, example in enumerate(examples) if row not in held_out]
    valid = FairRows([examples[row] for row in sorted(held_out)], seen.counted(len(chosen) - len(held_out)))
    if held_out:
        note(
            f"Training on {counted(len(train), 'row')} and validating on {len(held_out):,}, held out with "
            "near-duplicates kept together. Give --valid a file to train on them all."
        )
    return Split(train, valid, is_held_out=True, why_unscored=ALL_SEEN if chosen else TOO_FEW)
