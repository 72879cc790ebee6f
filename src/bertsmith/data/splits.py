"""Files and folders that are named as a data set's splits, such as train.csv, dev.csv and test.csv."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.files import BeirFolder, data_files, some_of
from bertsmith.data.frames import files_or_rows
from bertsmith.files.lines import content_suffix
from bertsmith.files.paths import user_path
from bertsmith.notes import note, quietly

TRAIN, VALID, TEST = "train", "valid", "test"
# In this order, so that `train_and_dev` trains. CoNLL's `testa` is its development set.
_USUAL_WORDS = {
    TRAIN: "train|训练",
    VALID: "dev|devel|val|valid|validation|testa|验证|开发",
    TEST: "test|tests|tst|testb|heldout|holdout|测试",
}
# These are also topics and departments, so they count only where every name is a split's.
_OTHER_WORDS = {TRAIN: "training", VALID: "development|eval|evaluation|validate", TEST: "testing"}
_SHARD = re.compile(r"\d+-of-\d+.*")  # as in train-00000-of-00002


class _Name(NamedTuple):
    split: str | None
    rest: str  # its other letters
    is_usual: bool


def training_and_validation(data: Any, valid: Any) -> tuple[Any, Any]:
    """The data and --valid of a run, once the files that are named as other splits are taken out of the data."""
    splits = _splits_in(data)
    if not (splits[VALID] or splits[TEST]):
        return data, valid

    train, left_out = splits[TRAIN], splits[TEST]
    # Beside named splits, a file of another type is a licence or a list of labels.
    suffixes = set(map(content_suffix, train))
    for path in splits[None]:
        (train if content_suffix(path) in suffixes or not suffixes else left_out).append(path)
    if not train:
        train = splits[VALID] or left_out
        left_out = splits[TEST] if splits[VALID] else []
    elif valid is None:
        valid = splits[VALID] or None
    else:
        given = set(map(user_path, [data] if isinstance(data, str | os.PathLike) else data))
        wanted = [path for path in splits[VALID] if path in given and not _is_among(path, valid)]
        train += wanted
        left_out += [path for path in splits[VALID] if path not in wanted]

    roles = {"training on": train, "validating on": splits[VALID] if valid is splits[VALID] else []}
    roles["not training on"] = left_out
    if left_out or roles["validating on"]:
        said = (f"{role} {some_of(list(map(str, files)))}" for role, files in roles.items() if files)
        note(f"By the files' names: {'; '.join(said)}.")
    return train, valid


def _is_among(path: Path, valid: Any) -> bool:
    others = valid if isinstance(valid, list | tuple) else [valid]
    return any(
        isinstance(other, str | os.PathLike) and user_path(other).resolve() == path.resolve() for other in others
    )


def without_training_split(data: Any) -> Any:
    """The files to score a model on."""
    splits = _splits_in(data)
    if not (splits[TRAIN] and (splits[VALID] or splits[TEST])):
        return data
    note(f"By the files' names: not scoring on {some_of(list(map(str, splits[TRAIN])))}.")
    return splits[VALID] + splits[TEST]


def _splits_in(data: Any) -> dict[str | None, list[Path]]:
    """By the folders' names under the common one, or else by the files' own."""
    by_split: dict[str | None, list[Path]] = defaultdict(list)
    paths, _ = files_or_rows(data)
    if not paths or BeirFolder.find(paths):
        return by_split
    with quietly():  # the reader lists them again
        files = data_files(paths)
    root = os.path.commonpath([path.absolute().parent for path in files])
    parts = [path.absolute().relative_to(root).parts for path in files]

    splits: list[str | None] = []
    for depth in range(max(map(len, parts)) - 1):
        folders = [own[depth] if depth < len(own) - 1 else "" for own in parts]
        splits = list(map(_splits_of(set(folders) - {""}).get, folders))
        if TRAIN in splits:
            break
    if TRAIN not in splits:
        # A licence or a README says nothing of how the data is named.
        stems = [_stem(path) for path in files]
        of_files = _splits_of(set(stems) - {"license", "licence", "readme"})
        splits = list(map(of_files.get, stems))
        in_class_folders = sum(len(own) > 1 and not split for own, split in zip(parts, splits, strict=True))
        if in_class_folders > len(files) / 2:
            splits = [None] * len(files)
    for path, split in zip(files, splits, strict=True):
        by_split[split].append(path)
    return by_split


def _stem(path: Path) -> str:
    """With a suffix that names a split, as that of eng.train does."""
    suffix = content_suffix(path)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower()
    return name if not suffix or _parsed(suffix).split else name.rpartition(suffix)[0]


def _splits_of(names: set[str]) -> dict[str, str]:
    """A name is surely a split's if it is only that word, or if another name differs from it only in that word.

    Beside a sure training split, so is any name with such a word. Without one, blood_test is data.
    """
    parsed = {name: _parsed(name) for name in names}
    if not all(own.split for own in parsed.values()):
        parsed = {name: own if own.is_usual else _Name(None, name, False) for name, own in parsed.items()}
    splits_by_rest = defaultdict(set)
    for own in parsed.values():
        splits_by_rest[own.rest].add(own.split)
    named = {name: own.split for name, own in parsed.items() if own.split}
    sure = {
        name: split
        for name, split in named.items()
        if not parsed[name].rest or len(splits_by_rest[parsed[name].rest]) > 1
    }
    return named if TRAIN in sure.values() else sure


def _parsed(name: str) -> _Name:
    name = _SHARD.sub("", name.lower())
    for words in (_USUAL_WORDS, _OTHER_WORDS):
        for split, pattern in words.items():
            rest, count = re.subn(rf"(?<![a-z])(?:{pattern})(?:[ _-]?(?:set|data|集))?(?![a-z])", "", name)
            if count:
                return _Name(split, _letters(rest), words is _USUAL_WORDS)
    return _Name(None, _letters(name), False)


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, name))
