"""Moved."""

from bertsmith.data.columns import Columns as Columns
from bertsmith.data.columns import describe_columns as describe_columns
from bertsmith.data.columns import prose_columns as prose_columns

listing = describe_columns
