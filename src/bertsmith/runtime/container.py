"""The memory and cores that this process may use. Inside a container, the system still reports the host's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import joblib
import torch
from threadpoolctl import ThreadpoolController

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By controller, which has no name in version 2 of cgroups.
_MEMORY_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def usable_memory() -> int | None:
    """In bytes, where the system tells."""
    if not hasattr(os, "sysconf"):
        return None
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_memory_limits()])


def _memory_limits() -> Iterator[int]:
    """Of this process's cgroup and of each above it. A container may see its own as the root."""
    for line in _MEMBERSHIPS.read_text(encoding="utf-8").splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _MEMORY_LIMIT_FILES:
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no limit is "max", or no file
                    yield int((_CGROUPS / controller / group / _MEMORY_LIMIT_FILES[controller]).read_bytes())


@cache
def keep_threads_within_quota() -> None:
    """PyTorch and OpenBLAS start a thread for each of the host's cores, even where two may be used."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    usable = joblib.cpu_count()
    if usable < torch.get_num_threads():
        torch.set_num_threads(usable)
    if usable < (os.cpu_count() or 1) and "OPENBLAS_NUM_THREADS" not in os.environ:
        os.environ["OPENBLAS_NUM_THREADS"] = str(usable)  # for SciPy's own copy, which loads later
        for library in ThreadpoolController().select(internal_api="openblas").lib_controllers:
            library.set_num_threads(min(usable, library.num_threads))
