"""The two recipes, and how a run's shape and hyperparameters follow from its options, budget and corpus."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter

import torch

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.errors import InputError, check_choice, check_range
from bertsmith.kernels.fused_ops import matmul
from bertsmith.nn.config import Architecture, BertConfig, preset_config
from bertsmith.nn.memory import check_memory, describe_shape, min_training_bytes
from bertsmith.notes import counted, flag, note, option, warn
from bertsmith.options import PretrainOptions, RunOptions
from bertsmith.pretraining.corpus import MIN_TOKENS_TO_SPLIT, CorpusPart
from bertsmith.pretraining.initialization import HiddenLayout
from bertsmith.pretraining.word_vectors import SAMPLE_TOKENS
from bertsmith.report.page import SettingRow, describe_network
from bertsmith.runtime.hardware import Hardware
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.training.budget import Budget
from bertsmith.training.optimizer import OptimizerSettings
from bertsmith.training.settings import (
    MIN_LENGTH,
    RunSettings,
    given_budget,
    set_by,
    two_digits,
    validate_options,
    with_given_options,
)
from bertsmith.training.split import held_out_fraction

_SHAPE_OPTIONS = ("preset", "layers", "hidden", "heads")
_DEFAULT_BUDGET = Budget(time=600, epochs=40)
_DEFAULT_LENGTH = 128
_SHORT_PROBABILITY = 0.1
_MAX_BATCH_TOKENS = 2**17
_CONTINUED_LR_DIVISOR = 5
# The training tokens from which a preset beats the one before it in the same time. See docs/pretraining.md.
_PRESET_MIN_TOKENS = {"mini": 1e6, "small": 4e7, "medium": 2e8, "base": 1e9, "large": 6e9}
# Past this many epochs, a repeat teaches little (Muennighoff et al., 2023).
_USEFUL_EPOCHS = 16
# Training's FLOP/s, as a fraction of those of large matrix multiplications.
_UTILIZATION = 0.5
_SAMPLED_SOFTMAX_FRACTION, _MAX_SOFTMAX_DRAWS, _MIN_SAMPLED_VOCABULARY = 3 / 16, 6144, 8000


@dataclass(frozen=True)
class Recipe:
    mask_rate: float
    dropout: bool
    corpus_init: bool  # the initial weights of `initialization.py`
    schedule: OptimizerSettings  # its learning rate is for 4 layers of width 256
    auto_scale: bool  # scales the learning rate with the model's size, and the batch size with the run's length
    # A tiny corpus is read hundreds of times. If it were always cut alike, length would give NSP's labels away.
    tiny_corpus_short_probability: float
    nsp_weight: float
    sampled_softmax: bool
    overlap_weight: float


RECIPES = {
    "fast": Recipe(
        mask_rate=0.30,
        dropout=False,
        corpus_init=True,
        schedule=OptimizerSettings(lr=1e-3, warmup_share=0.05, decay_share=0.50, beta2=0.98, epsilon=1e-8),
        auto_scale=True,
        tiny_corpus_short_probability=0.5,
        # A step has some thirty masked words for each pair, so the pairs' gradient is mostly noise beside theirs.
        nsp_weight=0.1,
        sampled_softmax=True,
        overlap_weight=0.2,
    ),
    "paper": Recipe(
        mask_rate=0.15,
        dropout=True,
        corpus_init=False,
        schedule=OptimizerSettings(lr=1e-4, warmup_share=0.01, decay_share=0.99, beta2=0.999, epsilon=1e-6),
        auto_scale=False,
        tiny_corpus_short_probability=0.1,
        nsp_weight=1.0,
        sampled_softmax=False,
        overlap_weight=0.0,
    ),
}


def validate(options: PretrainOptions) -> PretrainOptions:
    """Refuses options that are wrong or that clash. Returns them as the run stores them."""
    options = validate_options(options)
    held_out_fraction(options.valid)
    check_choice(option("recipe"), options.recipe, RECIPES)
    check_choice(option("objective"), options.objective, ("mlm+nsp", "mlm+sop", "mlm"))
    check_choice(option("masking"), options.masking or "token", ("token", "word"))
    check_choice(option("positions"), options.positions or "learned", ("learned", "sinusoidal"))
    clashing = [name for name in ("vocab_size", "cased", *_SHAPE_OPTIONS, "positions") if getattr(options, name)]
    if options.vocab is not None:
        clashing.append("vocab")
    if options.model is not None and clashing:
        names = " and ".join(map(option, clashing))
        raise InputError(f"{option('model')} brings its own shape and vocabulary. Leave out {names}.")
    if options.vocab is not None and options.vocab_size is not None:
        raise InputError(f"{option('vocab')} brings its own size. Leave out {option('vocab_size')}.")
    if options.add_words and options.model is None:
        raise InputError(
            f"{option('add_words')} extends the vocabulary of a {option('model')}. "
            f"For a new model, use {option('vocab_size')}."
        )
    if options.dictionary is not None and options.masking == "token":
        raise InputError(
            f"{option('dictionary')} lists words to mask whole. Leave out {option('masking', 'token')}."
        )
    _new_config(options)  # refuses an impossible shape
    return options if options.dictionary is None else replace(options, masking="word")


def check_model(options: PretrainOptions, model: TrainedBert | None, hardware: Hardware) -> None:
    """Refuses a starting model, or the shape of a new one, that cannot be trained as the options say."""
    config = model.network.config if model else _new_config(options)
    check_memory(config, 0, hardware)
    if model and options.objective != "mlm" and not model.network.config.has_next_sentence:
        problem = (
            f"{model.name} is a {model.network.config.family} model, which has no head for pairs of sentences."
        )
        if options.objective == "mlm+sop":
            raise InputError(f"{problem} Leave out {option('objective')}.")
        warn(f"{problem} Training on masked words alone.")
    length = _max_length(options, config)
    check_range(f"With this model, {option('max_length')}", length, MIN_LENGTH, config.max_position_embeddings)


def _new_config(options: PretrainOptions, tokenizer: Tokenizer | None = None) -> BertConfig:
    """The shape that the options give. Before there is a tokenizer, its vocabulary is left out."""
    config = preset_config(options.preset or "mini", options.layers, options.hidden, options.heads)
    positions = max(config.max_position_embeddings, options.max_length or 0)
    vocab_size, pad_id = (1, 0) if tokenizer is None else (len(tokenizer), tokenizer.pad_id)
    return replace(config, vocab_size=vocab_size, pad_token_id=pad_id, max_position_embeddings=positions)


def _max_length(options: PretrainOptions, config: BertConfig) -> int:
    return options.max_length or min(_DEFAULT_LENGTH, config.max_position_embeddings)


def _base_batch_tokens(options: PretrainOptions, config: BertConfig) -> int:
    return options.batch_tokens or (4096 if config.hidden_size > 256 else 2048)


@dataclass(frozen=True)
class Workload:
    """Estimates how many tokens a run will train on."""

    budget: Budget
    corpus_tokens: int
    step_tokens: int  # for a budget in steps
    hardware: Hardware

    def tokens(self, config: BertConfig) -> float:
        budget = self.budget
        limits = (
            budget.tokens,
            budget.steps and budget.steps * self.step_tokens,
            budget.epochs and budget.epochs * self.corpus_tokens,
            budget.time and budget.time * self._flops_per_second / flops_per_token(config),
        )
        return min(limit for limit in limits if limit)

    def useful_tokens(self, config: BertConfig) -> float:
        return min(self.tokens(config), _USEFUL_EPOCHS * self.corpus_tokens)

    @cached_property
    def _flops_per_second(self) -> float:
        # All ranks must choose the same settings, and they run at the speed of the slowest.
        ranks = self.hardware.ranks
        return _UTILIZATION * ranks.size * ranks.all_min(matmul_speed(self.hardware))


def flops_per_token(config: BertConfig) -> float:
    """The floating-point operations of pre-training, without the attention scores."""
    parts = describe_shape(config)["parameters_by_part"]
    # The token embeddings are multiplied with the masked tokens alone.
    weights = parts["attention"] + parts["feed_forward"] + RECIPES["fast"].mask_rate * parts["token_embeddings"]
    # A multiplication and an addition for each weight, once forward and twice backward.
    return 6 * weights


def matmul_speed(hardware: Hardware) -> float:
    """Measures FLOP/s, by the fastest matrix multiplication in a tenth of a second."""
    size = {"cpu": 512, "cuda": 8192}.get(hardware.device.type, 2048)
    square = torch.ones(size, size, device=hardware.device, dtype=hardware.dtype)
    durations: list[float] = []
    deadline = perf_counter() + 0.1
    # The first try also loads the kernel.
    while len(durations) < 2 or perf_counter() < deadline:
        started = perf_counter()
        matmul(square, square, hardware.integer_dtype)[0, 0].item()
        durations.append(perf_counter() - started)
    return 2 * size**3 / min(durations)


def choose_preset(options: PretrainOptions, tokenizer: Tokenizer, workload: Workload) -> BertConfig:
    """The largest preset that the run has enough tokens for, and that leaves half of every rank's memory free."""
    hardware = workload.hardware
    memory = hardware.ranks.all_min(hardware.memory)
    for preset, min_tokens in reversed(_PRESET_MIN_TOKENS.items()):
        config = _new_config(replace(options, preset=preset), tokenizer)
        fits = 2 * min_training_bytes(config, _max_length(options, config), hardware) <= memory
        if workload.useful_tokens(config) >= min_tokens and fits:
            choice = option("preset", preset)
            break
    else:
        # With its usual two heads, matching would leave each layer one head to attend to the neighbours.
        config = _new_config(replace(options, preset="tiny", heads=4), tokenizer)
        choice = f"{option('preset', 'tiny')} with 4 heads"
    tokens = float(f"{workload.tokens(config):.1g}")
    note(f"Chose {choice} for this budget, corpus and hardware: it will train on about {tokens:,.0f} tokens.")
    return config


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(RunSettings):
    max_length: int
    mask_rate: float
    short_share: float  # see `Sampling.short_probability`
    next_sentence: bool
    dropout: bool
    sentence_order: bool = False
    whole_words: bool = False
    next_sentence_weight: float = 1.0  # beside 1 for the MLM loss
    softmax_draws: int = 0  # for a sampled softmax. 0 is the whole vocabulary
    overlap_weight: float = 0.0  # see `OverlapLoss`

    @property
    def objective(self) -> str:
        if not self.next_sentence:
            return "masked words"
        return "masked words and sentence order" if self.sentence_order else "masked words and next sentence"

    def report_rows(self, options: RunOptions) -> list[SettingRow]:
        recipe = self.reasons["recipe"]
        masking, masking_why = f"{self.mask_rate:.0%} of tokens", f"{recipe}. The metrics above are at 15%."
        if self.whole_words:
            masking += ", in whole words"
            masking_why += " Whole words are set by --masking or --dictionary."
        objective_why = self.reasons["next_sentence"]
        if self.next_sentence and self.next_sentence_weight != 1:
            objective_why += f" The second counts for {self.next_sentence_weight:g} of the first."
        if self.overlap_weight:
            objective_why += " A small auxiliary loss asks which words the two segments of a pair share."
        if self.softmax_draws:
            objective_why += " For speed, training uses a sampled softmax."
        length_why = "As in most of the paper's steps. Longer examples cost more per token."
        return [
            SettingRow("Objective", self.objective, objective_why),
            SettingRow("Masking", masking, masking_why),
            SettingRow("Dropout", "yes" if self.dropout else "none", f"{recipe}."),
            SettingRow("Length", counted(self.max_length, "token"), set_by(options, "max_length") or length_why),
            *super().report_rows(options),
        ]

    def __str__(self) -> str:
        masking = "whole-word masking" if self.whole_words else "masking"
        dropout = "with dropout" if self.dropout else "no dropout"
        return (
            f"{self.objective}, {self.mask_rate:.0%} {masking}, {dropout}, length {self.max_length}, "
            f"{self.batch_tokens:,} tokens a step, learning rate {self.schedule.lr:g}, seed {self.seed}"
        )


