"""All that an unfinished run needs to go on, in one file, so that its parts are always of the same step."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from bertsmith.checkpoint.staging import CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE, SUCCESSOR_FOLDER
from bertsmith.checkpoint.weights import standard_name, write_tensors
from bertsmith.errors import InputError
from bertsmith.notes import warn
from bertsmith.tasks.protocol import Progress
from bertsmith.training.optimizer import Optimizer


# The best weights that a run has had at the end of an epoch.
@dataclass
class Best:
    headline: tuple[str, ...]  # the first of these metrics that a validation has decides. `-rmse` prefers less
    score: float | None = None
    step: int = 0
    epoch: float = 0
    judged: int = 0  # the last step that was considered
    weights: dict[str, Tensor] = field(default_factory=dict)
    start: dict[str, float] | None = None  # the starting model's metrics, if it is worth staying near
    keeps_last: bool = False  # where the best of many scores would be luck

    def is_due(self, progress: Progress) -> bool:
        return progress.epochs % 1 == 0 and progress.steps > self.judged

    def consider(self, metrics: dict[str, float], progress: Progress, parameters: dict[str, nn.Parameter]) -> None:
        """Of two equal scores the later wins: on a few validation rows, an early perfect score is luck.

        If they are no better than `start`, the earlier wins, because it has forgotten less.
        """
        score = self._score_of(metrics)
        has_gained = self.start is None or score > self._score_of(self.start)
        self.judged = progress.steps
        is_better = self.score is None or score > self.score or (score == self.score and has_gained)
        if is_better or (self.keeps_last and has_gained):
            self.score = score
            self.step = progress.steps
            self.epoch = progress.epochs
            self.weights.clear()  # so that two copies are never held at once
            self.weights = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}

    def _score_of(self, metrics: dict[str, float]) -> float:
        name = next(name for name in self.headline if name.lstrip("-") in metrics)
        return -metrics[name[1:]] if name[0] == "-" else metrics[name]

    @torch.no_grad()
    def give_to(self, parameters: dict[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            parameter.copy_(self.weights[name])


_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def write_checkpoint(folder: Path, optimizer: Optimizer, progress: Progress, best: Best | None) -> None:
    tensors = {}
    for name, parameter in optimizer.parameters.items():
        for kind, tensor in {"weight": parameter, **optimizer.adamw.state.get(parameter, {})}.items():
            tensors[f"{kind}/{standard_name(name)}"] = tensor.detach().cpu()
    metadata = {"progress": json.dumps(asdict(progress)), "scaler": json.dumps(optimizer.scaler.state_dict())}
    if best:
        tensors |= {f"best/{standard_name(name)}": tensor for name, tensor in best.weights.items()}
        metadata["best"] = json.dumps([best.score, best.step, best.epoch, best.judged])
    write_tensors(folder / CHECKPOINT_FILE, tensors, metadata)


def restore_checkpoint(folder: Path, optimizer: Optimizer, best: Best | None, same_data: bool) -> Progress:
    """Unless the data is read and split as it was, the scores so far are dropped: they are on other rows."""
    newest = folder / CHECKPOINT_FILE
    previous = folder / PREVIOUS_CHECKPOINT_FILE
    for path in (newest, previous):
        with suppress(OSError, SafetensorError, RuntimeError, KeyError, TypeError, ValueError):
            progress = _restore(path, optimizer, best if same_data else None, same_data)
            if not same_data:
                progress.history.clear()
            if path == previous:
                warn(f"{newest} is missing or damaged, so the run goes back to the checkpoint before it.")
            return progress
    start_again = f"remove {folder}" if folder.name == SUCCESSOR_FOLDER else "add --overwrite"
    raise InputError(
        f"{newest} is missing or damaged, so the run cannot resume. To start again, {start_again}. To go on from "
        f"the saved weights, add --overwrite, and put --model {folder} in place of any options for shape and "
        "vocabulary."
    )


@torch.no_grad()
def _restore(path: Path, optimizer: Optimizer, best: Best | None, same_data: bool) -> Progress:
    optimizer.adamw.state.clear()
    with safe_open(path, "pt") as file:
        stored = set(file.keys())
        for name, parameter in optimizer.parameters.items():
            weight = file.get_tensor(f"weight/{standard_name(name)}")
            if not same_data and _has_other_rows(name, parameter, weight):
                continue  # it keeps the weights of the saved model, and its optimizer state starts again
            parameter.copy_(weight)
            if f"step/{standard_name(name)}" in stored:
                optimizer.adamw.state[parameter] = {
                    kind: file.get_tensor(f"{kind}/{standard_name(name)}").to(parameter.device, copy=True)
                    for kind in _ADAM_STATE
                }
        if best:
            keys = {name: f"best/{standard_name(name)}" for name in optimizer.parameters}
            best.weights = {name: file.get_tensor(key).clone() for name, key in keys.items() if key in stored}
            best.score, best.step, best.epoch, best.judged = json.loads(file.metadata()["best"])
        if scaler := json.loads(file.metadata()["scaler"]):
            optimizer.scaler.load_state_dict(scaler)
        return Progress(**json.loads(file.metadata()["progress"]))


def _has_other_rows(name: str, parameter: torch.Tensor, stored: torch.Tensor) -> bool:
    """Other data may bring other labels, and other tokens to train."""
    return parameter.shape != stored.shape or (name == "seen_tokens" and not torch.equal(parameter.cpu(), stored))
