"""What `pretrain` was asked for, and the settings that follow from it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter

import torch

from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.kernels.linear import matmul
from bertsmith.nn.config import BertConfig, shaped
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import counted, flag
from bertsmith.pretraining.initialization import Dimensions
from bertsmith.pretraining.word_vectors import SAMPLE_TOKENS
from bertsmith.report.run_page import SettingRow
from bertsmith.runtime.hardware import Hardware
from bertsmith.training.budget import Budget
from bertsmith.training.settings import SHORTEST_PAIR, Chosen, RunSchedule, RunSettings, TrainingOptions, two_digits

# How many tokens a run will get through, and the shape that suits that many.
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


_PRESET_TO_ALTER = "mini"
_DEFAULT_BUDGET = Chosen(
    Budget(time=600, epochs=40), "The default. A small corpus is learned by heart before the time is up."
)
_DEFAULT_LENGTH = 128
_MOST_BATCH_TOKENS = 2**17
_ADAPTING_SLOWDOWN = 5
_EMBEDDING_PACE = 0.8
_SAMPLED_SHARE = 3 / 16
_MOST_SOFTMAX_DRAWS = 6144
_SMALLEST_SAMPLED_VOCABULARY = 8000


@dataclass(frozen=True)
class Recipe:
    mask_rate: float
    dropout: bool
    head_start: bool  # the starting weights of `nn.start`
    schedule: RunSchedule  # its learning rate is for 4 layers of width 256
    follows_workload: bool  # the learning rate follows the shape, and the batch size the length of the run
    # A tiny corpus is read hundreds of times. Cut alike each time, its pairs are told apart by length alone.
    tiny_corpus_short_share: float
    next_sentence_weight: float
    samples_softmax: bool
    overlap_weight: float
    short_share: float = 0.1


RECIPES = {
    "fast": Recipe(
        mask_rate=0.30,
        dropout=False,
        head_start=True,
        schedule=RunSchedule(lr=1e-3, warmup_share=0.05, decay_share=0.50, beta2=0.98, epsilon=1e-8),
        follows_workload=True,
        tiny_corpus_short_share=0.5,
        # A step has some thirty masked words for each pair, so the pairs' gradient is mostly noise beside theirs.
        next_sentence_weight=0.1,
        samples_softmax=True,
        overlap_weight=0.2,
    ),
    "paper": Recipe(
        mask_rate=0.15,
        dropout=True,
        head_start=False,
        schedule=RunSchedule(lr=1e-4, warmup_share=0.01, decay_share=0.99, beta2=0.999, epsilon=1e-6),
        follows_workload=False,
        tiny_corpus_short_share=0.1,
        next_sentence_weight=1.0,
        samples_softmax=False,
        overlap_weight=0.0,
    ),
}


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(TrainingOptions):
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

    def checked(self, has_model: bool, has_vocabulary: bool, has_dictionary: bool) -> "PretrainOptions":
        check_choice("--recipe", self.recipe, RECIPES)
        check_choice("--objective", self.objective, ("mlm+nsp", "mlm+sop", "mlm"))
        check_choice("--masking", self.masking or "token", ("token", "word"))
        check_choice("--positions", self.positions or "learned", ("learned", "sinusoidal"))
        fixed_by_model = ("vocab_size", "cased", "preset", "layers", "hidden", "heads", "positions")
        clashing = [flag(name) for name in fixed_by_model if getattr(self, name)]
        if has_vocabulary:
            clashing.append("--vocab")
        if has_model and clashing:
            raise InputError(f"--model brings its own shape and vocabulary. Leave out {' and '.join(clashing)}.")
        if has_vocabulary and self.vocab_size is not None:
            raise InputError("--vocab brings its own size. Leave out --vocab-size.")
        if self.add_words and not has_model:
            raise InputError("--add-words extends the vocabulary of a --model. For a new one, use --vocab-size.")
        if has_dictionary and self.masking == "token":
            raise InputError("--dictionary lists words to mask whole. Leave out --masking token.")
        self.shape()  # refuses an impossible one
        return replace(self, masking="word") if has_dictionary else self

    @property
    def of_recipe(self) -> str:
        return f"That of --recipe {self.recipe}"

    def shape_set_by(self) -> str:
        return self.set_by("preset", "layers", "hidden", "heads")

    def shape(self) -> BertConfig:
        return shaped(self.preset or _PRESET_TO_ALTER, self.layers, self.hidden, self.heads)

    def length(self, config: BertConfig) -> Chosen[int]:
        most = config.max_position_embeddings
        why = "As in most of the paper's steps. A longer example costs more a token."
        length = self.given_or("max_length", Chosen(min(_DEFAULT_LENGTH, most), why))
        check_range("With this model, --max-length", length.value, SHORTEST_PAIR, most)
        return length

    def usual_batch_tokens(self, config: BertConfig) -> Chosen[int]:
        usual = 4096 if config.hidden_size > 256 else 2048
        return self.given_or("batch_tokens", Chosen(usual, "The default for this width."))

    def workload(self, config: BertConfig, corpus_tokens: int, hardware: Hardware) -> Workload:
        budget = self.budget_or(_DEFAULT_BUDGET).value
        return Workload(budget, corpus_tokens, self.usual_batch_tokens(config).value, hardware)


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(RunSettings):
    max_length: int
    mask_rate: float
    short_share: float
    next_sentence: bool
    dropout: bool
    sentence_order: bool = False
    whole_words: bool = False
    next_sentence_weight: float = 1.0  # of its loss, beside 1 for masked words
    softmax_draws: int = 0  # for a sampled softmax. 0 is the whole vocabulary
    overlap_weight: float = 0.0  # of the loss on which words a pair's texts share

    @classmethod
    def derive(
        cls, options: PretrainOptions, config: BertConfig, workload: Workload, adapting: bool
    ) -> "PretrainSettings":
        """`adapting` is whether the run starts from a --model."""
        recipe = RECIPES[options.recipe]
        lr = _learning_rate(options, config, adapting)
        embedding_share = _embedding_share(config, workload) if recipe.head_start and not adapting else 1.0
        objective_why = "The paper's two objectives." if options.objective == "mlm+nsp" else "Set by --objective."
        return cls.from_choices(
            budget=options.budget_or(_DEFAULT_BUDGET),
            schedule=Chosen(replace(recipe.schedule, lr=lr.value, embedding_share=embedding_share), lr.why),
            max_length=options.length(config),
            batch_tokens=_batch_tokens(options, config, workload),
            mask_rate=Chosen(recipe.mask_rate, f"{options.of_recipe}. The metrics above are at 15%."),
            short_share=recipe.short_share,
            next_sentence=Chosen(options.objective != "mlm", objective_why),
            dropout=Chosen(recipe.dropout, f"{options.of_recipe}."),
            seed=options.chosen_seed(),
            sentence_order=options.objective == "mlm+sop",
            whole_words=Chosen(options.masking == "word", "Whole words are set by --masking or --dictionary."),
            # Only next sentences have a head start. Sentence order must be learned from nothing.
            next_sentence_weight=recipe.next_sentence_weight if options.objective == "mlm+nsp" else 1.0,
            softmax_draws=_softmax_draws(options, config, workload.hardware, adapting),
            overlap_weight=_overlap_weight(options, config, adapting),
        )

    def without_pairs(self, why: str) -> "PretrainSettings":
        reasons = {**self.reasons, "next_sentence": why}
        return replace(self, next_sentence=False, overlap_weight=0.0, reasons=reasons)

    @property
    def objective(self) -> str:
        if not self.next_sentence:
            return "masked words"
        return "masked words and sentence order" if self.sentence_order else "masked words and next sentence"

    def rows(self) -> list[SettingRow]:
        masking = f"{self.mask_rate:.0%} of tokens"
        masking_why = self.reasons["mask_rate"]
        if self.whole_words:
            masking += ", in whole words"
            masking_why += f" {self.reasons['whole_words']}"
        objective_why = self.reasons["next_sentence"]
        if self.next_sentence and self.next_sentence_weight != 1:
            objective_why += f" The second counts for {self.next_sentence_weight:g} of the first."
        if self.overlap_weight:
            objective_why += " A small third loss asks which words the two texts of a pair share."
        if self.softmax_draws:
            objective_why += " For speed, training compares a masked word with a sample of the vocabulary."
        return [
            SettingRow("Objective", self.objective, objective_why),
            SettingRow("Masking", masking, masking_why),
            SettingRow("Dropout", "yes" if self.dropout else "none", self.reasons["dropout"]),
            SettingRow("Length", counted(self.max_length, "token"), self.reasons["max_length"]),
            *super().rows(),
        ]

    def __str__(self) -> str:
        masking = "whole-word masking" if self.whole_words else "masking"
        dropout = "with dropout" if self.dropout else "no dropout"
        return (
            f"{self.objective}, {self.mask_rate:.0%} {masking}, {dropout}, length {self.max_length}, "
            f"{self.batch_tokens:,} tokens a step, learning rate {self.schedule.lr:g}, seed {self.seed}"
        )


def _learning_rate(options: PretrainOptions, config: BertConfig, adapting: bool) -> Chosen[float]:
    recipe = RECIPES[options.recipe]
    lr = recipe.schedule.lr
    why = options.of_recipe
    if recipe.follows_workload:
        lr *= min(2, 256 / config.hidden_size * math.sqrt(4 / config.num_hidden_layers))
        why += ": a wider or deeper model takes smaller steps"
    if adapting:
        lr /= _ADAPTING_SLOWDOWN
        why += ". It is lowered, to keep what the --model knows"
    return options.given_or("lr", Chosen(two_digits(lr), f"{why}."))


def _batch_tokens(options: PretrainOptions, config: BertConfig, workload: Workload) -> Chosen[int]:
    usual = options.usual_batch_tokens(config)
    if options.batch_tokens or options.steps or not RECIPES[options.recipe].follows_workload:
        return usual
    # A longer run gains from larger steps, and so keeps a GPU busy.
    square_root = 2 ** round(math.log2(workload.useful_tokens(config)) / 2)
    batch_tokens = min(max(square_root, usual.value // 2), _MOST_BATCH_TOKENS)
    return Chosen(batch_tokens, "From a floor, it grows with the square root of the run's tokens.")


def _softmax_draws(options: PretrainOptions, config: BertConfig, hardware: Hardware, adapting: bool) -> int:
    """The sample follows this corpus's counts, which say little of what a --model would guess."""
    pays = hardware.device.type == "cpu" and config.vocab_size >= _SMALLEST_SAMPLED_VOCABULARY
    if adapting or not pays or not RECIPES[options.recipe].samples_softmax:
        return 0
    return min(round(_SAMPLED_SHARE * config.vocab_size), _MOST_SOFTMAX_DRAWS)


def _overlap_weight(options: PretrainOptions, config: BertConfig, adapting: bool) -> float:
    """That loss keeps the heads that a new model starts with. A --model may never have had them."""
    if adapting or options.objective == "mlm" or not Dimensions(config).can_match:
        return 0.0
    return RECIPES[options.recipe].overlap_weight


def _embedding_share(config: BertConfig, workload: Workload) -> float:
    """A run that reads less text than was counted would wash out what the counts put in the embeddings."""
    passes = workload.tokens(config) / min(workload.corpus_tokens, SAMPLE_TOKENS)
    share = _EMBEDDING_PACE * math.sqrt(passes)
    return round(min(max(share, 0.1), 1), 2)
