"""`config.json`, and the pooling that a sentence-transformers folder declares."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from bertsmith.disk.atomic import write_json
from bertsmith.disk.foreign_checkpoints import refuse_foreign_checkpoint
from bertsmith.disk.json_files import read_json
from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError
from bertsmith.nn.config import BertConfig

CONFIG_FILE, MODULES_FILE = "config.json", "modules.json"
POOLING_FILES = (MODULES_FILE, "sentence_bert_config.json", "1_Pooling/config.json")
_REQUIRED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_POOLINGS = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
}


def read_config(files: ModelFiles) -> BertConfig:
    refuse_foreign_checkpoint(files.folder)
    stored = files.settings(CONFIG_FILE) or files.settings("bert_config.json")
    if not stored:
        raise InputError(f"{files.name} is not a model folder: it has no {CONFIG_FILE}.")
    if other := _other_architecture(stored):
        raise InputError(f"{files.name} is a {other} model. bertsmith runs BERT only.")
    if missing := [name for name in _REQUIRED if name not in stored]:
        raise InputError(
            f"The config of {files.name} lacks {', '.join(missing)}. Restore it, or download it again."
        )
    try:
        return BertConfig(
            **{field.name: stored[field.name] for field in fields(BertConfig) if field.name in stored}
        )
    except InputError as error:
        raise InputError(f"The config of {files.name}: {error}") from None


def _other_architecture(stored: dict[str, Any]) -> str | None:
    if stored.get("model_type", "bert") != "bert":
        return str(stored["model_type"])
    if stored.get("position_embedding_type") not in (None, "absolute"):
        return f"{stored['position_embedding_type']} position"
    if stored.get("auto_map"):
        return "custom-code"
    return "decoder" if stored.get("is_decoder") else None


def write_config(folder: Path, config: BertConfig, of_head: dict[str, Any]) -> None:
    kind = {"architectures": ["BertForPreTraining"], "model_type": "bert", "tie_word_embeddings": True}
    write_json(folder / CONFIG_FILE, kind | asdict(config) | of_head)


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
