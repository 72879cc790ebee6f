"""The pre-training loss: masked language modelling (MLM) plus next sentence prediction (NSP).

The `fast` recipe adds two things: a sampled softmax, and an auxiliary loss on the words that a pair shares.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE, TrainedBert
from bertsmith.indexing import Ints
from bertsmith.kernels.fused_ops import word_loss
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import PretrainingBert
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.evaluate import score
from bertsmith.pretraining.initialization import overlap_weights
from bertsmith.pretraining.masking import MaskedBatch
from bertsmith.pretraining.stream import MaskedStep, Stream
from bertsmith.runtime.hardware import Hardware, to_device
from bertsmith.tasks.metrics import Intervals
from bertsmith.training.budget import Progress
from bertsmith.training.optimizer import Loss

_QUICK_VALID_TOKENS = 8192
_NO_ROWS = np.empty(0, dtype=np.int64)
_METRIC_FORMATS = {
    "mlm_loss": "loss {:.3f}",
    "unigram_loss": "(unigram {:.3f})",
    "mlm_accuracy": "mask accuracy {:.1%}",
    "nsp_accuracy": "next-sentence {:.1%}",
}


@dataclass(frozen=True)
class Pretraining:
    """What the training loop needs: the steps, their losses and the validation metrics."""

    model: TrainedBert  # its weights train in place, and its other fields stay as they were before the run
    stream: Stream
    loss: "PretrainingLoss"
    valid: CorpusPart | None
    counts: Ints  # of each token in the training text
    intervals: Intervals = field(default_factory=dict)  # of the latest metrics

    def steps(self, cursor: Sequence[int]) -> Iterator[MaskedStep]:
        ranks = self.loss.hardware.ranks
        return self.stream.steps(cursor) if ranks.size == 1 else self.stream.sharded_steps(cursor, ranks)

    def losses(self, step: MaskedStep) -> list[Loss]:
        return self.loss.per_micro_batch(step)

    @property
    def valid_sample(self) -> CorpusPart | None:
        """The validation text that is scored during a run. All of it is scored at the end."""
        return self.valid and self.valid.sample(_QUICK_VALID_TOKENS)

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        text = self.valid_sample if quick else self.valid
        if text is None:
            return {}
        metrics, intervals = score(self.model_after(progress), self.loss.hardware, text, self.counts)
        self.intervals.update(intervals)
        return metrics

    def model_after(self, progress: Progress) -> TrainedBert:
        """The model, with a record of which heads and how many positions have been trained."""
        model = replace(self.model, positions=max(self.model.positions, progress.longest))
        if progress.tallies["targets"]:
            model = replace(model, heads=model.heads | {MASKED_WORD})
        return self._with_pair_head(model) if progress.tallies["pairs"] else model

    def score_starting_model(self, text: CorpusPart) -> dict[str, float]:
        """Uses the same examples that the trained model will be scored on."""
        sampling = self.stream.sampling
        model = replace(self.model, positions=max(self.model.positions, sampling.max_length))
        if sampling.next_sentence:
            model = self._with_pair_head(model)
        return score(model, self.loss.hardware, text, self.counts)[0]

    def _with_pair_head(self, model: TrainedBert) -> TrainedBert:
        order = self.stream.sampling.sentence_order
        return replace(model, heads=model.heads | {NEXT_SENTENCE}, sentence_order=order)


def describe_pretraining(metrics: dict[str, float]) -> str:
    """The metrics in one line, for the progress bar."""
    shown = [form.format(metrics[name]) for name, form in _METRIC_FORMATS.items() if name in metrics]
    return ", ".join(shown).replace(", (", " (")


@dataclass
class PretrainingLoss:
    """The mean MLM loss of a step, plus its weighted mean NSP loss."""

    network: PretrainingBert
    vocab_size: int  # the tokenizer's. The embedding matrix may have spare rows
    hardware: Hardware
    micro_batch_tokens: int
    nsp_weight: float = 1.0
    sampled_softmax: "SampledSoftmax | None" = None
    overlap: "OverlapLoss | None" = None

    def per_micro_batch(self, step: MaskedStep) -> list[Loss]:
        """Returns a function for each micro-batch, which computes its part of the loss."""
        batches = step.micro_batches(self.micro_batch_tokens)
        return [partial(self._loss, step, batch) for batch in batches if batch.has_targets]

    def _loss(self, step: MaskedStep, batch: MaskedBatch) -> Tensor:
        network, device = self.network, self.hardware.device
        # Taken before the embedding look-up, so that its dense gradient arrives after the look-up's sparse one.
        # Autograd adds them in place in that order, and in the other it copies the whole matrix.
        output_layer = self._output_layer(batch.targets)
        overlap_rows = self.overlap.sample_rows(batch.packed) if self.overlap else _NO_ROWS
        rows = [batch.rows, batch.pair_rows, overlap_rows]
        with self.hardware.autocast():
            vectors = network.bert.encode(batch.packed, np.concatenate(rows), tied=len(batch.rows) > 0)
            masked, first_tokens, sampled = vectors.split(list(map(len, rows)))
            loss = torch.zeros((), device=device)
            if len(masked):
                x = network.masked_word(masked).to(masked.dtype)
                mlm = word_loss(x, *output_layer, self.hardware.integer_dtype)
                loss = loss + mlm / step.tallies["targets"]
            if len(first_tokens):
                logits = network.next_logits(first_tokens).float()
                nsp = functional.cross_entropy(logits, to_device(batch.pair_labels, device), reduction="sum")
                loss = loss + self.nsp_weight * nsp / step.tallies["pairs"]
        if self.overlap and len(sampled):
            loss = loss + self.overlap(sampled, batch.packed, overlap_rows) / step.tokens
        return loss

    def _output_layer(self, targets: Ints) -> tuple[Tensor, Tensor, Tensor, int]:
        """Returns the MLM output layer's weight and bias, each target's class, and the number of classes."""
        weight, bias = self.network.bert.embeddings.tokens, self.network.masked_word.bias
        if self.sampled_softmax is None or not len(targets):
            return weight[...], bias, to_device(targets, weight.device), self.vocab_size
        ids, correction, classes = (to_device(array, weight.device) for array in self.sampled_softmax(targets))
        return weight.index_select(0, ids), bias.index_select(0, ids) - correction, classes, len(ids)


class SampledSoftmax:
    """A masked token competes with about `draws` sampled tokens, not the whole vocabulary (Jean et al., 2015).

    With 32,768 tokens, the output layer is nearly half of the arithmetic of `mini`, and most tokens are rare.
    """

    def __init__(self, counts: Ints, draws: int) -> None:
        self._frequencies = counts / counts.sum()
        # Rare tokens are drawn more often than they occur, so that no sampled token represents too many others.
        smoothed = (counts + 1) ** 0.75
        self._probabilities = np.minimum(1, draws * smoothed / smoothed.sum())

    def __call__(self, targets: Ints) -> tuple[Ints, NDArray[np.float32], Ints]:
        """Returns the candidates' ids, their log-probabilities of inclusion, and each target's index among them."""
        # The targets are the seed, so a resumed run draws the same candidates.
        generator = np.random.default_rng(targets.astype(np.uint32))
        is_candidate = generator.random(len(self._probabilities)) < self._probabilities
        is_candidate[targets] = True
        ids = np.flatnonzero(is_candidate)
        not_drawn = 1 - self._probabilities[ids]
        not_a_target = (1 - self._frequencies[ids]) ** len(targets)
        return ids, np.log(1 - not_drawn * not_a_target).astype(np.float32), np.searchsorted(ids, targets)


class OverlapLoss:
    """An auxiliary loss: a token's final vector must tell how many tokens around it occur in both segments.

    The matching heads of `initialization.py` find such tokens. MLM has little use for that, and would retrain those
    heads. The predictions are read along fixed directions, so the model gains no weights.
    """

    # The last block computes only the tokens that a loss reads, so a sample of them is cheaper.
    _STRIDE = 8
    _OFFSETS = np.arange(-12, 13)
    _DECAY = np.exp(-abs(_OFFSETS) / 2)
    # [offsets, 3]: how much each token counts as just before, just after, and nearby.
    _WINDOWS = np.stack([_DECAY * (_OFFSETS < 0), _DECAY * (_OFFSETS > 0), np.exp(-(_OFFSETS**2) / 32)], axis=1)
    _TARGET_SCALES = np.array([2, 3, 3, 4, 4, 4])  # which give the six targets about the same variance
    _EPSILON = 1e-3

    def __init__(self, counts: Ints, hidden_size: int, weight: float, device: torch.device) -> None:
        self._is_word = counts > 0
        self._token_weights = overlap_weights(counts)
        self._weight = weight
        # [H, 6]: orthonormal cosines, which spread over all the dimensions and have a mean of zero.
        phases = (torch.arange(hidden_size) + 0.5) / hidden_size
        frequencies = hidden_size // 2 + torch.arange(len(self._TARGET_SCALES))
        cosines = torch.cos(math.pi * torch.outer(phases, frequencies.float()))
        self._directions = (math.sqrt(2 / hidden_size) * cosines).to(device)

    def sample_rows(self, batch: PackedBatch) -> Ints:
        """Returns the tokens that the loss reads: in each pair, its [CLS] and every eighth of the others."""
        is_pair = batch.segments[batch.starts + batch.lengths - 1] > 0
        # The lengths vary, so the sample falls on every position in turn without a random draw.
        is_sampled = (batch.positions + batch.lengths[batch.text_of_row]) % self._STRIDE == 0
        return np.flatnonzero(is_pair[batch.text_of_row] & (is_sampled | (batch.positions == 0)))

    def __call__(self, vectors: Tensor, batch: PackedBatch, rows: Ints) -> Tensor:
        """Estimates the weighted squared error of all the batch's tokens, from the vectors of `rows`."""
        targets = (self._TARGET_SCALES * self.targets(batch, rows)).astype(np.float32)
        errors = vectors.float() @ self._directions - to_device(targets, vectors.device)
        return self._weight * self._STRIDE * errors.square().sum()

    def targets(self, batch: PackedBatch, rows: Ints) -> NDArray[np.float64]:
        """[rows, 6]: the fraction of tokens that occur in both segments, with more weight on rare ones.

        It is taken over the token itself, those just before it, just after it and nearby, and over each segment.
        """
        words = batch.text_of_row.astype(np.int64) * len(self._is_word) + batch.ids
        is_shared = np.isin(2 * words + 1 - batch.segments, 2 * words + batch.segments) & self._is_word[batch.ids]
        weights = self._token_weights[batch.ids]
        shared_weights = weights * is_shared

        segments = 2 * batch.text_of_row + batch.segments
        by_segment = np.bincount(segments, shared_weights) / (np.bincount(segments, weights) + self._EPSILON)
        own = segments[rows]

        around = rows[:, None] + self._OFFSETS
        clipped = around.clip(0, len(segments) - 1)
        in_segment = (around == clipped) & (segments[clipped] == own[:, None])
        shared_around = (shared_weights[clipped] * in_segment) @ self._WINDOWS
        all_around = (weights[clipped] * in_segment) @ self._WINDOWS
        by_window = shared_around / (all_around + self._EPSILON)
        return np.column_stack([is_shared[rows], by_window, by_segment[own], by_segment[own ^ 1]])
