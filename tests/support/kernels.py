"""Every build of the CPU kernels that this machine can run, with its own instructions or otherwise."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from build_kernels import SOURCES, Compiler

from bertsmith.runtime import native
from bertsmith.runtime.instruction_sets import ARM_SETS, PORTABLE, X86_SETS, flags_of
from support.outside import program

HELPERS = Path(__file__).parents[1] / "kernels" / "c"
WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Wvla", "-Werror")
STAND_IN, ARM, SANITIZED = "amx-stand-in", "arm-", "sanitized-"
# AVX-VNNI's code in the encoding of AVX-512, for a processor that has only that.
OTHER_ENCODING = "avx_vnni-as-avx512"
_LACKS_AVX_VNNI = {"avx512_vnni", "avx_vnni"} & set(native.runnable_sets()) == {"avx512_vnni"}
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g")
BUILDS = [
    *native.runnable_sets(),
    STAND_IN,
    pytest.param(OTHER_ENCODING, marks=[] if _LACKS_AVX_VNNI else pytest.mark.slow),
    ARM + "neon_dot",
    # These take a minute each to compile.
    pytest.param(ARM + PORTABLE, marks=pytest.mark.slow),
    *(pytest.param(SANITIZED + name, marks=pytest.mark.slow) for name in (*native.runnable_sets(), STAND_IN)),
]


class KernelsInAProgram:
    """Takes the place of `Kernels`, and sends each call to kernels/c/server.c."""

    has_bf16 = False

    def __init__(self, name, command):
        self.name = name
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def passes_self_test(self):
        return bool(self.ask("passes_self_test"))

    def run(self, function, *arguments):
        arguments = [value.tensor if isinstance(value, native.Constant) else value for value in arguments]
        if self.ask(function, native.SIGNATURES[function], arguments):
            raise RuntimeError(f"The arguments of {function} do not fit each other.")

    def ask(self, function, signature="", arguments=()):
        signature = "".join(
            "-" if value is None else kind for kind, value in zip(signature, arguments, strict=True)
        )
        request = [struct.pack("32s32s", function.encode(), signature.encode())]
        memories = []
        for kind, value in zip(signature, arguments, strict=True):
            if kind == "m":
                memories.append(memory := _memory_of(value))
                matrix = value if value.ndim == 2 else value[None]
                request.append(
                    struct.pack("6q", len(memory), native.TYPE_CODES[value.dtype], *matrix.shape, *matrix.stride())
                )
                request.append(memory.tobytes())
            elif kind != "-":
                request.append(struct.pack("q" if kind == "i" else "d", value))
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()
        (status,) = struct.unpack("q", self._process.stdout.read(8))
        for memory in memories:
            memory.data[:] = self._process.stdout.read(len(memory))
        return status

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0


def _memory_of(tensor):
    """The bytes from its first value to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((span if tensor.numel() else 0,), (1,)).view(torch.uint8).numpy()


def _flags_of(name):
    if name == STAND_IN:  # AMX's code, on the widest vectors that this machine has
        widest = next(name for name in native.runnable_sets() if name != "amx")
        return [*_flags_of(widest), "-DWITH_AMX", "-include", str(HELPERS / "tiles.h")]
    if name == OTHER_ENCODING:
        return [*_flags_of("avx_vnni"), '-DVNNI_ENCODING=""']
    return flags_of((X86_SETS | ARM_SETS)[name])


def start_program(build, folder):
    if sys.platform != "linux":
        pytest.skip("needs Linux's compilers and emulator")
    if build == OTHER_ENCODING and "avx512_vnni" not in native.runnable_sets():
        pytest.skip("needs AVX-512 VNNI")
    name = build.removeprefix(SANITIZED).removeprefix(ARM)
    if build.startswith(ARM):
        compiler, launcher, flags = (
            program("aarch64-linux-gnu-gcc"),
            [program("qemu-aarch64")],
            ["-static", *flags_of(ARM_SETS[name])],
        )
    else:
        compiler, launcher = os.environ.get("CC") or program("cc"), []
        flags = _flags_of(name)
    if build.startswith(SANITIZED):
        flags += _SANITIZERS
    else:
        flags += WARNINGS
    server = folder / "server"
    complaint = Compiler(compiler).compile(server, [*flags, f"-I{SOURCES}", str(HELPERS / "server.c")])
    assert not complaint, complaint
    return KernelsInAProgram(build, [*launcher, server])


def random(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def leaves(*tensors, dtype=None):
    return [None if x is None else x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]


def with_gradients(output, inputs):
    """The output, and each input's gradient under a loss that every type holds exactly."""
    pull = random(*output.shape, dtype=torch.bfloat16, seed=9).to(output.dtype)
    return [output, *torch.autograd.grad(output, [x for x in inputs if x is not None], pull)]


def assert_near(found, expected, dtype):
    """Within the rounding of `dtype`, relative to the largest value of each tensor, or to 1."""
    tolerance = {torch.float32: 3e-6, torch.int16: 1e-3, torch.bfloat16: 1.5e-2, torch.int8: 6e-2}[dtype]
    for ours, theirs in zip(found, expected, strict=True):
        size = max(1, theirs.abs().max().item()) if theirs.numel() else 1
        torch.testing.assert_close(ours.double(), theirs.double(), atol=tolerance * size, rtol=0)
