"""Moved."""

from bertsmith.inputs import names_a_data_file as names_a_data_file
