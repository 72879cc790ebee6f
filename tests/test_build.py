"""Compiling the kernels at install, and the wheels that hold them."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import build_kernels
import pytest
from packaging.tags import mac_platforms

from bertsmith.runtime.instruction_sets import sets_for, this_platform
from support.loopback import answering
from support.outside import REPOSITORY, needs_linux, on_index, program
from support.samples import write


@pytest.fixture
def index(monkeypatch, tmp_path, unconfigured_pip):
    """The requests to an index that has no packages. The sources are one quick file."""
    write(tmp_path / "sources/one.c", "int one(void) { return 1; }")
    monkeypatch.setattr(build_kernels, "SOURCES", tmp_path / "sources")
    requests = []
    with answering(lambda request: requests.append(request.path) or (404, {}, b"")) as address:
        monkeypatch.setenv("PIP_INDEX_URL", address)
        yield requests


@needs_linux
def test_an_old_compiler_builds_the_sets_that_it_knows_and_nothing_is_fetched(index, monkeypatch, tmp_path):
    old = write(tmp_path / "old cc", f'#!/bin/sh\ncase "$*" in *bf16*) exit 1;; esac\n{program("cc")} "$@"\n')
    old.chmod(0o755)
    monkeypatch.setenv("CC", str(old))
    built = build_kernels.build(tmp_path / "package")
    assert {path.stem for path in built} == set(sets_for(this_platform())) - {"amx", "avx512_bf16"}
    assert all(path.is_file() for path in built)
    assert index == []


def test_with_no_compiler_and_none_to_fetch_it_says_what_is_lost(index, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert build_kernels.build(tmp_path / "package") == []
    assert "/ziglang/" in index
    assert "without its CPU kernels" in capsys.readouterr().err


def test_with_no_compiler_zig_builds_a_library_that_loads(monkeypatch, tmp_path):
    on_index("ziglang")
    write(tmp_path / "sources/one.c", '#include "kernels.h"\nEXPORT int one(void) { return 1; }')
    shutil.copy(build_kernels.SOURCES / "kernels.h", tmp_path / "sources")
    monkeypatch.setattr(build_kernels, "SOURCES", tmp_path / "sources")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(build_kernels.sets, "sets_for", lambda _: {"portable": {}})
    (built,) = build_kernels.build(tmp_path / "package")
    assert ctypes.CDLL(str(built)).one() == 1


@pytest.mark.parametrize("name", ["macosx-14.6-arm64", "macosx-10.9-universal2"])
def test_pip_takes_the_tag_on_every_arm_mac(monkeypatch, name):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: name)
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert this_platform() == "macosx_11_0_arm64"
    assert this_platform() in set(mac_platforms((11, 0), "arm64")) & set(mac_platforms((14, 6), "arm64"))


@pytest.mark.slow
@needs_linux
@pytest.mark.parametrize(
    ("platform", "tag", "kind"),
    [
        ("linux-x86_64", "linux_x86_64", "ELF 64-bit LSB shared object, x86-64"),
        ("linux-aarch64", "linux_aarch64", "ELF 64-bit LSB shared object, ARM aarch64"),
        ("win-amd64", "win_amd64", "PE32+ executable (DLL)"),
        ("macosx-14.6-arm64", "macosx_11_0_arm64", "Mach-O 64-bit arm64 dynamically linked shared library"),
    ],
)
def test_the_wheel_of_each_platform_has_its_tag_and_all_its_libraries(tmp_path, platform, tag, kind):
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, REPOSITORY]
    subprocess.run(command, env=os.environ | {build_kernels.PLATFORM_VARIABLE: platform}, check=True)
    (wheel,) = tmp_path.glob(f"*-py3-none-{tag}.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    libraries = list(tmp_path.glob("bertsmith/kernels/built/*/*/*"))
    assert sorted((path.parents[1].name, path.stem) for path in libraries) == [
        (tag, name) for name in sorted(sets_for(tag))
    ]
    for library in libraries:
        assert kind in subprocess.check_output([program("file"), library], text=True)
