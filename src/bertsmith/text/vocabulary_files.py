"""Reading and writing a tokenizer's files.

BERT's tokenizer becomes a list of tokens and a few flags. Any other keeps its `tokenizer.json`, as a `Pipeline`.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from bertsmith.errors import InputError
from bertsmith.files.atomic import write_json, write_text
from bertsmith.files.lines import MAX_TOKENS, check_bytes
from bertsmith.files.model_files import ModelFiles, refuse_foreign_checkpoint
from bertsmith.files.paths import VOCABULARY_FILES, user_path
from bertsmith.notes import counted, option, warn
from bertsmith.options import AnyPath
from bertsmith.text.pickles import is_pickle, read_word_vocab
from bertsmith.text.pipeline import GENERIC_CLASS, Pipeline, TokenizerSettings, added_token
from bertsmith.text.template import Template
from bertsmith.text.vocabulary import CONTINUATION, SPACES, Added, Specials, Vocabulary, standard_backend

_MAX_BYTES = 2**27
_INPUT_NAMES = ["input_ids", "token_type_ids", "attention_mask"]
_MARKER = re.compile(r"\[.+\]|<.+>")
# `BertTokenizer` would replace the pre-tokenizer of tokenizer.json with BERT's.
_GENERIC_TOKENIZER = {"tokenizer_class": GENERIC_CLASS, "model_input_names": _INPUT_NAMES}
_SENTENCEPIECE_FILES = ("sentencepiece.bpe.model", "spiece.model", "tokenizer.model", "spm.model")
_ROBERTA_SPECIALS = Specials("<pad>", "<unk>", "<s>", "</s>", "<mask>")
# From the keys of tokenizer_config.json to those of BERT's normalizer.
_NORMALIZER_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def open_vocabulary(source: AnyPath, cased: bool = False) -> Vocabulary:
    """Opens a vocabulary file, a folder or a name on the hub. `cased` overrides what the files say."""
    vocabulary = _open(source, cased)
    # It may be used for a new BERT, which must not be saved with the tokenizer class of another family.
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
    return _validate(Vocabulary(read_token_lines(path)), str(path), False if cased else None)


def read_vocabulary(files: ModelFiles, cased: bool = False) -> Vocabulary:
    stored = files.settings("tokenizer.json")
    try:
        settings = TokenizerSettings.read(files, stored)
        if not stored and not ((settings.is_bert or settings.is_generic) and files.find("vocab.txt")):
            stored = _build_tokenizer_json(files, settings)
        specials = Specials(*(settings.special(role) or name for role, name in Specials()._asdict().items()))
        if stored and not _is_bert_tokenizer(stored, settings, specials):
            return _pipeline_vocabulary(files.name, stored, settings, cased)
        return _bert_vocabulary(files, stored, settings, specials, cased)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"The tokenizer files of {files.name} are damaged. Restore or download them.") from None


def _is_bert_tokenizer(stored: dict[str, Any], settings: TokenizerSettings, specials: Specials) -> bool:
    """Whether a list of tokens and a few flags describe this tokenizer.json in full."""
    if _splits_on_spaces(stored):
        return True
    added = (token for token in settings.added.values() if token["content"] not in specials)
    if any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added):
        return False
    return _has_bert_steps(Pipeline(stored), specials)


def _has_bert_steps(pipeline: Pipeline, specials: Specials) -> bool:
    """Whether the normalizer, the pre-tokenizer, the model and the template are all BERT's."""
    normalizer = pipeline.definition.get("normalizer") or {}
    if not (
        pipeline.kind == "WordPiece"
        and pipeline.model.get("continuing_subword_prefix", CONTINUATION) == CONTINUATION
        and pipeline.model.get("max_input_chars_per_word", 100) == 100
        and normalizer.get("type") == "BertNormalizer"
        and normalizer.get("clean_text", True)
        and pipeline.definition.get("pre_tokenizer") == {"type": "BertPreTokenizer"}
    ):
        return False
    post_processor = pipeline.without_vocabulary().post_processor
    if post_processor is None:  # `BertTokenizer` then adds its own
        return True
    cls, sep = map(pipeline.model["vocab"].get, (specials.cls, specials.sep))
    return Template.from_post_processor(post_processor) == Template((cls,), (sep,), (sep,), 1)


def _bert_vocabulary(
    files: ModelFiles, stored: dict[str, Any], settings: TokenizerSettings, specials: Specials, cased: bool
) -> Vocabulary:
    config, normalizer = settings.config, stored.get("normalizer") or {}
    lines = _token_lines(files, stored, settings)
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
    return _validate(vocabulary, files.name, False if cased or vocabulary.whitespace else lowercase)


def _check_added_ids(name: str, vocabulary: Vocabulary, settings: TokenizerSettings) -> None:
    """An added token takes the next id after the lines, so a lost line would give it the wrong embedding."""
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


