"""Reading text and JSON files, compressed or not, within the limits that docs/limits.md states."""

import bz2
import gzip
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from bertsmith.errors import InputError
from bertsmith.notes import option

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_ROW = 2**24  # characters
MAX_TEXT = 2_000_000  # characters of a text that a model reads
MAX_COLUMNS = 2**15
MAX_WHOLE = 2**29  # characters of a data file that has to be in memory whole
MAX_TOKENS = 4_000_000  # in a vocabulary
MAX_DEPTH = 100
TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels"
_MAX_SETTINGS_BYTES = 2**28
_FRAGMENT = 2**16  # characters

_BREAKS = (re.compile(r".*(?:[.!?]\s|[。！？])", re.DOTALL), re.compile(r".*[\s，、；]", re.DOTALL))
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as `surrogateescape` gives it
# Legal inside a JSON string, but many readers of JSON Lines would end the line there.
_ESCAPED_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_RESTORE = "Restore the file, or download it again."


def row_too_long(where: str, remedy: str = "Split it.") -> InputError:
    return InputError(f"{where}: a row may have up to {MAX_ROW:,} characters. {remedy}")


def too_many_columns(where: str) -> InputError:
    return InputError(f"{where}: a table may have up to {MAX_COLUMNS:,} columns. Keep only the ones that you need.")


def check_bytes(path: Path, max_bytes: int, kind: str) -> None:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is too large for {kind}: the limit is {max_bytes >> 20} MB.")


