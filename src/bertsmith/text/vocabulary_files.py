"""Reading and writing a tokenizer's files."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json, write_text
from bertsmith.files.lines import MAX_TOKENS, check_bytes
from bertsmith.files.model_files import ModelFiles, refuse_foreign_checkpoint
from bertsmith.files.paths import VOCABULARY_FILES, user_path
from bertsmith.notes import counted, warn
from bertsmith.options import AnyPath
from bertsmith.text.backend import SPACES, standard_backend
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.template import Template
from bertsmith.text.vocabulary import CONTINUATION, Added, Specials, Vocabulary
from bertsmith.text.word_vocab import is_pickle, read_word_vocab

# What the files beside a vocabulary say: the tokenizer's class, its special tokens, and tokens added later.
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


# Reading a tokenizer that is not BERT's own, and telling it from one that is.
_SENTENCEPIECE_FILES = ("sentencepiece.bpe.model", "spiece.model", "tokenizer.model", "spm.model")
_USUAL_NAMES = Specials("<pad>", "<unk>", "<s>", "</s>", "<mask>")
# From the keys of tokenizer_config.json to those of BERT's normalizer.
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def splits_as_bert(pipeline: Pipeline) -> bool:
    normalizer = pipeline.definition.get("normalizer") or {}
    return (
        pipeline.kind == "WordPiece"
        and pipeline.model.get("continuing_subword_prefix", CONTINUATION) == CONTINUATION
        and pipeline.model.get("max_input_chars_per_word", 100) == 100
        and normalizer.get("type") == "BertNormalizer"
        and normalizer.get("clean_text", True)
        and pipeline.definition.get("pre_tokenizer") == {"type": "BertPreTokenizer"}
    )


def wraps_as_bert(pipeline: Pipeline, specials: Specials) -> bool:
    """Also if the file has no template, as `BertTokenizer` then adds its own."""
    post_processor = pipeline.without_vocabulary().post_processor
    if post_processor is None:
        return True
    vocab = pipeline.model["vocab"]
    cls, sep = vocab.get(specials.cls), vocab.get(specials.sep)
    return Template.learn(post_processor) == Template((cls,), (sep,), (sep,), 1)


def without_tokenizer_json(files: ModelFiles, settings: TokenizerSettings) -> dict[str, Any]:
    """What that file would hold, for a RoBERTa that was saved as vocab.json and merges.txt. Others are refused."""
    if settings.class_name == "RobertaTokenizer":
        vocab, merges = files.find("vocab.json"), files.find("merges.txt")
        if vocab and merges:
            try:
                backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
            except Exception as error:  # the library raises nothing narrower
                raise ValueError(error) from None
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
            cls, sep = settings.special("cls") or _USUAL_NAMES.cls, settings.special("sep") or _USUAL_NAMES.sep
            ids = backend.get_vocab()
            backend.post_processor = processors.RobertaProcessing(
                (sep, ids[sep]), (cls, ids[cls]), add_prefix_space=False
            )
            return json.loads(backend.to_str())
    remedy = "Open it with AutoTokenizer of transformers, whose save_pretrained writes that file."
    if sentencepiece := next(filter(files.find, _SENTENCEPIECE_FILES), None):
        raise InputError(
            f"{files.name} has a SentencePiece model, {sentencepiece}, and no tokenizer.json. {remedy}"
        )
    if files.find("vocab.txt"):
        raise InputError(f"{files.name} has a {settings.class_name} tokenizer and no tokenizer.json. {remedy}")
    raise InputError(f"{files.name} has no vocab.txt or tokenizer.json. Copy the model's vocabulary into it.")


def pipeline_vocabulary(name: str, stored: dict[str, Any], settings: TokenizerSettings, cased: bool) -> Vocabulary:
    pipeline = Pipeline(_with_settings(stored, settings))
    tokens = pipeline.tokens()
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"The vocabulary of {name} is too large: the limit is {MAX_TOKENS:,} tokens.")
    steps = pipeline.without_vocabulary()
    template = Template.learn(steps.post_processor)
    if template is None:
        raise InputError(
            f"The tokenizer.json of {name} does not put special tokens before, between and after two texts, as in "
            "`[CLS] A [SEP] B [SEP]` or `<s> A </s></s> B </s>`. Give it such a post_processor."
        )
    if max(template.ids) >= len(tokens):
        raise ValueError("the template has an id that the vocabulary lacks")
    lowercase = steps.normalizer is not None and steps.normalizer.normalize_str("A").endswith("a")
    if cased and lowercase:
        raise InputError(
            f"The tokenizer.json of {name} lower-cases text, and is taken as it is. Leave out --cased."
        )
    specials = _specials(name, pipeline, tokens, template, settings)
    kept = settings.kept
    if settings.is_bert and not (splits_as_bert(pipeline) and wraps_as_bert(pipeline, specials)):
        warn(
            f"The tokenizer.json of {name} differs from what {settings.class_name} does. bertsmith follows the "
            "file, and transformers 5 the class."
        )
        kept["tokenizer_class"] = GENERIC_CLASS
    if (
        kept.setdefault("tokenizer_class", GENERIC_CLASS) == GENERIC_CLASS
        and template.separator_in_first is not None
    ):
        kept.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    return Vocabulary(tokens, lowercase, specials=specials, pipeline=pipeline, settings=kept)


def _with_settings(stored: dict[str, Any], settings: TokenizerSettings) -> dict[str, Any]:
    """tokenizer.json with what `transformers` takes from the other files, and with no truncation or padding."""
    added = list(settings.added.values())
    definition: dict[str, Any] = stored | {"truncation": None, "padding": None, "added_tokens": added}
    config = settings.config
    normalizer, pre_tokenizer = stored.get("normalizer") or {}, stored.get("pre_tokenizer") or {}
    if normalizer.get("type") == "BertNormalizer" and not settings.is_generic:
        given = {own: config[key] for key, own in _NORMALIZER_KEYS.items() if key in config}
        definition["normalizer"] = normalizer | given
    if pre_tokenizer.get("type") == "ByteLevel" and "add_prefix_space" in config and not settings.is_generic:
        definition["pre_tokenizer"] = pre_tokenizer | {"add_prefix_space": bool(config["add_prefix_space"])}
    known = {token["content"] for token in settings.added.values()}
    if isinstance(mask := config.get("mask_token"), dict) and mask["content"] not in known:
        index = Pipeline(definition).tokens().index(mask["content"])
        added.append(added_token(index, mask | {"special": True}))
    if markers := [marker for marker in settings.extra_specials if marker not in known]:
        tokens = Pipeline(definition).tokens()
        added += [
            added_token(tokens.index(marker), {"content": marker, "normalized": False, "special": True})
            for marker in markers
            if marker in tokens
        ]
    added.sort(key=lambda token: token["id"])
    return definition


def _specials(
    name: str, pipeline: Pipeline, tokens: tuple[str, ...], template: Template, settings: TokenizerSettings
) -> Specials:
    known = set(filter(None, tokens))

    def find(role: str) -> str:
        names = (settings.special(role), getattr(Specials(), role), getattr(_USUAL_NAMES, role))
        return next((token for token in names if token in known), "")

    unknown_id = pipeline.model.get("unk_id")
    unknown = pipeline.model.get("unk_token") if unknown_id is None else tokens[unknown_id]
    if unknown and unknown not in known:
        raise InputError(f"The vocabulary {name} lacks its unknown token, {unknown}. Restore or download it.")
    specials = Specials(
        pad=find("pad"),
        unk=unknown or find("unk"),  # byte-level BPE needs none
        cls=tokens[template.opening[0]],
        sep=tokens[template.closing[-1]],
        mask=find("mask"),
    )
    if missing := [f"{role}_token" for role in ("pad", "mask") if not getattr(specials, role)]:
        raise InputError(
            f"The vocabulary {name} lacks a {' and a '.join(missing)}. Set it in tokenizer_config.json."
        )
    return specials


_MAX_BYTES = 2**27
_SPECIALS = Specials()._asdict()
_MARKER = re.compile(r"\[.+\]|<.+>")
# `BertTokenizer` would put BERT's splitting in place of that of tokenizer.json.
_GENERIC_TOKENIZER = {
    "tokenizer_class": GENERIC_CLASS,
    "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
}


def open_vocabulary(source: AnyPath, cased: bool = False) -> Vocabulary:
    """From a vocabulary file, a folder or a name on the hub. `cased` overrides what the files say."""
    vocabulary = _open(source, cased)
    # It may go to a BERT of ours, which must not be saved with the tokenizer class of another family.
    return vocabulary if vocabulary.pipeline else replace(vocabulary, settings={})


def _open(source: AnyPath, cased: bool) -> Vocabulary:
    path = user_path(source)
    if path.suffix.lower() != ".txt" and not path.is_file():
        return read_vocabulary(ModelFiles.locate(source), cased)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    refuse_foreign_checkpoint(path)
    if is_pickle(path):
        check_bytes(path, _MAX_BYTES, "a vocabulary")
        return read_word_vocab(path.read_bytes(), str(path))
    if path.name in VOCABULARY_FILES:
        return read_vocabulary(ModelFiles(str(path), path.parent), cased)
    # Settings in the same folder describe its vocab.txt, not this file.
    return _settled(Vocabulary(read_token_lines(path)), str(path), False if cased else None)


def read_vocabulary(files: ModelFiles, cased: bool = False) -> Vocabulary:
    stored = files.settings("tokenizer.json")
    try:
        settings = TokenizerSettings.read(files, stored)
        if not stored and not ((settings.is_bert or settings.is_generic) and files.find("vocab.txt")):
            stored = without_tokenizer_json(files, settings)
        specials = Specials(*(settings.special(role) or name for role, name in _SPECIALS.items()))
        if stored and not _is_our_kind(stored, settings, specials):
            return pipeline_vocabulary(files.name, stored, settings, cased)
        return _bert_vocabulary(files, stored, settings, specials, cased)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"The tokenizer files of {files.name} are damaged. Restore or download them.") from None


def _is_our_kind(stored: dict[str, Any], settings: TokenizerSettings, specials: Specials) -> bool:
    """Whether a list of tokens and a few flags say all that this tokenizer.json does."""
    if _splits_on_spaces(stored):
        return True
    added = (token for token in settings.added.values() if token["content"] not in specials)
    if any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added):
        return False
    pipeline = Pipeline(stored)
    return splits_as_bert(pipeline) and wraps_as_bert(pipeline, specials)


def _bert_vocabulary(
    files: ModelFiles, stored: dict[str, Any], settings: TokenizerSettings, specials: Specials, cased: bool
) -> Vocabulary:
    config, normalizer = settings.config, stored.get("normalizer") or {}
    lines = _lines(files, stored, settings)
    added = {token["content"]: token["normalized"] for token in settings.added.values()}
    added |= {marker: False for marker in settings.extra_specials if marker in lines and marker not in added}
    vocabulary = Vocabulary(
        lines,
        strip_accents=config.get("strip_accents", normalizer.get("strip_accents")),
        split_hanzi=bool(config.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True))),
        specials=specials,
        added=tuple(Added(content, normalized) for content, normalized in added.items() if content not in specials),
        whitespace=_splits_on_spaces(stored),
        settings=settings.kept if settings.is_bert or settings.is_generic else {},
    )
    _check_added_ids(files.name, vocabulary, settings)
    lowercase = config.get("do_lower_case", normalizer.get("lowercase"))
    return _settled(vocabulary, files.name, False if cased or vocabulary.whitespace else lowercase)


def _check_added_ids(name: str, vocabulary: Vocabulary, settings: TokenizerSettings) -> None:
    """An added token takes the next id after the lines, so a lost line would give it another's embedding."""
    for index, token in settings.added.items():
        found = vocabulary.ids.get(token["content"], -1)
        if found >= len(vocabulary.lines) and found != index:
            raise InputError(
                f"The added token {token['content'][:80]!r} of {name} has the id {index:,}, and the vocabulary "
                f"before it has {found:,} tokens. Restore the vocabulary that it was added to."
            )


