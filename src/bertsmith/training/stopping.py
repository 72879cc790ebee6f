"""Ctrl-C, SIGTERM and SIGHUP, deferred while stopping would leave the weights or the files half changed."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def exit_signals() -> list[signal.Signals]:
    """SIGTERM, and Windows' Ctrl-Break or the SIGHUP of a closed terminal. Under `nohup`, that stays ignored."""
    other = signal.Signals["SIGBREAK" if sys.platform == "win32" else "SIGHUP"]
    return [signal.SIGTERM] if signal.getsignal(other) == signal.SIG_IGN else [signal.SIGTERM, other]


class StopSignals:
    """Inside `handled`, SIGINT raises `KeyboardInterrupt`, and the others `SystemExit(128 + their number)`."""

    def __init__(self) -> None:
        self.is_deferring = False
        self.pending = 0  # the number of a signal that is deferred
        self.received = int(signal.SIGINT)  # the number of the last signal that was raised

    @contextmanager
    def handled(self) -> Iterator[None]:
        # Only the main thread gets signals, or may set their handlers.
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, *exit_signals()] if in_main_thread else []
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
            self.stop_deferring()
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.is_deferring = True
        yield
        self.stop_deferring()

    def stop_deferring(self) -> None:
        """Raises the signal that is pending, if there is one."""
        self.is_deferring = False
        number, self.pending = self.pending, 0
        if not number:
            return
        # A closing terminal sends SIGHUP twice, and the second must not come between the first and its save.
        self.is_deferring = True
        self.received = number
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _receive(self, number: int, _: object) -> None:
        self.pending = number
        if not self.is_deferring:
            self.stop_deferring()
