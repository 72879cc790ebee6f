"""Compiles the CPU kernels, once for each instruction set of this kind of processor.

    python scripts/build_kernels.py      # in place, after a change to the C files of an editable install

Installing the package runs it too. CC names the compiler, which is GCC or Clang.
"""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "bertsmith"
# Read as a file, because the package's dependencies are not installed while it is being built.
_SETS = runpy.run_path(str(PACKAGE / "runtime" / "instruction_sets.py"))
SOURCES: Path = _SETS["SOURCES"]
FLAGS = (
    "-O2",
    "-std=gnu11",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
)
LIBRARY_FLAGS = ("-shared", "-fPIC")


def compile_kernels(output: Path, flags: Sequence[str], compiler: str | None = None) -> str | None:
    """Returns the compiler's complaint, if it fails."""
    command = [*shlex.split(compiler or os.environ.get("CC", "cc")), *FLAGS, *flags]
    try:
        done = subprocess.run([*command, *sorted(SOURCES.glob("*.c")), "-o", output, "-lm"], capture_output=True)
    except OSError as error:
        return str(error)
    return done.stderr.decode(errors="replace") or "The compiler failed." if done.returncode else None


def build(package: Path = PACKAGE) -> list[Path]:
    """Returns the libraries that it made in `package`. A set that the compiler does not know is left out."""
    if os.name != "posix":
        return []
    folder = package / _SETS["library_folder"]().relative_to(PACKAGE)
    shutil.rmtree(folder.parent, ignore_errors=True)
    folder.mkdir(parents=True)

    def build_set(name: str, flags: Sequence[str]) -> None:
        if complaint := compile_kernels(folder / f"{name}.so", [*LIBRARY_FLAGS, *flags]):
            print(f"The {name} kernels were not built: {complaint}", file=sys.stderr)

    sets = _SETS["sets_for"](platform.machine())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build_set, sets, sets.values()))
    return sorted(folder.iterdir())


if __name__ == "__main__":
    built = build()
    print(f"Built: {', '.join(path.stem for path in built)}" if built else "Nothing was built.")
    sys.exit(not built)
