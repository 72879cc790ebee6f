import re
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import bertsmith
from bertsmith.nn.config import PRESETS, preset_config
from bertsmith.options import PretrainOptions
from bertsmith.pretraining import recipes
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.training.budget import Budget
from support.samples import SPECIALS, numbered_tokenizer, story

LAPTOP, H100 = 1e11, 7e14


def choose(corpus_tokens, vocab_size=8192, **options):
    """The shape and the settings for a corpus of which only the size is known."""
    corpus = SimpleNamespace(tokens=range(int(corpus_tokens)), has_pairs=True)
    text = SimpleNamespace(tokens=corpus_tokens, corpus=corpus)
    tokenizer = numbered_tokenizer(vocab_size - len(SPECIALS))
    return recipes.choose(PretrainOptions(**options), CPU, tokenizer, text, None)


@pytest.mark.parametrize(
    ("speed", "gigabytes", "corpus_tokens", "budget", "preset"),
    [
        (LAPTOP, 64, 1e7, {"time": 60}, "tiny"),
        (LAPTOP, 64, 1e7, {"time": 3600}, "mini"),
        (H100, 64, 1e7, {"time": 3600}, "small"),
        (H100, 64, 3e9, {"time": 3600}, "base"),
        (H100, 64, 5e4, {"time": 3600}, "tiny"),
        (LAPTOP, 64, 1e7, {"tokens": 500_000}, "tiny"),
        (LAPTOP, 64, 1e7, {"tokens": 1_500_000}, "mini"),
        (LAPTOP, 64, 1e7, {"tokens": 10**7}, "mini"),
        (H100, 64, 1e7, {"steps": 100}, "tiny"),
        (LAPTOP, 64, 1e8, {"epochs": 3}, "medium"),
        (H100, 1, 1e10, {"epochs": 1}, "medium"),  # a larger one would fill the memory
    ],
)
def test_the_preset_follows_budget_corpus_and_hardware(
    monkeypatch, speed, gigabytes, corpus_tokens, budget, preset
):
    monkeypatch.setattr(recipes, "matmul_speed", lambda _: speed)
    monkeypatch.setattr(Hardware, "memory", gigabytes * 2**30)
    config, _ = choose(corpus_tokens, **budget)
    assert (config.num_hidden_layers, config.hidden_size) == PRESETS[preset]


@pytest.mark.parametrize("intermediate_size", [512, 128])
def test_the_estimate_of_flops_is_what_a_step_of_transformers_counts(intermediate_size):
    config = replace(preset_config("tiny"), vocab_size=2000, intermediate_size=intermediate_size)
    model = transformers.BertModel(transformers.BertConfig(**asdict(config)), add_pooling_layer=False)
    with FlopCounterMode(display=False) as counter:
        vectors = model(torch.ones(4, 10, dtype=torch.long)).last_hidden_state
        (vectors[:, :3] @ model.embeddings.word_embeddings.weight.T).sum().backward()
    assert recipes.flops_per_token(config) == pytest.approx(counter.get_total_flops() / 40, rel=0.03)


@pytest.mark.parametrize("budget", [{"tokens": 20_000}, {"steps": 30}, {"epochs": 1}], ids=str)
def test_the_estimate_of_tokens_is_about_what_a_run_trains_on(corpus_file, tmp_path, budget):
    corpus_tokens = bertsmith.pretrain(corpus_file, prepare_only=True)["tokens"]
    model = bertsmith.pretrain(
        corpus_file, tmp_path, layers=1, hidden=16, batch_tokens=512, objective="mlm", **budget
    )
    estimate = recipes.Workload(Budget(**budget), corpus_tokens, 512, CPU).tokens(preset_config("tiny"))
    assert estimate == pytest.approx(model.run["tokens"], rel=0.15)


@pytest.mark.parametrize(("vocab_size", "draws"), [(7999, 0), (8000, 1500), (32_768, 6144), (65_536, 6144)])
def test_the_softmax_sample_follows_the_vocabulary_up_to_a_limit(vocab_size, draws):
    assert choose(10**6, vocab_size, preset="mini", steps=1)[1].softmax_draws == draws


def test_a_longer_run_takes_both_more_steps_and_larger_ones():
    lengths = [10**6, 10**8, 10**10]
    sizes = [choose(10**11, preset="mini", tokens=tokens)[1].batch_tokens for tokens in lengths]
    assert sizes[0] < sizes[1] < sizes[2]
    assert lengths[0] / sizes[0] < lengths[1] / sizes[1] < lengths[2] / sizes[2]


@pytest.mark.parametrize(
    ("shape", "expected"), [({}, (2, 128, 4)), ({"layers": 1}, (1, 256, 4)), ({"preset": "tiny"}, (2, 128, 2))]
)
def test_the_chosen_preset_is_logged_and_any_given_dimension_overrides_it(tmp_path, caplog, shape, expected):
    info = bertsmith.pretrain(texts=story(4), output=tmp_path, steps=1, **shape).info()
    assert (info["layers"], info["hidden"], info["heads"]) == expected
    assert bool(re.search("preset=.tiny", caplog.text)) == (not shape)
