"""The device and precision of a run, the memory and cores that it may use, and copies to and from the device."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bertsmith.errors import InputError, check_choice
from bertsmith.notes import option, warn
from bertsmith.runtime import native
from bertsmith.runtime.instruction_sets import SETS_THAT_TRAIN_IN_INT8
from bertsmith.runtime.ranks import ALONE, Ranks, join, launched_rank

PRECISIONS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int16": torch.int16,
    "int8": torch.int8,
}
# These are for the large matrix multiplications alone. All else stays in floating point.
_QUANTIZED = ("int16", "int8")
_NO_MEMORY = re.compile("can't allocate memory|not enough memory|out of memory|Cannot allocate memory")
_MPS_BATCHES_PER_CLEARING = 32
_mps_batches = count(1)
_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By controller, which has no name in version 2 of cgroups.
_MEMORY_LIMIT_FILES = {"": ["memory.max"], "memory": ["memory.limit_in_bytes"]}
_CPU_LIMIT_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    ranks: Ranks = ALONE
    is_auto: bool = field(default=False, compare=False)  # whether the precision was given as "auto"
    integers: str | None = None  # what training multiplies in. `precision` is then that of all else

    @staticmethod
    def choose(device: str | None, precision: str) -> "Hardware":
        check_choice(option("precision"), precision, ("auto", *PRECISIONS))
        is_quantized = precision in _QUANTIZED
        found = _find_device("cpu" if is_quantized and device in (None, "auto") else device)
        if is_quantized and found.type != "cpu":
            raise InputError(f"{option('precision', precision)} runs on CPUs only. Leave it out here.")
        if is_quantized and native.active() is None:
            warn(f"{option('precision', precision)} needs bertsmith's CPU kernels. Using the default precision.")
            precision = "auto"
        _keep_threads_within_quota()
        if precision == "auto":
            return Hardware(found, _native_precision(found), is_auto=True)
        return Hardware(found, precision)

    @staticmethod
    def for_training(device: str | None, precision: str) -> "Hardware":
        """Under `torchrun`, also joins the other ranks and takes the GPU of this process's local rank."""
        is_alone = launched_rank() is None
        if precision in _QUANTIZED and device in (None, "auto"):
            device = "cpu"
        chosen = Hardware.choose(device if is_alone else _device_of_this_rank(device), precision)
        # On a Mac this is None, because floats have the matrix unit there.
        kernels = native.for_type(torch.float32) if chosen.device.type == "cpu" else None
        if chosen.precision in _QUANTIZED:
            chosen = Hardware(chosen.device, _native_precision(chosen.device), is_auto=True, integers=precision)
        elif chosen.is_auto and kernels and kernels.name in SETS_THAT_TRAIN_IN_INT8:
            chosen = replace(chosen, integers="int8")
        return chosen if is_alone else replace(chosen, ranks=join(chosen.device))

    def for_inference(self) -> "Hardware":
        """Where a CPU has no bf16, `auto` runs inference in int16, if that is faster."""
        kernels = native.active() if self.is_auto and self.device.type == "cpu" else None
        return replace(self, precision="int16") if kernels and kernels.is_faster_in_int16 else self

    def for_teaching(self) -> "Hardware":
        """A teacher runs in the integers that its student trains in."""
        return Hardware(self.device, self.integers) if self.integers else self.for_inference()

    @property
    def matmul_dtype(self) -> torch.dtype:
        """The type that the blocks' linear layers multiply in."""
        return PRECISIONS[self.precision]

    @property
    def integer_dtype(self) -> torch.dtype | None:
        return PRECISIONS[self.integers] if self.integers else None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.precision in _QUANTIZED else self.matmul_dtype

    @property
    def kernels(self) -> str:
        """What does the arithmetic: an instruction set of our CPU kernels, or `torch`."""
        kernels = native.for_type(self.integer_dtype or self.matmul_dtype) if self.device.type == "cpu" else None
        return kernels.name if kernels else native.PLAIN

    @property
    def memory(self) -> int:
        """The device's total memory in bytes."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        if sys.platform == "win32":
            status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, and then the total memory
            ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
            return status[1]
        # Inside a container, the system still reports the host's memory.
        limits = [limit for (limit,) in _cgroup_limits(_MEMORY_LIMIT_FILES)]
        return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])

    @contextmanager
    def within_memory(self, remedy: str) -> Iterator[None]:
        """Turns running out of memory into an `InputError`. No estimate knows what other programs hold."""
        try:
            yield
        except RuntimeError as error:
            # Only CUDA's error has a class of its own.
            if not (isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))):
                raise
            raise InputError(f"The model does not fit in the free memory of {self.device}. {remedy}") from None

    def autocast(self) -> torch.autocast:
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Random numbers follow `seed` inside the block. The caller's go on unchanged after it."""
        on_cpu = self.device.type == "cpu"
        with torch.random.fork_rng([] if on_cpu else [self.device], device_type=self.device.type):
            torch.default_generator.manual_seed(seed)
            if not on_cpu:
                module = torch.get_device_module(self.device)
                module.set_rng_state(torch.Generator(self.device).manual_seed(seed).get_state(), self.device)
            yield

    def after_batch(self) -> None:
        """Apple's `mps` keeps a compiled graph for every shape that it has seen, and our shapes seldom repeat."""
        if self.device.type == "mps" and next(_mps_batches) % _MPS_BATCHES_PER_CLEARING == 0:
            torch.mps.empty_cache()

    def __str__(self) -> str:
        where = self.device if self.ranks.size == 1 else f"{self.ranks.size} {self.device.type} ranks"
        kernels = f" ({self.kernels} kernels)" if self.device.type == "cpu" else ""
        return f"{where} in {self.integers or self.precision}{kernels}"


