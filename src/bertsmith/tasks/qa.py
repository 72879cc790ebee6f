"""The stretch of a context that answers a question, or none."""

import re
import string
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.labels import Answer, Dataset, Example
from bertsmith.tasks.protocol import Window, read_in_windows
from bertsmith.tasks.task import (
    Ask,
    Claim,
    Floats,
    Outcome,
    Report,
    Task,
    TrainingExample,
    log_odds,
    loss_among_rows,
    softmax,
    targets,
)
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.spans import Spans
from bertsmith.text.template import overlapping, trim_longer

# Exact match and F1 of an answer, by the rules of SQuAD's official script or of CMRC 2018's.
HANZI = re.compile("[\u4e00-\u9fa5]")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_CMRC_PUNCTUATION = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
# CMRC splits what lies between hanzi with NLTK. These are the marks that its tokenizer sets apart.
_BETWEEN_HANZI = re.compile(
    r"""\.{2,}|[;@#$%&?!()\[\]{}<>"«»‘„]|,(?!\d)|\.(?=[\])}>"'\s]*$)|(?<=\w)(?:'(?:s|m|d|ll|re|ve)|n't)\b|'(?=\s|$)"""
)


def _f1(shared: int, guessed: int, true: int) -> float:
    return 2 * shared / (guessed + true) if guessed + true else 1.0


