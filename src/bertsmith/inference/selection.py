"""Which part of a prediction is given: nothing under `--min-score`, and only the `--top-k` best scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from numbers import Real
from typing import Any

from bertsmith.checkpoint.head import MAX_LABELS
from bertsmith.errors import InputError, check_range

# What is null when the best answer's score is too low.
_ANSWER_KEYS = ("label", "choice", "answer", "start", "end")


@dataclass(frozen=True)
class Selection:
    min_score: float | None = None
    top_k: int | None = None

    def __post_init__(self) -> None:
        score = self.min_score
        if score is not None and (isinstance(score, bool) or not isinstance(score, Real) or not 0 <= score <= 1):
            raise InputError(f"--min-score must be from 0 to 1, such as 0.8, not {repr(score)[:60]}.")
        if self.top_k is not None:
            check_range("--top-k", self.top_k, 1, MAX_LABELS)

    def __call__(self, sides: Sequence[str], result: dict[str, Any]) -> dict[str, Any]:
        if "reason" in result:
            return result
        if self.min_score is not None:
            result = _above(self.min_score, result)
        if self.top_k is not None:
            result = _best(self.top_k, sides, result)
        return result


def _above(min_score: float, result: dict[str, Any]) -> dict[str, Any]:
    match result:
        case {"labels": labels, "scores": scores}:
            return result | {"labels": [label for label in labels if scores[label] >= min_score]}
        case {"entities": entities}:
            return result | {"entities": [entity for entity in entities if entity["score"] >= min_score]}
        case {"score": score}:
            is_sure = score >= min_score
        case {"choice": _, "scores": scores}:
            is_sure = max(scores) >= min_score
        case _:
            raise InputError("--min-score is for the tasks classify, multilabel, choice, tag and qa.")
    return result if is_sure else result | {key: None for key in _ANSWER_KEYS if key in result}


def _best(top_k: int, sides: Sequence[str], result: dict[str, Any]) -> dict[str, Any]:
    match result:
        case {"scores": Mapping() as scores}:
            named = list(scores.items())
        case {"choice": _, "scores": scores}:
            by_text: dict[str, float] = {}  # a shorter list would lose their places
            for choice, score in zip(sides[1:], scores, strict=True):
                by_text.setdefault(choice, score)
            named = list(by_text.items())
        case _:
            raise InputError("--top-k is for the tasks classify, multilabel and choice.")
    best = dict(nlargest(top_k, named, lambda item: item[1]))
    if "labels" not in result:
        return result | {"scores": best}
    # Each label has its own threshold, so one that is given need not be among the best scores.
    labels = result["labels"][:top_k]
    others = [label for label in best if label not in labels][: top_k - len(labels)]
    kept = sorted([*labels, *others], key=lambda label: -scores[label])
    return result | {"labels": labels, "scores": {label: scores[label] for label in kept}}
