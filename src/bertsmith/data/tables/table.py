"""Moved."""

from bertsmith.data.table import Row as Row
from bertsmith.data.table import Table as Table
