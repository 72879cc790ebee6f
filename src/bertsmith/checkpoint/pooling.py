"""How a sentence-transformers model pools token vectors into an embedding: reading it, applying it, writing it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint import sbert
from bertsmith.checkpoint.sbert import MODEL_SETTINGS_FILE, Prompts, unsupported
from bertsmith.checkpoint.weights import is_finite, read_weights, write_weights
from bertsmith.errors import InputError, check_range
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import CONFIG_FILE, MODULES_FILE, RECORD_FILE

_MAX_MODULES = 16
_MODES = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}  # by their names in older releases
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}


@dataclass(frozen=True, eq=False)
class Dense:
    """A linear layer on the pooled vector. Fine-tuning keeps it frozen, and trains the encoder through it."""

    weight: Tensor
    bias: Tensor | None
    activation: str
    normalize_input: bool = False

    def __call__(self, vectors: Tensor) -> Tensor:
        if self.normalize_input:
            vectors = functional.normalize(vectors, dim=-1)
        return _ACTIVATIONS[self.activation](functional.linear(vectors, self.weight, self.bias))

    def to(self, device: torch.device) -> "Dense":
        bias = None if self.bias is None else self.bias.to(device)
        return replace(self, weight=self.weight.to(device), bias=bias)


@dataclass(frozen=True)
class Pooling:
    """A sentence encoder's settings. The defaults are for a model that declares none."""

    mode: str = "mean"
    normalize: bool = False
    max_length: int | None = None
    dense: tuple[Dense, ...] = ()
    dimensions: int | None = None  # the embedding is truncated to this many
    similarity: str = "cosine"
    prompts: Prompts = field(default_factory=Prompts)
    include_prompt: bool = True  # whether the prompt's tokens are pooled with the text's
    lowercase: bool = False  # only to be written back, as the tokenizer applies it

    def finish(self, pooled: Tensor) -> Tensor:
        """Turns pooled vectors [..., H] into embeddings. As in sentence-transformers, truncation comes last."""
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
    settings = root.settings(MODEL_SETTINGS_FILE)
    is_cross_encoder = settings.get("model_type") == "CrossEncoder"
    if not root.find(MODULES_FILE):
        return _default_pooling(root, {} if is_cross_encoder else settings)
    if is_cross_encoder and len(root.modules()) == 1:
        return Pooling()

    pooling = _read_modules(root, hidden_size)
    if settings.get("model_type") not in (None, "SentenceTransformer"):
        raise unsupported(files.name, f"the class {str(settings['model_type'])[:80]}")
    sbert.check_text_settings(files, "feature-extraction", "last_hidden_state")
    similarity = str(settings.get("similarity_fn_name") or "cosine").replace("dot_product", "dot")
    if similarity not in ("cosine", "dot", "euclidean", "manhattan"):
        raise unsupported(files.name, f"the similarity {similarity[:80]}")
    dimensions = settings.get("truncate_dim")
    if dimensions is not None:
        check_range(f"truncate_dim of {files.name}", dimensions, 1, 2**20)
    return replace(
        pooling,
        max_length=sbert.declared_length(files),
        dimensions=dimensions,
        similarity=similarity,
        prompts=Prompts.read(settings, files.name),
        lowercase=bool(sbert.text_settings(files).get("do_lower_case")),
    )


def _default_pooling(root: ModelFiles, settings: dict[str, Any]) -> Pooling:
    """Returns mean pooling, unless the folder shows that it has lost its modules.json."""
    leftovers = [path.parent.name for path in sorted(root.folder.glob(f"[12]_*/{CONFIG_FILE}"))]
    prompts = Prompts.read(settings, root.name)
    # A frozen encoder of ours has prompts and no modules.
    if (prompts or settings.get("truncate_dim")) and not root.find(RECORD_FILE):
        leftovers.append(MODEL_SETTINGS_FILE)
    if leftovers:
        raise InputError(
            f"{root.name} has {leftovers[0]} and no {MODULES_FILE}, which says how its vectors are pooled and "
            f"whether they are normalised. Restore {MODULES_FILE}."
        )
    return Pooling(prompts=prompts)


