"""The standard streams, which may lose their reader while a command still has work to save."""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

# A closed pipe, a closed terminal, and a closed pipe on Windows.
_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.EINVAL)


@contextmanager
def even_if_unread(stream: TextIO) -> Iterator[None]:
    """Guards printing that is not the command's real work: once the reader has gone, text is discarded."""
    try:
        yield
    except OSError as error:
        if error.errno not in _READER_HAS_GONE:
            raise
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())


def flush_streams() -> None:
    """Python's own flush at exit would turn a missing reader into exit status 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with even_if_unread(stream):
            stream.flush()


class StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, because the progress bar swaps it to keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            return  # a message that cannot be shown must not cost the work
