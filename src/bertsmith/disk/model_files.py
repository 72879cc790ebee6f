"""The files of a model: in a folder, or fetched one by one from the Hugging Face hub."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bertsmith.disk import hub
from bertsmith.disk.foreign_checkpoints import refuse_foreign_checkpoint
from bertsmith.disk.json_files import read_object
from bertsmith.disk.paths import RECORD_FILE, AnyPath, user_path
from bertsmith.errors import InputError
from bertsmith.notes import warn

_HUB_NAME = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"
# Any one of a group will do.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_VOCABULARY_FILES = ("vocab.txt", "tokenizer.json")
# Whoever fetched a vocabulary fetched its settings too, if there were any. The files of sentence-transformers are
# not here: `transformers` leaves them on the hub, and without them a model would pool the wrong tokens.
_OPTIONAL_FILES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", RECORD_FILE)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    hub_commit: str | None = None  # every file comes from the one commit

    def __post_init__(self) -> None:
        # Files are read long after a model is loaded, and by then the program may have changed directory.
        object.__setattr__(self, "folder", self.folder.absolute())

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @staticmethod
    def locate(model: AnyPath) -> "ModelFiles":
        if isinstance(model, ModelFiles):
            return model
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"Give a model as its folder or its name, not as {repr(model)[:60]}.")
        name = os.fspath(model)
        folder = user_path(name)
        if name and os.path.isdir(folder):
            return ModelFiles(name, folder)
        if name:
            refuse_foreign_checkpoint(folder)
        if os.path.isfile(folder):
            raise InputError(f"{name} is a file. A model is a whole folder, the one with config.json in it.")
        inside_a_folder = "/" in name and os.path.isdir(folder.parent)
        if not _HUB_NAME.fullmatch(name) or not isinstance(model, str):
            raise InputError(f"There is no folder {name[:200]!r}.")
        try:
            config = hub.download_config(name)
        except hub.NoSuchModel:
            if inside_a_folder:
                raise InputError(f"There is no folder {name!r}.") from None
            raise
        return ModelFiles(name, config.parent, hub_commit=config.parent.name)

    def find(self, filename: str) -> Path | None:
        if Path(filename).anchor or ".." in Path(filename).parts:
            raise InputError(f"{self.name} refers to {filename}, which lies outside the model's folder.")
        path = self.folder / filename
        if not path.is_file():
            return self._download(filename) if self.hub_commit else None
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        return path

    def settings(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(filename)
        return read_object(path) if path else {}

    def _download(self, filename: str) -> Path | None:
        try:
            return hub.download(self.name, filename, self.folder)
        except hub.NoAnswer as error:
            if not self._has_cached(_WEIGHT_FILES):
                raise
            if not self._can_do_without(filename):
                raise InputError(
                    f"{error} If you know that the cached copy is whole, give its folder instead: {self.folder}"
                ) from None
            _warn_of_cached_copy(self.name)
            return None

    def _can_do_without(self, filename: str) -> bool:
        """For a copy that another program cached, which never asked the hub about every file that we read."""
        if filename in _VOCABULARY_FILES:
            return self._has_cached(_VOCABULARY_FILES)
        return filename in _OPTIONAL_FILES or filename in _WEIGHT_FILES

    def _has_cached(self, filenames: tuple[str, ...]) -> bool:
        return any((self.folder / filename).is_file() for filename in filenames)


@cache
def _warn_of_cached_copy(name: str) -> None:
    warn(f"The hub could not be asked about {name}. Using only those of its files that were downloaded before.")
