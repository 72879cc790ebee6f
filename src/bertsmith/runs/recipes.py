"""What `pretrain` was asked for, and the settings that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from bertsmith.corpus.word_vectors import SAMPLE_TOKENS
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.nn.config import MAX_POSITIONS, BertConfig, shaped
from bertsmith.runs.sizing import Workload
from bertsmith.runtime.hardware import Hardware
from bertsmith.training.budget import Budget
from bertsmith.training.optimizer import Schedule

_PRESET_TO_ALTER, _DEFAULT_LENGTH, _MOST_BATCH_TOKENS = "mini", 128, 2**17
# A small corpus is learned by heart long before ten minutes are up.
_DEFAULT_BUDGET = Budget(time=600, epochs=40)
SHORTEST_PAIR = 5
_ADAPTING_SLOWDOWN = 5
_EMBEDDING_PACE = 0.8
_RANGES = {
    "seed": (0, 2**63 - 1),
    "max_length": (SHORTEST_PAIR, MAX_POSITIONS),
    "batch_tokens": (1, 2**24),
    "layers": (1, 128),
    "hidden": (1, 8192),
    "heads": (1, 256),
    "add_words": (0, 100_000),
}


@dataclass(frozen=True)
class Recipe:
    mask_rate: float
    dropout: bool
    head_start: bool  # the weights of `nn.start`
    schedule: Schedule
    # The rate follows the shape, from that of 4 layers of width 256, and the steps follow the length of the run.
    follows_workload: bool
    # A tiny corpus is read hundreds of times. Cut alike each time, its pairs are told apart by length alone.
    tiny_corpus_short_share: float
    short_share: float = 0.1


RECIPES = {
    "fast": Recipe(0.30, False, True, Schedule(1e-3, 0.05, 0.50, beta2=0.98, epsilon=1e-8), True, 0.5),
    "paper": Recipe(0.15, True, False, Schedule(1e-4, 0.01, 0.99, beta2=0.999, epsilon=1e-6), False, 0.1),
}


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Those that decide what a run becomes, as they were given. None leaves the choice to us."""

    time: float | None = None
    tokens: int | None = None
    steps: int | None = None
    epochs: float | None = None
    max_length: int | None = None
    batch_tokens: int | None = None
    lr: float | None = None
    seed: int = 0

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a public function's `locals()`. Each field is the argument of the same name."""
        values = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        budget = Budget.given(values["time"], values["tokens"], values["steps"], values["epochs"])
        values |= asdict(budget)
        for field in fields(cls):
            if field.type is bool and field.name in values:
                values[field.name] = bool(values[field.name])
        return cls(**values).in_range()

    @property
    def budget(self) -> Budget:
        return Budget(self.time, self.tokens, self.steps, self.epochs)

    def in_range(self) -> Self:
        for name, value in vars(self).items():
            if name in _RANGES and value is not None:
                check_range(flag(name), value, *_RANGES[name])
        if self.lr is not None and not (isinstance(self.lr, Real) and 0 < self.lr <= 1):
            raise InputError(f"--lr must be above 0 and at most 1, such as 1e-4, not {self.lr!r}.")
        # A sweep may hand over NumPy's numbers, which JSON cannot store.
        return replace(
            self, **{name: value.item() for name, value in vars(self).items() if isinstance(value, np.generic)}
        )


