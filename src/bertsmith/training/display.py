"""Showing a run's progress: a bar on a terminal or in a notebook, lines in a log, and TensorBoard's curves."""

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
from bertsmith.training.budget import Progress, clock

_SECONDS_BETWEEN_DRAWS = 0.25
_EVENTS_SUFFIX = ".bertsmith"
_TRAINING_CURVES = ("train_loss", "lr", "tokens", "epoch", "train_seconds")


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would end the process


class Display:
    """A progress bar, or where there can be none, a log line for each validation."""

    def __init__(self) -> None:
        self._console = _Console(stderr=True)
        is_silenced = logger.level > logging.INFO
        self._has_bar = not is_silenced and (self._console.is_jupyter or self._console.is_terminal)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._notebook_output: Any = None
        self._summary = ""
        self._metrics = ""
        self._drawn_at = float("-inf")

    def stepped(self, progress: Progress, spent: float) -> None:
        spent = min(spent, 1)
        speed = progress.tokens / progress.seconds
        seconds_left = round(progress.seconds * (1 - spent) / spent)
        self._summary = f"{spent:.0%}, step {progress.steps:,}, {speed:,.0f} tokens/s, {clock(seconds_left)} left"

        if self._has_bar and (spent == 1 or progress.seconds - self._drawn_at > _SECONDS_BETWEEN_DRAWS):
            self._drawn_at = progress.seconds
            draw = self._draw_in_notebook if self._console.is_jupyter else self._draw_on_terminal
            try:
                draw(spent)
            except Exception:  # whatever is wrong with the display, it must not cost the run
                self.close()

    def validated(self, metrics: str) -> None:
        self._metrics = metrics
        if not self._has_bar:
            note(f"{self._summary}: {metrics}")

    def close(self) -> None:
        self._has_bar = False
        with suppress(Exception):
            self._live.stop()

    def _draw_on_terminal(self, spent: float) -> None:
        top = Table.grid(padding=(0, 1))
        top.add_row(ProgressBar(1, spent, width=24), Text(self._summary))
        self._live.start()
        self._live.update(Group(top, Text(self._metrics)), refresh=True)

    def _draw_in_notebook(self, spent: float) -> None:
        """Updates one output of the cell in place. rich's own bar needs ipywidgets."""
        from IPython.display import display

        html = f'<progress value="{spent:.4f}"></progress> {escape(self._summary)}<br>{escape(self._metrics)}'
        content = {"text/html": html, "text/plain": f"{self._summary}\n{self._metrics}"}
        if self._notebook_output is None:
            self._notebook_output = display(content, raw=True, display_id=True)
        else:
            self._notebook_output.update(content, raw=True)


class Curves:
    """A run's history as TensorBoard events, if TensorBoard is installed."""

    def __init__(self, output: Path) -> None:
        self._folder = output / CURVES_FOLDER
        self._writer: Any = None
        self._drawn = 0
        self._is_enabled = bool(find_spec("tensorboard"))

    def draw(self, history: list[dict[str, float]]) -> None:
        """Adds the rows that are new."""
        if not self._is_enabled or len(history) == self._drawn:
            return
        try:
            self._add(history[self._drawn :])
            self._drawn = len(history)
        except Exception as error:  # a broken TensorBoard must not cost the run
            self._is_enabled = False
            warn(f"The run goes on without its TensorBoard curves, which could not be written: {error}")

    def _add(self, rows: list[dict[str, float]]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # An earlier file may be another run's, or go on past the checkpoint that this run resumed from.
            for path in self._folder.glob(f"events.out.tfevents.*{_EVENTS_SUFFIX}"):
                path.unlink()
            self._writer = SummaryWriter(str(self._folder), filename_suffix=_EVENTS_SUFFIX)
        for row in rows:
            for name in row.keys() - {"step"}:
                group = "training" if name in _TRAINING_CURVES else "validation"
                self._writer.add_scalar(f"{group}/{name}", row[name], row["step"])
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            with suppress(Exception):
                self._writer.close()
