"""Reading and writing a tokenizer's files."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.disk.atomic import write_json, write_text
from bertsmith.disk.file_names import VOCABULARY_FILES
from bertsmith.disk.foreign_checkpoints import refuse_foreign_checkpoint
from bertsmith.disk.limits import MAX_TOKENS, check_bytes
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, user_path
from bertsmith.errors import InputError
from bertsmith.notes import counted, warn
from bertsmith.text.backend import SPACES, standard_backend
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.pipeline_files import pipeline_vocabulary, splits_as_bert, without_tokenizer_json, wraps_as_bert
from bertsmith.text.tokenizer_settings import GENERIC_CLASS, TokenizerSettings
from bertsmith.text.vocabulary import Added, Specials, Vocabulary
from bertsmith.text.word_vocab import is_pickle, read_word_vocab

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
