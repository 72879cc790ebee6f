"""Pre-training on a user's own domain: sentence order, dictionaries, added words, and the loss before."""

import json
import shutil

import pytest
import torch
import transformers

import bertsmith
from bertsmith import InputError
from support.commands import call
from support.oracle import open_ours
from support.samples import SPECK, story, write
from support.training import interrupted_after

GENTLE = {"max_length": 32, "steps": 2, "lr": 1e-20, "precision": "fp32"}
# The model has none of these words. `hencow` is too rare to add.
NEW_WORDS = ["catdog " * 30 + "catdogowlbee " * 20 + "owlhen " * 6 + "hencow " * 4 + "the barn"]


def test_sentence_order_is_learned_and_remembered(tmp_path, monkeypatch):
    options = SPECK | {"hidden": 64, "max_length": 12, "steps": 300, "lr": 2e-3}
    pairs = [("who drinks milk", "the cat does")] * 100
    model = bertsmith.pretrain(texts=pairs, output=tmp_path / "a", objective="mlm+sop", **options)
    assert model.predict({"text": "who drinks milk", "pair": "the cat does"})["label"] == "next"
    assert model.predict({"text": "the cat does", "pair": "who drinks milk"})["label"] == "random"
    later = bertsmith.pretrain(texts=pairs, output=tmp_path / "b", model=tmp_path / "a", objective="mlm", **GENTLE)
    monkeypatch.setenv("BERTSMITH_CACHE", str(tmp_path / "cache"))  # which does not know that it trained on them
    # Equal pairs have no random negative, so only swapping gives a figure.
    assert later.evaluate(texts=pairs[1:])["metrics"]["nsp_accuracy"] == 1


def test_an_option_that_a_later_release_adds_does_not_make_it_another_run(tmp_path, caplog):
    run = bertsmith.pretrain(texts=story(3), output=tmp_path, steps=1, **SPECK).run
    record = json.loads((tmp_path / "bertsmith.json").read_text("utf-8"))
    del record["options"]["masking"], record["options"]["add_words"]
    del record["hashes"]["dictionary"]
    write(tmp_path / "bertsmith.json", json.dumps(record))
    assert bertsmith.pretrain(texts=story(3), output=tmp_path, steps=1, **SPECK).run == run
    assert "overwrite=" in caplog.text


def test_a_dictionary_turns_whole_words_on_and_a_change_to_it_is_named(tmp_path, caplog):
    options = SPECK | {"texts": story(3), "output": tmp_path / "out", "steps": 1}
    bertsmith.pretrain(dictionary=write(tmp_path / "terms.txt", "drinks milk"), **options)
    assert "30% whole-word masking" in caplog.text
    with pytest.raises(InputError, match=r"dictionary.*changed"):
        bertsmith.pretrain(dictionary=write(tmp_path / "terms.txt", "lays eggs"), **options)


def test_the_loss_before_is_the_starting_models_own_and_a_worse_model_is_not_saved(trained, tmp_path):
    options = GENTLE | {"lr": 0.5}
    valid = write(tmp_path / "new.txt", "\n\n".join(story(20, seed=1)).replace("in the", "the in"))
    run = bertsmith.pretrain(texts=story(9), output=tmp_path / "out", model=trained, valid=valid, **options).run
    expected = bertsmith.load(trained, precision="fp32").evaluate(valid)["metrics"]
    assert {name: run["metrics_before"][name] for name in expected} == pytest.approx(expected)
    assert run["kept_start"] and run["metrics"] == pytest.approx(run["metrics_before"])
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()


def test_added_words_save_the_most_tokens_and_start_from_the_mean_of_their_pieces(trained, tmp_path, caplog):
    model = bertsmith.pretrain(texts=NEW_WORDS, output=tmp_path, model=trained, add_words=9, **GENTLE)
    old, new = open_ours(trained), open_ours(tmp_path)
    size = len(old.tokenizer)
    assert new.tokenizer.vocabulary.lines == (*old.tokenizer.vocabulary.lines, "catdogowlbee", "catdog", "owlhen")
    assert "only 3" in caplog.text
    for name in ("bert.embeddings.tokens", "masked_word.bias"):
        before, after = (each.network.get_parameter(name) for each in (old, new))
        torch.testing.assert_close(after[:size], before)
        torch.testing.assert_close(after[size + 1], before[old.tokenizer.encode("catdog")[1:-1]].mean(0))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs("A Catdog, owlhens.")["input_ids"] == model.tokenizer.encode("A Catdog, owlhens.")
    assert len(transformers.BertForPreTraining.from_pretrained(tmp_path).cls.predictions.bias) == size + 3


def test_words_are_added_once_across_a_resume(trained, tmp_path):
    def adapt(name):
        options = GENTLE | {"lr": 0.01, "valid": write(tmp_path / "new.txt", "catdog " * 20)}
        run = bertsmith.pretrain(texts=NEW_WORDS, output=tmp_path / name, model=trained, add_words=1, **options).run
        return run["metrics_before"], (tmp_path / name / "model.safetensors").read_bytes()

    with interrupted_after(1):
        adapt("stopped")
    assert adapt("stopped") == adapt("whole")


def test_tokens_that_were_added_elsewhere_keep_their_ids(trained, tmp_path):
    start = shutil.copytree(trained, tmp_path / "start")
    tokenizer, network = (
        kind.from_pretrained(start) for kind in (transformers.AutoTokenizer, transformers.BertForPreTraining)
    )
    tokenizer.add_tokens(["<url>"])
    network.resize_token_embeddings(len(tokenizer) + 5, mean_resizing=False)
    for part in (tokenizer, network):
        part.save_pretrained(start)
    model = bertsmith.pretrain(texts=NEW_WORDS, output=tmp_path / "out", model=start, add_words=1, **GENTLE)
    assert model.tokenizer.encode("<url> catdogowlbee")[1:-1] == [len(tokenizer) - 1, len(tokenizer)]


def test_prepare_only_fills_the_cache_and_leaves_the_output_alone(cache, tmp_path, caplog):
    text = write(tmp_path / "story.txt", "\n\n".join(story(3)))
    size = call("pretrain", text, "-o", tmp_path / "out", "--prepare-only", "--json").json
    assert (size["documents"], size["sentences"]) == (3, 24) and not (tmp_path / "out").exists()
    bertsmith.pretrain(text, tmp_path / "out", steps=1, **SPECK)
    assert caplog.text.count("Tokenizing") == caplog.text.count("Learning a vocabulary") == 1
