"""From labelled rows to a model for their task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import MAX_LABELS, Head, HeadSettings
from bertsmith.data.dataset import show_examples
from bertsmith.data.files import training_and_validation
from bertsmith.data.labelled import is_for_search
from bertsmith.errors import InputError, check_choice
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.finetuning.data import read_training_data
from bertsmith.finetuning.few_rows import FOLDS, Plan, can_cross_validate, for_few_rows, has_few_rows
from bertsmith.finetuning.forgetting import rehearsal_examples
from bertsmith.finetuning.judging import CrossValidation, HeldOut
from bertsmith.finetuning.probing import (
    Probe,
    deliver_unjudged,
    has_probe,
    name_examples,
    sentence_pooling,
    with_new_head,
)
from bertsmith.inputs import readable_twice
from bertsmith.labels import Dataset, Example, in_order, label_key
from bertsmith.notes import counted, note, option
from bertsmith.options import AnyPath, FinetuneOptions, ReadOptions, files_of
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.search.train import SearchJob
from bertsmith.task_table import TASKS, LabelKind, gives_embeddings
from bertsmith.tasks import lexical
from bertsmith.tasks.task import Task, task_class
from bertsmith.text.readability import check_readable
from bertsmith.training.fair_score import FairRows, Seen, kept_baseline, keys_of
from bertsmith.training.labels import (
    check_labels,
    keys_and_classes,
    known_labels,
    label_counts,
    listing,
    read_like,
    say_labels,
    with_rows_of,
)
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.run_folder import EarlierRun, train
from bertsmith.training.split import fold_rows, held_out_share
from bertsmith.training.start import (
    LONGEST_DEFAULT,
    StartingModel,
    as_it_embeds,
    continued_head,
    inherit_head,
    shares_labels,
    window_length,
    with_inherited_settings,
)
from bertsmith.training.task_job import Method, Split, TaskJob, hold_out
from bertsmith.training.tuning import TuningOptions, TuningSettings


# `finetune` on labelled rows.
@dataclass(kw_only=True)
class FinetuneJob(TaskJob):
    data: Dataset
    valid: Dataset | None
    valid_share: float | None
    head: HeadSettings  # but for its length and pooling, which follow from the model
    task_type: type[Task]
    plan: Plan = Plan()  # noqa: RUF009 (immutable)
    rehearsed: Sequence[Example] = ()

    @staticmethod
    def read(
        options: TuningOptions, hardware: Hardware, data: Dataset, valid: Any, reading: ReadOptions, model: AnyPath
    ) -> "FinetuneJob":
        task_type = task_class(data.task)
        if options.balance is not None and data.task != "classify":
            raise InputError(f"--balance is for the task classify, and {data.name} is for {data.task}.")
        start = StartingModel.at(model)
        # A model of ours keeps the spelling of its labels.
        own_head = start.model.head if start.record else None
        data = task_type.normalised(
            data, own_head.settings.labels if own_head and own_head.settings.task == data.task else ()
        )
        head = _head_for(data, options, start.model)
        say_labels(data)
        show_examples(data)
        share = held_out_share(valid)
        if share is not None:
            valid = None
        elif valid is not None:
            valid = read_like(valid, reading, data.layout, head.labels)
            check_labels(valid, head, "the training data")
        for dataset in filter(None, (data, valid)):
            texts = [example.texts for example in dataset.examples]
            check_readable(start.model.tokenizer, texts, dataset.name, start.model.name)
        return FinetuneJob(
            options=replace(options, task=data.task),
            hardware=hardware,
            start=start,
            task_name=data.task,
            hashes={
                "rows": hash_values(data.examples),
                "valid_rows": hash_values(valid.examples) if valid else share,
            },
            data=data,
            valid=valid,
            valid_share=share,
            head=head,
            task_type=task_type,
        )

    @cached_property
    def _start_knows_the_job(self) -> bool:
        old = self.start.model.head
        return old is not None and shares_labels(old.settings, self.head)

    @cached_property
    def seen(self) -> Seen:
        return Seen.by(self.start.record).recognising(self.data.examples) if self._start_knows_the_job else Seen()

    @property
    def length_why(self) -> str:
        if self._reads_further(self.start.model):
            return f"Up to {LONGEST_DEFAULT}, so that a pair is read whole. The model learns the further positions."
        return super().length_why

    def _reads_further(self, model: TrainedBert) -> bool:
        """A pair loses most by being cut into windows: each repeats one side, and sees only part of the other."""
        is_pair = len(self.data.examples[0].texts) > 1 and not gives_embeddings(self.head.task)
        return is_pair and model.continued_positions and not self.options.freeze

    def split(self, model: TrainedBert, earlier: EarlierRun | None) -> Split:
        examples = self.data.examples
        self.plan = Plan.resumed(earlier) if earlier else self._plan(model)
        if earlier:
            self.head = _head_for(self.data, self.options, model)  # it keeps the labels that it began with
        if self.valid:
            seen = self.seen.recognising(self.valid.examples).plus(keys_of(examples))
            return Split(examples, FairRows.of(self.valid.examples, seen, self.valid.name))
        keys, classes = keys_and_classes(self.data)
        folds = fold_rows(keys, classes, self.plan.folds, self.options.seed) if self.plan.folds else []
        if len(folds) < 2:
            return hold_out(examples, keys, classes, self.seen, self.options.seed, self.valid_share)
        note(
            f"Training on all {counted(len(examples), 'row')}. {len(folds)} more models, each without a "
            "part of them, will measure it by cross-validation. They take most of the time, and --valid skips them."
        )
        scored = FairRows([examples[row] for fold in folds for row in fold], self.seen.counted(0))
        return Split(examples, scored, folds=folds)

    def _plan(self, start: TrainedBert) -> Plan:
        if old := continued_head(start, self.head):
            return Plan(old.settings.pooling)
        if not (has_probe(self.task_type, self.head, start) and has_few_rows(self.data, self.head)):
            return Plan()
        needs_rows = (
            self.valid is None and self.valid_share is None and not self.seen.among(self.data.examples).any()
        )
        cross_validates = needs_rows and can_cross_validate(self.data, self.options, self.hardware)
        return Plan(sentence_pooling(start), few_rows=True, folds=FOLDS if cross_validates else 0)

    def new_task(self, model: TrainedBert, length: int | None) -> tuple[Task, list[int]]:
        length = length or window_length(model, self.head.task, self.options, self._reads_further(model))
        return self._task(model, replace(self.head, length=length, pooling=self.plan.pooling))

    def _task(self, start: TrainedBert, settings: HeadSettings) -> tuple[Task, list[int]]:
        with CPU.seeded(self.options.seed):
            head = Head.new(start.network.bert, settings)
        new_outputs = inherit_head(head, start)
        model = replace(with_inherited_settings(start, head.settings, self.data), head=head, heads=frozenset())
        return self.task_type(model, head), new_outputs

    def untrained(self, start: TrainedBert, length: int) -> Task | None:
        old = start.head.settings if start.head else None
        if gives_embeddings(self.head.task):
            return self.task_type(*as_it_embeds(start, replace(self.head, length=length)))
        if not old or old.task != self.head.task or old.layout.sides not in (None, self.head.layout.sides):
            return None
        task, new_outputs = self._task(
            start, replace(self.head, length=length, pooling=old.pooling, frozen=old.frozen)
        )
        return None if new_outputs else task

    def tokenize(self, task: Task, split: Split) -> TokenizedDataset:
        names = name_examples(task) if self.plan.few_rows else []
        if names:
            named = counted(len(set(names)), "label")
            note(f"The names of {named} count as examples, such as {names[0].texts[0]!r}.")
        self.rehearsed = rehearsal_examples(
            task, self.start.model, self.seen.lineage, split.train, self._absent_labels, self.hardware
        )
        dataset = TokenizedDataset.of(task, [*split.train, *names, *self.rehearsed], task.training_examples)
        return replace(dataset, rows=len(split.train))

    def method(
        self,
        task: Task,
        dataset: TokenizedDataset,
        new_outputs: list[int],
        split: Split,
        earlier: EarlierRun | None,
    ) -> Method:
        options, hardware, plan = self.options, self.hardware, self.plan
        task.start(dataset.examples, new_outputs)
        probe = self._probe(task, split.train) if has_probe(self.task_type, self.head, task.model) else None
        if probe and new_outputs and (plan.few_rows or plan.pooling):
            # A new label must not start by taking the texts of those that have no row.
            starter = self._probe(task, [*split.train, *self.rehearsed]) if self.rehearsed else probe
            starter.start_head(task, new_outputs, hardware)

        settings = TuningSettings.derive(options, task, dataset, hardware, new_head=bool(new_outputs))
        if plan.few_rows:
            settings = for_few_rows(settings, options, task, dataset, plan.folds if split.folds else 0)
        settings = self.restored(settings, earlier)
        if plan.few_rows:
            task.head.network.freeze_lower_blocks(settings.fixed_blocks or 0)
        else:
            task.head.network.select_trainable_weights(dataset.token_ids)

        judge: HeldOut | CrossValidation | None = None
        if probe and split.folds:
            judge = CrossValidation(probe, list(split.folds), settings, hardware, self.start.read_again)
        elif probe and split.valid.examples:
            judge = HeldOut(probe, split.valid.examples, settings, hardware, self.start.read_again)
        objective = partial(settings.objective, kept_outputs=self._kept_outputs())
        finish = partial(deliver_unjudged, task, split.train, settings, hardware, probe)
        return Method(settings, objective, judge, finish, self.rehearsed)

    def _probe(self, task: Task, examples: Sequence[Example]) -> Probe:
        start = self.start.model
        settings = replace(task.settings, frozen=False, pooling=task.settings.pooling or sentence_pooling(start))
        untuned = replace(task.model, network=start.network, positions=start.positions)
        probe_task = with_new_head(untuned, type(task), settings)
        return Probe.fit(probe_task, examples, self.plan.few_rows, self.hardware, self.options.seed)

    @cached_property
    def _absent_labels(self) -> list[str]:
        """The starting model's labels that the data lacks."""
        return in_order(set(known_labels(self.head)) - label_counts(self.data).keys())

    def _kept_outputs(self) -> list[int]:
        absent = self._absent_labels
        if absent:
            note(f"The model keeps {counted(len(absent), 'label')} that the data lacks: {listing(absent)}.")
        names = (known_labels(replace(self.head, labels=[label])) for label in self.head.labels)
        return [output for output, own in enumerate(names) if not set(absent).isdisjoint(own)]

    def lexical(self, task: Task, split: Split) -> lexical.Lexical | None:
        """One that was fitted on a file of corrections would be far too easy to beat."""
        if not self._absent_labels and len(self.seen.keys) <= len(self.data.examples):
            return lexical.fit(task, split.train)
        old = self.start.model.head
        if old and old.settings.task == self.head.task and set(old.settings.labels) == set(self.head.labels):
            return kept_baseline(task, self.start.record)
        return None


