"""Which files to read: listing them, telling train, dev and test splits by name, and fingerprinting them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.cells import to_builtin
from bertsmith.errors import InputError
from bertsmith.files.archives import expand_archives, is_archive, unpack_archive
from bertsmith.files.lines import MAX_ROW, content_suffix, read_lines, row_too_long
from bertsmith.files.paths import hash_files, hash_values, list_files, register_inputs, user_path
from bertsmith.inputs import is_frame
from bertsmith.notes import Counts, counted, note, quietly, warn, warn_counts
from bertsmith.options import Paths, ReadOptions

_BINARY = """
    png jpg jpeg gif bmp ico tif tiff webp heic psd   mp3 wav flac ogg m4a mp4 mov avi mkv webm   ttf otf woff woff2
    pdf doc docx rtf odt ppt pptx epub mobi   zip tar tgz 7z rar jar iso dmg   db sqlite sqlite3
    exe dll so pyc class   npy npz pkl pickle pt pth ckpt h5 safetensors onnx arrow
"""
BINARY_SUFFIXES = frozenset(f".{suffix}" for suffix in _BINARY.split())

TRAIN, VALID, TEST = "train", "valid", "test"
# In this order, so that `train_and_dev` trains. CoNLL's `testa` is its development set.
_SPLIT_WORDS = {
    TRAIN: "train|训练",
    VALID: "dev|devel|val|valid|validation|testa|验证|开发",
    TEST: "test|tests|tst|testb|heldout|holdout|测试",
}
# These are also topics and departments, so they count only where every name is a split's.
_AMBIGUOUS_WORDS = {TRAIN: "training", VALID: "development|eval|evaluation|validate", TEST: "testing"}
_SHARD = re.compile(r"\d+-of-\d+.*")  # as in train-00000-of-00002


def data_files(paths: Paths) -> list[Path]:
    """The given files, and those in the given folders and archives except pictures and other binary files."""
    given = [paths] if not isinstance(paths, Iterable) or isinstance(paths, str) else list(paths)
    named = set(map(user_path, given))
    files = []
    skipped: Counter[str] = Counter()
    for path in expand_archives(list_files(given)):
        suffix = content_suffix(path)
        if suffix in BINARY_SUFFIXES and path not in named:
            skipped[suffix] += 1
        else:
            files.append(path)
    if skipped:
        kinds = ", ".join(f"{suffix} ({count:,})" for suffix, count in skipped.most_common())
        warn(f"Skipped {counted(skipped.total(), 'file')} with no plain text: {kinds}.")
    if skipped and not files:
        raise InputError("None of the files holds text. Save them as plain text.")
    if not files:
        raise InputError("Give at least one file.")
    return files


def files_or_rows(given: Any) -> tuple[Any, Any]:
    """For an argument that takes paths or rows in memory: returns `(paths, None)` or `(None, rows)`."""
    if given is None or isinstance(given, str | os.PathLike):
        return given, None
    if is_frame(given) or isinstance(given, Mapping):
        return None, given
    if not isinstance(given, Iterable):
        raise InputError(f"Give files, a data frame or a list of rows, not {repr(given)[:60]}.")
    items = list(map(to_builtin, given))
    return (items, None) if all(isinstance(item, str | os.PathLike) for item in items) else (None, items)


def numbered_lines(path: Path, options: ReadOptions, newline: str | None = None) -> Iterator[tuple[int, str]]:
    return read_lines(path, options.codec, options.encoding_errors, newline)


def whole_text(path: Path, options: ReadOptions, newline: str | None = None) -> str:
    lines, size = [], 0
    for _, line in numbered_lines(path, options, newline):
        size += len(line)
        if size > MAX_ROW:
            raise row_too_long(str(path))
        lines.append(line)
    return "".join(lines)


def warn_file_counts(name: Path | str, counts: Counts) -> None:
    """`warn_counts`, with the file's name in front of each warning."""
    escaped = str(name).replace("{", "{{").replace("}", "}}")
    warn_counts(Counts({event._replace(message=f"{escaped}: {event.message}"): n for event, n in counts.items()}))