def _token_lines(files: ModelFiles, stored: dict[str, Any], settings: TokenizerSettings) -> tuple[str, ...]:
    """The tokens of vocab.txt, which must agree with those of tokenizer.json, or else those of tokenizer.json."""
    path = files.find("vocab.txt")
    if path is None:
        return Pipeline({"model": stored["model"]}).tokens()
    lines = read_token_lines(path)
    if not (stored_ids := stored.get("model", {}).get("vocab")):
        return lines
    added_ids = {token["content"]: index for index, token in settings.added.items()}
    ids, stored_ids = added_ids | Vocabulary(lines).ids, added_ids | stored_ids
    if ids == stored_ids:
        return lines
    # Writers differ on the tokens that hold white space, which no text can have.
    if differing := sorted({token for token, _ in ids.items() ^ stored_ids.items() if token.split() == [token]}):
        raise InputError(
            f"The vocab.txt ({len(ids):,} tokens) and tokenizer.json ({len(stored_ids):,}) of {files.name} "
            f"disagree on {counted(len(differing), 'token')}, such as {differing[0][:80]!r}. "
            f"Delete the one that is cut short or outdated, in {files.folder / files.subfolder}."
        )
    return lines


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


def _validate(vocabulary: Vocabulary, name: str, lowercase: bool | None) -> Vocabulary:
    """Checks the tokens, and infers `lowercase` from them if it is None."""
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
        casing = "uncased, as it has almost no capitals" if lowercase else "cased, as it has capitals"
        warn(f"The vocabulary {name} has no tokenizer settings. Reading it as {casing}.")
    return replace(vocabulary, lowercase=bool(lowercase))


def _build_tokenizer_json(files: ModelFiles, settings: TokenizerSettings) -> dict[str, Any]:
    """Builds the missing tokenizer.json for a RoBERTa with vocab.json and merges.txt. Others are refused."""
    is_roberta = settings.class_name == "RobertaTokenizer"
    if is_roberta and (vocab := files.find("vocab.json")) and (merges := files.find("merges.txt")):
        try:
            backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(error) from None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        cls = settings.special("cls") or _ROBERTA_SPECIALS.cls
        sep = settings.special("sep") or _ROBERTA_SPECIALS.sep
        ids = backend.get_vocab()
        backend.post_processor = processors.RobertaProcessing(
            (sep, ids[sep]), (cls, ids[cls]), add_prefix_space=False
        )
        return json.loads(backend.to_str())
    remedy = "Open it with AutoTokenizer of transformers, whose save_pretrained writes that file."
    if model := next(filter(files.find, _SENTENCEPIECE_FILES), None):
        raise InputError(f"{files.name} has a SentencePiece model, {model}, and no tokenizer.json. {remedy}")
    if files.find("vocab.txt"):
        raise InputError(f"{files.name} has a {settings.class_name} tokenizer and no tokenizer.json. {remedy}")
    raise InputError(f"{files.name} has no vocab.txt or tokenizer.json. Copy the model's vocabulary into it.")


def _pipeline_vocabulary(name: str, stored: dict[str, Any], settings: TokenizerSettings, cased: bool) -> Vocabulary:
    pipeline = Pipeline(_with_settings(stored, settings))
    tokens = pipeline.tokens()
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"The vocabulary of {name} is too large: the limit is {MAX_TOKENS:,} tokens.")
    steps = pipeline.without_vocabulary()
    template = Template.from_post_processor(steps.post_processor)
    if template is None:
        raise InputError(
            f"The tokenizer.json of {name} does not put special tokens before, between and after two texts, as in "
            "`[CLS] A [SEP] B [SEP]` or `<s> A </s></s> B </s>`. Give it such a post_processor."
        )
    if max(template.ids) >= len(tokens):
        raise ValueError("the template has an id that the vocabulary lacks")
    lowercase = steps.normalizer is not None and steps.normalizer.normalize_str("A").endswith("a")
    if cased and lowercase:
        raise InputError(f"The tokenizer.json of {name} lower-cases text. Leave out {option('cased', True)}.")
    specials = _find_specials(name, pipeline, tokens, template, settings)
    kept = settings.kept
    if settings.is_bert and not _has_bert_steps(pipeline, specials):
        warn(
            f"The tokenizer.json of {name} differs from what {settings.class_name} does. bertsmith follows the "
            "file, while transformers 5 follows the class."
        )
        kept["tokenizer_class"] = GENERIC_CLASS
    kept.setdefault("tokenizer_class", GENERIC_CLASS)
    if kept["tokenizer_class"] == GENERIC_CLASS and template.separator_in_first is not None:
        kept.setdefault("model_input_names", _INPUT_NAMES)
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


def _find_specials(
    name: str, pipeline: Pipeline, tokens: tuple[str, ...], template: Template, settings: TokenizerSettings
) -> Specials:
    known = set(filter(None, tokens))

    def find(role: str) -> str:
        names = (settings.special(role), getattr(Specials(), role), getattr(_ROBERTA_SPECIALS, role))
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
        raise InputError(f"The vocabulary {name} lacks {' and '.join(missing)}. Set it in tokenizer_config.json.")
    return specials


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
