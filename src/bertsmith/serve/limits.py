"""What the server takes, and how it says no."""

from collections.abc import Sequence

MAX_BODY_BYTES = 4 * 2**20
MAX_ANSWER_BYTES = 128 * 2**20
MAX_INPUTS = 2048
MAX_CHOICES = 10_000
MAX_INPUT_CHARACTERS = 200_000
MAX_PROMPT_CHARACTERS = 2_000
MAX_REQUEST_CHARACTERS = 4_000_000
MAX_WAITING_REQUESTS = 256
MAX_WAITING_CHARACTERS = 16_000_000
MAX_STALL_SECONDS = 60
# After a signal, requests get this long to finish. The process has ended by the second, whatever it was doing.
GRACE_SECONDS = 20
LAST_SECOND = 27


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def characters_of(sides: Sequence[str]) -> int:
    """A prompt is read with each of its endings, even an empty one."""
    first, *others = sides
    return (len(first) + 1) * max(1, len(others)) - 1 + sum(map(len, others))


def check_size(what: str, size: int, unit: str, limit: int) -> None:
    if size > limit:
        raise Refusal(413, f"{what} has {size:,} {unit}, and the limit is {limit:,}. Split it.")
