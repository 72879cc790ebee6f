"""Moved."""

from bertsmith.data.examples import KnownLabels as KnownLabels
from bertsmith.labels import Example as Example
