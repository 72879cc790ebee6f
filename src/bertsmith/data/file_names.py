"""Noticing the name of a file where a text was expected."""

import os

_DATA_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".parquet", ".conll"),
    *(".gz", ".bz2", ".xz", ".zip"),
)


def names_a_data_file(text: str) -> bool:
    return text[-12:].lower().endswith(_DATA_SUFFIXES) and os.path.isfile(text)
