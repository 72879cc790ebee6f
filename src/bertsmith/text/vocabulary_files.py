"""Reading and writing `vocab.txt` and the tokenizer's settings beside it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.disk.atomic import write_json, write_text
from bertsmith.disk.foreign_checkpoints import refuse_foreign_checkpoint
from bertsmith.disk.limits import MAX_TOKENS, check_bytes
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, user_path
from bertsmith.errors import InputError
from bertsmith.notes import counted, warn
from bertsmith.text.backend import SPACES, standard_backend
from bertsmith.text.vocabulary import Added, Specials, Vocabulary
from bertsmith.text.word_vocab import is_pickle, read_word_vocab

_MAX_BYTES = 2**27
_SPECIALS = Specials()._asdict()
_MARKER = re.compile(r"\[.+\]|<.+>")
# `BertTokenizer` would put BERT's splitting in place of that of tokenizer.json.
_GENERIC_TOKENIZER = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
}


def open_vocabulary(source: AnyPath, cased: bool = False) -> Vocabulary:
    """From a vocabulary file, a folder or a name on the hub. `cased` overrides what the files say."""
    path = user_path(source)
    if path.suffix.lower() != ".txt" and not path.is_file():
        return read_vocabulary(ModelFiles.locate(source), cased)
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    refuse_foreign_checkpoint(path)
    if is_pickle(path):
        check_bytes(path, _MAX_BYTES, "a vocabulary")
        return read_word_vocab(path.read_bytes(), str(path))
    if path.name in ("vocab.txt", "tokenizer.json"):
        return read_vocabulary(ModelFiles(str(path), path.parent), cased)
    # Settings in the same folder describe its vocab.txt, not this file.
    return _settled(Vocabulary(read_token_lines(path)), str(path), False if cased else None)


def read_vocabulary(files: ModelFiles, cased: bool = False) -> Vocabulary:
    config, stored = files.settings("tokenizer_config.json"), files.settings("tokenizer.json")
    try:
        normalizer = stored.get("normalizer") or {}
        specials = Specials(*(_content(config.get(f"{role}_token") or name) for role, name in _SPECIALS.items()))
        vocabulary = Vocabulary(
            _tokens(files, config, stored),
            strip_accents=config.get("strip_accents", normalizer.get("strip_accents")),
            split_hanzi=bool(config.get("tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True))),
            specials=specials,
            added=_added(files, config, stored, specials),
            whitespace=_splits_on_spaces(stored),
        )
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"The tokenizer files of {files.name} are damaged. Restore or download them.") from None
    lowercase = config.get("do_lower_case", normalizer.get("lowercase"))
    return _settled(vocabulary, files.name, False if cased or vocabulary.whitespace else lowercase)


def _splits_on_spaces(stored: dict[str, Any]) -> bool:
    pattern = (stored.get("pre_tokenizer") or {}).get("pattern")
    return stored.get("model", {}).get("type") == "WordLevel" and pattern == {"Regex": SPACES}


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _tokens(files: ModelFiles, config: dict[str, Any], stored: dict[str, Any]) -> tuple[str, ...]:
    kind = stored.get("model", {}).get("type", "WordPiece")
    if not (kind == "WordPiece" or _splits_on_spaces(stored)) or "Japanese" in str(config.get("tokenizer_class")):
        raise InputError(
            f"{files.name} has a {config.get('tokenizer_class', kind)} tokenizer, not BERT's WordPiece."
        )
    if path := files.find("vocab.txt"):
        lines = read_token_lines(path)
        _note_disagreement(files.name, lines, stored.get("model", {}).get("vocab"))
        return lines
    if not stored:
        raise InputError(f"{files.name} has no vocab.txt or tokenizer.json. Copy the model's vocabulary into it.")
    by_id = {index: token for token, index in stored["model"]["vocab"].items()}
    if max(by_id, default=0) > 2 * len(by_id):
        raise KeyError("most ids have no token")
    return tuple(by_id.get(index, "") for index in range(max(by_id, default=0) + 1))


def _note_disagreement(name: str, lines: tuple[str, ...], stored_ids: dict[str, int] | None) -> None:
    if not stored_ids:
        return
    if differing := [token for token, index in Vocabulary(lines).ids.items() if stored_ids.get(token) != index]:
        warn(
            f"The vocab.txt and tokenizer.json of {name} disagree on {counted(len(differing), 'token')}, such as "
            f"{differing[0]!r}. bertsmith reads the first and transformers the second. Delete the outdated one."
        )


def _added(
    files: ModelFiles, config: dict[str, Any], stored: dict[str, Any], specials: Specials
) -> tuple[Added, ...]:
    by_id = {index: {"content": content} for content, index in files.settings("added_tokens.json").items()}
    by_id |= {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    by_id |= {token["id"]: token for token in stored.get("added_tokens", [])}
    added = [Added(token["content"], bool(token.get("normalized", True))) for _, token in sorted(by_id.items())]
    return tuple(token for token in added if token.content not in specials)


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
    write_token_lines(folder / "vocab.txt", vocabulary)
    write_text(folder / "tokenizer.json", standard_backend(vocabulary).to_str())
    config = {
        **(_GENERIC_TOKENIZER if vocabulary.whitespace else {"tokenizer_class": "BertTokenizer"}),
        "do_lower_case": vocabulary.lowercase,
        "strip_accents": vocabulary.strip_accents,
        "tokenize_chinese_chars": vocabulary.split_hanzi,
        **{f"{role}_token": name for role, name in vocabulary.specials._asdict().items()},
        **({"model_max_length": max_length} if max_length else {}),
    }
    write_json(folder / "tokenizer_config.json", config)
