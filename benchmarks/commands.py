"""The time of each command and of each method of `Model`, beside the tool that a user would take for the job.

    python benchmarks/commands.py DATA RUNS [JOB ...]

A command is timed as a whole process, with bytecode cached. A method is timed once the model is loaded and warm.
Each run starts with no vectors or tokens in our cache. A time is the median of as many runs as fit in half a
second, so most are of one run. The ratio is the peer's time over ours. `serve` is in serve.py.

The peers are in baselines/peers.py. They get our allocator setting, bf16 where that is faster, and batches
of like length. Both sides train for one epoch, with equal batches, and score a tenth of the data. We do more in
`finetune` and `evaluate` (baselines, calibration, intervals), and in `explain` (each word's influence).

It also needs `pip install cleanlab bertviz`.
"""

import compileall
import csv
import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from baselines import peers
from baselines.peers import QUERIES, column
from common import MINILM, SETS, TINY, Rows, argument_parser, keep_freed_memory, read_lines, read_rows, seconds_of
from huggingface_hub import snapshot_download

import bertsmith

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHECKPOINT = Path(__file__).parents[1] / "tests/conversion/google_checkpoint"
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
ONE_EPOCH = "-o {output} --epochs 1 --valid 0.1"


@dataclass(frozen=True)
class Job:
    model: str
    source: str  # a key of `SOURCES`
    sizes: tuple[int, ...]  # in rows
    command: str | None
    method: Callable[[bertsmith.Model, Rows, Path], object] | None = None
    peer: str = ""  # its title
    program: Callable | str | None = None  # a function of peers.py, or arguments for Python


def predict(model: bertsmith.Model, rows: Rows, _: Path) -> object:
    return model.predict(column(rows))


PREDICT = "predict {model} --input {file} --json"
# fmt: off
JOBS = {
    "demo": Job("", "", (0,), "demo -o {output} --time 2s"),
    "vocab": Job("", "paragraphs", (2000, 30_000), "vocab {file} -o {output} --vocab-size 8000",
        None, "tokenizers", peers.vocab),
    "tokenize": Job("MiniLM", "sentences", (1, 60_000), "tokenize {model} --input {file} --json",
        None, "tokenizers", peers.tokenize),
    "pretrain": Job("BERT-Tiny", "paragraphs", (100, 1000),
        "pretrain {file} --vocab {model} --preset tiny --objective mlm --batch-tokens 2048 " + ONE_EPOCH,
        None, "Trainer", peers.pretrain),
    "finetune": Job("BERT-Tiny", "labelled rows", (2500, 10_000),
        "finetune {file} --model {model} --batch-tokens 512 " + ONE_EPOCH, None, "Trainer", peers.finetune),
    "distill": Job("Tiny classifier", "labelled rows", (300, 10_000), "distill {model} {file} " + ONE_EPOCH),
    "evaluate": Job("Tiny classifier", "test rows", (100, 3000), "evaluate {model} {file}",
        lambda model, rows, _: model.evaluate(rows=rows), "pipeline, scikit-learn", peers.evaluate),
    "audit": Job("MiniLM", "test rows", (1000, 3000), "audit {file} --model {model}",
        None, "sentence-transformers, cleanlab", peers.audit),
    "predict": Job("Tiny classifier", "sentences", (1, 10_000), PREDICT, predict, "pipeline", peers.classify),
    "predict-tags": Job("Tiny tagger", "sentences", (1, 10_000), PREDICT, predict, "pipeline", peers.tag),
    "predict-masks": Job("BERT-Tiny", "masked sentences", (1, 2000), PREDICT, predict, "pipeline", peers.fill),
    "embed": Job("MiniLM", "sentences", (1, 4000), "embed {model} --input {file} -o {output}.npy",
        lambda model, rows, _: model.embed(column(rows)), "sentence-transformers", peers.embed),
    "search": Job("MiniLM", "abstracts", (10, 250), "search {model} {file} --truncate " + shlex.join(QUERIES),
        lambda model, rows, _: model.search(QUERIES, column(rows), truncate=True),
        "sentence-transformers", peers.search),
    "rerank": Job("MiniLM reranker", "abstracts", (10, 100), None,
        lambda model, rows, _: model.rerank(QUERIES[0], column(rows)), "sentence-transformers", peers.rerank),
    "info": Job("MiniLM", "", (0,), "info {model}", lambda model, *_: model.info(), "transformers", peers.info),
    "explain": Job("Tiny classifier", "words", (10, 100), "explain {model} {text} -o {output}.html",
        lambda model, rows, output: model.explain(rows[0]["text"], output=f"{output}.html"),
        "bertviz", peers.explain),
    "convert": Job("", "", (0,), f"convert {shlex.quote(str(CHECKPOINT))} -o {{output}}"),
    "export": Job("MiniLM", "", (0,), "export {model} -o {output}",
        lambda model, _, output: model.export(output), "torch.onnx", peers.export),
    "cache": Job("", "", (0,), "cache"),
    "bert-vocab": Job("", "pairs", (500, 25_000), "bert-vocab -c {file} -o {output}", None, "BERT-pytorch",
        "-c 'from bert_pytorch.dataset.vocab import build; build()' -c {file} -o {output}"),
    "bert": Job("word vocabulary", "pairs", (100, 2000), "bert -c {file} -v {model} -o {output} -e 1 -l 2 -b 64",
        None, "BERT-pytorch",
        "-c 'from bert_pytorch.__main__ import train; train()' -c {file} -v {model} -o {output} -e 1 -l 2 -w 0"),
}
# fmt: on


