"""A task's head: its settings, as we store them or as another's config implies them, and its weights."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.disk.model_files import MODULES_FILE, ModelFiles
from bertsmith.errors import InputError, check_range
from bertsmith.nn.bert import Bert
from bertsmith.nn.config import MAX_POSITIONS
from bertsmith.nn.task_bert import TaskBert
from bertsmith.store.config import CONFIG_FILE, family_of
from bertsmith.store.families.family import ENCODER, Family, Naming
from bertsmith.store.pooling_layer import with_pooling_layer
from bertsmith.store.weights import FROZEN_HEAD, take_weights
from bertsmith.task_table import TASKS, HeadKind, TaskSpec

MAX_LABELS = 20_000


@dataclass(frozen=True)
class HeadSettings:
    """The defaults are those for a model that we did not train."""

    task: str  # its row in the task table
    length: int  # of a window
    labels: Sequence[str] = ()
    frozen: bool = False
    layout: ColumnSchema = ColumnSchema()  # noqa: RUF009 (immutable)
    thresholds: Sequence[float] = ()  # multilabel
    by_character: bool = False  # tag
    opens_with_inside: bool = True  # tag: I- may open an entity, as in IOB1
    word_rules: dict[str, Any] = field(default_factory=dict)  # tag: how raw text is split into words
    answer_length: int = 50  # qa, in tokens
    may_abstain: bool = True  # qa
    pooling: str = ""  # "mean" or "cls", for a head that reads that sentence vector and not the pooler
    label_type: str = "str"  # how `predict` gives a label back in Python

    @staticmethod
    def restore(stored: Any, model: str) -> "HeadSettings":
        try:
            settings = HeadSettings(**stored | {"layout": ColumnSchema(**stored["layout"])})
            if not isinstance(settings.task, str) or not isinstance(settings.word_rules, dict):
                raise TypeError
            if settings.pooling not in ("", "mean", "cls"):
                raise TypeError
            check_range("length", settings.length, 5, MAX_POSITIONS)
            check_range("answer_length", settings.answer_length, 1, MAX_POSITIONS)
            lists = {
                str: (*settings.labels, *settings.layout.texts, *settings.layout.label_names),
                Real: settings.thresholds,
            }
            if not all(isinstance(item, kind) for kind, items in lists.items() for item in items):
                raise TypeError
        except (InputError, KeyError, TypeError):
            raise InputError(
                f"The bertsmith.json of {model} has no proper settings for its head. Restore it."
            ) from None
        check_task_exists(settings.task)
        _check_label_count(len(settings.labels), model)
        return settings

    def stored(self) -> dict[str, Any]:
        rules = {name: rule for name, rule in self.word_rules.items() if name != "private_words"}
        return asdict(replace(self, word_rules=rules))

    @property
    def spec(self) -> TaskSpec:
        return TASKS[self.task]

    @property
    def expected(self) -> ColumnSchema:
        """Of a file for this head."""
        return replace(self.layout, task=self.task)

    @property
    def class_suffix(self) -> str:
        # `transformers` must not take a frozen model's head for one of its own.
        return ENCODER if self.frozen else self.spec.class_suffix

    def naming(self, family: Family) -> Naming:
        output_layer = "frozen_head.output" if self.frozen else self.spec.output_layer
        return family.naming(self.class_suffix, {**FROZEN_HEAD, "head": output_layer})


@dataclass
class Head:
    settings: HeadSettings
    network: TaskBert

    @staticmethod
    def new(bert: Bert, settings: HeadSettings) -> "Head":
        spec = settings.spec
        outputs = len(settings.labels) if spec.outputs is None else spec.outputs
        network = TaskBert(bert, outputs, spec.head is HeadKind.PER_TEXT, settings.frozen, settings.pooling)
        if spec.extra_module:
            network.add_module("extra", resolve_name(spec.extra_module)(bert.config))
        return Head(settings, network)

    @property
    def family(self) -> Family:
        return family_of(self.network.config)

    def tensors(self) -> dict[str, Tensor]:
        """By the names of its class in `transformers`."""
        tensors = self.network.tensors()
        if self.settings.pooling:
            tensors = with_pooling_layer(tensors, self.network.config, self.settings.pooling)
        return self.settings.naming(self.family).store(tensors)

    def config(self) -> dict[str, Any]:
        """What `config.json` says of it."""
        spec = self.settings.spec
        config: dict[str, Any] = {"architectures": [self.family.class_prefix + self.settings.class_suffix]}
        if labels := spec.output_labels or self.settings.labels:
            config["id2label"] = dict(enumerate(labels))
            config["label2id"] = {name: index for index, name in enumerate(labels)}
        if spec.problem_type:
            config["problem_type"] = spec.problem_type
        return config


def check_task_exists(name: str) -> None:
    if name not in TASKS:
        raise InputError(f"The model is for the task {name}, which this release of bertsmith lacks.")


def _check_label_count(count: int, model: str) -> None:
    if count > MAX_LABELS:
        raise InputError(f"{model} has {count:,} labels, and the limit is {MAX_LABELS:,}.")


def read_head(bert: Bert, settings: HeadSettings, weights: dict[str, Tensor], model: str) -> Head | None:
    """None if the weights lack a part of it."""
    with torch.device("meta"):
        head = Head.new(bert, settings)
    own = torch.nn.ModuleDict({name: part for name, part in head.network.named_children() if name != "bert"})
    return None if take_weights(own, weights, settings.naming(head.family), model) else head


def declared_head(
    files: ModelFiles, family: Family, weights: dict[str, Tensor], length: int
) -> HeadSettings | None:
    """The head that a third-party model's config declares."""
    config = files.settings(CONFIG_FILE)
    declared, names = str(config.get("architectures")), config.get("id2label")
    names = names if isinstance(names, dict) else {}
    _check_label_count(len(names), files.name)
    matches = [
        task
        for task, spec in TASKS.items()
        if spec.head is not HeadKind.EMBEDDING and spec.class_suffix in declared
    ]
    if not matches:
        return HeadSettings("similarity", length) if files.root.find(MODULES_FILE) else None
    task = matches[0]
    output_bias = HeadSettings(task, length).naming(family).take(weights, "head.bias")
    if TASKS[task].outputs is not None or output_bias is None:
        return HeadSettings(task, length)
    outputs = output_bias.numel()
    _check_label_count(outputs, files.name)
    if TASKS[task].problem_type:
        # Several tasks share this class. With no `problem_type`, one output means a regression.
        named = [match for match in matches if TASKS[match].problem_type == str(config.get("problem_type"))]
        task = named[0] if named else "regress" if outputs == 1 else "classify"
    if TASKS[task].outputs is not None:
        return HeadSettings(task, length) if outputs == TASKS[task].outputs else None
    labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(outputs)]
    return HeadSettings(task, length, labels)
