"""Choosing and loading the compiled CPU kernels. `kernels/c/kernels.h` says what each function does."""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import NoneType

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from bertsmith.errors import InputError
from bertsmith.notes import warn
from bertsmith.runtime import instruction_sets
from bertsmith.runtime.instruction_sets import PORTABLE, library_folder, sets_for

VARIABLE = "BERTSMITH_KERNELS"
PLAIN = "torch"
FLOAT_TYPES = (torch.float32, torch.bfloat16)
TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2, torch.int16: 3, torch.int64: 4}
# The arguments of each function after its number of threads: m for a matrix, i for an integer, f for a float.
SIGNATURES = {
    "pack_weight": "mm",
    "linear": "mmmmimmmmf",
    "linear_forward": "mmimmimfimmm",
    "linear_backward": "mmmmimfimmm",
    "layer_norm": "mmmmf",
    "layer_norm_backward": "mmmfmmm",
    "attention": "mmmmiimfim",
    "attention_backward": "mmmmiimfimmmmm",
    "word_loss": "mmimmmmmm",
    "word_loss_backward": "mmimmmfmmm",
}
_NO_MEMORY = 1  # the status that a kernel returns when an allocation fails
_pack_matrix = struct.Struct("=Q5q").pack


def _as_matrix(tensor: Tensor) -> bytes:
    """The C struct for a tensor of one or two dimensions."""
    if not tensor.is_cpu:
        raise TypeError(f"Expected a tensor on the CPU, and not on {tensor.device}.")
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) == 1:
        shape, strides = (1, *shape), (0, *strides)  # type: ignore[assignment]
    rows, columns = shape
    row_stride, column_stride = strides
    return _pack_matrix(tensor.data_ptr(), TYPE_CODES[tensor.dtype], rows, columns, row_stride, column_stride)


class Constant:
    """A tensor whose struct is made once, because Python's overhead counts on a short text.

    The struct holds an address, so no other code may hold the tensor or move its storage.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._as_parameter_ = _as_matrix(tensor)  # what ctypes passes

    def __reduce__(self) -> tuple[type["Constant"], tuple[Tensor]]:
        return Constant, (self.tensor.clone(),)  # sending a tensor to another process moves it


Argument = Tensor | Constant
_PASSED_AS_IS = frozenset({NoneType, int, float, Constant})  # quicker to test for than `Tensor`, with its metaclass


class Kernels:
    """The library, as it was built for one instruction set."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.has_bf16 = name in instruction_sets.SETS_WITH_BF16
        self.is_faster_in_int16 = name in instruction_sets.SETS_FASTER_IN_INT16
        self._library = library = ctypes.CDLL(str(path))
        library.share_threads(_torch_thread_runner())
        library.passes_self_test.restype = library.can_run.restype = ctypes.c_bool
        kinds = {"m": ctypes.c_char_p, "i": ctypes.c_int64, "f": ctypes.c_double}
        for function, signature in SIGNATURES.items():
            getattr(library, function).argtypes = [ctypes.c_int64, *(kinds[letter] for letter in signature)]
        self.passes_self_test: Callable[[], bool] = library.passes_self_test
        self.can_run: Callable[[bytes], bool] = library.can_run  # takes the name of an instruction set

    def run(self, function: str, *arguments: Argument | float | None) -> None:
        c_arguments = [
            value if type(value) in _PASSED_AS_IS or not isinstance(value, Tensor) else _as_matrix(value)
            for value in arguments
        ]
        status = getattr(self._library, function)(torch.get_num_threads(), *c_arguments)
        if status == _NO_MEMORY:
            raise torch.OutOfMemoryError(f"There is not enough memory for {function}.")
        if status:
            shapes = [tuple(tensor.shape) for tensor in arguments if isinstance(tensor, Tensor)]
            raise RuntimeError(f"The arguments of {function} do not fit each other. Their shapes are {shapes}.")

    def __reduce__(self) -> tuple[Callable[[str], "Kernels"], tuple[str]]:
        return load, (self.name,)


@cache
def _torch_thread_runner() -> ctypes.c_void_p:
    """A second pool of threads would fight PyTorch's for the cores, so the kernels run on its OpenMP."""
    # Looking a name up in a library also searches the libraries that it depends on.
    runner = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(runner, ctypes.c_void_p) if runner else ctypes.c_void_p()


@cache
def load(name: str) -> Kernels:
    # An unpickled model comes straight here. `runnable_sets` also gets this process Linux's permission for AMX.
    if name != PORTABLE and name not in runnable_sets():
        raise InputError(f"The {name} kernels cannot run here. Load the model from its folder instead.")
    return Kernels(name, library_folder() / f"{name}.so")


def runnable_sets() -> list[str]:
    """The instruction sets that were built and that this processor has, fastest first."""
    built = [name for name in sets_for(platform.machine()) if (library_folder() / f"{name}.so").is_file()]
    return [name for name in built if PORTABLE in built and load(PORTABLE).can_run(name.encode())]


@cache
def _choose(requested: str) -> Kernels | None:
    if requested == PLAIN:
        return None
    runnable = runnable_sets()
    if requested and requested not in runnable:
        raise InputError(f"{VARIABLE} is {requested!r}. Here it can be {', '.join([*runnable, PLAIN])}.")
    if not runnable:
        install = "Install a C compiler (gcc or clang), and then install bertsmith again."
        remedy = install if os.name == "posix" else "On Windows they run under WSL."
        warn(f"bertsmith's CPU kernels are not built, so PyTorch's slower operators are used. {remedy}")
    elif not requested and not _torch_thread_runner() and torch.get_num_threads() > 1:
        warn("This PyTorch's threads cannot run bertsmith's CPU kernels, so its own operators are used instead.")
        return None
    # The portable build has only the oldest vector instructions, and PyTorch's operators are faster.
    for name in [requested] if requested else [name for name in runnable if name != PORTABLE]:
        if load(name).passes_self_test():
            return load(name)
        warn(f"The {name} kernels failed their self-test on this processor, and are not used. Please report this.")
    return None


_override: ContextVar[Kernels | None] = ContextVar("kernels")


def active() -> Kernels | None:
    """The kernels in use, or None for PyTorch's own operators."""
    try:
        return _override.get()
    except LookupError:
        return _choose(_requested_set())


@cache
def _requested_set() -> str:
    return os.environ.get(VARIABLE, "").strip().lower()


@contextmanager
def using(kernels: Kernels | None) -> Iterator[None]:
    """In this thread, inside the block, these are the active kernels."""
    token = _override.set(kernels)
    try:
        yield
    finally:
        _override.reset(token)


def for_type(dtype: torch.dtype) -> Kernels | None:
    """The active kernels, if they are the ones to multiply in this type."""
    # On a Mac, PyTorch multiplies floats on Apple's matrix unit, which the kernels cannot reach.
    if dtype in FLOAT_TYPES and (sys.platform != "darwin" or _requested_set()):
        return active()
    return active() if dtype in (torch.int8, torch.int16) else None


def for_tensor(x: Tensor, integers: torch.dtype | None = None) -> Kernels | None:
    """`for_type`, if `x` is a matrix with real values on the CPU. Tracing and compiling cannot use the kernels."""
    if not x.is_cpu or torch.compiler.is_compiling() or is_tracing():
        return None
    is_matrix = type(x) is Tensor and x.ndim == 2 and x.numel() and x.dtype in FLOAT_TYPES
    return for_type(integers or x.dtype) if is_matrix else None
