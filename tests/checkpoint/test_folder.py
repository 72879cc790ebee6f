import json
import os
import pickle
import shutil
import socket

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bertsmith
from bertsmith import InputError
from support.folders import edit_json
from support.oracle import TOKENS, assert_same_logits, open_ours, random_batch, random_reference, save_reference
from support.outside import hub
from support.samples import write
from support.tasks import QUICK, rows_for

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def reference():
    return random_reference()


@pytest.fixture
def folder(tmp_path, reference):
    return save_reference(reference, tmp_path / "my-roberta")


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
    with pytest.raises(InputError, match=r"bert.encoder.layer.1.attention.self.key.bias"):
        bertsmith.load(folder)


def test_a_missing_head_is_refused_for_prediction(tmp_path):
    encoder = bertsmith.load(save_reference(random_reference(transformers.BertModel), tmp_path / "encoder"))
    assert encoder.embed("the cat").shape == (32,)
    for use in (lambda: encoder.predict("the [MASK]"), lambda: encoder.evaluate(texts=["the cat"])):
        with pytest.raises(InputError, match="no trained masked-word head"):
            use()
    words_only = bertsmith.load(save_reference(random_reference(transformers.BertForMaskedLM), tmp_path / "mlm"))
    assert len(words_only.predict("the [MASK]")["masks"]) == 1
    with pytest.raises(InputError, match="no trained next-sentence head"):
        words_only.predict({"text": "the cat", "pair": "the dog"})


def test_an_untied_decoder_is_left_out_with_a_warning(tmp_path, caplog):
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


def finetune_from(folder, output):
    return bertsmith.finetune(rows_for("tag", 20), output, model=folder, steps=1, **QUICK)


def adding(*names):
    return lambda weights: weights | {name: torch.ones(3, 3) for name in names}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (transformers.BertForTokenClassification, "crf.transitions"),
        (transformers.BertForSequenceClassification, "lstm.weight_ih_l0"),
        (transformers.BertModel, "linear.weight"),
        (transformers.BertModel, "classifier.weight"),
    ],
)
def test_a_head_that_we_cannot_run_is_refused_and_its_encoder_can_be_trained(tmp_path, kind, name):
    folder = save_reference(random_reference(kind), tmp_path / "start")
    edit_weights(folder, adding(name))
    with pytest.raises(InputError, match=name):
        bertsmith.load(folder)
    assert "entities" in finetune_from(folder, tmp_path / "tuned").predict("the cat")


@pytest.mark.parametrize(
    "name",
    [
        "bert.encoder.layer.0.attention.self.query.lora_A.default.weight",
        "encoder.layer.1.output.adapters.mine.adapter_up.weight",
        "bert.embeddings.glyph_embeddings.weight",
    ],
)
def test_an_unknown_part_of_the_encoder_is_refused_for_every_use(folder, name, tmp_path):
    edit_weights(folder, adding(name))
    with pytest.raises(InputError, match=name):
        bertsmith.load(folder)
    with pytest.raises(InputError, match=name):
        finetune_from(folder, tmp_path / "tuned")


def test_tensors_that_change_no_prediction_are_ignored(tmp_path):
    folder = save_reference(random_reference(transformers.BertForTokenClassification), tmp_path)
    expected = bertsmith.load(folder).predict("the cat")
    harmless = ("bert.embeddings.position_ids", "cls.predictions.decoder.weight_g", "loss_fct.weight")
    edit_weights(folder, adding(*harmless))
    assert bertsmith.load(folder).predict("the cat") == expected


def test_an_adapter_beside_its_base_is_refused(folder, tmp_path):
    write(folder / "adapter_config.json", '{"peft_type": "LORA", "r": 2}')
    with pytest.raises(InputError, match=r"adapter_config\.json.*merge_and_unload"):
        finetune_from(folder, tmp_path / "tuned")


def with_rows(folder, tokens, rows, spare=None):
    """A vocabulary of `tokens` tokens, and a table of `rows` rows."""
    reference = random_reference(transformers.BertModel, vocab_size=rows)
    if spare:
        spare(reference.embeddings.word_embeddings.weight.data[tokens:])
    return save_reference(reference, folder, (*TOKENS, *(f"word{n}" for n in range(tokens - len(TOKENS)))))


