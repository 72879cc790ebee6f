"""The oracles are TensorFlow, through the files that google_checkpoint/make.py wrote, and BERT-pytorch itself."""

import json
import os
import pickle
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import bertsmith
from bertsmith import InputError
from bertsmith.conversion import google as google_reader
from bertsmith.conversion.bert_pytorch import read_saved_module
from support.commands import call
from support.folders import edit_json
from support.outside import package
from support.samples import story, write
from support.tasks import QUICK, rows_for

GOOGLES = Path(__file__).with_name("google_checkpoint")
EXPECTED = json.loads((GOOGLES / "expected.json").read_text(encoding="utf-8"))
DATA = "bert_model.ckpt.data-00000-of-00001"


@pytest.fixture
def google(tmp_path):
    return shutil.copytree(GOOGLES, tmp_path / "release", ignore=shutil.ignore_patterns("tuned"))


def test_googles_checkpoint_gives_tensorflows_logits_here_and_in_transformers(tmp_path, caplog):
    result = call("convert", GOOGLES, "-o", tmp_path, "--json").json
    assert result["trained_heads"] == ["masked_word", "next_sentence"]
    assert (result["skipped_tensors"], result["cased"]) == (3, False)
    assert "3 tensors" in caplog.text and "uncased" in caplog.text

    theirs = package("transformers").BertForPreTraining.from_pretrained(tmp_path).eval()
    output = theirs(torch.tensor([EXPECTED["ids"]]), token_type_ids=torch.tensor([EXPECTED["segments"]]))
    np.testing.assert_allclose(output.prediction_logits[0].detach(), EXPECTED["words"], atol=1e-5)
    np.testing.assert_allclose(output.seq_relationship_logits.detach(), EXPECTED["next"], atol=1e-5)

    model = bertsmith.load(tmp_path, precision="fp32")
    best = model.predict({"text": "The [MASK] hunts", "pair": "猫 mice."})["masks"][0][0]
    probabilities = torch.tensor(EXPECTED["words"][2]).softmax(0)
    assert best["score"] == pytest.approx(probabilities[model.tokenizer.vocab[best["token"]]].item(), abs=1e-5)
    assert model.run is None


@pytest.mark.parametrize("form", ["bert_model.ckpt", DATA, "bert_config.json", "zip", "zip of a folder"])
def test_every_way_to_name_a_checkpoint_gives_the_same_folder(tmp_path, google, form):
    given = google / form
    if form.startswith("zip"):
        place = (google,) if form == "zip" else (tmp_path, "release")
        given = shutil.make_archive(tmp_path / "packed", "zip", *place)
        with zipfile.ZipFile(given, "a") as archive:
            archive.writestr("__MACOSX/release/._bert_model.ckpt.index", "")
    bertsmith.convert(given, tmp_path / "a")
    bertsmith.convert(GOOGLES, tmp_path / "b")
    for name in ("model.safetensors", "config.json", "vocab.txt"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_a_fine_tuned_checkpoint_in_two_shards_keeps_its_encoder(tmp_path, caplog):
    folder = shutil.copytree(GOOGLES / "tuned", tmp_path / "tuned")
    with pytest.raises(InputError, match=r"no vocab\.txt beside"):
        bertsmith.convert(folder, tmp_path / "a")
    with pytest.raises(InputError, match=r"lacks .*bert_config\.json"):
        bertsmith.convert(folder, tmp_path / "a", vocab=GOOGLES / "vocab.txt")
    shutil.copy(GOOGLES / "bert_config.json", folder)
    assert bertsmith.convert(folder, tmp_path / "a", vocab=GOOGLES / "vocab.txt")["trained_heads"] == []
    assert "2 tensors" in caplog.text
    bertsmith.convert(GOOGLES, tmp_path / "b")
    a, b = (bertsmith.load(tmp_path / name, precision="fp32") for name in "ab")
    np.testing.assert_array_equal(a.embed("the owl"), b.embed("the owl"))
    with pytest.raises(InputError, match="no trained masked-word head"):
        a.predict("the [MASK]")


def test_a_vocabulary_with_capitals_is_read_as_cased(tmp_path, google):
    write(google / "vocab.txt", (google / "vocab.txt").read_text(encoding="utf-8").replace("owl", "Owl"))
    assert bertsmith.convert(google, tmp_path / "out")["cased"]
    assert bertsmith.Tokenizer.load(tmp_path / "out").encode("Owl owl") == [2, 6, 1, 3]


@pytest.mark.parametrize("name", [DATA, "bert_model.ckpt.index"])
@pytest.mark.parametrize("cut", [True, False])
def test_a_changed_bit_or_a_short_file_is_found_and_nothing_is_written(tmp_path, google, name, cut):
    content = bytearray((google / name).read_bytes())
    content[100] ^= 1
    (google / name).write_bytes(content[:90] if cut else content)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        bertsmith.convert(google, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"num_hidden_layers": 1}, "more layers .* 1 "),
        ({"num_hidden_layers": 3}, r"lacks .*bert\.encoder\.layer\.2"),
        ({"intermediate_size": 16}, r"\[12, 8\].*\[16, 8\]"),
        ({"vocab_size": 5}, r"\[12, 8\].*\[5, 8\]"),
        ({"hidden_size": "wide"}, "hidden_size .*'wide'"),
    ],
)
def test_another_models_config_is_refused(tmp_path, google, change, said):
    edit_json(google / "bert_config.json", **change)
    with pytest.raises(InputError, match=said):
        bertsmith.convert(google, tmp_path / "out")


