"""Finding a model's files, in a folder or on the Hugging Face hub, and recognizing checkpoints to convert first."""

import os
import re
import zipfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.errors import InputError
from bertsmith.files import hub, paths
from bertsmith.files.lines import read_json, read_object
from bertsmith.files.paths import CONFIG_FILE, MODULES_FILE, VOCABULARY_FILES, WEIGHT_FILES
from bertsmith.notes import shell_word, warn
from bertsmith.options import AnyPath

_PART = r"\w[\w.-]{0,95}"
_HUB_NAME = re.compile(rf"((?:{_PART}/)?{_PART})(?:@({_PART}(?:/{_PART}){{0,4}}))?", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"
_SBERT_SETTINGS = (paths.SBERT_MODEL_FILE, paths.SBERT_TEXT_FILE)
# Downloaded at first use, so that a model that has predicted can also embed offline, or be pickled.
_DOWNLOADED_AT_ONCE = re.compile(r"(\d_\w+/config|sentence_bert_config|config_sentence_transformers|modules)\.json")
# A program that cached a vocabulary also cached the tokenizer's settings, if the model has any.
_OPTIONAL_FILES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json", paths.RECORD_FILE)

TENSORFLOW, BERT_PYTORCH = "TensorFlow", "BERT-pytorch"
GOOGLE_CONFIG_FILE = "bert_config.json"
_TENSORFLOW_FILE = re.compile(r"(?P<prefix>[^.].*\.ckpt(?:-(?P<step>\d+))?)\.(?:index|meta|data-\d+-of-\d+)")
_BERT_PYTORCH_FILE = re.compile(r"(?P<prefix>.+)\.ep(?P<step>\d+)")
# Both formats of `torch.save` start with an uncompressed pickle. It names the class, or else the first tensor.
_BERT_PYTORCH_START = re.compile(
    rb"(?:PK\x03\x04|\x80).*(?:bert_pytorch\.model\.|embedding\.token\.weight|\nBERT\n)", re.DOTALL
)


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
    hub_is_down: bool = False  # then an optional file is not asked for, as each request is retried for 20 seconds

    def __post_init__(self) -> None:
        # Files are read long after a model is loaded, and by then the program may have changed directory.
        object.__setattr__(self, "folder", self.folder.absolute())

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @staticmethod
    def locate(model: AnyPath) -> "ModelFiles":
        """Returns the files of a folder, or else of NAME[@REVISION] on the hub."""
        if isinstance(model, ModelFiles):
            return model
        if not isinstance(model, str | os.PathLike):
            raise InputError(f"Give a model as its folder or its name, not as {repr(model)[:60]}.")
        name = os.fspath(model)
        folder = paths.user_path(name)
        if name and os.path.isdir(folder):
            return ModelFiles(name, folder).at_encoder()
        if name:
            refuse_foreign_checkpoint(folder)
        if os.path.isfile(folder):
            raise InputError(f"{name} is a file. A model is a whole folder, the one with config.json in it.")
        hub_name = _HUB_NAME.fullmatch(name)
        if not hub_name or not isinstance(model, str):
            raise InputError(f"There is no folder {name[:200]!r}.")
        repository, revision = hub_name.groups()
        try:
            first_file = hub.download_first_file(repository, revision)
        except hub.NoSuchModel:
            if "/" in name and os.path.isdir(folder.parent):  # most likely a mistyped local path
                raise InputError(f"There is no folder {name!r}.") from None
            raise
        commit = first_file.parent.name
        has_answered = hub.cache_file_list(repository, commit, first_file.name)
        files = ModelFiles(repository, first_file.parent, commit, hub_is_down=not has_answered)
        for filename in filter(_DOWNLOADED_AT_ONCE.fullmatch, hub.file_list(repository, commit) or ()):
            files.find(filename)
        return files.at_encoder()

    @property
    def root(self) -> "ModelFiles":
        return self.inside("")

    def inside(self, subfolder: str) -> "ModelFiles":
        return replace(self, subfolder=subfolder)

    def at_encoder(self) -> "ModelFiles":
        """Returns these files, or those of the first module if the encoder is not at the top."""
        may_have_modules = self.hub_commit or self.has(MODULES_FILE)
        if not may_have_modules or self.settings(CONFIG_FILE).keys() & {"model_type", "vocab_size"}:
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
        listed = hub.file_list(self.name, self.hub_commit) if self.hub_commit else None
        return (self.folder / filename).is_file() or filename in (listed or ())

    def find(self, filename: str) -> Path | None:
        """Returns the path of a file to read, or None if the model has no such file."""
        path = self.folder / self._from_root(filename)
        if self.hub_commit and not path.is_file():
            self._download(filename)
        if not path.is_file():
            return None
        paths.register_inputs([path], is_model=True)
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
        """Downloads the file if the model has it. If that fails, a cached copy that can do without it is used."""
        from huggingface_hub import errors

        path, commit = self._from_root(filename), self.folder.name
        if hub.is_known_absent(self.name, commit, path):
            return
        is_listed = self.has(filename)
        can_do_without = self._can_do_without(filename, is_listed)
        if can_do_without and self.hub_is_down:
            _warn_of_cached_copy(self.name)
            return
        try:
            hub.download_file(self.name, commit, path)
        except Exception as error:  # the library lets through the errors of its HTTP client and Rust downloader
            if isinstance(error, errors.RemoteEntryNotFoundError) and not is_listed:
                return
            if not can_do_without:
                advice = f" If you know that the cached copy is complete, give its folder instead: {self.folder}"
                explanation = hub.explain(error, f"{path} of {self.name}")
                raise InputError(explanation + (advice if self.root._has_cached(WEIGHT_FILES) else "")) from None
            _warn_of_cached_copy(self.name)

    def _can_do_without(self, filename: str, is_listed: bool) -> bool:
        """Whether the outputs are right without the file. Other programs cache only the files that they read."""
        for alternatives in (VOCABULARY_FILES, WEIGHT_FILES):
            if filename in alternatives:
                return self._has_cached(alternatives)
        # modules.json is never optional: `transformers` leaves it on the hub, and it says how to pool.
        is_optional = filename in _OPTIONAL_FILES or (
            filename in _SBERT_SETTINGS and not self.root.has(MODULES_FILE)
        )
        return is_optional and not is_listed and self._has_cached(WEIGHT_FILES)

    def _has_cached(self, filenames: tuple[str, ...]) -> bool:
        return any((self.folder / self.subfolder / filename).is_file() for filename in filenames)


def _parse_module(entry: dict[str, str]) -> Module:
    package, _, name = entry["type"].rpartition(".")
    # A class from another package is custom code, whatever it is called.
    is_standard = package.partition(".")[0] == "sentence_transformers"
    return Module(name if is_standard else entry["type"][:80], entry["path"].rstrip("/"))


@cache
def _warn_of_cached_copy(name: str) -> None:
    warn(f"The hub could not be asked about {name}. Using only the files that were downloaded before.")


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
            f"`bertsmith convert {shell_word(str(checkpoint))}{vocabulary} -o converted`"
        )


def find_foreign_checkpoints(path: Path) -> list[ForeignCheckpoint]:
    """Returns the checkpoints in a folder, or the one of a file or a prefix. The latest comes last."""
    if os.path.isdir(path) or path.name in (GOOGLE_CONFIG_FILE, "checkpoint"):
        folder = path if os.path.isdir(path) else path.parent
        files = [file for file in _files_in(folder) if _prefix_and_step(file)[0]]
    elif os.path.isfile(path):
        files = [path]
    else:
        files = [file for file in _files_in(path.parent) if _prefix_and_step(file)[0] == path.name]
    return checkpoints_among(files)


def checkpoints_among(files: list[Path]) -> list[ForeignCheckpoint]:
    """Returns the checkpoints that these files belong to. The latest comes last."""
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