@pytest.mark.parametrize(("tokens", "rows"), [(4_585, 30_522), (30_400, 30_522), (20_000, 32_768), (100, 150)])
def test_a_vocabulary_that_is_cut_short_is_refused(tmp_path, tokens, rows):
    with pytest.raises(InputError, match=f"{rows:,} .* {tokens:,} tokens"):
        bertsmith.load(with_rows(tmp_path, tokens, rows))


@pytest.mark.parametrize(("tokens", "rows"), [(30_522, 30_528), (30_522, 30_720), (17_964, 18_000), (130, 256)])
def test_padded_embeddings_are_not_mistaken_for_a_truncated_vocabulary(tmp_path, tokens, rows):
    assert len(bertsmith.load(with_rows(tmp_path, tokens, rows)).tokenizer) == tokens


def test_many_spare_rows_load_if_they_were_never_trained(tmp_path):
    assert len(bertsmith.load(with_rows(tmp_path, 500, 1_001, lambda rows: rows.mul_(0.2))).tokenizer) == 500


def test_googles_unused_rows_count_as_spare_and_its_last_rows_do_not(tmp_path):
    name = hub("google/bert_uncased_L-2_H-128_A-2")
    reference = transformers.BertModel.from_pretrained(name)
    tokens = bertsmith.Tokenizer.load(name).vocabulary.tokens
    with pytest.raises(InputError, match="cut short"):
        bertsmith.load(save_reference(reference, tmp_path, tokens[:-200]))
    order = sorted(range(len(tokens)), key=lambda index: tokens[index].startswith("[unused"))
    table = reference.embeddings.word_embeddings.weight
    table.data = table.data[order]
    used = [token for token in tokens if not token.startswith("[unused")]
    assert len(bertsmith.load(save_reference(reference, tmp_path, used)).tokenizer) == 30_522 - 994


def test_an_added_token_after_a_truncated_vocabulary_is_refused(tmp_path):
    folder = with_rows(tmp_path, 200, 201)
    write(folder / "added_tokens.json", '{"covid": 200}')
    assert bertsmith.load(folder).tokenizer.encode("covid")[1] == 200
    with_rows(tmp_path, 198, 201)
    with pytest.raises(InputError, match=r"'covid' .* 200.* 198"):
        bertsmith.load(folder)


def test_a_vocab_txt_that_is_cut_beside_a_whole_tokenizer_json_is_named(trained, tmp_path):
    path = shutil.copytree(trained, tmp_path / "copy") / "vocab.txt"
    write(path, "\n".join(path.read_text("utf-8").split("\n")[:-4]))
    with pytest.raises(InputError, match="3 tokens"):
        bertsmith.load(path.parent)
    path.unlink()
    assert bertsmith.load(path.parent).tokenizer.vocab == bertsmith.load(trained).tokenizer.vocab


def test_too_few_embedding_rows(tmp_path, reference):
    with pytest.raises(InputError, match=f"{len(TOKENS) + 1} tokens .* {len(TOKENS)} "):
        bertsmith.load(save_reference(reference, tmp_path, (*TOKENS, "extra")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "albert"}, "albert.* bert, .*modernbert"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type .*'relative_key'"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "custom-code"),
        ({"num_hidden_layers": 1}, "more layers .* 1 "),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"hidden_size": 10**9}, "hidden_size"),
        ({"hidden_size": 64}, r"32\].*64\]"),
    ],
)
def test_an_unsupported_config_is_refused(folder, changes, message):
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
    with pytest.raises(InputError, match=r"pooler.dense.bias .*NaN"):
        bertsmith.load(folder)


def test_a_pickle_cannot_run_code(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (folder / WEIGHTS).unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin"):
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
    with pytest.raises(InputError, match="format 99"):
        bertsmith.load(tmp_path / "copy")


def test_a_models_files_are_found_after_the_working_directory_changes(tuned, tmp_path, monkeypatch):
    folder = shutil.copytree(tuned("similarity"), tmp_path / "model")
    expected = bertsmith.load(folder, precision="fp32").embed("the owl")
    monkeypatch.chdir(tmp_path)
    model = bertsmith.load("model", precision="fp32")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(model.embed("the owl"), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed("the owl"), expected)
