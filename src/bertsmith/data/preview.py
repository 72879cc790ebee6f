"""Moved."""

from bertsmith.data.dataset import example_as_dict as example_as_dict
from bertsmith.data.dataset import format_example as format_example
from bertsmith.data.dataset import label_names as label_names
from bertsmith.data.dataset import show_examples as show_examples

in_words = format_example
