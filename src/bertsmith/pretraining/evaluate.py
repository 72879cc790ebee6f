"""Scoring a pre-trained model on raw text that it has not been trained on."""

from collections import Counter

import numpy as np

from bertsmith.checkpoint.folder import MASKED_WORD, TrainedBert
from bertsmith.checkpoint.record import Record
from bertsmith.data.sources import Source
from bertsmith.errors import InputError
from bertsmith.notes import counted, note, warn
from bertsmith.pretraining.corpus import CorpusPart, all_sentence_keys
from bertsmith.pretraining.objective import Scorer
from bertsmith.pretraining.token_cache import prepare
from bertsmith.pretraining.vocabulary import texts_of
from bertsmith.report import verdict
from bertsmith.results import Evaluation
from bertsmith.runtime.hardware import Hardware
from bertsmith.text.readability import check_readable
from bertsmith.training.fair_score import Seen

# One more than `Seen` keeps, so that it notices when a corpus has too many.
_MAX_SEEN_SENTENCES = 2**23 + 1


def evaluate_text(model: TrainedBert, hardware: Hardware, record: Record | None, source: Source) -> Evaluation:
    """`evaluate` for a model with no task head. `record` is None for a third-party model."""
    model.require(MASKED_WORD)
    check_readable(model.tokenizer, zip(texts_of(source, Counter())), source.name, model.name)
    whole = CorpusPart.whole(prepare(source, model.tokenizer))
    seen = Seen.by(record)
    if source.fingerprint in seen.lost_data:
        seen = mark_seen(seen, whole)
    text, seen_sentences = exclude_seen(whole, seen, source.name)
    note(f"Scoring {counted(text.tokens, 'token')}.")
    metrics, intervals = Scorer(model, hardware).with_intervals(text)
    report: Evaluation = {"task": "fill", "rows": whole.corpus.documents, "seen_rows": seen_sentences}
    report |= {"metrics": metrics, "intervals": intervals}
    report["verdict"] = verdict.of_masked_words(report)
    return report


def mark_seen(seen: Seen, text: CorpusPart) -> Seen:
    """Returns `seen` with the sentences of `text` added."""
    keys = all_sentence_keys(text.corpus, _MAX_SEEN_SENTENCES)
    return seen.plus(keys[text.has(np.arange(len(keys)))])


def exclude_seen(text: CorpusPart, seen: Seen, name: str) -> tuple[CorpusPart, int | None]:
    """Returns the sentences that are new to a model, and the number of the others (None if that is unknown)."""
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
