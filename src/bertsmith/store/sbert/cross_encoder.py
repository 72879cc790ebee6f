"""What a cross-encoder declares beside its weights: prompts, and the activation of its score."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from bertsmith.disk.atomic import write_json
from bertsmith.disk.model_files import MODULES_FILE, ModelFiles
from bertsmith.store.config import CONFIG_FILE
from bertsmith.store.sbert.settings import (
    MODEL_SETTINGS_FILE,
    TEXT_SETTINGS_FILE,
    Prompts,
    check_text_settings,
    not_run,
    torch_class,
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
