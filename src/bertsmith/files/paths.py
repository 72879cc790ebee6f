"""The user's paths: listing and hashing input files, and checking that no output overwrites an input."""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatch
from glob import glob
from pathlib import Path
from typing import NamedTuple

from bertsmith.errors import InputError
from bertsmith.notes import counted, option, warn
from bertsmith.options import AnyPath

PARTIAL_SUFFIX = ".partial"
STANDARD_OUTPUT = Path("-")  # as the value of -o

# The files of a model folder.
RECORD_FILE = "bertsmith.json"  # marks a folder that we wrote
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# In order of preference. A model in shards has an index in place of the one file.
WEIGHT_FILES = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")  # these also match shards and training checkpoints
VOCABULARY_FILES = ("vocab.txt", "tokenizer.json")  # either is enough for a tokenizer
OPTIONAL_TOKENIZER_FILES = ("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json")
# These three are of sentence-transformers.
MODULES_FILE = "modules.json"
SBERT_MODEL_FILE = "config_sentence_transformers.json"
SBERT_TEXT_FILE = "sentence_bert_config.json"
SETTINGS_PATTERNS = (
    *(RECORD_FILE, MODULES_FILE, "*config.json", "*.index.json", SBERT_MODEL_FILE),
    *("tokenizer.json", *OPTIONAL_TOKENIZER_FILES),
)

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_MAX_THREADED_FILES = 5000  # with more, the files are small, and threads would cost more than they save


def user_path(given: AnyPath) -> Path:
    # `Path.expanduser` fails on a name such as `~draft.csv`, and Windows would take that for another user's home.
    if sys.platform == "win32" and Path(given).parts[:1] != ("~",):
        return Path(given)
    return Path(os.path.expanduser(given))  # noqa: PTH111


def real_path(path: Path) -> Path:
    # `Path.resolve` fails on a loop of links.
    return Path(os.path.realpath(path))


