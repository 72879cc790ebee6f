"""Reading and writing `config.json`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.checkpoint.families import FAMILIES
from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import GOOGLE_CONFIG_FILE, ModelFiles, refuse_foreign_checkpoint
from bertsmith.files.paths import CONFIG_FILE, WEIGHTS_FILE
from bertsmith.nn.config import Architecture

# These describe the head that a checkpoint had, or the way that it was stored.
_OUTDATED_BY_TRAINING = (
    *("id2label", "label2id", "num_labels", "_num_labels", "problem_type", "finetuning_task"),
    *("sbert_ce_default_activation_function", "sentence_transformers"),
    *("_name_or_path", "dtype", "torch_dtype", "transformers_version", "transformers_weights"),
)


def read_config(files: ModelFiles) -> Architecture:
    refuse_foreign_checkpoint(files.folder)
    stored = files.settings(CONFIG_FILE) or files.settings(GOOGLE_CONFIG_FILE)
    if not stored:
        raise InputError(f"{files.name} is not a model folder: it has no {CONFIG_FILE}.")
    return parse_config(stored, files.name)


def parse_config(stored: Mapping[str, Any], name: str) -> Architecture:
    model_type = str(stored.get("model_type", "bert"))
    if model_type not in FAMILIES:
        raise InputError(f"{name} has the architecture {model_type}. bertsmith runs {', '.join(FAMILIES)}.")
    if stored.get("auto_map"):
        raise InputError(f"{name} is a custom-code model, and bertsmith runs no code from a model's folder.")
    if stored.get("is_decoder"):
        raise InputError(f"{name} is a decoder model. bertsmith runs encoders only.")
    if stored.get("transformers_weights") not in (None, WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json"):
        raise InputError(
            f"The config of {name} names another file of weights, in transformers_weights. "
            f"Rename that file to {WEIGHTS_FILE}, and remove the setting."
        )
    try:
        return replace(FAMILIES[model_type].read_config(stored), family=model_type, stored_config=stored)
    except InputError as error:
        raise InputError(f"The config of {name}: {error}") from None
    except (AttributeError, ArithmeticError, LookupError, TypeError):
        raise InputError(f"The config of {name} is damaged. Restore it, or download it again.") from None


def write_config(folder: Path, config: Architecture, head_config: dict[str, Any]) -> None:
    """Writes the config that the model was read with, updated with what training has changed."""
    family = FAMILIES[config.family]
    kept = {key: value for key, value in config.stored_config.items() if key not in _OUTDATED_BY_TRAINING}
    kind = {
        "architectures": [family.class_prefix + family.pretraining_class],
        "model_type": family.model_type,
        "tie_word_embeddings": True,
    }
    write_json(folder / CONFIG_FILE, {**kept, **kind, **family.write_config(config), **head_config})
