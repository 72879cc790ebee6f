"""What tests need from outside the repository: real data, hub models, packages, a browser, and the system."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bertsmith.checkpoint.weights import weight_files
from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles

REPOSITORY = Path(__file__).parents[2]

# A system that lacks one of these skips the test, also in CI. `signal.SIGHUP` and `signal.SIGKILL` do not exist on
# Windows, so name them inside a test, not in its decorators.
_WINDOWS = sys.platform == "win32"
needs_signals = pytest.mark.skipif(_WINDOWS, reason="needs POSIX signals, which Windows lacks")
needs_windows = pytest.mark.skipif(not _WINDOWS, reason="needs Windows, or `make test-windows`")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs a fork that is safe with PyTorch: Linux's")
needs_resource = pytest.mark.skipif(_WINDOWS, reason="needs the module resource, which Windows lacks")
needs_memory_limit = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS, enforced only by Linux")
needs_posix_files = pytest.mark.skipif(_WINDOWS, reason="needs POSIX modes, links, FIFOs or terminals")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc or /dev/full")


def _unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(name):
    path = REPOSITORY.parent / "shared" / "data" / name
    if not path.exists():
        _unavailable(f"needs the real data in ../shared/data/{name}")
    return path


def hub(name, weights=True):
    try:
        files = ModelFiles.locate(name)
        if weights:
            weight_files(files)
    except InputError as error:
        _unavailable(f"needs {name} from the Hugging Face hub: {error}")
    return name


def package(name):
    if not importlib.util.find_spec(name.partition(".")[0]):
        _unavailable(f"needs the package {name}, of the dev extra")
    return importlib.import_module(name)


def on_index(name):
    command = [sys.executable, "-m", "pip", "index", "versions", "--retries", "0", name]
    if subprocess.run(command, capture_output=True).returncode:
        _unavailable(f"needs to download {name} with pip")


def program(name):
    return shutil.which(name) or _unavailable(f"needs {name} on the PATH")
