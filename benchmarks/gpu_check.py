"""Checks a GPU in under eight minutes, with no network and no data, and prints a table for the docs.

    python benchmarks/gpu_check.py

It runs the GPU tests, and a short pre-training that must learn and resume. Then it times BERT-Base beside
`transformers` in pre-training, fine-tuning and inference. Each stage is a process of its own and has the GPU to
itself. A stage that fails or runs out of time is reported, and the exit status is then 1.

`--device cpu --tiny` runs the same stages on a very small model. That checks this script, and measures nothing.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic

BENCHMARKS = Path(__file__).resolve().parent
OURS = "bertsmith"
# The job, the contender, and its function in gpu_stages.py. The last compiles for longest, so it gets what is left.
RACES = [
    ("Pre-training", OURS, "pretrain_ours"),
    ("Pre-training", "transformers", "pretrain_peer"),
    ("Fine-tuning", OURS, "finetune_ours"),
    ("Fine-tuning", "transformers", "finetune_peer"),
    ("Embedding", OURS, "embed_ours"),
    ("Embedding", "transformers", "embed_peer"),
    ("Pre-training", "transformers, compiled", "pretrain_compiled_peer"),
]
# NVIDIA's ratings for dense 16-bit matrix multiplication, in TFLOP/s, by a part of the GPU's name.
RATED_TFLOPS = {"H100 80GB HBM3": 989, "A100": 312, "Tesla T4": 65}


class Stages:
    """Runs stages until the time is up, and remembers which did not pass."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.failures: dict[str, str] = {}
        self._arguments = arguments
        self._folder = folder
        self._deadline = monotonic() + 60 * arguments.minutes
        self._environment = os.environ | {
            "BERTSMITH_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }

    def passes(self, name: str, *command: object) -> bool:
        seconds_left = self._deadline - monotonic()
        print(f"{name}, with {max(seconds_left, 0):.0f} s left", file=sys.stderr, flush=True)
        try:
            done = subprocess.run(
                [sys.executable, *map(str, command)],
                cwd=BENCHMARKS.parent,
                env=self._environment,
                stdout=sys.stderr,
                timeout=seconds_left,
            )
        except subprocess.TimeoutExpired:
            self.failures[name] = "out of time"
        else:
            if done.returncode:
                self.failures[name] = "failed"
        return name not in self.failures

    def result(self, name: str) -> dict | None:
        size = "tiny" if self._arguments.tiny else "full"
        if not self.passes(name, BENCHMARKS / "gpu_stages.py", name, self._folder, self._arguments.device, size):
            return None
        return json.loads((self._folder / f"{name}.json").read_text(encoding="utf-8"))


def speed_table(results: dict[str, dict | None], failures: dict[str, str]) -> list[str]:
    lines = [
        "| Job | Contender | Tokens a second (range) | Our speed over theirs | Peak memory, GB |",
        "|---|---|---|---|---|",
    ]
    ours = {job: results[stage] for job, contender, stage in RACES if contender == OURS}
    for job in ours:
        for _, contender, stage in (race for race in RACES if race[0] == job):
            if (result := results[stage]) is None:
                lines.append(f"| {job} | {contender} | {failures[stage]} | | |")
                continue
            rates = result["tokens"]
            speed = f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
            ratio = f"{median(ours[job]['tokens']) / median(rates):.2f}" if ours[job] and contender != OURS else ""
            memory = f"{result['memory'] / 1e9:.1f}" if result["memory"] else ""
            lines.append(f"| {job} | {contender} | {speed} | {ratio} | {memory} |")
    return lines


def share_of_peak(machine: dict, pretraining: dict) -> str:
    reached = median(pretraining["operations"]) / 1e12
    measured = machine["matmul_speed"] / 1e12
    line = f"Our pre-training: {reached:.3g} TFLOP/s, {reached / measured:.0%} of a large matrix multiplication's"
    for name, rated in RATED_TFLOPS.items():
        if name in machine["name"]:
            return f"{line}, and {reached / rated:.0%} of the rated {rated}."
    return f"{line}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a very small model, to try the script itself")
    parser.add_argument("--minutes", type=float, default=7.8, help="stages still running after this are stopped")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        stages = Stages(arguments, Path(folder))
        if (machine := stages.result("prepare")) is None:
            sys.exit("The check could not start.")
        stages.passes("tests", "-m", "pytest", "-q", "tests/gpu/test_packed_attention.py", "-k", "cuda or cudnn")
        learning = stages.result("learn_and_resume")
        results = {stage: stages.result(stage) for _, _, stage in RACES}

    print(f"{machine['name']}: {machine['description']}\n")
    print(f"- GPU tests: {stages.failures.get('tests', 'passed' if machine['is_cuda'] else 'skipped')}.")
    print(f"- Learning and resuming: {learning['summary'] if learning else stages.failures['learn_and_resume']}.\n")
    print("\n".join(speed_table(results, stages.failures)))
    if results["pretrain_ours"]:
        print(f"\n{share_of_peak(machine, results['pretrain_ours'])}")
    sys.exit(1 if stages.failures else 0)


if __name__ == "__main__":
    main()
