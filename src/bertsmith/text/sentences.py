"""Paragraphs to sentences, in English and Chinese alike."""

from collections.abc import Iterator

import sentencex

from bertsmith.disk.lines import last_break
from bertsmith.text.backend import without_surrogates

# The splitter's time grows with the square of a stretch in which a quote is never closed.
_STRETCH = 4096


def stretches(text: str) -> Iterator[str]:
    """The text in pieces of bounded size, cut between sentences or else words where it has any."""
    start = 0
    while len(text) - start > _STRETCH:
        end = start + last_break(text[start : start + _STRETCH])
        yield text[start:end]
        start = end
    yield text[start:]


def split_sentences(paragraph: str, only_at_spaces: bool = False) -> list[str]:
    # The English rules know the Chinese stops too, so mixed text needs no guess at its language.
    found = (sentencex.segment("en", stretch) for stretch in stretches(without_surrogates(paragraph)))
    sentences = [sentence for sentences in found for sentence in sentences]
    return list(_rejoined(sentences)) if only_at_spaces else sentences


def _rejoined(sentences: list[str]) -> Iterator[str]:
    """Undoes each cut that has no space on either side."""
    parts: list[str] = []
    for sentence in filter(None, sentences):
        if parts and (parts[-1][-1].isspace() or sentence[0].isspace()):
            yield "".join(parts)
            parts = []
        parts.append(sentence)
    if parts:
        yield "".join(parts)
