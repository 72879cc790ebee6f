"""The best epoch's weights, and the checkpoint that an unfinished run resumes from.

A checkpoint is one file, so that its parts are always of the same step.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from bertsmith.checkpoint.output import CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE, SUCCESSOR_FOLDER
from bertsmith.checkpoint.weights import standard_name, write_tensors
from bertsmith.errors import InputError
from bertsmith.notes import option, warn
from bertsmith.tasks.metrics import metric
from bertsmith.training.budget import Progress
from bertsmith.training.optimizer import Optimizer

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


@dataclass
class BestEpoch:
    metric_name: str
    keeps_last: bool = False  # for so few validation rows that the best of many scores would be luck
    start_metrics: dict[str, float] | None = None  # the starting model's, if it is worth staying near
    score: float | None = None
    step: int = 0
    epoch: float = 0
    last_validated_step: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)

    def update(self, metrics: dict[str, float], progress: Progress, parameters: dict[str, nn.Parameter]) -> None:
        """Of two equal scores the later wins: on a few validation rows, an early perfect score is luck.

        If neither beats the starting model, the earlier wins, because it has forgotten less.
        """
        score = self._score(metrics)
        beats_start = self.start_metrics is None or score > self._score(self.start_metrics)
        self.last_validated_step = progress.steps
        if self.score is None or score > self.score or (beats_start and (score == self.score or self.keeps_last)):
            self.score = score
            self.step = progress.steps
            self.epoch = progress.epochs
            self.weights.clear()  # so that two copies are never held at once
            self.weights = {name: parameter.detach().to("cpu", copy=True) for name, parameter in parameters.items()}

    def _score(self, metrics: dict[str, float]) -> float:
        """Higher is better."""
        return metric(self.metric_name).gain(metrics[self.metric_name], 0)

    @torch.no_grad()
    def load_into(self, parameters: dict[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            parameter.copy_(self.weights[name])


def write_checkpoint(folder: Path, optimizer: Optimizer, progress: Progress, best: BestEpoch | None) -> None:
    tensors = {}
    for name, parameter in optimizer.parameters.items():
        for kind, tensor in {"weight": parameter, **optimizer.adamw.state.get(parameter, {})}.items():
            tensors[f"{kind}/{standard_name(name)}"] = tensor.detach().cpu()
    metadata = {"progress": json.dumps(asdict(progress)), "scaler": json.dumps(optimizer.scaler.state_dict())}
    if best:
        tensors |= {f"best/{standard_name(name)}": tensor for name, tensor in best.weights.items()}
        metadata["best"] = json.dumps([best.score, best.step, best.epoch, best.last_validated_step])
    write_tensors(folder / CHECKPOINT_FILE, tensors, metadata)


def read_checkpoint(folder: Path, optimizer: Optimizer, best: BestEpoch | None, same_data: bool) -> Progress:
    """Restores `optimizer` and `best` in place. Without `same_data`, the scores so far are dropped."""
    newest = folder / CHECKPOINT_FILE
    for path in (newest, folder / PREVIOUS_CHECKPOINT_FILE):
        with suppress(OSError, SafetensorError, RuntimeError, KeyError, TypeError, ValueError):
            progress = _read(path, optimizer, best, same_data)
            if path != newest:
                warn(f"{newest} is missing or damaged, so the run goes back to the checkpoint before it.")
            return progress
    overwrite = f"add {option('overwrite', True)}"
    start_again = f"remove {folder}" if folder.name == SUCCESSOR_FOLDER else overwrite
    raise InputError(
        f"{newest} is missing or damaged, so the run cannot resume. To start again, {start_again}. To continue "
        f"from the saved weights, {overwrite}, and put {option('model', str(folder))} in place of any options for "
        "shape and vocabulary."
    )


@torch.no_grad()
def _read(path: Path, optimizer: Optimizer, best: BestEpoch | None, same_data: bool) -> Progress:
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
        if best and same_data:
            keys = {name: f"best/{standard_name(name)}" for name in optimizer.parameters}
            best.weights = {name: file.get_tensor(key).clone() for name, key in keys.items() if key in stored}
            best.score, best.step, best.epoch, best.last_validated_step = json.loads(file.metadata()["best"])
        if scaler := json.loads(file.metadata()["scaler"]):
            optimizer.scaler.load_state_dict(scaler)
        progress = Progress(**json.loads(file.metadata()["progress"]))
    if not same_data:
        progress.history.clear()
    return progress


def _has_other_rows(name: str, parameter: Tensor, stored: Tensor) -> bool:
    """Other data may bring other labels, and other token embeddings to train."""
    return parameter.shape != stored.shape or (name == "seen_tokens" and not torch.equal(parameter.cpu(), stored))
