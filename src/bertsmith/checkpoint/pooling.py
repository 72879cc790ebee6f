"""How a sentence encoder makes one vector of a text's token vectors, and how it compares two."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.config import CONFIG_FILE
from bertsmith.checkpoint.sbert import (
    MODEL_SETTINGS_FILE,
    TEXT_SETTINGS_FILE,
    Prompts,
    check_text_settings,
    declared_length,
    not_run,
    text_settings,
    torch_class,
)
from bertsmith.checkpoint.weights import is_finite, read_tensors, weight_files, write_weights
from bertsmith.errors import InputError, check_range
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import MODULES_FILE, ModelFiles
from bertsmith.files.paths import RECORD_FILE

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_MODES = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}
_MOST_MODULES = 16


@dataclass(frozen=True, eq=False)
class Dense:
    """A linear layer on the pooled vector. Fine-tuning leaves it as it is, and trains the encoder through it."""

    weight: Tensor
    bias: Tensor | None
    activation: str
    normalize_input: bool = False

    def __call__(self, vectors: Tensor) -> Tensor:
        if self.normalize_input:
            vectors = functional.normalize(vectors, dim=-1)
        return _ACTIVATIONS[self.activation](functional.linear(vectors, self.weight, self.bias))

    def to(self, device: torch.device) -> "Dense":
        return replace(
            self, weight=self.weight.to(device), bias=None if self.bias is None else self.bias.to(device)
        )


@dataclass(frozen=True)
class Pooling:
    mode: str = "mean"
    normalize: bool = False
    max_length: int | None = None
    dense: tuple[Dense, ...] = ()
    dimensions: int | None = None  # how many of the vector's first numbers are kept
    similarity: str = "cosine"
    prompts: Prompts = field(default_factory=Prompts)
    include_prompt: bool = True  # whether the prompt's tokens are pooled with the text's
    lowercase: bool = False  # only to be written back: the tokenizer has taken it over

    def finish(self, pooled: Tensor) -> Tensor:
        """From pooled vectors [..., H] to embeddings. As in sentence-transformers, the cut comes last."""
        for layer in self.dense:
            pooled = layer(pooled)
        if self.normalize:
            pooled = functional.normalize(pooled, dim=-1)
        return pooled[..., : self.dimensions]

    def width(self, hidden_size: int) -> int:
        whole = len(self.dense[-1].weight) if self.dense else hidden_size
        return min(whole, self.dimensions or whole)

    def to(self, device: torch.device) -> "Pooling":
        return replace(self, dense=tuple(layer.to(device) for layer in self.dense))


def read_pooling(files: ModelFiles, hidden_size: int) -> Pooling:
    root = files.root
    if not root.find(MODULES_FILE):
        return _without_modules(root)
    settings = root.settings(MODEL_SETTINGS_FILE)
    if settings.get("model_type") == "CrossEncoder" and len(root.modules()) == 1:
        return Pooling()

    pooling = _read_modules(root, hidden_size)
    if settings.get("model_type") not in (None, "SentenceTransformer"):
        raise not_run(files.name, f"the class {str(settings['model_type'])[:80]}")
    check_text_settings(files, "feature-extraction", "last_hidden_state")
    similarity = settings.get("similarity_fn_name") or "cosine"
    if similarity == "dot_product":
        similarity = "dot"
    if similarity not in SIMILARITIES:
        raise not_run(files.name, f"the similarity {str(similarity)[:80]}")
    dimensions = settings.get("truncate_dim")
    if dimensions is not None:
        check_range(f"truncate_dim of {files.name}", dimensions, 1, 2**20)
    return replace(
        pooling,
        max_length=declared_length(files),
        dimensions=dimensions,
        similarity=similarity,
        prompts=Prompts.read(settings, files.name),
        lowercase=bool(text_settings(files).get("do_lower_case")),
    )


def _without_modules(root: ModelFiles) -> Pooling:
    """The mean, unless the folder shows that it has lost its list of modules."""
    signs = [path.parent.name for path in sorted(root.folder.glob(f"[12]_*/{CONFIG_FILE}"))]
    settings = root.settings(MODEL_SETTINGS_FILE) if (root.folder / MODEL_SETTINGS_FILE).is_file() else {}
    if settings.get("model_type") == "CrossEncoder":
        settings = {}
    prompts = Prompts.read(settings, root.name)
    # A frozen encoder of ours has prompts and no modules.
    if (prompts or settings.get("truncate_dim")) and not root.find(RECORD_FILE):
        signs.append(MODEL_SETTINGS_FILE)
    if signs:
        raise InputError(
            f"{root.name} has {signs[0]} and no {MODULES_FILE}, which says how its vectors are pooled and "
            f"whether they are normalised. Restore {MODULES_FILE}."
        )
    return Pooling(prompts=prompts)


def _read_modules(root: ModelFiles, hidden_size: int) -> Pooling:
    # Dropout does nothing outside training.
    modules = [module for module in root.modules() if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if others := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Dense", "Normalize")]:
        raise not_run(root.name, ", ".join(others[:_MOST_MODULES]))
    if "Pooling" not in kinds:
        raise InputError(f"{root.folder / MODULES_FILE} declares no pooling. Restore it, or remove it.")
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"} or kinds[_MOST_MODULES:]:
        raise not_run(root.name, f"the modules {', '.join(kinds[:_MOST_MODULES])} in this order")

    pooling = _read_mode(root.inside(modules[1].path))
    for kind, path in modules[2:]:
        if kind == "Dense":
            layer = _read_dense(root.inside(path), pooling.width(hidden_size), pooling.normalize)
            pooling = replace(pooling, dense=(*pooling.dense, layer), normalize=False)
            continue
        # Only release 6 stores settings for it. To ask the hub for them would fail a copy that is cached without.
        if (root.folder / path / CONFIG_FILE).is_file():
            _check_reads_the_embedding(root.inside(path))
        pooling = replace(pooling, normalize=True)
    return pooling


def _read_mode(module: ModelFiles) -> Pooling:
    settings = module.settings(CONFIG_FILE)
    if not settings:
        raise InputError(f"{module.name} lacks {module.subfolder}/{CONFIG_FILE}, its pooling. Restore it.")
    switched_on = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "mode_" in key and on]
    modes = settings.get("pooling_mode") or switched_on or "mean"
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise not_run(module.name, f"{mode[:200]} pooling")
    return Pooling(_MODES[mode], include_prompt=bool(settings.get("include_prompt", True)))


def _read_dense(module: ModelFiles, inputs: int, normalize_input: bool) -> Dense:
    settings = _check_reads_the_embedding(module)
    activation = torch_class(settings.get("activation_function", "torch.nn.Tanh"))
    if activation not in _ACTIVATIONS:
        raise not_run(module.name, f"the activation {activation}")
    if settings.get("use_residual"):
        raise not_run(module.name, "use_residual in a Dense module")

    outputs = settings.get("out_features")
    shapes = {"linear.weight": (outputs, inputs)} | (
        {"linear.bias": (outputs,)} if settings.get("bias", True) else {}
    )
    stored = read_tensors(weight_files(module)[0])
    found = {name: tuple(tensor.shape) for name, tensor in stored.items()}
    if found != shapes or not outputs or not all(map(is_finite, stored.values())):
        raise InputError(
            f"The module {module.subfolder} of {module.name} is damaged, or does not take vectors of {inputs} "
            "numbers. Restore it, or download the model again."
        )
    # Copies, so that the file may be replaced while the model is in use.
    tensors = {name: tensor.to(torch.float32, copy=True) for name, tensor in stored.items()}
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation, normalize_input)


def _check_reads_the_embedding(module: ModelFiles) -> dict[str, Any]:
    """Returns the module's settings."""
    settings = module.settings(CONFIG_FILE)
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise not_run(module.name, f"the {key} {str(settings[key])[:80]} in {module.subfolder}")
    return settings


