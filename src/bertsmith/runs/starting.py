"""The network that pre-training starts from."""

import math
from dataclasses import replace

import torch

from bertsmith.corpus.parts import CorpusPart
from bertsmith.corpus.word_vectors import word_vectors
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import BertConfig
from bertsmith.nn.parameters import describe_shape
from bertsmith.nn.start import (
    position_width,
    start_at_token_frequency,
    start_reading_neighbours,
    start_with_sinusoids,
    start_with_word_vectors,
)
from bertsmith.notes import status, warn
from bertsmith.runs.recipes import RECIPES, Options, Settings
from bertsmith.runs.sizing import Workload
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.store.folder import HEAD_NAMES, MASKED_WORD, NEXT_SENTENCE, TrainedBert
from bertsmith.tasks.objectives.pretraining import BYTES_A_PARAMETER
from bertsmith.text.tokenizer import Tokenizer


def new_config(options: Options, tokenizer: Tokenizer) -> BertConfig:
    shape = options.shape()
    positions = max(shape.max_position_embeddings, options.max_length or 0)
    return replace(
        shape, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_id, max_position_embeddings=positions
    )


def best_config(options: Options, tokenizer: Tokenizer, workload: Workload) -> BertConfig:
    """The largest preset that the run can train well, and that leaves half of every rank's memory free."""
    hardware = workload.hardware
    memory = -hardware.ranks.highest(-(hardware.memory or math.inf))[0]
    for preset in workload.worthy_presets(len(tokenizer)):
        config = new_config(replace(options, preset=preset), tokenizer)
        if 2 * _least_memory(config, options.length(config), hardware) <= memory:
            break
    status(
        f"Chose --preset {preset}, which suits this budget, corpus and hardware: "
        f"it will train on about {float(f'{workload.tokens(config):.1g}'):,.0f} tokens."
    )
    return config


def _least_memory(config: BertConfig, length: int, hardware: Hardware) -> int:
    scores = (
        config.num_hidden_layers * config.num_attention_heads * length**2 if hardware.device.type == "cpu" else 0
    )
    return BYTES_A_PARAMETER * describe_shape(config)["parameters"] + scores * hardware.dtype.itemsize


def check_memory(config: BertConfig, length: int, hardware: Hardware) -> None:
    """Counts only what training cannot do without, so nothing that would fit is refused."""
    needed = _least_memory(config, length, hardware)
    if hardware.memory and needed > hardware.memory:
        raise InputError(
            f"Training this model takes over {needed / 2**30:,.0f} GB, and the {hardware.device.type} has "
            f"{hardware.memory / 2**30:.0f}. Choose a smaller --preset, --hidden, --layers or --max-length."
        )


def new_model(
    name: str, options: Options, config: BertConfig, tokenizer: Tokenizer, text: CorpusPart
) -> TrainedBert:
    sinusoidal = options.positions == "sinusoidal"
    with CPU.seeded(options.seed):
        network = PretrainingBert(config)
    if sinusoidal:
        start_with_sinusoids(network.bert)
    if RECIPES[options.recipe].head_start:
        status("Counting which tokens stand together, for the starting weights.")
        vectors = word_vectors(text, config.hidden_size - position_width(config, sinusoidal), options.seed)
        start_with_word_vectors(network, torch.from_numpy(vectors))
        start_reading_neighbours(network.bert, sinusoidal)
    return TrainedBert(name, network, tokenizer, sinusoidal=sinusoidal)


def check_objective(model: TrainedBert, objective: str) -> None:
    config = model.network.config
    if config.has_next_sentence or objective == "mlm":
        return
    lack = f"{model.name} is a {config.family} model, which has no head for pairs of sentences."
    if objective == "mlm+sop":
        raise InputError(f"{lack} Leave out --objective.")
    warn(f"{lack} Training on masked words alone.")


def start_new_heads(model: TrainedBert, options: Options, settings: Settings, counts: Ints) -> None:
    new_heads = [
        head for head in (MASKED_WORD, *[NEXT_SENTENCE] * settings.next_sentence) if head not in model.heads
    ]
    if MASKED_WORD in new_heads and RECIPES[options.recipe].head_start:
        start_at_token_frequency(model.network, counts)
    for head in new_heads if model.positions else ():
        warn(f"{model.name} has no trained {HEAD_NAMES[head]}, so that head is new.")