CPU = Hardware(torch.device("cpu"), "fp32")


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A non-blocking copy, so that the host can build the next batch while a GPU runs this one."""
    x = torch.as_tensor(values, dtype=dtype)
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


class AsyncCopy:
    """An asynchronous copy to the host. Reading it waits for the work that made the tensor, and for none after."""

    def __init__(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=x.is_cuda)
        self._event = torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None

    def wait(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._copy

    def read(self) -> list[float]:
        return self.wait().tolist()


def _find_device(name: str | None) -> torch.device:
    present = ["cpu"]
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    if name in (None, "auto"):
        if "cuda" not in present:
            return torch.device("cpu")
        if problem := _missing_kernels(torch.device("cuda")):
            warn(f"Using the CPU. {problem}")
            return torch.device("cpu")
        return torch.device("cuda")
    if str(name).lower() not in present:
        raise InputError(f"There is no device {name!r} here. {option('device')} can be {', '.join(present)}.")
    device = torch.device(str(name).lower())
    if device.type == "cuda" and (problem := _missing_kernels(device)):
        raise InputError(problem)
    return device


def _missing_kernels(gpu: torch.device) -> str | None:
    """The message for a GPU that this PyTorch was not built for, though it reports the GPU as available."""
    try:
        torch.ones(1, device=gpu).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            reason = str(error).partition("\n")[0]
            raise InputError(f"{gpu} cannot be used, so try {option('device', 'cpu')}: {reason}") from None
        return (
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(gpu)}. Install a "
            "build that has, as pytorch.org describes. For a V100 or older, that is the build for CUDA 12.6."
        )
    return None


def _device_of_this_rank(name: str | None) -> str | None:
    asked = str(name or "auto").lower()
    if asked.startswith("cuda:") and os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise InputError(
            f"{option('device', asked)} would put all of this machine's ranks on one GPU. Leave it out, and each "
            "takes its own. CUDA_VISIBLE_DEVICES chooses which."
        )
    if asked == "mps":
        raise InputError("Ranks cannot share gradients on mps. Train in one process, without torchrun.")
    if asked in ("auto", "cuda") and torch.cuda.is_available():
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return name


def _native_precision(device: torch.device) -> str:
    """Emulated bf16 is slower than fp32, so only the real instructions count."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    if device.type != "cpu":
        return "fp32"
    if kernels := native.active():
        return "bf16" if kernels.has_bf16 else "fp32"
    flags = torch.cpu.get_capabilities()
    return "bf16" if flags.get("avx512_bf16") or flags.get("amx_tile") else "fp32"


def _cgroup_limits(files: dict[str, list[str]]) -> Iterator[list[int]]:
    """Yields the limit of this process's cgroup, and of each above it. A container may see its own as the root."""
    for line in _MEMBERSHIPS.read_text(encoding="utf-8").splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        for controller in files.keys() & controllers.split(","):
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # no limit is "max", or no file
                    paths = [_CGROUPS / controller / group / file for file in files[controller]]
                    yield [int(number) for path in paths for number in path.read_bytes().split()]


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(quota / period) for quota, period in _cgroup_limits(_CPU_LIMIT_FILES) if quota > 0]
    return min([cores, *quotas])


@cache
def _keep_threads_within_quota() -> None:
    """PyTorch and OpenBLAS start a thread for each of the host's cores, even where two may be used."""
    if "OMP_NUM_THREADS" in os.environ:
        return
    usable = _usable_cores()
    if usable < torch.get_num_threads():
        torch.set_num_threads(usable)
    if usable < (os.cpu_count() or 1) and "OPENBLAS_NUM_THREADS" not in os.environ:
        from threadpoolctl import ThreadpoolController

        os.environ["OPENBLAS_NUM_THREADS"] = str(usable)  # for SciPy's own copy, which loads later
        for library in ThreadpoolController().select(internal_api="openblas").lib_controllers:
            library.set_num_threads(min(usable, library.num_threads))
