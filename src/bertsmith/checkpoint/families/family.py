"""What defines a family of encoders: a reader for its config.json, and a table of its tensors' names."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertsmith.nn.config import Architecture

Config = Mapping[str, Any]
# The suffixes of the class names in `transformers`.
ENCODER = "Model"
MASKED_LM = "ForMaskedLM"
PRETRAINING = "ForPreTraining"
SEQUENCE = "ForSequenceClassification"
CHOICE = "ForMultipleChoice"
TOKENS = "ForTokenClassification"
QUESTIONS = "ForQuestionAnswering"

_LAYER_NUMBER = re.compile(r"(?<=\.blocks\.)\d+")


class Slice(NamedTuple):
    """One of the equal parts of a fused layer, such as the keys in ModernBERT's Wqkv."""

    name: str
    part: int
    parts: int


Names = Mapping[str, str | Slice]


def shape_entries(config: Architecture) -> Config:
    return {key: getattr(config, key) for key in ("vocab_size", "num_hidden_layers", "intermediate_size")}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    class_prefix: str  # of its classes in `transformers`
    read_config: Callable[[Config], Architecture]
    # From our name of a layer or an embedding table to its stored name. N stands for the number of a block.
    names: Names
    names_by_class: Mapping[str, Names] = field(default_factory=dict)  # overrides, by class suffix
    decoder: str  # the masked-word head's last layer, whose weight is tied to the token table
    classes_with_pooler: Collection[str]
    pretraining_class: str = MASKED_LM
    # The entries of config.json that training can change.
    write_config: Callable[[Architecture], Config] = shape_entries

    @property
    def prefix(self) -> str:
        """The prefix of the encoder's stored names, such as "bert"."""
        return self.naming(ENCODER).stored_name("bert.embeddings.tokens").partition(".")[0]

    def naming(self, class_suffix: str, head_names: Names | None = None) -> "Naming":
        """Returns the tensor names of one class. The family may override `head_names`, those of a task's head."""
        names = {**self.names, **(head_names or {}), **self.names_by_class.get(class_suffix, {})}
        return Naming(names, stores_pooler=class_suffix in self.classes_with_pooler)

    def normalize_names(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights with one spelling of each name, whichever program saved them."""
        naming = self.naming(ENCODER)
        tokens = naming.stored_name("bert.embeddings.tokens")
        prefix = self.prefix
        stored_names = (name if isinstance(name, str) else name.name for name in self.names.values())
        encoder_parts = {name.split(".")[1] for name in stored_names if name.startswith(f"{prefix}.")}

        result = {}
        for name, tensor in weights.items():
            if name.partition(".")[0] in encoder_parts:  # a checkpoint of the encoder alone
                name = f"{prefix}.{name}"
            name = re.sub(r"\.gamma$", ".weight", name)
            name = re.sub(r"\.beta$", ".bias", name)
            result[name] = tensor

        # A file keeps just one name of two tied tensors, and writers differ on which.
        for name, kind in ((tokens, "weight"), (naming.stored_name("masked_word.bias"), "bias")):
            if f"{self.decoder}.{kind}" in result:
                result.setdefault(name, result[f"{self.decoder}.{kind}"])
        return result

    def has_untied_decoder(self, weights: Mapping[str, Tensor]) -> bool:
        decoder = weights.get(f"{self.decoder}.weight")
        tokens = weights[self.naming(ENCODER).stored_name("bert.embeddings.tokens")]
        return decoder is not None and not torch.equal(decoder, tokens)


@dataclass(frozen=True)
class Naming:
    """The names of the tensors in one class of one family. A tensor that the table lacks keeps our name."""

    names: Names
    stores_pooler: bool = True

    def stored_name(self, ours: str) -> str:
        return self._locate(ours).name

    def take(self, weights: Mapping[str, Tensor], ours: str) -> Tensor | None:
        place = self._locate(ours)
        tensor = weights.get(place.name)
        if tensor is None or place.parts == 1 or tensor.ndim == 0:
            return tensor
        return tensor.tensor_split(place.parts)[place.part]

    def store(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        slices = defaultdict(list)
        for ours in sorted(tensors, key=self._locate):
            if self.stores_pooler or not ours.startswith("bert.pooler"):
                slices[self.stored_name(ours)].append(tensors[ours])
        return {name: torch.cat(parts) if len(parts) > 1 else parts[0] for name, parts in slices.items()}

    def _locate(self, ours: str) -> Slice:
        number = _LAYER_NUMBER.search(ours)
        general = _LAYER_NUMBER.sub("N", ours)
        layer, _, kind = general.rpartition(".")
        if general in self.names:
            place, suffix = self.names[general], ""
        elif layer in self.names:
            place, suffix = self.names[layer], f".{kind}"
        else:
            return Slice(ours, 0, 1)
        if isinstance(place, str):
            place = Slice(place, 0, 1)
        name = place.name.replace(".N.", f".{number[0]}.") if number else place.name
        return place._replace(name=name + suffix)
