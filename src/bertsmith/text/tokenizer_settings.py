"""What the files beside a vocabulary say: the tokenizer's class, its special tokens, and tokens added later."""

from dataclasses import dataclass
from typing import Any

from bertsmith.disk.model_files import ModelFiles
from bertsmith.errors import InputError

# The class of `transformers` that runs tokenizer.json as it is. The others put their own steps in its place.
GENERIC_CLASS = "PreTrainedTokenizerFast"
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_BERT_CLASSES = tuple(
    f"{name}Tokenizer"
    for name in (
        *("Bert", "DistilBert", "Electra", "Ernie", "ConvBert", "MobileBert", "SqueezeBert", "LayoutLM", "Lxmert"),
        *("DPRContextEncoder", "DPRQuestionEncoder", "DPRReader", "Realm", "RetriBert"),
    )
)
# These split text with Python code or a dictionary of their own, of which the files say nothing.
_CLASSES_WITH_CODE = ("japanese", "kobert", "bertweet", "phobert", "roformer", "rocbert")
_CLASS_OF_MODEL_TYPE = {
    "bert": "BertTokenizer",
    "camembert": "CamembertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "electra": "ElectraTokenizer",
    "ernie": "BertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# Paths on the machine that saved the model, and what tokenizer.json holds once we have saved it.
_NOT_KEPT = ("name_or_path", "added_tokens_decoder", "model_max_length", "max_len", "is_local", "local_files_only")
_ADDED_TOKEN = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}


@dataclass(frozen=True)
class TokenizerSettings:
    config: dict[str, Any]  # tokenizer_config.json, with special_tokens_map.json and the class filled in
    added: dict[int, dict[str, Any]]  # by id, in the form of tokenizer.json

    @staticmethod
    def read(files: ModelFiles, stored: dict[str, Any]) -> "TokenizerSettings":
        """`stored` is the content of tokenizer.json."""
        config, model_config = files.settings("tokenizer_config.json"), files.settings("config.json")
        # `transformers` reads the older file only where the newer one lacks its list of added tokens.
        if "added_tokens_decoder" not in config:
            config = config | files.settings("special_tokens_map.json")
        name = config.get("tokenizer_class") or model_config.get("tokenizer_class")
        name = name or _CLASS_OF_MODEL_TYPE.get(str(model_config.get("model_type")))
        if any(part in str(name).lower() for part in _CLASSES_WITH_CODE) or config.get("auto_map"):
            raise InputError(
                f"{files.name} has a {name or 'custom'} tokenizer, which splits text with code of its own. "
                "bertsmith runs only what a tokenizer.json or a WordPiece vocab.txt describes."
            )
        added = {index: {"content": content} for content, index in files.settings("added_tokens.json").items()}
        added |= {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
        added |= {token["id"]: token for token in stored.get("added_tokens") or []}
        return TokenizerSettings(
            config | {"tokenizer_class": name},
            {index: added_token(index, token) for index, token in sorted(added.items())},
        )

    @property
    def class_name(self) -> str:
        return str(self.config["tokenizer_class"] or GENERIC_CLASS).removesuffix("Fast")

    @property
    def is_generic(self) -> bool:
        return self.class_name in _GENERIC_CLASSES

    @property
    def is_bert(self) -> bool:
        return self.class_name in _BERT_CLASSES

    def special(self, role: str) -> str | None:
        token = self.config.get(f"{role}_token")
        return _content(token) if token else None

    @property
    def extra_specials(self) -> list[str]:
        """Markers such as `[E1]`, which are matched whole in a text."""
        listed = self.config.get("additional_special_tokens") or self.config.get("extra_special_tokens") or []
        return [_content(token) for token in (listed.values() if isinstance(listed, dict) else listed)]

    @property
    def kept(self) -> dict[str, Any]:
        """What a saved model's tokenizer_config.json takes over."""
        kept = {
            key: value
            for key, value in self.config.items()
            if key not in _NOT_KEPT and not key.endswith("_file") and value is not None
        }
        # tokenizer.json has their flags, and this file would need another form for them than the older one has.
        kept |= {
            key: _content(value)
            for key, value in kept.items()
            if key.endswith("_token") and isinstance(value, dict)
        }
        if "additional_special_tokens" in kept:
            kept["additional_special_tokens"] = self.extra_specials
        return kept


def added_token(index: int, given: dict[str, Any]) -> dict[str, Any]:
    flags = {name: bool(given.get(name, default)) for name, default in _ADDED_TOKEN.items()}
    return {"id": index, "content": given["content"], **flags}


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