@dataclass(frozen=True, kw_only=True)
class Options(TrainingOptions):
    vocab_size: int | None = None
    cased: bool = False
    preset: str | None = None
    layers: int | None = None
    hidden: int | None = None
    heads: int | None = None
    positions: str | None = None
    objective: str = "mlm+nsp"
    recipe: str = "fast"
    masking: str | None = None
    add_words: int | None = None

    def checked(self, has_model: bool, has_vocabulary: bool, has_dictionary: bool) -> "Options":
        check_choice("--recipe", self.recipe, RECIPES)
        check_choice("--objective", self.objective, ("mlm+nsp", "mlm+sop", "mlm"))
        check_choice("--masking", self.masking or "token", ("token", "word"))
        check_choice("--positions", self.positions or "learned", ("learned", "sinusoidal"))
        of_the_model = ("vocab_size", "cased", "preset", "layers", "hidden", "heads", "positions")
        clashing = [flag(name) for name in of_the_model if getattr(self, name)] + ["--vocab"] * has_vocabulary
        if has_model and clashing:
            raise InputError(f"--model brings its own shape and vocabulary. Leave out {' and '.join(clashing)}.")
        if has_vocabulary and self.vocab_size is not None:
            raise InputError("--vocab brings its own size. Leave out --vocab-size.")
        if self.add_words and not has_model:
            raise InputError("--add-words extends the vocabulary of a --model. For a new one, use --vocab-size.")
        if has_dictionary and self.masking == "token":
            raise InputError("--dictionary lists words to mask whole. Leave out --masking token.")
        self.shape()
        return replace(self, masking="word") if has_dictionary else self

    @property
    def gives_shape(self) -> bool:
        return any((self.preset, self.layers, self.hidden, self.heads))

    def shape(self) -> BertConfig:
        return shaped(self.preset or _PRESET_TO_ALTER, self.layers, self.hidden, self.heads)

    def length(self, config: BertConfig) -> int:
        length = self.max_length or min(_DEFAULT_LENGTH, config.max_position_embeddings)
        check_range("With this model, --max-length", length, SHORTEST_PAIR, config.max_position_embeddings)
        return length

    def usual_batch_tokens(self, config: BertConfig) -> int:
        return self.batch_tokens or (4096 if config.hidden_size > 256 else 2048)

    def workload(self, config: BertConfig, corpus_tokens: int, hardware: Hardware) -> Workload:
        budget = _DEFAULT_BUDGET if self.budget == Budget() else self.budget
        return Workload(budget, corpus_tokens, self.usual_batch_tokens(config), hardware)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Settings:
    """Derived once and stored with the run, so that it resumes alike even if the recipes have changed."""

    budget: Budget
    schedule: Schedule
    max_length: int
    batch_tokens: int
    mask_rate: float
    short_share: float
    next_sentence: bool
    dropout: bool
    seed: int
    sentence_order: bool = False
    whole_words: bool = False

    @staticmethod
    def derive(options: Options, config: BertConfig, workload: Workload, adapting: bool) -> "Settings":
        recipe = RECIPES[options.recipe]
        lr, batch_tokens = recipe.schedule.lr, options.usual_batch_tokens(config)
        if recipe.follows_workload and not (options.batch_tokens or options.steps):
            # A longer run gains from larger steps, and so keeps a GPU busy.
            nearest = 2 ** round(math.log2(workload.useful_tokens(config)) / 2)
            batch_tokens = min(max(nearest, batch_tokens // 2), _MOST_BATCH_TOKENS)
        if recipe.follows_workload:
            lr *= min(2, 256 / config.hidden_size * math.sqrt(4 / config.num_hidden_layers))
        if adapting:
            lr /= _ADAPTING_SLOWDOWN
        embedding_share = 1.0
        if recipe.head_start and not adapting:
            # A run that reads less text than was counted would wash out what the counts put in the embeddings.
            passes = workload.tokens(config) / min(workload.corpus_tokens, SAMPLE_TOKENS)
            embedding_share = round(min(max(_EMBEDDING_PACE * math.sqrt(passes), 0.1), 1), 2)
        return Settings(
            budget=workload.budget,
            schedule=replace(recipe.schedule, lr=options.lr or float(f"{lr:.2g}"), embedding_share=embedding_share),
            max_length=options.length(config),
            batch_tokens=batch_tokens,
            mask_rate=recipe.mask_rate,
            short_share=recipe.short_share,
            next_sentence=options.objective != "mlm",
            dropout=recipe.dropout,
            seed=options.seed,
            sentence_order=options.objective == "mlm+sop",
            whole_words=options.masking == "word",
        )

    @staticmethod
    def restore(stored: dict[str, Any]) -> "Settings":
        return replace(
            Settings(**stored), budget=Budget(**stored["budget"]), schedule=Schedule(**stored["schedule"])
        )

    def __str__(self) -> str:
        pairs = " and sentence order" if self.sentence_order else " and next sentence"
        return (
            f"masked words{pairs * self.next_sentence}, "
            f"{self.mask_rate:.0%}{' whole-word' * self.whole_words} masking, "
            f"{'with' if self.dropout else 'no'} dropout, length {self.max_length}, "
            f"{self.batch_tokens:,} tokens a step, learning rate {self.schedule.lr:g}, seed {self.seed}"
        )