def _splits_on_spaces(stored: dict[str, Any]) -> bool:
    pattern = (stored.get("pre_tokenizer") or {}).get("pattern")
    return stored.get("model", {}).get("type") == "WordLevel" and pattern == {"Regex": SPACES}


def _lines(files: ModelFiles, stored: dict[str, Any], settings: TokenizerSettings) -> tuple[str, ...]:
    path = files.find("vocab.txt")
    if path is None:
        return Pipeline({"model": stored["model"]}).tokens()
    lines = read_token_lines(path)
    if stored_ids := stored.get("model", {}).get("vocab"):
        added_ids = {token["content"]: index for index, token in settings.added.items()}
        _check_agreement(files, added_ids | Vocabulary(lines).ids, added_ids | stored_ids)
    return lines


def _check_agreement(files: ModelFiles, ids: dict[str, int], stored_ids: dict[str, int]) -> None:
    if ids == stored_ids:
        return
    # Writers differ on the tokens that hold white space, which no text can have.
    differing = sorted({token for token, _ in ids.items() ^ stored_ids.items() if token.split() == [token]})
    if differing:
        raise InputError(
            f"The vocab.txt ({len(ids):,} tokens) and tokenizer.json ({len(stored_ids):,}) of {files.name} "
            f"disagree on {counted(len(differing), 'token')}, such as {differing[0][:80]!r}. "
            f"Delete the one that is cut short or outdated, in {files.folder / files.subfolder}."
        )


