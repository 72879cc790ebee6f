"""A model's files as bytes, so that a pickled model opens where its folder is not."""

import hashlib
from contextlib import suppress
from pathlib import Path

from bertsmith.disk.cache import cached
from bertsmith.disk.file_names import SETTINGS_FILES
from bertsmith.disk.model_files import MODULES_FILE, ModelFiles
from bertsmith.disk.paths import hash_values
from bertsmith.errors import InputError
from bertsmith.store.weights import weight_files

# Contents by path within the folder. Built-in types only, so that a stored pickle depends on no class of ours.
Snapshot = dict[str, bytes]


def take_snapshot(files: ModelFiles) -> Snapshot:
    paths = weight_files(files)
    for pattern in (*SETTINGS_FILES, "*/config.json"):
        paths += files.folder.glob(pattern)
        paths += (files.folder / files.subfolder).glob(pattern)
    with suppress(InputError):  # a model that we cannot embed with may still predict
        for module in files.modules() if (files.folder / MODULES_FILE).is_file() else ():
            if module.kind == "Dense":
                paths += weight_files(files.inside(module.path))
    return {path.relative_to(files.folder).as_posix(): path.read_bytes() for path in dict.fromkeys(paths)}


def unpack_snapshot(name: str, snapshot: Snapshot) -> ModelFiles:
    """Into the cache, once for each distinct model."""

    def write(folder: Path) -> None:
        for path, content in snapshot.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)

    digests = {path: hashlib.sha256(content).hexdigest() for path, content in snapshot.items()}
    return ModelFiles(name, cached("model", hash_values(digests), write).pinned()).at_encoder()
