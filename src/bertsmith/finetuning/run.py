"""From labelled rows to a model for their task."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import MAX_LABELS, Head, HeadSettings
from bertsmith.data.frames import readable_twice
from bertsmith.data.labelled import Dataset, Rows, is_for_search
from bertsmith.data.labels.examples import Example
from bertsmith.data.labels.values import in_order, label_key
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.preview import show_examples
from bertsmith.data.sources import Paths
from bertsmith.data.splits import training_and_validation
from bertsmith.errors import InputError, check_choice
from bertsmith.files.paths import AnyPath, hash_values
from bertsmith.finetuning.data import preview, read_training_data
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
from bertsmith.inference.loaded import files_of
from bertsmith.model import Model
from bertsmith.notes import counted, note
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
            task.head.network.prepare_to_learn_above(settings.fixed_blocks or 0)
        else:
            task.head.network.prepare_to_learn(dataset.token_ids)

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


def finetune(
    data: Paths | Rows | None = None,
    output: AnyPath | None = None,
    *,
    rows: Rows | None = None,
    model: AnyPath | Model | None = None,
    task: str | None = None,
    freeze: bool = False,
    dry_run: bool = False,
    negatives: int | None = None,
    balance: float | None = None,
    text_column: ColumnNames | None = None,
    label_column: str | int | None = None,
    labels: Sequence[str] | str | None = None,
    header: bool | None = None,
    format: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    encoding_errors: str = "strict",
    time: str | float | None = None,
    tokens: str | float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    valid: Paths | Rows | float | None = None,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "auto",
) -> Model | Any:
    """Teaches a model a task from labelled data. The same call resumes its run.

    Args:
        data: A file, a folder, a list of files, a BEIR folder, or a data frame.
        output: The folder to save the model in.
        rows: Dicts, tuples or a data frame, in place of `data`.
        model: The model to start from: a folder, a name on the Hugging Face hub, or a `Model`.
        task: "classify", "multilabel", "regress", "tag", "qa", "choice" or "similarity". Inferred by default.
        freeze: Keep the encoder fixed, and learn a mix of its layers.
        dry_run: Read the data and return what was understood. It needs no `output` or `model`, and trains nothing.
        negatives: For queries and their documents: how many hard negatives to mine for each query.
        balance: From 0, which keeps the labels' frequencies, to 1, which evens them out. Chosen by default.
        text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
        label_column: The column of labels.
        labels: The names of labels that the data gives as numbers, in the order of those numbers.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        encoding_errors: "strict" refuses a byte that the encoding cannot read, and "replace" gives U+FFFD.
        time: A budget of training time, in seconds or as "90s", "10m" or "2h". Give one budget at most.
        tokens: A budget in tokens, such as 3_000_000 or "3M".
        steps: A budget in updates of the weights.
        epochs: A budget in passes over the data. By default, what suits the data and the model.
        valid: The files or rows that pick the best epoch, or the share to hold out for that, such as 0.2.
        max_length: The tokens in one window. A longer text is read in several.
        batch_tokens: The tokens in one step.
        lr: The peak learning rate.
        seed: The seed of all that is random.
        overwrite: Replace another model in `output`, once this run has finished.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16" or "fp16". "auto" follows the hardware.

    Returns:
        The model of the best epoch, whose `run` has the metrics on the validation rows. With `dry_run`, a
        `bertsmith.results.DryRun`.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    reading = ReadOptions.from_arguments(locals())
    if not isinstance(output, str | os.PathLike | None):
        raise InputError(
            "The second argument is the folder to save the model in. For texts and their labels, give "
            'finetune([{"text": text, "label": label} for text, label in zip(X, y)], "my-model", model=...).'
        )
    if dry_run:
        return preview(data, rows, valid, reading, task, None if model is None else files_of(model), negatives)
    if output is None or model is None:
        raise InputError("Give an output folder, and the model to start from.")
    if task is not None:
        check_choice("--task", task, TASKS)
    options = TuningOptions.from_arguments(locals())
    hardware = Hardware.for_training(device, precision)
    start = files_of(model)

    def read_job() -> TaskJob:
        files, scored = training_and_validation(readable_twice(data), readable_twice(valid))
        dataset = read_training_data(files, rows, reading, task, start, negatives)
        job_type = SearchJob if is_for_search(dataset) else FinetuneJob
        job = job_type.read(options, hardware, dataset, scored, reading, start)
        job.identify(files, scored, reading)
        return job

    return Model(train(read_job, output, hardware, overwrite, start), hardware)
