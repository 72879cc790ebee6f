"""Compiles the CPU kernels, once for each instruction set of this kind of processor.

    python scripts/build_kernels.py      # in place, after a change to the C files of an editable install

Installing the package runs it too. CC names the compiler, which is GCC or Clang. If there is none that works, or
the build is for another platform, pip fetches Zig's Clang into a temporary folder.
"""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "bertsmith"
# Read as a file, because the package's dependencies are not installed while it is being built.
sets = SimpleNamespace(**runpy.run_path(str(PACKAGE / "runtime" / "instruction_sets.py")))
SOURCES: Path = sets.SOURCES
FLAGS = (
    "-O2",
    "-std=gnu11",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
)
LIBRARY_FLAGS = ("-shared", "-fPIC")
ZIG = "ziglang==0.17.1"  # each release changes its options
# Python's own variable for building for another platform, such as win-amd64.
PLATFORM_VARIABLE = "_PYTHON_HOST_PLATFORM"
# By the first word of a platform's tag.
_ZIG_SYSTEMS = {"linux": "linux-gnu.2.17", "win": "windows-gnu", "macosx": f"macos.{sets.OLDEST_MACOS}"}
_ZIG_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_STACK_PROBE = Path(__file__).with_name("stack_probe.c")
# All that the kernels call on Windows.
_DLL_IMPORTS = "LIBRARY ucrtbase.dll\nEXPORTS\nmemcpy\nmemset\n_aligned_malloc\n_aligned_free\n"
_ZIG_FLAGS = {"-march=armv8.2-a+dotprod": "-mcpu=generic+v8_2a+dotprod"}


def complaint_of(command: Sequence[str | Path], **variables: str) -> str | None:
    """Runs a tool, and returns its message if it fails."""
    environment = {name: value for name, value in os.environ.items() if name != PLATFORM_VARIABLE} | variables
    try:
        done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        return f"{command[0]}: {error.strerror}"
    return done.stderr.strip() or f"{command[0]} failed." if done.returncode else None


class Compiler:
    """The system's own."""

    def __init__(self, command: str | None = None) -> None:
        command = command or os.environ.get("CC") or "cc"
        self.command = [command] if shutil.which(command) else shlex.split(command)
        if sys.platform == "darwin":
            self.command.append(f"-mmacosx-version-min={sets.OLDEST_MACOS}")

    def run(self, *arguments: str | Path) -> str | None:
        return complaint_of([*self.command, *arguments])

    def compile(self, output: Path, flags: Sequence[str]) -> str | None:
        """Returns the compiler's complaint, if it fails."""
        return self.run(*FLAGS, *flags, *sorted(SOURCES.glob("*.c")), "-o", output, "-lm")


