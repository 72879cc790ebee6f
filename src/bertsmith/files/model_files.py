"""The files of a model: in a folder, or fetched one by one from the Hugging Face hub."""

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
    INDEX_SUFFIX,
    RECORD_FILE,
    TOKENIZER_SETTINGS_FILES,
    VOCABULARY_FILES,
    WEIGHT_FILES,
    user_path,
    will_read,
)
from bertsmith.notes import warn
from bertsmith.options import AnyPath

# Recognising the checkpoints of Google's TensorFlow code and of BERT-pytorch, which `convert` reads.
TENSORFLOW, BERT_PYTORCH = "TensorFlow", "BERT-pytorch"
GOOGLES_CONFIG = "bert_config.json"

_HEAD_BYTES = 2**12
# Both formats of `torch.save` open with an uncompressed pickle. It names the class, or else the first tensor.
_BERT_PYTORCH = re.compile(
    rb"(?:PK\x03\x04|\x80).*(?:bert_pytorch\.model\.|embedding\.token\.weight|\nBERT\n)", re.S
)
_EPOCH_FILE = re.compile(r"(.+)\.ep(\d+)")
_TENSORFLOW_FILE = re.compile(r"([^.].*\.ckpt(?:-(\d+))?)\.(?:index|meta|data-\d+-of-\d+)")


class Checkpoint(NamedTuple):
    tool: str
    path: Path  # a file, or the prefix of TensorFlow's files


def find_checkpoints(path: Path) -> list[Checkpoint]:
    """Those in a folder or a zip file, or the one that a file or a prefix belongs to. The latest comes last."""
    if os.path.isdir(path):
        files = [file for file in _files_in(path) if _prefix(file.name)]
    elif path.name in (GOOGLES_CONFIG, "checkpoint"):
        files = [file for file in _files_in(path.parent) if _prefix(file.name)]
    elif os.path.isfile(path):
        files = [path]
    else:
        files = [file for file in _files_in(path.parent) if _prefix(file.name) == path.name]

    found = []
    for file in sorted(files, key=lambda file: _step_of(file.name)):
        if match := _TENSORFLOW_FILE.fullmatch(file.name):
            found.append(Checkpoint(TENSORFLOW, file.with_name(match[1])))
        elif file.suffix.lower() == ".zip" and prefixes_in_zip(file):
            found.append(Checkpoint(TENSORFLOW, file))
        elif _is_of_bert_pytorch(file):
            found.append(Checkpoint(BERT_PYTORCH, file))
    return list(dict.fromkeys(found))


