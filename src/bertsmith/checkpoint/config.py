"""Reading and writing `config.json`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.checkpoint.families import FAMILIES
from bertsmith.checkpoint.families.family import Family
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import ModelFiles, refuse_foreign_checkpoint
from bertsmith.files.paths import INDEX_SUFFIX, WEIGHTS_FILE
from bertsmith.nn.config import Architecture

CONFIG_FILE = "config.json"
# These describe the head that a checkpoint had, or the way that it was stored.
_OUTDATED_BY_TRAINING = (
    "id2label",
    "label2id",
    "num_labels",
    "_num_labels",
    "problem_type",
    "finetuning_task",
    "sbert_ce_default_activation_function",
    "sentence_transformers",
    "_name_or_path",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "transformers_weights",
)


def read_config(files: ModelFiles) -> Architecture:
    refuse_foreign_checkpoint(files.folder)
    stored = files.settings(CONFIG_FILE) or files.settings("bert_config.json")
    if not stored:
        raise InputError(f"{files.name} is not a model folder: it has no {CONFIG_FILE}.")
    model_type = str(stored.get("model_type", "bert"))
    if model_type not in FAMILIES:
        raise InputError(f"{files.name} has the architecture {model_type}. bertsmith runs {', '.join(FAMILIES)}.")
    if stored.get("auto_map"):
        raise InputError(f"{files.name} is a custom-code model, and bertsmith runs no code from a model's folder.")
    if stored.get("is_decoder"):
        raise InputError(f"{files.name} is a decoder model. bertsmith runs encoders only.")
    if stored.get("transformers_weights") not in (None, WEIGHTS_FILE, WEIGHTS_FILE + INDEX_SUFFIX):
        raise InputError(
            f"The config of {files.name} names another file of weights, in transformers_weights. "
            f"Rename that file to {WEIGHTS_FILE}, and remove the setting."
        )
    try:
        return replace(FAMILIES[model_type].read_config(stored), family=model_type, stored_config=stored)
    except InputError as error:
        raise InputError(f"The config of {files.name}: {error}") from None
    except (AttributeError, ArithmeticError, LookupError, TypeError):
        raise InputError(f"The config of {files.name} is damaged. Restore it, or download it again.") from None


def family_of(config: Architecture) -> Family:
    return FAMILIES[config.family]


def write_config(folder: Path, config: Architecture, of_head: dict[str, Any]) -> None:
    """The checkpoint's own config, but for what has changed."""
    family = family_of(config)
    kept = {key: value for key, value in config.stored_config.items() if key not in _OUTDATED_BY_TRAINING}
    kind = {
        "architectures": [family.class_prefix + family.pretraining_class],
        "model_type": family.model_type,
        "tie_word_embeddings": True,
    }
    write_json(folder / CONFIG_FILE, {**kept, **kind, **family.write_config(config), **of_head})
