"""Messages to the user: the logger `bertsmith`, the names of options in a message, and counted warnings."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import NamedTuple

logger = logging.getLogger("bertsmith")
_SECONDS_BETWEEN_BEATS = 60
_quiet = ContextVar("quiet", default=False)
_in_a_shell = False  # not a context variable, because worker threads raise errors too


def note(message: str) -> None:
    """What the program is doing, or has found or chosen."""
    _log(logging.INFO, message)


def warn(message: str) -> None:
    """What was skipped, cut, guessed or replaced. Python prints it even if the program never set logging up."""
    _log(logging.WARNING, message)


def _log(level: int, message: str) -> None:
    if not _quiet.get():
        logger.log(level, message)


def option(name: str, value: object = None) -> str:
    """An option as its reader types it: `--max-length 64` in a shell, and `max_length=64` in Python."""
    return either(flag(name, value), f"{name}=" if value is None else f"{name}={value!r}")


def flag(name: str, value: object = None) -> str:
    """An option as it is typed in a shell. For text that is stored, such as a run's report."""
    spelled = "-o" if name == "output" else f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return spelled
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{spelled} {shell_word(str(one))}" for one in values)


def shell_word(text: str) -> str:
    """Windows' shell knows only double quotes, so they are used for text in which no shell expands anything."""
    if re.fullmatch(r"[\w@+=:,./-]+", text):
        return text
    return f'"{text}"' if re.fullmatch(r"(?:[\w@+=:,./ #?()<>~&-]|\\[\w.])*", text) else shlex.quote(text)


def either(in_a_shell: str, in_python: str) -> str:
    """For advice that differs between the command line and Python."""
    return in_a_shell if _in_a_shell else in_python


@contextmanager
def command_line_messages(enabled: bool = True) -> Iterator[None]:
    """Within this, messages name options as flags."""
    global _in_a_shell
    before, _in_a_shell = _in_a_shell, enabled
    try:
        yield
    finally:
        _in_a_shell = before


class Event(NamedTuple):
    """Something that may happen to many rows. It is counted, and reported once by `warn_counts`."""

    code: str  # what programs and the server's metrics know it by
    message: str  # may hold {counted} ("2 rows"), {count} ("2"), {were} ("was" or "were") and {detail}
    noun: str = ""  # what is counted, unless the caller of `warn_counts` says
    detail: str | int = ""

    def about(self, detail: str | int) -> "Event":
        """The event with a value for its message, such as a length. Each value is counted apart."""
        return Event(self.code, self.message, self.noun, detail)

    def sentence(self, count: int, noun: str) -> str:
        number = {"counted": counted(count, self.noun or noun), "count": f"{count:,}"}
        return self.message.format(**number, were="was" if count == 1 else "were", detail=self.detail)


Counts = Counter[Event]


def warn_counts(counts: Counts, noun: str = "row") -> None:
    for event, count in (+counts).items():
        warn(event.sentence(count, noun))


class Heartbeat:
    """Logs the progress of long work, once a minute."""

    def __init__(self, verb: str, noun: str) -> None:
        self._verb, self._noun, self._done, self._said_at = verb, noun, 0, monotonic()

    def add(self, number: int = 1) -> None:
        self._done += number
        if monotonic() > self._said_at + _SECONDS_BETWEEN_BEATS:
            note(f"{self._verb} {counted(self._done, self._noun)} so far.")
            self._said_at = monotonic()


@contextmanager
def quietly() -> Iterator[None]:
    """Silences notes and warnings, for work whose messages are logged elsewhere."""
    token = _quiet.set(True)
    try:
        yield
    finally:
        _quiet.reset(token)


def counted(number: int, noun: str) -> str:
    """`1 row`, `2,000 rows`."""
    plural = f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def shortened(text: str, length: int = 160) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
