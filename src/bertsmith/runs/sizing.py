"""How many tokens a run will get through, and the shape that suits that many."""

from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter

import torch

from bertsmith.kernels.linear import matmul
from bertsmith.nn.config import BertConfig, shaped
from bertsmith.nn.parameters import describe_shape
from bertsmith.runtime.hardware import Hardware
from bertsmith.training.budget import Budget

# The tokens from which a preset beats the one before it in the same time. docs/recipes.md has their sources.
_WORTH_IT_FROM = {"mini": 1e6, "small": 4e7, "medium": 2e8, "base": 1e9, "large": 6e9}
# Past this many epochs, a repeat teaches little (Muennighoff et al., 2023).
_USEFUL_EPOCHS = 16
# Training's share of the speed of large matrix multiplications.
_EFFICIENCY = 0.5
_TIMING_SECONDS = 0.1
_USUAL_MASK_RATE = 0.3


@dataclass(frozen=True)
class Workload:
    budget: Budget
    corpus_tokens: int
    step_tokens: int  # for a budget in steps
    hardware: Hardware

    def tokens(self, config: BertConfig) -> float:
        """About how many a model of this shape will train on."""
        budget = self.budget
        limits = (
            budget.tokens,
            budget.steps and budget.steps * self.step_tokens,
            budget.epochs and budget.epochs * self.corpus_tokens,
            budget.time and budget.time * self._operations_a_second / operations_a_token(config),
        )
        return min(limit for limit in limits if limit)

    def useful_tokens(self, config: BertConfig) -> float:
        return min(self.tokens(config), _USEFUL_EPOCHS * self.corpus_tokens)

    def worthy_presets(self, vocab_size: int) -> list[str]:
        """The presets that this run has enough tokens for, from the largest down."""
        worthy = []
        for preset, least_tokens in reversed(_WORTH_IT_FROM.items()):
            config = replace(shaped(preset), vocab_size=vocab_size)
            if self.useful_tokens(config) >= least_tokens:
                worthy.append(preset)
        return [*worthy, "tiny"]

    @cached_property
    def _operations_a_second(self) -> float:
        # The ranks must choose alike, and go at the pace of the slowest.
        ranks = self.hardware.ranks
        return _EFFICIENCY * ranks.size * ranks.lowest(matmul_speed(self.hardware))


def operations_a_token(config: BertConfig) -> float:
    """The floating-point operations of pre-training, without the attention scores."""
    parts = describe_shape(config)["parameters_by_part"]
    # The token table is multiplied with the masked tokens alone.
    weights = parts["attention"] + parts["feed_forward"] + _USUAL_MASK_RATE * parts["token_embeddings"]
    # A multiplication and an addition for each weight, once forward and twice backward.
    return 6 * weights


def matmul_speed(hardware: Hardware) -> float:
    """Floating-point operations a second, from the quickest of a few matrix multiplications."""
    size = {"cpu": 512, "cuda": 8192}.get(hardware.device.type, 2048)
    square = torch.ones(size, size, device=hardware.device, dtype=hardware.dtype)
    durations: list[float] = []
    deadline = perf_counter() + _TIMING_SECONDS
    # The first try also loads the kernel.
    while len(durations) < 2 or perf_counter() < deadline:
        started = perf_counter()
        matmul(square, square)[0, 0].item()
        durations.append(perf_counter() - started)
    return 2 * size**3 / min(durations)
