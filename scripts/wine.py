"""Runs Windows' own Python, PyTorch and kernels on this checkout, under Wine. For Linux on x86.

    python scripts/wine.py -m pytest tests/kernels
    python scripts/wine.py -m bertsmith demo

The arguments are Python's. It needs `wine` and `micromamba`, and the first run fills build/wine. TORCH=2.13.0 asks
for that release of PyTorch.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from build_kernels import Zig, build_with, sets

CHECKOUT = Path(__file__).resolve().parents[1]
HOME = CHECKOUT / "build" / "wine"
PYTHON = HOME / "python"
PACKAGES = PYTHON / "Lib" / "site-packages"
PRNG_LIBRARY = PYTHON / "bcryptprimitives.dll"
TAG = "win_amd64"
VARIABLES = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    # Microsoft's C runtime, which comes with that Python, in place of Wine's. A crash opens no debugger.
    "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;winedbg.exe=d",
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP would ask for NUMA nodes by a call that Wine 8 lacks
    "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine 8 says that it has made a link, and makes none
    "HF_HUB_ETAG_TIMEOUT": "600",  # a longer one, set for Linux, may overflow Windows' sockets
    "LC_ALL": os.environ.get("LC_ALL", "C.UTF-8"),  # for Chinese file names. It also decides the code page
}
# Rust's standard library draws random numbers with this function, which Wine 8 lacks too.
PROCESS_PRNG = """
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL ProcessPrng(BYTE *bytes, SIZE_T count) {
    return RtlGenRandom(bytes, count);
}
"""
PRNG_IMPORTS = "LIBRARY advapi32.dll\nEXPORTS\nSystemFunction036\n"  # the real name of RtlGenRandom


def run(*command: str | Path) -> None:
    subprocess.run(command, env=os.environ | VARIABLES, stdout=sys.stderr, check=True)


def install_python() -> None:
    conda_forge = ("--override-channels", "--channel", "conda-forge", "--platform", "win-64")
    run("micromamba", "create", "--quiet", "--yes", "--prefix", PYTHON, *conda_forge, "python=3.11", "pip")
    run("wine", "winecfg", "-v", "win10")


def install_packages() -> None:
    """Unlike pip, uv can judge the requirements' markers for another system."""
    windows = ("--python-platform", "windows", "--python-version", "3.11", "--target", PACKAGES)
    pins = [f"torch=={os.environ['TORCH']}"] if os.environ.get("TORCH") else []
    project = ("--requirements", CHECKOUT / "pyproject.toml", "--extra", "dev")
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", *windows, *project, *pins)
    (PACKAGES / "bertsmith.pth").write_text(os.path.relpath(CHECKOUT / "src", PACKAGES), encoding="utf-8")


def compile_libraries() -> None:
    with TemporaryDirectory() as scratch:
        zig = Zig(Path(scratch), TAG)
        source = Path(scratch, "prng.c")
        source.write_text(PROCESS_PRNG, encoding="utf-8")
        if complaint := zig.fetch() or zig.compile_dll(PRNG_LIBRARY, [], [source], PRNG_IMPORTS):
            sys.exit(complaint)
        if len(build_with(zig, TAG)) < len(sets.sets_for(TAG)):
            sys.exit("Some of the kernels do not compile for Windows.")


def set_up() -> None:
    if not (PYTHON / "python.exe").exists():
        install_python()
    installed = HOME / "installed"
    if not installed.exists() or installed.stat().st_mtime < (CHECKOUT / "pyproject.toml").stat().st_mtime:
        install_packages()
        installed.touch()
    if not (sets.library_path(sets.PORTABLE, TAG).exists() and PRNG_LIBRARY.exists()):
        compile_libraries()


def main() -> None:
    HOME.mkdir(parents=True, exist_ok=True)
    set_up()
    # Under Wine, Python cannot start with a file as its output, so a pipe comes between.
    command = ["wine", str(PYTHON / "python.exe"), *sys.argv[1:]]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | VARIABLES, bufsize=0, **streams) as process:
        while output := process.stdout.read(2**16):
            os.write(sys.stdout.fileno(), output)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
