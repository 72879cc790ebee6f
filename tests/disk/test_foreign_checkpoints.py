import json
import shutil

import pytest
import torch

import bertsmith
from bertsmith import InputError, Tokenizer
from support.commands import call
from support.outside import package
from support.samples import write

ENDINGS = (".index", ".meta", ".data-00000-of-00001")
GOOGLES_TOKENS = ["[PAD]", *(f"[unused{n}]" for n in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]


def refusal(model):
    with pytest.raises(InputError) as refused:
        bertsmith.load(model)
    return str(refused.value)


def tensorflow_folder(folder, size=21128, layers=12, width=768, prefix="bert_model.ckpt", tokens=GOOGLES_TOKENS):
    for ending in ENDINGS:
        write(folder / f"{prefix}{ending}", b"\x00\xff")
    config = {"vocab_size": size, "num_hidden_layers": layers, "hidden_size": width}
    write(folder / "bert_config.json", json.dumps(config | {"num_attention_heads": width // 64}))
    write(folder / "vocab.txt", "\n".join(tokens))
    return folder


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_a_checkpoint_of_bert_pytorch_is_named_without_being_loaded(tmp_path, monkeypatch, zipped, whole):
    network = package("bert_pytorch").BERT(10, hidden=8, n_layers=1, attn_heads=2)
    path = tmp_path / "bert.model.ep0"
    torch.save(network if whole else network.state_dict(), path, _use_new_zipfile_serialization=zipped)
    monkeypatch.delattr(torch, "load")
    for given in (path, tmp_path / "bert.model", tmp_path, shutil.copy(path, tmp_path / "renamed.pt")):
        assert "is a checkpoint of BERT-pytorch" in refusal(given)
    with pytest.raises(InputError, match="is a checkpoint of BERT-pytorch"):
        Tokenizer.load(path)


def test_other_files_are_not_taken_for_one(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "other.ep0")
    assert "is a file" in refusal(tmp_path / "other.ep0")
    assert "is a file" in refusal(write(tmp_path / "notes", "from bert_pytorch.model.bert import\nBERT\n"))
    assert "has no config.json" in refusal(tmp_path)


@pytest.mark.parametrize(
    "inside", ["", "bert_config.json", "bert_model.ckpt", *(f"bert_model.ckpt{ending}" for ending in ENDINGS)]
)
def test_googles_checkpoint_by_any_of_its_paths(tmp_path, inside):
    said = refusal(str(tensorflow_folder(tmp_path / "chinese_L-12_H-768_A-12") / inside))
    assert "bert_model.ckpt is a TensorFlow checkpoint" in said
    assert said.endswith("The same model is on the Hugging Face hub: give google-bert/bert-base-chinese instead.")


@pytest.mark.parametrize(
    ("folder", "shape", "name"),
    [
        ("uncased_L-12_H-768_A-12", (30522, 12, 768), "google-bert/bert-base-uncased"),
        ("cased_L-24_H-1024_A-16", (28996, 24, 1024), "google-bert/bert-large-cased"),
        ("wwm_uncased_L-24_H-1024_A-16", (30522, 24, 1024), "google-bert/bert-large-uncased-whole-word-masking"),
        ("multi_cased_L-12_H-768_A-12", (119547, 12, 768), "google-bert/bert-base-multilingual-cased"),
        ("multilingual_L-12_H-768_A-12", (105879, 12, 768), "google-bert/bert-base-multilingual-uncased"),
        ("uncased_L-4_H-256_A-4", (30522, 4, 256), "google/bert_uncased_L-4_H-256_A-4"),
    ],
)
def test_the_name_on_the_hub_is_sure_by_the_folder_and_likely_by_the_config(tmp_path, folder, shape, name):
    named = tensorflow_folder(tmp_path / folder, *shape)
    assert f"give {name} instead" in refusal(named)
    (named / "bert_config.json").unlink()
    assert f"give {name} instead" in refusal(named)
    renamed = refusal(tensorflow_folder(tmp_path / "renamed", *shape))
    assert f" {name} " in renamed and "If it is Google's release" in renamed


@pytest.mark.parametrize("change", [{"size": 8000}, {"prefix": "model.ckpt-343"}, {"tokens": GOOGLES_TOKENS[::-1]}])
def test_someone_elses_checkpoint_is_not_called_googles(tmp_path, change):
    said = refusal(tensorflow_folder(tmp_path / "chinese_L-12_H-768_A-12", **change))
    assert "The same model" not in said and "convert it" in said


def test_googles_zip_file_is_known_by_its_name(tmp_path):
    assert "give google-bert/bert-base-cased instead" in refusal(
        write(tmp_path / "cased_L-12_H-768_A-12.zip", "PK")
    )
    assert "is a file" in refusal(write(tmp_path / "mine.zip", "PK"))


def test_training_commands_say_it_too(tmp_path, corpus_file):
    folder, rows = tensorflow_folder(tmp_path / "google"), write(tmp_path / "r.csv", "text,label\na b,x\nb c,y\n")
    for command in (["pretrain", corpus_file, "--model"], ["finetune", rows, "--model"]):
        done = call(*command, folder, "-o", tmp_path / "out")
        assert done.code == 2 and "is a TensorFlow checkpoint" in done.err


def test_its_vocabulary_and_converted_weights_are_still_read(tmp_path, trained):
    assert Tokenizer.load(tensorflow_folder(tmp_path / "google")).encode("a") == [101, 104, 102]
    converted = shutil.copytree(trained, tmp_path / "converted")
    write(converted / "bert_model.ckpt.index", b"\x00")
    assert bertsmith.load(converted).info()["layers"] == 2
    assert f"give {converted} instead" in refusal(converted / "bert_model.ckpt")
