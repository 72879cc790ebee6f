"""Ctrl-C, SIGTERM and SIGHUP, held back while stopping would leave the weights or the files half changed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def exit_signals() -> list[signal.Signals]:
    """SIGTERM, and the SIGHUP of a closed terminal. Windows has no SIGHUP, and under `nohup` it stays ignored."""
    hangup = getattr(signal, "SIGHUP", None)
    if hangup is None or signal.getsignal(hangup) == signal.SIG_IGN:
        return [signal.SIGTERM]
    return [signal.SIGTERM, hangup]


class Stopping:
    """Inside `with`, SIGINT raises `KeyboardInterrupt`, and the others raise `SystemExit(128 + their number)`."""

    def __init__(self) -> None:
        self._holding = False
        self.pending = 0  # the number of a signal that is held back
        self.received = int(signal.SIGINT)  # the number of the last one that was raised

    def __enter__(self) -> "Stopping":
        # Only the main thread gets signals, or may set their handlers.
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, *exit_signals()] if in_main_thread else []
        self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        self._raise_pending()

    def _receive(self, number: int, _: object) -> None:
        self.pending = number
        if not self._holding:
            self._raise_pending()

    def _raise_pending(self) -> None:
        number = self.pending
        self.pending = 0
        if not number:
            return
        # A closing terminal sends SIGHUP twice, and the second must not come between the first and its save.
        self._holding = True
        self.received = number
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + number)
