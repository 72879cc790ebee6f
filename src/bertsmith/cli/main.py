"""The `bertsmith` command: how the process starts and ends."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import signal
import stat
import sys
from typing import Annotated

import typer

from bertsmith import __version__
from bertsmith.cli.bert_pytorch import UNPARSED, bert, bert_vocab
from bertsmith.cli.commands import app
from bertsmith.cli.printing import even_if_unread
from bertsmith.errors import InputError
from bertsmith.files.paths import protecting_inputs
from bertsmith.notes import command_line_messages, logger
from bertsmith.training.stopping import exit_signals

# From malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
# Windows' code pages.
_NO_CONSOLE, _UTF_8 = 0, 65001


for translated in (bert_vocab, bert):
    app.command(context_settings=UNPARSED)(translated)


class StderrHandler(logging.Handler):
    """Looks `sys.stderr` up each time, because the progress bar swaps it to keep messages above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            return  # a message that cannot be shown must not cost the work


def flush_streams() -> None:
    """Python's own flush at exit would turn a missing reader into exit status 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with even_if_unread(stream):
            stream.flush()


def keep_freed_memory() -> None:
    """By default each large tensor is freed to the system, and the next step faults its pages in again.

    This changes the whole process, so the library never calls it.
    """
    if sys.platform == "win32":
        os.environ.setdefault("MIMALLOC_PURGE_DELAY", "-1")  # PyTorch's allocator reads it as PyTorch is imported
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_MMAP_MAX, 0)


def collect_garbage_less() -> None:
    """Importing PyTorch makes 300,000 objects that live to the end, and each full collection visits them all."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)  # short-lived cycles are freed as promptly as ever
    atexit.register(gc.freeze)  # the system frees them faster. It is the last exit handler of ours to run


def _encoding_for(stream: io.TextIOWrapper) -> str:
    """UTF-8, except that PowerShell and `more` read a pipe in their console's code page, such as 936."""
    if sys.platform == "win32" and not sys.flags.utf8_mode and stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
        code_page = ctypes.windll.kernel32.GetConsoleOutputCP()
        if code_page not in (_NO_CONSOLE, _UTF_8):
            return f"cp{code_page}"
    return "utf-8"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"bertsmith {__version__}")
        raise typer.Exit


@app.callback()
def _bertsmith(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """From raw text to a working BERT, in English or Chinese."""


def run(arguments: list[str] | None = None) -> None:
    """Always ends in `SystemExit`."""
    try:
        with command_line_messages(), protecting_inputs():
            # On Windows, click would expand *, ?, ~ and %NAME% in every argument, texts too.
            app(arguments, prog_name="bertsmith", windows_expand_args=False)
    except (InputError, OSError) as error:
        with even_if_unread(sys.stderr):
            print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":
        # Python then cannot pass on a Chinese argument or file name, and its UTF-8 mode is only set at its start.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    keep_freed_memory()
    collect_garbage_less()
    for exit_signal in exit_signals():
        signal.signal(exit_signal, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=_encoding_for(stream), errors="backslashreplace")
    logger.addHandler(StderrHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library that sets up the root logger would print every line again
    try:
        run()
    finally:
        flush_streams()
