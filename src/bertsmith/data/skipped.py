"""Saying what was counted while reading."""

from collections.abc import Mapping

from bertsmith.notes import warn


def note_skipped(skipped: Mapping[str, int]) -> None:
    """Says what was counted while reading. A key that ends in a full stop is a remark, not a thing skipped."""
    counts = []
    for reason, count in skipped.items():
        if count and reason.endswith("."):
            warn(f"{reason.removesuffix('.')}: {count:,}.")
        elif count:
            counts.append(f"{reason}: {count:,}")
    if counts:
        warn(f"Skipped {'; '.join(counts)}.")
