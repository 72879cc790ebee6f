"""The part of a pre-training step that runs on one core, however many there are. For Linux.

    python benchmarks/serial.py CORPUS VOCAB_TXT

PyTorch and our kernels both share work out through OpenMP's `GOMP_parallel`. A small library, loaded first, adds up
the time inside that function. The rest of a step on two threads is serial: Python, making the batch, and operators
that are too small to share. It is given as a fraction of a step on one thread. The model is that of `pretrain.py`.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pretrain
import torch
from common import argument_parser, median_and_range, seconds_of

from bertsmith.runtime import native

CLOCK = """
#include <dlfcn.h>
#include <time.h>

double parallel_seconds;
static __thread int depth;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

void GOMP_parallel(void (*work)(void *), void *argument, unsigned threads, unsigned flags) {
    static typeof(GOMP_parallel) *real;
    if (!real)
        real = dlsym(dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD), "GOMP_parallel");
    double started = now();
    depth++;
    real(work, argument, threads, flags);
    if (--depth == 0 && threads != 1)
        parallel_seconds += now() - started;
}
"""


def run_again_with_clock() -> None:
    with TemporaryDirectory() as folder:
        library = Path(folder, "clock.so")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library], input=CLOCK.encode(), check=True
        )
        subprocess.run(sys.orig_argv, env=os.environ | {"LD_PRELOAD": str(library)}, check=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("corpus")
    parser.add_argument("vocab")
    parser.add_argument("--preset", default="mini")
    parser.add_argument("--batch-tokens", type=int, help="by default, what bertsmith chooses")
    parser.add_argument("--rounds", type=int, default=15)
    parser.set_defaults(no_dropout=False)
    arguments = parser.parse_args()
    clock = ctypes.CDLL(None)
    if not hasattr(clock, "parallel_seconds"):
        run_again_with_clock()
        return

    parallel = ctypes.c_double.in_dll(clock, "parallel_seconds")
    with patch.object(native, "_torch_thread_starters", lambda: [clock.GOMP_parallel, None]):
        step = pretrain.ours(arguments)

    def times(threads: int) -> tuple[float, float]:
        torch.set_num_threads(threads)
        step()
        parallel.value = 0
        return seconds_of(step), parallel.value

    whole, serial = [], []
    for _ in range(arguments.rounds):
        whole.append(times(1)[0])
        seconds, in_parallel = times(2)
        serial.append(seconds - in_parallel)
    percents = [100 * part / step for part, step in zip(serial, whole, strict=True)]
    print(f"A step takes {1000 * median(whole):.0f} ms on one thread, with {1000 * median(serial):.1f} serial.")
    print(f"Percent: {median_and_range(percents)}")


if __name__ == "__main__":
    main()
