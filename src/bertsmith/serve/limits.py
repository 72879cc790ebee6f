"""What the server takes, and how it says no."""

MAX_BODY_BYTES = 4 * 2**20
MAX_INPUTS = 2048
MAX_CHARACTERS = 200_000  # in one input, over all its texts
MAX_WAITING_REQUESTS, MAX_WAITING_CHARACTERS = 256, 16_000_000


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
