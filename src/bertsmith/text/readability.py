"""Whether a vocabulary can read a text. A model's answer to a text that it cannot read means nothing."""

from collections.abc import Iterable, Sequence
from itertools import islice

from bertsmith.errors import InputError
from bertsmith.notes import shortened
from bertsmith.text.spelling import UNSPACED
from bertsmith.text.tokenizer import Tokenizer

BLANK = "The text is blank."
UNREADABLE = "The text is unreadable: the model's vocabulary lacks most of its words, or their script."
# With this fraction of unknown tokens or fewer, a text is readable, and its words need no closer look.
_FEW_UNKNOWN = 0.1
_ROWS_AT_ONCE = 1000
# A long text is judged by this many excerpts of this many characters.
_EXCERPTS, _EXCERPT_LENGTH = 10, 200


def why_unreadable(tokenizer: Tokenizer, text: str, ids: Sequence[int] | None = None) -> str | None:
    """`BLANK`, `UNREADABLE`, or None for a readable text. `ids` are the text's pieces, if they are at hand."""
    if ids is None:
        (ids,) = tokenizer.pieces([text])
    if not ids or text.isspace():
        return BLANK
    foreign = tokenizer.scripts.foreign_letters(text)
    unknown = ids.count(tokenizer.unk_id) + sum(map(text.count, foreign))
    if unknown <= _FEW_UNKNOWN * len(ids):
        return None
    return UNREADABLE if _is_mostly_unknown(tokenizer, _excerpts(text), foreign) else None


def _excerpts(text: str) -> str:
    step = len(text) // _EXCERPTS
    if step <= _EXCERPT_LENGTH:
        return text
    text = text.strip()
    return " ".join(text[start : start + _EXCERPT_LENGTH] for start in range(0, len(text), step))


def _is_mostly_unknown(tokenizer: Tokenizer, text: str, foreign: set[str]) -> bool:
    """Counts words. Emoji, numbers and punctuation count only in a text that has nothing else."""
    spans = tokenizer.spans(text)
    known_words = unknown_words = known_symbols = unknown_symbols = 0.0
    for tokens, start, end in spans.words():
        word = text[start:end]
        is_foreign = 2 * sum(character in foreign for character in word) > sum(map(str.isalpha, word))
        is_unknown = is_foreign or tokenizer.unk_id in spans.ids[tokens.start : tokens.stop]
        if any(map(str.isalpha, word)):
            size = len(UNSPACED.findall(word)) / 2 or 1  # a Chinese word has about two characters
            unknown_words += size * is_unknown
            known_words += size * (not is_unknown)
        else:
            unknown_symbols += is_unknown
            known_symbols += not is_unknown
    if known_words or unknown_words:
        return unknown_words > known_words
    return unknown_symbols >= known_symbols


def check_readable(tokenizer: Tokenizer, rows: Iterable[Sequence[str]], data: str, model: str) -> None:
    """Refuses data that is all blank, or in which most of the rows that have text are unreadable.

    Each row is a text or a pair in a sequence. It stops reading once most rows so far are readable.
    """
    step = max(1, len(rows) // _ROWS_AT_ONCE) if isinstance(rows, Sequence) else 1
    waiting = islice(rows, 0, None, step)
    readable = unreadable = blank = 0
    example = ""
    while batch := list(islice(waiting, _ROWS_AT_ONCE)):
        pieces = iter(tokenizer.pieces([_excerpts(text) for row in batch for text in row]))
        for row in batch:
            reasons = [why_unreadable(tokenizer, _excerpts(text), next(pieces)) for text in row]
            if UNREADABLE in reasons:
                unreadable += 1
                example = example or row[reasons.index(UNREADABLE)]
            elif None in reasons or not row:
                readable += 1
            else:
                blank += 1
        if readable >= max(unreadable, 1):
            return
    if unreadable:
        raise InputError(
            f"{model} cannot read {unreadable / (unreadable + readable):.0%} of the texts in {data}, such as "
            f"{shortened(example, 40)!r}: its vocabulary lacks most of their words. Use a model for their "
            "language, such as google-bert/bert-base-chinese, or a multilingual one."
        )
    if blank:
        raise InputError(f"Every text in {data} is blank. Check --text-column.")
