"""JSON: a file that is one value, or a file with an object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertsmith.disk.limits import MAX_DEPTH, MAX_WHOLE, TOO_DEEP, check_bytes, is_too_deep
from bertsmith.disk.lines import read_lines, read_pieces
from bertsmith.errors import InputError

_MAX_SETTINGS_BYTES = 2**28
_PIECE = 2**20  # characters
# Legal inside a JSON string, but many readers of JSON Lines would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_RESTORE = "Restore the file, or download it again."
_ONE_A_LINE = "JSON Lines has one whole object a line. For one array of them, pass --format json."


def _parse(text: str, where: str, remedy: str) -> Any:
    try:
        value = json.loads(text, strict=False)
        if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
            raise RecursionError
    except RecursionError:
        raise InputError(f"{where}: this JSON is {TOO_DEEP}.") from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and "\n" in text.rstrip():
            where += f", line {error.lineno}"
        raise InputError(f"{where}: this is not valid JSON ({getattr(error, 'msg', error)}). {remedy}") from None
    return value


def _as_object(value: Any, where: str, remedy: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: this is not a JSON object. {remedy}")
    return value


def read_json(path: Path) -> Any:
    """Reads one of a model's settings files. Data files go through `read_document` or `read_objects`."""
    check_bytes(path, _MAX_SETTINGS_BYTES, "a model's settings")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    remedy = "Save it as UTF-8." if "\0" in text else _RESTORE
    return _parse(text, str(path), remedy)


def read_object(path: Path) -> dict[str, Any]:
    return _as_object(read_json(path), str(path), _RESTORE)


def read_objects(
    path: Path, encoding: str, errors: str, remedy: str = _ONE_A_LINE
) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in read_lines(path, encoding, errors):
        if line.strip():
            where = f"{path}, line {number}"
            yield number, _as_object(_parse(line, where, remedy), where, remedy)


def first_object(lines: str) -> dict[str, Any]:
    """Of JSON Lines that `read_objects` has accepted."""
    return json.loads(lines.replace("\r", "\n").partition("\n")[0], strict=False)


def read_document(path: Path, encoding: str, errors: str) -> Any:
    """Reads a data file that is one JSON value, which has to be in memory whole."""
    # Measured first, so that a refusal costs no memory.
    size = 0
    for _, text in read_pieces(path, encoding, _PIECE, errors):
        size += len(text)
        if size > MAX_WHOLE:
            raise InputError(f"{path}: JSON may have up to {MAX_WHOLE:,} characters. Save it as JSON Lines.")
    whole = "".join(text for _, text in read_pieces(path, encoding, _PIECE, errors))
    return _parse(whole, str(path), "Correct it, or pass --format jsonl for an object a line.")


def objects_in(document: Any, path: Path) -> list[dict[str, Any]]:
    """The rows of a JSON document, each as an object. A bare string is a text."""
    objects = []
    for number, row in enumerate(_rows_in(document), 1):
        if isinstance(row, str):
            objects.append({"text": row})
        elif isinstance(row, list) and list(map(type, row)) == [str, dict]:  # spaCy's training examples
            objects.append(row[1] | {"text": row[0]})
        else:
            objects.append(_as_object(row, f"{path}, item {number}", "Give each row as one."))
    return objects


def _rows_in(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]

    # pandas' orient="split"
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in rows]

    # An object around one array of objects
    arrays = [value for value in document.values() if isinstance(value, list)]
    if len(arrays) == 1 and arrays[0] and isinstance(arrays[0][0], dict) and "text" not in document:
        return arrays[0]

    # An object of columns, which is pandas' default
    columns = [list(value.values()) if isinstance(value, dict) else value for value in document.values()]
    if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [document]


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).translate(_LINE_BREAKS)
