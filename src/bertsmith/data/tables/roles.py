"""Moved."""

from bertsmith.data.roles import find_roles as find_roles
from bertsmith.labels import ColumnSchema as ColumnSchema
