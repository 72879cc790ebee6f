"""The score and the speed of students, beside their teachers.

    python benchmarks/distill.py DATA RUNS [EXPERIMENT...] [--methods speedup layers student] [--time TIME]

Without --time, `speedup` has the default budget, and the other methods get the time that it took. No student sees
the test rows. The speed is that of `predict` on a sample of the test texts, as the median of five rounds.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter

from common import CHINESE, MINILM, argument_parser, keep_freed_memory, median_and_range, read_lines, seconds_of
from readers import read_labelled

import bertsmith

ROUNDS, TIMED_TOKENS = 5, 12_000
TEACHER_TOKENS = "400k"
WIKIPEDIA_PARAGRAPHS = 1000


@dataclass(frozen=True)
class Experiment:
    teacher: str  # `CHINESE` is first fine-tuned on the texts' labels
    texts: tuple[str, ...]
    test: str
    metric: str
    speedup: float
    layers: int  # for about the same speed
    student: str | None = None


SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MPNET = "sentence-transformers/all-mpnet-base-v2"
EXPERIMENTS = {
    "sst2": Experiment(SST2, ("sst2/train.tsv.gz",), "sst2/dev.tsv", "accuracy", 5, 2, MINILM),
    "chnsenticorp": Experiment(CHINESE, ("chnsenticorp/train.tsv.gz",), "chnsenticorp/dev.tsv", "accuracy", 8, 2),
    "resume_ner": Experiment(CHINESE, ("resume_ner/train.char.bmes",), "resume_ner/test.char.bmes", "f1", 8, 1),
    "enwiki": Experiment("dslim/bert-base-NER", ("enwiki/train",), "enwiki/valid/wiki_98", "f1", 8, 1, MINILM),
    "stsb": Experiment(
        MPNET, ("stsb/sts-train.csv", "enwiki/train"), "stsb/sts-test.csv", "spearman", 4, 3, MINILM
    ),
}


def load_teacher(name: str, data: Path, runs: Path) -> bertsmith.Model:
    experiment = EXPERIMENTS[name]
    if experiment.teacher != CHINESE:
        return bertsmith.load(experiment.teacher)
    return bertsmith.finetune(
        data / experiment.texts[0], runs / f"{name}-teacher", model=CHINESE, tokens=TEACHER_TOKENS
    )


def read_test(
    name: str, data: Path, teacher: bertsmith.Model
) -> tuple[list[dict], Callable[[bertsmith.Model], float]]:
    """Returns the test inputs, and a function that scores a model."""
    experiment = EXPERIMENTS[name]
    path = data / experiment.test
    if name == "enwiki":
        paragraphs = [line for line in read_lines(path) if line.strip() and not line.startswith("<")]
        inputs = [{"text": text} for text in Random(0).sample(paragraphs, WIKIPEDIA_PARAGRAPHS)]
        return inputs, partial(agreement, inputs, entities_of(teacher, inputs))
    examples = read_labelled(path).examples
    given = {"data": path}
    if name == "chnsenticorp":
        in_training = {example.texts for example in read_labelled(data / experiment.texts[0]).examples}
        examples = [example for example in examples if example.texts not in in_training]
        given = {"rows": [{"text": texts[0], "label": label} for texts, label in examples]}
    inputs = [dict(zip(("text", "pair"), example.texts, strict=False)) for example in examples]
    return inputs, lambda model: model.evaluate(**given)["metrics"][experiment.metric]


def entities_of(model: bertsmith.Model, inputs: list[dict]) -> set[tuple]:
    predictions = enumerate(model.predict(inputs))
    return {
        (row, one["start"], one["end"], one["label"]) for row, own in predictions for one in own["entities"] or ()
    }


def agreement(inputs: list[dict], theirs: set[tuple], model: bertsmith.Model) -> float:
    """The F1 against the teacher's entities."""
    ours = entities_of(model, inputs)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def timed_sample(inputs: list[dict], tokenizer: bertsmith.Tokenizer) -> list[dict]:
    sample, tokens = [], 0
    for given in Random(0).sample(inputs, len(inputs)):
        sample.append(given)
        tokens += len(tokenizer.encode(*given.values()))
        if tokens >= TIMED_TOKENS:
            break
    return sample


def speedups(teacher: bertsmith.Model, student: bertsmith.Model, inputs: list[dict]) -> list[float]:
    sample = timed_sample(inputs, teacher.tokenizer)
    return [
        seconds_of(partial(teacher.predict, sample))
        / median(seconds_of(partial(student.predict, sample)) for _ in range(3))
        for _ in range(ROUNDS)
    ]


def measure(name: str, methods: list[str], time: str | None, data: Path, runs: Path) -> None:
    experiment = EXPERIMENTS[name]
    teacher = load_teacher(name, data, runs)
    inputs, score = read_test(name, data, teacher)
    teacher_score = 1.0 if name == "enwiki" else score(teacher)
    for method in methods:
        if getattr(experiment, method) is None:
            continue
        options = {method: getattr(experiment, method), "time": time}
        if method != "speedup" and not time:
            options["time"] = round(bertsmith.load(runs / f"{name}-speedup").run["train_seconds"])
        started = perf_counter()
        student = bertsmith.distill(
            teacher, [data / path for path in experiment.texts], runs / f"{name}-{method}", **options
        )
        minutes = (perf_counter() - started) / 60
        student_score, ratios = score(student), speedups(teacher, student, inputs)
        print(
            f"{name}, {json.dumps(options)}, {minutes:.1f} minutes, {student.info()['parameters']:,} parameters. "
            f"{experiment.metric}: teacher {teacher_score:.4f}, student {student_score:.4f} "
            f"({student_score / teacher_score:.1%}). Speed-up {median_and_range(ratios)}",
            flush=True,
        )


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("experiments", nargs="*", help=f"by default all: {', '.join(EXPERIMENTS)}")
    parser.add_argument("--methods", nargs="+", default=["speedup", "layers", "student"])
    parser.add_argument("--time", help="one budget for every method, such as 3m. Give it another RUNS")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.experiments or EXPERIMENTS:
        measure(name, arguments.methods, arguments.time, arguments.data, arguments.runs)


if __name__ == "__main__":
    main()
