"""A cell of any table, as text or as the list or object that it spells."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import Any

from bertsmith.files.lines import MAX_DEPTH, is_too_deep

_NUMPY_ITEM = r"""'[^']*'|"[^"]*"|-?\d++(?:\.\d*)?"""
_NUMPY_LIST = re.compile(rf"\[\s*(?:(?:{_NUMPY_ITEM})\s+)+(?:{_NUMPY_ITEM})\s*\]")
_NUMPY_ARRAY = re.compile(r"array\((\[[^\]]*\]),\s+dtype=\w+\)")
_LONGEST_LITERAL = 2**18
_NUMERIC = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_WORD = re.compile(r"[\u3400-\u9fff]|[^\s\u3400-\u9fff]+")
SENTENCE_ENDS = tuple(".?!。？！")


def as_text(cell: Any) -> str:
    """The cell as a CSV file would hold it."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    if isinstance(cell, list | tuple | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e16:
        return str(int(cell))  # Excel stores every number as a float
    return str(cell)


def looks_numeric(cell: str) -> bool:
    """A number, a date or a time."""
    return len(cell) < 40 and bool(_NUMERIC.fullmatch(cell.strip()))


def usual_words(cells: Sequence[str]) -> float:
    """The median number of words in a cell. Two hanzi count as one word."""
    sizes = []
    for cell in cells:
        words = _WORD.findall(cell[:400])
        sizes.append(sum(1 if word.isascii() or len(word) > 1 else 0.5 for word in words))
    return median(sizes) if sizes else 0


def encodable(cell: Any) -> Any:
    """JSON can hold half an emoji, which UTF-8 cannot."""
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def structured(cell: Any) -> Any:
    """The list or object that a cell spells as JSON, or as Python or NumPy prints it. Or else the cell."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    value = _parse_literal(cell)
    if cell.count("[") + cell.count("{") > MAX_DEPTH and is_too_deep(value):
        return cell
    return value


