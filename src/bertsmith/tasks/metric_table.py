"""Every metric's name in words, its meaning, its direction and its range."""

import math
from typing import NamedTuple


class Metric(NamedTuple):
    title: str
    meaning: str
    lowest: float = 0
    highest: float = 1
    lower_is_better: bool = False

    @property
    def direction(self) -> str:
        return "lower is better" if self.lower_is_better else "higher is better"

    @property
    def is_share(self) -> bool:
        return (self.lowest, self.highest) == (0, 1)

    def gain(self, value: float, other: float) -> float:
        """How much better `value` is than `other`."""
        return other - value if self.lower_is_better else value - other


METRICS = {
    "accuracy": Metric("accuracy", "The fraction of rows with the right answer"),
    "macro_f1": Metric("macro F1", "The mean of each label's F1, so a rare label counts as much as a common one"),
    "micro_f1": Metric("micro F1", "Precision and recall in one, over all the labels given"),
    "matthews": Metric("Matthews correlation", "1 if every answer is right, and 0 for guessing", lowest=-1),
    "ece": Metric(
        "calibration error", "The usual gap between a score and how often it is right", lower_is_better=True
    ),
    "precision": Metric("precision", "The fraction of the model's answers that are right"),
    "recall": Metric("recall", "The fraction of the right answers that the model finds"),
    "f1": Metric("F1", "Precision and recall in one: their harmonic mean"),
    "exact_match": Metric("exact match", "The fraction of answers that are right word for word"),
    "pearson": Metric("Pearson correlation", "How closely the answers follow the labels in a line", lowest=-1),
    "spearman": Metric("Spearman correlation", "How closely the answers have the labels' order", lowest=-1),
    "rmse": Metric(
        "root mean square error", "The size of a typical error, in the labels' units", 0, math.inf, True
    ),
    "recall_at_1": Metric("recall at 1", "How often the nearest text is a right one"),
    "recall_at_100": Metric("recall at 100", "The fraction of the relevant documents that are in the first 100"),
    "mrr_at_10": Metric("MRR at 10", "The mean of 1 over the rank of the first relevant document, up to 10"),
    "ndcg_at_10": Metric("nDCG at 10", "How close the first 10 documents are to the best possible order"),
    "mlm_loss": Metric(
        "masked-word loss",
        "Surprise at a masked word, in nats: minus the natural logarithm of its probability",
        0,
        math.inf,
        True,
    ),
    "unigram_loss": Metric("unigram loss", "The loss of word frequency alone", 0, math.inf, True),
    "context_gain": Metric(
        "gain from context",
        "How much lower the loss on a hidden word is than by word frequency alone",
        -math.inf,
        math.inf,
    ),
    "mlm_accuracy": Metric("masked-word accuracy", "The fraction of masked words that are guessed exactly"),
    "nsp_accuracy": Metric("next-sentence accuracy", "The fraction of pairs judged rightly, where chance is 0.5"),
}


def metric(name: str, headline: tuple[str, ...] = ()) -> Metric:
    """An added task's own metric goes by its name, and has the direction that the task's `headline` gives it."""
    return METRICS.get(name) or Metric(name, "", -math.inf, math.inf, lower_is_better=f"-{name}" in headline)
