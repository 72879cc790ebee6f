"""Telling the user what was chosen, skipped, cut or guessed, through the logger `bertsmith`.

`status` and `note` log at INFO, and `warn` and `caveat` at WARNING. A run's report repeats all but `status`.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic

from bertsmith.keywords import for_the_reader

logger = logging.getLogger("bertsmith")
_SECONDS_BETWEEN_BEATS = 60


@dataclass
class Notes:
    findings: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)


_kept: ContextVar[Notes | None] = ContextVar("notes", default=None)
_quiet = ContextVar("quiet", default=False)


def status(message: str) -> None:
    """What the program is doing."""
    _log(logging.INFO, message)


def note(message: str) -> None:
    """What was found or chosen."""
    kept_notes().findings.append(_log(logging.INFO, message))


def warn(message: str) -> None:
    """What was skipped, cut, guessed or replaced. Python prints it even if the program never set logging up."""
    kept_notes().findings.append(_log(logging.WARNING, message))


def caveat(message: str) -> None:
    """A warning that changes how a run's metrics should be read."""
    kept_notes().caveats.append(_log(logging.WARNING, message))


def _log(level: int, message: str) -> str:
    """Returns the message as the user saw it."""
    message = for_the_reader(message)
    if not _quiet.get():
        logger.log(level, message)
    return message


class Heartbeat:
    """Says once a minute how far long work has come."""

    def __init__(self, verb: str, noun: str) -> None:
        self._verb, self._noun, self._done, self._said_at = verb, noun, 0, monotonic()

    def add(self, number: int = 1) -> None:
        self._done += number
        if monotonic() > self._said_at + _SECONDS_BETWEEN_BEATS:
            status(f"{self._verb} {counted(self._done, self._noun)} so far.")
            self._said_at = monotonic()


def kept_notes() -> Notes:
    """Those made so far within `keeping_notes`."""
    return _kept.get() or Notes()


@contextmanager
def keeping_notes(quiet: bool = False) -> Iterator[None]:
    kept, was_quiet = _kept.set(Notes()), _quiet.set(quiet)
    try:
        yield
    finally:
        _kept.reset(kept)
        _quiet.reset(was_quiet)


def counted(number: int, noun: str) -> str:
    """`1 row`, `2,000 rows`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("query") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def shortened(text: str, length: int = 160) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
