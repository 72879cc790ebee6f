"""Moved to `text.tokenizer`."""

from bertsmith.text.tokenizer import BLANK, UNREADABLE, CountingTokenizer, check_readable, why_unreadable

__all__ = ["BLANK", "UNREADABLE", "CountingTokenizer", "check_readable", "why_unreadable"]
