"""Scoring a pre-trained model on raw text that it has not been trained on."""

import math
from collections import defaultdict
from itertools import takewhile

import numpy as np
import torch
from torch.nn import functional

from bertsmith.checkpoint.folder import MASKED_WORD, NEXT_SENTENCE, TrainedBert
from bertsmith.checkpoint.record import Record
from bertsmith.data.texts import Source
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.notes import counted, note, option, warn
from bertsmith.pretraining.corpus import CorpusPart, all_sentence_keys, prepare
from bertsmith.pretraining.masking import MaskedBatch
from bertsmith.pretraining.stream import MASKING_BATCH_TOKENS, Sampling, Stream
from bertsmith.pretraining.vocabulary import texts_of
from bertsmith.report import verdict
from bertsmith.results import Evaluation
from bertsmith.runtime.hardware import Hardware, to_device
from bertsmith.tasks.metrics import Intervals, around, metric, wilson
from bertsmith.text.tokenizer import check_readable
from bertsmith.training.split import MAX_REMEMBERED, Seen

# Every model is scored alike, whatever its training used.
_SCORING_MASK_RATE, _SCORING_LENGTH, _SCORING_SEED = 0.15, 128, 2018
# A small text is masked several times over, until this many tokens have been read.
_MIN_SCORED_TOKENS = 4096


def evaluate_text(model: TrainedBert, hardware: Hardware, record: Record | None, source: Source) -> Evaluation:
    """`evaluate` for a model with no task head. `record` is None for a third-party model."""
    model.require(MASKED_WORD)
    check_readable(model.tokenizer, zip(texts_of(source)), source.name, model.name)
    whole = CorpusPart.whole(prepare(source, model.tokenizer))
    seen = Seen.by(record)
    if source.fingerprint in seen.lost_data:
        seen = mark_seen(seen, whole)
    text, seen_sentences = exclude_seen(whole, seen, source.name)
    note(f"Scoring {counted(text.tokens, 'token')}.")
    metrics, intervals = score(model, hardware, text)
    report: Evaluation = {"task": "fill", "rows": whole.corpus.documents, "seen_rows": seen_sentences}
    report |= {"metrics": metrics, "intervals": intervals}
    report["verdict"] = verdict.of_masked_words(report)
    return report


@torch.no_grad()
def score(
    model: TrainedBert, hardware: Hardware, text: CorpusPart, counts: Ints | None = None
) -> tuple[dict[str, float], Intervals]:
    """Returns the metrics and their 95% intervals. The training text's token `counts` add the unigram baseline."""
    in_pairs = NEXT_SENTENCE in model.heads and text.corpus.has_pairs
    sampling = Sampling(min(model.positions, _SCORING_LENGTH), in_pairs, sentence_order=model.sentence_order)
    stream = Stream(text, model.tokenizer, sampling, _SCORING_MASK_RATE, MASKING_BATCH_TOKENS, _SCORING_SEED)
    epochs = math.ceil(_MIN_SCORED_TOKENS / text.tokens)
    # For each metric: the number of its values, their sum, and the sum of their squares.
    moments: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    model.network.eval()
    for step in takewhile(lambda step: step.cursor.epoch < epochs, stream.steps()):
        for batch in filter(lambda batch: batch.has_targets, step.batches):
            for name, values in _batch_metrics(model, hardware, batch, counts).items():
                moments[name] += len(values), values.sum(dtype=float), np.square(values, dtype=float).sum()

    metrics, intervals = {}, {}
    for name, sums in moments.items():
        size, total, squares = sums.tolist()
        if size:
            metrics[name] = mean = total / size
            independent = size / epochs  # masking a text again brings no new text
            error = math.sqrt(max(0, squares / size - mean**2) / independent)
            intervals[name] = wilson(mean, independent) if metric(name).is_fraction else around(name, mean, error)
    return metrics, intervals


def _batch_metrics(
    model: TrainedBert, hardware: Hardware, batch: MaskedBatch, counts: Ints | None
) -> dict[str, np.ndarray]:
    """Returns each metric's value for every chosen token, or for every pair."""
    network = model.network
    targets, labels = to_device(batch.targets, hardware.device), to_device(batch.pair_labels, hardware.device)
    with hardware.autocast():
        vectors = network.bert.encode(batch.packed, np.concatenate([batch.rows, batch.pair_rows]))
        masked, first_tokens = vectors.split([len(targets), len(labels)])
        logits = network.word_logits(masked, len(model.tokenizer)).float()
        next_logits = network.next_logits(first_tokens) if len(labels) else vectors.new_zeros(0, 2)
    losses = functional.cross_entropy(logits, targets, reduction="none").cpu().numpy()
    if not np.isfinite(losses).all():
        remedy = f"Try {option('precision', 'fp32')}, or train with a lower {option('lr')}."
        raise InputError(f"The model's loss is not finite. {remedy}")
    metrics = {
        "mlm_loss": losses,
        "mlm_accuracy": (logits.argmax(-1) == targets).cpu().numpy(),
        "nsp_accuracy": (next_logits.argmax(-1) == labels).cpu().numpy(),
    }
    if counts is not None:
        # Copying the unmasked tokens also beats the unigram model, so the gain counts only the masked ones.
        is_masked = batch.packed.ids[batch.rows] == model.tokenizer.mask_id
        metrics["unigram_loss"] = -np.log((counts[batch.targets] + 1) / (counts + 1).sum())
        metrics["context_gain"] = (metrics["unigram_loss"] - losses)[is_masked]
    return metrics


def mark_seen(seen: Seen, text: CorpusPart) -> Seen:
    """Returns `seen` with the sentences of `text` added."""
    keys = all_sentence_keys(text.corpus, MAX_REMEMBERED + 1)  # one more, so that `Seen` notices an overflow
    return seen.plus(keys[text.has(np.arange(len(keys)))])


def exclude_seen(text: CorpusPart, seen: Seen, name: str) -> tuple[CorpusPart, int | None]:
    """Returns the sentences that a model has not trained on, and how many were removed (None if unknown)."""
    unseen = text.without_keys(seen.keys)
    if not unseen.sentences:
        raise InputError(
            f"Every sentence of {name} is in the training data of the model, or of a model that it learned from, "
            "so a score on it would overstate quality. Give data that is new to the model."
        )
    if excluded := text.sentences - unseen.sentences:
        warn(
            f"Left {excluded:,} of the {counted(text.sentences, 'sentence')} of {name} out of the score: "
            "they are in the training text."
        )
    return unseen, seen.counted(excluded)
