"""The instruction sets that the CPU kernels are compiled for, and where those builds are.

The package's build reads this file too, so it imports only from the standard library.
"""

import hashlib
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "kernels" / "c"
PORTABLE = "portable"

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_AVX512_VNNI = (*_AVX512, "-mavx512vnni")
_AVX512_BF16 = (*_AVX512_VNNI, "-mavx512bf16")
# Each set with its compiler's flags, fastest first.
X86_SETS = {
    "amx": (*_AVX512_BF16, "-mamx-tile", "-mamx-int8", "-mamx-bf16", "-DWITH_AMX"),
    "avx512_bf16": _AVX512_BF16,
    "avx512_vnni": _AVX512_VNNI,
    "avx512": _AVX512,
    "avx2": _AVX2,
    PORTABLE: (),
}
ARM_SETS = {"neon_dot": ("-march=armv8.2-a+dotprod",), PORTABLE: ()}
SETS_WITH_BF16 = ("amx", "avx512_bf16")
# Without VNNI, AVX-512 takes two instructions for twice the products of fp32, on the same two ports.
SETS_FASTER_IN_INT16 = ("avx512_vnni", "avx2")
# Those on which int8 has been timed, and is the fastest. AMX's and ARM's have not been timed.
SETS_THAT_TRAIN_IN_INT8 = ("avx512_bf16", "avx512_vnni", "avx512", "avx2")


def sets_for(machine: str) -> dict[str, tuple[str, ...]]:
    """`machine` is as `platform.machine` gives it."""
    if machine.lower() in ("x86_64", "amd64"):
        return X86_SETS
    if machine.lower() in ("aarch64", "arm64"):
        return ARM_SETS
    return {PORTABLE: ()}


@cache
def library_folder() -> Path:
    """The folder is named by a hash of the sources, so that changed sources never use a stale build."""
    digest = hashlib.sha256()
    for path in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    return SOURCES.parent / "built" / digest.hexdigest()[:12]
