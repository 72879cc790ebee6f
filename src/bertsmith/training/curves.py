"""A run's curves for TensorBoard, if that is installed."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from bertsmith.notes import warn
from bertsmith.store.output import CURVES_FOLDER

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
