"""A task's head: its settings, from our record or from a third-party config, and its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from bertsmith.checkpoint.families import FAMILIES
from bertsmith.checkpoint.families.family import ENCODER, Family, Naming
from bertsmith.checkpoint.record import Record
from bertsmith.checkpoint.weights import FROZEN_HEAD, load_tensors
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import CONFIG_FILE, MODULES_FILE
from bertsmith.labels import ColumnSchema
from bertsmith.nn.bert import Bert
from bertsmith.nn.config import MAX_POSITIONS, Architecture
from bertsmith.nn.pruned import with_zeros
from bertsmith.nn.task_bert import TaskBert
from bertsmith.notes import warn
from bertsmith.task_table import TASKS, HeadKind, TaskSpec

MAX_LABELS = 20_000


@dataclass(frozen=True)
class HeadSettings:
    """What bertsmith.json stores about a head. The defaults are for a model that we did not train."""

    task: str  # its key in the task table
    length: int  # of a window, in tokens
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
    label_type: str = "str"  # how `predict` returns a label in Python

    @staticmethod
    def restore(stored: Any, model: str) -> "HeadSettings":
        try:
            settings = HeadSettings(**stored | {"layout": ColumnSchema(**stored["layout"])})
            check_range("length", settings.length, 5, MAX_POSITIONS)
            check_range("answer_length", settings.answer_length, 1, MAX_POSITIONS)
            layout = settings.layout
            strings = (settings.task, *settings.labels, *layout.texts, *layout.label_names, *(layout.missing or ()))
            if not (
                all(isinstance(string, str) for string in strings)
                and all(isinstance(threshold, Real) for threshold in settings.thresholds)
                and isinstance(settings.word_rules, dict)
                and settings.pooling in ("", "mean", "cls")
            ):
                raise TypeError
        except (InputError, KeyError, TypeError):
            raise InputError(f"The bertsmith.json of {model} has invalid head settings. Restore it.") from None
        if settings.task not in TASKS:
            raise InputError(f"The model is for the task {settings.task}, which this release of bertsmith lacks.")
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
        """The columns that a file for this head is expected to have."""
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
    """A head's settings, and its network, which includes the encoder."""

    settings: HeadSettings
    network: TaskBert

    @staticmethod
    def new(bert: Bert, settings: HeadSettings) -> "Head":
        spec = settings.spec
        outputs = len(settings.labels) if spec.outputs is None else spec.outputs
        network = TaskBert(bert, outputs, spec.head is HeadKind.PER_TEXT, settings.frozen, settings.pooling)
        return Head(settings, network)

    @staticmethod
    def empty(bert: Bert, settings: HeadSettings) -> "Head":
        """Returns a head whose own layers are on the meta device."""
        with torch.device("meta"):
            return Head.new(bert, settings)

    @property
    def naming(self) -> Naming:
        return self.settings.naming(FAMILIES[self.network.config.family])

    def stored_names(self) -> set[str]:
        return set(map(self.naming.stored_name, self.network.state_dict()))

    def tensors(self) -> dict[str, Tensor]:
        """Returns the tensors to save, named as in the head's class in `transformers`."""
        tensors = with_zeros(self.network.tensors(), self.network.config)
        if self.settings.pooling:
            tensors = add_pooling_layer(tensors, self.network.config, self.settings.pooling)
        return self.naming.store(tensors)

    def config(self) -> dict[str, Any]:
        """Returns the head's entries in config.json."""
        spec, family = self.settings.spec, FAMILIES[self.network.config.family]
        config: dict[str, Any] = {"architectures": [family.class_prefix + self.settings.class_suffix]}
        labels = spec.output_labels or self.settings.labels
        if not labels and spec.pipeline == "text-classification":  # `transformers` counts the outputs by these
            labels = [f"LABEL_{index}" for index in range(spec.outputs or 0)]
        if labels:
            config["id2label"] = dict(enumerate(labels))
            config["label2id"] = {name: index for index, name in enumerate(labels)}
        if spec.problem_type:
            config["problem_type"] = spec.problem_type
        return config


def read_head(
    bert: Bert, settings: HeadSettings, weights: dict[str, Tensor], model: str, has_pooler: bool
) -> Head | None:
    """Returns None, with a warning, if the weights lack a part of the head."""
    head = Head.empty(bert, settings)
    own = torch.nn.ModuleDict({name: part for name, part in head.network.named_children() if name != "bert"})
    missing = load_tensors(own, weights, head.naming, model)
    if missing or (head.network.uses_pooler and not has_pooler):
        warn(f"{model} is meant for the task {settings.task}, and its weights lack that head.")
        return None
    return head


