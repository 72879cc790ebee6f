"""Moved."""

from bertsmith.text.tokenizer import lowercase_if_needed as lowercase_if_needed