def choose(
    options: PretrainOptions, hardware: Hardware, tokenizer: Tokenizer, text: CorpusPart, model: TrainedBert | None
) -> tuple[BertConfig, PretrainSettings]:
    """Returns the shape and the settings for training on `text`. `model` is None for a new network."""
    recipe, from_scratch = RECIPES[options.recipe], options.model is None
    config = model.network.config if model else _new_config(options, tokenizer)
    budget = given_budget(options) or _DEFAULT_BUDGET
    workload = Workload(budget, text.tokens, _base_batch_tokens(options, config), hardware)
    if not model and not set_by(options, *_SHAPE_OPTIONS):
        config = choose_preset(options, tokenizer, workload)

    schedule, schedule_why = _schedule(options, config, workload)
    batch_tokens, batch_why = _batch_tokens(options, config, workload)
    next_sentence, objective_why = _trains_on_pairs(options, config, text)
    # The softmax is sampled by this corpus's counts, which say little of what a starting model would predict.
    sampling_pays = hardware.device.type == "cpu" and config.vocab_size >= _MIN_SAMPLED_VOCABULARY
    draws = min(round(_SAMPLED_SOFTMAX_FRACTION * config.vocab_size), _MAX_SOFTMAX_DRAWS)
    # The overlap loss keeps the matching heads in use. A starting model may never have had them.
    matches_pairs = from_scratch and next_sentence and HiddenLayout(Architecture.of(config)).has_matching_heads
    is_tiny = len(text.corpus.tokens) < MIN_TOKENS_TO_SPLIT
    return config, PretrainSettings(
        budget=budget,
        schedule=schedule,
        batch_tokens=batch_tokens,
        seed=options.seed,
        max_length=_max_length(options, config),
        mask_rate=recipe.mask_rate,
        short_share=recipe.tiny_corpus_short_probability if is_tiny else _SHORT_PROBABILITY,
        next_sentence=next_sentence,
        dropout=recipe.dropout,
        sentence_order=options.objective == "mlm+sop",
        whole_words=options.masking == "word",
        # The initial weights already predict next sentences. Sentence order must be learned from nothing.
        next_sentence_weight=recipe.nsp_weight if options.objective == "mlm+nsp" else 1.0,
        softmax_draws=draws if recipe.sampled_softmax and from_scratch and sampling_pays else 0,
        overlap_weight=recipe.overlap_weight if matches_pairs else 0.0,
        reasons={
            "recipe": _by_recipe(options),
            "budget": "The default. A small corpus is memorised before the time is up.",
            "schedule": schedule_why,
            "batch_tokens": batch_why,
            "next_sentence": objective_why,
        },
    )


