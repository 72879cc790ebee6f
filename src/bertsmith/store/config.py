"""`config.json`, and the pooling that a sentence-transformers folder declares."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.disk.atomic import write_json
from bertsmith.disk.foreign_checkpoints import refuse_foreign_checkpoint
from bertsmith.disk.json_files import read_json
from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError
from bertsmith.nn.architecture import Architecture
from bertsmith.store.families import FAMILIES
from bertsmith.store.families.family import Family

CONFIG_FILE, MODULES_FILE = "config.json", "modules.json"
POOLING_FILES = (MODULES_FILE, "sentence_bert_config.json", "1_Pooling/config.json")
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
_POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
}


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


@dataclass(frozen=True)
class Pooling:
    """How a text's vectors become one."""

    mode: str = "mean"
    normalize: bool = False
    max_length: int | None = None


def read_pooling(files: ModelFiles) -> Pooling:
    path = files.find(MODULES_FILE)
    if not path:
        return Pooling()
    try:
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in read_json(path)}
        settings = files.settings(f"{modules['Pooling']}/config.json")
    except (AttributeError, KeyError, TypeError):
        raise InputError(f"{path} declares no pooling that can be read. Restore it, or remove it.") from None
    declared = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "mode_" in key and on]
    mode = str(settings.get("pooling_mode") or " + ".join(declared))
    other = [name for name in modules if name not in ("Transformer", "Pooling", "Normalize")]
    if mode not in _POOLINGS:
        other.append(f"{mode} pooling")
    if other:
        raise InputError(
            f"{files.name} makes its embeddings with {', '.join(other)}, which bertsmith does not run."
        )
    max_length = files.settings("sentence_bert_config.json").get("max_seq_length")
    return Pooling(_POOLINGS[mode], "Normalize" in modules, max_length if isinstance(max_length, int) else None)


def write_pooling(folder: Path, pooling: Pooling, width: int) -> None:
    """In the form that every release of sentence-transformers reads."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | (
        {"Normalize": "2_Normalize"} if pooling.normalize else {}
    )
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    modes = {f"pooling_mode_{name}": mode == pooling.mode for name, mode in _POOLINGS.items() if "_" in name}
    (folder / "1_Pooling").mkdir(exist_ok=True)
    write_json(folder / "1_Pooling" / CONFIG_FILE, {"word_embedding_dimension": width} | modes)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": pooling.max_length, "do_lower_case": False})
    write_json(folder / MODULES_FILE, modules)
