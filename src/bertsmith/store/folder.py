"""A whole model, to and from a standard Hugging Face folder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError, check_range
from bertsmith.nn.bert import MaskedWordHead, PretrainingBert
from bertsmith.nn.config import MAX_POSITIONS
from bertsmith.nn.layers import dense
from bertsmith.notes import warn
from bertsmith.runtime.hardware import CPU
from bertsmith.store.config import Pooling, read_config, read_pooling, write_config, write_pooling
from bertsmith.store.head import Head, HeadSettings, declared_head, read_head
from bertsmith.store.record import EXPORT, VOCABULARY, Record, read_record
from bertsmith.store.staging import finish_killed_save
from bertsmith.store.weights import has_own_decoder, read_weights, standard_name, take_weights, write_weights
from bertsmith.task_table import gives_embeddings
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary_files import read_vocabulary, write_vocabulary

MASKED_WORD, NEXT_SENTENCE = "masked_word", "next_sentence"
HEAD_NAMES = {MASKED_WORD: "masked-word head", NEXT_SENTENCE: "next-sentence head"}
# The parts that a checkpoint may lack, and the head that is useless without each.
_OPTIONAL_PARTS = {"masked_word": MASKED_WORD, "next_sentence": NEXT_SENTENCE, "bert.pooler": NEXT_SENTENCE}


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

    @property
    def own_head(self) -> Head | None:
        """The one that answers by default. A checkpoint with both kinds of head is a pre-trained model first."""
        return None if MASKED_WORD in self.heads else self.head

    def require(self, head: str) -> None:
        if head not in self.heads:
            raise InputError(
                f"{self.name} has no trained {HEAD_NAMES[head]}, so its answers would be random. "
                "Use another model, or train the head with `bertsmith pretrain --model`."
            )


def read_model(files: ModelFiles) -> tuple[TrainedBert, Record | None]:
    finish_killed_save(files.folder)
    record = read_record(files)
    if record and record.kind == VOCABULARY:
        raise InputError(f"{files.name} is a vocabulary, not a model. Train one with `bertsmith pretrain --vocab`.")
    if record and record.kind == EXPORT:
        raise InputError(f"{files.name} is an export, for ONNX Runtime. Give the model that it was made from.")
    config = read_config(files)
    tokenizer = Tokenizer(read_vocabulary(files))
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
            f"The weights of {files.name} take {size / 2**30:,.0f} GB, and this machine has "
            f"{CPU.memory / 2**30:.0f}. Use a smaller model, or a machine with more memory."
        )
    weights = read_weights(files)
    heads = _load_weights(network, weights, files)
    positions = config.max_position_embeddings
    if record:
        check_range(f"trained_positions of {files.name}", record.trained_positions, 3, MAX_POSITIONS)
        heads, positions = heads & set(map(str, record.trained_heads)), min(positions, record.trained_positions)
    elif isinstance(length := files.settings("tokenizer_config.json").get("model_max_length"), int) and length >= 3:
        # `save_pretrained` drops our record, and keeps this.
        positions = min(positions, length)
    sinusoidal, sentence_order = (record.sinusoidal, record.sentence_order) if record else (False, False)
    head, pooling = _load_head(network, weights, files, record, positions), cache(partial(read_pooling, files))
    return TrainedBert(
        files.name, network, tokenizer, frozenset(heads), positions, sinusoidal, head, pooling, sentence_order
    ), record


def _load_head(
    network: PretrainingBert, weights: dict[str, Tensor], files: ModelFiles, record: Record | None, positions: int
) -> Head | None:
    if record:
        stored = record.settings.get("head")
        settings = None if stored is None else HeadSettings.restore(stored, files.name)
    else:
        settings = declared_head(files, weights, positions)
    if settings is None:
        return None
    head = read_head(network.bert, settings, weights, files.name)
    if head and (standard_name("bert.pooler.weight") in weights or not head.network.pooled):
        return head
    warn(f"{files.name} is meant for the task {settings.task}, and its weights lack that head.")
    return None


def _load_weights(network: PretrainingBert, weights: dict[str, Tensor], files: ModelFiles) -> set[str]:
    """Returns the heads that were there whole. The others get starting weights."""
    missing = take_weights(network, weights, files.name)
    if needed := [name for name in missing if not name.startswith(tuple(_OPTIONAL_PARTS))]:
        others = f" and {len(needed) - 1} more" if len(needed) > 1 else ""
        raise InputError(
            f"{files.name} lacks the tensor {standard_name(needed[0])}{others}. Restore or download its weights."
        )
    if f"bert.encoder.layer.{len(network.bert.blocks)}.output.dense.weight" in weights:
        warn(f"{files.name} has more layers than the {len(network.bert.blocks)} of its config. They are left out.")
    lacking = {part for part in _OPTIONAL_PARTS if any(name.startswith(part) for name in missing)}
    if has_own_decoder(weights):
        warn(f"The masked-word head of {files.name} is not tied to its embeddings, as BERT's is. It is left out.")
        lacking.add("masked_word")
    with CPU.seeded(0):
        for part in sorted(lacking):
            network.set_submodule(part, _new_part(network, part))
    return HEAD_NAMES.keys() - {_OPTIONAL_PARTS[part] for part in lacking}


def _new_part(network: PretrainingBert, part: str) -> torch.nn.Module:
    if part == "masked_word":
        return MaskedWordHead(network.config)
    outputs, inputs = network.get_parameter(f"{part}.weight").shape
    return dense(inputs, outputs, network.config)


def write_model(folder: Path, model: TrainedBert) -> None:
    head, config = model.head, model.network.config
    whole = {standard_name(name): tensor for name, tensor in model.network.state_dict().items()}
    write_weights(folder, head.tensors() if head else whole)
    write_vocabulary(folder, model.tokenizer.vocabulary, model.positions)
    write_config(folder, config, head.config() if head else {})
    # Without its mix of layers, a frozen model would open there and give the vectors of the untrained one.
    if head and gives_embeddings(head.settings.task) and not head.settings.frozen:
        write_pooling(folder, replace(model.pooling(), max_length=head.settings.length), config.hidden_size)
