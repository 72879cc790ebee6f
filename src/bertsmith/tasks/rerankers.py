"""Telling which models can rank documents for a query: cross-encoders, rerankers and sentence encoders."""

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.errors import InputError
from bertsmith.labels import as_boolean
from bertsmith.task_table import LabelKind, gives_embeddings


def logit_weights(settings: HeadSettings) -> list[float] | None:
    """Returns the weights that make one relevance logit of a cross-encoder's outputs. None for any other head."""
    if settings.layout.sides == 1 or not settings.spec.problem_type:
        return None
    if settings.spec.label is LabelKind.NUMBER:
        return [1.0]
    flags = [as_boolean(label.removeprefix("LABEL_")) for label in settings.labels]
    if settings.spec.label is not LabelKind.CLASS or flags not in ([False, True], [True, False]):
        return None
    return [1.0 if flag else -1.0 for flag in flags]


def has_label_column(settings: HeadSettings) -> bool:
    """Whether a head was fine-tuned on a column of labels, where the loss is on the mean of a row's windows."""
    return settings.layout.label is not None


def is_reranker(settings: HeadSettings) -> bool:
    """Whether a head was trained on queries and documents, or is a third-party one with one output.

    A third-party model with the labels 0 and 1 can rank too, but more often it classifies single texts.
    """
    takes_pairs = settings.layout.sides == 2 or settings.spec.label is LabelKind.NUMBER
    return takes_pairs and not has_label_column(settings) and logit_weights(settings) is not None


def is_cross_encoder(model: TrainedBert) -> bool:
    return model.own_head is not None and logit_weights(model.own_head.settings) is not None


def is_sentence_encoder(model: TrainedBert) -> bool:
    return model.own_head is not None and gives_embeddings(model.own_head.settings.task)


def refuse_reranker(model: TrainedBert) -> None:
    """Raises if a reranker is asked for embeddings. Those would be nearly equal for all texts."""
    if model.own_head and is_reranker(model.own_head.settings):
        raise InputError(
            f"{model.name} is a reranker: it scores pairs, and gives no usable embeddings. "
            "Embed with a sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2."
        )
