"""Resuming a run that the first release began: it goes on with that release's reading of data, and its draws."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from bertsmith.data.options import ReadOptions
from bertsmith.data.tables.roles import ColumnSchema
from bertsmith.notes import warn
from bertsmith.runtime import native
from bertsmith.store.head import HeadSettings
from bertsmith.store.output import Output
from bertsmith.store.record import FIRST_READING, Record


@contextmanager
def resuming_as_released(output: Output, overwrite: bool) -> Iterator[Record | None]:
    """Gives the record of such a run, if the folder holds one that is unfinished."""
    earlier = output.previous
    if overwrite or earlier is None or earlier.finished or earlier.reading_version != FIRST_READING:
        yield None
        return
    warn(
        f"An earlier release began the run in {output.folder}, so its data is read and split as it was then, "
        "and it does without the faster CPU kernels. To start again with today's corrections, pass --overwrite."
    )
    with native.using(None):  # their dropout draws other numbers
        yield earlier


def reading_for(released: Record | None, reading: ReadOptions) -> ReadOptions:
    return replace(reading, as_released=released is not None)


def schema_for(released: Record | None, task: str | None) -> ColumnSchema:
    """The run has stored which task and columns it found, so they need not be found as they were then."""
    if released is None or "head" not in released.settings:
        return ColumnSchema(task)
    head = HeadSettings.restore(released.settings["head"], "the unfinished run")
    return head.expected if task in (None, head.task) else ColumnSchema(task)
