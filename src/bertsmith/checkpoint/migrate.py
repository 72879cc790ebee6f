"""Upgrading a bertsmith.json of an older format to today's. The other files of a folder have never changed."""

from copy import deepcopy
from typing import Any

FORMAT_VERSION = 2


def migrate_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the record in today's format. A damaged one may raise `KeyError`, `TypeError` or `AttributeError`."""
    return _from_format_1(deepcopy(stored)) if stored.get("format_version") == 1 else stored


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    added_later: dict[str, Any] = {"continued_positions": False, "sentence_order": False, "base_model": {}}
    record = added_later | record

    # Its hashes were of the data as that release read it, and not of the files' bytes.
    hashes = record["hashes"]
    hashes |= {"rows": hashes.get("data"), "valid_rows": hashes.get("valid")}
    if not record["finished"]:
        # Today's readers may give other rows, and the run must still resume.
        hashes.pop("data", None)
        hashes.pop("valid", None)

    if head := record["settings"].get("head"):
        # An added task was stored under the name of the built-in one that it extends.
        head.pop("variant", None)
        if head.get("word_rules") is None:
            head["word_rules"] = {"joins_words": False} if head["task"] == "tag" else {}
        elif words := head["word_rules"].get("whole_words"):
            head["word_rules"] |= {"whole_words": [], "private_words": words}
    return record
