"""Bytes to records, and atomic writing."""
