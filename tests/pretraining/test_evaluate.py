import math

import numpy as np
import pytest
import torch

import bertsmith
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.evaluate import score
from bertsmith.pretraining.initialization import init_output_bias
from bertsmith.runtime.hardware import CPU
from support.oracle import TOKENS, open_ours, random_reference, save_reference
from support.samples import SPECK, corpus_of, story


def test_the_metrics_of_a_model_that_knows_only_frequency(tmp_path):
    model = open_ours(save_reference(random_reference(), tmp_path))
    counts = np.zeros(len(TOKENS), dtype=np.int64)
    counts[TOKENS.index("cat")] = 3 * len(TOKENS) - 1
    with torch.no_grad():
        model.network.masked_word.norm.weight.zero_()
        model.network.masked_word.norm.bias.zero_()
    init_output_bias(model.network, counts)
    metrics, _ = score(model, CPU, CorpusPart.whole(corpus_of(["cat " * 50], model.tokenizer)), counts)
    # Each token's count is raised by one.
    loss = -math.log(3 * len(TOKENS) / (4 * len(TOKENS) - 1))
    expected = {"mlm_loss": loss, "unigram_loss": loss, "context_gain": 0, "mlm_accuracy": 1}
    assert metrics == pytest.approx(expected, abs=1e-5)


def test_validation_does_not_depend_on_the_batch_size_the_recipe_or_the_seed(tmp_path, trained, corpus_file):
    def metrics_of(name, **options):
        # A rate too small to move a weight.
        return bertsmith.pretrain(
            corpus_file,
            tmp_path / name,
            model=trained,
            steps=1,
            lr=1e-20,
            max_length=32,
            precision="fp32",
            **options,
        ).run["metrics"]

    assert metrics_of("a", batch_tokens=40) == pytest.approx(
        metrics_of("b", batch_tokens=3000, recipe="paper", seed=3)
    )


def test_evaluate_repeats_itself_and_the_runs_own_metrics(tmp_path, corpus_file):
    model = bertsmith.pretrain(texts=story(20, seed=1), output=tmp_path, valid=corpus_file, steps=3, **SPECK)
    result = model.evaluate(corpus_file)
    assert result == model.evaluate(corpus_file)
    assert (result["task"], result["rows"]) == ("fill", 240)
    assert result["metrics"] == pytest.approx({name: model.run["metrics"][name] for name in result["metrics"]})
    assert set(result["metrics"]) == {"mlm_loss", "mlm_accuracy", "nsp_accuracy"}
