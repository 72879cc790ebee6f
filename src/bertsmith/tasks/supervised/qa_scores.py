"""Exact match and F1 of an answer, by the rules of SQuAD's official script or of CMRC 2018's."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

HANZI = re.compile("[\u4e00-\u9fa5]")
_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_CMRC_PUNCTUATION = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
# CMRC splits what lies between hanzi with NLTK. These are the marks that its tokenizer sets apart.
_BETWEEN_HANZI = re.compile(
    r"""\.{2,}|[;@#$%&?!()\[\]{}<>"«»‘„]|,(?!\d)|\.(?=[\])}>"'\s]*$)|(?<=\w)(?:'(?:s|m|d|ll|re|ve)|n't)\b|'(?=\s|$)"""
)


def _f1(shared: int, guessed: int, true: int) -> float:
    return 2 * shared / (guessed + true) if guessed + true else 1.0


def _english_words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def english(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """F1 is over bags of words. With no answers, only an empty guess is right."""
    guessed, truths = _english_words(guess), list(filter(None, map(_english_words, answers))) or [[]]
    f1 = max(_f1((Counter(guessed) & Counter(true)).total(), len(guessed), len(true)) for true in truths)
    return float(guessed in truths), f1


def _chinese_pieces(text: str) -> list[str]:
    stretches = re.split(f"({HANZI.pattern})", text)
    return [word for stretch in stretches for word in _BETWEEN_HANZI.sub(r" \g<0> ", stretch).split()]


def chinese(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """F1 is over the longest run of hanzi and words that the two have in common."""
    guess, *truths = (text.lower().strip().translate(_CMRC_PUNCTUATION) for text in (guess, *(answers or [""])))
    guessed = _chinese_pieces(guess)
    f1 = max(
        _f1(SequenceMatcher(None, guessed, true, autojunk=False).find_longest_match().size, len(guessed), len(true))
        for true in map(_chinese_pieces, truths)
    )
    return float(guess in truths), f1