def write_pooling(folder: Path, pooling: Pooling, hidden_size: int) -> None:
    """In the form that the oldest releases of sentence-transformers read too."""
    modules: list[dict[str, Any]] = []

    def add_module(kind: str) -> Path:
        index = len(modules)
        path = f"{index}_{kind}" if index else ""
        modules.append(
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
        return folder / path

    text = {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase}
    write_json(add_module("Transformer") / TEXT_SETTINGS_FILE, text)
    modes = {f"pooling_mode_{name}": mode == pooling.mode for name, mode in _MODES.items() if "_" in name}
    without_prompt = {} if pooling.include_prompt else {"include_prompt": False}
    _write_module(add_module("Pooling"), {"word_embedding_dimension": hidden_size, **modes, **without_prompt})
    for layer in pooling.dense:
        if layer.normalize_input:
            add_module("Normalize")
        _write_dense(add_module("Dense"), layer)
    if pooling.normalize:
        add_module("Normalize")
    write_json(folder / MODULES_FILE, modules)
    write_model_settings(folder, pooling)


def write_model_settings(folder: Path, pooling: Pooling) -> None:
    settings = {"model_type": "SentenceTransformer", "similarity_fn_name": pooling.similarity}
    cut = {"truncate_dim": pooling.dimensions} if pooling.dimensions else {}
    write_json(folder / MODEL_SETTINGS_FILE, {**settings, **pooling.prompts.stored(), **cut})


def _write_dense(folder: Path, layer: Dense) -> None:
    outputs, inputs = layer.weight.shape
    settings = {"in_features": inputs, "out_features": outputs, "bias": layer.bias is not None}
    _write_module(folder, {**settings, "activation_function": f"torch.nn.{layer.activation}"})
    bias = {} if layer.bias is None else {"linear.bias": layer.bias}
    write_weights(folder, {"linear.weight": layer.weight.contiguous(), **bias})


def _write_module(folder: Path, settings: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    write_json(folder / CONFIG_FILE, settings)
