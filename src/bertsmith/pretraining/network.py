"""The network that pre-training starts from."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from bertsmith.checkpoint.folder import HEAD_NAMES, MASKED_WORD, NEXT_SENTENCE, TrainedBert
from bertsmith.data.sources import Source
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import BertConfig
from bertsmith.nn.memory import least_bytes
from bertsmith.notes import counted, note, warn
from bertsmith.pretraining.corpus import CorpusPart
from bertsmith.pretraining.initialization import (
    Dimensions,
    start_at_token_frequency,
    start_matching,
    start_reading_neighbours,
    start_with_sinusoids,
    start_with_waves,
    start_with_word_vectors,
)
from bertsmith.pretraining.recipes import RECIPES, PretrainOptions, PretrainSettings, Workload
from bertsmith.pretraining.vocabulary import texts_of
from bertsmith.pretraining.word_vectors import WordForms, word_vectors
from bertsmith.report.run_page import SettingRow
from bertsmith.runtime.hardware import CPU
from bertsmith.text.spans import Spelling
from bertsmith.text.tokenizer import Tokenizer

# `--add-words`: giving a corpus's most wastefully split words tokens of their own.
_SAMPLE_TOKENS = 2**23
# A rarer word would keep its starting vector, which says less than its pieces do.
_FEWEST_USES = 5
_SHOWN = 5


def check_can_add_words(model: TrainedBert) -> None:
    if pipeline := model.tokenizer.vocabulary.pipeline:
        raise InputError(
            f"--add-words works only with BERT's own tokenizer, and {model.name} has a {pipeline.kind} tokenizer "
            "with other rules. Leave it out."
        )


def with_words_added(model: TrainedBert, text: CorpusPart, wanted: int) -> TrainedBert:
    vocabulary, spelling = model.tokenizer.vocabulary, model.tokenizer.spelling
    sample = text.only(text.spread_runs(_SAMPLE_TOKENS))
    waste = {
        pieces: uses * (len(pieces) - 1)
        for pieces, uses in _split_words(sample, spelling).items()
        if uses >= _FEWEST_USES and any(map(str.isalpha, spelling.text(pieces)))
    }
    chosen = sorted(waste, key=lambda pieces: (-waste[pieces], pieces))[:wanted]
    words = tuple(spelling.text(pieces).strip() for pieces in chosen)
    if len(words) < wanted:
        warn(
            f"Of the {wanted:,} words to add, the corpus has only {len(words):,} that are split and stand "
            f"{_FEWEST_USES} times or more. Hanzi always stay single."
        )
    if not words:
        return model
    saved = sum(waste[pieces] for pieces in chosen) / sample.tokens
    shown = ", ".join(words[:_SHOWN])
    note(f"Added {counted(len(words), 'word')}, first {shown}. That saves {saved:.1%} of the tokens.")
    tokenizer = Tokenizer(replace(vocabulary, lines=vocabulary.tokens + words))
    return replace(model, tokenizer=tokenizer, network=_grown(model.network, len(vocabulary.tokens), chosen))


def _split_words(text: CorpusPart, spelling: Spelling) -> Counter[tuple[int, ...]]:
    edges = text.corpus.sentence_edges
    words: Counter[tuple[int, ...]] = Counter()
    for start, end in zip(edges[text.starts], edges[text.ends], strict=True):
        ids = text.corpus.tokens[start:end].astype(np.int64)
        cuts = np.append(np.flatnonzero(spelling.word_starts(ids)), len(ids))
        words.update(tuple(ids[cuts[n] : cuts[n + 1]].tolist()) for n in np.flatnonzero(np.diff(cuts) > 1))
    return words


def _grown(network: PretrainingBert, kept: int, words: list[tuple[int, ...]]) -> PretrainingBert:
    """Each word's vector and output bias start at the mean of its pieces'. They take the place of spare rows."""
    tensors = network.state_dict()
    for name in ("bert.embeddings.tokens", "masked_word.bias"):
        means = torch.stack([tensors[name][list(pieces)].mean(0) for pieces in words])
        tensors[name] = torch.cat([tensors[name][:kept], means])
    with torch.device("meta"):
        grown = PretrainingBert(replace(network.config, vocab_size=kept + len(words)))
    grown.load_state_dict(tensors, assign=True)
    return grown


BEST_CONFIG_WHY = "The largest preset that this budget and corpus can train well, and that fits in memory."
# With its usual two, comparing texts would leave each layer one head to read the neighbours.
_TINY_HEADS = 4


def new_config(options: PretrainOptions, tokenizer: Tokenizer) -> BertConfig:
    shape = options.shape()
    positions = max(shape.max_position_embeddings, options.max_length or 0)
    return replace(
        shape, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_id, max_position_embeddings=positions
    )


def best_config(options: PretrainOptions, tokenizer: Tokenizer, workload: Workload) -> BertConfig:
    """The largest preset that the run can train well, and that leaves half of every rank's memory free."""
    hardware = workload.hardware
    memory = hardware.ranks.lowest(hardware.memory or math.inf)
    for preset in workload.worthy_presets(len(tokenizer)):
        heads = _TINY_HEADS if preset == "tiny" else None
        config = new_config(replace(options, preset=preset, heads=heads), tokenizer)
        if 2 * least_bytes(config, options.length(config).value, hardware) <= memory:
            break
    tokens = float(f"{workload.tokens(config):.1g}")
    choice = f"--preset {preset} with {heads} heads" if heads else f"--preset {preset}"
    note(
        f"Chose {choice}, which suits this budget, corpus and hardware: "
        f"it will train on about {tokens:,.0f} tokens."
    )
    return config


