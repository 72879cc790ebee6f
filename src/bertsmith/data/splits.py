"""Files and folders that are named as a data set's splits, such as train.csv, dev.csv and test.csv."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from bertsmith.data.files import data_files, some_of
from bertsmith.data.frames import files_or_rows
from bertsmith.data.retrieval.beir import BeirFolder
from bertsmith.disk.lines import content_suffix
from bertsmith.disk.paths import user_path
from bertsmith.notes import note, quietly

TRAIN, VALID, TEST = "train", "valid", "test"
# In this order, so that `train_and_dev` trains. CoNLL's `testa` is its development set.
_NAMES = {
    TRAIN: "train|training|训练",
    VALID: "dev|devel|development|val|valid|validate|validation|eval|testa|验证|开发",
    TEST: "test|testing|testb|holdout|测试",
}
_SIGNS = {split: re.compile(rf"(?<![a-z])(?:{names})(?:set|data)?(?![a-z])") for split, names in _NAMES.items()}
_WHOLE_NAMES = {split: re.compile(rf"(?:{names})[ _-]?(?:set|data|集)?") for split, names in _NAMES.items()}


def training_and_validation(data: Any, valid: Any) -> tuple[Any, Any]:
    """The data and --valid of a run, once the files that are named as other splits are taken out of the data."""
    paths, _ = files_or_rows(data)
    if not paths or BeirFolder.find(paths):
        return data, valid
    with quietly():  # the reader lists them again
        splits = _by_split(data_files(paths))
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
        given = set(map(user_path, [paths] if isinstance(paths, str | os.PathLike) else paths))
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


def _by_split(files: list[Path]) -> dict[str | None, list[Path]]:
    """By the folders' names under the common one, or else by the files' own."""
    root = os.path.commonpath([path.absolute().parent for path in files])
    parts = [path.absolute().relative_to(root).parts for path in files]
    splits = [_split_named("/".join(own[:-1])) for own in parts]
    if TRAIN not in splits:
        splits = _splits_of_names([own[-1] for own in parts])
        in_class_folders = sum(len(own) > 1 and not split for own, split in zip(parts, splits, strict=True))
        if in_class_folders > len(files) / 2:
            splits = [None] * len(files)
    by_split = defaultdict(list)
    for path, split in zip(files, splits, strict=True):
        by_split[split].append(path)
    return by_split


def _splits_of_names(names: list[str]) -> list[str | None]:
    splits = [_split_named(name) for name in names]
    if TRAIN in splits:
        return splits
    # With no training split beside it, blood_test.csv is no test set.
    stems = (name.partition(".")[0].lower() for name in names)
    return [next((split for split, whole in _WHOLE_NAMES.items() if whole.fullmatch(stem)), None) for stem in stems]


def _split_named(name: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return next((split for split, sign in _SIGNS.items() if sign.search(words)), None)
