"""scripts/install.py, with the real pip, a project of one file, and stand-ins for both indexes."""

import io
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import install
import pytest

from support.commands import python
from support.loopback import answering, refusing
from support.samples import write

CHECKOUT = Path(__file__).parents[1]
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "project"
version = "1"
dependencies = ["torch>=2.11,<2.17"]
"""
BACKEND = """
import shutil

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy("project-1-py3-none-any.whl", wheel_directory)
    return "project-1-py3-none-any.whl"
"""


def wheel(name, version, requires):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        info = f"{name}-{version}.dist-info"
        needs = f"Requires-Dist: {requires}\n" if requires else ""
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return content.getvalue()


class Index:
    def __init__(self, *torch_versions, **others):
        self.requests = []
        self.wheels = {f"torch-{v}-py3-none-any.whl": wheel("torch", v, "sympy") for v in torch_versions}
        self.wheels |= {f"{name}-{v}-py3-none-any.whl": wheel(name, v, None) for name, v in others.items()}

    def __call__(self, request):
        self.requests.append(request.path)
        name = request.path.strip("/").replace("%2B", "+")
        if name in self.wheels:
            return 200, {}, self.wheels[name]
        links = "".join(f'<a href="/{file}">{file}</a>' for file in self.wheels if file.startswith(f"{name}-"))
        return 200, {"Content-Type": "text/html"}, links.encode()


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Making one takes seconds, so each test gets a copy."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch, unconfigured_pip):
    write(tmp_path / "pyproject.toml", PYPROJECT)
    write(tmp_path / "backend.py", BACKEND)
    write(tmp_path / "project-1-py3-none-any.whl", wheel("project", "1", "torch>=2.11,<2.17"))
    monkeypatch.setattr(install, "CHECKOUT", tmp_path)
    return tmp_path


@pytest.fixture
def installed(project, environment, monkeypatch):
    """Runs the script, and gives the version of torch that it left."""
    shutil.copytree(environment, project / ".venv", symlinks=True)

    def run(cpu_index, offered=("2.16.0",), has_driver=False):
        monkeypatch.setattr(install, "needs_cpu_build", lambda: not has_driver)
        with answering(Index(*offered, sympy="1")) as ordinary:
            monkeypatch.setenv("PIP_INDEX_URL", ordinary)
            install.install("", None, cpu_index)
        versions = dict(path.stem.split("-") for path in project.glob(".venv/**/*.dist-info"))
        assert {"project", "sympy"} <= versions.keys()
        return versions["torch"]

    return run


def test_with_no_driver_it_takes_the_newest_cpu_build_in_the_range(installed):
    cpu = Index("2.9.0+cpu", "2.12.0+cpu", "2.15.1+cpu", "2.17.0+cpu")
    with answering(cpu) as address:
        assert installed(address) == "2.15.1+cpu"
    assert all("torch" in path for path in cpu.requests)


def test_an_unreachable_cpu_index_leaves_the_ordinary_install(installed, capfd):
    with refusing() as nowhere:
        assert installed(nowhere) == "2.16.0"
    printed = capfd.readouterr().out
    assert f"No CPU build could be had from {nowhere}" in printed and "Downloading" in printed


@pytest.mark.parametrize(("has_driver", "taken"), [(False, "2.13.0+cpu"), (True, "2.16.0")])
def test_the_cpu_index_is_not_asked_if_pip_offers_a_cpu_build_or_there_is_a_driver(installed, has_driver, taken):
    cpu = Index("2.16.0+cpu")
    with answering(cpu) as address:
        assert installed(address, offered=("2.13.0+cpu", "2.16.0"), has_driver=has_driver) == taken
    assert not cpu.requests


@pytest.mark.parametrize(
    ("platform", "has_driver", "needed"), [("linux", False, True), ("linux", True, False), ("darwin", False, False)]
)
def test_only_linux_without_a_driver_needs_the_cpu_build(monkeypatch, platform, has_driver, needed):
    def load(library):
        if not has_driver:
            raise OSError(library)

    with monkeypatch.context() as patch:
        patch.setattr(install.ctypes, "CDLL", load)
        patch.setattr(sys, "platform", platform)
        assert install.needs_cpu_build() == needed


def test_the_link_to_the_checkout_is_in_ascii(installed, project):
    (packages,) = {path.resolve() for path in project.glob(".venv/**/site-packages")}
    link = write(packages / "_editable_impl_bertsmith.pth", str(project / "src"))
    with refusing() as nowhere:
        installed(nowhere, has_driver=True)
    assert set(Path(link.read_text("ascii")).parts) == {"..", "src"}
    assert (packages / link.read_text("ascii")).resolve() == (project / "src").resolve()


def test_an_old_python_is_refused_before_anything_is_made(tmp_path):
    script = write(tmp_path / "scripts/install.py", (CHECKOUT / "scripts/install.py").read_bytes())
    outcome = python("import runpy, sys; sys.version_info = (3, 10); runpy.run_path(sys.argv[1])", script)
    assert outcome.code == 1 and outcome.err.startswith("bertsmith needs Python 3.11 or later")
    assert not (tmp_path / ".venv").exists()


def test_an_environment_that_fails_half_way_is_removed(tmp_path, monkeypatch):
    def without_ensurepip(command, **_):
        write(tmp_path / ".venv/pyvenv.cfg", "")
        raise subprocess.CalledProcessError(1, command)

    monkeypatch.setattr(subprocess, "run", without_ensurepip)
    with pytest.raises(SystemExit, match="was not created"):
        install.make_environment(tmp_path / ".venv")
    assert not (tmp_path / ".venv").exists()


def test_a_broken_environment_that_we_found_is_named_and_kept(tmp_path):
    kept = write(tmp_path / ".venv/mine.txt", "")
    with pytest.raises(SystemExit, match="Delete that folder"):
        install.make_environment(tmp_path / ".venv")
    assert kept.exists()


def test_every_dependency_has_a_floor_and_a_ceiling():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]
    for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in requirements:
            assert re.fullmatch(r"[\w.-]+(>=[\d.]+,<[\d.]+|==\S+)(; .+)?|bertsmith\[.*\]", requirement)
