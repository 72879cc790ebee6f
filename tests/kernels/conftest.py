import functools
import os

import pytest

from bertsmith.runtime import native
from support.kernels import BUILDS, start_program


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """Gives a build by its name."""
    if not native.runnable_sets():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the CPU kernels are not built")
    programs = []

    @functools.cache
    def build(name):
        if name in native.runnable_sets():
            return native.load(name)
        programs.append(start_program(name, tmp_path_factory.mktemp(name)))
        return programs[-1]

    yield build
    for program in programs:
        program.close()


@pytest.fixture(params=BUILDS)
def kernels(request, builds, monkeypatch):
    """Each build in turn is the active one."""
    monkeypatch.setattr(native, "_requested_set", lambda: request.param)
    with native.using(builds(request.param)):
        yield builds(request.param)
