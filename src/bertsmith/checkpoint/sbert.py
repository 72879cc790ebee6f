"""What sentence-transformers (SBERT) stores beside the encoder: prompts, pooling and a score's activation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bertsmith.checkpoint.weights import is_finite, read_weights, write_weights
from bertsmith.errors import InputError, check_range
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import CONFIG_FILE, MODULES_FILE, RECORD_FILE, SBERT_MODEL_FILE, SBERT_TEXT_FILE
from bertsmith.notes import option
from bertsmith.task_table import TASKS
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.vocabulary import Vocabulary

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
_UNSUPPORTED_TEXT_SETTINGS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)
# The lowest and the highest score that each activation gives.
SCORE_RANGES = {"Sigmoid": (0, 1), "Tanh": (-1, 1)}
# A classifier's scores are always probabilities, so its activation must be one that gives the same.
_ACTIVATIONS_BY_PROBLEM = {
    "regression": ("Sigmoid", "Tanh"),
    "multi_label_classification": ("Sigmoid",),
    "single_label_classification": (),
}


@dataclass(frozen=True)
class Prompts:
    """The prefixes that the model was trained to find in front of a text, such as "query: "."""

    by_name: Mapping[str, str] = field(default_factory=dict)
    default_name: str | None = None

    @staticmethod
    def read(settings: Mapping[str, Any], model: str) -> "Prompts":
        stored, default_name = settings.get("prompts") or {}, settings.get("default_prompt_name")
        where = f"{SBERT_MODEL_FILE} of {model}"
        if not isinstance(stored, dict) or not all(isinstance(text, str | None) for text in stored.values()):
            raise InputError(f"The prompts in {where} are damaged. Restore the file.")
        if default_name is not None and default_name not in list(stored):
            raise InputError(f"The default_prompt_name in {where} is not among its prompts. Correct it.")
        return Prompts({name: text or "" for name, text in stored.items()}, default_name)

    def __bool__(self) -> bool:
        return any(self.by_name.values())

    @property
    def default(self) -> str:
        return "" if self.default_name is None else self.by_name[self.default_name]

    @property
    def for_queries(self) -> str:
        return self.by_name.get("query", self.default)

    @property
    def for_documents(self) -> str:
        """The first non-empty prompt of the names that sentence-transformers tries. It saves unused ones empty."""
        declared = [self.by_name[name] for name in ("document", "passage", "corpus") if name in self.by_name]
        return next(filter(None, declared), "") if declared else self.default

    def named(self, name: str, model: str) -> str:
        if name in self.by_name:
            return self.by_name[name]
        names = ", ".join(map(repr, list(self.by_name)[:20]))
        known = f"It has {names}." if names else f"It has none, so give the prompt itself with {option('prompt')}."
        raise InputError(f"{option('prompt_name')} is {name[:80]!r}, and {model} has no such prompt. {known}")

    def stored(self) -> dict[str, Any]:
        return {"prompts": dict(self.by_name), "default_prompt_name": self.default_name}


def _unsupported(model: str, what: str) -> InputError:
    return InputError(f"{model} computes its outputs with {what}, which bertsmith does not run.")


def _torch_class_name(path: object) -> str:
    """Returns `Tanh` for `torch.nn.modules.activation.Tanh`. A class from elsewhere keeps its whole path."""
    name = str(path)[:200]
    return name.rpartition(".")[2] if name.startswith("torch.") else name


def _text_settings(files: ModelFiles) -> dict[str, Any]:
    """Returns the settings of the Transformer module."""
    settings = files.settings(SBERT_TEXT_FILE)
    if files.subfolder:  # the first releases named the file after the family
        for family in ("roberta", "distilbert", "camembert", "xlm-roberta"):
            settings = settings or files.settings(f"sentence_{family}_config.json")
    return settings


def _check_text_settings(files: ModelFiles, task: str, output: str) -> None:
    """Refuses a Transformer module that does anything but `task`, or returns anything but `output`."""
    settings = _text_settings(files)
    for key in _UNSUPPORTED_TEXT_SETTINGS:
        if settings.get(key):
            raise _unsupported(files.name, f"{key} in {SBERT_TEXT_FILE}")
    modality = {"text": {"method": "forward", "method_output_name": output}}
    for key, supported in (("transformer_task", task), ("modality_config", modality)):
        if settings.get(key) not in (None, supported):
            raise _unsupported(files.name, f"the {key} {str(settings[key])[:200]}")


def declared_length(files: ModelFiles) -> int | None:
    length = _text_settings(files).get("max_seq_length")
    return length if isinstance(length, int) and length > 0 else None


def with_declared_casing(vocabulary: Vocabulary, files: ModelFiles) -> Vocabulary:
    """Applies `do_lower_case`, which lower-cases before whatever the tokenizer does, and keeps accents."""
    pipeline = vocabulary.pipeline
    if pipeline:
        lowercases = any(step.get("type") == "Lowercase" or step.get("lowercase") for step in pipeline.steps())
    else:
        lowercases = vocabulary.lowercase
    if lowercases or not _text_settings(files).get("do_lower_case"):
        return vocabulary
    if vocabulary.whitespace:
        raise _unsupported(files.name, "do_lower_case on a vocabulary of whole words")
    if pipeline is None:
        return replace(vocabulary, lowercase=True, strip_accents=bool(vocabulary.strip_accents))
    steps = [{"type": "Lowercase"}, *filter(None, [pipeline.definition.get("normalizer")])]
    definition = pipeline.definition | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    return replace(vocabulary, lowercase=True, pipeline=Pipeline(definition))


def refuse_setfit(files: ModelFiles) -> None:
    """For when a model has no labels to predict: explains why, if it is a SetFit model."""
    if files.root.has("config_setfit.json") or files.root.has("model_head.pkl"):
        raise InputError(
            f"{files.name} is a SetFit model. Its classifier is a pickle, which can run code, so bertsmith does "
            "not open it. Embed with its encoder, or train a new classifier with `bertsmith finetune --model`."
        )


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
            pooled = pooled / torch.linalg.vector_norm(pooled, dim=-1, keepdim=True).clamp_min(1e-12)
        return pooled[..., : self.dimensions] if self.dimensions else pooled

    def width(self, hidden_size: int) -> int:
        whole = len(self.dense[-1].weight) if self.dense else hidden_size
        return min(whole, self.dimensions or whole)

    def to(self, device: torch.device) -> "Pooling":
        return replace(self, dense=tuple(layer.to(device) for layer in self.dense))


def read_pooling(files: ModelFiles, hidden_size: int) -> Pooling:
    root = files.root
    settings = root.settings(SBERT_MODEL_FILE)
    is_cross_encoder = settings.get("model_type") == "CrossEncoder"
    if not root.find(MODULES_FILE):
        return _default_pooling(root, {} if is_cross_encoder else settings)
    if is_cross_encoder and len(root.modules()) == 1:
        return Pooling()

    pooling = _read_modules(root, hidden_size)
    if settings.get("model_type") not in (None, "SentenceTransformer"):
        raise _unsupported(files.name, f"the class {str(settings['model_type'])[:80]}")
    _check_text_settings(files, "feature-extraction", "last_hidden_state")
    similarity = str(settings.get("similarity_fn_name") or "cosine").replace("dot_product", "dot")
    if similarity not in ("cosine", "dot", "euclidean", "manhattan"):
        raise _unsupported(files.name, f"the similarity {similarity[:80]}")
    dimensions = settings.get("truncate_dim")
    if dimensions is not None:
        check_range(f"truncate_dim of {files.name}", dimensions, 1, 2**20)
    return replace(
        pooling,
        max_length=declared_length(files),
        dimensions=dimensions,
        similarity=similarity,
        prompts=Prompts.read(settings, files.name),
        lowercase=bool(_text_settings(files).get("do_lower_case")),
    )


def _default_pooling(root: ModelFiles, settings: dict[str, Any]) -> Pooling:
    """Returns mean pooling, unless the folder shows that it has lost its modules.json."""
    leftovers = [path.parent.name for path in sorted(root.folder.glob(f"[12]_*/{CONFIG_FILE}"))]
    prompts = Prompts.read(settings, root.name)
    # A frozen encoder of ours has prompts and no modules.
    if (prompts or settings.get("truncate_dim")) and not root.find(RECORD_FILE):
        leftovers.append(SBERT_MODEL_FILE)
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
        raise _unsupported(root.name, ", ".join(others[:_MAX_MODULES]))
    if "Pooling" not in kinds:
        raise InputError(f"{root.folder / MODULES_FILE} declares no pooling. Restore it, or remove it.")
    if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"} or kinds[_MAX_MODULES:]:
        raise _unsupported(root.name, f"the modules {', '.join(kinds[:_MAX_MODULES])} in this order")

    pooling = _read_pooling_module(root.inside(modules[1].path))
    for kind, path in modules[2:]:
        module = root.inside(path)
        # Only release 6 stores settings for Normalize, so a cached copy may well lack them.
        settings = module.settings(CONFIG_FILE) if kind == "Dense" or module.has(CONFIG_FILE) else {}
        for key in ("module_input_name", "module_output_name"):
            if settings.get(key) not in (None, "sentence_embedding"):
                raise _unsupported(root.name, f"the {key} {str(settings[key])[:80]} in {path}")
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
        raise _unsupported(module.name, f"{mode[:200]} pooling")
    return Pooling(mode, include_prompt=bool(settings.get("include_prompt", True)))


def _read_dense(module: ModelFiles, settings: dict[str, Any], inputs: int, normalize_input: bool) -> Dense:
    activation = _torch_class_name(settings.get("activation_function", "torch.nn.Tanh"))
    if activation not in _ACTIVATIONS:
        raise _unsupported(module.name, f"the activation {activation}")
    if settings.get("use_residual"):
        raise _unsupported(module.name, "use_residual in a Dense module")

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
    """Writes the modules in the format that even the oldest releases of sentence-transformers read."""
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
    write_json(add_module("Transformer") / SBERT_TEXT_FILE, text_settings)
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
    write_json(folder / SBERT_MODEL_FILE, {**settings, **pooling.prompts.stored(), **truncation})


@dataclass(frozen=True)
class CrossEncoder:
    """What a cross-encoder declares beside its weights. The defaults are for a model that declares nothing."""

    activation: str | None = None  # the name of its class in torch.nn
    prompts: Prompts = field(default_factory=Prompts)

    def activate(self, logits: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation or "Identity"](logits)

    def config(self) -> dict[str, Any]:
        """Returns its entries in config.json. Releases before 4 read the first, and releases 4 and 5 the second."""
        if self.activation is None:
            return {}
        path = f"torch.nn.{self.activation}"
        return {"sbert_ce_default_activation_function": path, "sentence_transformers": {"activation_fn": path}}


def can_be_cross_encoder(task: str) -> bool:
    return TASKS[task].problem_type in _ACTIVATIONS_BY_PROBLEM


def read_cross_encoder(files: ModelFiles, task: str) -> CrossEncoder:
    settings = files.root.settings(SBERT_MODEL_FILE)
    if settings.get("model_type") != "CrossEncoder":
        settings = {}
    elif modules := files.modules():
        if others := [module.kind for module in modules if module.kind != "Transformer"]:
            raise _unsupported(files.name, ", ".join(others[:_MAX_MODULES]))
        _check_text_settings(files, "sequence-classification", "logits")

    config = files.settings(CONFIG_FILE)
    nested = config.get("sentence_transformers")
    declared = (
        settings.get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    activation = _torch_class_name(declared) if declared else None
    if activation not in (None, "Identity", *_ACTIVATIONS_BY_PROBLEM[TASKS[task].problem_type]):
        raise _unsupported(files.name, f"the activation {activation} for the task {task}")
    return CrossEncoder(activation, Prompts.read(settings, files.name))


def write_cross_encoder(folder: Path, cross_encoder: CrossEncoder, with_modules: bool) -> None:
    if not (cross_encoder.activation or cross_encoder.prompts):
        return
    activation = cross_encoder.activation and f"torch.nn.{cross_encoder.activation}"
    settings = {"model_type": "CrossEncoder", "activation_fn": activation, **cross_encoder.prompts.stored()}
    write_json(folder / SBERT_MODEL_FILE, settings)
    # sentence-transformers reads the prompts only beside a list of modules, which its older releases do not expect.
    if with_modules and cross_encoder.prompts:
        kind = "sentence_transformers.base.modules.transformer.Transformer"
        write_json(folder / MODULES_FILE, [{"idx": 0, "name": "0", "path": "", "type": kind}])
        write_json(folder / SBERT_TEXT_FILE, {"transformer_task": "sequence-classification"})