def _parse_literal(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if len(cell) > _LONGEST_LITERAL:
        return cell
    text = cell.strip()
    if _NUMPY_LIST.fullmatch(text):  # NumPy prints no commas
        text = "[" + ",".join(re.findall(_NUMPY_ITEM, text)) + "]"
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # It reads literals alone, and runs nothing.
        return builtin(ast.literal_eval(_NUMPY_ARRAY.sub(r"\1", text)))
    return cell


def builtin(value: Any) -> Any:
    """The value with lists, dicts and plain numbers in place of tuples and of NumPy's types."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: builtin(item) for key, item in value.items()}
    return list(map(builtin, value)) if isinstance(value, list | tuple) else value


# What the names of columns say.
# Headers that settle which columns hold a corpus's text, best first.
TEXT_HEADERS = [
    *[("text", "pair"), ("question", "answer"), ("text_a", "text_b"), ("sentence1", "sentence2"), ("问题", "答案")],
    *[(name,) for name in ("text", "text_a", "sentence", "content", "body", "文本", "正文", "内容")],
]
_SINGLES = [names[0] for names in TEXT_HEADERS if len(names) == 1]
_POSITIVES = ("positive", "pos", "positives", "positive_passages", "positive_ctxs")
PAIR_HEADERS = [
    *(names for names in TEXT_HEADERS if len(names) == 2),
    *[("premise", "hypothesis"), ("text", "text_pair"), ("question", "passage")],
    *((asked, text) for asked in ("question", "query", "问题") for text in _SINGLES),
    *((asked, text) for asked in ("anchor", "query", "question") for text in _POSITIVES),
]
QUESTION_HEADERS = [("question", "context"), ("question", "passage"), ("问题", "文章"), ("问题", "段落")]
ANSWER_HEADERS = [("answers",), ("answer",), ("answer_text",), ("答案",)]
PROMPT_HEADERS = [(name,) for name in ("startphrase", "prompt", "question", "ctx", "问题", "题目", *_SINGLES)]
CHOICES_HEADERS = [("choices",), ("endings",), ("options",)]
WORDS_HEADERS = [("tokens",), ("words",)]
TAGS_HEADERS = [("ner_tags",), ("tags",), ("entities",), ("spans",), ("label",), ("labels",)]
LABEL_HEADERS = [("label",), ("labels",), ("标签",)]
PREDICTED = "predicted_"

_KNOWN = {name for names in TEXT_HEADERS for name in names} | {
    *("id", "label", "title", "abstract", "article", "review", "comment", "category", "url", "date"),
    *("query", "prompt", "response", "reply", "source", "target", "标签", "标题", "类别", "评论", "回答", "编号"),
    *("name", "feedback", "tweet", "message", "utterance", "description", "texts", "reviews", "comments"),
}
_CHINESE = re.compile(r"(?:评论|评价|用户|文本)?(?:内容|文本|正文|句子|评论|评价|留言|反馈)\d?")
_LABEL = re.compile(
    r"(?:\w+[ ._-])?(?:labels?|class|category|categories|sentiment|emotion|intent|topic|target|tags?|score|rating"
    r"|stars?|gold)(?:[ _-]?(?:id|index|name))?"
    r"|\w{0,4}(?:标签|类别|分类|情感|情绪|意图|评分|分数|星级)(?:倾向|极性)?"
)
_REMARK = re.compile(r" ?[(（].*[)）]$")
_ID = re.compile(r"(?:.*[ _#-])?(?:id|idx|index|no\.?)|unnamed: 0|序号|编号|")
_ENDING = re.compile(r"(?:ending|choice|option|answer|选项)[ _]?[\da-h]|[a-h]")
_NEGATIVES = re.compile(r"(?:hard[ _]?)?neg(?:ative)?s?(?:[ _]?(?:\d+|passages?|ctxs|texts?))?")
# These are matched against a header's words, so that `language` is no `age`. Chinese has no spaces to go by.
_CLASS = re.compile(r"class(?:es|ification)?|categor(?:y|ies)|code|.*类.*")
_AMOUNT = re.compile(r"(?:score|price|value|amount|count|age|year)s?|similarity|.*(?:分数|价|量).*")
_NEUTRAL = re.compile(r"labels?|target|intent|topic|type|id|y|标签")
_COLUMN_NAMES_WORD = re.compile(r"[^\W_\d]+")


def header_key(name: str) -> str:
    return name.strip().casefold()


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, or else `name_2` and so on. Adds it to `taken`."""
    candidate, number = name, 1
    while header_key(candidate) in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(header_key(candidate))
    return candidate


def distinct_names(names: Iterable[str]) -> list[str]:
    """For a header in which some are blank or repeated."""
    taken: set[str] = set()
    return [unused_name(name or f"column_{number}", taken) for number, name in enumerate(names, 1)]


def names_positives(key: str) -> bool:
    return key in _POSITIVES


def is_known(key: str) -> bool:
    return key in _KNOWN or bool(_CHINESE.fullmatch(key))


def names_labels(key: str) -> bool:
    return bool(_LABEL.fullmatch(_REMARK.sub("", key[:60])))


def names_ids(key: str) -> bool:
    return bool(_ID.fullmatch(key)) and not names_labels(key)


def is_usual(key: str) -> bool:
    """Whether people often call a column this."""
    return 0 < len(key) <= 100 and (is_known(key) or names_labels(key) or names_ids(key))


def names_an_ending(key: str) -> bool:
    return bool(_ENDING.fullmatch(key))


def names_negatives(key: str) -> bool:
    return bool(_NEGATIVES.fullmatch(key))


def _has_word(key: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, _COLUMN_NAMES_WORD.findall(key[:100])))


def names_amounts(key: str) -> bool:
    return _has_word(key, _AMOUNT)


def names_classes(key: str) -> bool:
    return _has_word(key, _CLASS) and not names_amounts(key)


def may_name_classes(key: str) -> bool:
    return _has_word(key, _NEUTRAL)
