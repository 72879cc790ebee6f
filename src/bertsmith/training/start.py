"""The model that a run starts from, and the head that it gets: its labels, window and initial weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import MAX_LABELS, Head, HeadSettings
from bertsmith.checkpoint.record import Record, read_record
from bertsmith.checkpoint.sbert import SCORE_RANGES, CrossEncoder, Pooling, can_be_cross_encoder
from bertsmith.checkpoint.weights import weight_files
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_files
from bertsmith.labels import Annotation, Dataset, Entity, Example, label_key
from bertsmith.notes import note, option, quietly, warn
from bertsmith.options import AnyPath
from bertsmith.runtime.hardware import CPU
from bertsmith.task_table import LabelKind, gives_embeddings
from bertsmith.tasks.task import Classifier, Task, task_class
from bertsmith.text.tokenizer import lowercase_if_needed
from bertsmith.training.labels import known_labels, label_counts, list_labels
from bertsmith.training.settings import MIN_LENGTH
from bertsmith.training.split import Seen

DEFAULT_MAX_LENGTH = 512
AnyTask = TypeVar("AnyTask", bound=Task)


@dataclass(frozen=True)
class StartingModel:
    files: ModelFiles

    @staticmethod
    def at(model: AnyPath) -> "StartingModel":
        return StartingModel(ModelFiles.locate(model))

    @cached_property
    def model(self) -> TrainedBert:
        """Training changes this model in place. `read_again` gives the original."""
        return self._read()

    @cached_property
    def record(self) -> Record | None:
        return read_record(self.files)

    def seen_rows(self, head: HeadSettings, examples: Sequence[Example]) -> Seen:
        """The rows on which the model learned the job of this head. Empty if it has no such head."""
        if not (self.model.head and shares_labels(self.model.head.settings, head)):
            return Seen()
        return Seen.by(self.record).with_known_dataset(examples)

    def weights_hash(self) -> str:
        return hash_files(weight_files(self.files))

    def read_again(self) -> TrainedBert:
        with quietly():  # its warnings were given when it was first read
            return self._read()

    def _read(self) -> TrainedBert:
        model, _ = read_model(self.files, to_train=True)
        return replace(model, tokenizer=lowercase_if_needed(model.tokenizer))


def head_for_data(data: Dataset, start: TrainedBert, frozen: bool) -> HeadSettings:
    """The settings of a head for the data, except for its length and pooling.

    A head that continues from the starting model's keeps all its labels, whichever of them the data has.
    """
    head = HeadSettings(data.task, 0, frozen=frozen, layout=data.layout)
    if old_head := compatible_head(start, head):
        old = old_head.settings
        present = set(map(label_key, label_counts(data)))
        absent = [label for label in known_labels(old) if label_key(label) not in present]
        adds_one_class = len(present) == 1 and head.spec.label is LabelKind.CLASS and old.layout.sides is not None
        if adds_one_class or len(absent) < len(known_labels(old)):
            # Twice each, or many labels would look like a column of ids.
            placeholders = 2 * [_placeholder(data, label) for label in absent]
            label_type = old.label_type if data.label_type == "str" else data.label_type  # a file's is always str
            data = replace(data, examples=[*data.examples, *placeholders], label_type=label_type)
    head = replace(head, **task_class(data.task).head_settings(data))
    if len(head.labels) > MAX_LABELS:
        raise InputError(f"{data.name} has {len(head.labels):,} labels, and the limit is {MAX_LABELS:,}.")
    return head


def _placeholder(data: Dataset, label: str) -> Example:
    task_type = task_class(data.task)
    if issubclass(task_type, Classifier):
        return Example(data.examples[0].texts, task_type.label_of(label))
    return Example(("x",), Annotation((Entity(0, 1, label),)))


def window_length(
    start: TrainedBert, task: str, given: int | None = None, frozen: bool = False, past_trained: bool = False
) -> int:
    """Checks a `given` length, or chooses one. `past_trained` lets the default use positions not yet trained."""
    declared = start.pooling().max_length if gives_embeddings(task) else None
    all_positions = start.network.config.max_position_embeddings
    usable = all_positions if past_trained else start.positions
    length = given or max(MIN_LENGTH, min(usable, declared or DEFAULT_MAX_LENGTH))
    # Positions that a frozen encoder never learned would stay unlearned.
    longest = start.positions if frozen else all_positions
    check_range(f"With this model, {option('max_length')}", length, MIN_LENGTH, longest)
    return length


def new_task(task_type: type[AnyTask], model: TrainedBert, settings: HeadSettings, seed: int = 0) -> AnyTask:
    """A task with a new head on the model's own encoder."""
    with CPU.seeded(seed):
        head = Head.new(model.network.bert, settings)
    return task_type(replace(model, head=head, heads=frozenset()), head)


def continue_from(
    model: TrainedBert, head: HeadSettings, examples: Sequence[Example], seed: int = 0
) -> tuple[Task, list[int]]:
    """Returns a task whose new head inherits what it can from the model, and the outputs that inherit nothing."""
    task = new_task(task_class(head.task), inherit_sbert_settings(model, head, examples), head, seed)
    return task, inherit_head(task.head, model)


