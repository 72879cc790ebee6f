"""Calibration, the shift towards rare labels and thresholds, on logits that are written by hand."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.checkpoint.folder import read_model
from bertsmith.checkpoint.head import HeadSettings
from bertsmith.files.model_files import ModelFiles
from bertsmith.finetuning.calibration import fit_calibration
from bertsmith.finetuning.probe import RowOutputs, encode_rows
from bertsmith.labels import Example
from bertsmith.tasks.task import task_class
from bertsmith.training import start

# Kinds of text, as their rows of the common and of the rare label. To call the third kind rare costs 4 of the 1,000
# rows, and to call the second so costs 160.
KINDS = [(750, 3), (180, 20), (12, 8), (1, 26)]
COUNTS = torch.tensor(KINDS).sum(0).float()


@pytest.fixture(scope="module")
def new_task(trained):
    model = read_model(ModelFiles.locate(trained))[0]
    return lambda task, labels: start.new_task(task_class(task), model, HeadSettings(task, 32, labels))


@pytest.fixture(scope="module")
def classifier(new_task):
    return new_task("classify", ("common", "rare"))


def logits_of(task, labels, logits):
    examples = [Example((f"the {number}",), label) for number, label in enumerate(labels)]
    return RowOutputs(list(encode_rows(task, examples)), torch.as_tensor(logits, dtype=torch.float32))


def true_logits(task, kinds=KINDS, rare_repeats=1):
    labels, logits = [], []
    for common, rare in kinds:
        labels += ["common"] * common + ["rare"] * rare * rare_repeats
        logits += [[0, math.log(rare / common)]] * (common + rare * rare_repeats)
    return logits_of(task, labels, logits)


def rare_chances(calibration, kinds=KINDS):
    logits = torch.tensor([[0, math.log(rare / common)] for common, rare in kinds])
    return (logits * calibration.scale + calibration.shift).softmax(1)[:, 1]


@pytest.mark.parametrize("rare_repeats", [1, 16], ids=["skewed rows", "even rows"])
def test_the_shift_takes_what_is_cheap_on_rows_like_the_training_rows(classifier, rare_repeats):
    calibration = fit_calibration(classifier, true_logits(classifier, rare_repeats=rare_repeats), COUNTS, None)
    assert (rare_chances(calibration) > 0.5).tolist() == [False, False, True, True]
    assert 0 < calibration.report["balance"] < math.log(180 / 20) / math.log(943 / 57)


def test_a_balance_of_zero_keeps_the_frequencies_and_one_evens_them_out(classifier):
    kept, evened = (fit_calibration(classifier, true_logits(classifier), COUNTS, balance) for balance in (0, 1))
    assert rare_chances(kept).tolist() == pytest.approx(
        [rare / (common + rare) for common, rare in KINDS], abs=1e-3
    )
    assert (rare_chances(evened) > 0.5).tolist() == [rare / 57 > common / 943 for common, rare in KINDS]
    assert (kept.report["balance"], evened.report["balance"]) == (0, 1)


def test_a_lucky_sample_does_not_flood_the_rare_label(classifier):
    # Four rows of each label have odds of 1 to 9 for the rare one, so calling them all rare seems to cost nothing.
    labels = ["common"] * 95 + ["rare"] * 5
    odds = [1 / 9] * 4 + [1 / 20] * 91 + [1 / 9] * 4 + [1 / 20]
    logits = logits_of(classifier, labels, [[0, math.log(value)] for value in odds])
    calibration = fit_calibration(classifier, logits, torch.tensor([95.0, 5]), None)
    assert not calibration(logits).values.argmax(1).any()


@pytest.mark.parametrize("counts", [(500, 500), (560, 440), (1000, 0)], ids=["even", "nearly even", "no rare row"])
def test_these_training_rows_get_no_shift(classifier, counts):
    calibration = fit_calibration(classifier, true_logits(classifier), torch.tensor(counts).float(), None)
    assert (calibration.shift, calibration.report["balance"]) == (0, 0)


def test_rows_that_lack_the_common_label_cannot_justify_a_shift(classifier):
    logits = logits_of(classifier, ["rare"] * 20, [[0, -1]] * 20)
    assert fit_calibration(classifier, logits, COUNTS, None).shift == 0


def test_a_few_coin_flips_make_a_new_model_unsure_and_leave_a_corrected_one_alone(classifier):
    logits = logits_of(classifier, ["common", "rare"] * 3, [[3, 0]] * 6)
    new, corrected = (fit_calibration(classifier, logits, torch.tensor(n), None) for n in ([3.0, 3], [6.0, 0]))
    assert new(logits).values.softmax(1).max() < 0.75
    assert torch.equal(corrected(logits).values, logits.values)


@settings(max_examples=20, deadline=None)
@given(st.integers(0, 10**6), st.floats(0, 5))
def test_the_shift_never_costs_more_than_a_point_of_accuracy(new_task, seed, signal):
    task, counts = new_task("classify", ("a", "b", "c")), torch.tensor([150, 40, 10])
    truths = torch.arange(3).repeat_interleave(counts)
    values = torch.randn(200, 3, generator=torch.Generator().manual_seed(seed)) + signal * torch.eye(3)[truths]
    logits = logits_of(task, ["abc"[truth] for truth in truths], values)
    chosen, plain = (fit_calibration(task, logits, counts.float(), balance)(logits).values for balance in (None, 0))
    assert (chosen.argmax(1) == truths).sum() >= (plain.argmax(1) == truths).sum() - 2


def test_a_label_with_no_training_row_keeps_its_logits_and_its_threshold(new_task):
    task = new_task("multilabel", ("kept", "trained"))
    logits = logits_of(task, [("trained",), ()] * 50, [[-1, 0.5], [-2, -0.5]] * 50)
    calibrated = fit_calibration(task, logits, torch.tensor([0, 10.0]), None)(logits)
    assert torch.equal(calibrated.values[:, 0], logits.values[:, 0]) and calibrated.values[0, 1] > 1

    task.head.settings = replace(task.settings, thresholds=[0.9, 0.1])
    task.init_head(logits.targets, [])
    task.validation_metrics(logits.examples[:3], logits.take(range(3)).predictions(task))
    assert task.settings.thresholds == [0.9, 0.1]  # three rows are too few to change any
    task.validation_metrics(logits.examples, logits.predictions(task))
    assert task.settings.thresholds == pytest.approx([0.9, 0.5], abs=0.02)


def test_a_row_is_not_scored_with_a_threshold_that_it_chose(new_task):
    # The lowest true row is found only by a threshold that was lowered for it: the others alone choose about 0.5.
    task = new_task("multilabel", ("label",))
    chances = torch.tensor([0.15, *[0.9] * 4, *[0.1] * 5])
    logits = logits_of(task, [("label",)] * 5 + [()] * 5, chances.logit()[:, None])
    assert task.validation_metrics(logits.examples, logits.predictions(task))["metrics"][
        "micro_f1"
    ] == pytest.approx(8 / 9)
    assert task.compute_metrics(logits.examples, logits.predictions(task))["metrics"]["micro_f1"] == 1
