"""Common column names, and finding the rows above a table's data: a title, the header, and a row of units.

A row is skipped only on evidence that a row of data is very unlikely to show.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from bertsmith.data.cells import SENTENCE_ENDS, looks_numeric, median_words

MAX_TITLE_ROWS = 10
PREDICTED = "predicted_"  # the prefix of the columns that `predict` writes

# Each list has sets of column names, best first. A set applies if a table has all of its names.
_TEXTS = ("text", "text_a", "sentence", "content", "body", "文本", "正文", "内容")
_PAIRS = [
    ("text", "pair"),
    ("question", "answer"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("问题", "答案"),
]
POSITIVE_HEADERS = ("positive", "pos", "positives", "positive_passages", "positive_ctxs")
TEXT_HEADERS = [*_PAIRS, *zip(_TEXTS)]
PAIR_HEADERS = [
    *_PAIRS,
    *[("premise", "hypothesis"), ("text", "text_pair"), ("question", "passage")],
    *((query, text) for query in ("question", "query", "问题") for text in _TEXTS),
    *((query, text) for query in ("anchor", "query", "question") for text in POSITIVE_HEADERS),
]
QUESTION_HEADERS = [("question", "context"), ("question", "passage"), ("问题", "文章"), ("问题", "段落")]
ANSWER_HEADERS = [("answers",), ("answer",), ("answer_text",), ("答案",)]
PROMPT_HEADERS = [(name,) for name in ("startphrase", "prompt", "question", "ctx", "问题", "题目", *_TEXTS)]
CHOICES_HEADERS = [("choices",), ("endings",), ("options",)]
WORDS_HEADERS = [("tokens",), ("words",)]
TAGS_HEADERS = [("ner_tags",), ("tags",), ("entities",), ("spans",), ("label",), ("labels",)]
LABEL_HEADERS = [("label",), ("labels",), ("标签",)]
CHOICE_HEADER = re.compile(r"(?:ending|choice|option|answer|选项)[ _]?[\da-h]|[a-h]")
NEGATIVE_HEADER = re.compile(r"(?:hard[ _]?)?neg(?:ative)?s?(?:[ _]?(?:\d+|passages?|ctxs|texts?))?")

_KNOWN = {name for names in TEXT_HEADERS for name in names} | {
    *("id", "label", "title", "abstract", "article", "review", "comment", "category", "url", "date"),
    *("query", "prompt", "response", "reply", "source", "target", "标签", "标题", "类别", "评论", "回答", "编号"),
    *("name", "feedback", "tweet", "message", "utterance", "description", "texts", "reviews", "comments"),
}
_KNOWN_CHINESE = re.compile(r"(?:评论|评价|用户|文本)?(?:内容|文本|正文|句子|评论|评价|留言|反馈)\d?")
_LABEL = re.compile(
    r"(?:\w+[ ._-])?(?:labels?|class|category|categories|sentiment|emotion|intent|topic|target|tags?|score|rating"
    r"|stars?|gold)(?:[ _-]?(?:id|index|name))?"
    r"|\w{0,4}(?:标签|类别|分类|情感|情绪|意图|评分|分数|星级)(?:倾向|极性)?"
)
_ID = re.compile(r"(?:.*[ _#-])?(?:id|idx|index|no\.?)|unnamed: 0|序号|编号|")
_ANY_NAME = re.compile(r"(?:[\w #()（）/%-]|\.(?=\w)){0,40}")
_TRAILING_BRACKETS = re.compile(r" ?[(（].*[)）]$")
_BRACKETED = re.compile(r"[(（].{0,40}[)）]")


def header_key(name: str) -> str:
    """The form in which column names are compared."""
    return name.strip().casefold()


def is_known_header(key: str) -> bool:
    return key in _KNOWN or bool(_KNOWN_CHINESE.fullmatch(key))


def is_label_header(key: str) -> bool:
    return bool(_LABEL.fullmatch(_TRAILING_BRACKETS.sub("", key[:60])))


def is_id_header(key: str) -> bool:
    return bool(_ID.fullmatch(key)) and not is_label_header(key)


def is_common_header(key: str) -> bool:
    """Whether it is a known name, or has the form of a label's or an id's."""
    return 0 < len(key) <= 100 and (is_known_header(key) or is_label_header(key) or is_id_header(key))


def unused_name(name: str, taken: set[str]) -> str:
    """Returns `name`, or else `name_2` and so on, and adds it to `taken`."""
    candidate, number = name, 1
    while header_key(candidate) in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(header_key(candidate))
    return candidate


def distinct_names(names: Iterable[str]) -> list[str]:
    """Renames the columns whose names are blank or repeated."""
    taken: set[str] = set()
    return [unused_name(name or f"column_{number}", taken) for number, name in enumerate(names, 1)]


class Heading(NamedTuple):
    """The rows above a table's data."""

    titles: int = 0  # rows above the header, or above the data if there is no header
    names: list[str] | None = None
    units: bool = False  # whether a row of units or translations follows the header
    guessed: bool = False  # whether the header was recognised by its shape alone

    @property
    def rows(self) -> int:
        return self.titles + bool(self.names) + self.units


