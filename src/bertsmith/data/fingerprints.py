"""What tells one run's data from another's: the bytes and the options, whatever a reader makes of them."""

import os
from pathlib import Path
from typing import Any

from bertsmith.data.files import BeirFolder
from bertsmith.files.paths import hash_files, hash_values, list_files
from bertsmith.notes import quietly
from bertsmith.options import ReadOptions


def given_files(given: Any) -> list[Path]:
    """Empty for rows in memory."""
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)):
        return []
    beir = BeirFolder.find(paths)
    with quietly():  # the reader has said what it skipped
        return list_files(beir.folder if beir else paths)


def fingerprint(given: Any, options: ReadOptions) -> str | None:
    """None for rows in memory."""
    files = given_files(given)
    if not files:
        return None
    beir = BeirFolder.find(given)
    # A folder's name may be its files' label.
    root = os.path.commonpath([path.absolute().parent for path in files])
    folders = [path.absolute().parent.relative_to(root).as_posix() for path in files]
    split = beir.chosen_split.name if beir and beir.chosen_split else None
    return hash_values(hash_files(files), folders, split, options.explicit())
