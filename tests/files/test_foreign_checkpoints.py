import shlex
import shutil
from pathlib import Path

import pytest
import torch

import bertsmith
from bertsmith import InputError, Tokenizer
from support.commands import call
from support.outside import package
from support.samples import write

GOOGLES = Path(__file__).parents[1] / "conversion" / "google_checkpoint"


def refusal(model):
    with pytest.raises(InputError) as refused:
        bertsmith.load(model)
    return str(refused.value)


@pytest.mark.parametrize("zipped", [True, False])
def test_loading_a_bert_pytorch_checkpoint_suggests_convert_without_unpickling(tmp_path, monkeypatch, zipped):
    network = package("bert_pytorch").BERT(10, hidden=8, n_layers=1, attn_heads=2)
    for epoch in (9, 10):
        torch.save(network, path := tmp_path / f"bert.model.ep{epoch}", _use_new_zipfile_serialization=zipped)
    monkeypatch.delattr(torch, "load")
    for given in (path, tmp_path / "bert.model", tmp_path):
        assert f"bertsmith convert {shlex.quote(str(path))} --vocab" in refusal(given)
    assert "bertsmith convert" in refusal(shutil.copy(path, tmp_path / "renamed.pt"))
    with pytest.raises(InputError, match="is a checkpoint of BERT-pytorch"):
        Tokenizer.load(path)


def test_other_files_are_not_mistaken_for_checkpoints(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "other.ep0")
    assert "is a file" in refusal(tmp_path / "other.ep0")
    assert "is a file" in refusal(write(tmp_path / "notes", "from bert_pytorch.model.bert import\nBERT\n"))
    assert "is a file" in refusal(write(tmp_path / "mine.zip", "PK"))
    assert "has no config.json" in refusal(tmp_path)


@pytest.mark.parametrize("inside", ["", "bert_config.json", "bert_model.ckpt", "bert_model.ckpt.index"])
def test_the_suggested_convert_command_works(tmp_path, monkeypatch, inside):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(GOOGLES, tmp_path / "my model")
    _, *arguments = shlex.split(refusal(str(folder / inside)).split("`")[1])
    assert call(*arguments).code == 0
    assert bertsmith.load("converted").info()["layers"] == 2


def test_training_commands_suggest_convert_too(tmp_path, corpus_file):
    rows = write(tmp_path / "r.csv", "text,label\na b,x\nb c,y\n")
    archive = shutil.make_archive(tmp_path / "google", "zip", GOOGLES)
    for command in (["pretrain", corpus_file, "--model", GOOGLES], ["finetune", rows, "--model", archive]):
        done = call(*command, "-o", tmp_path / "out")
        assert done.code == 2 and "bertsmith convert" in done.err


def test_a_vocabulary_or_pytorch_weights_beside_a_tensorflow_checkpoint_are_read(tmp_path):
    assert Tokenizer.load(GOOGLES).encode("owl") == [2, 6, 3]
    bertsmith.convert(GOOGLES, tmp_path)
    write(tmp_path / "bert_model.ckpt.index", b"\x00")
    assert bertsmith.load(tmp_path).info()["layers"] == 2
