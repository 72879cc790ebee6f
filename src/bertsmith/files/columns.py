"""Working out, from a table's first rows, whether it has a header and which columns hold text."""

import re
from pathlib import Path
from statistics import median

from bertsmith.errors import InputError

# Headers that settle the matter, best first.
_TEXT_HEADERS = [
    *[("text", "pair"), ("question", "answer"), ("text_a", "text_b"), ("sentence1", "sentence2"), ("问题", "答案")],
    *[(name,) for name in ("text", "text_a", "sentence", "content", "body", "文本", "正文", "内容")],
]
_KNOWN_HEADERS = {name for names in _TEXT_HEADERS for name in names} | {
    *("id", "label", "title", "abstract", "article", "review", "comment", "category", "url", "date"),
    *("query", "prompt", "response", "reply", "source", "target", "标签", "标题", "类别", "评论", "回答", "编号"),
}
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_CODE = re.compile(r"(?=.*\d)[!-~]+")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")
_NAME = re.compile(r"[\w #()/-]{0,40}")
_SENTENCE_ENDS = tuple(".?!。？！")


def header_key(name: str) -> str:
    return name.strip().casefold()


def is_number(cell: str) -> bool:
    return len(cell) < 40 and bool(_NUMBER.fullmatch(cell.strip()))


def _column(rows: list[list[str]], index: int) -> list[str]:
    return [row[index].strip() for row in rows if index < len(row) and row[index].strip()]


def _share(flags: list[bool]) -> float:
    return sum(flags) / max(1, len(flags))


def _words(cells: list[str]) -> float:
    """The usual number of words in a cell. Two hanzi count as one word."""
    sizes = [sum(1 if word.isascii() or len(word) > 1 else 0.5 for word in _WORD.findall(c[:400])) for c in cells]
    return median(sizes) if sizes else 0


def looks_like_header(first: list[str], rest: list[list[str]], wanted: tuple[str, ...]) -> bool:
    keys = [header_key(cell) for cell in first]
    if any(header_key(name) in keys for name in wanted if not name.isdecimal()):
        return True
    if any(map(is_number, keys)) or not all(map(_NAME.fullmatch, keys)):
        return False
    columns = [_column(rest, index) for index in range(len(first))]
    if any(cell.strip() in column for cell, column in zip(first, columns, strict=True)):
        return False
    names_numbers = any(column and all(map(is_number, column)) for column in columns)
    names_prose = all(len(key.split()) <= 2 and key.isascii() for key in keys) and max(map(_words, columns)) >= 8
    return names_numbers or names_prose or not _KNOWN_HEADERS.isdisjoint(keys)


def _text_candidates(columns: list[list[str]]) -> list[int]:
    longest = max(map(_words, columns))

    def is_text(cells: list[str]) -> bool:
        numbers_or_codes = _share([is_number(cell) or bool(_CODE.fullmatch(cell[:200])) for cell in cells]) > 0.9
        words = _words(cells)
        repeats = len(cells) >= 4 and len(set(cells)) <= min(len(cells) / 2, 30)
        phrases = words <= 6 and _share([cell.endswith(_SENTENCE_ENDS) for cell in cells]) < 0.5
        # A short answer beside its question is text. A word or two beside a whole article is its label.
        label = words < longest and ((repeats or longest >= 30) if words <= 2 else (repeats and phrases))
        return bool(cells) and not numbers_or_codes and not label

    return [index for index, cells in enumerate(columns) if is_text(cells)]


def choose_text_columns(
    path: Path, names: list[str] | None, rows: list[list[str]], width: int, wanted: tuple[str, ...]
) -> tuple[int, ...]:
    """One column for texts, or two for pairs, counted from 0."""
    keys = [header_key(name) for name in names or []]

    def listing(indices: list[int]) -> str:
        samples = [(_column(rows, index) or [""])[0] for index in indices]
        labels = [names[index].strip() if names else f"{index + 1}" for index in indices]
        return ", ".join(f"{label} ({sample[:30]!r})" for label, sample in zip(labels, samples, strict=True))

    def find(name: str) -> int:
        if keys.count(header_key(name)) > 1:
            raise InputError(f"{path} has several columns named {name!r}. Give --text-column a number from 1.")
        if header_key(name) in keys:
            return keys.index(header_key(name))
        if name.isdecimal() and 1 <= int(name) <= width:
            return int(name) - 1
        raise InputError(f"{path} has no column {name!r}. Its columns are {listing(list(range(min(width, 30))))}.")

    known = next((headers for headers in _TEXT_HEADERS if set(headers) <= set(keys)), ())
    if wanted or known:
        return tuple(map(find, wanted or known))
    columns = [_column(rows, index) for index in range(width)]
    candidates = [0] if width == 1 else _text_candidates(columns)
    # A column of occasional remarks is no second side: as pairs, most rows would be lost.
    mostly_full = all(2 * len(columns[index]) >= len(rows) for index in candidates)
    in_use = sum(map(bool, columns))
    if len(candidates) == 1 or (len(candidates) == in_use == 2 and mostly_full):
        return tuple(candidates)
    raise InputError(
        f"{path}: which column holds the text? Pass --text-column, or pass it twice for pairs. "
        f"The candidates are {listing((candidates or list(range(width)))[:30])}."
    )