def new_model(
    source: Source, options: PretrainOptions, config: BertConfig, tokenizer: Tokenizer, text: CorpusPart
) -> TrainedBert:
    sinusoidal = options.positions == "sinusoidal"
    head_start = RECIPES[options.recipe].head_start
    with CPU.seeded(options.seed):
        network = PretrainingBert(config)
        if sinusoidal:
            start_with_sinusoids(network.bert)
        if head_start:
            note("Counting which tokens stand together, for the starting weights.")
            dimensions = Dimensions(config, sinusoidal)
            forms = WordForms.of(tokenizer, texts_of(source, Counter()))
            vectors = word_vectors(text, forms, dimensions.word_width, options.seed)
            give_head_start(network, dimensions, torch.from_numpy(vectors), text.corpus.counts)
    return TrainedBert(source.name, network, tokenizer, sinusoidal=sinusoidal)


def give_head_start(network: PretrainingBert, dimensions: Dimensions, vectors: torch.Tensor, counts: Ints) -> None:
    start_with_word_vectors(network, dimensions, vectors)
    start_with_waves(network.bert, dimensions)
    start_reading_neighbours(network.bert, dimensions)
    if dimensions.can_match:
        start_matching(network, dimensions, counts)


def check_objective(model: TrainedBert, objective: str) -> None:
    config = model.network.config
    if config.has_next_sentence or objective == "mlm":
        return
    lack = f"{model.name} is a {config.family} model, which has no head for pairs of sentences."
    if objective == "mlm+sop":
        raise InputError(f"{lack} Leave out --objective.")
    warn(f"{lack} Training on masked words alone.")


def starting_weights_row(options: PretrainOptions) -> SettingRow:
    if RECIPES[options.recipe].head_start:
        why = "Counted from the corpus, which saves the first part of training."
        return SettingRow("Starting weights", "word vectors", why)
    return SettingRow("Starting weights", "random", f"{options.of_recipe}.")


def start_new_heads(model: TrainedBert, options: PretrainOptions, settings: PretrainSettings, counts: Ints) -> None:
    wanted = [MASKED_WORD, NEXT_SENTENCE] if settings.next_sentence else [MASKED_WORD]
    new_heads = [head for head in wanted if head not in model.heads]
    if MASKED_WORD in new_heads and RECIPES[options.recipe].head_start:
        start_at_token_frequency(model.network, counts)
    if model.positions:  # the model has been trained before
        for head in new_heads:
            warn(f"{model.name} has no trained {HEAD_NAMES[head]}, so that head is new.")
