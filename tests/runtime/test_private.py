"""The private names of PyTorch that we use."""

from types import SimpleNamespace

import pytest
import torch

from bertsmith.runtime.gpu import Compiled


@pytest.mark.parametrize(
    "compiler",
    [SimpleNamespace(), SimpleNamespace(exc=SimpleNamespace(TorchDynamoException=OSError), config=object())],
)
def test_a_compiler_without_our_private_names_is_not_used(monkeypatch, caplog, compiler):
    monkeypatch.setattr(torch, "compile", lambda function, **options: pytest.fail)
    monkeypatch.setattr(torch, "_dynamo", compiler)
    doubled = Compiled(lambda x: 2 * x)
    assert [doubled(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
    assert caplog.text.count("torch.compile") == 1
