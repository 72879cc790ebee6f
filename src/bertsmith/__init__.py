"""From raw text to a working BERT, in English or Chinese."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bertsmith.errors import InputError
    from bertsmith.nn.bert import Bert
    from bertsmith.nn.config import BertConfig
    from bertsmith.text.tokenizer import Tokenizer
    from bertsmith.workflows.audit import audit
    from bertsmith.workflows.convert import convert
    from bertsmith.workflows.distill import distill
    from bertsmith.workflows.finetune import finetune
    from bertsmith.workflows.model import Model, load
    from bertsmith.workflows.pretrain import pretrain
    from bertsmith.workflows.vocab import train_vocab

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
    "Model": "workflows.model",
    "Tokenizer": "text.tokenizer",
    "audit": "workflows.audit",
    "convert": "workflows.convert",
    "distill": "workflows.distill",
    "finetune": "workflows.finetune",
    "load": "workflows.model",
    "pretrain": "workflows.pretrain",
    "train_vocab": "workflows.vocab",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")
    return getattr(import_module(f"bertsmith.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
