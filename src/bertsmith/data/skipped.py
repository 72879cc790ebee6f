"""Counts that callers which still expect strings as keys can take."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bertsmith.notes import warn, warn_counts

if TYPE_CHECKING:
    from bertsmith.notes import Event as Event

    Counts = Counter[Any]
else:
    from bertsmith import notes

    Counts = Counter

    class Event(str):
        def __new__(cls, code, message, noun="", detail=""):
            event = super().__new__(cls, "\0".join([code, message, noun, str(detail)]))
            event.code, event.message, event.noun, event.detail = code, message, noun, detail
            return event

        def __iter__(self):
            return iter((self.code, self.message, self.noun, self.detail))

        sentence = notes.Event.sentence

        def about(self, detail):
            return Event(self.code, self.message, self.noun, detail)

        def _replace(self, message):
            return notes.Event(self.code, message, self.noun, self.detail)


def note_skipped(skipped: Mapping[Any, int]) -> None:
    for key, count in skipped.items():
        if not isinstance(key, str) or "\0" in key:
            warn_counts(Counter({Event(*key.split("\0")) if isinstance(key, str) else key: count}))
        elif count:
            warn(f"Skipped {key}: {count:,}.")
