"""Mapping tokens back to text: what each token spells, its script, and its offsets and word in a text."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from bertsmith.indexing import Ints
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.vocabulary import CONTINUATION, Vocabulary

# How a token is shown if it is only white space, or only a part of a character that is not known.
_SHOWN_SPACE, _SHOWN_FRAGMENT = "␣", "…"
# Scripts that are written without spaces: kana and hanzi.
UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")
# The first bytes of UTF-8 for symbols, kana, hanzi and emoji.
_STANDALONE_LEAD_BYTES = {*range(0xE2, 0xEA), 0xEF, 0xF0}

# A vocabulary knows a script if it has this many different pieces in it, or this fraction of all its tokens.
# English ones have up to 313 in hanzi, and multilingual BERT has 122 in Burmese, its smallest script.
_MIN_HANZI, _MIN_PIECES, _MIN_FRACTION = 1000, 100, 0.01
# A smaller vocabulary is little more than an alphabet, and does not show which languages its model has read.
_MIN_TOKENS = 1000


def _stands_alone(character: str) -> bool:
    """Whether a word may start and end at this character with no space: punctuation, a symbol, or hanzi."""
    return unicodedata.category(character)[0] in "PS" or bool(UNSPACED.match(character))


def _byte_values() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as its Latin-1 character, and the others as U+0100 and onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


def _token_decoder(pipeline: Pipeline) -> Callable[[str], bytes] | None:
    """A function from a token to its UTF-8, if the vocabulary's tokens include the text's spaces."""
    steps = {step["type"]: step for step in pipeline.steps()}
    if "ByteLevel" in steps:
        values = _byte_values()
        return lambda token: bytes(values[character] for character in token if character in values)
    mark = pipeline.model.get("end_of_word_suffix") or steps.get("Metaspace", {}).get("replacement")
    if not mark and any(step.get("content") == "▁" for step in pipeline.steps()):
        mark = "▁"
    if not mark:
        return None
    byte_fallback = pipeline.model.get("byte_fallback")

    def decode(token: str) -> bytes:
        if byte_fallback and (byte := _ONE_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.replace(mark, " ").encode()

    return decode


class Spelling:
    """The text that each token stands for, without its vocabulary's marks: `##`, `Ġ`, `▁` or `</w>`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        pipeline = vocabulary.pipeline
        self._decode = _token_decoder(pipeline) if pipeline else None
        # Whether tokens hold the spaces of the text. WordPiece drops them, and marks a word's later pieces instead.
        self.holds_spaces = self._decode is not None
        if pipeline:
            self._prefix = pipeline.model.get("continuing_subword_prefix") or None
        else:
            self._prefix = None if vocabulary.whitespace else CONTINUATION
        # Whether ids alone tell where a word starts.
        self.marks_words = not pipeline or self.holds_spaces or bool(self._prefix) or pipeline.kind == "WordLevel"
        added = [token["content"] for token in pipeline.added_tokens] if pipeline else []
        self._verbatim = {*added, *vocabulary.specials}

    def of(self, index: int) -> bytes:
        """A token's UTF-8, with a space in front if it opens a word that follows one."""
        token = self._vocabulary.tokens[index]
        if self._decode:
            return token.encode() if token in self._verbatim else self._decode(token)
        if self._prefix and token.startswith(self._prefix) and token != self._prefix:
            return token.removeprefix(self._prefix).encode()
        return b" " + token.encode()

    @cached_property
    def table(self) -> list[bytes]:
        return [self.of(index) for index in range(len(self._vocabulary.tokens))]

    def text(self, ids: Sequence[int]) -> str:
        """The text of these tokens, without the parts of characters at its ends."""
        return b"".join(map(self.of, ids)).decode(errors="ignore")

    def shown(self, index: int) -> str:
        """A token for people to read. WordPiece tokens stay as they are, with their `##`."""
        return self.shown_sequence([index])[0]

    def shown_sequence(self, ids: Sequence[int]) -> list[str]:
        """`shown` for a text's tokens. A token that is a part of a character is shown as the whole character."""
        if not self.holds_spaces:
            return [self._vocabulary.tokens[index] for index in ids]
        pieces = [self.of(index) for index in ids]
        whole = b"".join(pieces)
        shown = []
        for start, end in pairwise([0, *accumulate(map(len, pieces))]):
            while 0 < start < len(whole) and _is_continuation_byte(whole[start]):
                start -= 1
            while end < len(whole) and _is_continuation_byte(whole[end]):
                end += 1
            text = whole[start:end].decode(errors="ignore").strip()
            shown.append(text or (_SHOWN_SPACE if _is_valid_utf8(whole[start:end]) else _SHOWN_FRAGMENT))
        return shown

    @cached_property
    def readable_ids(self) -> list[int]:
        """The ordinary tokens that are visible text by themselves, and so can be offered as predictions."""
        ordinary = self._vocabulary.ordinary_ids
        if not self.holds_spaces:
            return ordinary
        return [
            index for index in ordinary if _is_valid_utf8(self.table[index]) and self.table[index].decode().strip()
        ]

    def follows_space(self, index: int) -> bool:
        return self.of(index)[:1].isspace()

    def word_starts(self, ids: Ints) -> NDArray[np.bool_]:
        """Which tokens start a word, judging by their ids alone. Each Chinese token counts as a word."""
        starts = self._follows_space[ids]
        if self.holds_spaces:
            opens, closes, is_space, is_continuation = self._edges[:, ids]
            opens[0:1] = True
            opens[1:] |= closes[:-1]
            opens[1:] &= ~is_space[:-1]  # that space is the start of the word
            starts |= opens & ~is_continuation
        return starts

    @cached_property
    def _follows_space(self) -> NDArray[np.bool_]:
        return np.array([piece[:1].isspace() for piece in self.table])

    @cached_property
    def _edges(self) -> NDArray[np.bool_]:
        """[4, V]: whether a token opens a word, closes one, is one space, and starts within a character."""
        rows = []
        for piece in self.table:
            text = piece.decode(errors="replace") or " "
            opens = piece[0] in _STANDALONE_LEAD_BYTES if text[0] == "\ufffd" else _stands_alone(text[0])
            closes = text[-1] != "\ufffd" and (text[-1].isspace() or _stands_alone(text[-1]))
            rows.append((opens, closes, piece == b" ", bool(piece) and _is_continuation_byte(piece[0])))
        return np.array(rows).T


