import json
import os
import shutil
import socket

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bertsmith
from bertsmith import InputError
from support.oracle import TOKENS, assert_same_logits, open_ours, random_batch, random_reference, save_reference
from support.samples import write

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def reference():
    return random_reference()


@pytest.fixture
def folder(tmp_path, reference):
    return save_reference(reference, tmp_path / "my-roberta")


def edit_json(path, **changes):
    write(path, json.dumps(json.loads(path.read_text("utf-8")) | changes))


def edit_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(weights), folder / WEIGHTS)


def without(*marks):
    return lambda weights: {name: t for name, t in weights.items() if not any(mark in name for mark in marks)}


def as_gamma_and_beta(folder, _):
    def old(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    edit_weights(folder, lambda weights: {old(name): tensor for name, tensor in weights.items()})


def without_the_prefix(folder, _):
    edit_weights(folder, lambda weights: {name.removeprefix("bert."): t for name, t in weights.items()})


def with_only_the_decoder(folder, reference):
    everything = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    save_file(without("word_embeddings", "predictions.bias")(everything), folder / WEIGHTS)


def as_a_pickle(folder, reference):
    (folder / WEIGHTS).unlink()
    torch.save(reference.state_dict(), folder / "pytorch_model.bin")


def in_shards(folder, reference):
    (folder / WEIGHTS).unlink()
    reference.save_pretrained(folder, max_shard_size="30KB")
    assert len(list(folder.glob("*.safetensors"))) > 2


def with_googles_config(folder, _):
    config = json.loads((folder / "config.json").read_text("utf-8"))
    (folder / "config.json").unlink()
    del config["model_type"], config["architectures"], config["layer_norm_eps"], config["pad_token_id"]
    write(folder / "bert_config.json", json.dumps(config))


@pytest.mark.parametrize(
    "rewrite",
    [as_gamma_and_beta, without_the_prefix, with_only_the_decoder, as_a_pickle, in_shards, with_googles_config],
)
def test_every_layout_gives_equal_logits(folder, reference, rewrite):
    rewrite(folder, reference)
    ours = open_ours(folder)
    assert ours.heads == {"masked_word", "next_sentence"}
    assert_same_logits(ours, reference, random_batch([5, 11]), 1e-5)


def test_a_missing_encoder_tensor_is_named(folder):
    edit_weights(folder, without("layer.1.attention.self.key.bias"))
    with pytest.raises(InputError, match=r"lacks the tensor bert.encoder.layer.1.attention.self.key.bias"):
        bertsmith.load(folder)


def test_a_missing_head_never_answers(tmp_path):
    encoder = bertsmith.load(save_reference(random_reference(transformers.BertModel), tmp_path / "encoder"))
    assert encoder.embed("the cat").shape == (32,)
    for use in (lambda: encoder.predict("the [MASK]"), lambda: encoder.evaluate(texts=["the cat"])):
        with pytest.raises(InputError, match="no trained masked-word head"):
            use()
    words_only = bertsmith.load(save_reference(random_reference(transformers.BertForMaskedLM), tmp_path / "mlm"))
    assert len(words_only.predict("the [MASK]")["masks"]) == 1
    with pytest.raises(InputError, match="no trained next-sentence head"):
        words_only.predict({"text": "the cat", "pair": "the dog"})


def test_an_untied_decoder_is_not_passed_off_as_tied(tmp_path, caplog):
    model = bertsmith.load(save_reference(random_reference(tie_word_embeddings=False), tmp_path))
    assert "not tied" in caplog.text
    with pytest.raises(InputError, match="no trained masked-word head"):
        model.predict("[MASK]")


def test_spare_embedding_rows_load_and_are_never_predicted(tmp_path):
    reference = random_reference(vocab_size=len(TOKENS) + 8)
    reference.cls.predictions.bias.data[len(TOKENS) :] = 50
    model = bertsmith.load(save_reference(reference, tmp_path))
    (guesses,) = model.predict("the [MASK]")["masks"]
    assert guesses[0]["score"] > 1 / len(TOKENS)
    assert model.evaluate(texts=["the cat drinks milk"])["metrics"]["mlm_loss"] < 10


def test_too_few_embedding_rows(tmp_path, reference):
    with pytest.raises(InputError, match=f"{len(TOKENS) + 1} tokens .* only {len(TOKENS)} embedding rows"):
        bertsmith.load(save_reference(reference, tmp_path, (*TOKENS, "extra")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "albert"}, "architecture albert. bertsmith runs bert, .*modernbert"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "custom-code"),
        ({"hidden_size": 10**9}, "hidden_size must be"),
        ({"hidden_size": 64}, "the config calls for"),
    ],
)
def test_a_config_that_we_cannot_honour(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        bertsmith.load(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"), ("half a file", "damaged")],
)
def test_something_else_in_place_of_the_weights(folder, content, message):
    write(folder / WEIGHTS, content)
    with pytest.raises(InputError, match=message):
        bertsmith.load(folder)


def test_weights_that_are_not_finite_are_not_served(folder):
    edit_weights(folder, lambda weights: weights | {"bert.pooler.dense.bias": torch.full((32,), torch.nan)})
    with pytest.raises(InputError, match=r"pooler.dense.bias holds NaN"):
        bertsmith.load(folder)


def test_a_pickle_cannot_run_code(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / WEIGHTS).unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds more than tensors"):
        bertsmith.load(folder)
    assert not (tmp_path / "ran").exists()


def test_local_paths_never_reach_for_the_network(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "socket", lambda *_, **__: pytest.fail("opened a socket"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("looked up a host"))
    monkeypatch.chdir(tmp_path)
    assert bertsmith.load("my-roberta").info()["layers"] == 2
    for mistyped in ("./my-robreta", str(tmp_path / "my-robreta"), tmp_path / "nothing"):
        with pytest.raises(InputError, match="There is no folder"):
            bertsmith.load(mistyped)


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path):
    edit_json(shutil.copytree(trained, tmp_path / "copy") / "bertsmith.json", format_version=99)
    with pytest.raises(InputError, match="newer bertsmith"):
        bertsmith.load(tmp_path / "copy")
