"""Setting up a run of `finetune`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from bertsmith.corpus.split import held_out_share
from bertsmith.data.labelled import Dataset
from bertsmith.data.labels.values import label_key
from bertsmith.data.options import ReadOptions
from bertsmith.data.preview import show_examples
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, hash_files, hash_values
from bertsmith.errors import InputError, check_range
from bertsmith.inference.engine import Engine
from bertsmith.notes import note, status
from bertsmith.runs.before import Before
from bertsmith.runs.labelled_data import check_labels, listing, read_like, say_labels, say_overlap, split
from bertsmith.runs.run import EarlierRun
from bertsmith.runs.sbert_settings import with_inherited_settings
from bertsmith.runs.settings import SHORTEST_PAIR
from bertsmith.runs.task_runs import TaskRun, tuning_settings
from bertsmith.runs.tuning import TuningOptions
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.store.folder import TrainedBert, read_model
from bertsmith.store.head import MAX_LABELS, Head, HeadSettings
from bertsmith.store.record import MODEL, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks.objectives.finetuning import Finetuning, TokenizedDataset
from bertsmith.tasks.objectives.memory import check_memory
from bertsmith.tasks.supervised.task import Report, Task
from bertsmith.tasks.table import task_class

_LONGEST_DEFAULT = 512
LENGTH_WHY = f"As long as the model was trained on, up to {_LONGEST_DEFAULT}."


@dataclass(frozen=True)
class FinetuneJob:
    options: TuningOptions
    hardware: Hardware
    start: ModelFiles
    data: Dataset
    valid: Dataset | None
    head: HeadSettings  # but for its length, which follows from the model
    valid_share: float | None = None

    @staticmethod
    def read(
        options: TuningOptions, hardware: Hardware, data: Dataset, valid: Any, reading: ReadOptions, model: AnyPath
    ) -> "FinetuneJob":
        task = task_class(data.task)
        data = task.normalised(data, ())
        head = HeadSettings(data.task, 0, frozen=options.freeze, layout=data.layout, **task.settings_for(data))
        if reading.as_released:
            head = replace(head, word_rules=None)
        if len(head.labels) > MAX_LABELS:
            raise InputError(f"{data.name} has {len(head.labels):,} labels, and the limit is {MAX_LABELS:,}.")
        say_labels(data)
        show_examples(data)
        share = held_out_share(valid)
        if share is not None:
            valid = None
        elif valid is not None:
            valid = read_like(valid, reading, data.layout, head.labels)
            check_labels(valid, head, "the training data")
            say_overlap(data, valid)
        options = replace(options, task=data.task)
        return FinetuneJob(options, hardware, ModelFiles.locate(model), data, valid, head, share)

    def record(self) -> Record:
        hashes = {
            "data": hash_values(self.data.examples),
            "valid": hash_values(self.valid.examples) if self.valid else self.valid_share,
            "model": hash_files(weight_files(self.start)),
        }
        options = asdict(self.options)
        return Record(MODEL, task=self.data.task, options=options, hashes=hashes, base_model=base_model(self.start))

    def set_up(self, earlier: EarlierRun | None = None) -> TaskRun:
        start, _ = read_model(earlier.files if earlier else self.start)
        return self.set_up_from(start, task_class(self.head.task), earlier)

    def set_up_from(
        self, start: TrainedBert, implementation: type[Task], earlier: EarlierRun | None = None
    ) -> TaskRun:
        options = self.options
        hardware = self.hardware
        length = earlier.settings["length"] if earlier else window_length(start, self.head.task, options)
        if not options.freeze:
            check_memory(start.network.config, 0, hardware)
        train, valid = (self.data, self.valid) if self.valid else split(self.data, options.seed, self.valid_share)
        with CPU.seeded(options.seed):
            head = Head.new(start.network.bert, replace(self.head, length=length))
        new_outputs = inherit_head(head, start, quiet=bool(earlier))
        model = replace(with_inherited_settings(start, head.settings, self.data), head=head, heads=frozenset())

        task = implementation(model, head)
        dataset = TokenizedDataset.of(task, train.examples, task.training_examples)
        if not dataset.examples:
            raise InputError(
                f"No row of {train.name} has anything to train on. Check --text-column and --max-length."
            )
        task.start(dataset.examples, new_outputs)
        head.network.prepare_to_learn(dataset.token_ids)
        if start.sinusoidal:
            start.network.bert.embeddings.train_positions(False)
        settings = tuning_settings(options, task, dataset, hardware, earlier)
        training = "Training the head alone" if options.freeze else "Training"
        status(f"{training} {settings.describe(dataset, task, hardware)}")
        engine = Engine(model, hardware, "validation row")

        def score() -> Report:
            report = {"rows": len(valid.examples)} | task.validate(valid.examples, engine.ask)
            engine.noun = None  # it has said all there is to say of these rows
            return report

        objective = Finetuning(task, hardware, dataset, score, settings.batching, lambda: valid.examples)
        return TaskRun(
            objective=objective,
            options=options,
            settings=settings,
            dropout=True,
            shape_why="That of the --model.",
            length_why=LENGTH_WHY,
            validates_on="--valid rows" if self.valid else "validation rows",
            before=Before.of(start, self._start_scorer(start, valid, new_outputs), earlier),
        )

    def _start_scorer(
        self, start: TrainedBert, valid: Dataset, new_outputs: list[int]
    ) -> Callable[[], Report] | None:
        """None if the starting model cannot do the task."""
        if start.head and start.head.settings.task == self.head.task:
            model, head = start, start.head
        elif gives_embeddings(self.head.task):
            model, head = (
                replace(start, head=None),
                Head.new(start.network.bert, HeadSettings(self.head.task, start.positions)),
            )
        else:
            return None
        if new_outputs or head.settings.layout.sides not in (None, self.head.layout.sides):
            return None
        task = task_class(self.head.task)(replace(model, head=head), head)
        ask = Engine(model, self.hardware, None).ask
        return lambda: task.evaluate(task.normalised(valid, head.settings.labels).examples, ask)


def window_length(start: TrainedBert, task: str, options: TuningOptions) -> int:
    declared = start.pooling().max_length if gives_embeddings(task) else None
    default = max(SHORTEST_PAIR, min(start.positions, declared or _LONGEST_DEFAULT))
    length = options.max_length or default
    # Positions that a frozen encoder never learned would stay unlearned.
    most = start.positions if options.freeze else start.network.config.max_position_embeddings
    check_range("With this model, --max-length", length, SHORTEST_PAIR, most)
    return length


@torch.no_grad()
def inherit_head(head: Head, start: TrainedBert, quiet: bool) -> list[int]:
    """Copies what the starting model's head has learned of this task, label by label. Returns the new outputs."""
    old = start.head
    settings = head.settings
    if old and not (old.settings.spec.has_same_head(settings.spec) and old.settings.frozen == settings.frozen):
        old = None
    if old:
        for name, module in head.network.named_children():
            if name not in ("bert", "head"):
                module.load_state_dict(old.network.get_submodule(name).state_dict())
    layer = head.network.head
    if layer is None:
        return []

    # Outputs that have no labels go by their numbers.
    names: list[Any] = list(settings.labels or range(len(layer.bias)))
    old_rows = _rows_by_label(old.settings, names) if old else {}
    new_outputs = []
    for row, name in enumerate(names):
        if old and old.network.head and name in old_rows:
            layer.weight[row] = old.network.head.weight[old_rows[name]]
            layer.bias[row] = old.network.head.bias[old_rows[name]]
        else:
            new_outputs.append(row)
    if quiet:
        return new_outputs
    if len(new_outputs) == len(names):
        note(f"{start.name} has no head for {'these labels' if old else 'this task'}, so the head is new.")
        return new_outputs
    changes = {
        "new": [names[row] for row in new_outputs],
        "dropped": [name for name in old_rows if name not in names],
    }
    listed = "".join(f"; {change}: {listing(labels)}" for change, labels in changes.items() if labels)
    note(f"Going on from the head of {start.name}{listed}.")
    return new_outputs


def _rows_by_label(old: HeadSettings, names: list[Any]) -> dict[Any, int]:
    """The old head's row for each of its labels, which are spelled as in `names` where they are among them."""
    if not old.labels:
        return {row: row for row in range(len(names))}
    exact = set(names)
    spelling = {label_key(name): name for name in names}
    rows = {}
    for row, label in enumerate(old.labels):
        name = label if label in exact else spelling.get(label_key(label), label)
        rows[name] = row
    return rows
