"""The task `qa`: the span of a context that answers a question, or none."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.labels import Answer, Dataset, Example
from bertsmith.notes import Counts, Event
from bertsmith.results import Baseline, Evaluation, Metrics, Prediction
from bertsmith.tasks import task
from bertsmith.tasks.metrics import Measure
from bertsmith.tasks.predictor import WINDOWED, Window, softmax
from bertsmith.tasks.task import Floats, Task, TrainingDefaults, TrainingExample, pair_needed
from bertsmith.text.template import overlapping, truncate_pair
from bertsmith.text.tokenizer import CountingTokenizer

_LONG_QUESTION = Event("long_question", "{counted} had a question that was cut to its last {detail} tokens.")
_LONG_ANSWER = Event("long_answer", "{counted} had an answer that fits in no window, and {were} not trained on.")
# A window's first row is its [CLS], which stands for "not in this window". The other rows are its context.
_NOT_HERE = (0, 0)


class QuestionAnswering(Task):
    keys = ("answer", "start", "end", "score")
    # The head must single out one token among hundreds, and a briefly pre-trained encoder has yet to learn how.
    defaults = TrainingDefaults(best_metric="f1", high_lr=True)
    reads_ahead = False

    @staticmethod
    def head_settings(data: Dataset) -> dict[str, Any]:
        if all(answer.start is None for example in data.examples for answer in example.label):
            raise InputError(f"No answer in {data.name} is found in its context. Give the question's column first.")
        return {"may_abstain": not all(example.label for example in data.examples)}

    @staticmethod
    def group_texts(example: Example) -> Sequence[str]:
        return example.texts[1:]

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        if len(texts) != 2:
            raise pair_needed("The task qa", " The first is the question, and the second its context.")
        template = self.tokenizer.template
        question = tokenizer.spans(texts[0]).ids
        context = tokenizer.spans(texts[1])
        room = template.room(self.settings.length, 2)
        kept, _ = truncate_pair(len(question), len(context), room)
        if kept < len(question):
            counts[_LONG_QUESTION.about(room // 2)] += 1
            question = question[len(question) - kept :]
        _, first_row = template.starts([kept, len(context)])
        windows = []
        for start, end in dict.fromkeys(span[:2] for span in overlapping(len(context), room - kept)):
            rows = [0, *range(first_row, first_row + end - start)]
            window = Window.of(template, [question, context.ids[start:end]], rows)
            word_edges = context.word_edges[start:end]
            windows.append(window._replace(offsets=context.offsets[start:end], word_edges=word_edges))
        if len(windows) > 1:
            counts[WINDOWED.about(self.settings.length)] += 1
        return windows

    def encode_label(self, windows: list[Window], label: Sequence[Answer], counts: Counts) -> list[TrainingExample]:
        """Each window is an example, whose target is the first and the last row of the answer."""
        if not label:
            return [TrainingExample([window], _NOT_HERE) for window in windows]
        located = [(start, start + len(text)) for text, start in label if start is not None]
        if not located:
            return []
        start, end = located[0]
        tokens = [token for window in windows for token in window.offsets if token[1] > start and token[0] < end]
        examples = [TrainingExample([window], _answer_rows(window, tokens)) for window in windows]
        if all(example.target == _NOT_HERE for example in examples):
            counts[_LONG_ANSWER] += 1
            return []
        return examples

    def init_head(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        lengths = [last - first + 1 for _, (first, last), *_ in examples]
        self.head.settings = replace(self.settings, answer_length=max(30, int(np.quantile(lengths, 0.995))))

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        lengths = [len(example.windows[0].rows) for example in examples]
        return task.ragged_cross_entropy(outputs, lengths, task.targets(examples, outputs)) / 2

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        spans = [self._best_span(w, logits) for w, logits in zip(windows, outputs, strict=True) if w.offsets]
        spans = [span for span in spans if span[0] > -np.inf]
        # Most windows lack the answer, so "no answer" is scored by the window in which it is least likely.
        null_logits = min(outputs, key=lambda logits: logits[0].sum())
        if not spans or (self.settings.may_abstain and null_logits[0].sum() > max(spans)[0]):
            return {"answer": None, "start": None, "end": None, "score": float(softmax(null_logits.T)[:, 0].prod())}
        _, start, end, score = max(spans)
        return {"answer": texts[1][start:end], "start": start, "end": end, "score": score}

    def _best_span(self, window: Window, logits: Floats) -> tuple[float, int, int, float]:
        """Returns the logit, character offsets and probability of a window's best span of whole words."""
        assert window.word_edges is not None
        may_start, may_end = window.word_edges.T.copy()
        last_start, last_end = window.offsets[-1]
        may_end[-1] = last_start < last_end  # also if the window ends within a word
        longest = self.settings.answer_length
        starts = np.where(may_start, logits[1:, 0], -np.inf)
        ends = np.pad(np.where(may_end, logits[1:, 1], -np.inf), (0, longest - 1), constant_values=-np.inf)
        totals = starts[:, None] + sliding_window_view(ends, longest)
        first, extra = divmod(int(totals.argmax()), longest)
        probabilities = softmax(logits.T)
        score = probabilities[0, 1 + first] * probabilities[1, 1 + first + extra]
        return float(totals[first, extra]), window.offsets[first][0], window.offsets[first + extra][1], float(score)

    def to_label(self, prediction: Prediction) -> tuple[Answer, ...]:
        return (Answer(prediction["answer"], prediction["start"]),) if prediction["answer"] else ()

    def describe(self, label: Sequence[Answer], texts: Sequence[str]) -> str:
        return " / ".join(dict.fromkeys(answer.text for answer in label)) or "no answer"

    def errors(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> NDArray[np.float64]:
        return 1 - _row_scores(examples, [prediction["answer"] or "" for prediction in predictions])[:, 0]

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Measure:
        scores = _row_scores(examples, [prediction["answer"] or "" for prediction in predictions])
        return lambda rows: _means(scores[rows])

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        row_scores = partial(_row_scores, examples)
        predicted = [prediction["answer"] or "" for prediction in predictions]
        scores = row_scores(predicted)
        baselines: list[Baseline] = [
            {"name": "never an answer", "metrics": _means(row_scores([""] * len(examples)))},
            {"name": "the whole context", "metrics": _means(row_scores([texts[1] for texts, _ in examples]))},
        ]
        answerable = np.array([bool(example.label) for example in examples])
        kinds = {"with an answer": answerable, "with none": ~answerable} if 0 < answerable.mean() < 1 else {}
        never = answerable.any() and not any(predicted)
        return {
            "metrics": _means(scores),
            "baseline": max(baselines, key=lambda baseline: baseline["metrics"]["f1"]),
            "labels": {kind: _means(scores[rows]) | {"support": int(rows.sum())} for kind, rows in kinds.items()},
            "scoring": "CMRC 2018" if _is_chinese(examples) else "SQuAD",
            "warnings": ["The predictions are constant: the model never gives an answer."] if never else [],
        }


def _answer_rows(window: Window, tokens: list[tuple[int, int]]) -> tuple[int, int]:
    """Returns the first and last row of the answer whose tokens have these offsets, if the window holds it."""
    if not tokens:
        return _NOT_HERE
    first, last = min(tokens), max(tokens)
    inside = [n for n, token in enumerate(window.offsets) if first <= token <= last]
    if not inside or (window.offsets[inside[0]], window.offsets[inside[-1]]) != (first, last):
        return _NOT_HERE
    return 1 + inside[0], 1 + inside[-1]


# Exact match and F1 of one answer, by the rules of SQuAD's official script or of CMRC 2018's.

_HANZI = re.compile("[\u4e00-\u9fa5]")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_CMRC_PUNCTUATION = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
# CMRC splits what lies between hanzi with NLTK. This is the punctuation that its tokenizer splits off.
_NLTK_MARKS = re.compile(
    r"""\.{2,}|[;@#$%&?!()\[\]{}<>"«»‘„]|,(?!\d)|\.(?=[\])}>"'\s]*$)|(?<=\w)(?:'(?:s|m|d|ll|re|ve)|n't)\b|'(?=\s|$)"""
)


def _is_chinese(examples: Sequence[Example]) -> bool:
    return 2 * sum(bool(_HANZI.search(example.texts[0])) for example in examples) > len(examples)


def _row_scores(examples: Sequence[Example], predicted: Sequence[str]) -> NDArray[np.float64]:
    """[N, 2]: each row's exact match and F1."""
    rule = cmrc_scores if _is_chinese(examples) else squad_scores
    truths = ([answer.text for answer in example.label] for example in examples)
    return np.array([rule(text, truth) for text, truth in zip(predicted, truths, strict=True)])


def squad_scores(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """F1 is over bags of words. With no answers, only an empty prediction is right."""
    words = _squad_words(prediction)
    truths = list(filter(None, map(_squad_words, answers))) or [[]]
    f1 = max(_f1((Counter(truth) & Counter(words)).total(), words, truth) for truth in truths)
    return float(words in truths), f1


def cmrc_scores(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """F1 is over the longest run of hanzi and words that the two have in common."""
    texts = (prediction, *(answers or [""]))
    prediction, *truths = (text.lower().strip().translate(_CMRC_PUNCTUATION) for text in texts)
    words = _cmrc_words(prediction)
    f1 = max(
        _f1(SequenceMatcher(None, words, truth, autojunk=False).find_longest_match().size, words, truth)
        for truth in map(_cmrc_words, truths)
    )
    return float(prediction in truths), f1


# The trivial baseline answers with the whole context, which several questions share.
@lru_cache(maxsize=32)
def _squad_words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_ASCII_PUNCTUATION)).split()


@lru_cache(maxsize=32)
def _cmrc_words(text: str) -> list[str]:
    parts = re.split(f"({_HANZI.pattern})", text)
    return [word for part in parts for word in _NLTK_MARKS.sub(r" \g<0> ", part).split()]


def _f1(shared: int, predicted: list[str], truth: list[str]) -> float:
    return 2 * shared / (len(predicted) + len(truth)) if predicted or truth else 1.0


def _means(scores: NDArray[np.float64]) -> Metrics:
    return dict(zip(("exact_match", "f1"), scores.mean(0).tolist(), strict=True))
