"""The score and the speed of a student with half of its teacher's layers.

    python benchmarks/distill.py DATA RUNS [EXPERIMENT...]

The student trains on the teacher's training file, and both are scored on the test file. The speed is that of
`predict` on 100 rows, as the median of nine rounds.
"""

from functools import partial
from pathlib import Path

from common import CHINESE, MINILM, SETS, argument_parser, keep_freed_memory, median_and_range, seconds_of
from readers import read_labelled

import bertsmith

# The teacher's starting model and tokens, the student's tokens, and the metric.
EXPERIMENTS = {"sst2": (MINILM, "300k", "400k", "accuracy"), "resume_ner": (CHINESE, "200k", "260k", "f1")}
ROUNDS, TIMED_ROWS = 9, 100


def measure(name: str, data: Path, runs: Path) -> str:
    start, teacher_tokens, student_tokens, metric = EXPERIMENTS[name]
    splits = SETS[name]
    valid = data / splits.valid if splits.valid else None
    teacher = splits.finetune(data, runs / f"{name}-teacher", start, tokens=teacher_tokens)
    student = bertsmith.distill(
        teacher, data / splits.train, runs / f"{name}-student", valid=valid, tokens=student_tokens
    )
    teacher_score = teacher.evaluate(data / splits.test)["metrics"][metric]
    student_score = student.evaluate(data / splits.test)["metrics"][metric]
    texts = [example.texts[0] for example in read_labelled(data / splits.test).examples[:TIMED_ROWS]]
    speedups = [
        seconds_of(partial(teacher.predict, texts)) / seconds_of(partial(student.predict, texts))
        for _ in range(ROUNDS)
    ]
    return (
        f"{name}, {metric}: teacher {teacher_score:.4f}, student {student_score:.4f} "
        f"({student_score / teacher_score:.1%}), speed-up {median_and_range(speedups)}"
    )


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("experiments", nargs="*", help=f"by default all: {', '.join(EXPERIMENTS)}")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.experiments or EXPERIMENTS:
        print(measure(name, arguments.data, arguments.runs), flush=True)


if __name__ == "__main__":
    main()
