"""Lines of text from a file, compressed or not, in bounded memory."""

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

# Limits that several readers share. docs/limits.md states them all.
MAX_ROW = 2**24  # characters
MAX_TEXT = 2_000_000  # characters of a text that a model reads
MAX_COLUMNS = 2**15
MAX_WHOLE = 2**29  # characters of a data file that has to be in memory whole
MAX_DEPTH = 100
MAX_TOKENS = 4_000_000  # in a vocabulary
TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels"


def long_row(where: str, remedy: str = "Split it.") -> InputError:
    return InputError(f"{where}: a row may have up to {MAX_ROW:,} characters. {remedy}")


def wide_table(where: str) -> InputError:
    return InputError(f"{where}: a table may have up to {MAX_COLUMNS:,} columns. Keep those that are needed.")


def check_bytes(path: Path, max_bytes: int, kind: str) -> None:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is too large for {kind}: the limit is {max_bytes >> 20} MB.")


def is_too_deep(value: Any) -> bool:
    """Walks one level at a time, because such a value would overflow a recursive walk."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        if not level:
            return False
        next_level = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            next_level += [item for item in items if isinstance(item, list | dict)]
        level = next_level
    return bool(level)


if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def _open_zstd(file: Any, mode: Any, **text_options: Any) -> Any:
    # Large dumps are packed with `zstd --long=31`, which the decoder refuses unless it is told to expect it.
    options: Any = {zstd.DecompressionParameter.window_log_max: 31} if "r" in mode else None
    return zstd.open(file, mode, options=options, **text_options)


_FRAGMENT = 2**16
_OPENERS: dict[str, Callable[..., IO[str]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
_BREAKS = (re.compile(r".*(?:[.!?]\s|[。！？])", re.DOTALL), re.compile(r".*[\s，、；]", re.DOTALL))
# Stands for a byte that the encoding cannot read, under `surrogateescape`.
_UNREADABLE = re.compile("[\udc80-\udcff]")
_OTHER_ENCODING = (
    "If it is text, name its encoding with --encoding: gbk for Chinese Windows, utf-16 for Excel's Unicode text, "
    "cp1252 for Western Windows. It holds for every file of the command, so if they differ, save them as UTF-8."
)


def content_suffix(path: Path) -> str:
    """`.csv` for both `a.CSV` and `a.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


def open_bytes(path: Path) -> Any:
    """A binary file, decompressed if its suffix says so."""
    opener: Callable[..., Any] = _OPENERS.get(path.suffix.lower(), open)
    return opener(path, "rb")


def last_break(text: str) -> int:
    """Where to cut `text`: after the last sentence or else word in its second half, or else at its end."""
    for pattern in _BREAKS:
        found = pattern.match(text, len(text) // 2)
        if found:
            return found.end()
    return len(text)


def read_lines(
    path: Path, encoding: str, errors: str = "strict", newline: str | None = None
) -> Iterator[tuple[int, str]]:
    """Numbered lines with their newlines, with arguments as in `open`. A line over the limit is refused."""
    for number, line in read_pieces(path, encoding, MAX_ROW + 1, errors, newline):
        if len(line) > MAX_ROW:
            raise long_row(f"{path}, line {number}", "Split it. For a corpus of plain text, pass --format text.")
        yield number, line


def read_fragments(path: Path, encoding: str, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """Like `read_lines`, but a line of any length comes as several fragments with the same number."""
    carried, number = "", 0
    for number, text in read_pieces(path, encoding, _FRAGMENT, errors):
        text = carried + text
        is_complete = text.endswith("\n") or len(text) < _FRAGMENT
        cut = len(text) if is_complete else last_break(text)
        carried = text[cut:]
        yield number, text[:cut]
    if carried:
        yield number, carried


def read_pieces(
    path: Path, encoding: str, max_length: int, errors: str = "strict", newline: str | None = None
) -> Iterator[tuple[int, str]]:
    """Numbered lines, cut wherever they pass `max_length` characters."""
    opener: Callable[..., IO[str]] = _OPENERS.get(path.suffix.lower(), open)
    number = 1
    try:
        # Bad bytes pass the decoder and are refused here, because only here is their line known.
        handler = "surrogateescape" if errors == "strict" else errors
        with opener(path, "rt", encoding=encoding, errors=handler, newline=newline) as file:
            while text := file.readline(max_length):
                if not text.isascii() and _UNREADABLE.search(text):
                    raise UnicodeError
                if "\0" in text:
                    raise InputError(
                        f"{path}, line {number}: this has a NUL character, so it is not {encoding} text. "
                        f"{_OTHER_ENCODING} Otherwise remove the character."
                    )
                yield number, text.removeprefix("\ufeff")
                number += text.endswith(("\n", "\r"))
    except UnicodeError:
        remedy = "If it lacks a byte-order mark, give utf-16-le." if encoding == "utf-16" else _OTHER_ENCODING
        raise InputError(
            f"{path}, line {number}: this is not {encoding} text. {remedy} "
            "If only a few bytes are damaged, pass --encoding-errors replace."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def writing_text(file: IO[bytes], suffix: str, encoding: str) -> Iterator[IO[str]]:
    """Compressed as `suffix` says, and `file` stays open. Half an emoji, which JSON can hold, is escaped."""
    opener: Callable[..., IO[str]] = _OPENERS.get(suffix.lower(), open)
    target = file if suffix.lower() in _OPENERS else os.dup(file.fileno())
    with opener(target, "wt", encoding=encoding, errors="backslashreplace", newline="") as text:
        yield text


# JSON: a file that is one value, or a file with an object on each line.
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
