"""The error for a file that can be read in several ways."""

from collections.abc import Iterable
from typing import Any

from bertsmith.errors import InputError
from bertsmith.notes import either, option, shortened

Reading = tuple[str, Any]  # the user's own rows as they would be read, and the options that say so


class Question(InputError):
    answers: list[dict[str, Any]]  # the options of each reading


def ask(where: str, question: str, readings: Iterable[Reading]) -> Question:
    readings = list(readings)
    lines = [f"{where}: {question}"]
    for shown, options in readings:
        pasted = either(" ", ", ").join(option(name, value) for name, value in options.items())
        lines.append(f"  For {shown}, pass {pasted}")
    error = Question("\n".join(lines))
    error.answers = [options for _, options in readings]
    return error


def quoted(*texts: str) -> str:
    return " and ".join(repr(shortened(text, 50)) for text in texts)