def is_too_deep(value: Any) -> bool:
    """Walks one level at a time, because such a value would overflow a recursive walk."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return False
        contents = (container.values() if isinstance(container, dict) else container for container in level)
        level = [item for items in contents for item in items if isinstance(item, list | dict)]
    return bool(level)


def _open_zstd(file: Any, mode: Any, **text_options: Any) -> Any:
    # Large dumps are packed with `zstd --long=31`, which the decoder refuses unless it is told to expect it.
    options: Any = {zstd.DecompressionParameter.window_log_max: 31} if "r" in mode else None
    return zstd.open(file, mode, options=options, **text_options)


_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}


def content_suffix(path: Path) -> str:
    """Returns `.csv` for both `a.CSV` and `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    """Opens a binary file, decompressed if its suffix says so."""
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")


@contextmanager
def writing_text(file: IO[bytes], suffix: str, encoding: str) -> Iterator[IO[str]]:
    """Compresses as `suffix` says, and leaves `file` open. A lone surrogate, which JSON can hold, is escaped."""
    opener: Callable[..., Any] = _OPENERS.get(suffix.lower(), open)
    target = file if suffix.lower() in _OPENERS else os.dup(file.fileno())
    with opener(target, "wt", encoding=encoding, errors="backslashreplace", newline="") as text:
        yield text


def read_lines(
    path: Path, encoding: str, errors: str = "strict", newline: str | None = None
) -> Iterator[tuple[int, str]]:
    """Yields numbered lines with their newlines. The arguments are as in `open`. Too long a line is refused."""
    for number, line in _read_pieces(path, encoding, MAX_ROW + 1, errors, newline):
        if len(line) > MAX_ROW:
            remedy = f"Split it. For a corpus of plain text, pass {option('format', 'text')}."
            raise row_too_long(f"{path}, line {number}", remedy)
        yield number, line


def read_fragments(path: Path, encoding: str, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """Like `read_lines`, but a line of any length comes as several fragments with the same number."""
    carried, number = "", 0
    for number, text in _read_pieces(path, encoding, _FRAGMENT, errors):
        text = carried + text
        is_complete = text.endswith("\n") or len(text) < _FRAGMENT
        cut = len(text) if is_complete else last_break(text)
        carried = text[cut:]
        yield number, text[:cut]
    if carried:
        yield number, carried


def last_break(text: str) -> int:
    """Returns where to cut `text`: after the last sentence or else word in its second half, or else at its end."""
    for pattern in _BREAKS:
        if found := pattern.match(text, len(text) // 2):
            return found.end()
    return len(text)


def _read_pieces(
    path: Path, encoding: str, max_length: int, errors: str, newline: str | None = None
) -> Iterator[tuple[int, str]]:
    """Yields numbered lines, cut wherever they pass `max_length` characters."""
    opener: Callable[..., Any] = _OPENERS.get(path.suffix.lower(), open)
    number = 1
    try:
        # Bad bytes pass the decoder and are refused here, because only here is their line known.
        handler = "surrogateescape" if errors == "strict" else errors
        with opener(path, "rt", encoding=encoding, errors=handler, newline=newline) as file:
            while text := file.readline(max_length):
                if not text.isascii() and _UNDECODED_BYTE.search(text):
                    raise UnicodeError
                # UTF-16 and binary files are full of them. A stray one in a pasted log does no harm.
                if "\0" in text and (number == 1 or text.count("\0") > len(text) / 4):
                    raise InputError(
                        f"{path}, line {number}: this has a NUL character, so it is not {encoding} text. "
                        f"{_encoding_advice()} Otherwise remove the character."
                    )
                yield number, text.removeprefix("\ufeff")
                number += text.endswith(("\n", "\r"))
    except UnicodeError:
        remedy = "If it lacks a byte-order mark, give utf-16-le." if encoding == "utf-16" else _encoding_advice()
        raise InputError(
            f"{path}, line {number}: this is not {encoding} text. {remedy} "
            f"If only a few bytes are damaged, pass {option('encoding_errors', 'replace')}."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _encoding_advice() -> str:
    return (
        f"If it is text, name its encoding with {option('encoding')}: gbk for Chinese Windows, utf-16 for Excel's "
        "Unicode text, cp1252 for Western Windows. All files are read in that encoding, so if they differ, "
        "save them as UTF-8."
    )


def read_json(path: Path) -> Any:
    """Reads one of a model's settings files. Data files go through `read_document` or `read_objects`."""
    check_bytes(path, _MAX_SETTINGS_BYTES, "a model's settings")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return _parse_json(text, str(path), "Save it as UTF-8." if "\0" in text else _RESTORE)


def read_object(path: Path) -> dict[str, Any]:
    return _require_object(read_json(path), str(path), _RESTORE)


def read_objects(path: Path, encoding: str, errors: str, remedy: str = "") -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the objects of a JSON Lines file, with their line numbers."""
    remedy = remedy or f"JSON Lines has one whole object a line. For one array, pass {option('format', 'json')}."
    for number, line in read_lines(path, encoding, errors):
        if line.strip():
            where = f"{path}, line {number}"
            yield number, _require_object(_parse_json(line, where, remedy), where, remedy)


def first_object(lines: str) -> dict[str, Any]:
    """Parses the first line of JSON Lines that `read_objects` has accepted."""
    return json.loads(lines.replace("\r", "\n").partition("\n")[0], strict=False)


def read_document(path: Path, encoding: str, errors: str) -> Any:
    """Reads a data file that is one JSON value, which has to be in memory whole."""
    size = 0  # measured first, so that a refusal costs no memory
    for _, text in _read_pieces(path, encoding, 2**20, errors):
        size += len(text)
        if size > MAX_WHOLE:
            raise InputError(f"{path}: JSON may have up to {MAX_WHOLE:,} characters. Save it as JSON Lines.")
    whole = "".join(text for _, text in _read_pieces(path, encoding, 2**20, errors))
    return _parse_json(whole, str(path), f"Correct it, or pass {option('format', 'jsonl')} for an object a line.")


def json_rows(document: Any, path: Path) -> list[dict[str, Any]]:
    """Returns the rows of a JSON document, each as an object. A bare string is a text."""
    objects = []
    for number, row in enumerate(_find_rows(document), 1):
        if isinstance(row, str):
            objects.append({"text": row})
        elif isinstance(row, list) and list(map(type, row)) == [str, dict]:  # spaCy's training examples
            objects.append(row[1] | {"text": row[0]})
        else:
            objects.append(_require_object(row, f"{path}, item {number}", "Give each row as one."))
    return objects


def _find_rows(document: Any) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]

    # pandas' orient="split"
    names, rows = document.get("columns"), document.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in rows]

    # An object around one array of objects
    arrays = [value for value in document.values() if isinstance(value, list)]
    if len(arrays) == 1 and arrays[0] and isinstance(arrays[0][0], dict) and "text" not in document:
        return arrays[0]

    # An object of rows by their ids
    first = next(iter(document.values()), None)
    if isinstance(first, dict) and len(first) < len(document) and not all(map(str.isdecimal, first)):
        return list(document.values())

    # An object of columns, which is pandas' default
    columns = [list(value.values()) if isinstance(value, dict) else value for value in document.values()]
    if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
        return [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [document]


def _parse_json(text: str, where: str, remedy: str) -> Any:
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


def _require_object(value: Any, where: str, remedy: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: this is not a JSON object. {remedy}")
    return value


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str).translate(_ESCAPED_LINE_BREAKS)
