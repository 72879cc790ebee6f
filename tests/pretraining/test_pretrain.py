import json
import math
import re
import shutil
import sys
from random import Random

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertsmith
from bertsmith import InputError
from bertsmith.checkpoint.folder import write_model
from bertsmith.runtime.hardware import Hardware
from support.commands import spawn
from support.oracle import assert_same_logits, open_ours, random_batch, random_reference, save_reference
from support.samples import HABITS, SPECK, WORDS, story, tokenizer_of, write
from support.training import interrupted_after


def train(output, texts=None, **options):
    return bertsmith.pretrain(texts=texts or story(4), output=output, **SPECK | {"steps": 2} | options)


def adapt(model, output, **options):
    return train(output, model=model, layers=None, hidden=None, heads=None, **options)


def best(model, text):
    return model.predict(text)["masks"][0][0]["token"]


def tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def test_a_model_learns_context_and_beats_the_unigram_loss(trained):
    model = bertsmith.load(trained)
    for animal, (verb, food) in HABITS.items():
        assert best(model, f"The {animal} {verb} [MASK] in the barn.") == food
    assert model.run["metrics"]["mlm_loss"] < model.run["metrics"]["unigram_loss"] - 1.5


def test_the_folder_is_a_standard_one(trained):
    assert {path.name for path in trained.iterdir()} == {
        *("config.json", "model.safetensors", "vocab.txt", "tokenizer.json", "tokenizer_config.json"),
        *("bertsmith.json", "README.md", "metrics.jsonl", "report.html", "tensorboard"),
    }
    assert_same_logits(
        open_ours(trained),
        transformers.AutoModelForPreTraining.from_pretrained(trained),
        random_batch([9, 32]),
        1e-4,
    )
    text = "The Cat drinks [MASK] in the barn."
    expected = transformers.pipeline("fill-mask", model=str(trained), device="cpu")(text)[0]
    got = bertsmith.load(trained, precision="fp32").predict(text)["masks"][0][0]
    assert (got["token"], got["score"]) == (expected["token_str"], pytest.approx(expected["score"], abs=1e-5))


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_tiny_model_memorises_32_sentences(tmp_path, recipe):
    random = Random(0)
    sentences = [random.sample(WORDS[:-1], 7) for _ in range(32)]
    texts = [" ".join(words) for words in sentences]
    model = train(tmp_path, texts, recipe=recipe, layers=2, hidden=64, batch_tokens=512, steps=900, lr=3e-3)
    right = [best(model, " ".join([*words[:3], "[MASK]", *words[4:]])) == words[3] for words in sentences]
    assert sum(right) >= 31


def test_the_verdict_warns_of_a_run_that_learned_nothing(tmp_path, caplog):
    assert "word frequency" in train(tmp_path, story(40), valid=0.2).run["verdict"]
    assert re.search("warm-?up.* 20 steps", caplog.text)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    "texts", [["hi"], ["One line.", "Two lines.\nThree lines."], [("Why?", "Because.")]], ids=str
)
def test_the_smallest_corpora_train(tmp_path, monkeypatch, texts, precision):
    monkeypatch.setattr("bertsmith.pretraining.evaluate._MIN_SCORED_TOKENS", 256)
    run = train(tmp_path, texts, batch_tokens=1, steps=5, precision=precision).run
    assert run["steps"] == 5 and run["tokens"] >= 15
    assert run["metrics"] == {}  # nothing could be held out
    assert math.isfinite(bertsmith.load(tmp_path).evaluate(texts=[f"{texts[0]} {texts[0]}"])["metrics"]["mlm_loss"])


def test_a_vocabulary_in_an_odd_order_trains_as_well(tmp_path):
    vocab = write(
        tmp_path / "v.txt", "\n".join([*WORDS[:3], "[PAD]", "[SEP]", *WORDS[3:], "[UNK]", "[CLS]", "[MASK]"])
    )
    model = train(tmp_path / "model", story(40), vocab=vocab, hidden=64, steps=250, lr=3e-3)
    assert model.tokenizer.vocab["cat"] == 0
    assert best(model, "The [MASK] drinks milk in the barn.") == "cat"
    assert transformers.AutoConfig.from_pretrained(tmp_path / "model").pad_token_id == 3


