"""What the names of columns say."""

import re
from collections.abc import Iterable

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
_WORD = re.compile(r"[^\W_\d]+")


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
    return any(map(pattern.fullmatch, _WORD.findall(key[:100])))


def names_amounts(key: str) -> bool:
    return _has_word(key, _AMOUNT)


def names_classes(key: str) -> bool:
    return _has_word(key, _CLASS) and not names_amounts(key)


def may_name_classes(key: str) -> bool:
    return _has_word(key, _NEUTRAL)