def paragraphs(data: Path) -> list[str]:
    lines = (line for path in sorted(data.glob("enwiki/train/*"))[:20] for line in read_lines(path))
    return [line for line in lines if len(line) > 100 and not line.startswith("<")]


def sentences(data: Path) -> list[str]:
    return column(read_rows(data, "sst2", "train"))


def pairs(data: Path) -> list[str]:
    return [text.replace("\t", " ").replace(". ", ".\t", 1) for text in paragraphs(data) if ". " in text.strip()]


def abstracts(data: Path) -> list[str]:
    return [json.loads(line)["text"] for line in read_lines(data / "nfcorpus/corpus.jsonl")]


# Each gives the texts, or the labelled rows, from which an input is drawn.
SOURCES: dict[str, Callable[[Path], list]] = {
    "": lambda _: [],
    "paragraphs": paragraphs,
    "sentences": sentences,
    "masked sentences": lambda data: [f"{text}[MASK] ." for text in sentences(data)],
    "pairs": pairs,
    "abstracts": abstracts,
    "words": lambda data: max(paragraphs(data), key=len).split(),
    "labelled rows": partial(read_rows, name="banking77", split="train"),
    "test rows": partial(read_rows, name="banking77", split="test"),
}


def write_input(data: Path, runs: Path, source: str, size: int) -> Path:
    pool = SOURCES[source](data)
    drawn = [" ".join(pool[:size])] if source == "words" else Random(0).sample(pool, size)
    path = runs / f"{size} {source}.{'csv' if source.endswith('rows') else 'txt'}"
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([drawn[0].keys(), *(row.values() for row in drawn)])
        else:
            file.writelines(f"{text}\n" for text in drawn)
    return path


@cache
def model_path(data: Path, runs: Path, name: str) -> str:
    """Downloads or trains a model. Both sides get its folder, so that neither waits for the hub."""
    if on_hub := {"BERT-Tiny": TINY, "MiniLM": MINILM, "MiniLM reranker": RERANKER}.get(name):
        return snapshot_download(on_hub, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    path = runs / name
    if name == "Tiny classifier":
        bertsmith.finetune(data / "banking77/train.csv", path, model=TINY, epochs=2)
    elif name == "Tiny tagger":
        SETS["wnut17"].finetune(data, path, TINY, epochs=2)
    elif name == "word vocabulary":
        from bert_pytorch.dataset import WordVocab

        WordVocab(pairs(data), max_size=8000).save_vocab(path)
    return str(path)


def seconds(work: Callable[[Path], object], runs: Path) -> float:
    """`work` takes the path of its output. The cache has only the kernels, and what the models' training left."""
    times: list[float] = []
    while sum(times) < 0.5 and len(times) < 15:
        with TemporaryDirectory(dir=runs) as folder, patch.dict(os.environ, BERTSMITH_CACHE=f"{folder}/cache"):
            shutil.copytree(runs / "cache", f"{folder}/cache")
            times.append(seconds_of(partial(work, Path(folder, "output"))))
    return median(times)


def run_python(template: str, model: str, file: Path, output: Path) -> None:
    fields = {"model": model, "file": file, "output": output, "text": file.read_text("utf-8")[:2000].strip()}
    arguments = [argument.format(**fields) for argument in shlex.split(template)]
    done = subprocess.run(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(f"{shlex.join(arguments)} failed:\n{done.stderr}")


def time_commands(job: Job, model: str, files: list[Path], runs: Path) -> list[list[float]]:
    """For each file, our seconds and then the peer's."""
    program = job.program
    if callable(program):
        program = f"{shlex.quote(peers.__file__)} {program.__name__} {{model}} {{file}} {{output}}"
    templates = list(filter(None, (f"-m bertsmith {job.command}", program)))
    return [[seconds(partial(run_python, each, model, file), runs) for each in templates] for file in files]


def time_methods(job: Job, model: str, files: list[Path], runs: Path) -> list[list[float]]:
    works = [partial(job.method, bertsmith.load(model, device="cpu")), job.program(model)]
    inputs = [peers.read(file) for file in files]
    for work in works:
        seconds(partial(work, inputs[0]), runs)  # to warm up
    return [[seconds(partial(work, rows), runs) for work in works] for rows in inputs]


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"by default all: {', '.join(JOBS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    data, runs = arguments.data, arguments.runs
    runs.mkdir(parents=True, exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.pop("PYTHONUNBUFFERED", None)
    os.environ.update(ALLOCATOR, BERTSMITH_CACHE=str(runs / "cache"), CUDA_VISIBLE_DEVICES="", TQDM_DISABLE="1")
    keep_freed_memory()
    logging.disable()
    warnings.simplefilter("ignore")
    compileall.compile_dir(Path(bertsmith.__file__).parent, quiet=1)
    model_path(data, runs, "Tiny classifier")  # this also builds the kernels

    print("| Job | Interface | Input | Our seconds | Peer | Its seconds | Ratio |\n|---|---|---|---|---|---|---|")
    for name in arguments.jobs or JOBS:
        job = JOBS[name]
        model = model_path(data, runs, job.model)
        files = [write_input(data, runs, job.source, size) for size in job.sizes]
        for interface, measure in (("command", time_commands), ("method", time_methods)):
            if not getattr(job, interface):
                continue
            for size, (ours, *theirs) in zip(job.sizes, measure(job, model, files, runs), strict=True):
                rows = f"{size:,} {job.source if size > 1 else job.source[:-1]}" if size else ""
                given = ", ".join(filter(None, (job.model, rows)))
                peer = f"{job.peer} | {theirs[0]:.3g} | {theirs[0] / ours:.2f}" if theirs else "| |"
                print(f"| `{name}` | {interface} | {given} | {ours:.3g} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
