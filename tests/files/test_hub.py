"""Each failure of the hub has its own message. The stand-in sends the statuses and error codes of the real one."""

import errno
import hashlib
import io
import json
import os
import pickle
import sys
import time
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

import bertsmith
from bertsmith import InputError
from bertsmith.files import model_files
from support.commands import call
from support.folders import declare_pooling
from support.loopback import answering, refusing
from support.samples import write

NAME, COMMIT, TEXT = "someone/encoder", "c0ffee" + "0" * 34, "The owl hunts mice."
OLD_COMMIT = "0dd" + "0" * 37
OF_TRANSFORMERS = ("config.json", "model.safetensors", "tokenizer_config.json", "vocab.txt")
SAYS_IT_IS_MISSING = ("no public model", "no model of that name", "has no weights", "has no vocab")


class StandInHub:
    def __init__(self, files):
        self.files = files
        self.old_files = {name: files[name] for name in OF_TRANSFORMERS}  # at the tag v1
        self.failures = {}  # a status and headers, by file
        self.cut_off = None
        self.token = None
        self.is_mirror = False
        self.lists_files = True
        self.requests = []

    def __call__(self, request):
        path = request.path.partition("?")[0]
        self.requests.append(path)
        if path.startswith(f"/api/models/{NAME}"):
            return self.answer_api(*path.split("/")[5:7])
        if not path.startswith(f"/{NAME}/resolve/"):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        revision, filename = path.split("/", 5)[4:]
        if revision not in ("main", "v1", COMMIT, OLD_COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, commit = self.at(revision)
        if filename in self.failures:
            return *self.failures[filename], b""
        if filename not in files:
            return 404, {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        body = files[filename]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
        return 200, headers, body[:1000] if filename == self.cut_off else body

    def answer_api(self, route="revision", revision="main"):
        if not self.lists_files:
            return 404, {}, b""
        if revision not in ("main", "v1", COMMIT, OLD_COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, commit = self.at(revision)
        listing = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in files]
        model = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(listing if route == "tree" else model).encode()

    def at(self, revision):
        return (self.old_files, OLD_COMMIT) if revision in ("v1", OLD_COMMIT) else (self.files, COMMIT)


@pytest.fixture
def encoder(trained, tmp_path):
    """The folder of a sentence encoder that pools [CLS]."""
    folder = tmp_path / "encoder"
    for name in OF_TRANSFORMERS:
        write(folder / name, (trained / name).read_bytes())
    declare_pooling(folder, "cls", width=64, max_length=32, normalize=True)
    return folder


@pytest.fixture
def point_at(monkeypatch):
    def point(address):
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    return point


@pytest.fixture
def hub(encoder, point_at, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for retrying in (_http, file_download):
        monkeypatch.setattr(retrying, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    monkeypatch.setattr(_http, "close_session", lambda: None)  # a new client for each retry is slow to make
    model_files._warn_of_cached_copy.cache_clear()
    files = [path for path in encoder.rglob("*") if path.is_file()]
    stand_in = StandInHub({path.relative_to(encoder).as_posix(): path.read_bytes() for path in files})
    with answering(stand_in) as address:
        point_at(address)
        yield stand_in
    huggingface_hub.close_session()


@pytest.fixture(params=["unreachable", "offline"])
def disconnect(request, hub, point_at, monkeypatch):
    with refusing() as nowhere:
        if request.param == "offline":
            yield lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            yield lambda: point_at(nowhere)


def vector(model=NAME):
    return bertsmith.load(model, precision="fp32").embed(TEXT)


def message(model=NAME):
    outcome = call("embed", model, TEXT)
    assert outcome.code == 2 and outcome.err.count("Error: ") == 1
    return outcome.err.partition("Error: ")[2]


def assert_not_reported_missing(said):
    assert not any(words in said for words in SAYS_IT_IS_MISSING), said


def drop_pooling(hub):
    hub.files = {name: hub.files[name] for name in OF_TRANSFORMERS}


@pytest.mark.parametrize(("is_mirror", "lists_files"), [(False, True), (True, True), (False, False)])
@pytest.mark.parametrize("pools", [False, True])
def test_a_model_that_was_used_once_needs_no_hub(hub, disconnect, is_mirror, lists_files, pools, caplog):
    hub.is_mirror, hub.lists_files = is_mirror, lists_files
    if not pools:
        drop_pooling(hub)
    online = vector()
    disconnect()
    assert np.array_equal(vector(), online)
    assert "could not be asked" not in caplog.text


def test_a_model_from_hf_download_needs_no_hub(hub, disconnect):
    drop_pooling(hub)
    folder = huggingface_hub.HfApi(constants.ENDPOINT).snapshot_download(NAME)
    disconnect()
    assert np.array_equal(vector(), vector(folder))


def test_a_copy_that_another_program_cached_is_used_with_one_warning(hub, disconnect, encoder, caplog):
    for name in hub.files:
        huggingface_hub.hf_hub_download(NAME, name)
    disconnect()
    assert np.array_equal(vector(), vector(encoder))
    assert caplog.text.count("could not be asked") == 1
    assert "Retrying" not in caplog.text


@pytest.mark.parametrize(
    "filename",
    ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"],
)
def test_a_cached_copy_is_refused_without_a_file_that_changes_its_outputs(hub, disconnect, filename):
    for name in hub.files.keys() - {filename}:
        cached = huggingface_hub.hf_hub_download(NAME, name)
    disconnect()
    said = message()
    assert f"{filename} of {NAME}" in said and cached.partition(COMMIT)[0] + COMMIT in said


def test_unreachable_weights_are_not_taken_for_absent(hub, disconnect):
    hub.failures["model.safetensors"] = 503, {}
    message()
    disconnect()
    said = message()
    assert f"model.safetensors of {NAME}" in said
    assert_not_reported_missing(said)


@pytest.mark.parametrize("name", [NAME, "encoder/of-a-folder-that-exists"])
def test_an_unreachable_hub(hub, point_at, name):
    with refusing() as nowhere:
        point_at(nowhere)
        said = message(name)
    assert f"{nowhere} could not be reached" in said and "HF_ENDPOINT" in said
    assert_not_reported_missing(said)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    said = message()
    assert "HF_HUB_OFFLINE is set" in said
    assert_not_reported_missing(said)


def test_a_model_that_is_missing_or_private(hub):
    said = message("someone/else")
    assert "no public model of that name" in said and "private, set HF_TOKEN" in said
    assert message("encoder/typo") == "There is no folder 'encoder/typo'.\n"
    del hub.files["config.json"], hub.files["modules.json"]
    assert "no model of that name with a config.json" in message()


def test_a_gated_model_opens_with_a_token(hub, encoder, monkeypatch):
    hub.token = "made-up"
    said = message()
    assert "is a gated model" in said and "HF_TOKEN" in said
    assert_not_reported_missing(said)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert np.array_equal(vector(), vector(encoder))


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "modules.json", "1_Pooling/config.json"])
@pytest.mark.parametrize(
    ("status", "words"),
    [(429, "HTTP 429"), (503, "HTTP 503"), (403, "HF_TOKEN"), (200, "could not be reached")],
)
def test_a_hub_that_does_not_serve_a_file(hub, encoder, filename, status, words):
    """The 200 is a hotel's login page, which has none of the hub's headers."""
    hub.failures[filename] = status, {}
    said = message()
    assert words in said and f"{filename} of {NAME}" in said
    assert_not_reported_missing(said)
    hub.failures.clear()
    assert np.array_equal(vector(), vector(encoder))


@pytest.mark.parametrize("filename", ["modules.json", "1_Pooling/config.json"])
@pytest.mark.parametrize("lists_files", [True, False])
def test_a_temporary_404_is_an_error_and_is_not_cached(hub, encoder, tmp_path, filename, lists_files):
    hub.lists_files = lists_files
    hub.failures[filename] = 404, {}
    assert f"{filename} of {NAME} (HTTP 404)" in message()
    assert not list(tmp_path.glob(f"hub/*/.no_exist/*/{filename}"))
    hub.failures.clear()
    assert np.array_equal(vector(), vector(encoder))


def test_the_list_of_files_outweighs_a_false_marker_in_the_cache(hub, encoder, tmp_path):
    write(tmp_path / "hub" / "models--someone--encoder" / ".no_exist" / COMMIT / "modules.json", "")
    assert np.array_equal(vector(), vector(encoder))


def test_a_listed_optional_file_that_fails_to_download_is_an_error(hub):
    huggingface_hub.hf_hub_download(NAME, "model.safetensors")
    hub.failures["tokenizer_config.json"] = 404, {}
    assert f"tokenizer_config.json of {NAME}" in message()


def test_a_cached_copy_is_used_when_a_file_that_it_does_not_need_fails(hub, encoder, trained):
    hub.files["tokenizer.json"] = (trained / "tokenizer.json").read_bytes()
    huggingface_hub.snapshot_download(NAME, ignore_patterns="vocab.txt")
    hub.failures["vocab.txt"] = 503, {}
    assert np.array_equal(vector(), vector(encoder))


def test_a_mirror_that_serves_no_file_lists_is_read_file_by_file(hub, encoder):
    hub.lists_files = False
    assert np.array_equal(vector(), vector(encoder))


@pytest.mark.parametrize(("is_terminal", "level"), [(True, "INFO"), (True, "WARNING"), (False, "INFO")])
def test_progress_bars_show_only_in_a_terminal_and_follow_the_logger(hub, monkeypatch, caplog, is_terminal, level):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    caplog.set_level(level, "bertsmith")
    vector()
    assert ("%|" in stderr.getvalue()) == (is_terminal and level == "INFO")


def test_only_the_files_that_are_read_are_downloaded(hub):
    unread = ("pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "onnx/config.json", "model_head.pkl")
    hub.files |= dict.fromkeys(unread, b"unread")
    bertsmith.Tokenizer.load(NAME)
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
    vector()
    assert not [path for path in hub.requests if path.endswith(unread)]


@pytest.mark.parametrize(("revision", "requests"), [("", 1), (f"@{COMMIT}", 0)])
def test_a_cached_model_costs_at_most_one_request(hub, revision, requests):
    vector()
    hub.requests.clear()
    vector(NAME + revision)
    assert len(hub.requests) == requests


def test_an_adapter_on_the_hub_is_refused(hub):
    hub.files |= {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"0"}
    assert "adapter" in message()


def test_a_download_that_breaks_off(hub, encoder):
    hub.cut_off = "model.safetensors"
    with pytest.raises(InputError, match=rf"download of model\.safetensors of {NAME} from \S+ broke off"):
        vector()
    hub.cut_off = None
    assert np.array_equal(vector(), vector(encoder))


@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RuntimeError(f"I/O error: {os.strerror(errno.ENOSPC)}")],
)
def test_a_full_disk(hub, tmp_path, monkeypatch, error):
    def fill_the_disk(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "http_get", fill_the_disk)
    said = message()
    assert f"{tmp_path / 'hub'}: {os.strerror(errno.ENOSPC)}" in said and "HF_HUB_CACHE" in said


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    write(tmp_path / "hub", "a file in the folder's place")
    assert f"of {NAME} in {tmp_path / 'hub'}" in message()


@pytest.mark.parametrize("revision", ["v1", OLD_COMMIT])
def test_a_revision_gives_all_its_own_files(hub, trained, revision):
    assert np.array_equal(vector(f"{NAME}@{revision}"), vector(trained))
    assert not np.allclose(vector(), vector(trained))
    assert f"no revision 'v2' of {NAME}" in message(f"{NAME}@v2")


def test_an_encoder_in_a_subfolder_is_fetched_and_pickled(hub, encoder, disconnect):
    for name in (*OF_TRANSFORMERS, "sentence_bert_config.json"):
        hub.files[f"0_Transformer/{name}"] = hub.files.pop(name)
    hub.files["modules.json"] = hub.files["modules.json"].replace(b'"path": ""', b'"path": "0_Transformer"')
    pickled = pickle.dumps(bertsmith.load(NAME, precision="fp32"))
    assert np.array_equal(vector(), vector(encoder))
    disconnect()
    assert np.array_equal(pickle.loads(pickled).embed(TEXT), vector(encoder))
    assert np.array_equal(vector(), vector(encoder))
