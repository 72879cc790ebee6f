import json
import re
from dataclasses import replace

import pytest
import torch

import bertsmith
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import PRESETS, preset_config
from bertsmith.pretraining.initialization import HiddenLayout, extrapolate_positions, init_positions
from bertsmith.runtime.hardware import CPU
from support.samples import SPECK, story
from support.tasks import QUICK, rows_for

WIDTHS = sorted({width for _, width in PRESETS.values()})


def bert_of(hidden, sinusoids=True):
    with CPU.seeded(0):
        bert = PretrainingBert(replace(preset_config("mini", layers=1, hidden=hidden), vocab_size=10)).bert
    if sinusoids:
        init_positions(bert, HiddenLayout(bert.architecture))
    return bert


@pytest.mark.parametrize("hidden", WIDTHS)
@torch.no_grad()
def test_what_the_first_positions_learned_carries_over_to_the_rest(hidden):
    bert = bert_of(hidden)
    table = bert.embeddings.positions
    with CPU.seeded(1):
        change = table @ torch.randn(hidden, hidden) / hidden**0.5 + 0.01 * torch.randn(hidden)
    expected = table + change
    table[:128] = expected[:128]

    assert extrapolate_positions(bert, 128)

    assert torch.equal(table[:128], expected[:128])
    assert (table - expected)[128:].norm() < 0.45 * change[128:].norm()


def test_random_positions_and_too_few_of_either_kind_are_not_extrapolated():
    assert not extrapolate_positions(bert_of(256, sinusoids=False), 128)
    assert not extrapolate_positions(bert_of(256), 32)
    assert not extrapolate_positions(bert_of(256), 512)


def padded(row, words):
    """The row with that many more tokens in its last text."""
    key = next(key for key in ("context", "pair", "text") if key in row)
    animal = row[key].split()[1]  # one word for all rows would give them one score, whose correlation is rounding
    return row | {key: row[key] + f" {animal}" * words}


@pytest.fixture
def window_of(tmp_path_factory, caplog):
    def fine_tune(model, kind, more_words=600, **options):
        caplog.clear()
        output = tmp_path_factory.mktemp("tuned")
        rows = [padded(row, more_words) for row in rows_for(kind, 12)]
        bertsmith.finetune(rows=rows, output=output, model=model, steps=1, **QUICK | options)
        return int(re.search(r"step, .*length (\d+)", caplog.text)[1])

    return fine_tune


def pretrained(folder, **options):
    options = SPECK | {"max_length": 64, "steps": 4} | options
    bertsmith.pretrain(texts=story(8), output=folder, **options)
    return json.loads((folder / "bertsmith.json").read_text(encoding="utf-8"))["trained_positions"]


def test_fine_tuning_on_pairs_reads_further_than_pretraining_did(tmp_path, window_of):
    model = tmp_path / "bert"
    trained = pretrained(model)
    assert trained <= 64
    assert window_of(model, "qa") == 512
    assert window_of(model, "qa", max_length=40) == 40
    assert window_of(model, "qa", more_words=0) == trained
    assert 100 < window_of(model, "qa", more_words=98) < 130
    for task, options in (("qa", {"freeze": True}), ("tag", {}), ("similarity", {"task": "similarity"})):
        assert window_of(model, task, **options) == trained


def test_a_model_with_random_initial_positions_keeps_to_its_length(tmp_path, window_of):
    model = tmp_path / "bert"
    trained = pretrained(model, recipe="paper")
    assert window_of(model, "qa") == trained


@pytest.mark.parametrize("task, options", [("qa", {}), ("regress", {"max_length": 300})])
def test_long_validation_rows_are_scored_as_the_saved_model_reads_them(tmp_path, task, options):
    trained = pretrained(tmp_path / "bert")
    valid = [padded(row, 200) for row in rows_for(task, 12, seed=1)]
    options = QUICK | options | {"rows": rows_for(task, 40), "valid": valid, "epochs": 1}
    tuned = bertsmith.finetune(output=tmp_path / "tuned", model=tmp_path / "bert", **options)

    assert tuned.info()["max_length"] == trained
    assert tuned.run["metrics"] == pytest.approx(tuned.evaluate(rows=valid)["metrics"], rel=1e-4)
    assert "has been trained on nothing longer" in (tmp_path / "tuned/report.html").read_text(encoding="utf-8")
