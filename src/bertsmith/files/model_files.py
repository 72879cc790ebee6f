"""Finding a model's files, in a folder or on the Hugging Face hub, and recognizing checkpoints to convert first."""

import os
import re
import shlex
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.errors import InputError
from bertsmith.files import hub
from bertsmith.files.lines import read_json, read_object
from bertsmith.files.paths import (
    CONFIG_FILE,
    MODULES_FILE,
    VOCABULARY_FILES,
    WEIGHT_FILES,
    register_inputs,
    user_path,
)
from bertsmith.notes import warn
from bertsmith.options import AnyPath

_PART = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(rf"(?P<name>(?:{_PART}/)?{_PART})(?:@(?P<revision>{_PART}(?:/{_PART}){{0,4}}))?", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"


class Module(NamedTuple):
    """One step of a sentence-transformers model, as modules.json lists it."""

    kind: str
    path: str


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder. For a model on the hub, `find` downloads the files that the folder still lacks."""

    name: str
    folder: Path
    hub_commit: str | None = None  # every file comes from this one commit
    subfolder: str = ""  # where `find` looks. Old sentence-transformers folders have the encoder in 0_Transformer

    def __post_init__(self) -> None:
        # Files are read long after a model is loaded, and by then the program may have changed directory.
        object.__setattr__(self, "folder", self.folder.absolute())

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @staticmethod
    def locate(model: AnyPath) -> "ModelFiles":
        """Takes a folder, or else NAME[@REVISION] on the hub."""
        if isinstance(model, ModelFiles):
            return model
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"Give a model as its folder or its name, not as {repr(model)[:60]}.")
        name = os.fspath(model)
        folder = user_path(name)
        if name and os.path.isdir(folder):
            return ModelFiles(name, folder).at_encoder()
        if name:
            refuse_foreign_checkpoint(folder)
        if os.path.isfile(folder):
            raise InputError(f"{name} is a file. A model is a whole folder, the one with config.json in it.")
        hub_name = _HUB_NAME.fullmatch(name)
        if not hub_name or not isinstance(model, str):
            raise InputError(f"There is no folder {name[:200]!r}.")
        try:
            snapshot = hub.open_snapshot(hub_name["name"], hub_name["revision"])
        except hub.NoSuchModel:
            if "/" in name and os.path.isdir(folder.parent):  # most likely a mistyped local path
                raise InputError(f"There is no folder {name!r}.") from None
            raise
        return ModelFiles(hub_name["name"], snapshot, hub_commit=snapshot.name).at_encoder()

    @property
    def root(self) -> "ModelFiles":
        return self.inside("")

    def inside(self, subfolder: str) -> "ModelFiles":
        return replace(self, subfolder=subfolder)

    def at_encoder(self) -> "ModelFiles":
        """Returns these files, or those of the first module if the encoder is not at the top."""
        if not self.has(MODULES_FILE) or self.settings(CONFIG_FILE).keys() & {"model_type", "vocab_size"}:
            return self
        modules = self.modules()
        return self.inside(modules[0].path) if modules else self

    def modules(self) -> list[Module]:
        path = self.root.find(MODULES_FILE)
        try:
            return [_parse_module(entry) for entry in read_json(path)] if path else []
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{path} lists no modules that can be read. Restore it, or remove it.") from None

    def has(self, filename: str) -> bool:
        """Whether the file is known to exist. Nothing is downloaded."""
        filename = self._from_root(filename)
        listed = hub.list_snapshot(self.name, self.folder) if self.hub_commit else None
        return (self.folder / filename).is_file() or filename in (listed or ())

    def find(self, filename: str) -> Path | None:
        """Returns the path of a file to read, or None if the model has no such file."""
        path = self.folder / self._from_root(filename)
        if self.hub_commit and not path.is_file():
            self._download(filename)
        if not path.is_file():
            return None
        register_inputs([path], is_model=True)
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        return path

    def settings(self, filename: str) -> dict[str, Any]:
        """Returns the object in a JSON file, or an empty one if there is no such file."""
        path = self.find(filename)
        return read_object(path) if path else {}

    def _from_root(self, filename: str) -> str:
        path = Path(self.subfolder, filename)
        if path.anchor or ".." in path.parts:
            raise InputError(f"{self.name} refers to {path.as_posix()}, which lies outside the model's folder.")
        return path.as_posix()

    def _download(self, filename: str) -> None:
        """Without the hub, a cached copy is used as it is, unless the missing file could change its outputs."""
        path = self._from_root(filename)
        alternatives = next((group for group in (VOCABULARY_FILES, WEIGHT_FILES) if filename in group), ())
        has_alternative = any((self.folder / self.subfolder / name).is_file() for name in alternatives)
        listed = hub.list_snapshot(self.name, self.folder)
        if listed is None:  # another program cached this copy, and the hub did not answer
            if hub.is_marked_absent(self.name, self.folder, path):
                return
            # `transformers` never downloads modules.json, and without it a model would pool the wrong tokens.
            if filename == MODULES_FILE or (alternatives and not has_alternative):
                raise InputError(
                    f"The hub could not be reached for {path} of {self.name}, which is not in the cache. "
                    f"If you know that the cached copy is complete, give its folder instead: {self.folder}"
                )
            _warn_of_cached_copy(self.name)
        elif path in listed:
            try:
                hub.download(self.name, self.hub_commit, [path])
            except InputError:
                if not has_alternative:
                    raise
                _warn_of_cached_copy(self.name)


def _parse_module(entry: dict[str, str]) -> Module:
    package, _, name = entry["type"].rpartition(".")
    # A class from another package is custom code, whatever it is called.
    is_standard = package.partition(".")[0] == "sentence_transformers"
    return Module(name if is_standard else entry["type"][:80], entry["path"].rstrip("/"))


@cache
def _warn_of_cached_copy(name: str) -> None:
    warn(f"The hub could not be asked about {name}. Using only the files that were downloaded before.")


TENSORFLOW, BERT_PYTORCH = "TensorFlow", "BERT-pytorch"
GOOGLE_CONFIG_FILE = "bert_config.json"
_TENSORFLOW_FILE = re.compile(r"(?P<prefix>[^.].*\.ckpt(?:-(?P<step>\d+))?)\.(?:index|meta|data-\d+-of-\d+)")
_BERT_PYTORCH_FILE = re.compile(r"(?P<prefix>.+)\.ep(?P<step>\d+)")
# Both formats of `torch.save` start with an uncompressed pickle. It names the class, or else the first tensor.
_BERT_PYTORCH_START = re.compile(
    rb"(?:PK\x03\x04|\x80).*(?:bert_pytorch\.model\.|embedding\.token\.weight|\nBERT\n)", re.DOTALL
)


class ForeignCheckpoint(NamedTuple):
    """A checkpoint of Google's TensorFlow code or of BERT-pytorch, which `convert` reads."""

    tool: str
    path: Path  # a file, a zip file, or the prefix of TensorFlow's files


def refuse_foreign_checkpoint(path: Path) -> None:
    """Raises an error with the command that converts it. A folder that also has PyTorch weights passes."""
    if any(file.name in WEIGHT_FILES for file in _files_in(path)):
        return
    if found := find_foreign_checkpoints(path):
        tool, checkpoint = found[-1]
        vocabulary = " --vocab YOUR_VOCAB" if tool == BERT_PYTORCH else ""
        raise InputError(
            f"{checkpoint} is a checkpoint of {tool}. Convert it once, and then use the new folder: "
            f"`bertsmith convert {shlex.quote(str(checkpoint))}{vocabulary} -o converted`"
        )


def find_foreign_checkpoints(path: Path) -> list[ForeignCheckpoint]:
    """Returns the checkpoints that a folder, a file or a prefix stands for. The latest comes last."""
    if os.path.isdir(path) or path.name in (GOOGLE_CONFIG_FILE, "checkpoint"):
        folder = path if os.path.isdir(path) else path.parent
        files = [file for file in _files_in(folder) if _prefix_and_step(file)[0]]
    elif os.path.isfile(path):
        files = [path]
    else:
        files = [file for file in _files_in(path.parent) if _prefix_and_step(file)[0] == path.name]
    return checkpoints_among(files)


def checkpoints_among(files: list[Path]) -> list[ForeignCheckpoint]:
    """The latest comes last."""
    found = []
    for file in sorted(files, key=lambda file: _prefix_and_step(file)[1]):
        if match := _TENSORFLOW_FILE.fullmatch(file.name):
            found.append(ForeignCheckpoint(TENSORFLOW, file.with_name(match["prefix"])))
        elif file.suffix.lower() == ".zip" and _has_tensorflow_files(file):
            found.append(ForeignCheckpoint(TENSORFLOW, file))
        else:
            with file.open("rb") as opened:
                if _BERT_PYTORCH_START.match(opened.read(4096)):
                    found.append(ForeignCheckpoint(BERT_PYTORCH, file))
    return list(dict.fromkeys(found))


def _prefix_and_step(file: Path) -> tuple[str | None, int]:
    match = _TENSORFLOW_FILE.fullmatch(file.name) or _BERT_PYTORCH_FILE.fullmatch(file.name)
    return (match["prefix"], int(match["step"] or 0)) if match else (None, 0)


def _has_tensorflow_files(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(_TENSORFLOW_FILE.fullmatch(name.rpartition("/")[2]) for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(filter(os.path.isfile, folder.iterdir()))
    except (OSError, ValueError):
        return []