def prefixes_in_zip(path: Path) -> list[str]:
    """Those of the TensorFlow checkpoints in it. The latest comes last."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".index")]
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return []
    names = [name for name in names if _TENSORFLOW_FILE.fullmatch(name.rpartition("/")[2])]
    return [name.removesuffix(".index") for name in sorted(names, key=_step_of)]


def _step_of(filename: str) -> int:
    match = _TENSORFLOW_FILE.fullmatch(filename) or _EPOCH_FILE.fullmatch(filename)
    return int(match[2][:18]) if match and match[2] else 0


def refuse_foreign_checkpoint(path: Path) -> None:
    """Passes anything else, and a folder that also has weights for PyTorch."""
    if any(file.name.startswith(WEIGHT_FILES) for file in _files_in(path)):
        return
    if found := find_checkpoints(path):
        tool, checkpoint = found[-1]
        vocabulary = " --vocab YOUR_VOCAB" if tool == BERT_PYTORCH else ""
        raise InputError(
            f"{checkpoint} is a checkpoint of {tool}. Convert it once, and then use the new folder: "
            f"`bertsmith convert {shlex.quote(str(checkpoint))}{vocabulary} -o converted`"
        )


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(filter(os.path.isfile, folder.iterdir()))
    except (OSError, ValueError):
        return []


def _prefix(filename: str) -> str | None:
    match = _TENSORFLOW_FILE.fullmatch(filename) or _EPOCH_FILE.fullmatch(filename)
    return match[1] if match else None


def _is_of_bert_pytorch(file: Path) -> bool:
    with file.open("rb") as opened:
        return bool(_BERT_PYTORCH.match(opened.read(_HEAD_BYTES)))


MODULES_FILE = "modules.json"  # of sentence-transformers
_HUB_NAME = re.compile(
    r"(?P<name>(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95})(?:@(?P<revision>\w[\w.-]{0,95}(?:/\w[\w.-]{0,95}){0,4}))?",
    re.ASCII,
)
# The loader looks for these on disk, and with them a model that has predicted can also embed with no network.
_FETCHED_AT_ONCE = re.compile(r"(\d_\w+/|adapter_|sentence_bert_)config\.json|config_sentence_transformers\.json")
_LFS_POINTER = b"version https://git-lfs"
# Any one of these will do.
_WEIGHT_FILES = (*WEIGHT_FILES, *(name + INDEX_SUFFIX for name in WEIGHT_FILES))
# Whoever fetched a vocabulary fetched its settings too, if there were any. The modules of sentence-transformers are
# not here: `transformers` leaves them on the hub, and without them a model would pool the wrong tokens.
_OPTIONAL_FILES = (
    *TOKENIZER_SETTINGS_FILES,
    RECORD_FILE,
    # Copies that were cached for a classifier, or by an earlier bertsmith, were never asked for these.
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)


class Module(NamedTuple):
    """A step of a sentence-transformers model."""

    kind: str
    path: str


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    hub_commit: str | None = None  # every file comes from the one commit
    subfolder: str = ""  # where `find` looks. Old sentence-transformers folders have the encoder in 0_Transformer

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
            return ModelFiles(name, folder).at_encoder()
        if name:
            refuse_foreign_checkpoint(folder)
        if os.path.isfile(folder):
            raise InputError(f"{name} is a file. A model is a whole folder, the one with config.json in it.")
        inside_a_folder = "/" in name and os.path.isdir(folder.parent)
        on_the_hub = _HUB_NAME.fullmatch(name)
        if not on_the_hub or not isinstance(model, str):
            raise InputError(f"There is no folder {name[:200]!r}.")
        try:
            snapshot = hub.open_snapshot(on_the_hub["name"], on_the_hub["revision"])
        except hub.NoSuchModel:
            if inside_a_folder:
                raise InputError(f"There is no folder {name!r}.") from None
            raise
        files = ModelFiles(on_the_hub["name"], snapshot, hub_commit=snapshot.name)
        for filename in sorted(hub.listed_files(files.name, snapshot) or ()):
            if _FETCHED_AT_ONCE.fullmatch(filename):
                files.find(filename)
        return files.at_encoder()

    @property
    def root(self) -> "ModelFiles":
        return self.inside("")

    def inside(self, subfolder: str) -> "ModelFiles":
        return replace(self, subfolder=subfolder)

    def at_encoder(self) -> "ModelFiles":
        """These files, or those of the first module if the encoder is not at the top."""
        if not self.hub_commit and not (self.folder / MODULES_FILE).is_file():
            return self
        if self.settings("config.json").keys() & {"model_type", "vocab_size"}:
            return self
        modules = self.modules()
        return self.inside(modules[0].path) if modules else self

    def modules(self) -> list[Module]:
        path = self.root.find(MODULES_FILE)
        try:
            return [_module(entry) for entry in read_json(path)] if path else []
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{path} lists no modules that can be read. Restore it, or remove it.") from None

    def find(self, filename: str) -> Path | None:
        filename = self._from_root(filename)
        if Path(filename).anchor or ".." in Path(filename).parts:
            raise InputError(f"{self.name} refers to {filename}, which lies outside the model's folder.")
        path = self.folder / filename
        if not path.is_file():
            return self._download(filename) if self.hub_commit else None
        will_read([path], are_a_model=True)
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        return path

    def settings(self, filename: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        path = self.find(filename)
        return read_object(path) if path else {}

    def _from_root(self, filename: str) -> str:
        return Path(self.subfolder, filename).as_posix()

    def _download(self, filename: str) -> Path | None:
        try:
            return hub.download(self.name, filename, self.folder)
        except hub.NoAnswer as error:
            if not self._has_cached(_WEIGHT_FILES):
                raise
            if not self._can_do_without(Path(filename).name):
                raise InputError(
                    f"{error} If you know that the cached copy is whole, give its folder instead: {self.folder}"
                ) from None
            _warn_of_cached_copy(self.name)
            return None

    def _can_do_without(self, filename: str) -> bool:
        """For a copy that another program cached, which never asked the hub about every file that we read."""
        if filename in VOCABULARY_FILES:
            return self._has_cached(VOCABULARY_FILES)
        is_in_doubt = hub.listed_files(self.name, self.folder) is None  # otherwise it is known to exist
        return (filename in _OPTIONAL_FILES and is_in_doubt) or filename in _WEIGHT_FILES

    def _has_cached(self, filenames: tuple[str, ...]) -> bool:
        return any((self.folder / self._from_root(filename)).is_file() for filename in filenames)


def _module(entry: dict[str, str]) -> Module:
    package, _, name = entry["type"].rpartition(".")
    # A class from elsewhere is custom code, whatever it is called.
    is_the_librarys = package.partition(".")[0] == "sentence_transformers"
    return Module(name if is_the_librarys else entry["type"][:80], entry["path"].rstrip("/"))


@cache
def _warn_of_cached_copy(name: str) -> None:
    warn(f"The hub could not be asked about {name}. Using only those of its files that were downloaded before.")