@pytest.mark.parametrize("tensor", ["cls/predictions/output_bias", "bert/pooler/dense/bias"])
def test_a_partly_stored_head_is_refused(tmp_path, monkeypatch, tensor):
    entries = google_reader._read_index(GOOGLES / "bert_model.ckpt")
    del entries[tensor]  # only TensorFlow can write such an index
    monkeypatch.setattr(google_reader, "_read_index", lambda prefix: entries)
    with pytest.raises(InputError, match=r"lacks (cls\.predictions|bert\.pooler\.dense)\.bias"):
        bertsmith.convert(GOOGLES, tmp_path / "out")


def test_convert_replaces_only_an_earlier_conversion(tmp_path, google):
    with pytest.raises(InputError, match="did not write"):
        bertsmith.convert(google, google)
    bertsmith.convert(google, tmp_path / "out")
    bertsmith.convert(google, tmp_path / "out")
    with pytest.raises(InputError, match="convert"):
        bertsmith.pretrain(texts=story(9), output=tmp_path / "out", model=tmp_path / "out", steps=1)
    bertsmith.pretrain(texts=["the owl hunts mice."] * 9, output=tmp_path / "more", model=tmp_path / "out", steps=1)
    with pytest.raises(InputError, match="holds a model"):
        bertsmith.convert(google, tmp_path / "more")
    with pytest.raises(InputError, match="needs no conversion"):
        bertsmith.convert(tmp_path / "more", tmp_path / "again")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """BERT-pytorch's network, its vocabulary, and that vocabulary's file."""
    vocabulary = package("bert_pytorch.dataset").WordVocab([text.split() for text in story(20)])
    path = tmp_path_factory.mktemp("original") / "vocab.small"
    vocabulary.save_vocab(path)
    torch.manual_seed(0)
    network = package("bert_pytorch").BERT(len(vocabulary), hidden=16, n_layers=2, attn_heads=4).eval()
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.3)
    return network, vocabulary, path


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("with_heads", [True, False])
def test_bert_pytorchs_checkpoint_gives_its_vectors(tmp_path, monkeypatch, original, zipped, with_heads):
    network, vocabulary, vocab = original
    saved = package("bert_pytorch.model").BERTLM(network, len(vocabulary)) if with_heads else network
    torch.save(saved, tmp_path / "bert.model.ep0", _use_new_zipfile_serialization=zipped)
    with monkeypatch.context() as patch:
        patch.delattr(torch, "load")
        for name in [name for name in sys.modules if name.startswith("bert_pytorch")]:
            patch.setitem(sys.modules, name, None)
        result = bertsmith.convert(tmp_path / "bert.model.ep0", tmp_path / "out", vocab=vocab)
    assert (result["architecture"], result["skipped_tensors"]) == ("bert-pytorch", 4 * with_heads)

    text, pair = vocabulary.itos[5:9], [*vocabulary.itos[9:11], "never-seen"]
    first = [vocabulary.sos_index, *vocabulary.to_seq(text), vocabulary.eos_index]
    second = [*vocabulary.to_seq(pair), vocabulary.eos_index]
    model = bertsmith.load(tmp_path / "out", precision="fp32")
    for ours, ids, segments in (
        (" ".join(text), first, [1] * 6),
        ({"text": " ".join(text), "pair": " ".join(pair)}, first + second, [1] * 6 + [2] * 4),
    ):
        expected = network(torch.tensor([ids]), torch.tensor([segments]))[0].mean(0).detach()
        np.testing.assert_allclose(model.embed(ours), expected, atol=1e-5)


