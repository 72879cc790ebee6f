"""Splitting a text into the terms that BM25 matches: word stems, numbers, codes and Chinese characters."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from Stemmer import Stemmer

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"  # kana and hanzi
_CHARACTER = rf"[^\W_{_UNSPACED}]"
_DASHES = "-_\u2010\u2013\u2212"
# A run of an unspaced script, or a word with its hyphens and decimal points.
_RUN = re.compile(rf"([{_UNSPACED}]+)|({_CHARACTER}+(?:(?:[{_DASHES}]|(?<=\d)\.(?=\d)){_CHARACTER}+)*)")
_PART = re.compile(r"\d+(?:\.\d+)*|[^\W\d_]+")
# The comma of 1,200, and the ending of `owl's`.
_DROPPED = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))|['’](?<=\w.)(?:[stdm]|re|ve|ll)\b")
# These have a digit, and are no codes: 250, 2.5mg, 24hour, 24x7, 1990s, 1500, mp3.
_NO_CODE = re.compile(r"(?:\d{1,3}(?:\.\d+|x\d)?|(?:1[89]|20)\d\d|\d\d00|\d{1,3}000)\D*|\D+\d\D*")
_AMOUNT = re.compile(
    r"[$€£¥]\s?\d[\d,.]*|(?<![-A-Za-z\d.,_])(?:\d{1,3}(?:,\d{3})+|\d+\.\d\d(?![\d.])|\d+\s?[元块€])"
)
_MAX_CODES, _MAX_CODE_LENGTH = 100, 200
_DIGIT_OR_UNDERSCORE = re.compile(r"[\d_]")
_STOP_WORDS = frozenset(
    """a about am an and any are as at be been being but by can could did do does doing for from had has have having
    he her hers him his how i if in into is it its me my no not of on or our ours she should so such than that the
    their them then there these they this those to was we were what when where which who whom whose why will with
    would you your yours""".split()  # noqa: SIM905
)


def terms_of(text: str) -> list[str]:
    """Chinese gives each character and each two in a row, as a segmenter would cut a name by its context."""
    terms: list[str] = []
    for characters, word in _RUN.findall(_normalize(text)):
        if word:
            terms += _word_terms(word)
        else:
            terms += characters
            terms += map("".join, pairwise(characters))
    return terms


def codes_of(text: str) -> list[str]:
    """The terms that name one thing, such as a part, an order or ERR_TIMEOUT."""
    without_amounts = _AMOUNT.sub(" ", unicodedata.normalize("NFKC", text))
    joined = dict.fromkeys(_joined(word) for _, word in _RUN.findall(_normalize(without_amounts)))
    codes = [term for term in joined if 0 < len(term) <= _MAX_CODE_LENGTH and not _NO_CODE.fullmatch(term)]
    return codes[:_MAX_CODES]


def has_code(text: str, codes: Sequence[str]) -> bool:
    """`tx7311` is also in `TX 7311` and `TX-7311-B`, and not in `TX-73110`."""
    if not codes:
        return False
    spellings = (
        f"[{_DASHES} ]?".join(map(re.escape, code)) + (r"(?!\d)" if code[-1].isdigit() else "(?![a-z])")
        for code in codes
    )
    return bool(re.search(f"(?<![a-z\\d])(?:{'|'.join(spellings)})", _normalize(text)))


def _normalize(text: str) -> str:
    return _DROPPED.sub("", unicodedata.normalize("NFKC", text).casefold())


def _joined(word: str) -> str:
    """A word that has a digit or an underscore, without its hyphens. Empty for any other."""
    return "".join(_PART.findall(word)) if _DIGIT_OR_UNDERSCORE.search(word) else ""


@lru_cache(maxsize=2**17)
def _word_terms(word: str) -> tuple[str, ...]:
    """`tx-7311` and `tx7311` both give `tx`, `7311` and `tx7311`."""
    parts = _PART.findall(word)
    # A stemmer may not be shared between threads, and one with no cache is cheap to make.
    stems = Stemmer("english", 0).stemWords([part for part in parts if part not in _STOP_WORDS])
    return (*stems, _joined(word)) if len(parts) > 1 and _joined(word) else tuple(stems)
