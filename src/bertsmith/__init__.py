"""From raw text to a working BERT, in English or Chinese."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertsmith.api import audit, convert, distill, finetune, load, pretrain, train_vocab
from bertsmith.errors import InputError

if TYPE_CHECKING:
    from bertsmith.estimators import TextClassifier, TextEncoder, TextRegressor
    from bertsmith.model import Model
    from bertsmith.nn.bert import Bert
    from bertsmith.nn.config import BertConfig
    from bertsmith.text.tokenizer import Tokenizer

__version__ = "0.1.0"
__all__ = [
    "Bert",
    "BertConfig",
    "InputError",
    "Model",
    "TextClassifier",
    "TextEncoder",
    "TextRegressor",
    "Tokenizer",
    "audit",
    "convert",
    "distill",
    "finetune",
    "load",
    "pretrain",
    "train_vocab",
]

# Imported on first use, because importing torch takes seconds.
_LAZY_CLASSES = {"Bert": "nn.bert", "BertConfig": "nn.config", "Model": "model", "Tokenizer": "text.tokenizer"}
_LAZY_CLASSES |= dict.fromkeys(("TextClassifier", "TextEncoder", "TextRegressor"), "estimators")


def __getattr__(name: str) -> Any:
    if name not in _LAZY_CLASSES:
        raise AttributeError(f"module 'bertsmith' has no attribute {name!r}")
    return getattr(import_module(f"bertsmith.{_LAZY_CLASSES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
