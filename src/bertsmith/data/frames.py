"""Moved."""

from bertsmith.data.files import files_or_rows as files_or_rows
from bertsmith.data.opening import table_in_memory as table_in_memory
from bertsmith.inputs import is_frame as is_frame
from bertsmith.inputs import readable_twice as readable_twice
