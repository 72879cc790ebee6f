"""The speed of Windows' Python, PyTorch and kernels under Wine, as a fraction of that on Linux. The two take turns.

    python benchmarks/windows.py DATA

The jobs are those of `beside_release.py`. `scripts/wine.py` says what it needs.
"""

import sys

from beside_release import CHECKOUT, start, start_worker, turn
from common import MINILM, argument_parser, median_and_range
from huggingface_hub import snapshot_download

# The allocator setting comes before Python, because the jobs import PyTorch first.
UNDER_WINE = ["env", "MIMALLOC_PURGE_DELAY=-1", sys.executable, CHECKOUT / "scripts" / "wine.py"]


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    data = arguments.data.resolve()
    encoder = snapshot_download(MINILM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    jobs = {
        "Pre-training `mini`": "pretrain mini auto",
        "Embedding 872 sentences with MiniLM": f"file {encoder} auto",
        "Embedding 50": f"bulk {encoder} auto",
        "Embedding one at a time": f"one-text {encoder} auto",
    }
    print("| Job | Speed under Wine over that on Linux (range) |\n|---|---|")
    for title, job in jobs.items():
        with (
            start(CHECKOUT, data, job) as linux,
            start_worker(UNDER_WINE, str(CHECKOUT / "benchmarks"), data, job) as windows,
        ):
            _, *ratios = [turn(linux)[0] / turn(windows)[0] for _ in range(arguments.rounds + 1)]  # one warms up
        print(f"| {title} | {median_and_range(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
