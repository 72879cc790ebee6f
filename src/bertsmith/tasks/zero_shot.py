"""Zero-shot classification: picking among choices with a sentence encoder, or with an NLI model."""

from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError
from bertsmith.inputs import choice_name
from bertsmith.labels import label_key
from bertsmith.notes import Counts, option
from bertsmith.results import Prediction
from bertsmith.task_table import LabelKind
from bertsmith.tasks.embed import COSINE_SCALE, Embed, Pooled, Vector, unit
from bertsmith.tasks.predictor import (
    PLAIN,
    Predictor,
    Steps,
    TextOptions,
    Window,
    choice_scores,
    softmax_of_distinct,
)
from bertsmith.tasks.task import Floats, SequenceTask, task_of
from bertsmith.text.tokenizer import UNREADABLE, CountingTokenizer

_NLI_TEMPLATE = "This example is {}."  # as in transformers' zero-shot pipeline


def entailment_output(model: TrainedBert) -> int | None:
    """Returns which of an NLI model's outputs is entailment. None for any other model."""
    head = model.own_head.settings if model.own_head else None
    if not head or head.spec.label is not LabelKind.CLASS or head.layout.sides == 1:
        return None
    return next((n for n, label in enumerate(head.labels) if label_key(label).startswith(("entail", "蕴含"))), None)


class _ZeroShot(Predictor):
    keys = ("choice", "label", "score", "scores")
    reads_ahead = False

    def __init__(self, model: TrainedBert, template: str | None, default: str) -> None:
        words = (template or "").replace("{}", " ")
        if CountingTokenizer(model.tokenizer, False).why_unreadable(words) == UNREADABLE:
            raise InputError(f"{model.name} cannot read the template. Give {option('template')} in its language.")
        self._model = model
        self._template = template or default
        self._checked: Sequence[str] = ()  # every row of a file has the same choices

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        return texts[:1]

    def sentence(self, choice: str) -> str:
        return self._template.replace("{}", choice)

    def check(self, choices: Sequence[str]) -> None:
        if choices == self._checked:
            return
        tokenizer = CountingTokenizer(self._model.tokenizer, False)
        for choice in choices:
            if reason := tokenizer.why_unreadable(choice.replace("_", " ")):
                raise InputError(f"{self._model.name} cannot choose {choice[:40]!r}. {reason} Rename the choice.")
        self._checked = choices

    @staticmethod
    def prediction(choices: Sequence[str], scores: NDArray[Any]) -> Prediction:
        best = int(scores.argmax())
        label = choice_name(choices[best])
        return {"choice": best, "label": label, "score": float(scores[best]), "scores": scores.tolist()}


class EntailedChoice(_ZeroShot):
    """The choice whose sentence follows most surely from the text (Yin et al., 2019)."""

    def __init__(self, model: TrainedBert, options: TextOptions = PLAIN) -> None:
        super().__init__(model, options.template, _NLI_TEMPLATE)
        task = task_of(model, options)
        assert isinstance(task, SequenceTask)
        self._task = task
        self._entailment = entailment_output(model)
        self.forward = task.forward

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        self.check(texts[1:])
        events = Counts()
        windows = []
        for part, choice in enumerate(texts[1:]):
            own = self._task.encode([texts[0], self.sentence(choice)], tokenizer, events)
            windows += [window._replace(part=part) for window in own]
        counts.update(events.keys())
        return windows

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        logits = np.concatenate(outputs)[:, self._entailment]
        return self.prediction(texts[1:], choice_scores(texts[1:], windows, logits))


class NearestChoice(_ZeroShot):
    """The choice whose embedding is nearest to the text's."""

    def __init__(self, model: TrainedBert, options: TextOptions = PLAIN) -> None:
        super().__init__(model, options.template, "{}")
        self._embed = Embed(model, options)
        self.forward = self._embed.forward
        self._choices: Sequence[str] = ()  # that were last embedded
        self._choice_keys: Sequence[str] = ()
        self._vectors: Vector = np.empty(0, np.float32)

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        return self._embed.encode(texts[:1], tokenizer, counts)

    def reduce(self, outputs: Tensor) -> Pooled:
        return self._embed.reduce(outputs)

    def decode_in_steps(
        self, texts: Sequence[str], windows: list[Window], outputs: list[Pooled]
    ) -> Steps[Prediction]:
        choices = list(texts[1:])
        if choices != self._choices:
            self.check(choices)
            words = [choice.replace("_", " ") for choice in choices]
            self._vectors = yield from self._embed_all(list(map(self.sentence, words)))
            self._choices = choices
            self._choice_keys = list(map(label_key, words))
        cosines = self._vectors @ unit(self._embed.pool(outputs))
        return self.prediction(choices, softmax_of_distinct(COSINE_SCALE * cosines, self._choice_keys))

    def _embed_all(self, sentences: Sequence[str]) -> Steps[Vector]:
        tokenizer = CountingTokenizer(self._model.tokenizer, False)
        by_choice = [self.encode([sentence], tokenizer, Counts()) for sentence in sentences]
        outputs = iter((yield from self.run(list(chain.from_iterable(by_choice)))))
        return unit(np.stack([self._embed.pool(list(islice(outputs, len(windows)))) for windows in by_choice]))
