"""Showing a run's progress: as a bar on a terminal or in a notebook, and as occasional lines in a log."""

import logging
from contextlib import suppress
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bertsmith.checkpoint.output import CURVES_FOLDER
from bertsmith.notes import logger, note, warn
from bertsmith.tasks.protocol import Progress
from bertsmith.training.budget import clock

# A run's curves for TensorBoard, if that is installed.
_SUFFIX = ".bertsmith"
_OF_TRAINING = ("train_loss", "lr", "tokens", "epoch", "train_seconds")


class Curves:
    def __init__(self, output: Path) -> None:
        self._folder = output / CURVES_FOLDER
        self._writer: Any = None
        self._drawn = 0
        self._failed = False

    def draw(self, history: list[dict[str, float]]) -> None:
        """Adds the rows that are new."""
        if self._failed or len(history) == self._drawn or not find_spec("tensorboard"):
            return
        try:
            self._add_rows(history)
        except Exception as error:  # a broken TensorBoard must not cost the run
            self._failed = True
            warn(f"The run goes on without its TensorBoard curves, which could not be written: {error}")

    def _add_rows(self, history: list[dict[str, float]]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # An earlier file may be another run's, or go on past the checkpoint that this one resumed from.
            for path in self._folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                path.unlink()
            self._writer = SummaryWriter(str(self._folder), filename_suffix=_SUFFIX)
        for row in history[self._drawn :]:
            for name in row.keys() - {"step"}:
                group = "training" if name in _OF_TRAINING else "validation"
                self._writer.add_scalar(f"{group}/{name}", row[name], row["step"])
        self._writer.flush()
        self._drawn = len(history)

    def close(self) -> None:
        if self._writer is not None:
            with suppress(Exception):
                self._writer.close()


_SECONDS_BETWEEN_DRAWS = 0.25


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would end the process


class _TerminalBar:
    def __init__(self, console: Console) -> None:
        self._live = Live(console=console, transient=True, auto_refresh=False)

    def draw(self, spent: float, summary: str, metrics: str) -> None:
        top = Table.grid(padding=(0, 1))
        top.add_row(ProgressBar(1, spent, width=24), Text(summary))
        self._live.start()
        self._live.update(Group(top, Text(metrics)), refresh=True)

    def close(self) -> None:
        self._live.stop()


class _NotebookBar:
    """One output of the cell, updated in place. rich's own needs ipywidgets."""

    def __init__(self) -> None:
        self._output: Any = None

    def draw(self, spent: float, summary: str, metrics: str) -> None:
        from IPython.display import display

        html = f'<progress value="{spent:.4f}"></progress> {escape(summary)}<br>{escape(metrics)}'
        content = {"text/html": html, "text/plain": f"{summary}\n{metrics}"}
        if self._output is None:
            self._output = display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)

    def close(self) -> None:
        """The last state stays in the notebook."""


def _choose_bar() -> _TerminalBar | _NotebookBar | None:
    if logger.level > logging.INFO:
        return None  # the user has silenced progress
    console = _Console(stderr=True)
    if console.is_jupyter:
        return _NotebookBar()
    return _TerminalBar(console) if console.is_terminal else None


class Display:
    def __init__(self) -> None:
        self._bar = _choose_bar()
        self._summary = ""
        self._metrics = ""
        self._drawn_at = float("-inf")

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def stepped(self, progress: Progress, spent: float) -> None:
        spent = min(spent, 1)
        speed = progress.tokens / progress.seconds
        seconds_left = round(progress.seconds * (1 - spent) / spent)
        self._summary = f"{spent:.0%}, step {progress.steps:,}, {speed:,.0f} tokens/s, {clock(seconds_left)} left"

        is_due = spent == 1 or progress.seconds - self._drawn_at > _SECONDS_BETWEEN_DRAWS
        if self._bar and is_due:
            self._drawn_at = progress.seconds
            try:
                self._bar.draw(spent, self._summary, self._metrics)
            except Exception:  # whatever is wrong with the display, it must not cost the run
                self._close_bar()

    def validated(self, metrics: str) -> None:
        self._metrics = metrics
        if not self._bar:
            note(f"{self._summary}: {self._metrics}")

    def _close_bar(self) -> None:
        bar = self._bar
        self._bar = None
        if bar:
            with suppress(Exception):
                bar.close()
