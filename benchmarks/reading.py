"""How the time and memory of reading grow, from one size of made-up data to ten times that.

    python benchmarks/reading.py RUNS [EXPERIMENT...]

Each reading has its own process. Its memory is how far the process's peak grew, on Linux.
"""

import json
import logging
import resource
import textwrap
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from common import argument_parser
from readers import read_corpus, read_labelled


def text(number: int) -> str:
    return f"Mira left on day {number}. She took the early ferry across the bay and was not seen again that year."


def tagged(number: int) -> list[tuple[str, str]]:
    return [(word, "B-PER" if word == "Mira" else "O") for word in text(number).split()]


def label_studio_task(number: int) -> str:
    value = {"start": 0, "end": 4, "text": "Mira", "labels": ["PER"]}
    result = {"from_name": "label", "type": "labels", "value": value}
    return json.dumps({"data": {"text": text(number)}, "annotations": [{"result": [result]}]}) + "\n"


def one_file(suffix: str, row: Callable[[int], str], header: str = "") -> Callable[[Path, int], Path]:
    def write(stem: Path, rows: int) -> Path:
        path = stem.with_suffix(suffix)
        path.write_text(header + "".join(map(row, range(rows))), "utf-8")
        return path

    return write


def folder(stem: Path, files: int) -> Path:
    root = stem.with_name(f"folder-{files}")
    if not root.exists():
        for number in range(files):
            path = root / f"class{number % 4}" / f"{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text(number), "utf-8")
    return root


def joined(template: str, number: int, words: Iterable[tuple[str, str]]) -> str:
    return "".join(template.format(number, word, tag) for word, tag in words)


# What writes the data, the smaller number of rows or files, and whether it is labelled.
EXPERIMENTS = {
    "csv": (one_file(".csv", lambda n: f"{n},{text(n)},class{n % 4}\n", "id,text,label\n"), 20_000, True),
    "conll": (one_file(".conll", lambda n: joined("{1} {2}\n", n, tagged(n)) + "\n"), 2000, True),
    "word_rows": (
        one_file(".csv", lambda n: joined("{},{},{}\n", n, tagged(n)), "sentence_id,word,tag\n"),
        2000,
        True,
    ),
    "label_studio": (one_file(".jsonl", label_studio_task), 5000, True),
    "wrapped": (one_file(".txt", lambda n: textwrap.fill(f"{text(n)} " * 4, 70) + "\n\n"), 10_000, False),
    "corpus_folder": (folder, 20_000, False),
    "class_folders": (folder, 20_000, True),
}


def measure(path: Path, labelled: bool) -> tuple[float, float]:
    """Seconds and megabytes."""
    logging.disable()
    peak_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start = time.perf_counter()
    if labelled:
        read_labelled(path)
    else:
        deque(read_corpus(path), maxlen=0)
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_before) / 1024


def main() -> None:
    parser = argument_parser(__doc__, "runs")
    parser.add_argument("experiments", nargs="*", help=f"by default all: {', '.join(EXPERIMENTS)}")
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    # A child inherits its parent's peak, so the children come from a server that holds none of the data.
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
        pool.submit(int).result()
        for name in arguments.experiments or EXPERIMENTS:
            write, small, labelled = EXPERIMENTS[name]
            for size in (small, 10 * small):
                path = write(arguments.runs / f"{name}-{size}", size)
                seconds, megabytes = pool.submit(measure, path, labelled).result()
                print(f"{name} {size:,}: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