def _head_for(data: Dataset, options: TuningOptions, start: TrainedBert) -> HeadSettings:
    """A head that goes on from the starting model's keeps all its labels, whichever of them the data has."""
    head = HeadSettings(data.task, 0, frozen=options.freeze, layout=data.layout)
    old = start.head.settings if start.head else None
    if old and old.spec.has_same_head(head.spec) and old.frozen == head.frozen:
        present = set(map(label_key, label_counts(data)))
        absent = [label for label in known_labels(old) if label_key(label) not in present]
        adds_one_class = len(present) == 1 and head.spec.label is LabelKind.CLASS and old.layout.sides is not None
        if adds_one_class or len(absent) < len(known_labels(old)):
            data = with_rows_of(absent, data)
            if data.label_type == "str":  # as a file's always is
                data = replace(data, label_type=old.label_type)
    head = replace(head, **task_class(data.task).settings_for(data))
    if len(head.labels) > MAX_LABELS:
        raise InputError(f"{data.name} has {len(head.labels):,} labels, and the limit is {MAX_LABELS:,}.")
    return head


def finetune(given: FinetuneOptions) -> tuple[ModelFiles, Hardware]:
    reading = given.reading
    if given.output is None or given.model is None:
        raise InputError(
            f"Give a folder to save in ({option('output')}), and the model to start from ({option('model')})."
        )
    if given.task is not None:
        check_choice("--task", given.task, TASKS)
    options = TuningOptions.from_arguments(vars(given))
    hardware = Hardware.for_training(given.device, given.precision)
    start = files_of(given.model)

    def read_job() -> TaskJob:
        files, scored = training_and_validation(readable_twice(given.data), readable_twice(given.valid))
        dataset = read_training_data(files, given.rows, reading, given.task, start, given.negatives)
        job_type = SearchJob if is_for_search(dataset) else FinetuneJob
        job = job_type.read(options, hardware, dataset, scored, reading, start)
        job.identify(files, scored, reading)
        return job

    return train(read_job, given.output, hardware, given.overwrite, start), hardware
