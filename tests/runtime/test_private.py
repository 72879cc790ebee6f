"""The private names of PyTorch that we use."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import bertsmith
from bertsmith.runtime import private
from bertsmith.runtime.compiling import Compiled


def test_this_pytorch_has_every_private_operator_that_the_package_calls():
    source = "".join(path.read_text("utf-8") for path in Path(bertsmith.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"torch\.(ops\.[\w.]+)\(", source)) == set(private.ATTENTION_OPERATORS)
    assert private.missing(*private.ATTENTION_OPERATORS, "ops.aten.nothing") == ["torch.ops.aten.nothing"]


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
