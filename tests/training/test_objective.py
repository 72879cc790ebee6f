from collections import Counter
from dataclasses import replace
from itertools import islice, pairwise, takewhile

import numpy as np
import pytest
import torch

import bertsmith
from bertsmith.runtime.hardware import CPU
from bertsmith.tasks.multilabel import best_threshold, threshold_levels
from support.tasks import TASKS, rows_for
from support.training import prepared_trainer


def objective_for(task, model, **options):
    return prepared_trainer(
        bertsmith.finetune, CPU, rows=rows_for(task, 40), model=model, task=task, **options
    ).objective


def gradients(objective, step):
    network = objective.task.head.network
    network.zero_grad()
    for loss in objective.losses(step):
        loss().backward()
    return {name: parameter.grad for name, parameter in network.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("task", TASKS)
def test_dividing_a_step_does_not_change_its_gradients(trained, task):
    # At this length every text has several windows, and a row does not fit in the small micro-batch.
    objective = objective_for(task, trained, max_length=8, batch_tokens=200)
    objective.task.head.network.eval().bert.requires_grad_(True)
    step = next(objective.steps(()))
    whole = gradients(objective, step)
    divided = gradients(replace(objective, settings=replace(objective.settings, micro_batch_tokens=10)), step)
    assert whole["bert.blocks.0.query.weight"].abs().max() > 0
    torch.testing.assert_close(divided, whole, atol=1e-4, rtol=1e-3)


def test_the_table_of_seen_tokens_gets_the_whole_tables_gradient(trained):
    objective = objective_for("tag", trained)  # a classifier of so few rows leaves the embeddings fixed
    network, step = objective.task.head.network.train(), next(objective.steps(()))
    with CPU.seeded(0):
        seen = gradients(objective, step)["seen_tokens"]
    network.seen_tokens = None
    network.bert.requires_grad_(True)
    with CPU.seeded(0):
        whole = gradients(objective, step)["bert.embeddings.tokens"]
    torch.testing.assert_close(seen, whole[objective.dataset.token_ids])
    assert seen.abs().sum() == pytest.approx(whole.abs().sum().item(), rel=1e-4)


@pytest.mark.parametrize("batch_tokens", [1, 35, 10_000])
def test_an_epoch_has_each_example_once_and_resumes_anywhere(trained, batch_tokens):
    objective = objective_for("classify", trained, batch_tokens=batch_tokens)
    steps = list(takewhile(lambda step: step.epochs <= 2, objective.steps(())))
    assert Counter(id(example) for step in steps for example in step.examples) == dict.fromkeys(
        map(id, objective.dataset.examples), 2
    )
    for done, following in pairwise(steps):
        (resumed,) = islice(objective.steps(done.cursor), 1)
        assert list(map(id, resumed.examples)) == list(map(id, following.examples))


def test_a_threshold_lies_midway_in_the_best_gap():
    scores = np.array([0.05, 0.10, 0.30, 0.35])
    counts, true_counts = (np.bincount(threshold_levels(own), minlength=98) for own in (scores, scores[2:]))
    assert best_threshold(counts, true_counts) == pytest.approx(0.2, abs=0.011)
