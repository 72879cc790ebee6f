"""`convert`: from a checkpoint of Google's TensorFlow code or of BERT-pytorch to a model folder."""

import os
from pathlib import Path

from torch import Tensor

from bertsmith.checkpoint import weights
from bertsmith.checkpoint.families import FAMILIES
from bertsmith.checkpoint.families.family import PRETRAINING
from bertsmith.checkpoint.folder import parse_config, present_heads, write_config
from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import MODEL, Record
from bertsmith.conversion.bert_pytorch import read_bert_pytorch_checkpoint
from bertsmith.conversion.google import read_google_checkpoint
from bertsmith.errors import InputError
from bertsmith.files.archives import expand_archives
from bertsmith.files.model_files import TENSORFLOW, ForeignCheckpoint, checkpoints_among, find_foreign_checkpoints
from bertsmith.files.paths import user_path
from bertsmith.nn.config import Architecture
from bertsmith.notes import note, option, warn
from bertsmith.options import AnyPath, ConvertOptions
from bertsmith.results import Conversion
from bertsmith.task_table import PRETRAINING_TASK
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import open_vocabulary, write_vocabulary


def convert(options: ConvertOptions) -> Conversion:
    tool, given = _find_checkpoint(options.checkpoint)
    name = str(given)
    with claim_output(options.output, starts_from=[options.vocab]) as out:
        if out.previous and out.previous.command != "convert":
            raise InputError(f"{out.folder} holds a {out.previous.kind}. Give {option('output')} a new folder.")
        note(f"Reading {name}.")
        path = _unzip(given) if tool == TENSORFLOW and given.suffix.lower() == ".zip" else given
        vocabulary = _read_vocabulary(options.vocab, tool, path)
        read = read_google_checkpoint if tool == TENSORFLOW else read_bert_pytorch_checkpoint
        stored_config, stored, stored_count = read(path)
        config = parse_config(stored_config, name)
        tokens = len(vocabulary.tokens)
        if tool != TENSORFLOW and tokens != config.vocab_size:
            raise InputError(
                f"The vocabulary has {tokens:,} tokens, and {name} was trained with {config.vocab_size:,}. "
                f"Give {option('vocab')} the file that its `bert` command got as `-v`."
            )
        tensors, heads = _validate_weights(stored, config, tokens, name)

        record = Record(
            MODEL,
            task=PRETRAINING_TASK,
            trained_heads=sorted(heads),
            trained_positions=config.max_position_embeddings,
            sinusoidal=tool != TENSORFLOW,
            settings={"converted_from": tool},
            base_model={"name": given.name},
        )
        with out.saving(record) as folder:
            weights.write_weights(folder, tensors)
            write_vocabulary(folder, vocabulary, config.max_position_embeddings)
            write_config(folder, config, {})
    return {
        "checkpoint": name,
        "tool": tool,
        "architecture": config.family,
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "vocab_size": tokens,
        "cased": not vocabulary.lowercase,
        "trained_heads": record.trained_heads,
        "skipped_tensors": stored_count - len(tensors),
    }


def _validate_weights(
    stored: dict[str, Tensor], config: Architecture, tokens: int, name: str
) -> tuple[dict[str, Tensor], frozenset[str]]:
    """Checks the weights like those of any model folder. Returns the tensors to save, and the heads among them."""
    network = weights.empty_network(config, name)
    if unused := weights.unused_head_tensors(network, stored, name):
        warn(
            f"Left out the head that {name} has on top of BERT: {weights.describe_tensors(unused)}. "
            "Train a new head with `bertsmith finetune`."
        )
    naming = FAMILIES[config.family].naming(PRETRAINING)
    absent = weights.load_network(network, stored, naming, name)
    for module in sorted(absent):
        needed = [naming.stored_name(ours) for ours in network.state_dict() if ours.startswith(f"{module}.")]
        missing = [tensor for tensor in needed if tensor not in stored]
        if 0 < len(missing) < len(needed):
            raise InputError(f"{name} has only part of a layer or head: it lacks {missing[0]}. Restore it.")
    weights.check_vocabulary_size(network, tokens, name, is_json=False)
    untrained = tuple(f"{module}." for module in absent)
    tensors = {ours: tensor for ours, tensor in network.state_dict().items() if not ours.startswith(untrained)}
    return naming.store(tensors), present_heads(config, absent)


def _find_checkpoint(given: AnyPath) -> ForeignCheckpoint:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"Give a checkpoint as its path, not as {repr(given)[:60]}.")
    path = user_path(given)
    found = find_foreign_checkpoints(path)
    if not found and not os.path.exists(path):
        raise InputError(f"There is no file or folder {str(path)[:200]}.")
    return _latest(found, path)


def _unzip(archive: Path) -> Path:
    """Returns the prefix of the latest checkpoint in a zip file."""
    files = [file for file in expand_archives([archive]) if file.suffix == ".index"]
    return _latest(checkpoints_among(files), archive).path


def _latest(found: list[ForeignCheckpoint], given: Path) -> ForeignCheckpoint:
    if not found:
        raise InputError(
            f"{given} is neither a TensorFlow checkpoint (bert_model.ckpt.index, alone or in a whole zip file) "
            "nor one of BERT-pytorch (bert.model.ep0). A folder with a config.json needs no conversion."
        )
    if len(found) > 1:
        warn(f"{given} has {len(found)} checkpoints. Converting the last, {found[-1].path.name}.")
    return found[-1]


def _read_vocabulary(given: AnyPath | None, tool: str, checkpoint: Path) -> Vocabulary:
    if given is not None:
        return open_vocabulary(given)
    vocab = option("vocab")
    if tool != TENSORFLOW:
        raise InputError(f"{checkpoint} holds no vocabulary. Give {vocab} the file that `bert-vocab` wrote for it.")
    if not checkpoint.with_name("vocab.txt").is_file():
        raise InputError(
            f"There is no vocab.txt beside {checkpoint}. Give {vocab} the one that it was trained with."
        )
    return open_vocabulary(checkpoint.with_name("vocab.txt"))
