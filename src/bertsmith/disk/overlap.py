"""The one check that an output is no input.

Within `one_command`, code that lists input files calls `will_read`, and code that claims an output `will_write`.
Each call is checked against the calls of the other kind so far, so their order does not matter.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from bertsmith.errors import InputError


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
