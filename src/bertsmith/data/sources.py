"""Moved."""

from bertsmith.data.texts import Source as Source
from bertsmith.data.texts import open_source as open_source
from bertsmith.inputs import as_iterable as as_iterable

listed = as_iterable