def is_same_path(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and first.samefile(second)


def list_files(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """Returns the given files and all files under the given folders, without duplicates."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = user_path(given)
        if os.path.isdir(path):
            found += walk_folder(path)
        elif os.path.isfile(path):
            found.append(path)
        elif os.path.exists(path):
            raise InputError(f"{path} is a pipe or a device, and data is read more than once. Save it as a file.")
        elif not os.path.lexists(path) and (matches := sorted(glob(str(path), recursive=True))):  # noqa: PTH207
            found += list_files(matches)  # Windows' shells leave wildcards to the program
            register_inputs([], patterns=[path])
        else:
            raise InputError(f"There is no file or folder {str(path)[:200]}.")
    register_inputs(found)
    distinct = list({os.path.realpath(path): path for path in found}.values())
    if len(distinct) < len(found):
        warn(f"Skipped {counted(len(found) - len(distinct), 'file')} given more than once.")
    return distinct


def walk_folder(folder: Path) -> list[Path]:
    """Returns the files under a folder, depth first and by name, without hidden files and model folders."""
    files = []
    visited: dict[Path, Path] = {}  # each folder, by its real path
    skipped = 0
    waiting = [folder]
    while waiting:
        path = waiting.pop()
        if path.is_file():
            files.append(path)
        elif not path.is_dir() or path.resolve() in visited or (path != folder and (path / RECORD_FILE).exists()):
            skipped += 1
        else:
            visited[path.resolve()] = path
            # Sorted as strings, because Windows would order paths without regard to case.
            names = sorted((child.name for child in path.iterdir()), reverse=True)
            kept = [name for name in names if not name.startswith((".", "~$")) and name.lower() not in _CLUTTER]
            skipped += len(names) - len(kept)
            waiting += [path / name for name in kept]
    if skipped:
        warn(f"Skipped {counted(skipped, 'hidden file, broken link or model folder')} in {folder}.")
    if not files:
        raise InputError(f"The folder {folder} has no files in it.")
    register_inputs(files, visited.values())
    return files


def hash_files(paths: Iterable[Path]) -> str:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    paths = list(paths)
    if len(paths) > _MAX_THREADED_FILES:
        return hash_values(*map(digest, paths))
    with ThreadPoolExecutor() as pool:
        return hash_values(*pool.map(digest, paths))


def hash_values(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True, slots=True)
class Stamp:
    """A file's size, modification time and inode, to notice that it changes while it is being read."""

    path: Path
    state: tuple[int, int, int] | None  # None if there is no such file

    @staticmethod
    def of(path: Path) -> "Stamp":
        try:
            found = path.stat()
        except OSError:
            return Stamp(path, None)
        return Stamp(path, (found.st_size, found.st_mtime_ns, found.st_ino))

    def check(self) -> None:
        if Stamp.of(self.path) != self:
            raise InputError(
                f"{self.path} changed while it was being read. Try again once nothing is writing to it."
            ) from None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Checks before and after the block. A change also replaces the block's error, as its likely cause."""
        self.check()
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()


class _Inputs(NamedTuple):
    files: list[Path]
    folders: list[Path]  # in which every file is data
    patterns: list[Path]
    is_model: bool


class _Output(NamedTuple):
    path: Path
    saved_patterns: Sequence[str]  # for a folder: the files in it that a save may replace or remove


_tracked: ContextVar[tuple[list[_Inputs], list[_Output]] | None] = ContextVar("tracked", default=None)


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Within this block, `register_inputs` and `register_output` refuse an output that is an input.

    The order of the calls does not matter. It is also a decorator. A nested block is part of the outer one.
    """
    token = _tracked.set(_tracked.get() or ([], []))
    try:
        yield
    finally:
        _tracked.reset(token)


def register_inputs(
    files: Iterable[Path], folders: Iterable[Path] = (), patterns: Iterable[Path] = (), is_model: bool = False
) -> None:
    inputs, outputs = _tracked.get() or ([], [])
    inputs.append(_Inputs(list(files), list(folders), list(patterns), is_model))
    for output in outputs:
        _check_overlap(inputs[-1], output)


def register_output(path: Path, saved_patterns: Sequence[str] = ()) -> None:
    """Registers a file, or a folder with the patterns of the files that a save may replace."""
    inputs, outputs = _tracked.get() or ([], [])
    outputs.append(_Output(path, saved_patterns))
    for earlier in inputs:
        _check_overlap(earlier, outputs[-1])


def _check_overlap(inputs: _Inputs, output: _Output) -> None:
    if not output.saved_patterns:
        _check_output_file(inputs, output.path)
    elif not inputs.is_model:  # a run may continue from the model in its own folder: see `claim_output`
        check_output_folder(inputs.files, output.path, output.saved_patterns)


def _check_output_file(inputs: _Inputs, output: Path) -> None:
    for file in inputs.files if os.path.isfile(output) else ():
        if is_same_path(file, output):
            raise InputError(f"{option('output')} would write over the input {file}. Give it another name.")
    # A link in a folder of data leads the reader to its target, wherever that lies.
    for place in (real_path(output.parent) / output.name, real_path(output)):
        sources = [folder for folder in inputs.folders if is_same_path(folder, place.parent)]
        sources += [pattern for pattern in inputs.patterns if _matches(place, real_path(pattern))]
        if sources:
            raise InputError(
                f"{output} would be part of the input {sources[0]}, and be read as data next time. "
                f"Give {option('output')} a file outside it."
            )


def check_output_folder(files: Iterable[Path], output: Path, saved_patterns: Sequence[str]) -> None:
    """Refuses a file that a save to the folder would replace or remove."""
    replaced = {path for pattern in saved_patterns for path in real_path(output).glob(pattern)}
    for file in files if replaced else ():
        if real_path(file) in replaced or real_path(file.parent) / file.name in replaced:
            raise InputError(
                f"Saving to {output} would write over the input {file}. "
                f"Move it out of {output}, or give {option('output')} another folder."
            )


def _matches(path: Path, pattern: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatch(path.as_posix(), pattern.as_posix().replace("**/", "*"))
    # A folder that matches is read whole.
    return any(place.match(str(pattern)) for place in (path, *path.parents))
