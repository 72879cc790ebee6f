"""Noticing that an input file changes while it is being read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bertsmith.errors import InputError


@dataclass(frozen=True, slots=True)
class Stamp:
    """A file's size, time of change and inode, from before it was first read."""

    path: Path
    state: tuple[int, int, int] | None

    @staticmethod
    def of(path: Path) -> "Stamp":
        try:
            found = path.stat()
        except OSError:
            return Stamp(path, None)
        return Stamp(path, (found.st_size, found.st_mtime_ns, found.st_ino))

    def check(self) -> None:
        if Stamp.of(self.path) != self:
            raise InputError(
                f"{self.path} changed while it was being read. Try again once nothing is writing to it."
            ) from None

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Checks before and after. A change is also the better explanation of any fault found in between."""
        self.check()
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()
