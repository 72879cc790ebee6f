"""Splitting raw text into the words that a tagger tags.

Where a file gives words, they are the model's words. Raw text comes unsplit, and the tokenizer splits off every
punctuation mark. So `WordRules` records which marks the training file keeps inside its words, and joins raw
text at those marks.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from bertsmith.labels import Example, SplitText

Range = tuple[int, int]

_HANZI = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002ffff"
_LETTER = rf"[^\W_{_HANZI}]"  # or digit. Raw Chinese has no spaces, so each hanzi stays a word
_NOT_HANZI = re.compile(rf"[^{_HANZI}]+")
_INNER_MARK = re.compile(rf"(?<={_LETTER})[^\w\s]|(?<={_LETTER})_")
_CLITIC = rf"['’](?:s|re|ve|ll|d|m)(?!{_LETTER})"
_INITIALS = r"(?:[^\W\d_]\.){2,}|[A-Z]\.(?= [A-Z])"
_URL = r"https?://\S*[\w/]"
_MARKED_CHUNK = re.compile(r"(?<!\S)(?![^\W_]+(?!\S))\S{2,40}(?!\S)")  # between spaces, and not alphanumeric
_CONTACT_DETAIL = re.compile(r"\d|@")
_MAX_WHOLE_WORDS = 2000
# The list is saved with the model, which may be shared. A rarer word may be someone's address or number.
_MIN_WHOLE_WORD_ROWS = 10


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] == "P"


@dataclass(frozen=True)
class WordRules:
    """The defaults are for a third-party model, and follow CoNLL-2003."""

    inner_marks: str = "-.,:'’&/_"  # between two letters or digits: trans-Atlantic, 7.25
    leading_marks: str = ""  # @name
    keeps_clitics: bool = False  # whether Ann's is one word
    has_initials: bool = True  # U.N., and the R. of R. Kennedy
    has_urls: bool = True
    whole_words: Sequence[str] = ("Mr.", "Mrs.", "Ms.", "Dr.", "St.", "Jr.", "Inc.", "Corp.", "Co.", "Ltd.")
    # More whole words, from format 1, which listed even those of one row. A student or an export does not get them.
    private_words: Sequence[str] = ()
    opening_marks: str = ""  # the punctuation that an entity may start with
    joins_words: bool = True  # False for a model that was trained on the tokenizer's own words

    @staticmethod
    def learn(examples: Sequence[Example]) -> "WordRules":
        """Returns the rules that split raw text as these examples' file is split."""
        firsts = {example.texts[0][entity.start] for example in examples for entity in example.label.entities}
        texts = [example.texts[0] for example in examples]
        counts = Counter(word for text in texts for word in _given_words(text))
        marked = {word: count for word, count in counts.items() if len(word) > 1 and not word.isalnum()}
        inner: Counter[str] = Counter()
        leading: Counter[str] = Counter()
        for word, count in marked.items():
            for found in _INNER_MARK.finditer(word):
                inner[found[0]] += count if word[found.end() : found.end() + 1].isalnum() else 0
            leading[word[0]] += count if word[0] in "@#" and word[1].isalnum() else 0

        def usual_marks(inside: Counter[str]) -> str:
            # A period or a comma that stands alone has a space after it in raw text, so it is no evidence.
            marks = (mark for mark, n in inside.items() if n and (mark in ".,:" or 4 * n >= counts[mark]))
            return "".join(sorted(marks))

        attached = sum(count for word, count in marked.items() if re.fullmatch(rf".+{_CLITIC}", word))
        rules = WordRules(
            inner_marks=usual_marks(inner),
            leading_marks=usual_marks(leading),
            keeps_clitics=attached > counts["'s"] + counts["’s"],
            has_initials=any(re.fullmatch(r"(?:[A-Z]\.)+", word) for word in marked),
            has_urls=any(re.fullmatch(_URL, word) for word in marked),
            whole_words=(),
            opening_marks="".join(sorted(filter(_is_punctuation, firsts))),
        )
        rows = Counter(word for text in set(texts) for word in marked.keys() & _given_words(text))
        # Such as `Inc.` and `Yahoo!`, but not a `York,` that slipped through among many `York`.
        irregular = [
            word
            for word in sorted(marked, key=lambda word: (-marked[word], word))
            if len(word) <= 40
            and rows[word] >= _MIN_WHOLE_WORD_ROWS
            and not _CONTACT_DETAIL.search(word)
            and _NOT_HANZI.fullmatch(word)
            and not rules._pattern.fullmatch(word)
            and marked[word] >= counts[re.sub(r"^\W+|\W+$", "", word)]
        ]
        return replace(rules, whole_words=irregular[:_MAX_WHOLE_WORDS])

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Matches one word."""
        marks = [re.escape(mark) for mark in self.inner_marks if mark not in ",:"]
        marks += [rf"(?<=\d){mark}(?=\d)" for mark in self.inner_marks if mark in ",:"]
        joint = f"(?:{'|'.join(marks) or '(?!)'})"
        if not self.keeps_clitics:
            joint = f"(?!{_CLITIC}){joint}"
        leading = f"(?:(?<!{_LETTER})[{re.escape(self.leading_marks)}])?" if self.leading_marks else ""
        forms = [_URL] if self.has_urls else []
        forms += [f"(?:{_INITIALS})(?!{_LETTER})"] if self.has_initials else []
        forms += [f"{leading}{_LETTER}+(?:{joint}{_LETTER}+)*"]
        forms += [f"(?<={_LETTER}){_CLITIC}"] if self.inner_marks else []
        return re.compile("|".join(forms))

    @cached_property
    def _whole_words(self) -> frozenset[str]:
        return frozenset([*self.whole_words, *self.private_words])

    def word_ranges(self, text: str) -> list[Range]:
        """Returns the offsets of the words with marks in them. Any other token is a word by itself."""
        if isinstance(text, SplitText):
            return [
                found.span() for start, end in text.word_ranges() for found in _NOT_HANZI.finditer(text, start, end)
            ]
        by_rule = (found.span() for found in self._pattern.finditer(text) if not found[0].isalnum())
        return sorted([*by_rule, *self._listed_words(text)], key=lambda span: (span[0], -span[1]))

    def _listed_words(self, text: str) -> Iterator[Range]:
        for chunk in _MARKED_CHUNK.finditer(text) if self._whole_words else ():
            spans = _without_outer_marks(text, *chunk.span())
            yield from [span for span in spans if text[slice(*span)] in self._whole_words][:1]

    def may_start_entity(self, character: str) -> bool:
        return not self.joins_words or not _is_punctuation(character) or character in self.opening_marks


def _given_words(text: str) -> Iterable[str]:
    return (text[start:end].strip() for start, end in text.word_ranges()) if isinstance(text, SplitText) else ()


def _without_outer_marks(text: str, start: int, end: int) -> Iterator[Range]:
    """Yields the offsets of `(Inc.),` with none, some and all of the marks around it left off."""
    for first in range(start, min(start + 3, end)):
        for last in range(end, max(end - 4, first), -1):
            yield first, last
            if text[last - 1].isalnum():
                break
        if text[first].isalnum():
            break


def join_words(words: dict[int, Range], ranges: Sequence[Range]) -> dict[int, Range]:
    """Joins the tokenizer's words that lie in one range. Both dicts go from a word's first token to its offsets."""
    result: dict[int, Range] = {}
    first = 0
    reach = 0  # where the current word's range ends
    upcoming = 0
    for token, (start, end) in words.items():
        if start < reach:
            result[first] = (result[first][0], end)
            continue
        first = token
        result[first] = (start, end)
        while upcoming < len(ranges) and ranges[upcoming][0] < end:
            reach = max(reach, ranges[upcoming][1])
            upcoming += 1
    return result
