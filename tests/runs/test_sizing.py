from dataclasses import replace

import pytest

import bertsmith
from bertsmith.nn.config import shaped
from bertsmith.runs.recipes import Options, Settings
from bertsmith.runs.sizing import Workload, product_rate
from bertsmith.runs.starting import best_config
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.training.budget import Budget
from support.samples import WORDS, story, tokenizer_of

LAPTOP, H100 = 1e11, 7e14


def workload(monkeypatch, rate, corpus_tokens, **budget):
    monkeypatch.setattr("bertsmith.runs.sizing.product_rate", lambda _: rate)
    return Workload(Budget(**budget), corpus_tokens, 2048, CPU)


@pytest.mark.parametrize(
    ("rate", "corpus_tokens", "budget", "preset"),
    [
        (LAPTOP, 1e7, {"time": 60}, "tiny"),
        (LAPTOP, 1e7, {"time": 3600}, "mini"),
        (H100, 1e7, {"time": 3600}, "small"),
        (H100, 3e9, {"time": 3600}, "base"),
        (H100, 5e4, {"time": 3600}, "tiny"),
        (LAPTOP, 1e7, {"tokens": 10**7}, "mini"),
        (H100, 1e7, {"steps": 100}, "tiny"),
        (LAPTOP, 1e8, {"epochs": 3}, "medium"),
    ],
)
def test_the_preset_follows_budget_corpus_and_hardware(monkeypatch, rate, corpus_tokens, budget, preset):
    assert workload(monkeypatch, rate, corpus_tokens, **budget).worthy_presets(8192)[0] == preset


def test_a_time_becomes_tokens(monkeypatch):
    # A token takes 6 * (12 * 4 * 256² + 0.3 * 256 * 8192) = 22.65 million operations, at half of the rate.
    config = replace(shaped("mini"), vocab_size=8192)
    assert workload(monkeypatch, LAPTOP, 1e7, time=600).tokens(config) == pytest.approx(1.3245e6, rel=1e-4)
    assert 0 < product_rate(CPU) < float("inf")


def test_a_preset_that_would_fill_the_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr(Hardware, "memory", 2**30)
    config = best_config(Options(), tokenizer_of(*WORDS), workload(monkeypatch, H100, 1e10, epochs=1))
    assert (config.num_hidden_layers, config.hidden_size) == (8, 512)


@pytest.mark.parametrize(
    ("options", "batch_tokens", "embedding_share"),
    [
        ({"tokens": 10**4}, 1024, 0.1),
        ({"tokens": 2**22}, 2048, 0.4),
        ({"tokens": 2**30}, 32_768, 1),
        ({"tokens": 2**40}, 131_072, 1),
        ({"tokens": 2**30, "batch_tokens": 500}, 500, 1),
        ({"steps": 2**20}, 2048, 1),
        ({"tokens": 2**22, "recipe": "paper"}, 2048, 1),
    ],
)
def test_steps_and_the_embeddings_rate_grow_with_the_run(options, batch_tokens, embedding_share):
    options, config = Options(**options), shaped("mini")
    settings = Settings.derive(options, config, options.workload(config, 10**11, CPU), adapting=False)
    assert (settings.batch_tokens, settings.schedule.embedding_share) == (batch_tokens, embedding_share)


@pytest.mark.parametrize(("shape", "expected"), [({}, (2, 128)), ({"layers": 1}, (1, 256))])
def test_the_choice_is_said_and_any_given_dimension_turns_it_off(tmp_path, caplog, shape, expected):
    info = bertsmith.pretrain(texts=story(4), output=tmp_path, steps=1, **shape).info()
    assert (info["layers"], info["hidden"]) == expected
    assert ('Chose preset="tiny"' in caplog.text) == (not shape)
