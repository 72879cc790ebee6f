"""BERT's two objectives, masked words and next sentence: their loss, and their metrics on a text."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE, TrainedBert
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.kernels.word_loss import word_loss
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.memory import pretraining_micro_batch_tokens
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.initialization import match_weights
from bertsmith.pretraining.masking import CandidateSampler, MaskedBatch
from bertsmith.pretraining.stream import (
    MICRO_BATCH_TOKENS,
    NO_LABEL,
    MaskedStep,
    Sampling,
    StepShare,
    Stream,
    micro_batches,
    shared_steps,
)
from bertsmith.runtime.gpu import to_device
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.metrics import Intervals, around, metric, wilson
from bertsmith.tasks.protocol import Loss, Progress

# A small third loss, which keeps a model comparing the two texts of a pair.
#
# The heads of `nn.start.matching` find the words that the texts share. Masked words have little use for that, so
# training would put the heads to other work. Here a token's last vector must also say how much is shared around it.
# The answers are read along fixed directions, so the model gains no weights.
Floats = NDArray[np.float64]

# The last block computes only the tokens that a loss reads, so a sample of them is cheaper.
_EVERY = 8
_OFFSETS = np.arange(-12, 13)
_FADING = np.exp(-abs(_OFFSETS) / 2)
# [offsets, 3]: how much each token counts as just before, just after, and nearby.
_WINDOWS = np.stack([_FADING * (_OFFSETS < 0), _FADING * (_OFFSETS > 0), np.exp(-(_OFFSETS**2) / 32)], axis=1)
# They give each of `shares` a like spread.
_SCALES = np.array([2, 3, 3, 4, 4, 4])
_NEARLY_NOTHING = 1e-3


class OverlapLoss:
    def __init__(self, counts: Ints, hidden_size: int, weight: float, device: torch.device) -> None:
        """`counts` are those of the tokens in the corpus."""
        self._is_word = counts > 0
        self._token_weights = match_weights(counts)
        self._weight = weight
        self._directions = _directions(hidden_size, len(_SCALES)).to(device)

    def rows(self, batch: PackedBatch) -> Ints:
        """The tokens that are asked: in each pair, its [CLS] and every eighth of the others."""
        is_pair = batch.segments[batch.starts + batch.lengths - 1] > 0
        # The lengths vary, so the sample falls on every position in turn without a random draw.
        is_sampled = (batch.positions + batch.lengths[batch.owners]) % _EVERY == 0
        return np.flatnonzero(is_pair[batch.owners] & (is_sampled | (batch.positions == 0)))

    def summed(self, vectors: Tensor, batch: PackedBatch, rows: Ints) -> Tensor:
        """An estimate of the weighted squared error of all the batch's tokens, from the vectors of `rows`."""
        targets = to_device((_SCALES * self.shares(batch, rows)).astype(np.float32), vectors.device)
        errors = vectors.float() @ self._directions - targets
        return self._weight * _EVERY * errors.square().sum()

    def shares(self, batch: PackedBatch, rows: Ints) -> Floats:
        """[rows, 6]: how much stands in both texts, with more weight on rare tokens.

        That is of the token itself, those just before it, just after it and nearby, its text, and the other text.
        """
        words = batch.owners.astype(np.int64) * len(self._is_word) + batch.ids
        is_shared = np.isin(2 * words + 1 - batch.segments, 2 * words + batch.segments) & self._is_word[batch.ids]
        weights = self._token_weights[batch.ids]
        shared_weights = weights * is_shared

        texts = 2 * batch.owners + batch.segments
        of_texts = np.bincount(texts, shared_weights) / (np.bincount(texts, weights) + _NEARLY_NOTHING)

        around = rows[:, None] + _OFFSETS
        clipped = around.clip(0, len(texts) - 1)
        in_text = (around == clipped) & (texts[clipped] == texts[rows, None])
        shared_around = (shared_weights[clipped] * in_text) @ _WINDOWS
        all_around = (weights[clipped] * in_text) @ _WINDOWS
        of_windows = shared_around / (all_around + _NEARLY_NOTHING)
        return np.column_stack([is_shared[rows], of_windows, of_texts[texts[rows]], of_texts[texts[rows] ^ 1]])


def _directions(hidden_size: int, count: int) -> Tensor:
    """[H, count]: orthonormal cosines, which spread over all the dimensions, and have a mean of zero."""
    places = (torch.arange(hidden_size) + 0.5) / hidden_size
    half_turns = hidden_size // 2 + torch.arange(count)
    return math.sqrt(2 / hidden_size) * torch.cos(math.pi * torch.outer(places, half_turns.float()))


