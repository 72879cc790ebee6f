"""A PyTorch that lacks a private name of ours gives the same results, and one warning."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import bertsmith
from bertsmith.runtime import private
from bertsmith.runtime.compiling import Compiled
from support.commands import python

NAMES = (*private.FLOAT_OPERATORS, *private.INT8_OPERATORS, *private.CPU_QUERIES)
TEXT = "The owl hunts mice in the barn."
needs_x86 = pytest.mark.skipif(not private.IS_X86_WITH_ONEDNN, reason="needs oneDNN on an x86 CPU")

# Hides the names from bertsmith alone, as PyTorch's own modules use some of them.
WITHOUT = """
import json, sys, torch

model, corpus, output, text, *hidden = sys.argv[1:]

class Hiding:
    def __init__(self, real, path):
        self.real, self.path = real, path

    def __call__(self, *arguments):
        return self.real(*arguments)

    def __getattr__(self, name):
        path = f"{self.path}.{name}"
        if not sys._getframe(1).f_globals["__name__"].startswith("bertsmith"):
            return getattr(self.real, name)
        if path in hidden:
            raise AttributeError(name)
        return Hiding(getattr(self.real, name), path)

torch.ops.mkldnn = Hiding(torch.ops.mkldnn, "ops.mkldnn")
torch.ops.onednn = Hiding(torch.ops.onednn, "ops.onednn")
for name in hidden:
    if name.startswith("cpu."):
        delattr(torch.cpu, name.removeprefix("cpu."))

import bertsmith

vectors = {kind: bertsmith.load(model, precision=kind).embed(text).tolist() for kind in ("fp32", "int8")}
if len(hidden) > 1:
    bertsmith.pretrain(corpus, output, layers=1, hidden=16, heads=2, max_length=32, batch_tokens=256, steps=2)
print(json.dumps(vectors))
"""


@needs_x86
def test_this_pytorch_has_every_name():
    assert private.missing(*NAMES) == []


def test_every_private_operator_that_the_package_calls_is_listed():
    source = "".join(path.read_text("utf-8") for path in Path(bertsmith.__file__).parent.rglob("*.py"))
    called = set(re.findall(r"torch\.(ops\.[\w.]+|cpu\._\w+)\(", source))
    assert called and called <= {name.removesuffix(".default") for name in NAMES}


@needs_x86
@pytest.mark.parametrize("hidden", [NAMES, ["ops.mkldnn._linear_pointwise.binary"]], ids=["all", "one"])
def test_missing_operators_leave_the_plain_path(trained, corpus_file, tmp_path, hidden):
    outcome = python(WITHOUT, trained, corpus_file, tmp_path / "model", TEXT, *hidden)
    assert outcome.code == 0, outcome.err
    vectors, expected = json.loads(outcome.out), bertsmith.load(trained, precision="fp32").embed(TEXT)
    np.testing.assert_allclose(vectors["fp32"], expected, atol=1e-5)
    assert np.corrcoef(vectors["int8"], expected)[0, 1] > 0.99
    assert outcome.err.count(" lacks ") == 1
    assert all(f"torch.{name}" in outcome.err for name in hidden)
    assert ("falls back to the default precision" in outcome.err) == (hidden == NAMES)


@pytest.mark.parametrize(
    "compiler",
    [SimpleNamespace(), SimpleNamespace(exc=SimpleNamespace(TorchDynamoException=OSError), config=object())],
)
def test_a_compiler_without_our_private_names_is_not_used(monkeypatch, caplog, compiler):
    monkeypatch.setattr(torch, "compile", lambda function, **options: pytest.fail)
    monkeypatch.setattr(torch, "_dynamo", compiler)
    doubled = Compiled(lambda x: 2 * x)
    assert [doubled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert caplog.text.count("torch.compile failed") == 1
