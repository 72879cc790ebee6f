import ctypes
import functools
import os
import sys

import pytest
from hypothesis import HealthCheck, settings
from playwright.sync_api import sync_playwright

import bertsmith
from support.outside import program
from support.samples import story
from support.tasks import QUICK, rows_for
from support.training import varied_training

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if sys.platform == "win32":  # the tests read the command's pipes as UTF-8
    ctypes.windll.kernel32.SetConsoleOutputCP(65001)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="draw other first weights, dropout and orders of rows")
    parser.addoption("--auto-precision", choices=["fp32", "bf16"], help="as on a CPU that does not train in int8")


@pytest.fixture(scope="session", autouse=True)
def _varied_training(pytestconfig):
    with varied_training(pytestconfig.getoption("seed"), pytestconfig.getoption("auto_precision")):
        yield


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERTSMITH_CACHE", folder := str(tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty token cache."""
    monkeypatch.setenv("BERTSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def unconfigured_pip(monkeypatch):
    """pip then asks only the index that the test gives it."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "story.txt"
    path.write_text("\n\n".join(story(240)), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus_file):
    """The folder of a small finished run. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("trained") / "model"
    bertsmith.pretrain(
        corpus_file, folder, layers=2, hidden=64, max_length=32, batch_tokens=512, steps=250, precision="fp32"
    )
    return folder


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, trained, _private_cache):
    """Gives the folder of a finished run on a task. Copy it before changing it."""

    @functools.cache
    def folder_for(task):
        folder, rows, valid = tmp_path_factory.mktemp(task), rows_for(task, 300), rows_for(task, 60, seed=1)
        # Answers are learned more surely at the default rate, with its faster head.
        options = QUICK | {"lr": None} if task == "qa" else QUICK
        with pytest.MonkeyPatch.context() as patch:  # the first test to ask may have a cache of its own
            patch.setenv("BERTSMITH_CACHE", _private_cache)
            bertsmith.finetune(rows=rows, output=folder, model=trained, task=task, valid=valid, epochs=4, **options)
        return folder

    return folder_for


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def view(browser):
    """Opens an HTML file, which must ask for no other, raise no error, and turn no text of `MARKUP` into tags."""
    pages, faults = [], []

    def open_file(path, **options):
        pages.append(page := browser.new_page(**options))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.goto(path.as_uri())
        return page

    yield open_file
    faults += [page.url for page in pages if page.locator("img, u").count()]
    for page in pages:
        page.close()
    assert not faults
