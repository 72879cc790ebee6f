"""The `bertsmith` command: its table of commands, and how the process starts and ends."""

import ctypes
import io
import logging
import os
import platform
import signal
import sys
from typing import Annotated

import typer

from bertsmith import __version__
from bertsmith.cli.bert_pytorch import UNPARSED, bert, bert_vocab
from bertsmith.cli.commands import (
    audit,
    cache,
    convert,
    demo,
    distill,
    embed,
    evaluate,
    explain,
    export,
    finetune,
    info,
    predict,
    pretrain,
    search,
    serve,
    tokenize,
    vocab,
)
from bertsmith.cli.printing import StderrHandler, even_if_unread, flush_streams
from bertsmith.cli.signatures import with_flags
from bertsmith.errors import InputError
from bertsmith.files.paths import one_command
from bertsmith.keywords import speaking_of_flags
from bertsmith.notes import logger
from bertsmith.training.stopping import exit_signals

# Making glibc keep the memory that a training step frees. Only a process of our own may be set this way.
# From malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """By default each large tensor goes back to the system, and the next step faults its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_MMAP_MAX, 0)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # it would take [MASK] for a style
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    demo,
    vocab,
    tokenize,
    pretrain,
    finetune,
    evaluate,
    audit,
    predict,
    embed,
    search,
    info,
    explain,
    distill,
    convert,
    export,
    serve,
    cache,
):
    app.command()(with_flags(command))
for translated in (bert_vocab, bert):
    app.command(context_settings=UNPARSED)(translated)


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
        with speaking_of_flags(), one_command():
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
    for exit_signal in exit_signals():
        signal.signal(exit_signal, lambda number, _: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger.addHandler(StderrHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library that sets up the root logger would print every line again
    try:
        run()
    finally:
        flush_streams()
