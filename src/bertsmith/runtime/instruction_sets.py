"""The instruction sets that the CPU kernels are compiled for, and where those builds are.

The package's build reads this file too, so it imports only from the standard library.
"""

import hashlib
import platform
import sysconfig
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "kernels" / "c"
PORTABLE = "portable"

# A processor's features, as `torch.cpu.get_capabilities` names them, each with its flags for the compiler.
_AVX2 = {"avx2": "-mavx2", "fma3": "-mfma"}
_AVX512 = _AVX2 | {f"avx512_{part}": f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")}
_AVX512_VNNI = _AVX512 | {"avx512_vnni": "-mavx512vnni"}
_AVX512_BF16 = _AVX512_VNNI | {"avx512_bf16": "-mavx512bf16"}
_AMX = {"amx_tile": "-mamx-tile -DWITH_AMX", "amx_int8": "-mamx-int8", "amx_bf16": "-mamx-bf16"}
# Each set with the features that it needs, fastest first.
X86_SETS = {
    "amx": _AVX512_BF16 | _AMX,
    "avx512_bf16": _AVX512_BF16,
    "avx512_vnni": _AVX512_VNNI,
    "avx512": _AVX512,
    "avx_vnni": _AVX2 | {"avx_vnni": "-DWITH_AVX_VNNI"},
    "avx2": _AVX2,
    PORTABLE: {},
}
ARM_SETS = {"neon_dot": {"dot": "-march=armv8.2-a+dotprod"}, PORTABLE: {}}
SETS_WITH_BF16 = ("amx", "avx512_bf16")
# Without VNNI, AVX-512 takes two instructions for twice the products of fp32, on the same two ports.
SETS_FASTER_IN_INT16 = ("avx512_vnni", "avx_vnni", "avx2")
# AMX's int8 has not been timed beside its bf16. Nor has ARM's, but one instruction does four times fp32's products.
SETS_THAT_TRAIN_IN_INT8 = ("avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2", "neon_dot")
OLDEST_MACOS = "11.0"


def this_platform() -> str:
    """The platform's tag, as a wheel has it: `linux_x86_64`, `win_amd64` or `macosx_11_0_arm64`."""
    name = sysconfig.get_platform()
    if name.startswith("macosx"):  # Python names the release that it was built for, and may run on two processors
        machine = name.rpartition("-")[2].replace("universal2", platform.machine())
        name = f"macosx-{OLDEST_MACOS}-{machine}"
    return name.replace("-", "_").replace(".", "_")


def sets_for(tag: str) -> dict[str, dict[str, str]]:
    if tag.endswith(("x86_64", "amd64")):
        return X86_SETS
    if tag.endswith(("aarch64", "arm64")):
        return ARM_SETS
    return {PORTABLE: {}}


def flags_of(features: dict[str, str]) -> list[str]:
    return " ".join(features.values()).split()


def library_path(name: str, tag: str) -> Path:
    """Each platform has a folder, because Windows and WSL, or a host and a container, may share a checkout."""
    suffix = ".dll" if tag.startswith("win") else ".so"
    return SOURCES.parent / "built" / tag / _hash_sources() / f"{name}{suffix}"


@cache
def _hash_sources() -> str:
    """It is in a library's path, so that changed sources never use a stale build."""
    digest = hashlib.sha256()
    for path in sorted(SOURCES.rglob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
