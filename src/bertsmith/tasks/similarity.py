"""The task `similarity`: a sentence encoder compares two texts, or picks the choice that is nearest to a text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head
from bertsmith.errors import InputError
from bertsmith.labels import Dataset, Example, label_key
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Counts, option
from bertsmith.results import Evaluation, Prediction
from bertsmith.tasks.embed import Embed, Pooled, Vector, encode_pair, similarities, unit
from bertsmith.tasks.metrics import constant_warning, correlations
from bertsmith.tasks.predictor import PLAIN, Predictor, Steps, TextOptions, Window
from bertsmith.tasks.regress import check_scores_vary
from bertsmith.tasks.task import Task, TrainingDefaults, TrainingExample, pair_needed, softmax_of_distinct, targets
from bertsmith.text.readability import CountingTokenizer

_SCALE = 20  # an inverse temperature: cosines lie close together, and a softmax needs them spread


class Similarity(Task):
    keys = ("similarity",)
    defaults = TrainingDefaults(best_metric="spearman", in_batch_loss=True)

    def __init__(self, model: TrainedBert, head: Head, options: TextOptions = PLAIN) -> None:
        super().__init__(model, head)
        self.embed = Embed(replace(model, head=head), options)
        self._pooling_on = cache(self.embed.pooling.to)

    @staticmethod
    def head_settings(data: Dataset) -> dict[str, Any]:
        if data.examples[0].label is not None:
            check_scores_vary(data)
        elif len({example.texts[1] for example in data.examples}) < 2:
            raise InputError(f"Every pair of {data.name} has the same second text. Check {option('text_column')}.")
        return {}

    @staticmethod
    def group_texts(example: Example) -> Sequence[str]:
        return example.texts[:1] if example.label is None else example.texts

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        if len(texts) != 2:
            raise pair_needed("The task similarity", " For the vector of one text, use embed.")
        return encode_pair(self.embed, self.embed, texts, tokenizer, counts)

    def unit_vectors(self, outputs: Tensor, row_counts: list[int]) -> Tensor:
        """For the loss: pools each run of so many token vectors to one embedding of length 1."""
        pooled = reduce_groups(outputs, row_counts, "amax" if self.embed.pooling.mode == "max" else "mean")
        return functional.normalize(self._pooling_on(outputs.device).finish(pooled))

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        """CoSENT (Su, 2022): each pair's cosine should be under those of the pairs that have a higher score."""
        row_counts = [
            sum(len(w.rows) for w in example.windows if w.part == part) for example in examples for part in (0, 1)
        ]
        vectors = self.unit_vectors(outputs, row_counts)
        cosines = _SCALE * (vectors[::2] * vectors[1::2]).sum(1)
        scores = targets(examples, outputs)
        excess = (cosines[:, None] - cosines).masked_fill(scores[:, None] >= scores, -torch.inf).flatten()
        return functional.pad(excess, (0, 1)).logsumexp(0) * len(examples)

    def reduce(self, outputs: Tensor) -> Pooled:
        return self.embed.reduce(outputs)

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Pooled]) -> Prediction:
        boundary = sum(window.part == 0 for window in windows)
        first = self.embed.pool(outputs[:boundary])
        second = self.embed.pool(outputs[boundary:])
        return {"similarity": similarities(self.embed.pooling.similarity, first[None], second[None]).item()}

    def to_label(self, prediction: Prediction) -> float:
        return prediction["similarity"]

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        """For pairs with scores. Pairs without are queries and documents, which `search/` scores."""
        truths = [example.label for example in examples]
        predicted = [prediction["similarity"] or 0.0 for prediction in predictions]
        return {
            "metrics": correlations(truths, predicted),
            "baseline": {"name": "always the same", "metrics": {"pearson": 0.0, "spearman": 0.0}},
            "warnings": constant_warning(truths, predicted),
        }


class NearestChoice(Predictor):
    """Zero-shot classification: the choice whose embedding is nearest to the text's."""

    keys = ("choice", "label", "score", "scores")
    reads_ahead = False

    def __init__(self, model: TrainedBert, options: TextOptions = PLAIN) -> None:
        self._model = model
        self._embed = Embed(model, options)
        self.forward = self._embed.forward
        # Every row of a file has the same choices, so they are embedded once.
        self._choices: Sequence[str] = ()
        self._choice_keys: Sequence[str] = ()
        self._vectors: Vector = np.empty(0, np.float32)

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        return texts[:1]

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        return self._embed.encode(texts[:1], tokenizer, counts)

    def reduce(self, outputs: Tensor) -> Pooled:
        return self._embed.reduce(outputs)

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Pooled]) -> Steps[Prediction]:
        choices = list(texts[1:])
        if choices != self._choices:
            self._vectors = yield from self._embed_choices(choices)
            self._choices = choices
            self._choice_keys = [label_key(choice.replace("_", " ")) for choice in choices]
        scores = softmax_of_distinct(_SCALE * self._vectors @ unit(self._embed.pool(outputs)), self._choice_keys)
        best = int(scores.argmax())
        return {"choice": best, "label": choices[best], "score": float(scores[best]), "scores": scores.tolist()}

    def _embed_choices(self, choices: Sequence[str]) -> Steps[Vector]:
        tokenizer = CountingTokenizer(self._model.tokenizer, False)
        by_choice = []
        for choice in choices:
            words = choice.replace("_", " ")
            by_choice.append(self.encode([words], tokenizer, Counts()))
            if reason := tokenizer.why_unreadable(words):
                raise InputError(
                    f"{self._model.name} cannot choose {choice[:40]!r}. {reason} Give it another name."
                )
        outputs = iter((yield from self.run(list(chain.from_iterable(by_choice)))))
        return unit(np.stack([self._embed.pool(list(islice(outputs, len(windows)))) for windows in by_choice]))