class Zig(Compiler):
    """Zig brings Clang with the headers and libraries of every platform."""

    def __init__(self, folder: Path, tag: str) -> None:
        machine = "x86_64" if tag.endswith("x86_64") else tag.rpartition("_")[2]
        self.target = f"{_ZIG_MACHINES.get(machine, machine)}-{_ZIG_SYSTEMS.get(tag.partition('_')[0])}"
        self.folder = folder

    def fetch(self) -> str | None:
        """Returns pip's complaint, if it fails. A build's own environment has no pip, so this makes another."""
        python = self.folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        options = ("--no-deps", "--no-compile", "--only-binary", ":all:", "--retries", "1")
        install = [python, "-I", "-m", "pip", "install", *options, "--target", self.folder, ZIG]
        return complaint_of([sys.executable, "-I", "-m", "venv", self.folder]) or complaint_of(install)

    def run(self, *arguments: str | Path) -> str | None:
        cache = str(self.folder / "cache")
        command = [self.folder / "ziglang" / "zig", *arguments]
        return complaint_of(command, ZIG_GLOBAL_CACHE_DIR=cache, ZIG_LOCAL_CACHE_DIR=cache)

    def compile(self, output: Path, flags: Sequence[str]) -> str | None:
        sources = sorted(SOURCES.glob("*.c"))
        if self.target == "x86_64-windows-gnu":
            return self.compile_dll(output, flags, sources, _DLL_IMPORTS)
        flags = [_ZIG_FLAGS.get(flag, flag) for flag in flags]
        return self.run("cc", "-target", self.target, "-s", *FLAGS, *flags, *sources, "-o", output)

    def compile_dll(self, output: Path, flags: Sequence[str], sources: Sequence[Path], imports: str) -> str | None:
        """`zig cc` would spend minutes on MinGW's runtime, and does not run under Wine. The tools under it do."""
        work = self.folder / f"{output.stem}-build"
        work.mkdir(exist_ok=True)
        (work / "imports.def").write_text(imports, encoding="utf-8")
        library = self.folder / "ziglang" / "lib"
        headers = ["-isystem", library / "include", "-isystem", library / "libc/include/any-windows-any"]
        flags = [flag for flag in flags if flag not in LIBRARY_FLAGS]
        clang = ["clang", f"--target={self.target}", "-nostdinc", *headers, *FLAGS, *flags, "-c"]
        objects = {source: work / f"{source.stem}.o" for source in (*sources, _STACK_PROBE)}
        steps = [[*clang, source, "-o", compiled] for source, compiled in objects.items()]
        steps.append(["dlltool", "-m", "i386:x86-64", "-d", work / "imports.def", "-l", work / "imports.lib"])
        linker = ["lld-link", "-lldmingw", "-dll", "-noentry", "-noimplib", f"-out:{output}"]
        steps.append([*linker, *objects.values(), work / "imports.lib"])
        for step in steps:
            if complaint := self.run(*step):
                return complaint
        return None


def is_this_machine(tag: str) -> bool:
    if not os.environ.get(PLATFORM_VARIABLE):
        return True
    return tag.startswith(sys.platform.replace("darwin", "macosx")) and tag.endswith(platform.machine())


def compilers(tag: str, scratch: Path) -> Iterator[Compiler]:
    """Yields those to try in turn. Zig is fetched only when its turn comes."""
    own = Compiler()
    if is_this_machine(tag) and shutil.which(own.command[0]):
        yield own
    print(f"There is no working C compiler for {tag}. Fetching {ZIG} with pip.", file=sys.stderr)
    zig = Zig(scratch, tag)
    if complaint := zig.fetch():
        print(f"That failed: {complaint}", file=sys.stderr)
    else:
        yield zig


def build_with(compiler: Compiler, tag: str, package: Path = PACKAGE) -> list[Path]:
    """A set that the compiler does not know is left out."""

    def build_set(name: str, features: dict[str, str]) -> Path | None:
        library = package / sets.library_path(name, tag).relative_to(PACKAGE)
        library.parent.mkdir(parents=True, exist_ok=True)
        if complaint := compiler.compile(library, [*LIBRARY_FLAGS, *sets.flags_of(features)]):
            print(f"The {name} kernels were not built: {complaint}", file=sys.stderr)
            return None
        return library

    wanted = sets.sets_for(tag)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(filter(None, pool.map(build_set, wanted, wanted.values())))


def build(package: Path = PACKAGE) -> list[Path]:
    """Returns the libraries that it made in `package`, which are none if no compiler could be had."""
    tag = sets.this_platform()
    earlier_builds = sets.library_path(sets.PORTABLE, tag).parents[1]
    shutil.rmtree(package / earlier_builds.relative_to(PACKAGE), ignore_errors=True)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for compiler in compilers(tag, Path(scratch)):
            if libraries := build_with(compiler, tag, package):
                return libraries
    print("bertsmith will work without its CPU kernels, but more slowly, and with no int8.", file=sys.stderr)
    return []


if __name__ == "__main__":
    built = build()
    print(f"Built: {', '.join(path.stem for path in built)}" if built else "Nothing was built.")
    sys.exit(not built)
