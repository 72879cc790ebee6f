"""The entities in a text. Each word is tagged at its first token."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith.errors import InputError
from bertsmith.labels import (
    OUTSIDE,
    Annotation,
    Dataset,
    Entity,
    Example,
    entities_of,
    in_order,
    scheme_of,
    spellings,
    tag_set,
    tags_of,
)
from bertsmith.runtime.hardware import to_device
from bertsmith.tasks.metrics import bootstrap, confusion, overall_retrieval, retrieval
from bertsmith.tasks.protocol import PAUSE, JoinedText, Stepwise, Window, read_in_windows
from bertsmith.tasks.tag_words import TagPaths, WordRules, joined
from bertsmith.tasks.task import (
    Ask,
    Claim,
    Floats,
    Outcome,
    Report,
    Task,
    TrainingExample,
    log_odds,
    softmax,
    start_biases,
)
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import overlapping


class Tag(Task):
    headline = ("f1",)
    takes_pieces, memorises_words = False, True
    probe_penalty = 0.1

    @staticmethod
    def normalised(data: Dataset, known: Sequence[str]) -> Dataset:
        given = (entity.label for example in data.examples for entity in example.label.entities)
        spelling = spellings(
            given, [entities_of([tag])[0].label for tag in known if tag.upper() != OUTSIDE], data.name
        )
        examples = [
            Example(
                texts, label._replace(entities=tuple(e._replace(label=spelling[e.label]) for e in label.entities))
            )
            for texts, label in data.examples
        ]
        return replace(data, examples=examples)

    @staticmethod
    def settings_for(data: Dataset) -> dict[str, Any]:
        labels = in_order({entity.label for example in data.examples for entity in example.label.entities})
        if not labels:
            raise InputError(f"{data.name} has no entities. Check --label-column.")
        return {
            "labels": tag_set(labels, data.scheme),
            "by_character": data.by_character,
            "opens_with_inside": False,
            "word_rules": asdict(WordRules.learned_from(data.examples)),
        }

    @staticmethod
    def classes(label: Annotation) -> Sequence[str]:
        return [entity.label for entity in label.entities]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {tag: number for number, tag in enumerate(self.settings.labels)}

    @cached_property
    def _scheme(self) -> str:
        return scheme_of(self.settings.labels)

    @cached_property
    def _paths(self) -> TagPaths:
        return TagPaths(self.settings.labels, self.settings.opens_with_inside)

    @cached_property
    def _rules(self) -> WordRules:
        try:
            rules = WordRules(**self.settings.word_rules)
            rules.may_open_an_entity(".")
            rules.ranges("a-b")
        except TypeError:
            raise InputError(
                f"The bertsmith.json of {self.model.name} has no proper word_rules. Restore it."
            ) from None
        return rules

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        if len(sides) != 1:
            raise InputError(f"{self.model.name} tags single texts. Give just one.")
        ids, words = self._words(sides[0], tokenizer)
        text = JoinedText(self.tokenizer.template, [ids])
        spans = overlapping(len(ids), text.template.room(self.settings.length))
        windows = []
        for span in spans:
            if firsts := [index for index in span.owned if index in words]:
                window = text.window(span, [text.row(span, first) for first in firsts])
                windows.append(window._replace(places=[words[index] for index in firsts]))
        remarks[read_in_windows(self.settings.length)] += len(spans) > 1
        return windows

    def _words(self, text: str, tokenizer: CountingTokenizer) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """The text's tokens, and for each token that opens a word, where that word stands in the text."""
        spaced = self.settings.by_character
        spans = tokenizer.spans(" ".join(text) if spaced else text)
        words: dict[int, tuple[int, int]] = {}
        first = 0
        for tokens, start, end in spans.words():
            if spaced:
                start, end = start // 2, (end + 1) // 2
            # A stripped accent has no token, and still belongs to its letter.
            while end < len(text) and unicodedata.category(text[end]) == "Mn":
                end += 1
            if words and start < words[first][1]:  # one character was normalised into two words
                start = words[first][0]
            else:
                first = tokens.start
            words[first] = (start, end)
        if self._rules.joins_words and not spaced:
            words = joined(words, self._rules.ranges(text))
        return spans.ids, words

    def training_examples(
        self, example: Example, tokenizer: CountingTokenizer, remarks: Counter[str]
    ) -> list[TrainingExample]:
        return self.examples_in(self.windows(example.texts, tokenizer, remarks), example, remarks)

    def examples_in(self, windows: list[Window], example: Example, remarks: Counter[str]) -> list[TrainingExample]:
        places = [place for window in windows for place in window.places]
        starts, ends = [start for start, _ in places], [end for _, end in places]
        tags = iter(tags_of(_on_words(example.label.entities, starts, ends, remarks), len(places), self._scheme))
        return [
            TrainingExample([w], np.array([self._numbers[next(tags)] for _ in w.rows]), len(w.rows))
            for w in windows
        ]

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        tags = np.concatenate([example.target for example in examples])
        counts = np.bincount(tags, minlength=len(self._numbers)) + 1
        return np.log(counts) - np.log(counts).mean(), 1

    def start(self, examples: Sequence[TrainingExample], new_outputs: list[int]) -> None:
        start_biases(self.head, new_outputs, self.prior(examples)[0])

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        tags = to_device(np.concatenate([example.target for example in examples]), outputs.device)
        return functional.cross_entropy(outputs, tags.long(), reduction="sum")

    def answer(
        self, sides: Sequence[str], windows: list[Window], readings: list[Floats]
    ) -> Stepwise[dict[str, Any]]:
        if not windows:
            return {"entities": []}
        path = yield from self._paths.best(np.concatenate(readings))
        scores: list[float] = []
        for logits in readings:
            tags = path[len(scores) : len(scores) + len(logits)]
            scores += softmax(logits)[np.arange(len(tags)), tags].tolist()
            yield PAUSE
        places = [place for window in windows for place in window.places]
        entities = []
        for first, after, label in entities_of([self.settings.labels[tag] for tag in path], self._paths.bare):
            while first < after and not self._may_open_an_entity(sides[0][slice(*places[first])]):
                first += 1
            if first == after:
                continue
            start, end, score = places[first][0], places[after - 1][1], fmean(scores[first:after])
            entities.append(
                {"text": sides[0][start:end], "label": label, "start": start, "end": end, "score": score}
            )
            yield PAUSE
        return {"entities": entities}

    def _may_open_an_entity(self, word: str) -> bool:
        tags_every_word = self._paths.bare == "S"  # as with parts of speech
        return tags_every_word or self._rules.may_open_an_entity(word)

    def as_label(self, answer: dict[str, Any]) -> Annotation:
        return Annotation(tuple(map(_identity, answer["entities"])))

    def in_words(self, label: Annotation, sides: Sequence[str]) -> str:
        return ", ".join(f"{sides[0][start:end]} ({name})" for start, end, name in label.entities) or "no entity"

    def claims(self, sides: Sequence[str], answer: dict[str, Any]) -> list[Claim]:
        def claim(entity: dict[str, Any]) -> Claim:
            start, end, label = _identity(entity)
            tags = self._tags_by_label[label]

            def strengths(outcome: Outcome) -> dict[Hashable, float]:
                """That each of its words is in some entity of its label, wherever that begins and ends."""
                return {
                    place: log_odds(softmax(row)[tags].sum())
                    for window, logits in zip(outcome.windows, outcome.readings, strict=True)
                    for place, row in zip(window.places, logits, strict=True)
                    if start <= place[0] < end
                }

            return Claim(f"{entity['text']} is {label} ({entity['score']:.1%})", strengths, span=(0, start, end))

        return list(map(claim, answer["entities"]))

    @cached_property
    def _tags_by_label(self) -> dict[str, list[int]]:
        numbers: dict[str, list[int]] = {}
        for number, tag in enumerate(self.settings.labels):
            for entity in entities_of([tag], self._paths.bare):
                numbers.setdefault(entity.label, []).append(number)
        return numbers

    def error(self, example: Example, answer: dict[str, Any]) -> float:
        missed, spurious = _differences(example, answer)
        # The answer does not say how sure the model is that there is no entity.
        return max([entity["score"] for entity in spurious] + [0.5] * bool(missed), default=0)

    def evaluate(self, examples: Sequence[Example], ask: Ask) -> Report:
        rows, pairs = [], []
        for example, answer in zip(examples, self.answers(examples, ask), strict=True):
            truth, guess = (
                _comparable(label.entities, example) for label in (example.label, self.as_label(answer))
            )
            rows.append((truth, guess))
            true_at, guessed_at = ({entity[:2]: entity.label for entity in entities} for entities in (truth, guess))
            pairs += [
                (true_at.get(place, OUTSIDE), guessed_at.get(place, OUTSIDE)) for place in true_at | guessed_at
            ]
        overall, by_label = retrieval(rows)
        metrics = {name: overall[name] for name in ("precision", "recall", "f1")}
        finds_none = overall["support"] and not any(guess for _, guess in rows)
        counts = np.array([(len({*truth} & {*guess}), len({*guess}), len({*truth})) for truth, guess in rows])
        return {
            "metrics": metrics,
            "intervals": bootstrap(lambda drawn: overall_retrieval(counts[drawn]), len(rows)),
            "baseline": {"name": "no entities", "metrics": dict.fromkeys(metrics, 0.0)},
            "labels": by_label,
            "confusion": confusion(pairs),
            "warnings": ["The predictions are constant: the model finds no entity at all."] if finds_none else [],
        }


