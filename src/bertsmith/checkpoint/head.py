"""A task's head: its settings, as we store them or as another's config implies them, and its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from bertsmith.checkpoint.config import CONFIG_FILE, family_of
from bertsmith.checkpoint.families.family import ENCODER, Family, Naming
from bertsmith.checkpoint.weights import FROZEN_HEAD, take_weights
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import MODULES_FILE, ModelFiles
from bertsmith.labels import ColumnSchema
from bertsmith.nn.bert import Bert
from bertsmith.nn.config import MAX_POSITIONS, Architecture
from bertsmith.nn.task_bert import TaskBert
from bertsmith.task_table import TASKS, HeadKind, TaskSpec

# Storing a head that reads a sentence vector as a standard classifier, which reads [CLS] through its pooler.
#
# The stored model has one more block, which puts the sentence vector in the place of [CLS]:
#
# - Its queries and keys are zero, so it attends evenly to every token, and that is their mean. - The mean is half a
# million times as large as the residual that it is added to, so the residual is lost. - Its norms centre the sum
# and scale it to length 1. Its feed-forward network adds nothing.
#
# The pooler then works where its activation is a straight line. Every gain is a power of two, so reading undoes it
# exactly, and the large one is split between two places so that nothing overflows in fp16.
_SHRINKING = 1024  # of the encoder's output, which the added block's values undo
_GAIN = 512  # of their mean
# For each activation, the gain and the shift that take a unit vector to its straight part.
_STRAIGHT_PART = {"tanh": (1 / 256, 0), "relu": (8, 16), "gelu": (8, 16)}


def storable_pooling(config: Architecture, wanted: str) -> str:
    """The nearest to "mean" or "cls" that this family's classifier can be made to do. "" if it can do neither."""
    if config.norm_first or config.unbiased_norm or config.pooler_activation not in _STRAIGHT_PART:
        return ""
    # MPNet adds a bias by distance to the scores of every block, so none attends evenly.
    return "cls" if config.relative_buckets else wanted


def with_pooling_layer(tensors: Mapping[str, Tensor], config: Architecture, pooling: str) -> dict[str, Tensor]:
    """Both take and give tensors by our names."""
    stored = {name: tensor.cpu() for name, tensor in tensors.items()}
    last, added = _blocks(config.num_hidden_layers)
    for name in tensors:
        if name.startswith(last):
            stored[added + name.removeprefix(last)] = torch.zeros_like(stored[name])
    identity = torch.eye(config.hidden_size)
    stored[f"{added}attention_norm.weight"] += 1
    stored[f"{added}output_norm.weight"] += config.hidden_size**-0.5
    if pooling == "mean":
        for kind in ("weight", "bias"):
            stored[f"{last}output_norm.{kind}"] = stored[f"{last}output_norm.{kind}"] / _SHRINKING
        stored[f"{added}value.weight"] = identity * _SHRINKING
        stored[f"{added}attention_output.weight"] = identity * _GAIN

    gain, shift = _STRAIGHT_PART[config.pooler_activation]
    stored["bert.pooler.weight"] = identity * gain
    stored["bert.pooler.bias"] = torch.full((config.hidden_size,), float(shift))
    stored["head.weight"] = stored["head.weight"] / gain
    stored["head.bias"] = stored["head.bias"] - shift * stored["head.weight"].sum(1)
    return stored


def remove_pooling_layer(weights: dict[str, Tensor], naming: Naming, stored: Architecture, pooling: str) -> bool:
    """Undoes `with_pooling_layer`, in weights that have their stored names.

    False, with nothing changed, if another library has trained the block since. It is then a block like any other.
    """
    last, added = _blocks(stored.num_hidden_layers - 1)
    name = naming.stored_name
    gain, shift = _STRAIGHT_PART.get(stored.pooler_activation, (0, 0))
    pooler = weights.get(name("bert.pooler.weight"))
    if pooler is None or not torch.equal(pooler.float(), torch.eye(stored.hidden_size) * gain):
        return False
    needed = (f"{last}output_norm.weight", f"{last}output_norm.bias", f"{added}contract.weight")
    if any(name(ours) not in weights for ours in (*needed, "head.weight", "head.bias")):
        return False

    if pooling == "mean":
        for kind in ("weight", "bias"):
            weights[name(f"{last}output_norm.{kind}")] = weights[name(f"{last}output_norm.{kind}")] * _SHRINKING
    head_weight = weights[name("head.weight")].float()
    weights[name("head.bias")] = weights[name("head.bias")] + shift * head_weight.sum(-1)
    weights[name("head.weight")] = head_weight * gain
    # The rest of the block is never asked for.
    for ours in (f"{added}contract.weight", "bert.pooler.weight"):
        del weights[name(ours)]
    return True


def _blocks(layers: int) -> tuple[str, str]:
    """How the names start in the encoder's last block, and in the added one."""
    return f"bert.blocks.{layers - 1}.", f"bert.blocks.{layers}."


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