def summarize_paths(paths: Iterable[Path | str]) -> str:
    """`a.csv`, or `a.csv and 2 more`."""
    first, *others = paths
    return f"{first} and {len(others):,} more" if others else str(first)


def common_folder(files: list[Path]) -> Path:
    return Path(os.path.commonpath(list({path.absolute().parent for path in files})))


@dataclass(frozen=True)
class BeirFolder:
    """The layout of BEIR (Thakur et al., 2021): corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv."""

    folder: Path
    corpus: Path
    chosen_split: Path | None = None  # the file of judgements, if the user named it in place of the folder

    @staticmethod
    def find(given: Any) -> "BeirFolder | None":
        """From the folder, an archive of it, or a file in its qrels. None for anything else."""
        if isinstance(given, list | tuple) and len(given) == 1:
            given = given[0]  # the command line gives a list of paths
        if not isinstance(given, str | os.PathLike):
            return None
        path = user_path(given)
        split = None
        if os.path.isfile(path) and is_archive(path):
            path = unpack_archive(path, quiet=True)
            inside = [member for member in path.iterdir() if member.name != "__MACOSX"]
            path = inside[0] if len(inside) == 1 else path
        elif os.path.isfile(path) and path.absolute().parent.name == "qrels":
            split = path
            path = Path(os.path.normpath(path.parent / ".."))
        corpus = _find_file(path, "corpus", ".jsonl")
        if corpus and (_find_file(path, "queries", ".jsonl") or os.path.isdir(path / "qrels")):
            register_inputs([corpus, *path.glob("queries.jsonl*"), *path.glob("qrels/*")], [path, path / "qrels"])
            return BeirFolder(path, corpus, split)
        return None

    @property
    def queries(self) -> Path | None:
        return _find_file(self.folder, "queries", ".jsonl")

    def split(self, name: str) -> Path | None:
        return _find_file(self.folder / "qrels", name, ".tsv")

    def judgements_file(self, default_split: str) -> Path:
        if found := self.chosen_split or self.split(default_split):
            return found
        others = sorted(map(str, self.folder.glob("qrels/*.tsv*")))
        remedy = f"To use another split, give its file in place of the folder: {', '.join(others[:10])}."
        raise InputError(f"{self.folder} has no qrels/{default_split}.tsv. {remedy if others else 'Add it.'}")


def _find_file(folder: Path, stem: str, suffix: str) -> Path | None:
    """Finds the file whether it is compressed or not."""
    found = sorted(folder.glob(f"{stem}{suffix}*")) if os.path.isdir(folder) else []
    return next((path for path in found if content_suffix(path) == suffix and path.is_file()), None)


def hash_input(given: Any, options: ReadOptions) -> tuple[list[Path], str | None]:
    """The files behind a data argument, and a hash of their bytes and the options. Rows in memory have neither."""
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if not (isinstance(paths, list | tuple) and all(isinstance(path, str | os.PathLike) for path in paths)):
        return [], None
    beir = BeirFolder.find(paths)
    with quietly():  # the reader has reported what it skipped
        files = list_files(beir.folder if beir else paths)
    if not files:
        return [], None
    root = common_folder(files)
    folders = [path.absolute().parent.relative_to(root).as_posix() for path in files]  # which may be the labels
    split = beir.chosen_split.name if beir and beir.chosen_split else None
    return files, hash_values(hash_files(files), folders, split, options.explicit())


def training_and_validation(data: Any, valid: Any) -> tuple[Any, Any]:
    """A run's `data` and `valid`, after the files that are named as dev or test splits are taken out of `data`."""
    splits = _files_by_split(data)
    if not (splits[VALID] or splits[TEST]):
        return data, valid

    train, validating, left_out = splits[TRAIN], [], splits[TEST]
    # Beside named splits, a file of another type is a licence or a list of labels.
    suffixes = set(map(content_suffix, train))
    for path in splits[None]:
        (train if content_suffix(path) in suffixes or not suffixes else left_out).append(path)
    if not train:
        train, left_out = (splits[VALID], left_out) if splits[VALID] else (left_out, [])
    elif valid is None:
        validating = splits[VALID]
    else:  # a dev file trains if the user named it as data, and not as `valid` too
        named = _named_paths(data)
        held_out = {path.resolve() for path in _named_paths(valid)}
        for path in splits[VALID]:
            (train if path in named and path.resolve() not in held_out else left_out).append(path)

    if left_out or validating:
        uses = {"training on": train, "validating on": validating, "not training on": left_out}
        described = (f"{use} {summarize_paths(files)}" for use, files in uses.items() if files)
        note(f"By the files' names: {'; '.join(described)}.")
    return train, validating or valid


