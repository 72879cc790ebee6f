"""The files of a model: in a folder, or fetched one by one from the Hugging Face hub."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.files.foreign_checkpoints import refuse_foreign_checkpoint
from bertsmith.files.json_files import read_object
from bertsmith.files.options import AnyPath
from bertsmith.files.paths import user_path
from bertsmith.notes import warn

_HUB_NAME = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    hub_commit: str | None = None  # every file comes from the one commit

    def __post_init__(self) -> None:
        # Files are read long after a model is loaded, and by then the program may have changed directory.
        object.__setattr__(self, "folder", self.folder.absolute())

    @staticmethod
    def locate(model: AnyPath) -> "ModelFiles":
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
            config = _download(name, "config.json", None)
        except InputError:
            if inside_a_folder:
                raise InputError(f"There is no folder {name!r}.") from None
            raise
        if config is None:
            raise InputError(
                f"There is no folder {name!r}, and no model of that name with a config.json on the hub."
            )
        return ModelFiles(name, config.parent, hub_commit=config.parent.name)

    def find(self, filename: str) -> Path | None:
        if Path(filename).anchor or ".." in Path(filename).parts:
            raise InputError(f"{self.name} refers to {filename}, which lies outside the model's folder.")
        path = self.folder / filename
        if not path.is_file():
            return _download(self.name, filename, self.hub_commit) if self.hub_commit else None
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        return path

    def settings(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(filename)
        return read_object(path) if path else {}


def _download(name: str, filename: str, commit: str | None) -> Path | None:
    # Imported here, so that a local folder never touches the network code.
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        if commit and try_to_load_from_cache(name, filename, revision=commit) is not None:
            return None  # it is not in the snapshot, so the cache's answer is that the hub lacks it
        return Path(hf_hub_download(name, filename, revision=commit))
    except errors.RemoteEntryNotFoundError:
        return None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"There is no folder {name!r}, and no public model of that name on the hub.") from None
    except OSError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404:
            return None  # as a mirror says it
        if commit and status is None and isinstance(error, errors.LocalEntryNotFoundError):
            _note_offline(name, constants.ENDPOINT)
            return None
        raise InputError(
            f"There is no folder {name!r}, and its {filename} could not be fetched from {constants.ENDPOINT} "
            f"({status or type(error).__name__}). Check the name and the network, or set HF_ENDPOINT to a mirror."
        ) from None


@cache
def _note_offline(name: str, endpoint: str) -> None:
    warn(f"{endpoint} cannot be reached. Using only those files of {name} that were downloaded before.")
