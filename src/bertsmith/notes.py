"""Telling the user what was chosen, skipped, cut or guessed."""

import logging


def note(message: str) -> None:
    # Python prints warnings on stderr even in a program that never set logging up.
    logging.getLogger("bertsmith").warning(message)


def counted(number: int, noun: str) -> str:
    """`1 row`, `2,000 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
