"""From a checkpoint of Google's TensorFlow code or of BERT-pytorch to a model folder."""

import os
from pathlib import Path

from bertsmith.checkpoint.config import family_of, write_config
from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import MODEL, Record
from bertsmith.checkpoint.weights import is_finite, write_weights
from bertsmith.conversion.bert_pytorch import read_bert_pytorch_checkpoint
from bertsmith.conversion.google import read_google_checkpoint
from bertsmith.conversion.original import Original
from bertsmith.errors import InputError
from bertsmith.files.model_files import TENSORFLOW, Checkpoint, find_checkpoints
from bertsmith.files.paths import user_path
from bertsmith.notes import note, warn
from bertsmith.options import AnyPath, ConvertOptions
from bertsmith.results import Conversion
from bertsmith.task_table import PRETRAINING_TASK
from bertsmith.text.vocabulary_files import open_vocabulary, write_vocabulary


def convert(options: ConvertOptions) -> Conversion:
    found = _latest_checkpoint(options.checkpoint)
    vocabulary = None if options.vocab is None else open_vocabulary(options.vocab)
    with claim_output(options.output, starts_from=[options.vocab]) as out:
        if out.previous and out.previous.command != "convert":
            raise InputError(f"{out.folder} holds a {out.previous.kind}. Give -o a new folder.")
        note(f"Reading {found.path}.")
        read = read_google_checkpoint if found.tool == TENSORFLOW else read_bert_pytorch_checkpoint
        original = read(found.path, vocabulary)
        if not all(map(is_finite, original.tensors.values())):
            raise InputError(f"{found.path} holds NaN or infinity. Use a checkpoint from before it diverged.")
        record = Record(
            MODEL,
            task=PRETRAINING_TASK,
            trained_heads=sorted(original.heads),
            trained_positions=original.config.max_position_embeddings,
            sinusoidal=original.sinusoidal,
            settings={"converted_from": found.tool},
            base_model={"name": found.path.name},
        )
        with out.saving(record) as folder:
            _write(folder, original)
    return {
        "checkpoint": str(found.path),
        "tool": found.tool,
        "architecture": original.config.family,
        "layers": original.config.num_hidden_layers,
        "hidden": original.config.hidden_size,
        "vocab_size": len(original.vocabulary.tokens),
        "cased": not original.vocabulary.lowercase,
        "trained_heads": sorted(original.heads),
        "skipped_tensors": original.skipped,
    }


def _latest_checkpoint(given: AnyPath) -> Checkpoint:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"Give a checkpoint as its path, not as {repr(given)[:60]}.")
    path = user_path(given)
    found = find_checkpoints(path)
    if len(found) > 1:
        warn(f"{path} stands for {len(found)} checkpoints. Converting the last, {found[-1].path.name}.")
    if found:
        return found[-1]
    if not os.path.exists(path):
        raise InputError(f"There is no file or folder {str(path)[:200]}.")
    raise InputError(
        f"{path} is neither a TensorFlow checkpoint (bert_model.ckpt.index, alone or in a whole zip file) "
        "nor one of BERT-pytorch (bert.model.ep0). A folder with a config.json needs no conversion."
    )


def _write(folder: Path, original: Original) -> None:
    family = family_of(original.config)
    write_weights(folder, family.naming(family.pretraining_class).store(original.tensors))
    write_vocabulary(folder, original.vocabulary, original.config.max_position_embeddings)
    write_config(folder, original.config, {})
