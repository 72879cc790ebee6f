"""The task `similarity`: a sentence encoder compares two texts by their embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head
from bertsmith.errors import InputError
from bertsmith.labels import Dataset, Example
from bertsmith.nn.task_bert import reduce_groups
from bertsmith.notes import Counts, option
from bertsmith.results import Evaluation, Prediction
from bertsmith.tasks.embed import COSINE_SCALE, Embed, Pooled, encode_pair, similarities
from bertsmith.tasks.metrics import constant_warning, correlations, ranks
from bertsmith.tasks.predictor import PLAIN, TextOptions, Window
from bertsmith.tasks.regress import check_scores_vary
from bertsmith.tasks.task import Task, TrainingDefaults, TrainingExample, pair_needed, targets
from bertsmith.text.tokenizer import CountingTokenizer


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
        """For the loss: pools groups of `row_counts` token vectors, each to an embedding of length 1."""
        pooled = reduce_groups(outputs, row_counts, "amax" if self.embed.pooling.mode == "max" else "mean")
        return functional.normalize(self._pooling_on(outputs.device).finish(pooled))

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        """CoSENT (Su, 2022): each pair's cosine should be lower than those of pairs with a higher score."""
        row_counts = [
            sum(len(w.rows) for w in example.windows if w.part == part) for example in examples for part in (0, 1)
        ]
        vectors = self.unit_vectors(outputs, row_counts)
        cosines = COSINE_SCALE * (vectors[::2] * vectors[1::2]).sum(1)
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

    def errors(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> NDArray[np.float64]:
        """A cosine is not on the labels' scale, so a pair is as wrong as its rank is, as a fraction of all."""
        predicted = [prediction["similarity"] or 0.0 for prediction in predictions]
        return abs(ranks([example.label for example in examples]) - ranks(predicted)) / len(examples)

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        """For pairs with scores. Pairs without are queries and documents, which `search/` scores."""
        truths = [example.label for example in examples]
        predicted = [prediction["similarity"] or 0.0 for prediction in predictions]
        return {
            "metrics": correlations(truths, predicted),
            "baseline": {"name": "always the same", "metrics": {"pearson": 0.0, "spearman": 0.0}},
            "warnings": constant_warning(truths, predicted),
        }