def count_title_rows(rows: list[list[str]]) -> int | None:
    """A title fills one cell of its row. None if no row near the top fills more."""
    return next((n for n, cells in enumerate(rows[: MAX_TITLE_ROWS + 1]) if _count_filled(cells) > 1), None)


def find_heading(
    rows: list[list[str]], after_blank: Sequence[bool], width: int, header: bool | None, wanted: Sequence[str]
) -> Heading:
    """`rows` are the first that are not empty, and `wanted` are the column names that the caller looks for."""
    if header is False or not rows:
        return Heading()
    wanted = [header_key(name) for name in wanted if not name.isdecimal()]
    titles = count_title_rows(rows) or 0
    top = [n for n in dict.fromkeys((titles if width > 1 else 0, 0)) if len(rows[n]) >= min(width, 2)]
    candidates = [*_rows_after_a_preamble(rows, after_blank, width, header, wanted), *top]
    index = next((n for n in candidates if _looks_like_header(rows[n], rows[n + 1 :], wanted)), None)
    if index is None and header and top:
        # A first row that starts with an empty cell is no title: pandas writes it over its index and one column.
        index = max(top) if rows[0][0].strip() else min(top)
    if index is None:
        # With no header under it, a single cell may be a row that lacks its label. A title also stands apart.
        single_cells = [n for n, cells in enumerate(rows) if _count_filled(cells) < 2]
        is_title = after_blank[titles] and single_cells == list(range(titles)) and rows[0][0].strip()
        return Heading(titles if is_title else 0)
    names, *under = rows[index:]
    units = bool(under) and under[0] != names and _are_units(under[0], names, [c for c in under[1:] if c != names])
    return Heading(index, names, units, not header and not _count_common(names, wanted))


def confirm_heading(heading: Heading, rows: Iterable[list[str]], wanted: Sequence[str]) -> Heading:
    """Checks a header against all rows, if it rests on a name that a class may have too, such as `credit_score`."""
    names = heading.names or []
    keys = list(map(header_key, names))
    labels: dict[int, set[str]] = {index: set() for index, key in enumerate(keys) if is_label_header(key)}
    is_sure = any(map(is_known_header, keys)) or not set(keys).isdisjoint(map(header_key, wanted))
    if heading.titles or is_sure or not labels:
        return heading
    header_row = [header_key(name[:200]) for name in names]
    for cells in rows:
        row = [header_key(cell[:200]) for cell in cells]
        if row != header_row:
            for index in labels.keys() & range(len(cells)):
                labels[index].add(row[index])

    questions = [key for key in keys if key.endswith(("?", "？"))]
    has_a_sentence = any(key.endswith(SENTENCE_ENDS) or median_words([key]) >= 6 for key in {*keys} - {*questions})
    for index, values in labels.items():
        are_names = not all(map(looks_numeric, filter(None, values)))
        is_spelled_alike = "_" in keys[index] and any("_" in value for value in values)
        if keys[index] in values or (are_names and has_a_sentence) or (questions and is_spelled_alike):
            return Heading()
    return heading._replace(guessed=heading.guessed or bool(questions))


