"""The task `tag`: the entities in a text. Each word is tagged at its first token, as in the BERT paper."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bertsmith import labels, results
from bertsmith.errors import InputError
from bertsmith.labels import OUTSIDE, Annotation, Dataset, Entity, Example
from bertsmith.notes import Counts, Event, option
from bertsmith.results import Evaluation, Prediction
from bertsmith.runtime.hardware import to_device
from bertsmith.tasks.metrics import Matches, Measure, bootstrap, confusion
from bertsmith.tasks.predictor import JoinedText, Steps, Window, run_steps, softmax
from bertsmith.tasks.tag_words import WordRules, join_words
from bertsmith.tasks.task import Floats, Task, TrainingDefaults, TrainingExample
from bertsmith.text.tokenizer import CountingTokenizer

_INVISIBLE = Event("invisible_entity", "{counted} had an entity of invisible characters, which is not trained on.")
_OVERLAP = Event("overlapping_entities", "{counted} had overlapping entities. Only the first is trained on.")
_INSIDE_WORD = Event(
    "entity_inside_word", "{counted} had an entity whose boundary is inside a word, so it takes the whole word."
)


class Tag(Task):
    keys = ("entities",)
    defaults = TrainingDefaults(best_metric="f1", probe_penalty=0.1, slow_embeddings=True)
    reads_ahead = False

    @staticmethod
    def normalize_labels(data: Dataset, known: Sequence[str]) -> Dataset:
        given = (entity.label for example in data.examples for entity in example.label.entities)
        known_types = [labels.split_tag(tag)[1] for tag in known if tag.upper() != OUTSIDE]
        spelling = labels.merge_label_variants(given, known_types, data.name)
        examples = []
        for texts, annotation in data.examples:
            entities = tuple(Entity(start, end, spelling[label]) for start, end, label in annotation.entities)
            examples.append(Example(texts, annotation._replace(entities=entities)))
        return replace(data, examples=examples)

    @staticmethod
    def head_settings(data: Dataset) -> dict[str, Any]:
        types = labels.in_order({entity.label for example in data.examples for entity in example.label.entities})
        if not types:
            raise InputError(f"{data.name} has no entities. Check {option('label_column')}.")
        return {
            "labels": labels.tag_set(types, data.scheme),
            "by_character": data.by_character,
            "opens_with_inside": False,
            "word_rules": asdict(WordRules.learn(data.examples)),
        }

    @staticmethod
    def classes(label: Annotation) -> Sequence[str]:
        return [entity.label for entity in label.entities]

    @cached_property
    def _scheme(self) -> str:
        return labels.scheme_of(self.settings.labels)

    @cached_property
    def _viterbi(self) -> "Viterbi":
        return Viterbi(self.settings.labels, self.settings.opens_with_inside)

    @cached_property
    def _rules(self) -> WordRules:
        try:
            rules = WordRules(**self.settings.word_rules)
            rules.may_start_entity(".")  # these two calls fail on a field of the wrong type
            rules.word_ranges("a-b")
        except TypeError:
            raise InputError(f"{self.model.name} has invalid word_rules in bertsmith.json. Restore it.") from None
        return rules

    def texts_to_check(self, texts: Sequence[str]) -> Sequence[str]:
        if self.settings.by_character and self.tokenizer.vocabulary.whitespace:
            return [" ".join(text) for text in texts]
        return texts

    def encode(self, texts: Sequence[str], tokenizer: CountingTokenizer, counts: Counts) -> list[Window]:
        if len(texts) != 1:
            raise InputError(f"{self.model.name} tags single texts. Give just one.")
        ids, words = self._words(texts[0], tokenizer)
        windows = JoinedText(self.tokenizer.template, [ids]).windows_for(words, self.settings.length, counts)
        return [window._replace(offsets=[words[first] for first in firsts]) for window, firsts in windows]

    def _words(self, text: str, tokenizer: CountingTokenizer) -> tuple[list[int], dict[int, tuple[int, int]]]:
        """Returns the text's token ids, and a map from each word's first token to the word's character offsets."""
        spaced = self.settings.by_character
        spans = tokenizer.spans(" ".join(text) if spaced else text)
        words: dict[int, tuple[int, int]] = {}
        first = 0
        is_ascii = text.isascii()
        for word in spans.words():
            start, end = word.start, word.end
            if spaced:
                start, end = start // 2, (end + 1) // 2
            # A stripped accent has no token, and still belongs to its letter.
            while not is_ascii and end < len(text) and unicodedata.category(text[end]) == "Mn":
                end += 1
            if words and start < words[first][1]:  # one character was normalised into two words
                start = words[first][0]
            else:
                first = word.first_token
            words[first] = (start, end)
        if self._rules.joins_words and not spaced:
            words = join_words(words, self._rules.word_ranges(text))
        return spans.ids, words

    def encode_label(self, windows: list[Window], label: Annotation, counts: Counts) -> list[TrainingExample]:
        """Each window is an example, whose target is the tag of each of its words."""
        starts = [start for window in windows for start, _ in window.offsets]
        ends = [end for window in windows for _, end in window.offsets]
        entities = _align_to_words(label.entities, starts, ends, counts)
        tags = iter(labels.tags_of(entities, len(starts), self._scheme))
        return [
            TrainingExample([window], np.array([self.label_ids[next(tags)] for _ in window.rows]), len(window.rows))
            for window in windows
        ]

    def prior(self, examples: Sequence[TrainingExample]) -> tuple[NDArray[Any], float]:
        tags = np.concatenate([example.target for example in examples])
        logs = np.log(np.bincount(tags, minlength=len(self.label_ids)) + 1)
        return logs - logs.mean(), 1

    def loss(self, outputs: Tensor, examples: Sequence[TrainingExample]) -> Tensor:
        tags = to_device(np.concatenate([example.target for example in examples]), outputs.device)
        return functional.cross_entropy(outputs, tags.long(), reduction="sum")

    def decode(self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]) -> Prediction:
        return run_steps(self.decode_in_steps(texts, windows, outputs))

    def decode_in_steps(
        self, texts: Sequence[str], windows: list[Window], outputs: list[Floats]
    ) -> Steps[Prediction]:
        """A long text or a large tag set takes seconds, so this pauses often."""
        if not windows:
            return {"entities": []}
        (text,) = texts
        path = yield from self._viterbi.best_path(np.concatenate(outputs))
        scores: list[float] = []
        for logits in outputs:
            tags = path[len(scores) : len(scores) + len(logits)]
            scores += softmax(logits)[np.arange(len(tags)), tags].tolist()
            yield []
        words = [word for window in windows for word in window.offsets]
        bare, names = self._viterbi.bare, self.settings.labels
        tags_every_word = bare == "S"  # as with parts of speech
        entities: list[results.Entity] = []
        for first, after, label in labels.entities_of([names[tag] for tag in path], bare):
            while first < after and not (tags_every_word or self._rules.may_start_entity(text[words[first][0]])):
                first += 1
            if first < after:
                start, end = words[first][0], words[after - 1][1]
                score = fmean(scores[first:after])
                entities.append(
                    results.Entity(text=text[start:end], label=label, start=start, end=end, score=score)
                )
            yield []
        return {"entities": entities}

    def to_label(self, prediction: Prediction) -> Annotation:
        return Annotation(tuple(Entity(e["start"], e["end"], e["label"]) for e in prediction["entities"] or ()))

    def describe(self, label: Annotation, texts: Sequence[str]) -> str:
        return ", ".join(f"{texts[0][start:end]} ({name})" for start, end, name in label.entities) or "no entity"

    def is_correct(self, example: Example, prediction: Prediction) -> bool:
        predicted = _scored_entities(self.to_label(prediction), example)
        return set(predicted) == set(_scored_entities(example.label, example))

    def measure(self, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Measure:
        truths = (_scored_entities(example.label, example) for example in examples)
        return Matches(truths, map(_scored_entities, map(self.to_label, predictions), examples)).precision_recall_f1

    def compute_metrics(self, examples: Sequence[Example], predictions: Iterable[Prediction]) -> Evaluation:
        truths, predicted, pairs = [], [], []
        for example, prediction in zip(examples, predictions, strict=True):
            truths.append(_scored_entities(example.label, example))
            predicted.append(_scored_entities(self.to_label(prediction), example))
            true_at = {(start, end): label for start, end, label in truths[-1]}
            predicted_at = {(start, end): label for start, end, label in predicted[-1]}
            pairs += [(true_at.get(at, OUTSIDE), predicted_at.get(at, OUTSIDE)) for at in true_at | predicted_at]
        matches = Matches(truths, predicted)
        overall = matches.precision_recall_f1(matches.all_rows)
        finds_none = any(truths) and not any(predicted)
        return {
            "metrics": overall,
            "intervals": bootstrap(matches.precision_recall_f1, len(truths)),
            "baseline": {"name": "no entities", "metrics": dict.fromkeys(overall, 0.0)},
            "labels": matches.by_label(),
            "confusion": confusion(pairs),
            "warnings": ["The predictions are constant: the model finds no entity at all."] if finds_none else [],
        }


def _scored_entities(annotation: Annotation, example: Example) -> Sequence[Entity]:
    """Where the example's file has words, entities are compared by word, as in conlleval and seqeval."""
    if not (starts := example.label.word_starts):
        return annotation.entities
    return _align_to_words(annotation.entities, starts, [*starts[1:], len(example.texts[0])], Counts())


def _align_to_words(
    entities: Iterable[Entity], starts: Sequence[int], ends: Sequence[int], counts: Counts
) -> list[Entity]:
    """Turns character offsets into word offsets. Of two entities that overlap, the earlier or longer is kept."""
    kept: list[Entity] = []
    events = set()
    for start, end, label in sorted(entities, key=lambda entity: (entity.start, -entity.end)):
        first, after = bisect_right(ends, start), bisect_left(starts, end)
        if first >= after:
            events.add(_INVISIBLE)
        elif kept and first < kept[-1].end:
            events.add(_OVERLAP)
        else:
            kept.append(Entity(first, after, label))
            if starts[first] < start or ends[after - 1] > end:
                events.add(_INSIDE_WORD)
    counts.update(sorted(events))
    return kept


class Viterbi:
    """Finds the likeliest sequence of tags among those that the tagging scheme allows."""

    def __init__(self, tags: Sequence[str], opens_with_inside: bool) -> None:
        self.bare = labels.bare_role(tags)
        roles, types = map(np.array, zip(*(labels.split_tag(tag, self.bare) for tag in tags), strict=True))
        marks_ends = "E" in roles
        is_open = np.isin(roles, ["B", "I"])
        continues = np.isin(roles, ["I", "E"])
        self._may_start = ~continues | (opens_with_inside and not marks_ends)
        self._may_end = ~(is_open & marks_ends)
        # Any tag that may end leads to any that may start. Only the few other transitions are listed, so that time
        # and memory grow with the number of tags and not with its square. Rows are padded with -1.
        open_tags = defaultdict(list)
        for tag in np.flatnonzero(is_open):
            open_tags[types[tag]].append(tag)
        self._predecessors = np.full((len(tags), max(map(len, open_tags.values()), default=0)), -1)
        for tag in np.flatnonzero(continues):
            self._predecessors[tag, : len(open_tags[types[tag]])] = open_tags[types[tag]]
        # As indices into the tags' totals, after which come the best total that may end, and minus infinity.
        self._sources = np.column_stack([np.where(self._may_start, len(tags), -1), self._predecessors])

    def _faults(self, path: NDArray[np.intp]) -> NDArray[np.intp]:
        """The words whose tag may not stand where it does."""
        before, after = path[:-1], path[1:]
        starts_anew = self._may_end[before] & self._may_start[after]
        continues = (self._predecessors[after] == before[:, None]).any(1)
        is_allowed = np.concatenate([self._may_start[path[:1]], starts_anew | continues])
        is_allowed[-1] &= self._may_end[path[-1]]
        return np.flatnonzero(~is_allowed)

    def best_path(self, logits: Floats) -> Steps[list[int]]:
        """From the logits [words, tags] to each word's tag.

        Each word's own best tag is nearly always allowed, so only stretches around the faults are searched, with
        their ends left free. If the parts then fit together, no allowed path is better. If not, they grow.
        """
        path = logits.argmax(1)
        is_searched = np.zeros(len(path), dtype=bool)
        reach = 2
        while len(faults := self._faults(path)):
            for fault in faults.tolist():
                is_searched[max(0, fault - reach) : fault + reach] = True
            edges = np.flatnonzero(np.diff(is_searched, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2).tolist():
                path[start:end] = yield from self._search(logits[start:end], start == 0, end == len(path))
            if is_searched.all():  # even if the tags allow no path at all
                break
            reach *= 4
        return path.tolist()

    def _search(self, logits: Floats, is_first: bool, is_last: bool) -> Steps[list[int]]:
        """The best allowed tags of a stretch, which may be the first or the last of its text."""
        tags = logits.shape[1]
        end_penalty = np.where(self._may_end, 0, -np.inf)
        totals = np.full(tags + 2, -np.inf)
        totals[:tags] = np.where(self._may_start | (not is_first), logits[0], -np.inf)
        pointers = []
        for row in logits[1:]:
            ending = totals[:tags] + end_penalty
            best_end = ending.argmax()
            totals[tags] = ending[best_end]
            arriving = totals[self._sources]
            # There are at most 20,000 tags, and a pointer for each of them at each word.
            pointers.append((best_end, arriving.argmax(1).astype(np.int16)))
            totals[:tags] = arriving.max(1) + row
            yield []
        path = [int((totals[:tags] + (end_penalty if is_last else 0)).argmax())]
        for best_end, choices in reversed(pointers):
            source = self._sources[path[-1], choices[path[-1]]]
            path.append(int(best_end if source == tags else source))
        return path[::-1]
