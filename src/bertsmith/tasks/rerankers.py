"""Which heads score a query with a document."""

from bertsmith.checkpoint.head import HeadSettings
from bertsmith.data.labels.values import is_flag, is_set
from bertsmith.task_table import LabelKind


def logit_weights(settings: HeadSettings) -> list[float] | None:
    """What makes one logit of relevance from a cross-encoder's outputs. None for any other head."""
    if settings.layout.sides == 1 or not settings.spec.problem_type:
        return None
    if settings.spec.label is LabelKind.NUMBER:
        return [1.0]
    flags = [label.removeprefix("LABEL_") for label in settings.labels]
    if settings.spec.label is not LabelKind.CLASS or not all(map(is_flag, flags)):
        return None
    weights = [1.0 if is_set(flag) else -1.0 for flag in flags]
    return weights if sorted(weights) == [-1, 1] else None


def learned_mean(settings: HeadSettings) -> bool:
    """Whether it was fine-tuned on a column of labels, where the loss is on the mean of a row's windows."""
    return settings.layout.label is not None


def is_reranker(settings: HeadSettings) -> bool:
    """Whether it was trained on queries and documents, or is a third-party model with one output.

    A third-party model with the labels 0 and 1 can rank too, but more often it classifies single texts.
    """
    takes_pairs = settings.layout.sides == 2 or settings.spec.label is LabelKind.NUMBER
    return takes_pairs and not learned_mean(settings) and logit_weights(settings) is not None