def _is_continuation_byte(byte: int) -> bool:
    return 0x80 <= byte < 0xC0


def _is_valid_utf8(piece: bytes) -> bool:
    return "\ufffd" not in piece.decode(errors="replace")


@cache
def _script_of(character: str) -> str | None:
    """The first word of a letter's name in Unicode: LATIN, CJK, CYRILLIC. A full-width or bold `a` is Latin."""
    plain = unicodedata.normalize("NFKD", character)[0]
    if unicodedata.category(plain) not in ("Lu", "Ll", "Lo"):
        return None
    return unicodedata.name(plain, "").partition(" ")[0]


class Scripts:
    """The scripts that a vocabulary was made for, which its unknown tokens do not reveal.

    An English vocabulary has 244 Chinese characters and every Cyrillic letter, and byte-level BPE can spell
    anything, but their models have learned neither Chinese nor Russian.
    """

    def __init__(self, vocabulary: Vocabulary, spelling: Spelling) -> None:
        self._size = len(vocabulary.tokens)
        self._spelling = spelling
        self._knows = cache(self._has_enough_pieces)
        self._known_letters: set[str] = set()

    def foreign_letters(self, text: str) -> set[str]:
        """The letters of a text whose script the vocabulary does not know."""
        if (text.isascii() and self._knows("LATIN")) or self._known_letters.issuperset(text):
            return set()
        new = set(text) - self._known_letters
        foreign = {character for character in new if not self._knows(_script_of(character))}
        self._known_letters |= new - foreign
        return foreign

    def _has_enough_pieces(self, script: str | None) -> bool:
        if script is None or self._size < _MIN_TOKENS:
            return True
        enough = min(_MIN_HANZI if script == "CJK" else _MIN_PIECES, _MIN_FRACTION * self._size)
        pieces = set()
        for index in range(self._size):
            piece = self._spelling.of(index).decode(errors="ignore").strip()
            # Every vocabulary has the Latin alphabet, for names and abbreviations.
            if (len(piece) > 1 or not piece.isascii()) and _script_of(piece[0]) == script:
                pieces.add(piece)
                if len(pieces) >= enough:
                    return True
        return False


