"""Recognising the checkpoints of Google's TensorFlow code and of BERT-pytorch, which `convert` reads."""

import os
import re
import shlex
import zipfile
from pathlib import Path
from typing import NamedTuple

from bertsmith.disk.file_names import WEIGHT_FILES
from bertsmith.errors import InputError

TENSORFLOW, BERT_PYTORCH = "TensorFlow", "BERT-pytorch"
GOOGLES_CONFIG = "bert_config.json"

_HEAD_BYTES = 2**12
# Both formats of `torch.save` open with an uncompressed pickle. It names the class, or else the first tensor.
_BERT_PYTORCH = re.compile(
    rb"(?:PK\x03\x04|\x80).*(?:bert_pytorch\.model\.|embedding\.token\.weight|\nBERT\n)", re.S
)
_EPOCH_FILE = re.compile(r"(.+)\.ep(\d+)")
_TENSORFLOW_FILE = re.compile(r"([^.].*\.ckpt(?:-(\d+))?)\.(?:index|meta|data-\d+-of-\d+)")


class Checkpoint(NamedTuple):
    tool: str
    path: Path  # a file, or the prefix of TensorFlow's files


def find_checkpoints(path: Path) -> list[Checkpoint]:
    """Those in a folder or a zip file, or the one that a file or a prefix belongs to. The latest comes last."""
    if os.path.isdir(path):
        files = [file for file in _files_in(path) if _prefix(file.name)]
    elif path.name in (GOOGLES_CONFIG, "checkpoint"):
        files = [file for file in _files_in(path.parent) if _prefix(file.name)]
    elif os.path.isfile(path):
        files = [path]
    else:
        files = [file for file in _files_in(path.parent) if _prefix(file.name) == path.name]

    found = []
    for file in sorted(files, key=lambda file: _step_of(file.name)):
        if match := _TENSORFLOW_FILE.fullmatch(file.name):
            found.append(Checkpoint(TENSORFLOW, file.with_name(match[1])))
        elif file.suffix.lower() == ".zip" and prefixes_in_zip(file):
            found.append(Checkpoint(TENSORFLOW, file))
        elif _is_of_bert_pytorch(file):
            found.append(Checkpoint(BERT_PYTORCH, file))
    return list(dict.fromkeys(found))


def prefixes_in_zip(path: Path) -> list[str]:
    """Those of the TensorFlow checkpoints in it. The latest comes last."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(".index")]
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return []
    names = [name for name in names if _TENSORFLOW_FILE.fullmatch(name.rpartition("/")[2])]
    return [name.removesuffix(".index") for name in sorted(names, key=_step_of)]


def _step_of(filename: str) -> int:
    match = _TENSORFLOW_FILE.fullmatch(filename) or _EPOCH_FILE.fullmatch(filename)
    return int(match[2][:18]) if match and match[2] else 0


def refuse_foreign_checkpoint(path: Path) -> None:
    """Passes anything else, and a folder that also has weights for PyTorch."""
    if any(file.name.startswith(WEIGHT_FILES) for file in _files_in(path)):
        return
    if found := find_checkpoints(path):
        tool, checkpoint = found[-1]
        vocabulary = " --vocab YOUR_VOCAB" if tool == BERT_PYTORCH else ""
        raise InputError(
            f"{checkpoint} is a checkpoint of {tool}. Convert it once, and then use the new folder: "
            f"`bertsmith convert {shlex.quote(str(checkpoint))}{vocabulary} -o converted`"
        )


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(filter(os.path.isfile, folder.iterdir()))
    except (OSError, ValueError):
        return []


def _prefix(filename: str) -> str | None:
    match = _TENSORFLOW_FILE.fullmatch(filename) or _EPOCH_FILE.fullmatch(filename)
    return match[1] if match else None


def _is_of_bert_pytorch(file: Path) -> bool:
    with file.open("rb") as opened:
        return bool(_BERT_PYTORCH.match(opened.read(_HEAD_BYTES)))
