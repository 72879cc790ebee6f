"""Telling the user what was chosen, skipped, cut or guessed, through the logger `bertsmith`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

from bertsmith.keywords import for_the_reader

logger = logging.getLogger("bertsmith")
_SECONDS_BETWEEN_BEATS = 60
_quiet = ContextVar("quiet", default=False)


def note(message: str) -> None:
    """What the program is doing, or has found or chosen."""
    _log(logging.INFO, message)


def warn(message: str) -> None:
    """What was skipped, cut, guessed or replaced. Python prints it even if the program never set logging up."""
    _log(logging.WARNING, message)


def _log(level: int, message: str) -> None:
    if not _quiet.get():
        logger.log(level, for_the_reader(message))


class Heartbeat:
    """Says once a minute how far long work has come."""

    def __init__(self, verb: str, noun: str) -> None:
        self._verb, self._noun, self._done, self._said_at = verb, noun, 0, monotonic()

    def add(self, number: int = 1) -> None:
        self._done += number
        if monotonic() > self._said_at + _SECONDS_BETWEEN_BEATS:
            note(f"{self._verb} {counted(self._done, self._noun)} so far.")
            self._said_at = monotonic()


@contextmanager
def quietly() -> Iterator[None]:
    """For work whose messages have been given already, or will be."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def counted(number: int, noun: str) -> str:
    """`1 row`, `2,000 rows`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("query") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def shortened(text: str, length: int = 160) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
