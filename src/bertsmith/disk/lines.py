"""Lines of text from a file, compressed or not, in bounded memory."""

import bz2
import gzip
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from bertsmith.disk.limits import MAX_ROW, long_row
from bertsmith.errors import InputError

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