@dataclass(slots=True)  # a named tuple takes twice as long to make
class Word:
    first_token: int
    end_token: int
    start: int
    end: int


@dataclass(frozen=True)
class Spans:
    """A text's tokens, with the offsets and the word of each."""

    ids: list[int]
    offsets: list[tuple[int, int]]  # in code points. A token that is only white space covers none
    word_ids: list[int]

    @staticmethod
    def regroup(text: str, encoding: Encoding, spelling: Spelling) -> "Spans":
        """For a tokenizer other than BERT's: groups the tokens into words of about the size of BERT's.

        To a tokenizer that splits only at spaces, `Oslo,` is one word, and so is a sentence of Chinese. Here a word
        also ends at punctuation and at Chinese characters, and never inside a character.
        """
        ids, offsets, word_ids = encoding.ids, [], []
        word, previous_word, previous_end, after_blank = -1, None, 0, False
        own_offsets = encoding.offsets
        next_starts = [start for start, _ in own_offsets[1:]] + [len(text)]
        for index, own_word, (start, end), next_start in zip(
            ids, encoding.word_ids, own_offsets, next_starts, strict=False
        ):
            # An accent that was stripped, or merged into its letter, is in no token's offsets.
            while end < next_start and _is_combining(text[end]):
                end += 1
            start, end = _strip_offsets(text, start, end)
            if not spelling.of(index).strip():
                end = start  # a lone `▁` is given the offsets of the character after it
            is_blank = start == end
            if word < 0:
                opens = True
            elif start < previous_end:
                opens = False
            elif is_blank or start > previous_end:
                opens = True
            elif after_blank:
                opens = own_word != previous_word
            else:
                opens = _opens_word(text, start, own_word != previous_word)
            word += opens
            end = max(end, previous_end)
            offsets.append((start, end))
            word_ids.append(word)
            previous_word, previous_end, after_blank = own_word, end, is_blank
        return Spans(ids, offsets, word_ids)

    def __len__(self) -> int:
        return len(self.ids)

    def characters(self, first: int, last: int) -> tuple[int, int]:
        """The character offsets of the tokens from `first` up to `last`, widened to whole words."""
        words = self.word_ids
        while first > 0 and words[first - 1] == words[first]:
            first -= 1
        while last < len(words) and words[last] == words[last - 1]:
            last += 1
        return self.offsets[first][0], self.offsets[last - 1][1]

    def words(self) -> list[Word]:
        """The text's words, without the white space between them."""
        words, first = [], 0
        offsets = self.offsets
        for after, (word, following) in enumerate(pairwise([*self.word_ids, None]), 1):
            if word != following:
                start, end = offsets[first][0], offsets[after - 1][1]
                if start < end:
                    words.append(Word(first, after, start, end))
                first = after
        return words

    @cached_property
    def word_edges(self) -> NDArray[np.bool_]:
        """[T, 2]: whether a word starts at each token, and whether one ends."""
        edges = np.zeros((len(self), 2), dtype=bool)
        for word in self.words():
            edges[word.first_token, 0] = True
            if self.offsets[word.first_token] == (word.start, word.start):  # that token is the space before it
                edges[word.first_token + 1, 0] = True
            edges[word.end_token - 1, 1] = True
        return edges


def _opens_word(text: str, start: int, is_split_here: bool) -> bool:
    """Whether a token with no space before it starts a word. `is_split_here` is the pre-tokenizer's view."""
    if _is_combining(text[start]):
        return False
    base = start - 1
    while base > 0 and _is_combining(text[base]):
        base -= 1
    # Byte-level BPE splits after every accent, which does not end a word.
    is_boundary = is_split_here and not _is_combining(text[start - 1])
    return is_boundary or _stands_alone(text[base]) or _stands_alone(text[start])


def _strip_offsets(text: str, start: int, end: int) -> tuple[int, int]:
    covered = text[start:end]
    start += len(covered) - len(covered.lstrip())
    return start, start + len(covered.strip())


def _is_combining(character: str) -> bool:
    """Whether it is an accent, or another mark that changes the character before it."""
    return unicodedata.category(character)[0] == "M"