def _identity(entity: dict[str, Any]) -> Entity:
    return Entity(entity["start"], entity["end"], entity["label"])


def _comparable(entities: Iterable[Entity], example: Example) -> list[Entity]:
    """Where a file has words, they are the unit, as they are to conlleval and seqeval."""
    if not (starts := example.label.word_starts):
        return list(entities)
    return _on_words(entities, starts, _word_ends(example), Counter())


def _word_ends(example: Example) -> list[int]:
    return [*example.label.word_starts[1:], len(example.texts[0])]


def _differences(example: Example, answer: dict[str, Any]) -> tuple[list[Entity], list[dict[str, Any]]]:
    """The true entities that the answer lacks, and those of the answer that are not true."""
    starts, ends = example.label.word_starts, _word_ends(example)

    def key(entity: Entity) -> tuple[Entity, ...]:
        return tuple(_on_words([entity], starts, ends, Counter()) if starts else [entity])

    truths = {key(entity): entity for entity in example.label.entities}
    guesses = {key(_identity(entity)): entity for entity in answer["entities"]}
    missed = [entity for place, entity in truths.items() if place not in guesses]
    spurious = [entity for place, entity in guesses.items() if place not in truths]
    return missed, spurious


def _on_words(
    entities: Iterable[Entity], starts: Sequence[int], ends: Sequence[int], remarks: Counter[str]
) -> list[Entity]:
    """From characters to the words that they touch. Of two that overlap, the earlier or longer is kept."""
    kept: list[Entity] = []
    faults = set()
    for start, end, label in sorted(entities, key=lambda entity: (entity.start, -entity.end)):
        first, after = bisect_right(ends, start), bisect_left(starts, end)
        if first >= after:
            faults.add("annotated with an entity of invisible characters only, which is not trained on")
        elif kept and first < kept[-1].end:
            faults.add("annotated with overlapping entities, of which only the first is trained on")
        else:
            kept.append(Entity(first, after, label))
            if starts[first] < start or ends[after - 1] > end:
                faults.add("annotated with an entity whose boundary is inside a word, so it takes the whole word")
    remarks.update(sorted(faults))
    return kept
