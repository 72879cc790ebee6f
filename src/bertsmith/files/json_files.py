"""JSON: a file that is one value, or a file with an object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertsmith.errors import InputError
from bertsmith.files.lines import read_lines

_RESTORE = "Restore the file, or download it again."
_ONE_A_LINE = "JSON Lines has one whole object a line."


def _parse(text: str, where: str, remedy: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: this is not valid JSON ({getattr(error, 'msg', error)}). {remedy}") from None


def _as_object(value: Any, where: str, remedy: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: this is not a JSON object. {remedy}")
    return value


def read_json(path: Path) -> Any:
    return _parse(path.read_text(encoding="utf-8-sig", errors="replace"), str(path), _RESTORE)


def read_object(path: Path) -> dict[str, Any]:
    return _as_object(read_json(path), str(path), _RESTORE)


def read_objects(path: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in read_lines(path, encoding):
        if line.strip():
            where = f"{path}, line {number}"
            yield number, _as_object(_parse(line, where, _ONE_A_LINE), where, _ONE_A_LINE)
