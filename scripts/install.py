"""Installs bertsmith from this checkout into its .venv, on any system.

    python scripts/install.py                  # then: .venv/bin/bertsmith demo
    python scripts/install.py --extras serve

On Linux with no NVIDIA driver it takes PyTorch's CPU build, which is far smaller than the default one.
"""

# An old Python must get as far as this check, so the file keeps to the syntax of Python 3.6.
import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"bertsmith needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}. "
        "Run this with a newer one: `make demo PYTHON=python3.12`, or `python3.12 scripts/install.py`."
    )

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
# Where a firewall drops the requests, pip's defaults would wait for minutes.
IMPATIENT = ("--retries", "1", "--timeout", "10")


def say(message: str) -> None:
    print(f"==> {message}", flush=True)


def make_environment(folder: Path) -> Path:
    """Returns its Python. An environment that could not be finished is removed."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if folder.exists():
        if not (python.exists() and runs(python, "import pip, sys; sys.exit(sys.version_info < (3, 11))")):
            sys.exit(f"{folder} has no Python 3.11 or later with pip. Delete that folder, and run this again.")
        return python
    say(f"Creating {folder}")
    try:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    except (subprocess.CalledProcessError, KeyboardInterrupt):
        shutil.rmtree(folder, ignore_errors=True)
        sys.exit(f"{folder} was not created.")
    return python


def runs(python: Path, code: str) -> bool:
    return subprocess.run([python, "-c", code], capture_output=True).returncode == 0


def pip_install(python: Path, *arguments: str) -> bool:
    return subprocess.run([python, "-m", "pip", "install", *arguments]).returncode == 0


def needs_cpu_build() -> bool:
    """Only on Linux does the default build bring CUDA's libraries."""
    if sys.platform != "linux":
        return False
    try:
        ctypes.CDLL("libcuda.so.1")  # the driver's own library
    except OSError:
        return True
    return False


def as_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def newest_cpu_build(python: Path, *index_options: str) -> str | None:
    """Among those that pip finds and pyproject.toml allows."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    floor, ceiling = re.search(r"torch>=([\d.]+),<([\d.]+)", " ".join(project["dependencies"])).groups()
    command = [python, "-m", "pip", "index", "versions", "torch", *IMPATIENT, *index_options]
    listing = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace").stdout
    offered = re.findall(r"(?<![\w.])(\d[\d.]*)\+cpu(?![\w.])", listing)
    allowed = [version for version in offered if as_numbers(floor) <= as_numbers(version) < as_numbers(ceiling)]
    return f"{max(allowed, key=as_numbers)}+cpu" if allowed else None


def install_cpu_build(python: Path, cpu_index: str) -> None:
    say("There is no NVIDIA driver. Looking for PyTorch's CPU build")
    # pip's own sources come first, so that the CPU index is asked only when it is needed.
    for index_options in ((), ("--index-url", cpu_index)):
        version = newest_cpu_build(python, *index_options)
        if version and pip_install(python, "--no-deps", f"torch=={version}", *index_options):
            return
    say(f"No CPU build could be had from {cpu_index}. Going on with the default build, which is about 3 GB")


def install(extras: str, torch: str | None, cpu_index: str) -> Path:
    python = make_environment(CHECKOUT / ".venv")
    has_torch = runs(python, "import importlib.metadata as m; m.version('torch')")
    if not torch and not has_torch and needs_cpu_build():
        install_cpu_build(python, cpu_index)
    say("Installing bertsmith and what it needs")
    package = f"{CHECKOUT}[{extras}]" if extras else str(CHECKOUT)
    pins = [f"torch=={torch}"] if torch else []
    if not pip_install(python, "--editable", package, *pins):
        sys.exit("pip failed, as it says above. Run this again to go on from there.")
    # Before 3.13, Python reads this file in the locale's encoding, which loses a Chinese path on Windows.
    packages = "Lib/site-packages" if os.name == "nt" else "lib/*/site-packages"
    for link in (CHECKOUT / ".venv").glob(f"{packages}/*bertsmith.pth"):
        link.write_text(os.path.relpath(CHECKOUT / "src", link.parent), encoding="utf-8")
    return python.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--extras", default="", help="such as serve, or serve,onnx")
    parser.add_argument("--torch", metavar="VERSION", help="take this release of PyTorch from pip's own sources")
    parser.add_argument("--cpu-index", default=CPU_INDEX, metavar="URL", help="a mirror of PyTorch's CPU builds")
    options = parser.parse_args()
    scripts = install(options.extras, options.torch, options.cpu_index)
    # pip hides what a build prints. This says what is lost, if no kernels could be built.
    check = "from bertsmith.runtime import native; native.active()"
    if subprocess.run([scripts / "python", "-c", check]).returncode:
        sys.exit("bertsmith was installed, but does not start, as it says above.")
    say(f"Installed. The command is {scripts / 'bertsmith'}")
    say(f"To put it on your PATH, run {'' if os.name == 'nt' else 'source '}{scripts / 'activate'}")


if __name__ == "__main__":
    main()