def test_a_bert_pytorch_model_fine_tunes_with_frozen_sinusoids_and_exports(tmp_path, original):
    network, _, vocab = original
    torch.save(network, tmp_path / "bert.model.ep0")
    bertsmith.convert(tmp_path / "bert.model", tmp_path / "start", vocab=vocab)
    options = QUICK | {"model": tmp_path / "start", "epochs": 12, "lr": 3e-3}
    model = bertsmith.finetune(rows=rows_for("classify", 200), output=tmp_path / "tuned", **options)
    assert model.run["metrics"]["accuracy"] > model.run["baseline"]["metrics"]["accuracy"] + 0.1
    positions = load_file(tmp_path / "tuned/model.safetensors")["bert.embeddings.position_embeddings.weight"]
    assert torch.equal(positions, network.embedding.position.pe[0])
    assert model.export(tmp_path / "onnx")["difference"] < 1e-4


def test_an_unusable_bert_pytorch_checkpoint_is_explained(tmp_path, original):
    network, _, vocab = original
    path = tmp_path / "bert.model.ep0"
    torch.save(network, path)
    with pytest.raises(InputError, match="vocab="):
        bertsmith.convert(path, tmp_path / "out")
    with pytest.raises(InputError, match="12 tokens"):
        bertsmith.convert(path, tmp_path / "out", vocab=GOOGLES / "vocab.txt")
    for zipped in (True, False):
        torch.save(network, path, _use_new_zipfile_serialization=zipped)
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(InputError, match="cut short"):
            bertsmith.convert(path, tmp_path / "out", vocab=vocab)
        torch.save(network.state_dict(), path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(InputError, match="state dict"):
            bertsmith.convert(path, tmp_path / "out", vocab=vocab)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_from_the_file_runs(tmp_path, original, monkeypatch):
    network, _, vocab = original
    monkeypatch.setattr(network, "extra", MakesAFolder(tmp_path / "ran"), raising=False)
    torch.save(network, tmp_path / "bert.model.ep0")
    bertsmith.convert(tmp_path / "bert.model.ep0", tmp_path / "out", vocab=vocab)
    assert not (tmp_path / "ran").exists()


def test_a_module_that_contains_itself_or_a_huge_memo_index_is_refused(tmp_path):
    module = torch.nn.Module()
    module._modules |= {"a": module, "b": module}
    torch.save(module, tmp_path / "loop")
    write(tmp_path / "memo", pickle.PROTO + b"\x02N" + pickle.LONG_BINPUT + struct.pack("<I", 2**32 - 1) + b".")
    for name in ("loop", "memo"):
        with pytest.raises(InputError, match="damaged"):
            read_saved_module(tmp_path / name)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@given(place=st.floats(0, 0.99), byte=st.integers(0, 255), zipped=st.booleans())
def test_a_changed_byte_gives_tensors_or_a_message(tmp_path, place, byte, zipped):
    torch.save(torch.nn.Linear(2, 2), path := tmp_path / "module", _use_new_zipfile_serialization=zipped)
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] = byte
    path.write_bytes(content)
    try:
        _, tensors = read_saved_module(path)
        assert all(tensor.clone().numel() <= 4 for tensor in tensors.values())
    except InputError as error:
        assert "damaged" in str(error)
