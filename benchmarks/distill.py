"""What a student with half the layers keeps, and what int8 keeps, on rows that neither model has seen.

    python benchmarks/distill.py DATA RUNS [LINE...]

DATA holds the data sets, and RUNS keeps the models, so a stopped line resumes.
"""

import argparse
from pathlib import Path
from statistics import median
from time import perf_counter

from finetune import CHINESE, MINILM, SETS

import bertsmith
from bertsmith.cli.main import keep_freed_memory

# The teacher's start and budget, the student's budget, and the metric.
LINES = {
    "sst2": (MINILM, {"tokens": "300k"}, {"tokens": "400k"}, "accuracy"),
    "resume_ner": (CHINESE, {"tokens": "200k"}, {"tokens": "260k"}, "f1"),
}
ROUNDS, TIMED_ROWS = 9, 100


def measure(name: str, root: Path, runs: Path) -> str:
    start, teaching, learning, metric = LINES[name]
    data, folder = SETS[name], runs / f"{name}-teacher"
    train, valid, test = root / data.train, data.valid and root / data.valid, root / data.test
    teacher = bertsmith.finetune(train, folder, model=start, valid=valid, **teaching)
    student = bertsmith.distill(folder, train, runs / f"{name}-student", valid=valid, **learning)
    models = (teacher, student, *(bertsmith.load(folder, precision=precision) for precision in ("fp32", "int8")))
    full, kept, in_fp32, in_int8 = (model.evaluate(test)["metrics"][metric] for model in models)
    texts = [example.texts[0] for example in data.read(root, data.test).examples[:TIMED_ROWS]]
    ratios = [seconds(teacher, texts) / seconds(student, texts) for _ in range(ROUNDS)]
    return (
        f"{name}, {metric}: teacher {full:.4f}, in fp32 {in_fp32:.4f}, in int8 {in_int8:.4f}; "
        f"student {kept:.4f} ({kept / full:.1%}), {median(ratios):.2f} times as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def seconds(model: bertsmith.Model, texts: list[str]) -> float:
    started = perf_counter()
    model.predict(texts)
    return perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("lines", nargs="*", help=f"by default all: {', '.join(LINES)}")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.lines or LINES:
        print(measure(name, arguments.data, arguments.runs), flush=True)


if __name__ == "__main__":
    main()
