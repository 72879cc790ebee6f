"""What a fine-tuned model keeps of the settings that sentence-transformers stored with the starting model."""

from contextlib import suppress
from dataclasses import replace

from bertsmith.data.labelled import Dataset
from bertsmith.errors import InputError
from bertsmith.notes import note, warn
from bertsmith.store.folder import TrainedBert
from bertsmith.store.head import HeadSettings
from bertsmith.store.sbert.cross_encoder import SCORE_RANGES, CrossEncoder, can_be_cross_encoder
from bertsmith.store.sbert.pooling import Pooling
from bertsmith.task_table import gives_embeddings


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
