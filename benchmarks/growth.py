"""Time and memory of training and scoring, with very many labels and with one very long sentence.

    python benchmarks/growth.py [--cases classify multilabel tag]

The data is made up and the model is tiny, so that what grows is the scoring. Each figure is of a whole command,
with its start. It needs a POSIX system, to read a command's peak memory.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory, TemporaryFile
from time import perf_counter

NAMES = ["ada", "bo", "cy", "dee", "eli", "fay"]
WORDS = ["the", "owl", "saw", "met", "near", "a", "barn", "and", "then", "left"]


def run(*arguments: object) -> tuple[float, float]:
    """The command's seconds, and its peak memory in MB."""
    command = [sys.executable, "-m", "bertsmith", *map(str, arguments)]
    with TemporaryFile("w+") as output:
        started = perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - started
        if status:
            output.seek(0)
            sys.exit(output.read())
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(case: str, *arguments: object) -> None:
    seconds, megabytes = run(*arguments)
    print(f"| {case} | `{arguments[0]}` | {seconds:.1f} s | {megabytes:,.0f} MB |", flush=True)


def sentence(random: Random, words: int) -> list[str]:
    return random.choices(NAMES + WORDS, k=words)


def write_conll(path: Path, sentences: list[list[str]]) -> Path:
    blocks = ("".join(f"{word} {'B-PER' if word in NAMES else 'O'}\n" for word in words) for words in sentences)
    path.write_text("\n".join(blocks), encoding="utf-8")
    return path


def write_rows(path: Path, task: str, labels: int, rows: int) -> Path:
    """The rows take the labels in turn."""
    random = Random(rows)
    with path.open("w", encoding="utf-8") as file:
        for row in range(rows):
            names = [f"class{(row + step) % labels}" for step in (0, 1)]
            answer = {"label": names[0]} if task == "classify" else {"labels": names}
            print(json.dumps({"text": " ".join(sentence(random, 8))} | answer), file=file)
    return path


def many_labels(folder: Path, start: Path, task: str, labels: int) -> None:
    case, model = f"`{task}`, {labels:,} labels", folder / f"{task}-{labels}"
    train = write_rows(folder / "train.jsonl", task, labels, 2 * labels)
    measure(case, "finetune", train, "-o", model, "--model", start, "--task", task, "--steps", 2)
    measure(case, "evaluate", model, write_rows(folder / "test.jsonl", task, labels, labels))


def long_sentences(folder: Path, start: Path, lengths: list[int]) -> None:
    random, tagger = Random(0), folder / "tagger"
    train = write_conll(folder / "train.conll", [sentence(random, 12) for _ in range(300)])
    run("finetune", train, "-o", tagger, "--model", start, "--steps", 60, "--lr", 0.003)
    for words in lengths:
        case, model = f"`tag`, a sentence of {words:,} words", folder / f"tag-{words}"
        valid = write_conll(folder / "long.conll", [sentence(random, words)])
        measure(case, "finetune", train, "-o", model, "--model", tagger, "--valid", valid, "--steps", 1)
        measure(case, "evaluate", model, valid)


def main() -> None:
    cases = ["classify", "multilabel", "tag"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--labels", type=int, default=15_000)
    parser.add_argument("--words", type=int, nargs="+", default=[1000, 10_000, 20_000])
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        folder, random = Path(name), Random(0)
        os.environ["BERTSMITH_CACHE"] = str(folder / "cache")
        corpus, start = folder / "corpus.txt", folder / "start"
        lines = (" ".join(sentence(random, 12)) + "." + "\n" * (line % 5 == 4) for line in range(1000))
        corpus.write_text("\n".join(lines), encoding="utf-8")
        run("pretrain", corpus, "-o", start, "--layers", 1, "--hidden", 64, "--max-length", 128, "--steps", 5)
        print("| Case | Command | Time | Peak memory |\n|---|---|---|---|")
        for case in arguments.cases:
            if case == "tag":
                long_sentences(folder, start, arguments.words)
            else:
                many_labels(folder, start, case, arguments.labels)


if __name__ == "__main__":
    main()
