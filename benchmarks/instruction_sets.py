"""The speed of one instruction set's kernels as a multiple of another's. The two take turns.

    python benchmarks/instruction_sets.py DATA avx_vnni avx2

The jobs are those of `beside_release.py`.
"""

import os
from unittest.mock import patch

from beside_release import CHECKOUT, start, turn
from common import BASE, argument_parser, median_and_range

JOBS = ("pretrain mini auto", "pretrain base auto", f"bulk {BASE} int16", f"bulk {BASE} int8")


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("sets", nargs=2, metavar="SET")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    def start_with(name: str, job: str):
        with patch.dict(os.environ, BERTSMITH_KERNELS=name):
            return start(CHECKOUT, arguments.data, job)

    print("| Job | Speed-up (range) |\n|---|---|")
    for job in JOBS:
        with start_with(arguments.sets[0], job) as first, start_with(arguments.sets[1], job) as second:
            _, *ratios = [turn(second)[0] / turn(first)[0] for _ in range(arguments.rounds + 1)]  # one warms up
        print(f"| {job} | {median_and_range(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
