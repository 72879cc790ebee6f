"""Stopping a run part of the way."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from bertsmith.training.loop import Trainer


@contextmanager
def interrupted_after(steps):
    """The run inside the block gets a Ctrl-C after this many steps."""
    step = Trainer.step

    def stopping(trainer):
        if trainer.progress.steps == steps:
            raise KeyboardInterrupt
        step(trainer)

    with patch.object(Trainer, "step", stopping), pytest.raises(KeyboardInterrupt):
        yield