def test_one_sentence_documents_train_mlm_without_nsp(tmp_path, caplog):
    model = train(tmp_path, ["The cat drinks milk.", "The dog buries bones."])
    assert "single sentence" in caplog.text
    assert "nsp_accuracy" not in model.run["metrics"]
    with pytest.raises(InputError, match="next-sentence head"):
        model.predict({"text": "The cat.", "pair": "The dog."})


def test_trimmed_tokens_are_counted(tmp_path, caplog):
    train(tmp_path, [("cat " * 40, "dog")], steps=3)
    assert " 36 tokens" in caplog.text


def test_untrained_positions_do_not_affect_a_prediction(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    model = open_ours(folder)
    with torch.no_grad():
        model.network.bert.embeddings.positions[32:] = 9 * torch.rand(480, 64)
    write_model(folder, model)
    text = story(1)[0] + " The [MASK]."
    assert bertsmith.load(folder).predict(text) == bertsmith.load(trained).predict(text)
    assert transformers.AutoTokenizer.from_pretrained(trained).model_max_length <= 32


def test_sinusoids_stay_fixed_also_when_training_continues(tmp_path):
    train(tmp_path / "a", positions="sinusoidal", lr=0.1)
    adapt(tmp_path / "a", tmp_path / "b", lr=0.1)
    table = tensors(tmp_path / "b")["bert.embeddings.position_embeddings.weight"]
    assert (4 * table[3, :2]).tolist() == pytest.approx([math.sin(3), math.cos(3)])


def test_the_pooler_and_the_next_sentence_head_survive_training_on_words_alone(tmp_path):
    start = save_reference(random_reference(), tmp_path / "start")
    model = adapt(start, tmp_path / "out", objective="mlm", lr=0.01)
    before, after = tensors(start), tensors(tmp_path / "out")
    unchanged = {name for name in after if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in after if "pooler" in name or "seq_relationship" in name}
    assert model.predict({"text": "the cat", "pair": "the dog"})["label"] in ("next", "random")


def test_heads_that_the_starting_model_lacks_are_warned_of(tmp_path, caplog):
    adapt(save_reference(random_reference(transformers.BertModel), tmp_path / "start"), tmp_path / "out")
    assert re.search("start .*masked-(word|LM) head", caplog.text)
    assert re.search("start .*next-sentence head", caplog.text)


def test_a_run_can_overwrite_its_starting_model(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "模型 (1)")
    loaded = bertsmith.load(folder)
    before = loaded.embed("the cat")
    model = adapt(folder, folder, overwrite=True)
    assert model.run["steps"] == 2
    assert best(model, "The cat drinks [MASK] in the barn.") == "milk"
    assert (loaded.embed("the cat") == before).all()


def test_a_script_needs_no_main_guard_under_spawn(tmp_path):
    script = "import multiprocessing, bertsmith\nmultiprocessing.set_start_method('spawn')\n"
    script += f"print(bertsmith.pretrain(texts={story(2)!r}, output='模型 (1)', steps=2, **{SPECK!r}).run['steps'])"
    assert spawn(write(tmp_path / "script.py", script), program=[sys.executable], cwd=tmp_path).json == 2


def test_the_same_command_on_a_finished_run_gives_its_result(tmp_path, caplog):
    assert train(tmp_path).run == train(tmp_path).run
    assert caplog.text.count("Training on") == 1
    assert "overwrite=" in caplog.text


def test_a_run_may_resume_in_another_precision_but_does_not_pass_for_one(tmp_path, caplog):
    with interrupted_after(1):
        train(tmp_path, precision="bf16")
    train(tmp_path, precision="fp32")
    assert "has trained in bf16, and goes on in fp32" in caplog.text
    assert "earlier in bf16" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match=r"precision= was bf16 and fp32 and is now fp32"):
        train(tmp_path, precision="fp32")
    assert train(tmp_path, precision="auto").run["steps"] == 2