def embedding_task(task_type: type[AnyTask], start: TrainedBert, settings: HeadSettings) -> AnyTask:
    """A task that gives the model's own sentence vectors, by its own pooling."""
    old = start.head.settings if start.head else None
    is_frozen = bool(old and old.frozen and gives_embeddings(old.task))
    task = new_task(task_type, start, replace(settings, frozen=is_frozen))
    inherit_head(task.head, start)
    return task


def shares_labels(old: HeadSettings, new: HeadSettings) -> bool:
    """Whether two heads are for the same job: they have a label in common, or no labels and one task."""
    if not (old.labels and new.labels):
        return old.task == new.task
    return not set(map(label_key, known_labels(old))).isdisjoint(map(label_key, known_labels(new)))


def compatible_head(start: TrainedBert, settings: HeadSettings) -> Head | None:
    """The starting model's head, if it has the form that these settings ask for, whatever its labels."""
    old = start.head
    if old and old.settings.spec.has_same_head(settings.spec) and old.settings.frozen == settings.frozen:
        return old
    return None


def continued_head(start: TrainedBert, settings: HeadSettings) -> Head | None:
    """The starting model's head, if a head with these settings continues from it."""
    old = compatible_head(start, settings)
    return old if old and (not settings.labels or shares_labels(old.settings, settings)) else None


@torch.no_grad()
def inherit_head(head: Head, start: TrainedBert) -> list[int]:
    """Copies what the starting model's head has learned of this task, label by label. Returns the new outputs."""
    settings = head.settings
    old = continued_head(start, settings)
    if old and old.settings.pooling not in ("", settings.pooling):
        old = None  # its weights are for other vectors
    if old and old.network.mix and head.network.mix:
        head.network.mix.load_state_dict(old.network.mix.state_dict())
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
    if old and old.settings.thresholds:
        thresholds = [old.settings.thresholds[old_rows[name]] if name in old_rows else 0.5 for name in names]
        head.settings = replace(settings, thresholds=thresholds)

    if len(new_outputs) == len(names):
        note(f"{start.name} has no head for {'these labels' if start.head else 'this task'}, so the head is new.")
    else:
        added = f"; new: {list_labels(names[row] for row in new_outputs)}" if new_outputs else ""
        note(f"Continuing from the head of {start.name}{added}.")
    return new_outputs


def _rows_by_label(old: HeadSettings, names: list[Any]) -> dict[Any, int]:
    """The old head's row for each of its labels, which are spelled as in `names` where they are among them."""
    if not old.labels:
        return {row: row for row in range(len(names))}
    exact = set(names)
    spelling = {label_key(name): name for name in names}
    respelled = [label if label in exact else spelling.get(label_key(label), label) for label in old.labels]
    return {name: row for row, name in enumerate(respelled)}


def inherit_sbert_settings(
    start: TrainedBert, head: HeadSettings, examples: Sequence[Example], for_search: bool = False
) -> TrainedBert:
    """The model with those of its sentence-transformers settings that still hold for this head."""
    model = replace(start, cross_encoder=_inherited_cross_encoder(start, head, examples))
    if not gives_embeddings(head.task):
        _warn_of_dropped_pooling(start, head)
        return model

    declared = start.pooling()
    prompts = declared.prompts
    if for_search and (prompts.for_queries or prompts.for_documents):
        note(
            f"As in a search with {start.name}, queries get the prompt {prompts.for_queries[:80]!r}, "
            f"and documents {prompts.for_documents[:80]!r}."
        )
    elif prompts.default:
        note(f"Each text gets the default prompt of {start.name}, {prompts.default[:80]!r}.")
    elif prompts:
        note(f"{start.name} has prompts, and none is the default. They are kept, and training adds none.")

    pooling = Pooling(prompts=prompts) if head.frozen else replace(declared, normalize=True, max_length=None)
    is_special = (
        declared.dense or declared.dimensions or declared.similarity != "cosine" or not declared.include_prompt
    )
    if head.frozen and is_special:
        warn(
            f"With {option('freeze', True)}, a vector is a mean of the layers. "
            f"Only the prompts of {start.name} are kept."
        )
    return replace(model, pooling=lambda: pooling)


def _warn_of_dropped_pooling(start: TrainedBert, head: HeadSettings) -> None:
    if not (start.head and gives_embeddings(start.head.settings.task)):
        return
    with suppress(InputError):  # this task does not need a pooling that we can run
        if start.pooling().prompts or start.pooling().dense:
            warn(
                f"The task {head.task} does not use the prompts and Dense modules of {start.name}. "
                f"To train it further as a sentence encoder, pass {option('task', 'similarity')}."
            )


def _inherited_cross_encoder(start: TrainedBert, head: HeadSettings, examples: Sequence[Example]) -> CrossEncoder:
    declared = start.cross_encoder
    if not can_be_cross_encoder(head.task):
        return CrossEncoder()
    if declared.activation not in SCORE_RANGES:
        return declared
    if head.spec.label is LabelKind.NUMBER:
        lowest, highest = SCORE_RANGES[declared.activation]
        if all(lowest <= example.label <= highest for example in examples):
            return declared
        warn(
            f"{start.name} gives scores from {lowest} to {highest}, through {declared.activation}, and these "
            "labels lie outside. The new model has no activation."
        )
    return replace(declared, activation="Identity")