# Every model is scored alike, whatever its training used.
_SCORING_MASK_RATE = 0.15
_SCORING_LENGTH = 128
_SCORING_SEED = 2018
# A small text is masked several times over, until this many tokens have been seen.
_FEWEST_SCORED = 4096
_QUICK_TOKENS = 8192
_NO_ROWS = np.empty(0, dtype=np.int64)
_METRIC_FORMATS = {
    "mlm_loss": "loss {:.3f}",
    "unigram_loss": "(unigram {:.3f})",
    "mlm_accuracy": "mask accuracy {:.1%}",
    "nsp_accuracy": "next-sentence {:.1%}",
}


def describe_pretraining(metrics: dict[str, float]) -> str:
    shown = [form.format(metrics[name]) for name, form in _METRIC_FORMATS.items() if name in metrics]
    return ", ".join(shown).replace(", (", " (")


def _head_inputs(
    network: PretrainingBert, batch: MaskedBatch, other_rows: Ints = _NO_ROWS
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The vectors of the chosen tokens, those of each pair's [CLS], their labels, and the other rows' vectors."""
    labelled = batch.next_labels != NO_LABEL
    groups = [batch.rows, batch.packed.starts[labelled], other_rows]
    vectors = network.bert.encode(batch.packed, np.concatenate(groups), tied=len(batch.rows) > 0)
    words, firsts, others = vectors.split([len(rows) for rows in groups])
    labels = to_device(batch.next_labels[labelled], vectors.device)
    return words, firsts, labels, others


def _output_layer(
    network: PretrainingBert, words: int, targets: Ints, sampler: CandidateSampler | None
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Its weights and bias, the row of each target, and how many of the rows are tokens."""
    table = network.bert.embeddings.tokens
    bias = network.masked_word.bias
    if sampler is None or not len(targets):
        return table[...], bias, to_device(targets, table.device), words
    ids, log_chances, rows = (to_device(array, table.device) for array in sampler(targets))
    return table.index_select(0, ids), bias.index_select(0, ids) - log_chances, rows, len(ids)


def _with_something_to_predict(batches: list[MaskedBatch]) -> list[MaskedBatch]:
    return [batch for batch in batches if len(batch.rows) or (batch.next_labels != NO_LABEL).any()]


def step_losses(
    network: PretrainingBert,
    words: int,
    step: MaskedStep | StepShare,
    hardware: Hardware,
    most_tokens: int,
    next_sentence_weight: float = 1.0,
    sampler: CandidateSampler | None = None,
    overlap: OverlapLoss | None = None,
) -> list[Loss]:
    """Each micro-batch's share of the mean loss on masked words plus the weighted mean loss on pairs."""
    counts = step.tallies
    head = network.masked_word

    def loss_of(batch: MaskedBatch) -> Tensor:
        # Taken before the look-up, so that its dense gradient arrives after the look-up's sparse one. Autograd
        # adds them in place in that order, and in the other it copies the whole table.
        table, bias, targets, candidates = _output_layer(network, words, batch.targets, sampler)
        sampled_rows = overlap.rows(batch.packed) if overlap else _NO_ROWS
        with hardware.autocast():
            chosen, firsts, labels, sampled = _head_inputs(network, batch, sampled_rows)
            loss = torch.zeros((), device=hardware.device)
            if len(targets):
                summed = word_loss(head(chosen).to(chosen.dtype), table, bias, targets, candidates)
                loss = loss + summed / counts["targets"]
            if len(labels):
                summed = functional.cross_entropy(network.next_logits(firsts).float(), labels, reduction="sum")
                loss = loss + next_sentence_weight * summed / counts["pairs"]
        if overlap and len(sampled_rows):
            loss = loss + overlap.summed(sampled, batch.packed, sampled_rows) / step.tokens
        return loss

    batches = _with_something_to_predict(micro_batches(step.batches, most_tokens))
    return [partial(loss_of, batch) for batch in batches]


@dataclass(frozen=True)
class Scorer:
    model: TrainedBert
    hardware: Hardware
    counts: Ints | None = None  # of each token in the training text, to show what frequency alone would score

    def __call__(self, part: CorpusPart) -> dict[str, float]:
        return self.with_intervals(part)[0]

    @torch.no_grad()
    def with_intervals(self, part: CorpusPart) -> tuple[dict[str, float], Intervals]:
        length = min(self.model.positions, _SCORING_LENGTH)
        in_pairs = NEXT_SENTENCE in self.model.heads and part.corpus.has_pairs
        sampling = Sampling(length, in_pairs, sentence_order=self.model.sentence_order)
        stream = Stream(part, self.model.tokenizer, sampling, _SCORING_MASK_RATE, MICRO_BATCH_TOKENS, _SCORING_SEED)
        rounds = math.ceil(_FEWEST_SCORED / part.tokens)
        sums: dict[str, float] = defaultdict(float)
        squares: dict[str, float] = defaultdict(float)
        sizes: dict[str, int] = defaultdict(int)
        self.model.network.eval()
        for step in takewhile(lambda step: step.cursor.epoch < rounds, stream.steps()):
            for batch in _with_something_to_predict(step.batches):
                for name, values in self._metrics(batch).items():
                    sums[name] += float(values.sum(dtype=np.float64))
                    squares[name] += float(np.square(values, dtype=np.float64).sum())
                    sizes[name] += len(values)
        metrics = {name: sums[name] / size for name, size in sizes.items() if size}
        intervals = {}
        for name, mean in metrics.items():
            count = sizes[name] / rounds  # masking a text again brings no new text
            variance = max(0, squares[name] / sizes[name] - mean**2)
            is_share = metric(name).is_share
            intervals[name] = wilson(mean, count) if is_share else around(name, mean, math.sqrt(variance / count))
        return metrics, intervals

    def _metrics(self, batch: MaskedBatch) -> dict[str, np.ndarray]:
        network = self.model.network
        tokenizer = self.model.tokenizer
        targets = to_device(batch.targets, self.hardware.device)
        with self.hardware.autocast():
            chosen, firsts, labels, _ = _head_inputs(network, batch)
            logits = network.word_logits(chosen, len(tokenizer)).float()
            next_logits = network.next_logits(firsts) if len(labels) else firsts.new_zeros(0, 2)
        losses = functional.cross_entropy(logits, targets, reduction="none").cpu().numpy()
        if not np.isfinite(losses).all():
            raise InputError("The model's loss is not finite. Try --precision fp32, or train with a lower --lr.")
        metrics = {
            "mlm_loss": losses,
            "mlm_accuracy": (logits.argmax(-1) == targets).cpu().numpy(),
            "nsp_accuracy": (next_logits.argmax(-1) == labels).cpu().numpy(),
        }
        if self.counts is not None:
            # Copying the tokens left in view also beats frequency, so the gain counts only the hidden ones.
            hidden = batch.packed.ids[batch.rows] == tokenizer.mask_id
            metrics["unigram_loss"] = -np.log((self.counts[batch.targets] + 1) / (self.counts + 1).sum())
            metrics["context_gain"] = (metrics["unigram_loss"] - losses)[hidden]
        return metrics


@dataclass(frozen=True)
class Pretraining:
    start: TrainedBert
    hardware: Hardware
    stream: Stream
    valid: CorpusPart | None  # None if no text could be held out
    counts: Ints  # of each token in the training text
    next_sentence_weight: float = 1.0
    sampler: CandidateSampler | None = None  # None trains with the whole vocabulary
    overlap: OverlapLoss | None = None
    intervals: Intervals = field(default_factory=dict)  # of the latest metrics

    def steps(self, cursor: Sequence[int]) -> Iterator[MaskedStep | StepShare]:
        ranks = self.hardware.ranks
        return self.stream.steps(cursor) if ranks.size == 1 else shared_steps(self.stream, ranks, cursor)

    def losses(self, step: MaskedStep | StepShare) -> list[Loss]:
        network, words = self.start.network, len(self.start.tokenizer)
        weight = self.next_sentence_weight
        return step_losses(
            network, words, step, self.hardware, self._most_tokens, weight, self.sampler, self.overlap
        )

    @cached_property
    def _most_tokens(self) -> int:
        stream = self.stream
        return pretraining_micro_batch_tokens(
            self.start.network.config, stream.mask_rate, stream.sampling.max_length, self.hardware
        )

    def model_after(self, progress: Progress) -> TrainedBert:
        taught = set()
        if progress.tallies["targets"]:
            taught.add(MASKED_WORD)
        if progress.tallies["pairs"]:
            taught.add(NEXT_SENTENCE)
        return self._having_learned(taught, progress.longest)

    def _having_learned(self, heads: set[str], length: int) -> TrainedBert:
        start = self.start
        order = self.stream.sampling.sentence_order if NEXT_SENTENCE in heads else start.sentence_order
        return replace(
            start, heads=start.heads | heads, positions=max(start.positions, length), sentence_order=order
        )

    def score_start(self) -> dict[str, float]:
        """The starting model's metrics, on the examples that the trained model will be scored on."""
        sampling = self.stream.sampling
        model = self._having_learned({NEXT_SENTENCE} if sampling.next_sentence else set(), sampling.max_length)
        assert self.valid is not None
        return Scorer(model, self.hardware, self.counts)(self.valid)

    @cached_property
    def quick_part(self) -> CorpusPart | None:
        return self.valid and self.valid.only(self.valid.spread_runs(_QUICK_TOKENS))

    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        part = self.quick_part if quick else self.valid
        if part is None:
            return {}
        metrics, intervals = Scorer(self.model_after(progress), self.hardware, self.counts).with_intervals(part)
        self.intervals.update(intervals)
        return metrics
