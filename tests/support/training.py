"""Stopping a run part of the way, and varying how runs train."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pytest

from bertsmith.distillation.speed import Stopwatch
from bertsmith.runtime import hardware, native
from bertsmith.training.loop import Trainer


@contextmanager
def interrupted_after(steps, error=KeyboardInterrupt):
    """The run inside the block gets a Ctrl-C, or another error, after this many steps."""
    step = Trainer.step

    def stopping(trainer):
        if trainer.progress.steps == steps:
            raise error
        step(trainer)

    with patch.object(Trainer, "step", stopping), pytest.raises(error):
        yield


def timed_by_weights(fixed=0.05):
    """A `fixed` fraction of the teacher's time stays, and the rest goes by the weights of the blocks."""

    def weights(model):
        config = model.network.config
        shapes = map(config.shape_of_block, range(config.num_hidden_layers))
        return sum(4 * config.head_width * len(heads) + (2 + config.gated) * units for heads, units in shapes)

    def rows_per_second(stopwatch, student):
        return 1, 1 / (fixed + (1 - fixed) * weights(student) / weights(stopwatch.teacher.model))

    return patch.object(Stopwatch, "rows_per_second", rows_per_second)


class _Prepared(Exception):
    pass


def prepared_trainer(command, on=None, **options):
    """The `Trainer` that `bertsmith.finetune` or another command sets up, before its first step."""
    with (
        TemporaryDirectory() as output,
        patch.object(hardware.Hardware, "for_training", return_value=on) if on else nullcontext(),
        patch.object(Trainer, "fit", autospec=True, side_effect=_Prepared) as fit,
        pytest.raises(_Prepared),
    ):
        command(output=output, **options)
    return fit.call_args.args[0]


@contextmanager
def varied_training(seed, auto_precision):
    """Runs of this process draw other random numbers, under the seeds that they name, and `auto` is as given."""
    seeded, for_training = hardware.Hardware.seeded, hardware.Hardware.for_training
    default_rng = np.random.default_rng

    def other_rng(given=None):
        # The orders and masks of a run are seeded by a list. A test's own data, seeded by a number, stays as it is.
        return default_rng([seed, *given] if isinstance(given, list) else given)

    def precision(device):
        # A test that chooses other kernels is about their own precision.
        return auto_precision if native.active() is kernels else native_precision(device)

    def in_floating_point(device, precision):
        chosen = for_training(device, precision)
        return replace(chosen, integers=None) if precision == "auto" and native.active() is kernels else chosen

    with pytest.MonkeyPatch.context() as varied:
        if seed:
            varied.setattr(hardware.Hardware, "seeded", lambda self, given: seeded(self, given ^ seed))
            varied.setattr(np.random, "default_rng", other_rng)
        if auto_precision:
            kernels, native_precision = native.active(), hardware._native_precision
            varied.setattr(hardware, "_native_precision", precision)
            varied.setattr(hardware.Hardware, "for_training", staticmethod(in_floating_point))
        yield