def read_head_settings(
    files: ModelFiles, record: Record | None, family: Family, weights: dict[str, Tensor], length: int
) -> HeadSettings | None:
    """Returns the settings in our record, or else those that a third-party model's config implies."""
    if record:
        stored = record.settings.get("head")
        return None if stored is None else HeadSettings.restore(stored, files.name)

    config = files.settings(CONFIG_FILE)
    classes = str(config.get("architectures"))
    names = config["id2label"] if isinstance(config.get("id2label"), dict) else {}
    _check_label_count(len(names), files.name)
    tasks = [task for task, spec in TASKS.items() if spec.class_suffix != ENCODER and spec.class_suffix in classes]
    if not tasks:
        return HeadSettings("similarity", length) if files.root.find(MODULES_FILE) else None
    task = tasks[0]
    output_bias = HeadSettings(task, length).naming(family).take(weights, "head.bias")
    if TASKS[task].outputs is not None or output_bias is None:
        return HeadSettings(task, length)
    outputs = output_bias.numel()
    _check_label_count(outputs, files.name)
    if TASKS[task].problem_type:
        # Several tasks share this class. With no `problem_type`, one output means a regression.
        named = [match for match in tasks if TASKS[match].problem_type == str(config.get("problem_type"))]
        task = named[0] if named else "regress" if outputs == 1 else "classify"
    if TASKS[task].outputs is not None:
        return HeadSettings(task, length) if outputs == TASKS[task].outputs else None
    labels = [str(names.get(str(index), f"LABEL_{index}")) for index in range(outputs)]
    return HeadSettings(task, length, labels)


def _check_label_count(count: int, model: str) -> None:
    if count > MAX_LABELS:
        raise InputError(f"{model} has {count:,} labels, and the limit is {MAX_LABELS:,}.")


_SHRINK = 1024  # divides the encoder's output, and the added block's values undo it
_GAIN = 512  # multiplies the mean of those values
# For each activation, the gain and the shift that take a unit vector to where the activation is linear.
_LINEAR_RANGE = {"tanh": (1 / 256, 0), "relu": (8, 16), "gelu": (8, 16)}


def storable_pooling(config: Architecture, wanted: str) -> str:
    """Returns the pooling nearest to `wanted` that `add_pooling_layer` can store for this family, or else ""."""
    if config.norm_first or config.unbiased_norm or config.pooler_activation not in _LINEAR_RANGE:
        return ""
    # MPNet adds a bias by distance to the scores of every block, so no block attends evenly.
    return "cls" if config.relative_buckets else wanted


def add_pooling_layer(tensors: Mapping[str, Tensor], config: Architecture, pooling: str) -> dict[str, Tensor]:
    """Turns a head that reads a sentence vector into a standard classifier, which reads [CLS] through its pooler.

    The result, by our names, has one more block, which puts the sentence vector in the place of [CLS]:

    - Its queries and keys are zero, so it attends evenly to every token, which gives their mean.
    - The mean is half a million times as large as the residual that it is added to, so the residual is lost.
    - Its norms centre the sum and scale it to length 1. Its feed-forward network adds nothing.

    The pooler then works where its activation is linear. Every gain is a power of two, so reading undoes it
    exactly, and the large one is split between two places so that nothing overflows in fp16.
    """
    stored = {name: tensor.cpu() for name, tensor in tensors.items()}
    last, added = f"bert.blocks.{config.num_hidden_layers - 1}.", f"bert.blocks.{config.num_hidden_layers}."
    for name in tensors:
        if name.startswith(last):
            stored[added + name.removeprefix(last)] = torch.zeros_like(stored[name])
    identity = torch.eye(config.hidden_size)
    stored[f"{added}attention_norm.weight"] += 1
    stored[f"{added}output_norm.weight"] += config.hidden_size**-0.5
    if pooling == "mean":
        for name in (f"{last}output_norm.weight", f"{last}output_norm.bias"):
            stored[name] = stored[name] / _SHRINK
        stored[f"{added}value.weight"] = identity * _SHRINK
        stored[f"{added}attention_output.weight"] = identity * _GAIN

    gain, shift = _LINEAR_RANGE[config.pooler_activation]
    stored["bert.pooler.weight"] = identity * gain
    stored["bert.pooler.bias"] = torch.full((config.hidden_size,), float(shift))
    stored["head.weight"] = stored["head.weight"] / gain
    stored["head.bias"] = stored["head.bias"] - shift * stored["head.weight"].sum(1)
    return stored


def remove_pooling_layer(weights: dict[str, Tensor], naming: Naming, stored: Architecture, pooling: str) -> bool:
    """Undoes `add_pooling_layer` in weights that have their stored names. The added block is just left unread.

    Returns False, with nothing changed, if another library has trained the block since. It is then a normal block.
    """
    last_norm = f"bert.blocks.{stored.num_hidden_layers - 2}.output_norm"
    ours = ("bert.pooler.weight", "head.weight", "head.bias", f"{last_norm}.weight", f"{last_norm}.bias")
    pooler, head_weight, head_bias, *norm = names = [naming.stored_name(name) for name in ours]
    gain, shift = _LINEAR_RANGE.get(stored.pooler_activation, (0, 0))
    if any(name not in weights for name in names):
        return False
    if not torch.equal(weights[pooler].float(), torch.eye(stored.hidden_size) * gain):
        return False

    if pooling == "mean":
        for name in norm:
            weights[name] = weights[name] * _SHRINK
    weights[head_bias] = weights[head_bias] + shift * weights[head_weight].float().sum(-1)
    weights[head_weight] = weights[head_weight].float() * gain
    del weights[pooler]
    return True