def _rows_after_a_preamble(
    rows: list[list[str]], after_blank: Sequence[bool], width: int, header: bool | None, wanted: Sequence[str]
) -> Iterator[int]:
    """Rows that may be a header under an export's details, groups of columns, or a title with a comma in it."""
    common = [_count_common(cells, wanted) for cells in rows[: MAX_TITLE_ROWS + 1]]
    for n in range(1, len(common)):
        after_one_blank = after_blank[n] and not any(after_blank[n + 1 : n + 3])
        is_wider = all(_count_filled(above) < _count_filled(rows[n]) for above in rows[:n])
        is_best_named = common[n] >= min(2, width) and common[n] > max(common[:n])
        under_prose = n == 1 and after_one_blank and common[0] < 2 and _is_prose(rows[0]) and not _is_prose(rows[1])
        # Once the user says that the first row is the header, numbers alone do not make `No., 4 stars` one.
        is_known = not header or any(key in wanted or is_known_header(key) for key in map(header_key, rows[n]))
        stands_out = is_best_named and (
            after_one_blank or is_wider or (is_known and _starts_numbers(rows, n, width))
        )
        if len(rows[n]) >= width and (under_prose or stands_out):
            yield n


def _starts_numbers(rows: list[list[str]], n: int, width: int) -> bool:
    """Whether a column's numbers start under row `n`."""
    columns = zip(_columns(rows[: n + 1], width), _columns(rows[n + 1 :], width), strict=True)
    return any(_is_numeric(below) and not any(map(looks_numeric, above)) for above, below in columns)


def _looks_like_header(first: list[str], rest: list[list[str]], wanted: Sequence[str]) -> bool:
    keys = [header_key(cell) for cell in first]
    if any(name in keys for name in wanted):
        return True
    # Files that were concatenated repeat their header.
    columns = _columns([row for row in rest if row != first], len(first))
    all_numbers = [bool(column) and all(map(looks_numeric, column)) for column in columns]
    named = keys[1:] if keys[0] == "" else keys
    if len(named) > 1 and named == list(map(str, range(len(named)))) and not all(all_numbers):
        return True  # as pandas names columns that have no names
    if _has_data(first, columns):
        return False
    if len(keys) > 1 and max(map(len, keys)) <= 100 and any(map(is_label_header, keys)):
        return True
    if not all(map(_ANY_NAME.fullmatch, keys)):
        return False
    if len(keys) > 2 and any(map(NEGATIVE_HEADER.fullmatch, keys)):
        return True
    are_ascii_names = all(len(key.split()) <= 2 and key.isascii() for key in keys)
    is_over_prose = are_ascii_names and max(map(median_words, columns)) >= 8
    is_over_classes = len(keys) > 1 and _are_short(keys) and any(map(_has_few_classes, columns))
    return any(all_numbers) or is_over_prose or is_over_classes or any(map(is_known_header, keys))


def _are_units(cells: list[str], names: list[str], rest: list[list[str]]) -> bool:
    """Whether the row has units such as `(1 to 5)` or dashes above numbers, or is the header in another script."""
    columns, keys = _columns(rest, len(cells)), list(map(header_key, cells))
    plain = [key for key in keys if key and not _BRACKETED.fullmatch(key)]
    if any(key.endswith(SENTENCE_ENDS) for key in plain) or not _are_short(plain) or _has_data(cells, columns):
        return False
    numeric = list(map(_is_numeric, columns))
    if any(_BRACKETED.fullmatch(key) and not looks_numeric(key[1:-1]) for key in compress(keys, numeric)):
        return True
    if "".join(compress(cells, numeric)).strip() and not "".join(cells).strip("-–— "):
        return True
    is_translated = "".join(cells).isascii() != "".join(names).isascii()
    return is_translated and _count_common(cells) == _count_common(names) == len(names) > 1


def _columns(rows: list[list[str]], width: int) -> list[list[str]]:
    """The cells of each column that are not empty."""
    return [[row[n].strip() for row in rows if n < len(row) and row[n].strip()] for n in range(width)]


def _count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _count_common(cells: list[str], wanted: Sequence[str] = ()) -> int:
    return sum(key in wanted or is_common_header(key) for key in map(header_key, cells))


def _has_data(cells: list[str], columns: list[list[str]]) -> bool:
    """Whether a cell is a number, or occurs again in its column."""
    return any(looks_numeric(cell.strip()) or cell.strip() in own for cell, own in zip(cells, columns, strict=True))


def _is_numeric(column: list[str]) -> bool:
    return len(column) > 2 and all(map(looks_numeric, column))


def _is_prose(cells: list[str]) -> bool:
    """In prose, a space follows each comma."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _are_short(cells: list[str]) -> bool:
    return all(median_words([cell]) <= 2 for cell in cells)


def _has_few_classes(column: list[str]) -> bool:
    counts = Counter(column)
    return 2 <= len(counts) <= 10 and min(counts.values()) >= 4
