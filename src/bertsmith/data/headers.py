"""The names of columns that say what a column holds. They are compared as `header_key` gives them."""

import re
from collections.abc import Iterable
from itertools import product

PREDICTED = "predicted_"  # the prefix of the columns that `predict` writes

TEXTS = ("text", "text_a", "sentence", "content", "body", "文本", "正文", "内容")
WORDS = ("tokens", "words")
QUERIES = ("query", "question", "anchor", "问题")
POSITIVES = ("positive", "pos", "positives", "positive_passages", "positive_ctxs")
REPLIES = ("answer", "reply", "response", "答案", "回答", "回复", *POSITIVES)
CONTEXTS = ("context", "passage", "paragraph", "article", "文章", "段落")
LABELS = ("label", "labels", "标签")
ANSWERS = ("answers", "answer", "answer_text", "答案")
PICKS = (*LABELS, *ANSWERS, "answerkey")
TAGS = ("ner_tags", "tags", "entities", "spans", *LABELS)

PAIRS = [
    *[("text", "pair"), ("text", "text_pair"), ("text_a", "text_b"), ("sentence1", "sentence2")],
    *[("premise", "hypothesis"), ("claim", "evidence"), ("query", "title")],
    *product(QUERIES, (*REPLIES, *TEXTS, "document", "passage")),
]
QUESTIONS = list(product(QUERIES, CONTEXTS))
PROMPTS = [
    *product((*CONTEXTS, *TEXTS, "premise"), QUERIES),
    *zip(("startphrase", "prompt", *QUERIES, "ctx", "premise", "题目", *TEXTS)),
    ("sent1", "sent2"),
]

# These are matched against `words_of` a name.
_TEXT = re.compile(
    r"(?:\w+ )?(?:text|sentence|content|body|review|comment|tweet|message|utterance|feedback|description|abstract"
    r"|article|question|query|post)s?(?: \d)?|\w{0,4}(?:内容|文本|正文|句子|评论|评价|留言|反馈|问题)\d?"
)
_TITLE = re.compile(r"(?:(?P<owner>\w+) )?(?:title|subject|headline)|\w{0,2}标题")
_LABEL = re.compile(
    r"(?:\w+ )?(?:labels?|class|sentiment|polarity|emotion|intent|stance|rating|stars?|gold|relation"
    r"|similarity|relevance)(?: id| index| name)?|label \w+|\w{0,4}(?:标签|情感|情绪|意图|评分|星级)(?:倾向|极性)?"
)
# Often the label, but as often a fact about the row.
_TOPIC = re.compile(
    r"(?:\w+ )?(?:category|categories|topic|target|tags?|score|price)(?: id| name)?|\w{0,4}(?:类别|分类|分数)"
)
_ID = re.compile(r"(?:.* )?(?:[pqsu]?id|idx|index|no|uuid|guid)(?: \d)?|unnamed 0|序号|编号")
_RECORD = re.compile(
    r"(?:.* )?(?:date|time|timestamp|created|updated|url|link|file|filename|split|fold|annotator|confidence|offset"
    r"|length|views|hits|clicks|likes)(?: at)?|\w{0,4}(?:日期|时间|链接|浏览量|点击量|点赞数)"
)
# A field that says what in the text is asked about, or what the text is to be compared with.
_QUALIFIER = re.compile(
    r"(?:head|tail|subj(?:ect)? entity|obj(?:ect)?|subj|aspect|term|target|entity|mention|word|[eht])(?: \w+)?"
    r"|claim|hypothesis|context|question|asks? for|options|choices|response|[头尾]?实体\d?|人物\d|方面|\w{0,2}对象"
)
# A field that passes judgement on the label, or replaces it.
_VERDICT = re.compile(
    r"(?:is )?(?:verdict|approved|accepted|rejected|reviewed|valid|correct(?:ed|ion)?|final|revised|done|labell?ed)"
    r"(?: \w+)?|(?:new|true|gold) label|\w{0,2}(?:审核|复核|修正|是否正确|是否有效)\w{0,3}"
)
VERDICTS = {"reject", "rejected", "ignore", "wrong", "incorrect", "驳回", "不通过"}
STANCES = {"pro", "con", "favor", "favour", "against"}
OPPOSITES = ({"positive", "negative"}, {"pos", "neg"}, {"good", "bad"}, {"好评", "差评"}, {"正面", "负面"})
CHOICE = re.compile(r"(?:ending|choice|option|answer|ans|sol|op|hyp|hypothesis|选项)[ _]?[\da-h]|[a-h]")
CHOICES = re.compile(r"choice|endings|options|candidate|选项")
NEGATIVE = re.compile(r"(?:hard[ _]?)?neg(?:ative)?s?(?:[ _]?(?:\d+|passages?|ctxs|texts?))?")
_BRACKETS = re.compile(r"[(（].*[)）]")
_KNOWN = {"id", "url", "date", "timestamp", "name", "source", "prompt", "keyword", "word", "token", "价格", "描述"}
_KNOWN |= {*WORDS, *LABELS, *CONTEXTS, *(name for pair in PAIRS for name in pair)} - set(POSITIVES)


def header_key(name: str) -> str:
    return name.strip().casefold()


def words_of(name: str) -> str:
    """`tweet id` for `TweetID`, `tweet_id` and `Tweet id (hashed)`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", _BRACKETS.sub("", name[:100]))
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def names_text(name: str) -> bool:
    return bool(_TEXT.fullmatch(words_of(name)))


def names_title_of(name: str, body: str) -> bool:
    """`review_title` goes with `review_body`, and `product_title` does not."""
    found = _TITLE.fullmatch(words_of(name))
    return bool(found and words_of(body).startswith(found["owner"] or ""))


def names_label(name: str) -> bool:
    return bool(_LABEL.fullmatch(words_of(name)))


def names_topic(name: str) -> bool:
    return bool(_TOPIC.fullmatch(words_of(name)))


def names_bookkeeping(name: str) -> bool:
    """Whether it is an id, a date, a prediction or the like, which is neither a text nor a label."""
    words = words_of(name)
    is_id = _ID.fullmatch(words) and not (names_label(name) or names_topic(name))
    return bool(is_id or _RECORD.fullmatch(words) or header_key(name).startswith((PREDICTED, "_")))


def names_qualifier(name: str) -> bool:
    return bool(_QUALIFIER.fullmatch(words_of(name)))


def names_explanation(name: str) -> bool:
    """Whether it gives the answer away."""
    return bool(re.search("explanation|rationale|solution|reason|^answer|解析|解释", words_of(name)))


def names_verdict(name: str) -> bool:
    return bool(_VERDICT.fullmatch(words_of(name)))


def is_common_name(name: str) -> bool:
    """Whether it has the form of a text's, a label's or an id's name, as a short text or a class may too."""
    tests = (names_text, names_label, names_topic, names_bookkeeping)
    return len(name) <= 100 and any(test(name) for test in tests)


def is_known_name(name: str) -> bool:
    """Whether it is a usual name in full."""
    key = _BRACKETS.sub("", header_key(name[:100])).strip()
    is_one_word = key.isalpha() and key != "no" and (key.isascii() or len(key) <= 4)
    return key in _KNOWN or (is_one_word and (is_common_name(key) or names_title_of(key, "")))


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
