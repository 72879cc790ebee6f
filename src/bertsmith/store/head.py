"""A task's head: its settings, as we store them or as another's config implies them, and its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bertsmith.data.options import STANDARD_TASKS
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.nn.bert import Bert
from bertsmith.nn.config import MAX_POSITIONS
from bertsmith.nn.task_bert import TaskBert
from bertsmith.store.config import CONFIG_FILE, MODULES_FILE
from bertsmith.store.weights import standard_name, take_weights

MAX_LABELS = 20_000
_SEQUENCE = "BertForSequenceClassification"
_ARCHITECTURES = {
    **dict.fromkeys(("classify", "multilabel", "regress"), _SEQUENCE),
    "tag": "BertForTokenClassification",
    "qa": "BertForQuestionAnswering",
    "choice": "BertForMultipleChoice",
    "similarity": "BertModel",
}
_PROBLEM_TYPES = {
    "classify": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regress": "regression",
}
_OUTPUTS = {"regress": 1, "choice": 1, "qa": 2, "similarity": 0}


@dataclass(frozen=True)
class HeadSettings:
    """The defaults are those for a model that we did not train."""

    task: str  # the one of the seven whose files and head it has
    length: int  # of a window
    labels: Sequence[str] = ()
    frozen: bool = False
    layout: ColumnSchema = ColumnSchema()  # noqa: RUF009 (immutable)
    thresholds: Sequence[float] = ()  # multilabel
    by_character: bool = False  # tag
    opens_with_inside: bool = True  # tag: I- may open an entity, as in IOB1
    answer_length: int = 50  # qa, in tokens
    may_abstain: bool = True  # qa
    variant: str = ""  # the name of a task that extends that one

    @staticmethod
    def restore(stored: Any, model: str) -> "HeadSettings":
        try:
            settings = HeadSettings(**stored | {"layout": ColumnSchema(**stored["layout"])})
            check_choice("task", settings.task, STANDARD_TASKS)
            check_range("length", settings.length, 5, MAX_POSITIONS)
            check_range("answer_length", settings.answer_length, 1, MAX_POSITIONS)
            lists = {str: (*settings.labels, *settings.layout.texts), Real: settings.thresholds}
            if not all(isinstance(item, kind) for kind, items in lists.items() for item in items):
                raise TypeError
        except (InputError, KeyError, TypeError):
            raise InputError(
                f"The bertsmith.json of {model} has no proper settings for its head. Restore it."
            ) from None
        _check_label_count(len(settings.labels), model)
        return settings

    @property
    def name(self) -> str:
        return str(self.variant or self.task)

    @property
    def expected(self) -> ColumnSchema:
        """Of a file for this head."""
        return replace(self.layout, task=self.task)

    @property
    def stored_as(self) -> str:
        # `transformers` must not take a frozen model's head for one of its own.
        return "frozen_head.output" if self.frozen else "qa_outputs" if self.task == "qa" else "classifier"


@dataclass
class Head:
    settings: HeadSettings
    network: TaskBert

    @staticmethod
    def new(bert: Bert, settings: HeadSettings) -> "Head":
        outputs = _OUTPUTS.get(settings.task, len(settings.labels))
        pooled = settings.task not in ("tag", "qa", "similarity")
        return Head(settings, TaskBert(bert, outputs, pooled, settings.frozen))

    def tensors(self) -> dict[str, Tensor]:
        """By standard name. `transformers` has no pooler in its models for tags and answers."""
        return {
            self._stored_name(name): tensor
            for name, tensor in self.network.tensors().items()
            if not (self.settings.task in ("tag", "qa") and name.startswith("bert.pooler."))
        }

    def _stored_name(self, ours: str) -> str:
        return standard_name(ours).replace("classifier", self.settings.stored_as)

    def config(self) -> dict[str, Any]:
        """What `config.json` says of it."""
        task, labels = self.settings.task, ["value"] if self.settings.task == "regress" else self.settings.labels
        config: dict[str, Any] = {"architectures": ["BertModel" if self.settings.frozen else _ARCHITECTURES[task]]}
        if labels:
            config |= {"id2label": dict(enumerate(labels)), "label2id": {name: n for n, name in enumerate(labels)}}
        return config | ({"problem_type": _PROBLEM_TYPES[task]} if task in _PROBLEM_TYPES else {})


def _check_label_count(count: int, model: str) -> None:
    if count > MAX_LABELS:
        raise InputError(f"{model} has {count:,} labels, and the limit is {MAX_LABELS:,}.")


def read_head(bert: Bert, settings: HeadSettings, weights: dict[str, Tensor], model: str) -> Head | None:
    """None if the weights lack a part of it."""
    with torch.device("meta"):
        head = Head.new(bert, settings)
    own = torch.nn.ModuleDict({name: part for name, part in head.network.named_children() if name != "bert"})
    return None if take_weights(own, weights, model, head._stored_name) else head


def declared_head(files: ModelFiles, weights: dict[str, Tensor], length: int) -> HeadSettings | None:
    """Of a model that we did not train."""
    config = files.settings(CONFIG_FILE)
    declared, names = str(config.get("architectures")), config.get("id2label")
    names = names if isinstance(names, dict) else {}
    outputs = weights["classifier.bias"].numel() if "classifier.bias" in weights else 0
    _check_label_count(max(outputs, len(names)), files.name)
    task = next((task for task, name in _ARCHITECTURES.items() if name in declared and task != "similarity"), None)
    if task is None:
        return HeadSettings("similarity", length) if files.find(MODULES_FILE) else None
    if task in _OUTPUTS or "classifier.bias" not in weights:
        return HeadSettings(task, length)
    labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(outputs)]
    if task == "tag":
        return HeadSettings(task, length, labels)
    by_problem = {problem: task for task, problem in _PROBLEM_TYPES.items()}
    task = by_problem.get(str(config.get("problem_type")), "regress" if outputs == 1 else "classify")
    if task == "regress":
        return HeadSettings(task, length) if outputs == 1 else None
    return HeadSettings(task, length, labels)
