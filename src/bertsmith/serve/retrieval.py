"""Embeddings and relevance scores, in the forms that search clients expect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from bertsmith.errors import InputError
from bertsmith.files.labels import is_flag, is_set
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.embed import Vector
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.windows import trim_longer


def truncated(sides: Sequence[str], tokenizer: Tokenizer, length: int, direction: str) -> list[str]:
    """Cut between words to what one window holds, from the longer text first."""
    spans = [tokenizer.spans(side) for side in sides]
    rooms = trim_longer(len(spans[0]), sum(map(len, spans[1:])), length - len(sides) - 1)
    kept = []
    for side, tokens, room in zip(sides, spans, rooms, strict=False):
        words, offsets = tokens.word_ids, tokens.offsets
        if room == len(words):
            kept.append(side)
        elif direction.lower() == "right":
            kept.append(side[: offsets[words.index(words[room])][0]])
        else:
            last_cut = words[-room - 1]
            kept.append(side[offsets[words.index(last_cut) + words.count(last_cut) - 1][1] :])
    return kept


def shaped(vectors: list[Vector], dimensions: int | None, normalize: bool) -> list[NDArray[np.float32]]:
    cut = [vector[:dimensions] for vector in vectors]
    return [vector / np.linalg.norm(vector).clip(min=1e-12) for vector in cut] if normalize else cut


class Relevance:
    """How well a text suits a query, from a model's answer to the pair."""

    def __init__(self, model: TrainedBert) -> None:
        settings = model.own_head.settings if model.own_head else None
        self._task, labels = settings.task if settings else None, settings.labels if settings else ()
        flags = {is_set(flag): label for label in labels if is_flag(flag := label.removeprefix("LABEL_"))}
        self._no, self._yes = flags.get(False), flags.get(True)
        says_yes_or_no = self._task == "classify" and len(flags) == len(labels) == 2
        if (
            not settings
            or settings.layout.sides == 1
            or not (says_yes_or_no or self._task in ("regress", "similarity"))
        ):
            raise InputError(
                f"{model.name} cannot rank. That takes a model that gives a pair a number, a similarity, "
                "or one of the labels 0 and 1."
            )
        self.length = settings.length

    def score(self, answer: dict[str, Any], raw: bool) -> float:
        if self._task == "similarity":
            return answer["similarity"]
        if self._task == "regress":
            return answer["value"] if raw else float(expit(answer["value"]))
        no, yes = (max(answer["scores"][label], 1e-300) for label in (self._no, self._yes))
        return float(np.log(yes / no)) if raw else yes
