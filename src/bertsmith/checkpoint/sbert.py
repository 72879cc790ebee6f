"""What sentence-transformers (SBERT) stores beside the encoder: prompts, text settings and a cross-encoder's score.

A sentence encoder's pooling is in `pooling.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import CONFIG_FILE, MODULES_FILE
from bertsmith.notes import option
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.vocabulary import Vocabulary

MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
TEXT_SETTINGS_FILE = "sentence_bert_config.json"
# What a save of ours may have written, and the next one must not leave behind.
SBERT_FILES = (
    *(MODULES_FILE, MODEL_SETTINGS_FILE, TEXT_SETTINGS_FILE),
    *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
)
_UNSUPPORTED_TEXT_SETTINGS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)
# The lowest and the highest score that each activation gives.
SCORE_RANGES = {"Sigmoid": (0, 1), "Tanh": (-1, 1)}
# A classifier's scores are always probabilities, so its activation must be one that gives the same.
_ACTIVATIONS_BY_TASK = {"regress": ("Sigmoid", "Tanh"), "multilabel": ("Sigmoid",), "classify": ()}


@dataclass(frozen=True)
class Prompts:
    """The prefixes that the model was trained to find in front of a text, such as "query: "."""

    by_name: Mapping[str, str] = field(default_factory=dict)
    default_name: str | None = None

    @staticmethod
    def read(settings: Mapping[str, Any], model: str) -> "Prompts":
        stored, default_name = settings.get("prompts") or {}, settings.get("default_prompt_name")
        where = f"{MODEL_SETTINGS_FILE} of {model}"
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
        """Found by the names that sentence-transformers tries. It saves an empty "document" beside any other."""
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


def unsupported(model: str, what: str) -> InputError:
    return InputError(f"{model} computes its outputs with {what}, which bertsmith does not run.")


def torch_class_name(path: object) -> str:
    """Returns `Tanh` for `torch.nn.modules.activation.Tanh`. A class from elsewhere keeps its whole path."""
    name = str(path)[:200]
    return name.rpartition(".")[2] if name.startswith("torch.") else name


def text_settings(files: ModelFiles) -> dict[str, Any]:
    """Returns the settings of the Transformer module."""
    settings = files.settings(TEXT_SETTINGS_FILE)
    if files.subfolder:  # the first releases named the file after the family
        for family in ("roberta", "distilbert", "camembert", "xlm-roberta"):
            settings = settings or files.settings(f"sentence_{family}_config.json")
    return settings


def check_text_settings(files: ModelFiles, task: str, output: str) -> None:
    """Refuses a Transformer module that does anything but `task`, or returns anything but `output`."""
    settings = text_settings(files)
    for key in _UNSUPPORTED_TEXT_SETTINGS:
        if settings.get(key):
            raise unsupported(files.name, f"{key} in {TEXT_SETTINGS_FILE}")
    modality = {"text": {"method": "forward", "method_output_name": output}}
    for key, supported in (("transformer_task", task), ("modality_config", modality)):
        if settings.get(key) not in (None, supported):
            raise unsupported(files.name, f"the {key} {str(settings[key])[:200]}")


def declared_length(files: ModelFiles) -> int | None:
    length = text_settings(files).get("max_seq_length")
    return length if isinstance(length, int) and length > 0 else None


def with_declared_casing(vocabulary: Vocabulary, files: ModelFiles) -> Vocabulary:
    """Applies `do_lower_case`, which lower-cases before whatever the tokenizer does, and keeps accents."""
    pipeline = vocabulary.pipeline
    if pipeline:
        lowercases = any(step.get("type") == "Lowercase" or step.get("lowercase") for step in pipeline.steps())
    else:
        lowercases = vocabulary.lowercase
    if lowercases or not text_settings(files).get("do_lower_case"):
        return vocabulary
    if vocabulary.whitespace:
        raise unsupported(files.name, "do_lower_case on a vocabulary of whole words")
    if pipeline is None:
        return replace(vocabulary, lowercase=True, strip_accents=bool(vocabulary.strip_accents))
    steps = [{"type": "Lowercase"}, *filter(None, [pipeline.definition.get("normalizer")])]
    definition = pipeline.definition | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    return replace(vocabulary, lowercase=True, pipeline=Pipeline(definition))


def refuse_setfit(files: ModelFiles) -> None:
    """Gives a better reason why a request for labels has failed, if the model is from SetFit."""
    if files.root.has("config_setfit.json") or files.root.has("model_head.pkl"):
        raise InputError(
            f"{files.name} is a SetFit model. Its classifier is a pickle, which can run code, so bertsmith does "
            "not open it. Embed with its encoder, or train a new classifier with `bertsmith finetune --model`."
        )


@dataclass(frozen=True)
class CrossEncoder:
    """What a cross-encoder declares beside its weights. The defaults are for a model that declares nothing."""

    activation: str | None = None  # the name of its class in torch.nn
    prompts: Prompts = field(default_factory=Prompts)

    def activate(self, logits: Tensor) -> Tensor:
        if self.activation == "Sigmoid":
            return logits.sigmoid()
        return logits.tanh() if self.activation == "Tanh" else logits

    def config(self) -> dict[str, Any]:
        """Returns its entries in config.json. Releases before 4 read the first, and releases 4 and 5 the second."""
        if self.activation is None:
            return {}
        path = f"torch.nn.{self.activation}"
        return {"sbert_ce_default_activation_function": path, "sentence_transformers": {"activation_fn": path}}


def can_be_cross_encoder(task: str) -> bool:
    return task in _ACTIVATIONS_BY_TASK


def read_cross_encoder(files: ModelFiles, task: str) -> CrossEncoder:
    settings = files.root.settings(MODEL_SETTINGS_FILE)
    if settings.get("model_type") != "CrossEncoder":
        settings = {}
    elif modules := files.modules():
        if others := [module.kind for module in modules if module.kind != "Transformer"]:
            raise unsupported(files.name, ", ".join(others[:16]))
        check_text_settings(files, "sequence-classification", "logits")

    config = files.settings(CONFIG_FILE)
    nested = config.get("sentence_transformers")
    declared = (
        settings.get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    activation = torch_class_name(declared) if declared else None
    if activation not in (None, "Identity", *_ACTIVATIONS_BY_TASK[task]):
        raise unsupported(files.name, f"the activation {activation} for the task {task}")
    return CrossEncoder(activation, Prompts.read(settings, files.name))


def write_cross_encoder(folder: Path, cross_encoder: CrossEncoder, with_modules: bool) -> None:
    if not (cross_encoder.activation or cross_encoder.prompts):
        return
    activation = cross_encoder.activation and f"torch.nn.{cross_encoder.activation}"
    settings = {"model_type": "CrossEncoder", "activation_fn": activation, **cross_encoder.prompts.stored()}
    write_json(folder / MODEL_SETTINGS_FILE, settings)
    # sentence-transformers reads the prompts only beside a list of modules, which its older releases do not expect.
    if with_modules and cross_encoder.prompts:
        kind = "sentence_transformers.base.modules.transformer.Transformer"
        write_json(folder / MODULES_FILE, [{"idx": 0, "name": "0", "path": "", "type": kind}])
        write_json(folder / TEXT_SETTINGS_FILE, {"transformer_task": "sequence-classification"})
