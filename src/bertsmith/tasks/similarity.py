"""A sentence encoder: two texts are as alike as their vectors, by default by their cosine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head
from bertsmith.errors import InputError
from bertsmith.labels import Dataset, Example, label_key
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.search.evaluate import RankingTest
from bertsmith.search.judgements import Judgements
from bertsmith.search.scoring import SearchEncoder
from bertsmith.tasks.embed import Embed, Vector, similarities, unit
from bertsmith.tasks.metrics import correlations
from bertsmith.tasks.protocol import Abstaining, Stepwise, Window
from bertsmith.tasks.regress import check_varied
from bertsmith.tasks.task import (
    Ask,
    Claim,
    Report,
    Task,
    TrainingExample,
    constant_warning,
    softmax_of_distinct,
    targets,
)
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.text.readability import CountingTokenizer

# Cosines lie close together, and a softmax needs them spread.
SHARPNESS = 20


class Similarity(Task):
    headline: ClassVar[tuple[str, ...]] = ("spearman", "recall_at_1")
    compares_examples = True

    def __init__(self, model: TrainedBert, head: Head) -> None:
        super().__init__(model, head)
        self._pooling = model.pooling()
        self._pooling_on = cache(self._pooling.to)
        self.take_options(PLAIN)

    def take_options(self, options: TextOptions) -> None:
        self._options = options
        self._embed = Embed(self.model, self._pooling, self.settings.length, options)

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        if data.examples[0].label is not None:
            check_varied(data)
        elif len({example.texts[1] for example in data.examples}) < 2:
            raise InputError(f"Every pair of {data.name} has the same second text. Check --text-column.")
        return {}

    @staticmethod
    def twin_texts(example: Example) -> Sequence[str]:
        return example.texts[:1] if example.label is None else example.texts

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        if len(sides) != 2:
            raise InputError(
                "The task similarity compares two texts. Give the second with --pair, or in a second column. "
                "For the vector of one text, use embed."
            )
        windows: list[Window] = []
        of_texts: Counter[str] = Counter()
        for part, text in enumerate(sides):
            windows += [window._replace(part=part) for window in self._embed.windows([text], tokenizer, of_texts)]
        remarks.update((+of_texts).keys())  # once for the pair
        return windows

    def read(self, vectors: Tensor) -> tuple[Tensor, int]:
        return self._embed.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> dict[str, Any]:
        second = next(index for index, window in enumerate(windows) if window.part)
        one, other = (self._embed.answer((), [], own)[None] for own in (readings[:second], readings[second:]))
        return {"similarity": similarities(self._pooling.similarity, one, other).item()}

    def training_examples(
        self, example: Example, tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> list[TrainingExample]:
        return [TrainingExample(self.windows(example.texts, tokenizer, remarks), example.label)]

    def unit_vectors(self, outputs: Tensor, sizes: list[int]) -> Tensor:
        """One for each run of so many rows."""
        pooled = reduce_groups(outputs, sizes, "amax" if self._pooling.mode == "max" else "mean")
        return functional.normalize(self._pooling_on(outputs.device).finish(pooled))

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        sizes = [
            sum(len(w.rows) for w in example.windows if w.part == part) for example in examples for part in (0, 1)
        ]
        vectors = self.unit_vectors(outputs, sizes)
        firsts, seconds = vectors[::2], vectors[1::2]
        # CoSENT (Su, 2022): each pair's cosine should be under those of the pairs that score higher.
        cosines, scores = SHARPNESS * (firsts * seconds).sum(1), targets(examples, outputs)
        excess = (cosines[:, None] - cosines).masked_fill(scores[:, None] >= scores, -torch.inf).flatten()
        return functional.pad(excess, (0, 1)).logsumexp(0) * len(examples)

    def as_label(self, answer: dict[str, Any]) -> float:
        return answer["similarity"]

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        measure = (
            "the cosine" if self._pooling.similarity == "cosine" else f"the {self._pooling.similarity} similarity"
        )
        return [Claim.whole(f"similarity {answer['similarity']:.3f}", lambda other: other["similarity"], measure)]

    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report:
        if examples[0].label is None:
            return RankingTest(Judgements.of_pairs("", examples, {})).of_encoder(self._encoder(), ask)
        truths = [example.label for example in examples]
        guesses = [answer["similarity"] for answer in self.answers(examples, ask)]
        return {
            "metrics": correlations(truths, guesses),
            "baseline": {"name": "always the same", "metrics": {"pearson": 0.0, "spearman": 0.0}},
            "warnings": constant_warning(truths, guesses),
        }

    def _encoder(self) -> SearchEncoder:
        return SearchEncoder(replace(self.model, head=self.head), self._options)


# Classifying by the labels' names alone: the choice whose sentence vector is nearest to the text's.
class NearestChoice(Abstaining):
    answer_keys = ("choice", "label", "score", "scores")
    takes_pieces: ClassVar[bool] = False

    def __init__(self, model: TrainedBert, options: TextOptions) -> None:
        self._embed = Embed.of(model, options)
        self._tokenizer, self._name = model.tokenizer, model.name
        self.outputs = self._embed.outputs
        # Every row of a file has the same choices, which are embedded once.
        self._choices: Sequence[str] = ()
        self._keys: Sequence[str] = ()
        self._vectors: Vector = np.empty(0, np.float32)

    def texts_to_read(self, sides: Sequence[str]) -> Sequence[str]:
        return sides[:1]

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self._embed.windows(sides[:1], tokenizer, remarks)

    def read(self, vectors: Tensor) -> Any:
        return self._embed.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Any]) -> Stepwise[dict[str, Any]]:
        text, *choices = sides
        if choices != self._choices:
            self._vectors = yield from self._embedding(choices)
            self._choices = choices
            self._keys = [label_key(choice.replace("_", " ")) for choice in choices]
        logits = SHARPNESS * self._vectors @ unit(self._embed.answer([text], windows, readings))
        scores = softmax_of_distinct(logits, self._keys)
        best = int(scores.argmax())
        return {"choice": best, "label": choices[best], "score": float(scores[best]), "scores": scores.tolist()}

    def _embedding(self, choices: Sequence[str]) -> Stepwise[Vector]:
        tokenizer = CountingTokenizer(self._tokenizer, names_culprits=False)
        by_choice = []
        for choice in choices:
            words = choice.replace("_", " ")
            by_choice.append(self._embed.windows([words], tokenizer, Counter()))
            if reason := tokenizer.why_unreadable(words):
                raise InputError(f"{self._name} cannot choose {choice[:40]!r}. {reason} Give it another name.")
        readings = iter((yield list(chain.from_iterable(by_choice))))
        vectors = [self._embed.answer((), windows, list(islice(readings, len(windows)))) for windows in by_choice]
        return unit(np.stack(vectors))
