"""The text that each token stands for, without the marks of its kind of vocabulary: `##`, `Ġ`, `▁` or `</w>`."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from bertsmith.indexing import Ints
from bertsmith.text.pipeline import Pipeline
from bertsmith.text.vocabulary import CONTINUATION, Vocabulary

# How a token is shown if it is only white space, or only a part of a character that is not known.
BLANK, FRAGMENT = "␣", "…"
# Scripts that are written without spaces: kana and hanzi.
UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")
# The first bytes of UTF-8 for symbols, kana, hanzi and emoji.
_FIRST_BYTES_OF_LONE_CHARACTERS = {*range(0xE2, 0xEA), 0xEF, 0xF0}


def stands_alone(character: str) -> bool:
    """Whether a word may start and end at this character with no space: punctuation, a symbol, or hanzi."""
    return unicodedata.category(character)[0] in "PS" or bool(UNSPACED.match(character))


def _byte_values() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as its Latin-1 character, and the others as U+0100 and onwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


def _space_reader(pipeline: Pipeline) -> Callable[[str], bytes] | None:
    """From a token to its UTF-8, for a vocabulary whose tokens hold the spaces of the text."""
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

    def read(token: str) -> bytes:
        if byte_fallback and (byte := _ONE_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.replace(mark, " ").encode()

    return read


class Spelling:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        pipeline = vocabulary.pipeline
        self._read = _space_reader(pipeline) if pipeline else None
        # Whether tokens hold the spaces of the text. WordPiece drops them, and marks a word's later pieces instead.
        self.holds_spaces = self._read is not None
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
        if self._read:
            return token.encode() if token in self._verbatim else self._read(token)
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
        """A token for people to read. Those of WordPiece stay as they are, with their `##`."""
        return self.shown_in_turn([index])[0]

    def shown_in_turn(self, ids: Sequence[int]) -> list[str]:
        """The tokens of a text. One that holds a part of a character is shown with the whole character."""
        if not self.holds_spaces:
            return [self._vocabulary.tokens[index] for index in ids]
        pieces = [self.of(index) for index in ids]
        whole = b"".join(pieces)
        shown = []
        for start, end in pairwise([0, *accumulate(map(len, pieces))]):
            while 0 < start < len(whole) and _is_later_byte(whole[start]):
                start -= 1
            while end < len(whole) and _is_later_byte(whole[end]):
                end += 1
            text = whole[start:end].decode(errors="ignore").strip()
            shown.append(text or (BLANK if _is_whole(whole[start:end]) else FRAGMENT))
        return shown

    @cached_property
    def readable_ids(self) -> list[int]:
        """The ordinary tokens that are visible text by themselves, and so can be offered as guesses."""
        ordinary = self._vocabulary.ordinary_ids
        if not self.holds_spaces:
            return ordinary
        return [index for index in ordinary if _is_whole(self.table[index]) and self.table[index].decode().strip()]

    def follows_space(self, index: int) -> bool:
        return self.of(index)[:1].isspace()

    def word_starts(self, ids: Ints) -> NDArray[np.bool_]:
        """Which tokens start a word, where only ids are at hand. Each token of hanzi counts as a word."""
        starts = self._follows_space[ids]
        if self.holds_spaces:
            opens, closes, is_space, is_later_byte = self._edges[:, ids]
            opens[0:1] = True
            opens[1:] |= closes[:-1]
            opens[1:] &= ~is_space[:-1]  # that space is the start of the word
            starts |= opens & ~is_later_byte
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
            opens = piece[0] in _FIRST_BYTES_OF_LONE_CHARACTERS if text[0] == "\ufffd" else stands_alone(text[0])
            closes = text[-1] != "\ufffd" and (text[-1].isspace() or stands_alone(text[-1]))
            rows.append((opens, closes, piece == b" ", bool(piece) and _is_later_byte(piece[0])))
        return np.array(rows).T


def _is_later_byte(byte: int) -> bool:
    return 0x80 <= byte < 0xC0


def _is_whole(piece: bytes) -> bool:
    return "\ufffd" not in piece.decode(errors="replace")
