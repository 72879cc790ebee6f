"""A `tokenizer.json` that is not BERT's own, carried out as it is by the `tokenizers` library."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from bertsmith.errors import InputError


def unusable_name(index: int) -> str:
    """A name that keeps an id taken. No word can match it, because it has a space."""
    return f"[unusable {index}]"


@dataclass(frozen=True)
class Pipeline:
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
        """Each normalizer and pre-tokenizer, also those within a sequence."""
        waiting = [self.definition.get("normalizer"), self.definition.get("pre_tokenizer")]
        while waiting:
            if step := waiting.pop():
                waiting += step.get("normalizers", []) + step.get("pretokenizers", [])
                yield step

    def without_vocabulary(self) -> tokenizers.Tokenizer:
        """The steps before and after the model, which are quick to load."""
        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        return _load(self.definition | {"model": model, "added_tokens": []})

    def whole(self) -> tokenizers.Tokenizer:
        return _load(self.definition)

    def plain(self, specials: Collection[str], ids: dict[str, int]) -> tokenizers.Tokenizer:
        """A tokenizer that adds no special token, and reads one that is typed in a text as ordinary text.

        They get other names for that, as a Unigram model would find `<s>` among its own pieces.
        """
        names = {token: unusable_name(ids[token]) for token in specials}
        added: list[dict[str, Any]] = [
            token | {"content": names.get(token["content"], token["content"]), "special": token["content"] in names}
            for token in self.added_tokens
        ]
        changes = {"model": _renamed(self.model, names), "added_tokens": added, "post_processor": None}
        backend = _load(self.definition | changes)
        backend.encode_special_tokens = True
        for token in added:
            if backend.token_to_id(token["content"]) != token["id"]:
                raise InputError(
                    f"The tokenizer files disagree on the id of the added token {token['content'][:40]!r}. "
                    "Restore or download them."
                )
        return backend


def _renamed(model: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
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
        model["dropout"] = None  # a text always has the same ids
    return model


def _load(definition: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"The tokenizers library cannot read tokenizer.json ({str(error)[:200]}). "
            "Upgrade tokenizers, or restore the file."
        ) from None