def _english_words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def english(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """F1 is over bags of words. With no answers, only an empty guess is right."""
    guessed, truths = _english_words(guess), list(filter(None, map(_english_words, answers))) or [[]]
    f1 = max(_f1((Counter(guessed) & Counter(true)).total(), len(guessed), len(true)) for true in truths)
    return float(guessed in truths), f1


def _chinese_pieces(text: str) -> list[str]:
    stretches = re.split(f"({HANZI.pattern})", text)
    return [word for stretch in stretches for word in _BETWEEN_HANZI.sub(r" \g<0> ", stretch).split()]


def chinese(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """F1 is over the longest run of hanzi and words that the two have in common."""
    guess, *truths = (text.lower().strip().translate(_CMRC_PUNCTUATION) for text in (guess, *(answers or [""])))
    guessed = _chinese_pieces(guess)
    f1 = max(
        _f1(SequenceMatcher(None, guessed, true, autojunk=False).find_longest_match().size, len(guessed), len(true))
        for true in map(_chinese_pieces, truths)
    )
    return float(guess in truths), f1


# A window's first row is its [CLS], which stands for "not in this window". The rest are its context.
_NOT_HERE = (0, 0)


class QuestionAnswering(Task):
    headline = ("f1",)
    takes_pieces = False
    needs_sharp_head = True
    needs_new_skills = True

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        if all(answer.start is None for example in data.examples for answer in example.label):
            raise InputError(f"No answer in {data.name} stands in its context. Give the question's column first.")
        return {"may_abstain": not all(example.label for example in data.examples)}

    @staticmethod
    def twin_texts(example: Example) -> Sequence[str]:
        return example.texts[1:]

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        if len(sides) != 2:
            raise InputError("The task qa takes a question and its context. Give the context with --pair.")
        template = self.tokenizer.template
        question, context = tokenizer.spans(sides[0]).ids, tokenizer.spans(sides[1])
        room = template.room(self.settings.length, sides=2)
        kept, _ = trim_longer(len(question), len(context), room)
        if kept < len(question):
            remarks[f"given a question of over {room // 2} tokens, of which only the end was read"] += 1
            question = question[len(question) - kept :]
        _, first_row = template.starts([kept, len(context)])
        word_edges = _word_edges(context)
        windows = []
        for start, end in dict.fromkeys(span[:2] for span in overlapping(len(context), room - kept)):
            rows = [0, *range(first_row, first_row + end - start)]
            window = Window.of(template, [question, context.ids[start:end]], rows)
            windows.append(window._replace(places=context.offsets[start:end], word_edges=word_edges[start:end]))
        remarks[read_in_windows(self.settings.length)] += len(windows) > 1
        return windows

    def training_examples(
        self, example: Example, tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> list[TrainingExample]:
        windows = self.windows(example.texts, tokenizer, remarks)
        answer = next((answer for answer in example.label if answer.start is not None), None)
        if answer is None:
            return [] if example.label else [TrainingExample([window], _NOT_HERE) for window in windows]
        end = answer.start + len(answer.text)
        covered = [
            place for window in windows for place in window.places if place[1] > answer.start and place[0] < end
        ]
        examples = [TrainingExample([window], _answer_rows(window, covered)) for window in windows]
        if all(example.target == _NOT_HERE for example in examples):
            remarks["given an answer that fits in no window, and left out of training"] += 1
            return []
        return examples

    def start(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        lengths = [last - first + 1 for _, (first, last), _ in examples]
        usual = int(np.quantile(lengths, 0.995))
        self.head.settings = replace(self.settings, answer_length=max(30, usual))

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        lengths = [len(example.windows[0].rows) for example in examples]
        return loss_among_rows(outputs, lengths, targets(examples, outputs)) / 2

    def _best_span(self, window: Window, logits: Floats) -> tuple[float, int, int, float]:
        """The best run of whole words: its logit, its place in the context, and its probability here."""
        assert window.word_edges is not None
        may_start, may_end = window.word_edges.T.copy()
        last_start, last_end = window.places[-1]
        may_end[-1] = last_start < last_end  # also if the window ends within a word
        longest = self.settings.answer_length
        starts = np.where(may_start, logits[1:, 0], -np.inf)
        ends = np.pad(np.where(may_end, logits[1:, 1], -np.inf), (0, longest - 1), constant_values=-np.inf)
        totals = starts[:, None] + sliding_window_view(ends, longest)
        first, more = divmod(int(totals.argmax()), longest)
        chances = softmax(logits.T)
        chance = chances[0, 1 + first] * chances[1, 1 + first + more]
        return float(totals[first, more]), window.places[first][0], window.places[first + more][1], float(chance)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[Floats]) -> dict[str, Any]:
        spans = [self._best_span(w, logits) for w, logits in zip(windows, readings, strict=True) if w.places]
        spans = [span for span in spans if span[0] > -np.inf]
        # Most windows lack the answer, so "none" counts only as much as in the window that doubts it most.
        doubting = min(readings, key=lambda logits: logits[0].sum())
        if not spans or (self.settings.may_abstain and doubting[0].sum() > max(spans)[0]):
            return {"answer": None, "start": None, "end": None, "score": float(softmax(doubting.T)[:, 0].prod())}
        _, start, end, score = max(spans)
        return {"answer": sides[1][start:end], "start": start, "end": end, "score": score}

    def as_label(self, answer: dict[str, Any]) -> tuple[Answer, ...]:
        return (Answer(answer["answer"], answer["start"]),) if answer["answer"] else ()

    def in_words(self, label: Sequence[Answer], sides: Sequence[str]) -> str:
        return " / ".join(dict.fromkeys(answer.text for answer in label)) or "no answer"

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        edges = answer["start"], answer["end"]

        def strengths(outcome: Outcome) -> dict[Hashable, float]:
            """The log-odds of the start and of the end, in the surest window. For no answer, the least sure."""
            found: dict[Hashable, list[float]] = {}
            for window, logits in zip(outcome.windows, outcome.readings, strict=True):
                for edge, chances in enumerate(softmax(logits.T)):
                    for row, place in enumerate([(None, None), *window.places] if window.places else ()):
                        if place[edge] == edges[edge]:
                            found.setdefault(edge, []).append(log_odds(chances[row]))
            return {edge: (max if answer["answer"] else min)(values) for edge, values in found.items()}

        name = f"{answer['answer'] or 'no answer'} ({answer['score']:.1%})"
        return [Claim(name, strengths, span=(1, *edges) if answer["answer"] else None)]

    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report:
        scoring, rule = _scoring(examples)
        truths: list[Sequence[Answer]] = [example.label for example in examples]

        def scored(guesses: Sequence[str]) -> NDArray[np.float64]:
            return np.array([rule(g, [a.text for a in truth]) for g, truth in zip(guesses, truths, strict=True)])

        def means(scores: NDArray[np.float64]) -> dict[str, float]:
            return dict(zip(("exact_match", "f1"), scores.mean(0).tolist(), strict=True))

        guesses = [answer["answer"] or "" for answer in self.answers(examples, ask)]
        scores, answerable = scored(guesses), np.array(list(map(bool, truths)))
        baselines = [
            {"name": "never an answer", "metrics": means(scored([""] * len(examples)))},
            {"name": "the whole context", "metrics": means(scored([example.texts[1] for example in examples]))},
        ]
        kinds = {"with an answer": answerable, "with none": ~answerable} if 0 < answerable.mean() < 1 else {}
        never = answerable.any() and not any(guesses)
        return {
            "metrics": means(scores),
            "baseline": max(baselines, key=lambda baseline: baseline["metrics"]["f1"]),  # type: ignore[index]
            "labels": {kind: means(scores[rows]) | {"support": int(rows.sum())} for kind, rows in kinds.items()},
            "scoring": scoring,
            "warnings": ["The predictions are constant: the model never gives an answer."] if never else [],
        }


def _answer_rows(window: Window, covered: list[tuple[int, int]]) -> tuple[int, int]:
    """The first and last row of the answer whose tokens stand at these places, if the window holds all of it."""
    if not covered:
        return _NOT_HERE
    first, last = min(covered), max(covered)
    inside = [n for n, place in enumerate(window.places) if first <= place <= last]
    if not inside or (window.places[inside[0]], window.places[inside[-1]]) != (first, last):
        return _NOT_HERE
    return 1 + inside[0], 1 + inside[-1]


def _word_edges(spans: Spans) -> NDArray[np.bool_]:
    """[T, 2]: whether a word starts at each token, and whether one ends."""
    edges = np.zeros((len(spans), 2), dtype=bool)
    for tokens, start, _ in spans.words():
        edges[tokens[0], 0] = True
        if spans.offsets[tokens[0]] == (start, start):  # the word's first token is the space before it
            edges[tokens[1], 0] = True
        edges[tokens[-1], 1] = True
    return edges


def _scoring(examples: Sequence[Example]) -> tuple[str, Callable[[str, list[str]], tuple[float, float]]]:
    in_chinese = 2 * sum(bool(HANZI.search(example.texts[0])) for example in examples) > len(examples)
    return ("CMRC 2018", chinese) if in_chinese else ("SQuAD", english)
