"""A model's files as bytes, so that a pickled model opens where its folder is not."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from bertsmith.files.cache import cached
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import SETTINGS_FILES, hash_values
from bertsmith.store.weights import weight_files


@dataclass(frozen=True)
class Snapshot:
    files: ModelFiles
    contents: dict[str, bytes]  # by path within the folder

    @staticmethod
    def of(files: ModelFiles) -> "Snapshot":
        paths = weight_files(files)
        for pattern in (*SETTINGS_FILES, "*/config.json"):
            paths += files.folder.glob(pattern)
        return Snapshot(files, {path.relative_to(files.folder).as_posix(): path.read_bytes() for path in paths})

    def unpack(self) -> ModelFiles:
        """Into the cache, once for each distinct model."""

        def write(folder: Path) -> None:
            for name, content in self.contents.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)

        digests = {name: hashlib.sha256(content).hexdigest() for name, content in self.contents.items()}
        return replace(self.files, folder=cached("model", hash_values(digests), write), hub_commit=None)
