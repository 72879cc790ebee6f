"""The files to read, among those that the user named."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from bertsmith.disk.archives import with_archives_unpacked
from bertsmith.disk.lines import content_suffix
from bertsmith.disk.paths import AnyPath, list_files, user_path
from bertsmith.errors import InputError
from bertsmith.notes import counted, warn

Paths = AnyPath | Iterable[AnyPath]

_NOT_TEXT = """
    png jpg jpeg gif bmp ico tif tiff webp heic psd   mp3 wav flac ogg m4a mp4 mov avi mkv webm   ttf otf woff woff2
    pdf doc docx odt ppt pptx epub mobi   zip tar tgz 7z rar jar iso dmg   db sqlite sqlite3 exe dll so pyc class
    npy npz pkl pickle pt pth ckpt h5 safetensors onnx arrow
"""
NOT_TEXT_SUFFIXES = frozenset(f".{suffix}" for suffix in _NOT_TEXT.split())


def data_files(paths: Paths) -> list[Path]:
    """The given files and those in the given folders and archives, but for pictures and other such files there."""
    given = [paths] if not isinstance(paths, Iterable) or isinstance(paths, str) else list(paths)
    named = set(map(user_path, given))
    files = []
    skipped: Counter[str] = Counter()
    for path in with_archives_unpacked(list_files(given)):
        suffix = content_suffix(path)
        if suffix in NOT_TEXT_SUFFIXES and path not in named:
            skipped[suffix] += 1
        else:
            files.append(path)
    if skipped:
        kinds = ", ".join(f"{suffix} ({count:,})" for suffix, count in skipped.most_common())
        warn(f"Skipped {counted(skipped.total(), 'file')} with no plain text: {kinds}.")
    if not files:
        raise InputError(
            "None of the files holds text. Save them as plain text." if skipped else "Give at least one file."
        )
    return files


def some_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