def without_training_split(data: Any) -> Any:
    """The files to evaluate a model on."""
    splits = _files_by_split(data)
    if not (splits[TRAIN] and (splits[VALID] or splits[TEST])):
        return data
    note(f"By the files' names: not scoring on {summarize_paths(splits[TRAIN])}.")
    return splits[VALID] + splits[TEST]


def _named_paths(given: Any) -> set[Path]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | Iterator) and not is_frame(given)
    return {user_path(item) for item in (given if is_many else [given]) if isinstance(item, str | os.PathLike)}


def _files_by_split(data: Any) -> dict[str | None, list[Path]]:
    """Goes by the names of the folders under the common one, or else by the files' own names."""
    by_split: dict[str | None, list[Path]] = defaultdict(list)
    paths, _ = files_or_rows(data)
    if not paths or BeirFolder.find(paths):
        return by_split
    with quietly():  # the reader lists them again
        files = data_files(paths)
    root = common_folder(files)
    parts = [path.absolute().relative_to(root).parts for path in files]

    splits: list[str | None] = []
    for depth in range(max(map(len, parts)) - 1):
        folders = [own[depth] if depth < len(own) - 1 else "" for own in parts]
        splits = list(map(_splits_by_name(set(folders) - {""}).get, folders))
        if TRAIN in splits:
            break
    if TRAIN not in splits:
        stems = list(map(_stem, files))
        # A licence or a README says nothing of how the data is named.
        splits = list(map(_splits_by_name(set(stems) - {"license", "licence", "readme"}).get, stems))
        in_class_folders = sum(len(own) > 1 and not split for own, split in zip(parts, splits, strict=True))
        if in_class_folders > len(files) / 2:
            splits = [None] * len(files)
    for path, split in zip(files, splits, strict=True):
        by_split[split].append(path)
    return by_split


class _Name(NamedTuple):
    split: str | None
    rest: str  # the name's other letters
    is_ambiguous: bool = False


def _stem(path: Path) -> str:
    """The name without its suffix, unless that names a split, as in `eng.train`."""
    suffix = content_suffix(path)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower()
    return name if not suffix or _parse_name(suffix).split else name.rpartition(suffix)[0]


def _splits_by_name(names: set[str]) -> dict[str, str]:
    """A name is surely a split's if it is only that word, or if another name differs from it only in that word.

    Beside a sure training split, so is any name with such a word. Without one, `blood_test` is data.
    """
    parsed = {name: _parse_name(name) for name in names}
    if not all(own.split for own in parsed.values()):
        parsed = {
            name: own if own.split and not own.is_ambiguous else _Name(None, name) for name, own in parsed.items()
        }
    splits_by_rest = defaultdict(set)
    for own in parsed.values():
        splits_by_rest[own.rest].add(own.split)
    named, sure = {}, {}
    for name, (split, rest, _) in parsed.items():
        if split:
            named[name] = split
            if not rest or len(splits_by_rest[rest]) > 1:
                sure[name] = split
    return named if TRAIN in sure.values() else sure


def _parse_name(name: str) -> _Name:
    name = _SHARD.sub("", name.lower())
    for words in (_SPLIT_WORDS, _AMBIGUOUS_WORDS):
        for split, pattern in words.items():
            rest, count = re.subn(rf"(?<![a-z])(?:{pattern})(?:[ _-]?(?:set|data|集))?(?![a-z])", "", name)
            if count:
                return _Name(split, "".join(filter(str.isalpha, rest)), words is _AMBIGUOUS_WORDS)
    return _Name(None, name)
