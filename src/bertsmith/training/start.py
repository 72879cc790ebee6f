"""The model that a run starts from, and what a new head inherits from it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from bertsmith.checkpoint.folder import TrainedBert, read_model
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.checkpoint.pooling import Pooling
from bertsmith.checkpoint.record import Record, read_record
from bertsmith.checkpoint.sbert import SCORE_RANGES, CrossEncoder, can_be_cross_encoder
from bertsmith.checkpoint.weights import weight_files
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_files
from bertsmith.labels import Dataset, label_key
from bertsmith.notes import note, quietly, warn
from bertsmith.options import AnyPath
from bertsmith.task_table import gives_embeddings
from bertsmith.text.casing import lowercased_if_needed
from bertsmith.training.labels import known_labels, listing
from bertsmith.training.settings import SHORTEST_PAIR
from bertsmith.training.tuning import TuningOptions


# What a fine-tuned model keeps of the settings that sentence-transformers stored with the starting model.
def with_inherited_settings(
    start: TrainedBert, head: HeadSettings, data: Dataset, for_search: bool = False
) -> TrainedBert:
    model = replace(start, cross_encoder=_cross_encoder(start, head, data))
    if not gives_embeddings(head.task):
        _say_if_pooling_is_dropped(start, head)
        return model
    _say_prompts(start, for_search)
    pooling = _pooling(start, head)
    return replace(model, pooling=lambda: pooling)


def _say_if_pooling_is_dropped(start: TrainedBert, head: HeadSettings) -> None:
    if not (start.head and gives_embeddings(start.head.settings.task)):
        return
    with suppress(InputError):  # this task does not need a pooling that we can run
        if start.pooling().prompts or start.pooling().dense:
            warn(
                f"The task {head.task} does not use the prompts and Dense modules of {start.name}. "
                "To train it further as a sentence encoder, pass --task similarity."
            )


def _say_prompts(start: TrainedBert, for_search: bool) -> None:
    prompts = start.pooling().prompts
    if for_search and (prompts.for_queries or prompts.for_documents):
        note(
            f"As in a search with {start.name}, queries get the prompt {prompts.for_queries[:80]!r}, "
            f"and documents {prompts.for_documents[:80]!r}."
        )
    elif prompts.default:
        note(f"Each text gets the default prompt of {start.name}, {prompts.default[:80]!r}.")
    elif prompts:
        note(f"{start.name} has prompts, and none is the default. They are kept, and training adds none.")


def _pooling(start: TrainedBert, head: HeadSettings) -> Pooling:
    declared = start.pooling()
    if not head.frozen:
        return replace(declared, normalize=True, max_length=None)
    if declared.dense or declared.dimensions or declared.similarity != "cosine" or not declared.include_prompt:
        warn(f"With --freeze, a vector is a mean of the layers. Only the prompts of {start.name} are kept.")
    return Pooling(prompts=declared.prompts)


def _cross_encoder(start: TrainedBert, head: HeadSettings, data: Dataset) -> CrossEncoder:
    declared = start.cross_encoder
    if not can_be_cross_encoder(head.task):
        return CrossEncoder()
    if declared.activation not in SCORE_RANGES:
        return declared
    lowest, highest = SCORE_RANGES[declared.activation]
    if head.task == "regress" and all(lowest <= example.label <= highest for example in data.examples):
        return declared
    if head.task == "regress":
        warn(
            f"{start.name} gives scores from {lowest} to {highest}, through {declared.activation}, and these "
            "labels lie outside. The new model has no activation."
        )
    return replace(declared, activation="Identity")


LONGEST_DEFAULT = 512


@dataclass(frozen=True)
class StartingModel:
    files: ModelFiles

    @staticmethod
    def at(model: AnyPath) -> "StartingModel":
        return StartingModel(ModelFiles.locate(model))

    @cached_property
    def model(self) -> TrainedBert:
        """Training changes this one in place."""
        return self._read()

    @cached_property
    def record(self) -> Record | None:
        return read_record(self.files)

    def weights_hash(self) -> str:
        return hash_files(weight_files(self.files))

    def read_again(self) -> TrainedBert:
        with quietly():  # they were said when it was first read
            return self._read()

    def _read(self) -> TrainedBert:
        model, _ = read_model(self.files, to_train=True)
        return replace(model, tokenizer=lowercased_if_needed(model.tokenizer))


def window_length(start: TrainedBert, task: str, options: TuningOptions, further: bool = False) -> int:
    """`further` lets the default go past the positions that have been trained."""
    declared = start.pooling().max_length if gives_embeddings(task) else None
    ready = start.network.config.max_position_embeddings if further else start.positions
    default = max(SHORTEST_PAIR, min(ready, declared or LONGEST_DEFAULT))
    length = options.max_length or default
    # Positions that a frozen encoder never learned would stay unlearned.
    most = start.positions if options.freeze else start.network.config.max_position_embeddings
    check_range("With this model, --max-length", length, SHORTEST_PAIR, most)
    return length


def shares_labels(old: HeadSettings, new: HeadSettings) -> bool:
    """Whether two heads are for the same job: they have a label in common, or no labels and one task."""
    if not (old.labels and new.labels):
        return old.task == new.task
    return not set(map(label_key, known_labels(old))).isdisjoint(map(label_key, known_labels(new)))


def continued_head(start: TrainedBert, settings: HeadSettings) -> Head | None:
    """The starting model's head, if a head with these settings goes on from it."""
    old = start.head
    fits = old and old.settings.spec.has_same_head(settings.spec) and old.settings.frozen == settings.frozen
    return old if old and fits and (not settings.labels or shares_labels(old.settings, settings)) else None


def as_it_embeds(start: TrainedBert, settings: HeadSettings) -> tuple[TrainedBert, Head]:
    """With a head that gives the model's own vectors, by its own pooling."""
    old = start.head.settings if start.head else None
    frozen = bool(old and old.frozen and gives_embeddings(old.task))
    head = Head.new(start.network.bert, replace(settings, frozen=frozen))
    inherit_head(head, start)
    return replace(start, head=head, heads=frozenset()), head


@torch.no_grad()
def inherit_head(head: Head, start: TrainedBert) -> list[int]:
    """Copies what the starting model's head has learned of this task, label by label. Returns the new outputs."""
    settings = head.settings
    old = continued_head(start, settings)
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
    if old and old.settings.thresholds:
        thresholds = [old.settings.thresholds[old_rows[name]] if name in old_rows else 0.5 for name in names]
        head.settings = replace(settings, thresholds=thresholds)

    if len(new_outputs) == len(names):
        note(f"{start.name} has no head for {'these labels' if start.head else 'this task'}, so the head is new.")
    else:
        added = f"; new: {listing(names[row] for row in new_outputs)}" if new_outputs else ""
        note(f"Going on from the head of {start.name}{added}.")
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