def read_token_lines(path: Path) -> tuple[str, ...]:
    check_bytes(path, _MAX_BYTES, "a vocabulary")
    try:
        text = path.read_text(encoding="utf-8-sig").rstrip("\n \t")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8. Save the vocabulary as UTF-8.") from None
    if text.count("\n") >= MAX_TOKENS:
        raise InputError(f"{path} is too large for a vocabulary: the limit is {MAX_TOKENS:,} lines.")
    # Not `splitlines` or a bare `strip`: U+2028 is a token of Google's Chinese vocabulary.
    return tuple(line.strip(" \t") for line in text.split("\n"))


def _settled(vocabulary: Vocabulary, name: str, lowercase: bool | None) -> Vocabulary:
    if missing := [token for token in vocabulary.specials if token not in vocabulary.lines]:
        raise InputError(f"The vocabulary {name} lacks {', '.join(missing)}. Add each as a line at its end.")
    unusable = [n + 1 for n, line in enumerate(vocabulary.lines) if vocabulary.ids.get(line) != n]
    if unusable:
        warn(
            f"The vocabulary {name} has {counted(len(unusable), 'blank or repeated line')}, first at line "
            f"{unusable[0]}. Each keeps its id, and a repeated token takes the id of its last line."
        )
    if lowercase is None:
        lettered = [t for t in vocabulary.lines if t.lower() != t.upper() and not _MARKER.fullmatch(t)]
        lowercase = sum(token != token.lower() for token in lettered) <= len(lettered) / 100
        reading = "uncased, as it has next to no capitals" if lowercase else "cased, as it has capitals"
        warn(f"The vocabulary {name} has no tokenizer settings. Reading it as {reading}.")
    return replace(vocabulary, lowercase=bool(lowercase))


def write_token_lines(path: Path, vocabulary: Vocabulary) -> None:
    write_text(path, "".join(f"{line}\n" for line in vocabulary.lines))


def write_vocabulary(folder: Path, vocabulary: Vocabulary, max_length: int | None = None) -> None:
    config = {f"{role}_token": name for role, name in vocabulary.specials._asdict().items() if name}
    if vocabulary.pipeline:
        write_text(folder / "tokenizer.json", json.dumps(vocabulary.pipeline.definition, ensure_ascii=False))
        config = vocabulary.settings | config
    else:
        write_token_lines(folder / "vocab.txt", vocabulary)
        write_text(folder / "tokenizer.json", standard_backend(vocabulary).to_str())
        config = {
            "tokenizer_class": "BertTokenizer",
            **(_GENERIC_TOKENIZER if vocabulary.whitespace else vocabulary.settings),
            "do_lower_case": vocabulary.lowercase,
            "strip_accents": vocabulary.strip_accents,
            "tokenize_chinese_chars": vocabulary.split_hanzi,
            **config,
        }
    if max_length:
        config["model_max_length"] = max_length
    write_json(folder / "tokenizer_config.json", config)
