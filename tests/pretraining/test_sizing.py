from dataclasses import asdict, replace

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import bertsmith
from bertsmith.data.sources import open_source
from bertsmith.nn.config import shaped
from bertsmith.options import ReadOptions
from bertsmith.pretraining.network import best_config
from bertsmith.pretraining.recipes import PretrainOptions, PretrainSettings, Workload, operations_a_token
from bertsmith.pretraining.run import PretrainJob
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.training.budget import Budget
from support.samples import WORDS, story, tokenizer_of

LAPTOP, H100 = 1e11, 7e14


def workload(monkeypatch, speed, corpus_tokens, **budget):
    monkeypatch.setattr("bertsmith.pretraining.recipes.matmul_speed", lambda _: speed)
    return Workload(Budget(**budget), corpus_tokens, 2048, CPU)


@pytest.mark.parametrize(
    ("speed", "corpus_tokens", "budget", "preset"),
    [
        (LAPTOP, 1e7, {"time": 60}, "tiny"),
        (LAPTOP, 1e7, {"time": 3600}, "mini"),
        (H100, 1e7, {"time": 3600}, "small"),
        (H100, 3e9, {"time": 3600}, "base"),
        (H100, 5e4, {"time": 3600}, "tiny"),
        (LAPTOP, 1e7, {"tokens": 500_000}, "tiny"),
        (LAPTOP, 1e7, {"tokens": 1_500_000}, "mini"),
        (LAPTOP, 1e7, {"tokens": 10**7}, "mini"),
        (H100, 1e7, {"steps": 100}, "tiny"),
        (LAPTOP, 1e8, {"epochs": 3}, "medium"),
    ],
)
def test_the_preset_follows_budget_corpus_and_hardware(monkeypatch, speed, corpus_tokens, budget, preset):
    assert workload(monkeypatch, speed, corpus_tokens, **budget).worthy_presets(8192)[0] == preset


@pytest.mark.parametrize("intermediate_size", [512, 128])
def test_the_estimate_of_operations_is_what_a_step_of_transformers_counts(intermediate_size):
    config = replace(shaped("tiny"), vocab_size=2000, intermediate_size=intermediate_size)
    model = transformers.BertModel(transformers.BertConfig(**asdict(config)), add_pooling_layer=False)
    with FlopCounterMode(display=False) as counter:
        vectors = model(torch.ones(4, 10, dtype=torch.long)).last_hidden_state
        (vectors[:, :3] @ model.embeddings.word_embeddings.weight.T).sum().backward()
    assert operations_a_token(config) == pytest.approx(counter.get_total_flops() / 40, rel=0.03)


@pytest.mark.parametrize("budget", [{"tokens": 20_000}, {"steps": 30}, {"epochs": 1}], ids=str)
def test_the_estimate_of_tokens_is_about_what_a_run_trains_on(corpus_file, budget):
    options = PretrainOptions(layers=1, hidden=16, batch_tokens=512, objective="mlm", **budget)
    run = PretrainJob(options, CPU, open_source(corpus_file, None, ReadOptions())).set_up()
    while run.trainer.budget.spent(run.trainer.progress) < 1:
        run.trainer.step()
    config = run.objective.start.network.config
    estimate = options.workload(config, int(run.objective.counts.sum()), CPU).tokens(config)
    assert estimate == pytest.approx(run.trainer.progress.tokens, rel=0.15)


def test_a_preset_that_would_fill_the_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr(Hardware, "memory", 2**30)
    config = best_config(PretrainOptions(), tokenizer_of(*WORDS), workload(monkeypatch, H100, 1e10, epochs=1))
    assert (config.num_hidden_layers, config.hidden_size) == (8, 512)


@pytest.mark.parametrize(("vocab_size", "draws"), [(7999, 0), (8000, 1500), (32_768, 6144), (65_536, 6144)])
def test_the_softmax_sample_follows_the_vocabulary_up_to_a_limit(vocab_size, draws):
    config, options = replace(shaped("mini"), vocab_size=vocab_size), PretrainOptions(steps=1)
    settings = PretrainSettings.derive(options, config, options.workload(config, 10**6, CPU), adapting=False)
    assert settings.softmax_draws == draws


def test_a_longer_run_takes_both_more_steps_and_larger_ones():
    config, lengths = shaped("mini"), [10**6, 10**8, 10**10]
    sizes = []
    for tokens in lengths:
        options = PretrainOptions(tokens=tokens)
        workload = options.workload(config, 10**11, CPU)
        sizes.append(PretrainSettings.derive(options, config, workload, adapting=False).batch_tokens)
    assert sizes[0] < sizes[1] < sizes[2]
    assert lengths[0] / sizes[0] < lengths[1] / sizes[1] < lengths[2] / sizes[2]


@pytest.mark.parametrize(
    ("shape", "expected"), [({}, (2, 128, 4)), ({"layers": 1}, (1, 256, 4)), ({"preset": "tiny"}, (2, 128, 2))]
)
def test_the_choice_is_said_and_any_given_dimension_turns_it_off(tmp_path, caplog, shape, expected):
    info = bertsmith.pretrain(texts=story(4), output=tmp_path, steps=1, **shape).info()
    assert (info["layers"], info["hidden"], info["heads"]) == expected
    assert ('preset="tiny"' in caplog.text) == (not shape)
