import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from bertsmith import InputError
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import preset_config
from bertsmith.pretraining.recipes import RECIPES
from bertsmith.runtime.hardware import CPU
from bertsmith.training.optimizer import Optimizer, OptimizerSettings

PAPER = RECIPES["paper"].schedule


def network():
    with CPU.seeded(0):
        return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))


@pytest.mark.parametrize(("spent", "lr"), [(0.005, 0.5e-4), (0.01, 1e-4), (0.505, 0.5e-4), (1, 0)])
def test_the_paper_warms_up_and_then_decays_linearly(spent, lr):
    assert PAPER.lr_at(spent, step=int(spent * 1e6)) == pytest.approx(lr)


def test_a_short_run_still_warms_up():
    assert OptimizerSettings(1.0, 0.05, 0.5, 0.98, 1e-8).lr_at(0.1, step=4) == pytest.approx(0.25)


@pytest.fixture(params=["fused", "portable"])
def _each_adamw(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr("bertsmith.training.optimizer._FUSED_DEVICES", ())


@pytest.mark.usefixtures("_each_adamw")
def test_steps_equal_adamw_with_clipping_and_no_decay_on_norms_and_biases():
    ours = network()
    theirs = copy.deepcopy(ours)
    decayed = [theirs[0].weight, theirs[2].weight]
    spared = [theirs[0].bias, theirs[1].weight, theirs[1].bias, theirs[2].bias]
    groups = [{"params": decayed, "weight_decay": 0.01}, {"params": spared, "weight_decay": 0}]
    reference, optimizer = torch.optim.AdamW(groups, lr=0.1, eps=1e-6), Optimizer(ours, PAPER, CPU)
    for scale in (100, 0.01, 5):
        optimizer.update([lambda scale=scale: scale * ours(torch.eye(4)).square().sum()], 0.1)
        reference.zero_grad()
        (scale * theirs(torch.eye(4)).square().sum()).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.usefixtures("_each_adamw")
def test_a_loss_that_is_not_finite_changes_no_weight():
    model = network()
    with pytest.raises(InputError, match="diverged"):
        Optimizer(model, PAPER, CPU).update([lambda: model(torch.eye(4)).sum() * torch.inf], 0.1)
    torch.testing.assert_close(model.state_dict(), network().state_dict(), atol=0, rtol=0)


def test_a_host_that_runs_ahead_learns_of_divergence_late_and_loses_no_weight(monkeypatch):
    monkeypatch.setattr("bertsmith.training.optimizer._MAX_STEPS_AHEAD", {"cpu": 1})
    model = network()
    optimizer = Optimizer(model, PAPER, CPU)
    assert optimizer.update([lambda: model(torch.eye(4)).sum() * 0 + 7], 0.1) == []
    before = copy.deepcopy(model.state_dict())
    assert optimizer.update([lambda: model(torch.eye(4)).sum() * torch.inf], 0.1) == [7]
    with pytest.raises(InputError, match="diverged"):
        optimizer.read_losses()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_the_embedding_tables_have_their_own_learning_rate():
    model = PretrainingBert(replace(preset_config("tiny", 1, 16), vocab_size=8))
    before = copy.deepcopy(model.state_dict())
    schedule = replace(PAPER, epsilon=1e-12, embedding_share=0.25)
    optimizer = Optimizer(model, schedule, CPU)
    optimizer.update([lambda: sum(parameter.sum() for parameter in model.parameters())], 0.1)
    # Adam's first step moves each weight by the rate itself.
    moves = {name: round((before[name] - weight).mean().item(), 3) for name, weight in model.state_dict().items()}
    tables = {f"bert.embeddings.{name}" for name in ("tokens", "positions", "segments")}
    assert moves == {name: 0.025 if name in tables else 0.1 for name in moves}
