"""A whole model, to and from a standard Hugging Face folder."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bertsmith.checkpoint.config import family_of, read_config, write_config
from bertsmith.checkpoint.families.family import ENCODER, Family, Naming
from bertsmith.checkpoint.head import Head, HeadSettings, declared_head, read_head, remove_pooling_layer
from bertsmith.checkpoint.pooling import Pooling, read_pooling, write_model_settings, write_pooling
from bertsmith.checkpoint.record import EXPORT, VOCABULARY, Record, read_record
from bertsmith.checkpoint.sbert import (
    CrossEncoder,
    can_be_cross_encoder,
    declared_length,
    read_cross_encoder,
    with_declared_casing,
    write_cross_encoder,
)
from bertsmith.checkpoint.staging import finish_killed_save
from bertsmith.checkpoint.weights import read_weights, take_weights, write_weights
from bertsmith.errors import InputError, check_range
from bertsmith.files.model_files import ModelFiles
from bertsmith.nn.bert import MaskedWordHead, PretrainingBert
from bertsmith.nn.config import MAX_POSITIONS, Architecture
from bertsmith.nn.layers import dense, layer_norm
from bertsmith.notes import counted, warn
from bertsmith.runtime.hardware import CPU
from bertsmith.task_table import gives_embeddings
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary_files import read_vocabulary, write_vocabulary

# Refusing a model folder whose answers depend on something that we would leave unused.
_HARMLESS = re.compile(
    r"""
    \.(position_ids|token_type_ids|inv_freq)$                  # constants that some releases saved
    | ^(cls\.(predictions|seq_relationship)|lm_head)\.         # pre-training heads, of any family
    | ^(discriminator_predictions|fit_denses?)\.               # those of ELECTRA and TinyBERT
    | ^electra\.embeddings_project\.                           # of no use where embeddings are as wide as blocks
    | ^(loss\w*|criterion)\.|^(class_weights?|pos_weight)$     # a loss's weights
    """,
    re.VERBOSE,
)
MERGE_ADAPTER = "Merge it into the weights, with merge_and_unload() of peft, and save the result in a new folder."


def refuse_adapter(files: ModelFiles) -> None:
    if any((folder / "adapter_config.json").is_file() for folder in (files.folder, files.folder / files.subfolder)):
        raise InputError(
            f"{files.name} has an adapter, such as LoRA, in adapter_config.json, and bertsmith applies none. "
            f"{MERGE_ADAPTER} If it is merged already, remove that file."
        )


def unused_tensors(stored: Iterable[str], used: Collection[str]) -> list[str]:
    """The names of those that may change an answer."""
    return sorted(name for name in stored if name not in used and not _HARMLESS.search(name))


def listed(names: Sequence[str]) -> str:
    return f"{counted(len(names), 'tensor')}, such as {names[0][:100]}"


def check_vocabulary_size(name: str, tokens: int, table: Tensor, config: Architecture, is_json: bool) -> None:
    """Refuses a vocabulary that lacks tokens whose embeddings were trained.

    `is_json` says that it comes from a file that would not parse if it had been cut short.
    """
    rows, width = table.shape
    # Tables are padded to a multiple of a power of two, or by a few rows.
    multiple = min(rows & -rows, max(128, rows // 25))
    if rows - tokens < max(multiple, 16, rows // 400):
        return
    # The rows of tokens that never occurred stay close together.
    untrained = 0.7 * _distances(table[:tokens]).median().item()
    if is_json:
        untrained = max(untrained, 1.5 * config.initializer_range * width**0.5)
    if _distances(table[tokens:]).max() > untrained:
        raise InputError(
            f"{name} has {rows:,} embedding rows and only {tokens:,} tokens in its vocabulary, which is cut short "
            "or is another model's. Restore the vocabulary that it was trained with."
        )


@torch.no_grad()
def _distances(rows: Tensor) -> Tensor:
    """Of each row from their mean."""
    return (rows - rows.mean(0)).norm(dim=1)


MASKED_WORD, NEXT_SENTENCE = "masked_word", "next_sentence"
HEAD_NAMES = {MASKED_WORD: "masked-word head", NEXT_SENTENCE: "next-sentence head"}
# The parts that a checkpoint may lack, and the head that is useless without each.
_OPTIONAL_PARTS = {
    "masked_word": MASKED_WORD,
    "next_sentence": NEXT_SENTENCE,
    "bert.pooler": NEXT_SENTENCE,
    "bert.pooler_norm": NEXT_SENTENCE,
}


@dataclass(frozen=True)
class TrainedBert:
    """A network with its tokenizer, and which parts of it have learned anything."""

    name: str
    network: PretrainingBert
    tokenizer: Tokenizer
    heads: frozenset[str] = frozenset()
    positions: int = 0
    sinusoidal: bool = False
    head: Head | None = None  # a task's, on the same encoder
    pooling: Callable[[], Pooling] = Pooling  # read on demand, as only embeddings need one that we can run
    sentence_order: bool = False  # the next-sentence head tells a pair from the same pair swapped
    cross_encoder: CrossEncoder = field(default_factory=CrossEncoder)
    continued_positions: bool = False  # those past `positions` carry on the pattern of the trained ones
    tokens_from_scratch: int | None = None  # all that it has trained on, where that is known

    @property
    def own_head(self) -> Head | None:
        """The one that answers by default. A checkpoint with both kinds of head is a pre-trained model first."""
        return None if MASKED_WORD in self.heads else self.head

    def require(self, head: str) -> None:
        config = self.network.config
        if head == NEXT_SENTENCE and not config.has_next_sentence:
            raise InputError(
                f"{self.name} is a {config.family} model, which has no {HEAD_NAMES[head]}. "
                "Put a [MASK] in the pair, or compare its texts with --task similarity."
            )
        if head not in self.heads:
            raise InputError(
                f"{self.name} has no trained {HEAD_NAMES[head]}, so its answers would be random. "
                "Use another model, or train the head with `bertsmith pretrain --model`."
            )


def read_model(files: ModelFiles, to_train: bool = False) -> tuple[TrainedBert, Record | None]:
    """A head that we cannot run is refused. With `to_train` it is left out, as training can start a new one."""
    finish_killed_save(files.folder)
    refuse_adapter(files)
    record = read_record(files)
    if record and record.kind == VOCABULARY:
        raise InputError(f"{files.name} is a vocabulary, not a model. Train one with `bertsmith pretrain --vocab`.")
    if record and record.kind == EXPORT:
        raise InputError(f"{files.name} is an export, for ONNX Runtime. Give the model that it was made from.")
    config = read_config(files)
    tokenizer = Tokenizer(with_declared_casing(read_vocabulary(files), files))
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"{files.name} has {len(tokenizer):,} tokens in its vocabulary and only {config.vocab_size:,} "
            "embedding rows. Restore the vocabulary that it was trained with."
        )
    with torch.device("meta"):
        network = PretrainingBert(config)
    # Linux would grant the memory, and then kill the process without a word.
    if CPU.memory and (size := sum(tensor.nbytes for tensor in network.parameters())) > CPU.memory:
        raise InputError(
            f"The weights of {files.name} take {size / 2**30:,.1f} GB, and this machine has "
            f"{CPU.memory / 2**30:.1f}. Use a smaller model, or a machine with more memory."
        )
    family = family_of(config)
    weights = read_weights(files, family)
    positions = _trained_positions(files, config, record)
    settings = _head_settings(files, family, weights, record, positions)
    naming = settings.naming(family) if settings else family.naming(family.pretraining_class)
    unused = _unused_outside_encoder(network, settings, weights, naming, files.name)
    if settings and settings.pooling:
        if remove_pooling_layer(weights, naming, config, settings.pooling):
            config = replace(config, num_hidden_layers=config.num_hidden_layers - 1)
            with torch.device("meta"):
                network = PretrainingBert(config)
        else:
            settings = replace(settings, pooling="")
    lacking = _load_weights(network, weights, naming, files)
    is_json = tokenizer.vocabulary.pipeline is not None or files.find("tokenizer.json") is not None
    check_vocabulary_size(files.name, len(tokenizer), network.bert.embeddings.tokens, config, is_json)
    if unused:
        fault = f"{files.name} has a head that bertsmith cannot run or its config does not name: {listed(unused)}."
        if not to_train:
            raise InputError(f"{fault} To train a new head on its encoder, use `bertsmith finetune --model`.")
        warn(f"{fault} Training starts from its encoder alone.")
        settings = None

    heads = HEAD_NAMES.keys() - {_OPTIONAL_PARTS[part] for part in lacking}
    if not config.has_next_sentence:
        heads.discard(NEXT_SENTENCE)
    if record:
        heads &= set(map(str, record.trained_heads))
    head = read_head(network.bert, settings, weights, files.name) if settings else None
    if settings and (head is None or (head.network.uses_pooler and "bert.pooler" in lacking)):
        warn(f"{files.name} is meant for the task {settings.task}, and its weights lack that head.")
        head = None

    model = TrainedBert(
        files.name,
        network,
        tokenizer,
        heads=frozenset(heads),
        positions=positions,
        sinusoidal=record.sinusoidal if record else False,
        head=head,
        pooling=cache(partial(read_pooling, files, config.hidden_size)),
        sentence_order=record.sentence_order if record else False,
        continued_positions=record.continued_positions if record else False,
        tokens_from_scratch=record.tokens_from_scratch if record else None,
    )
    if head and can_be_cross_encoder(head.settings.task):
        model = replace(model, cross_encoder=read_cross_encoder(files, head.settings.task))
    return model, record


def _trained_positions(files: ModelFiles, config: Architecture, record: Record | None) -> int:
    if record:
        check_range(f"trained_positions of {files.name}", record.trained_positions, 3, MAX_POSITIONS)
        return min(config.max_position_embeddings, record.trained_positions)
    # `save_pretrained` drops our record, and keeps this.
    length = files.settings("tokenizer_config.json").get("model_max_length")
    if isinstance(length, int) and length >= 3:
        if length < config.max_position_embeddings:
            length = max(length, declared_length(files) or 0)  # sentence-transformers lets its own overrule it
        return min(config.max_position_embeddings, length)
    return config.max_position_embeddings


def _head_settings(
    files: ModelFiles, family: Family, weights: dict[str, Tensor], record: Record | None, positions: int
) -> HeadSettings | None:
    if record is None:
        return declared_head(files, family, weights, positions)
    stored = record.settings.get("head")
    return None if stored is None else HeadSettings.restore(stored, files.name)


def _unused_outside_encoder(
    network: PretrainingBert, settings: HeadSettings | None, weights: dict[str, Tensor], naming: Naming, name: str
) -> list[str]:
    """The stored tensors that we do not read. One inside the encoder changes every output, so it is refused."""
    family = family_of(network.config)
    ours = list(network.state_dict())
    used = {f"{family.decoder}.weight", f"{family.decoder}.bias", *map(family.naming(ENCODER).stored_name, ours)}
    if settings:
        with torch.device("meta"):
            used.update(map(naming.stored_name, Head.new(network.bert, settings).network.state_dict()))
    unused = unused_tensors(weights, used)

    layers = network.config.num_hidden_layers
    if naming.stored_name(f"bert.blocks.{layers}.contract.weight") in unused:
        raise InputError(
            f"{name} has more layers in its weights than the {layers} of its config. "
            "Restore the config that was saved with them."
        )
    if inside := [tensor for tensor in unused if tensor.startswith(f"{family.prefix}.")]:
        remedy = MERGE_ADAPTER if any(".lora_" in tensor for tensor in inside) else "Use another model."
        raise InputError(
            f"The encoder of {name} has an adapter or another part that bertsmith does not run: {listed(inside)}. "
            f"{remedy}"
        )
    return unused


def _load_weights(
    network: PretrainingBert, weights: dict[str, Tensor], naming: Naming, files: ModelFiles
) -> set[str]:
    """Returns the optional parts that were not there whole. They get starting weights."""
    missing = take_weights(network, weights, naming, files.name)
    if needed := [name for name in missing if not _optional_part(name)]:
        others = f" and {len(needed) - 1} more" if len(needed) > 1 else ""
        raise InputError(
            f"{files.name} lacks the tensor {naming.stored_name(needed[0])}{others}. "
            "Restore or download its weights."
        )
    lacking = set(filter(None, map(_optional_part, missing)))
    if family_of(network.config).has_untied_decoder(weights):
        warn(f"The masked-word head of {files.name} is not tied to its embeddings, as BERT's is. It is left out.")
        lacking.add("masked_word")
    with CPU.seeded(0):
        for part in sorted(lacking):
            network.set_submodule(part, _new_part(network.config, part))
    return lacking


def _optional_part(parameter: str) -> str | None:
    return next((part for part in _OPTIONAL_PARTS if parameter.startswith(f"{part}.")), None)


def _new_part(config: Architecture, part: str) -> torch.nn.Module:
    hidden = config.hidden_size
    if part == "masked_word":
        return MaskedWordHead(config)
    if part == "next_sentence":
        return dense(hidden, 2, config)
    if part == "bert.pooler":
        return dense(hidden, hidden, config, config.head_bias)
    return layer_norm(hidden, config)


def write_model(folder: Path, model: TrainedBert) -> None:
    head, config = model.head, model.network.config
    family = family_of(config)
    if head:
        write_weights(folder, head.tensors())
    else:
        write_weights(folder, family.naming(family.pretraining_class).store(model.network.state_dict()))
    write_vocabulary(folder, model.tokenizer.vocabulary, model.positions)
    stored_layers = config.num_hidden_layers + bool(head and head.settings.pooling)
    write_config(folder, replace(config, num_hidden_layers=stored_layers), config_of_head(model, head))
    if head is None:
        return
    # Without its mix of layers, a frozen model would open there and give the outputs of the untrained one.
    with_modules = not head.settings.frozen
    if not gives_embeddings(head.settings.task):
        write_cross_encoder(folder, model.cross_encoder, with_modules)
    elif with_modules:
        write_pooling(folder, replace(model.pooling(), max_length=head.settings.length), config.hidden_size)
    elif model.pooling().prompts:
        write_model_settings(folder, model.pooling())


def config_of_head(model: TrainedBert, head: Head | None) -> dict[str, Any]:
    return head.config() | model.cross_encoder.config() if head else {}
