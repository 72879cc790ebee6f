"""What the benchmarks share: model names, data sets, arguments and timing.

This module uses only bertsmith's public names, so a script that needs nothing else runs on any release.
"""

import argparse
import csv
import ctypes
import gzip
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter

import bertsmith

TINY = "google/bert_uncased_L-2_H-128_A-2"
BASE = "google-bert/bert-base-uncased"
CHINESE = "google-bert/bert-base-chinese"
DISTILBERT = "distilbert/distilbert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

LONGEST_SAMPLED_TEXT = 256  # MiniLM reads a longer one in windows
Rows = list[dict[str, str]]


@dataclass(frozen=True)
class Splits:
    """A data set's files, relative to the DATA folder. One with no public test labels is scored on its dev file."""

    train: str
    valid: str | None
    test: str
    task: str | None = None

    def finetune(self, data: Path, output: Path, model: str | Path, **options) -> bertsmith.Model:
        valid = data / self.valid if self.valid else None
        return bertsmith.finetune(data / self.train, output, model=model, valid=valid, task=self.task, **options)


SETS = {
    "mrpc": Splits("mrpc/train.tsv", None, "mrpc/dev.tsv"),
    "resume_ner": Splits("resume_ner/train.char.bmes", "resume_ner/dev.char.bmes", "resume_ner/test.char.bmes"),
    "sst2": Splits("sst2/train.tsv.gz", None, "sst2/dev.tsv"),
    "chemprot": Splits("chemprot/train.txt", "chemprot/dev.txt", "chemprot/test.txt"),
    "stsb": Splits("stsb/sts-train.csv", "stsb/sts-dev.csv", "stsb/sts-test.csv", "regress"),
    "similarity": Splits("stsb/sts-train.csv", "stsb/sts-dev.csv", "stsb/sts-test.csv", "similarity"),
    "wnut17": Splits("wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", "wnut17/emerging.test.annotated"),
    "goemotions": Splits("goemotions/train.tsv.gz", None, "goemotions/dev.tsv"),
    "squad1": Splits("squad1/du-split-test-v1.1.json.gz", None, "squad1/dev-v1.1.json.gz"),
    "codah": Splits("codah/fold_0/train.tsv", None, "codah/fold_0/dev.tsv"),
}


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 file. If it does not exist, those of its gzipped copy."""
    if not path.exists():
        path = Path(f"{path}.gz")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return content.decode().rstrip("\n").split("\n")


def read_rows(data: Path, name: str, split: str) -> Rows:
    """The `train` or `test` rows of a classification set. `zh_news` has one file for both."""
    if name == "banking77":
        with (data / f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
            pairs = list(csv.reader(file))[1:]
    elif name == "trec":
        lines = (data / f"trec/TREC.{split}.all").read_text("latin-1").strip().split("\n")
        pairs = [line.strip().split(" ", 1)[::-1] for line in lines]
    elif name == "sst2":
        lines = read_lines(data / "sst2" / ("train.tsv" if split == "train" else "dev.tsv"))
        pairs = [line.rstrip("\r").split("\t") for line in lines[1:]]
    else:
        pairs = [line.split("\t", 1)[::-1] for line in read_lines(data / "zh_news/cnews.val.txt")]
    return [{"text": text, "label": label} for text, label in pairs]


def texts(rows: Rows) -> list[str]:
    return [row["text"] for row in rows]


def labels(rows: Rows) -> list[str]:
    return [row["label"] for row in rows]


def sample_texts(pool: Iterable[str], tokenizer: bertsmith.Tokenizer, tokens: int) -> tuple[list[str], int]:
    """Returns distinct random texts with up to `tokens` tokens in all, and their number of tokens."""
    chosen = [text for text in dict.fromkeys(pool) if len(tokenizer.encode(text)) <= LONGEST_SAMPLED_TEXT]
    Random(0).shuffle(chosen)
    totals = [total for total in accumulate(len(tokenizer.encode(text)) for text in chosen) if total <= tokens]
    return chosen[: len(totals)], totals[-1]


def argument_parser(description: str | None, *folders: str) -> argparse.ArgumentParser:
    """A parser whose help is the script's docstring, with the folders `data` and `runs` if they are named."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    helps = {"data": "the folder of public data sets", "runs": "a scratch folder, from which a stopped run resumes"}
    for name in folders:
        parser.add_argument(name, type=Path, help=helps[name])
    return parser


def keep_freed_memory() -> None:
    """Applies the command line's allocator setting, which docs/speed.md describes, to this process."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def seconds_of(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def median_and_range(values: Sequence[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
