"""Recognising the checkpoints of BERT-pytorch and of TensorFlow, which are not read, to say what to do instead."""

import os
import re
from contextlib import suppress
from pathlib import Path

from bertsmith.disk.json_files import read_object
from bertsmith.errors import InputError

_HEAD_BYTES = 2**12
# Both formats of `torch.save` open with an uncompressed pickle. It names the class, or else the first tensor.
_BERT_PYTORCH = re.compile(
    rb"(?:PK\x03\x04|\x80).*(?:bert_pytorch\.model\.|embedding\.token\.weight|\nBERT\n)", re.S
)
_EPOCH_FILE = re.compile(r"(.+)\.ep\d+")
_TENSORFLOW_FILE = re.compile(r"(.*\.ckpt(?:-\d+)?)\.(?:index|meta|data-\d+-of-\d+)")
_CONVERTED = ("model.safetensors", "pytorch_model.bin")

# Google's releases: the name of the folder, the size of the vocabulary, and the name on the hub.
_RELEASES = {
    **{
        f"uncased_{shape}": (30522, f"google/bert_uncased_{shape}")
        for shape in (f"L-{n}_H-{width}_A-{width // 64}" for n in range(2, 13, 2) for width in (128, 256, 512, 768))
    },
    "uncased_L-12_H-768_A-12": (30522, "google-bert/bert-base-uncased"),
    "uncased_L-24_H-1024_A-16": (30522, "google-bert/bert-large-uncased"),
    "cased_L-12_H-768_A-12": (28996, "google-bert/bert-base-cased"),
    "cased_L-24_H-1024_A-16": (28996, "google-bert/bert-large-cased"),
    "wwm_uncased_L-24_H-1024_A-16": (30522, "google-bert/bert-large-uncased-whole-word-masking"),
    "wwm_cased_L-24_H-1024_A-16": (28996, "google-bert/bert-large-cased-whole-word-masking"),
    "chinese_L-12_H-768_A-12": (21128, "google-bert/bert-base-chinese"),
    "multilingual_L-12_H-768_A-12": (105879, "google-bert/bert-base-multilingual-uncased"),
    "multi_cased_L-12_H-768_A-12": (119547, "google-bert/bert-base-multilingual-cased"),
}
_RELEASED_PREFIX, _CONFIG = "bert_model.ckpt", "bert_config.json"
_UNKNOWN_ID = 100  # in every one of them
_CONVERT = (
    "convert it to a pytorch_model.bin in its folder, with TensorFlow and the script "
    "convert_bert_original_tf_checkpoint_to_pytorch.py of transformers"
)


def refuse_foreign_checkpoint(path: Path) -> None:
    """`path` is a checkpoint's file, the prefix of its files, or a folder with no other weights. Else it passes."""
    if os.path.isdir(path):
        files = [] if _is_converted(path) else _files_in(path)
        files = [file for file in files if _prefix(file)]
    elif path.name == _CONFIG:
        files = [file for file in _files_in(path.parent) if _prefix(file)]
    elif os.path.isfile(path):
        files = [path]
    else:
        files = [file for file in _files_in(path.parent) if _prefix(file) == path.name]
    for file in files:
        if found := _TENSORFLOW_FILE.fullmatch(file.name):
            raise InputError(
                f"{file.with_name(found[1])} is a TensorFlow checkpoint, which bertsmith does not read. "
                f"{_in_place_of_tensorflow(file.parent, found[1])}"
            )
        if file.suffix == ".zip" and file.stem in _RELEASES:
            raise InputError(
                f"{file} is named as Google's release for TensorFlow, which bertsmith does not read. "
                f"That model is on the Hugging Face hub: give {_RELEASES[file.stem][1]} instead."
            )
        with file.open("rb") as opened:
            if _BERT_PYTORCH.match(opened.read(_HEAD_BYTES)):
                raise InputError(
                    f"{file} is a checkpoint of BERT-pytorch. That is a different network from BERT, with its "
                    "layer norms in other places, so its weights cannot be converted. Train again with `bertsmith` "
                    "in front of your `bert` command, which takes the same corpus and vocabulary, or use a public "
                    "model such as google-bert/bert-base-uncased or google-bert/bert-base-chinese."
                )


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(filter(os.path.isfile, folder.iterdir()))
    except (OSError, ValueError):
        return []


def _prefix(file: Path) -> str | None:
    found = _TENSORFLOW_FILE.fullmatch(file.name) or _EPOCH_FILE.fullmatch(file.name)
    return found[1] if found else None


def _is_converted(folder: Path) -> bool:
    return any(file.name.startswith(_CONVERTED) for file in _files_in(folder))


def _in_place_of_tensorflow(folder: Path, prefix: str) -> str:
    if _is_converted(folder):
        return f"Its folder has weights for PyTorch too: give {folder} instead."
    alike, named = _releases_like(folder), folder.resolve().name
    if prefix == _RELEASED_PREFIX and named in (_RELEASES if alike is None else alike):
        return f"The same model is on the Hugging Face hub: give {_RELEASES[named][1]} instead."
    if alike:
        # Fine-tuned models and other people's releases share these, so the name is no more than likely.
        return (
            f"It has the shape and the vocabulary size of {' and '.join(_RELEASES[name][1] for name in alike)} on "
            f"the Hugging Face hub. If it is Google's release, give that name instead. Otherwise {_CONVERT}."
        )
    return (
        "If it is a public model, give its name on the Hugging Face hub instead, such as "
        f"google-bert/bert-base-uncased. Otherwise {_CONVERT}."
    )


def _releases_like(folder: Path) -> list[str] | None:
    """None if there is no config to tell by."""
    try:
        config = read_object(folder / _CONFIG)
        shape = "_L-{num_hidden_layers}_H-{hidden_size}_A-{num_attention_heads}".format_map(config)
    except (InputError, OSError, KeyError):
        return None
    with suppress(OSError), (folder / "vocab.txt").open("rb") as file:
        if file.read(_HEAD_BYTES).splitlines()[_UNKNOWN_ID : _UNKNOWN_ID + 1] != [b"[UNK]"]:
            return []
    size = config.get("vocab_size")
    return [name for name, (tokens, _) in _RELEASES.items() if name.endswith(shape) and tokens == size]