def _read_modules(root: ModelFiles, hidden_size: int) -> Pooling:
    modules = [module for module in root.modules() if module.kind != "Dropout"]  # which acts only in training
    kinds = [module.kind for module in modules]
    if others := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Dense", "Normalize")]:
        raise unsupported(root.name, ", ".join(others[:_MAX_MODULES]))
    if "Pooling" not in kinds:
        raise InputError(f"{root.folder / MODULES_FILE} declares no pooling. Restore it, or remove it.")
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"} or kinds[_MAX_MODULES:]:
        raise unsupported(root.name, f"the modules {', '.join(kinds[:_MAX_MODULES])} in this order")

    pooling = _read_pooling_module(root.inside(modules[1].path))
    for kind, path in modules[2:]:
        module = root.inside(path)
        # Only release 6 stores settings for Normalize, so a cached copy may well lack them.
        settings = module.settings(CONFIG_FILE) if kind == "Dense" or module.has(CONFIG_FILE) else {}
        for key in ("module_input_name", "module_output_name"):
            if settings.get(key) not in (None, "sentence_embedding"):
                raise unsupported(root.name, f"the {key} {str(settings[key])[:80]} in {path}")
        if kind == "Dense":
            layer = _read_dense(module, settings, pooling.width(hidden_size), pooling.normalize)
            pooling = replace(pooling, dense=(*pooling.dense, layer))
        pooling = replace(pooling, normalize=kind == "Normalize")
    return pooling


def _read_pooling_module(module: ModelFiles) -> Pooling:
    settings = module.settings(CONFIG_FILE)
    if not settings:
        raise InputError(f"{module.name} lacks {module.subfolder}/{CONFIG_FILE}, its pooling. Restore it.")
    switched_on = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "mode_" in key and on]
    modes = settings.get("pooling_mode") or switched_on or "mean"
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    mode = _MODES.get(mode, mode)
    if mode not in _MODES.values():
        raise unsupported(module.name, f"{mode[:200]} pooling")
    return Pooling(mode, include_prompt=bool(settings.get("include_prompt", True)))


def _read_dense(module: ModelFiles, settings: dict[str, Any], inputs: int, normalize_input: bool) -> Dense:
    activation = sbert.torch_class_name(settings.get("activation_function", "torch.nn.Tanh"))
    if activation not in _ACTIVATIONS:
        raise unsupported(module.name, f"the activation {activation}")
    if settings.get("use_residual"):
        raise unsupported(module.name, "use_residual in a Dense module")

    outputs = settings.get("out_features")
    expected: dict[str, tuple[Any, ...]] = {"linear.weight": (outputs, inputs)}
    if settings.get("bias", True):
        expected["linear.bias"] = (outputs,)
    stored = read_weights(module)
    shapes = {name: tuple(tensor.shape) for name, tensor in stored.items()}
    if shapes != expected or not outputs or not all(map(is_finite, stored.values())):
        raise InputError(
            f"The module {module.subfolder} of {module.name} is damaged, or does not take vectors of {inputs} "
            "numbers. Restore it, or download the model again."
        )
    # Copies, so that the file may be replaced while the model is in use.
    tensors = {name: tensor.to(torch.float32, copy=True) for name, tensor in stored.items()}
    return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation, normalize_input)


def write_pooling(folder: Path, pooling: Pooling, hidden_size: int) -> None:
    """Writes the form that the oldest releases of sentence-transformers read too."""
    modules: list[dict[str, Any]] = []

    def add_module(kind: str, settings: dict[str, Any] | None = None) -> Path:
        index = len(modules)
        path = f"{index}_{kind}" if index else ""
        class_path = f"sentence_transformers.models.{kind}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": class_path})
        if settings:
            (folder / path).mkdir(exist_ok=True)
            write_json(folder / path / CONFIG_FILE, settings)
        return folder / path

    text_settings = {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase}
    write_json(add_module("Transformer") / sbert.TEXT_SETTINGS_FILE, text_settings)
    modes = {f"pooling_mode_{name}": mode == pooling.mode for name, mode in _MODES.items()}
    without_prompt = {} if pooling.include_prompt else {"include_prompt": False}
    add_module("Pooling", {"word_embedding_dimension": hidden_size, **modes, **without_prompt})
    for layer in pooling.dense:
        if layer.normalize_input:
            add_module("Normalize")
        outputs, inputs = layer.weight.shape
        bias = {} if layer.bias is None else {"linear.bias": layer.bias}
        shape = {"in_features": inputs, "out_features": outputs, "bias": bool(bias)}
        module = add_module("Dense", {**shape, "activation_function": f"torch.nn.{layer.activation}"})
        write_weights(module, {"linear.weight": layer.weight.contiguous(), **bias})
    if pooling.normalize:
        add_module("Normalize")
    write_json(folder / MODULES_FILE, modules)
    write_model_settings(folder, pooling)


def write_model_settings(folder: Path, pooling: Pooling) -> None:
    settings = {"model_type": "SentenceTransformer", "similarity_fn_name": pooling.similarity}
    truncation = {"truncate_dim": pooling.dimensions} if pooling.dimensions else {}
    write_json(folder / MODEL_SETTINGS_FILE, {**settings, **pooling.prompts.stored(), **truncation})
