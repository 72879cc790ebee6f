"""The content of Hugging Face's tokenizer files: `tokenizer.json`, and the settings in the files beside it."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles

# The class of `transformers` that runs tokenizer.json as it is. The others replace some of its steps.
GENERIC_CLASS = "PreTrainedTokenizerFast"
_GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")
_BERT_CLASSES = tuple(
    f"{name}Tokenizer"
    for name in (
        *("Bert", "DistilBert", "Electra", "Ernie", "ConvBert", "MobileBert", "SqueezeBert", "LayoutLM", "Lxmert"),
        *("DPRContextEncoder", "DPRQuestionEncoder", "DPRReader", "Realm", "RetriBert"),
    )
)
# These split text with Python code or a dictionary of their own, which the files do not describe.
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


def unusable_name(index: int) -> str:
    """A placeholder token that reserves an id. No word can match it, because it has a space."""
    return f"[unusable {index}]"


@dataclass(frozen=True)
class Pipeline:
    """A `tokenizer.json`, which the `tokenizers` library runs as it is."""

    definition: dict[str, Any] = field(hash=False, repr=False)  # the content of the file

    @property
    def model(self) -> dict[str, Any]:
        return self.definition["model"]

    @property
    def kind(self) -> str:
        """WordPiece, BPE, Unigram or WordLevel. Old files do not say which."""
        if "type" in self.model:
            return self.model["type"]
        if "merges" in self.model:
            return "BPE"
        if isinstance(self.model["vocab"], list):
            return "Unigram"
        return "WordPiece" if "continuing_subword_prefix" in self.model else "WordLevel"

    @property
    def added_tokens(self) -> list[dict[str, Any]]:
        return self.definition.get("added_tokens") or []

    def tokens(self) -> tuple[str, ...]:
        """The token of each id. It is empty for an id that is not in use."""
        vocab = self.model["vocab"]
        if isinstance(vocab, list):
            by_id = {index: token for index, (token, _) in enumerate(vocab)}
        else:
            by_id = {index: token for token, index in vocab.items()}
        by_id |= {token["id"]: token["content"] for token in self.added_tokens}
        if max(by_id, default=0) > 2 * len(by_id):
            raise ValueError("most ids have no token")
        return tuple(by_id.get(index, "") for index in range(max(by_id, default=0) + 1))

    def steps(self) -> Iterator[dict[str, Any]]:
        """Each normalizer and pre-tokenizer, including those inside a `Sequence`."""
        pending = [self.definition.get("normalizer"), self.definition.get("pre_tokenizer")]
        while pending:
            if step := pending.pop():
                pending += step.get("normalizers", []) + step.get("pretokenizers", [])
                yield step

    def without_vocabulary(self) -> tokenizers.Tokenizer:
        """The steps before and after the model, which are quick to load."""
        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        return _load(self.definition | {"model": model, "added_tokens": []})

    def load(self) -> tokenizers.Tokenizer:
        return _load(self.definition)

    def load_plain(self, specials: Collection[str], ids: dict[str, int]) -> tokenizers.Tokenizer:
        """A tokenizer that adds no special token, and reads one that occurs in a text as ordinary text.

        The special tokens are renamed, because a Unigram model would find `<s>` among its own pieces.
        """
        names = {token: unusable_name(ids[token]) for token in specials}
        added: list[dict[str, Any]] = [
            token | {"content": names.get(token["content"], token["content"]), "special": token["content"] in names}
            for token in self.added_tokens
        ]
        changes = {"model": _rename_tokens(self.model, names), "added_tokens": added, "post_processor": None}
        backend = _load(self.definition | changes)
        backend.encode_special_tokens = True
        for token in added:
            if backend.token_to_id(token["content"]) != token["id"]:
                raise InputError(
                    f"The tokenizer files disagree on the id of the added token {token['content'][:40]!r}. "
                    "Restore or download them."
                )
        return backend


def _rename_tokens(model: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    model = dict(model)
    if isinstance(model["vocab"], list):
        model["vocab"] = [(names.get(token, token), score) for token, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(token, token): index for token, index in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model.get("continuing_subword_prefix") or ""
        merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            (left, right)
            for left, right in merges
            if left not in names and right not in names and left + right.removeprefix(prefix) not in names
        ]
        model["dropout"] = None  # so that a text always has the same ids
    return model


def _load(definition: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"The tokenizers library cannot read tokenizer.json ({str(error)[:200]}). "
            "Upgrade tokenizers, or restore the file."
        ) from None


@dataclass(frozen=True)
class TokenizerSettings:
    """The tokenizer's class, its special tokens, and the tokens that were added later."""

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
        entries = {index: added_token(index, token) for index, token in sorted(added.items())}
        return TokenizerSettings(config | {"tokenizer_class": name}, entries)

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
        """The settings that go into a saved model's tokenizer_config.json."""
        kept = {}
        for key, value in self.config.items():
            if key not in _NOT_KEPT and not key.endswith("_file") and value is not None:
                # tokenizer.json has the special tokens' flags, which would need another form in this file.
                kept[key] = _content(value) if key.endswith("_token") and isinstance(value, dict) else value
        if "additional_special_tokens" in kept:
            kept["additional_special_tokens"] = self.extra_specials
        return kept


def added_token(index: int, given: dict[str, Any]) -> dict[str, Any]:
    """An entry of tokenizer.json's `added_tokens`."""
    flags = {name: bool(given.get(name, default)) for name, default in _ADDED_TOKEN.items()}
    return {"id": index, "content": given["content"], **flags}


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
