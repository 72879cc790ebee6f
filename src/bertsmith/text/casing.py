"""Moved."""

from bertsmith.text.tokenizer import lowercased_if_needed as lowercased_if_needed