def _by_recipe(options: PretrainOptions) -> str:
    return f"That of {flag('recipe', options.recipe)}"


def _schedule(options: PretrainOptions, config: BertConfig, workload: Workload) -> tuple[OptimizerSettings, str]:
    recipe = RECIPES[options.recipe]
    schedule, lr, why = recipe.schedule, recipe.schedule.lr, _by_recipe(options)
    if recipe.auto_scale:
        lr *= min(2, 256 / config.hidden_size * math.sqrt(4 / config.num_hidden_layers))
        why += ": a wider or deeper model takes smaller steps"
    if options.model is not None:
        lr /= _CONTINUED_LR_DIVISOR
        why += ". It is lowered, to keep what the --model knows"
    elif recipe.corpus_init:
        # A run that reads less text than was counted would only add noise to the initial word vectors.
        passes = workload.tokens(config) / min(workload.corpus_tokens, SAMPLE_TOKENS)
        schedule = replace(schedule, embedding_share=round(min(max(0.8 * math.sqrt(passes), 0.1), 1), 2))
    return with_given_options(replace(schedule, lr=two_digits(lr)), options), f"{why}."


def _batch_tokens(options: PretrainOptions, config: BertConfig, workload: Workload) -> tuple[int, str]:
    base = _base_batch_tokens(options, config)
    if options.batch_tokens or options.steps or not RECIPES[options.recipe].auto_scale:
        return base, "The default for this width."
    # A longer run gains from larger steps, and so keeps a GPU busy.
    square_root = 2 ** round(math.log2(workload.useful_tokens(config)) / 2)
    why = "Above a minimum, it grows with the square root of the run's tokens."
    return min(max(square_root, base // 2), _MAX_BATCH_TOKENS), why


def _trains_on_pairs(options: PretrainOptions, config: BertConfig, text: CorpusPart) -> tuple[bool, str]:
    if options.objective == "mlm":
        return False, "Set by --objective."
    if not Architecture.of(config).has_next_sentence:
        return False, "The --model has no head for pairs of sentences."
    if not text.corpus.has_pairs:
        warn(
            "Every document is a single sentence, so none has a next one. Training on masked words alone. "
            "For pairs, put a document's sentences on adjacent lines, or give two text columns."
        )
        return False, "No document has two sentences to pair."
    return True, "The paper's two objectives." if options.objective == "mlm+nsp" else "Set by --objective."


def model_report_rows(options: PretrainOptions, model: TrainedBert) -> list[SettingRow]:
    """The report's rows for the network that the run starts from."""
    shape = describe_network(model.network.config)
    casing = "uncased" if model.tokenizer.vocabulary.lowercase else "cased"
    vocabulary = f"{counted(len(model.tokenizer), 'token')}, {casing}"
    if options.model is not None:
        why = "That of the --model."
        return [
            SettingRow("Shape", shape, why),
            SettingRow("Vocabulary", vocabulary, set_by(options, "add_words") or why),
        ]
    shape_why = "The largest preset that this budget and corpus can train well, and that fits in memory."
    vocabulary_why = "Learned from the corpus, at a size that its length can support."
    weights = "random", f"{_by_recipe(options)}."
    if RECIPES[options.recipe].corpus_init:
        weights = "word vectors", "Counted from the corpus, which saves the first part of training."
    return [
        SettingRow("Shape", shape, set_by(options, *_SHAPE_OPTIONS) or shape_why),
        SettingRow("Vocabulary", vocabulary, set_by(options, "vocab", "vocab_size") or vocabulary_why),
        SettingRow("Starting weights", *weights),
    ]
