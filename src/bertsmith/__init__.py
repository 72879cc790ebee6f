"""From raw text to a working BERT, in English or Chinese."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bertsmith.conversion.run import convert
    from bertsmith.distillation.run import distill
    from bertsmith.errors import InputError
    from bertsmith.finetuning.audit import audit
    from bertsmith.finetuning.run import finetune
    from bertsmith.model import Model, load
    from bertsmith.nn.bert import Bert
    from bertsmith.nn.config import BertConfig
    from bertsmith.pretraining.run import pretrain
    from bertsmith.pretraining.vocabulary import train_vocab
    from bertsmith.text.tokenizer import Tokenizer

__version__ = "0.1.0"
__all__ = [
    "Bert",
    "BertConfig",
    "InputError",
    "Model",
    "Tokenizer",
    "audit",
    "convert",
    "distill",
    "finetune",
    "load",
    "pretrain",
    "train_vocab",
]

# Loaded on first use, because importing torch takes seconds.
_HOMES = {
    "Bert": "nn.bert",
    "BertConfig": "nn.config",
    "InputError": "errors",
    "Model": "model",
    "Tokenizer": "text.tokenizer",
    "audit": "finetuning.audit",
    "convert": "conversion.run",
    "distill": "distillation.run",
    "finetune": "finetuning.run",
    "load": "model",
    "pretrain": "pretraining.run",
    "train_vocab": "pretraining.vocabulary",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")
    return getattr(import_module(f"bertsmith.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
