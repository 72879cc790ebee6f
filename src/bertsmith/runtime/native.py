"""Choosing and loading the compiled CPU kernels. `kernels/c/kernels.h` says what each function does."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import NoneType

import torch
from torch import Tensor
from torch.jit import is_tracing  # type: ignore[attr-defined]

from bertsmith.errors import InputError
from bertsmith.notes import warn
from bertsmith.runtime import instruction_sets
from bertsmith.runtime.instruction_sets import PORTABLE, library_path, sets_for, this_platform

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
_WITHOUT_KERNELS = (
    "PyTorch's slower operators are used, with no int8. To build the kernels, install bertsmith again on this "
    "machine, with a C compiler or with access to PyPI. `pip install -v` shows what fails."
)
_NO_MEMORY = 1  # the status that a kernel returns when an allocation fails
# Linux's arch_prctl on x86, with ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
_REQUEST_TILES = (158, 0x1023, 18)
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

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_bf16 = name in instruction_sets.SETS_WITH_BF16
        self.is_faster_in_int16 = name in instruction_sets.SETS_FASTER_IN_INT16
        self._library = library = ctypes.CDLL(str(library_path(name, this_platform())))
        library.share_threads(*_torch_thread_starters())
        library.passes_self_test.restype = ctypes.c_bool
        kinds = {"m": ctypes.c_char_p, "i": ctypes.c_int64, "f": ctypes.c_double}
        for function, signature in SIGNATURES.items():
            getattr(library, function).argtypes = [ctypes.c_int64, *(kinds[letter] for letter in signature)]
        self.passes_self_test: Callable[[], bool] = library.passes_self_test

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
def _torch_thread_starters() -> list[ctypes.c_void_p]:
    """A second pool of threads would fight PyTorch's for the cores, so the kernels run on its OpenMP."""
    # Windows finds a loaded library by its name. Elsewhere, a look-up also searches a library's dependencies.
    try:
        openmp = ctypes.CDLL("libiomp5md.dll" if sys.platform == "win32" else torch._C.__file__)
    except OSError:
        openmp = None
    functions = (getattr(openmp, name, 0) for name in ("GOMP_parallel", "__kmpc_fork_call"))
    return [ctypes.cast(function, ctypes.c_void_p) for function in functions]


@cache
def load(name: str) -> Kernels:
    # An unpickled model comes straight here. `runnable_sets` also gets this process Linux's permission for AMX.
    if name not in runnable_sets():
        raise InputError(f"The {name} kernels cannot run here. Load the model from its folder instead.")
    return Kernels(name)


def runnable_sets() -> list[str]:
    """The instruction sets that were built and that this processor has, fastest first."""
    tag = this_platform()
    capabilities = torch.cpu.get_capabilities()
    present = [name for name, features in sets_for(tag).items() if all(map(capabilities.get, features))]
    return [name for name in present if library_path(name, tag).is_file() and (name != "amx" or _may_use_tiles())]


def _may_use_tiles() -> bool:
    """Linux lets a process use AMX only once it has asked. On other systems it has not been tried."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES)) == 0


@cache
def _choose(requested: str) -> Kernels | None:
    # OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever.
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
    if requested == PLAIN:
        return None
    runnable = runnable_sets()
    if requested and requested not in runnable:
        raise InputError(f"{VARIABLE} is {requested!r}. Here it can be {', '.join([*runnable, PLAIN])}.")
    if not runnable:
        warn(f"bertsmith's CPU kernels are not built for this system. {_WITHOUT_KERNELS}")
    elif not requested and not any(_torch_thread_starters()) and torch.get_num_threads() > 1:
        warn("This PyTorch's threads cannot run bertsmith's CPU kernels, so its own operators are used instead.")
        return None
    # The portable build has only the oldest vector instructions, and PyTorch's operators are faster.
    for name in [requested] if requested else [name for name in runnable if name != PORTABLE]:
        try:
            kernels = load(name)
        except OSError as error:
            warn(f"bertsmith's CPU kernels do not load on this system ({error}). {_WITHOUT_KERNELS}")
            return None
        if kernels.passes_self_test():
            return kernels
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
