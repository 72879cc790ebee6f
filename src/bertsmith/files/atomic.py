"""Moved to `lines` and `paths`."""

from bertsmith.files.lines import replacing, write_json, write_text
from bertsmith.files.paths import OutputFile

__all__ = ["OutputFile", "replacing", "write_json", "write_text"]