def test_a_change_is_named_and_overwrite_accepts_it(tmp_path):
    train(tmp_path)
    with pytest.raises(InputError, match=r"steps=.*\b2\b.*\b3\b.*data.*overwrite="):
        train(tmp_path, [text.replace("cat", "cot") for text in story(4)], steps=3)
    assert train(tmp_path, steps=3, overwrite=True).run["steps"] == 3


def test_only_a_new_fast_model_with_a_large_vocabulary_samples_its_softmax(tmp_path):
    def draws(name):
        return json.loads((tmp_path / name / "bertsmith.json").read_text("utf-8"))["settings"]["softmax_draws"]

    large = tokenizer_of(*WORDS, *(f"w{number}" for number in range(8192 - len(tokenizer_of(*WORDS)))))
    train(tmp_path / "large", vocab=large)
    train(tmp_path / "paper", vocab=large, recipe="paper")
    train(tmp_path / "small")
    adapt(tmp_path / "large", tmp_path / "adapted")
    assert [draws(name) for name in ("large", "paper", "small", "adapted")] == [1536, 0, 0, 0]


def test_the_paper_recipe_is_stored_as_the_paper_gives_it(tmp_path):
    train(tmp_path, recipe="paper")
    settings = json.loads((tmp_path / "bertsmith.json").read_text("utf-8"))["settings"]
    assert (settings["mask_rate"], settings["short_share"], settings["dropout"]) == (0.15, 0.1, True)
    assert (settings["schedule"]["lr"], settings["schedule"]["beta2"]) == (1e-4, 0.999)
    assert settings["next_sentence_weight"] == 1
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert config.hidden_dropout_prob == config.attention_probs_dropout_prob == 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 30, "heads": 4}, "30.*4 heads"),
        ({"preset": "huge"}, "preset=.*tiny"),
        ({"recipe": "slow"}, "recipe="),
        ({"max_length": 2}, "max_length="),
        ({"masking": "span"}, "masking="),
        ({"masking": "token", "dictionary": "any"}, "dictionary=.*masking=.token"),
        ({"dictionary": "missing.txt"}, "missing.txt"),
        ({"add_words": 10}, "add_words=.*model="),
        ({"lr": 0}, "lr="),
        ({"model": "any"}, "model=.*layers="),
        ({"layers": 128, "hidden": 8192}, "10,000,000,000"),
        ({"layers": 24, "hidden": 2048}, "cpu .*8.0.*preset="),
    ],
    ids=str,
)
def test_a_bad_option_stops_before_the_long_work(tmp_path, caplog, monkeypatch, options, message):
    monkeypatch.setattr(Hardware, "memory", 8 * 2**30)
    with pytest.raises(InputError, match=message):
        train(tmp_path / "model", **options)
    assert not caplog.text


def test_valid_files_inside_the_corpus_are_not_trained_on(tmp_path, caplog):
    write(tmp_path / "data" / "a.txt", "\n\n".join(story(4)))
    valid = write(tmp_path / "data" / "b.txt", story(1)[0] + " The fjord.")
    model = bertsmith.pretrain(tmp_path / "data", tmp_path / "model", valid=valid, steps=2, **SPECK)
    assert re.search(r"\b1 file.*valid=", caplog.text)
    assert " 4 documents" in caplog.text
    assert not any("j" in token for token in model.tokenizer.vocab)


def test_a_dict_of_columns_is_not_taken_for_texts(trained, tmp_path):
    texts = {"text": ["The cat.", "The dog."]}
    with pytest.raises(InputError, match="string"):
        train(tmp_path, texts)
    with pytest.raises(InputError, match="string"):
        bertsmith.load(trained).embed(texts)


def test_saving_with_transformers_keeps_the_trained_length(trained, tmp_path):
    transformers.AutoModelForPreTraining.from_pretrained(trained).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(trained).save_pretrained(tmp_path)
    assert bertsmith.load(tmp_path).info()["max_length"] == bertsmith.load(trained).info()["max_length"] <= 32


def test_any_width_gets_heads_that_divide_it(tmp_path):
    assert train(tmp_path, hidden=200, heads=None).info()["heads"] == 2


def test_what_is_neither_a_model_nor_its_name_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"folder.*name"):
        adapt(object(), tmp_path)
