"""What a cross-encoder declares beside its weights: prompts, and the activation of its score."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bertsmith.checkpoint.config import CONFIG_FILE
from bertsmith.errors import InputError
from bertsmith.files import hub
from bertsmith.files.atomic import write_json
from bertsmith.files.model_files import MODULES_FILE, ModelFiles
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.vocabulary import Vocabulary

# What its sentence encoders and its cross-encoders share: the list of modules, prompts, and settings for text.
MODEL_SETTINGS_FILE = "config_sentence_transformers.json"
TEXT_SETTINGS_FILE = "sentence_bert_config.json"
# What a save of ours may have written, and the next one must not leave behind.
SBERT_FILES = (
    MODULES_FILE,
    MODEL_SETTINGS_FILE,
    TEXT_SETTINGS_FILE,
    "1_Pooling/config.json",
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
)
# Its first releases named the file after the family.
_OLD_TEXT_SETTINGS_FILES = tuple(
    f"sentence_{family}_config.json" for family in ("roberta", "distilbert", "camembert", "xlm-roberta")
)
_SETTINGS_THAT_WE_LACK = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
)
_MOST_NAMES_SHOWN = 20


@dataclass(frozen=True)
class Prompts:
    """Words that the model was trained to find in front of a text, such as "query: "."""

    by_name: Mapping[str, str] = field(default_factory=dict)
    default_name: str | None = None

    @staticmethod
    def read(settings: Mapping[str, Any], model: str) -> "Prompts":
        stored, default_name = settings.get("prompts") or {}, settings.get("default_prompt_name")
        if not isinstance(stored, dict) or not all(isinstance(text, str | None) for text in stored.values()):
            raise InputError(f"The prompts in {MODEL_SETTINGS_FILE} of {model} are damaged. Restore the file.")
        if default_name is not None and default_name not in list(stored):
            raise InputError(
                f"The default_prompt_name in {MODEL_SETTINGS_FILE} of {model} is not among its prompts. Correct it."
            )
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
        """By the names that sentence-transformers looks for. It saves an empty "document" beside any other."""
        declared = [self.by_name[name] for name in ("document", "passage", "corpus") if name in self.by_name]
        return next(filter(None, declared), "") if declared else self.default

    def named(self, name: str, model: str) -> str:
        if name in self.by_name:
            return self.by_name[name]
        names = ", ".join(map(repr, list(self.by_name)[:_MOST_NAMES_SHOWN]))
        known = f"It has {names}." if names else "It has none, so give the words themselves with --prompt."
        raise InputError(f"--prompt-name is {name[:80]!r}, and {model} has no such prompt. {known}")

    def stored(self) -> dict[str, Any]:
        return {"prompts": dict(self.by_name), "default_prompt_name": self.default_name}


def not_run(model: str, what: str) -> InputError:
    return InputError(f"{model} computes its outputs with {what}, which bertsmith does not run.")


def torch_class(path: object) -> str:
    """`Tanh`, from `torch.nn.modules.activation.Tanh`. A class from elsewhere keeps its whole path."""
    name = str(path)[:200]
    return name.rpartition(".")[2] if name.startswith("torch.") else name


def text_settings(files: ModelFiles) -> dict[str, Any]:
    """Those of the Transformer module."""
    settings = files.settings(TEXT_SETTINGS_FILE)
    if files.subfolder:
        for name in _OLD_TEXT_SETTINGS_FILES:
            settings = settings or files.settings(name)
    return settings


def check_text_settings(files: ModelFiles, task: str, output: str) -> None:
    """Refuses a Transformer module that does anything but `task`, or gives anything but `output`."""
    settings = text_settings(files)
    for key in _SETTINGS_THAT_WE_LACK:
        if settings.get(key):
            raise not_run(files.name, f"{key} in {TEXT_SETTINGS_FILE}")
    plain = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
    }
    for key, value in plain.items():
        if settings.get(key) not in (None, value):
            raise not_run(files.name, f"the {key} {str(settings[key])[:200]}")


def declared_length(files: ModelFiles) -> int | None:
    length = text_settings(files).get("max_seq_length")
    return length if isinstance(length, int) and length > 0 else None


def with_declared_casing(vocabulary: Vocabulary, files: ModelFiles) -> Vocabulary:
    """`do_lower_case` puts lower-casing in front of whatever the tokenizer does, and keeps accents."""
    pipeline = vocabulary.pipeline
    if pipeline:
        lowercases = any(step.get("type") == "Lowercase" or step.get("lowercase") for step in pipeline.steps())
    else:
        lowercases = vocabulary.lowercase
    if lowercases or not text_settings(files).get("do_lower_case"):
        return vocabulary
    if vocabulary.whitespace:
        raise not_run(files.name, "do_lower_case on a vocabulary of whole words")
    if pipeline is None:
        return replace(vocabulary, lowercase=True, strip_accents=bool(vocabulary.strip_accents))
    steps = [{"type": "Lowercase"}, *filter(None, [pipeline.definition.get("normalizer")])]
    definition = pipeline.definition | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    return replace(vocabulary, lowercase=True, pipeline=Pipeline(definition))


def refuse_setfit(files: ModelFiles) -> None:
    """For a request for labels, which has already failed. This gives the better reason."""
    with suppress(hub.NoAnswer):
        if files.root.find("config_setfit.json") or files.root.find("model_head.pkl"):
            raise InputError(
                f"{files.name} is a SetFit model. Its classifier is a pickle, which can run code, so bertsmith "
                "does not open it. The encoder works here: use embed, or give it a new classifier with "
                "`bertsmith finetune --model`."
            )


# The lowest and the highest score that each activation gives.
SCORE_RANGES = {"Sigmoid": (0, 1), "Tanh": (-1, 1)}
# A classifier's scores are probabilities in any case, so its activation must be one that leads to the same.
_ACTIVATIONS_BY_TASK = {"regress": ("Sigmoid", "Tanh"), "multilabel": ("Sigmoid",), "classify": ()}


@dataclass(frozen=True)
class CrossEncoder:
    """The defaults are those of a model that declares nothing."""

    activation: str | None = None  # the name of its class in torch.nn
    prompts: Prompts = field(default_factory=Prompts)

    def activate(self, logits: Tensor) -> Tensor:
        if self.activation == "Sigmoid":
            return logits.sigmoid()
        return logits.tanh() if self.activation == "Tanh" else logits

    def config(self) -> dict[str, Any]:
        """For `config.json`, where releases before 4 read the first key, and releases 4 and 5 the second."""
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
    elif modules := files.root.modules():
        if others := [module.kind for module in modules if module.kind != "Transformer"]:
            raise not_run(files.name, ", ".join(others[:16]))
        check_text_settings(files, "sequence-classification", "logits")

    config = files.settings(CONFIG_FILE)
    nested = config.get("sentence_transformers")
    declared = (
        settings.get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    activation = torch_class(declared) if declared else None
    if activation not in (None, "Identity", *_ACTIVATIONS_BY_TASK[task]):
        raise not_run(files.name, f"the activation {activation} for the task {task}")
    return CrossEncoder(activation, Prompts.read(settings, files.name))


def write_cross_encoder(folder: Path, cross_encoder: CrossEncoder, with_modules: bool) -> None:
    """Nothing, for a model that declares nothing."""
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
