"""Setting up a run of `finetune`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from bertsmith.corpus.split import fold_rows, held_out_share
from bertsmith.data.labelled import Dataset
from bertsmith.data.labels.values import label_key
from bertsmith.data.options import ReadOptions
from bertsmith.data.preview import show_examples
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, hash_files, hash_values
from bertsmith.errors import InputError, check_range
from bertsmith.inference.engine import Engine
from bertsmith.notes import counted, keeping_notes, note, status
from bertsmith.runs.before import Before
from bertsmith.runs.few_rows import FOLDS, Plan, can_cross_validate, for_few_rows, has_few_rows
from bertsmith.runs.judging import CrossValidation, HeldOut
from bertsmith.runs.labelled_data import (
    check_labels,
    keys_and_classes,
    listing,
    read_like,
    say_labels,
    say_overlap,
    split,
)
from bertsmith.runs.probing import Probe, has_probe, name_examples, sentence_pooling, with_new_head
from bertsmith.runs.run import EarlierRun
from bertsmith.runs.sbert_settings import with_inherited_settings
from bertsmith.runs.settings import SHORTEST_PAIR
from bertsmith.runs.task_runs import TaskRun, keep_to_trained_positions, tuning_settings
from bertsmith.runs.tuning import TuningOptions
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.store.folder import TrainedBert, read_model
from bertsmith.store.head import MAX_LABELS, Head, HeadSettings
from bertsmith.store.record import MODEL, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks.objectives.finetuning import TokenizedDataset
from bertsmith.tasks.objectives.memory import check_memory
from bertsmith.tasks.supervised.task import Report, Task
from bertsmith.tasks.table import task_class

_LONGEST_DEFAULT = 512
LENGTH_WHY = f"As long as the model was trained on, up to {_LONGEST_DEFAULT}."
_FURTHER_WHY = f"Up to {_LONGEST_DEFAULT}, so that a pair is read whole. The model learns the further positions."
_SCORED_ON_TRAINING_ROWS = "No row could be held out, so these metrics are on the rows that it trained on."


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
        reads_further = self._reads_further(start)
        if earlier:
            length = earlier.settings["length"]
        else:
            length = window_length(start, self.head.task, options, reads_further)
        if not options.freeze:
            check_memory(start.network.config, 0, hardware)
        probed = has_probe(implementation, self.head, start)
        plan = Plan.resumed(earlier) if earlier else self._plan(start, probed)
        folds = self._folds(plan.folds)
        train, valid = self._split(bool(folds))
        with CPU.seeded(options.seed):
            head = Head.new(start.network.bert, replace(self.head, length=length, pooling=plan.pooling))
        new_outputs = inherit_head(head, start, quiet=bool(earlier))
        model = replace(with_inherited_settings(start, head.settings, self.data), head=head, heads=frozenset())

        task = implementation(model, head)
        names = name_examples(task) if plan.few_rows else []
        dataset = TokenizedDataset.of(task, [*train.examples, *names], task.training_examples)
        dataset = replace(dataset, rows=len(train.examples))
        if not dataset.examples:
            raise InputError(
                f"No row of {train.name} has anything to train on. Check --text-column and --max-length."
            )
        keep_to_trained_positions(task, dataset)
        if names:
            named = counted(len(set(names)), "label")
            note(f"The names of {named} count as examples, such as {names[0].texts[0]!r}.")
        task.start(dataset.examples, new_outputs)
        probe = self._probe(task, train, plan.few_rows, bool(earlier)) if probed else None
        if probe and new_outputs and (plan.few_rows or plan.pooling):
            probe.start_head(task, new_outputs, hardware)

        settings = tuning_settings(options, task, dataset, hardware, earlier, new_head=bool(new_outputs))
        if plan.few_rows:
            chosen = for_few_rows(settings, options, task, dataset, len(folds) and plan.folds)
            settings = replace(settings, reasons=chosen.reasons) if earlier else chosen
            head.network.prepare_to_learn_above(settings.fixed_blocks or 0)
        else:
            head.network.prepare_to_learn(dataset.token_ids)
        if start.sinusoidal:
            start.network.bert.embeddings.train_positions(False)
        judge: HeldOut | CrossValidation | None = None
        if probe and folds:
            judge = CrossValidation(probe, folds, settings, hardware, self._read_start)
        elif probe:
            judge = HeldOut(probe, valid.examples, valid is not train, settings, hardware, self._read_start)
        training = "Training the head alone" if options.freeze else "Training"
        status(f"{training} {settings.describe(dataset, task, hardware)}")
        engine = Engine(model, hardware, "validation row")

        def score() -> Report:
            if isinstance(judge, CrossValidation):
                return judge.score()
            report = {"rows": len(valid.examples)} | task.validate(valid.examples, engine.ask)
            engine.noun = None  # it has said all there is to say of these rows
            return report

        scored_rows = judge.examples if isinstance(judge, CrossValidation) else valid.examples
        objective = settings.objective(task, hardware, dataset, score, settings.batching, lambda: scored_rows)
        return TaskRun(
            objective=objective,
            options=options,
            settings=settings,
            dropout=True,
            shape_why="That of the --model.",
            length_why=_FURTHER_WHY if reads_further else LENGTH_WHY,
            validates_on="--valid rows" if self.valid else "validation rows",
            before=Before.of(start, self._start_scorer(start, valid, new_outputs), earlier),
            judge=judge,
            doubt=_SCORED_ON_TRAINING_ROWS if valid is train and not folds else "",
        )

    def _reads_further(self, start: TrainedBert) -> bool:
        """A pair loses most by being cut into windows: each repeats one side, and sees only part of the other."""
        is_pair = len(self.data.examples[0].texts) > 1 and not gives_embeddings(self.head.task)
        return is_pair and start.continued_positions and not self.options.freeze

    def _plan(self, start: TrainedBert, probed: bool) -> Plan:
        old = start.head if _can_go_on(start.head, self.head) else None
        labels = list(self.head.labels)
        if old and (not labels or _rows_by_label(old.settings, labels).keys() & set(labels)):
            return Plan(old.settings.pooling)
        if not (probed and has_few_rows(self.data, self.head)):
            return Plan()
        has_own_rows = self.valid is not None or self.valid_share is not None
        cross_validates = not has_own_rows and can_cross_validate(self.data, self.options, self.hardware)
        return Plan(sentence_pooling(start), few_rows=True, folds=FOLDS if cross_validates else 0)

    def _folds(self, count: int) -> list[list[int]]:
        """None if the rows are too few, or too alike, to make two."""
        folds = fold_rows(*keys_and_classes(self.data), count, self.options.seed) if count else []
        if len(folds) < 2:
            return []
        note(
            f"Training on all {counted(len(self.data.examples), 'row')}. {len(folds)} more models, each without a "
            "part of them, will measure it by cross-validation. They take most of the time, and --valid skips them."
        )
        return folds

    def _split(self, cross_validates: bool) -> tuple[Dataset, Dataset]:
        if cross_validates:
            return self.data, self.data
        return (self.data, self.valid) if self.valid else split(self.data, self.options.seed, self.valid_share)

    def _probe(self, task: Task, train: Dataset, whole: bool, resumes: bool) -> Probe:
        start = self._read_start() if resumes else task.model
        settings = replace(task.settings, frozen=False, pooling=task.settings.pooling or sentence_pooling(start))
        untuned = replace(task.model, network=start.network, positions=start.positions)
        probe_task = with_new_head(untuned, type(task), settings)
        return Probe.fit(probe_task, train.examples, whole, self.hardware, self.options.seed)

    def _read_start(self) -> TrainedBert:
        with keeping_notes(quiet=True):  # they were said when it was first read
            return read_model(self.start)[0]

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


def window_length(start: TrainedBert, task: str, options: TuningOptions, further: bool = False) -> int:
    """`further` lets the default go past the positions that have been trained."""
    declared = start.pooling().max_length if gives_embeddings(task) else None
    ready = start.network.config.max_position_embeddings if further else start.positions
    default = max(SHORTEST_PAIR, min(ready, declared or _LONGEST_DEFAULT))
    length = options.max_length or default
    # Positions that a frozen encoder never learned would stay unlearned.
    most = start.positions if options.freeze else start.network.config.max_position_embeddings
    check_range("With this model, --max-length", length, SHORTEST_PAIR, most)
    return length


@torch.no_grad()
def inherit_head(head: Head, start: TrainedBert, quiet: bool) -> list[int]:
    """Copies what the starting model's head has learned of this task, label by label. Returns the new outputs."""
    settings = head.settings
    old = start.head if _can_go_on(start.head, settings) else None
    if old and old.settings.pooling not in ("", settings.pooling):
        old = None  # its weights are for other vectors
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


def _can_go_on(old: Head | None, settings: HeadSettings) -> bool:
    return bool(old and old.settings.spec.has_same_head(settings.spec) and old.settings.frozen == settings.frozen)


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
