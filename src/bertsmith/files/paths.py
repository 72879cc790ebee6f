"""Finding the files that the user named, and fingerprinting their contents."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatch
from glob import glob
from pathlib import Path

from bertsmith.errors import InputError
from bertsmith.notes import counted, warn
from bertsmith.options import AnyPath

# The names of the files in a model's folder.
# Marks a folder that we wrote: a model or a vocabulary.
RECORD_FILE = "bertsmith.json"

WEIGHTS_FILE = "model.safetensors"
# In order of preference. A model in shards has an index in place of the file.
WEIGHT_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"
# These also match shards, and the checkpoints of an unfinished run.
WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")

# Either is enough to read a tokenizer from.
VOCABULARY_FILES = ("vocab.txt", "tokenizer.json")
TOKENIZER_SETTINGS_FILES = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
TOKENIZER_FILES = (*VOCABULARY_FILES, "vocab.json", "merges.txt", *TOKENIZER_SETTINGS_FILES)

# What a model's folder may hold to describe its weights and its tokenizer, as patterns.
SETTINGS_FILES = (
    RECORD_FILE,
    "*config.json",
    f"*{INDEX_SUFFIX}",
    "config_sentence_transformers.json",
    "modules.json",
    *TOKENIZER_FILES,
)


# The one check that an output is no input.
#
# Within `one_command`, code that lists input files calls `will_read`, and code that claims an output `will_write`.
# Each call is checked against the calls of the other kind so far, so their order does not matter.
@dataclass(frozen=True)
class _Inputs:
    files: tuple[Path, ...]
    folders: tuple[Path, ...]  # in which every file is data
    patterns: tuple[Path, ...]
    are_a_model: bool


@dataclass(frozen=True)
class _Output:
    path: Path
    is_replaced: Callable[[Path], bool] | None  # for a folder: whether a save replaces this path within it


@dataclass
class _Command:
    inputs: list[_Inputs] = field(default_factory=list)
    outputs: list[_Output] = field(default_factory=list)


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


@contextmanager
def one_command() -> Iterator[None]:
    """Also a decorator, for a function of the library that writes. Within another, it is part of that one."""
    token = _command.set(_command.get() or _Command())
    try:
        yield
    finally:
        _command.reset(token)


def will_read(
    files: Iterable[Path], folders: Iterable[Path] = (), patterns: Iterable[Path] = (), are_a_model: bool = False
) -> None:
    if command := _command.get():
        command.inputs.append(_Inputs(tuple(files), tuple(folders), tuple(patterns), are_a_model))
        for output in command.outputs:
            _check(command.inputs[-1], output)


def will_write(path: Path, is_replaced: Callable[[Path], bool] | None = None) -> None:
    """A file, or with `is_replaced` a folder."""
    if command := _command.get():
        command.outputs.append(_Output(path, is_replaced))
        for inputs in command.inputs:
            _check(inputs, command.outputs[-1])


def _check(inputs: _Inputs, output: _Output) -> None:
    if output.is_replaced is None:
        _check_file(inputs, output.path)
    elif not inputs.are_a_model:  # a run may go on from the model in its own folder: see `claim_output`
        check_folder(inputs.files, output.path, output.is_replaced)


def _check_file(inputs: _Inputs, output: Path) -> None:
    if os.path.isfile(output):
        for file in inputs.files:
            if _is_same(file, output):
                kind = "model's file" if inputs.are_a_model else "input"
                raise InputError(f"-o would write over the {kind} {file}. Give it another name.")
    # A link in a folder of data leads the reader to its target, wherever that lies.
    for place in (_real(output.parent) / output.name, _real(output)):
        for folder in inputs.folders:
            if _is_same(folder, place.parent):
                raise InputError(
                    f"{output} lies in {folder}, whose files are the input, so it would be read as data next time. "
                    "Give -o a file outside that folder."
                )
        for pattern in inputs.patterns:
            if _matches(place, _real(pattern)):
                raise InputError(
                    f"{output} matches the input {pattern}, so it would be read as data next time. "
                    "Give -o another name."
                )


def check_folder(files: Iterable[Path], output: Path, is_replaced: Callable[[Path], bool]) -> None:
    """Refuses a file that a save to the folder would replace or remove."""
    folder = _real(output)
    held = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    replaced = {path for path in held if is_replaced(path.relative_to(folder))}
    for file in files if replaced else ():
        if _real(file) in replaced or _real(file.parent) / file.name in replaced:
            raise InputError(
                f"Saving to {output} would write over the input {file}. "
                f"Move it out of {output}, or give -o another folder."
            )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_same(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and first.samefile(second)


def _matches(path: Path, pattern: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatch(path.as_posix(), pattern.as_posix().replace("**/", "*"))
    # A folder that matches is read whole.
    return any(place.match(str(pattern)) for place in (path, *path.parents))


STANDARD_OUTPUT = Path("-")  # as the value of -o
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
# So many files are small ones, for which a thread costs more time and memory than it saves.
_MAX_THREADED_FILES = 5000


def user_path(given: AnyPath) -> Path:
    # `Path.expanduser` fails on a name such as `~draft.csv`.
    return Path(os.path.expanduser(given))  # noqa: PTH111


def list_files(paths: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """The given files, and those anywhere under the given folders in order of name, each once."""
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
            will_read([], patterns=[path])
        else:
            raise InputError(f"There is no file or folder {str(path)[:200]}.")
    will_read(found)
    distinct = list({os.path.realpath(path): path for path in found}.values())
    if len(distinct) < len(found):
        warn(f"Skipped {counted(len(found) - len(distinct), 'file')} given more than once.")
    return distinct


def walk_folder(folder: Path) -> list[Path]:
    """The files under a folder, depth first, without hidden files and model folders."""
    files = []
    folders = []
    skipped = 0
    visited = set()
    waiting = [folder]
    while waiting:
        path = waiting.pop()
        if path.is_file():
            files.append(path)
        elif not path.is_dir() or path.resolve() in visited or (path != folder and (path / RECORD_FILE).exists()):
            skipped += 1
        else:
            visited.add(path.resolve())
            folders.append(path)
            # Sorted as strings, because Windows would order paths without regard to case.
            names = sorted((child.name for child in path.iterdir()), reverse=True)
            kept = [name for name in names if not _is_clutter(name)]
            skipped += len(names) - len(kept)
            waiting += [path / name for name in kept]
    if skipped:
        warn(f"Skipped {counted(skipped, 'hidden file, broken link or model folder')} in {folder}.")
    if not files:
        raise InputError(f"The folder {folder} has no files in it.")
    will_read(files, folders)
    return files


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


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


# Noticing that an input file changes while it is being read.
@dataclass(frozen=True, slots=True)
class Stamp:
    """A file's size, time of change and inode, from before it was first read."""

    path: Path
    state: tuple[int, int, int] | None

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
        """Checks before and after. A change is also the better explanation of any fault found in between."""
        self.check()
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()
