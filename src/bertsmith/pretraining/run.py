"""`pretrain`, from top to bottom: read, tokenize, split, build, fit, save."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from bertsmith.checkpoint.folder import HEAD_NAMES, MASKED_WORD, NEXT_SENTENCE, TrainedBert, read_model
from bertsmith.checkpoint.record import MODEL, Record, base_model
from bertsmith.data.files import training_and_validation
from bertsmith.data.texts import Source, open_source, read_terms
from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.indexing import Ints
from bertsmith.inputs import reiterable
from bertsmith.nn.bert import PretrainingBert
from bertsmith.nn.config import BertConfig
from bertsmith.nn.memory import check_memory, pretraining_micro_batch_tokens
from bertsmith.notes import counted, note, option, quietly, shortened, warn
from bertsmith.options import PretrainOptions, files_of
from bertsmith.pretraining import initialization, recipes
from bertsmith.pretraining.added_words import add_words
from bertsmith.pretraining.corpus import (
    MIN_TOKENS_TO_SPLIT,
    CorpusPart,
    all_sentence_keys,
    find_sentences,
    hold_out,
    prepare,
)
from bertsmith.pretraining.evaluate import exclude_seen, mark_seen
from bertsmith.pretraining.masking import Words
from bertsmith.pretraining.objective import (
    OverlapLoss,
    Pretraining,
    PretrainingLoss,
    SampledSoftmax,
    describe_pretraining,
)
from bertsmith.pretraining.recipes import RECIPES, PretrainSettings
from bertsmith.pretraining.stream import Sampling, Stream
from bertsmith.pretraining.vocabulary import cached_vocabulary, texts_of
from bertsmith.pretraining.word_vectors import word_vectors
from bertsmith.report import verdict
from bertsmith.report.page import ReportContent, describe_network
from bertsmith.results import CorpusSize
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.task_table import PRETRAINING_TASK
from bertsmith.text.tokenizer import Tokenizer, check_readable, lowercase_if_needed
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import open_vocabulary
from bertsmith.training.loop import Trainer
from bertsmith.training.run_folder import SPLIT_LOST, EarlierRun, Snapshot, open_run
from bertsmith.training.settings import stored_options
from bertsmith.training.split import Seen, held_out_fraction
from bertsmith.training.start import StartingModel


def pretrain(options: PretrainOptions) -> tuple[ModelFiles, Hardware]:
    options = recipes.validate(options)
    if options.output is None:
        raise InputError("Give an output folder for the model.")
    hardware = Hardware.for_training(options.device, options.precision)
    model_path = None if options.model is None else files_of(options.model)
    vocab_path = None if isinstance(options.vocab, Tokenizer) else options.vocab
    with open_run(options, options.output, hardware, model_path, vocab_path) as folder:
        # 1. Read. The folder may already hold this run, finished or not.
        inputs = read_inputs(options)
        folder.start(_record(options, inputs))
        if folder.is_finished:
            return folder.files, hardware

        # 2. Load the model to continue, if any. The quick checks come before the long work on the corpus.
        if folder.earlier:
            model: TrainedBert | None = read_model(folder.earlier.files)[0]
        else:
            model = inputs.start.model if inputs.start else None
        recipes.check_model(options, model, hardware)
        if model and not folder.earlier:
            model = add_words(model, inputs.source, options.add_words)

        # 3. Tokenize and split.
        split = tokenize_and_split(options, inputs, model)
        if folder.earlier and not inputs.valid and not folder.earlier.has_same_data(split.hash):
            split = split._replace(valid=None, why_unscored=SPLIT_LOST, hash="")

        # 4. Build.
        trainer, objective = build_trainer(options, hardware, inputs, split, model, folder.earlier)
        folder.prepare(trainer, split.hash)
        if hardware.ranks.is_main:
            # A resumed run that cannot rebuild its split may have trained on any of the text.
            trained_on = split.train if split.hash else CorpusPart.whole(split.train.corpus)
            mark_seen(split.seen, trained_on).remember_for(folder.record)
            if MASKED_WORD in objective.model.heads and split.valid and not trainer.progress.steps:
                note("Scoring the starting model.")
                metrics = objective.score_starting_model(split.valid)
                trainer.progress.history.append({"step": 0} | metrics)
                note(f"Before training: {describe_pretraining(metrics)}.")

        # 5. Fit, with checkpoints, and save.
        folder.fit(lambda: _snapshot(options, split, trainer, objective, objective.model_after(trainer.progress)))
        if hardware.ranks.is_main:
            folder.save(_final_snapshot(options, inputs, split, trainer, objective))
        return folder.files, hardware


def prepare_only(options: PretrainOptions) -> CorpusSize:
    """Fills the token cache."""
    options = recipes.validate(options)
    inputs = read_inputs(options)
    model = add_words(inputs.start.model, inputs.source, options.add_words) if inputs.start else None
    corpus = tokenize_and_split(options, inputs, model).train.corpus
    return {"documents": corpus.documents, "sentences": corpus.sentences, "tokens": len(corpus.tokens)}


class Inputs(NamedTuple):
    """The corpus and the other files that the options name, opened."""

    source: Source
    valid: Source | None
    valid_fraction: float | None
    vocabulary: Vocabulary | None
    start: StartingModel | None
    terms: list[str] | None  # of the dictionary


def read_inputs(options: PretrainOptions) -> Inputs:
    fraction = held_out_fraction(options.valid)
    files, valid_files = training_and_validation(reiterable(options.corpus), options.valid)
    valid = None if valid_files is None or fraction else open_source(valid_files, None, options.reading)
    source = open_source(files, options.texts, options.reading, valid)
    vocabulary = start = terms = None
    if isinstance(options.vocab, Tokenizer):
        vocabulary = options.vocab.vocabulary
    elif options.vocab is not None:
        vocabulary = open_vocabulary(options.vocab, options.cased)
    if options.model is not None:
        start = StartingModel.at(files_of(options.model))
    if options.dictionary is not None:
        terms = read_terms(options.dictionary, options.reading)
    return Inputs(source, valid, fraction, vocabulary, start, terms)


def _record(options: PretrainOptions, inputs: Inputs) -> Record:
    """The options and the hashes of the inputs, which identify the run."""
    hashes = {
        "data": inputs.source.fingerprint,
        "valid": inputs.valid.fingerprint if inputs.valid else inputs.valid_fraction,
        "vocab": inputs.vocabulary and inputs.vocabulary.fingerprint,
        "model": inputs.start and inputs.start.weights_hash(),
        "dictionary": inputs.terms and hash_values(inputs.terms),
    }
    hashes |= {"rows": hashes["data"], "valid_rows": hashes["valid"]}
    base = base_model(inputs.start.files if inputs.start else None)
    return Record(MODEL, task=PRETRAINING_TASK, options=stored_options(options), hashes=hashes, base_model=base)


class Split(NamedTuple):
    """The tokenized corpus, divided into training and validation text."""

    tokenizer: Tokenizer
    train: CorpusPart
    counts: Ints  # of each token in `train`
    hash: str  # tells a resumed run whether it has the same split
    seen: Seen  # the text that the starting model was trained on
    valid: CorpusPart | None = None
    seen_sentences: int | None = 0  # that were left out of `valid`
    why_unscored: str = ""


def tokenize_and_split(options: PretrainOptions, inputs: Inputs, model: TrainedBert | None = None) -> Split:
    """Uses the tokenizer of `model`, or else the given vocabulary, or else one that is learned from the corpus."""
    source = inputs.source
    if model:
        tokenizer = model.tokenizer
    elif inputs.vocabulary:
        tokenizer = lowercase_if_needed(Tokenizer(inputs.vocabulary))
    else:
        tokenizer = Tokenizer(cached_vocabulary(source, options.vocab_size, options.cased))
    if inputs.start or inputs.vocabulary:
        owner = inputs.start.files.name if inputs.start else "The given vocabulary"
        check_readable(tokenizer, zip(texts_of(source)), source.name, owner)

    valid_corpus = prepare(inputs.valid, tokenizer) if inputs.valid else None
    corpus = prepare(source, tokenizer)
    whole = CorpusPart.whole(corpus)
    _show_sample(whole, tokenizer)
    sizes = counted(corpus.documents, "document"), counted(corpus.sentences, "sentence")
    note(f"The corpus has {', '.join(sizes)} and {counted(whole.tokens, 'token')}.")

    train, held_out = (whole, None) if valid_corpus else hold_out(corpus, inputs.valid_fraction)
    counts = corpus.counts - train.complement().token_counts()
    split_hash = hash_values([array.tobytes().hex() for array in (train.starts, train.ends, counts)])
    seen = Seen.by(inputs.start.record) if inputs.start else Seen()
    split = Split(tokenizer, train, counts, split_hash, seen)
    if inputs.valid and valid_corpus:
        _, also_in_train = find_sentences(corpus, all_sentence_keys(valid_corpus, valid_corpus.sentences))
        valid, excluded = exclude_seen(CorpusPart.whole(valid_corpus), seen.plus(also_in_train), inputs.valid.name)
    elif held_out:
        valid = held_out.without_keys(seen.keys)
        excluded = seen.counted(held_out.sentences - valid.sentences)
    else:
        why = f"The corpus has under {MIN_TOKENS_TO_SPLIT:,} tokens without duplicates: too few to hold any out."
        note(f"{why} So the run has no score, unless {option('valid')} gives other text.")
        return split._replace(why_unscored=why)
    if not valid.tokens:
        return split._replace(why_unscored="Its starting model was trained on the held-out text.")
    note(f"Validating on {valid.tokens:,} held-out tokens.")
    return split._replace(valid=valid, seen_sentences=excluded)


def _show_sample(text: CorpusPart, tokenizer: Tokenizer) -> None:
    """Shows how the text was cut: a sentence from the middle, and the next in its document if there is one."""
    corpus, chunk = text.corpus, len(text.starts) // 2
    sentences = np.arange(text.starts[chunk], text.ends[chunk])
    followed = sentences[:-1][np.diff(corpus.document_of(sentences)) == 0]

    def show(sentence: int) -> str:
        start, end = corpus.sentence_edges[sentence : sentence + 2]
        return repr(shortened(tokenizer.decode(corpus.tokens[start:end].tolist())))

    if len(followed):
        first = followed[(len(followed) - 1) // 2]
        note(f"A sentence and the next, as they were cut and tokenized: {show(first)} and {show(first + 1)}.")
    else:
        note(f"A sentence, as it was cut and tokenized: {show(sentences[0])}.")


def build_trainer(
    options: PretrainOptions,
    hardware: Hardware,
    inputs: Inputs,
    split: Split,
    model: TrainedBert | None = None,
    earlier: EarlierRun | None = None,
) -> tuple[Trainer, Pretraining]:
    """Chooses the settings, and builds the data stream, the loss and, unless `model` is given, the network."""
    tokenizer, counts = split.tokenizer, split.counts
    config, settings = recipes.choose(options, hardware, tokenizer, split.train, model)
    if earlier:
        settings = settings.restored({key: value for key, value in earlier.settings.items() if key != "split"})
    check_memory(config, min(settings.max_length, split.train.tokens), hardware)

    model = replace(model, head=None) if model else _new_model(options, config, inputs.source, split)
    if not earlier:
        _init_new_heads(options, settings, model, counts)
    model.network.bert.embeddings.train_positions(not model.sinusoidal)
    note(f"The model has {describe_network(config)}, with {len(tokenizer):,} tokens in its vocabulary.")
    note(f"Training on {hardware} for {settings.budget}: {settings}.")

    sampling = Sampling(settings.max_length, settings.next_sentence, settings.short_share, settings.sentence_order)
    words = Words(tokenizer, inputs.terms or ()) if settings.whole_words else None
    stream = Stream(
        split.train, tokenizer, sampling, settings.mask_rate, settings.batch_tokens, settings.seed, words
    )
    micro_batch = pretraining_micro_batch_tokens(config, settings.mask_rate, settings.max_length, hardware)
    loss = PretrainingLoss(model.network, len(tokenizer), hardware, micro_batch, settings.next_sentence_weight)
    if settings.softmax_draws:
        loss.sampled_softmax = SampledSoftmax(counts, settings.softmax_draws)
    if settings.overlap_weight:
        loss.overlap = OverlapLoss(counts, config.hidden_size, settings.overlap_weight, hardware.device)
    objective = Pretraining(model, stream, loss, split.valid, counts)
    trainer = Trainer(model.network, objective, hardware, settings, settings.dropout, describe=describe_pretraining)
    return trainer, objective


def _new_model(options: PretrainOptions, config: BertConfig, source: Source, split: Split) -> TrainedBert:
    sinusoidal = options.positions == "sinusoidal"
    with CPU.seeded(options.seed):
        network = PretrainingBert(config)
        if sinusoidal:
            initialization.init_fixed_positions(network.bert)
        if RECIPES[options.recipe].corpus_init:
            note("Counting token co-occurrences, for the initial weights.")
            layout = initialization.HiddenLayout(network.config, sinusoidal)
            vectors = word_vectors(split.train, split.tokenizer, texts_of(source), layout.word_width, options.seed)
            initialization.initialize(network, layout, torch.from_numpy(vectors), split.train.corpus.counts)
    return TrainedBert(source.name, network, split.tokenizer, sinusoidal=sinusoidal)


def _init_new_heads(options: PretrainOptions, settings: PretrainSettings, model: TrainedBert, counts: Ints) -> None:
    if MASKED_WORD not in model.heads and RECIPES[options.recipe].corpus_init:
        initialization.init_output_bias(model.network, counts)
    for head in (MASKED_WORD, NEXT_SENTENCE) if settings.next_sentence else (MASKED_WORD,):
        if options.model is not None and head not in model.heads:
            warn(f"{model.name} has no trained {HEAD_NAMES[head]}, so that head is new.")


def _starting_metrics(trainer: Trainer) -> dict[str, float]:
    """The history's row for step 0, which only a run from a pre-trained model has."""
    first = dict(trainer.progress.history[0]) if trainer.progress.history else {}
    return first if first.pop("step", None) == 0 else {}


def _final_snapshot(
    options: PretrainOptions, inputs: Inputs, split: Split, trainer: Trainer, objective: Pretraining
) -> Snapshot:
    """Chooses between the trained and the starting model, and adds the verdict."""
    progress, sampling = trainer.progress, objective.stream.sampling
    model = objective.model_after(progress)
    results: dict[str, Any] = {}
    if inputs.start and (start := _starting_model_if_better(inputs.start, model, trainer)):
        with quietly():
            model = add_words(start, inputs.source, options.add_words)
        model.network.to(trainer.hardware.device)
        trainer.metrics = replace(objective, model=model).validate(progress, quick=False)
        results["kept_start"] = True
    elif not model.sinusoidal:
        extrapolated = initialization.extrapolate_positions(model.network.bert, model.positions)
        model = replace(model, continued_positions=extrapolated)

    if trimmed := progress.tallies["trimmed"]:
        warn(
            f"Dropped {counted(trimmed, 'token')} ({trimmed / (progress.tokens + trimmed):.1%}) by trimming pairs "
            f"to length {sampling.max_length}. A larger {option('max_length')} keeps more."
        )
    if sampling.next_sentence and not progress.tallies["pairs"]:
        warn("The text gave no positive and negative pairs, so only masked words were trained.")

    snapshot = _snapshot(options, split, trainer, objective, model)
    results = snapshot.results | results
    run = results | {"metrics": trainer.metrics, "epochs": progress.epochs}
    results["verdict"] = verdict.of_pretrained(run, split.why_unscored)
    sample = objective.valid_sample
    is_sampled = bool(split.valid and sample and sample.tokens < split.valid.tokens)
    return snapshot._replace(results=results, report=replace(snapshot.report, curves_on_a_sample=is_sampled))


def _starting_model_if_better(start: StartingModel, trained: TrainedBert, trainer: Trainer) -> TrainedBert | None:
    """The starting model, if its loss was lower and the run has trained no new head or positions."""
    if trainer.metrics.get("mlm_loss", 0) <= _starting_metrics(trainer).get("mlm_loss", math.inf):
        return None
    model = replace(start.read_again(), head=None)
    abilities = attrgetter("heads", "positions", "sentence_order")
    return model if abilities(model) == abilities(trained) else None


def _snapshot(
    options: PretrainOptions, split: Split, trainer: Trainer, objective: Pretraining, model: TrainedBert
) -> Snapshot:
    """What a save holds: the model, the settings, the results so far, and the report's baselines."""
    results: dict[str, Any] = {"intervals": dict(objective.intervals), "seen_rows": split.seen_sentences}
    if before := _starting_metrics(trainer):
        results["metrics_before"] = before
    counts = split.counts[split.tokenizer.vocabulary.ordinary_ids]
    top_frequency = float(counts.max(initial=0) / max(1, counts.sum()))
    baselines = {
        "mlm_loss": ("word frequency alone", trainer.metrics.get("unigram_loss", 0.0)),
        # Of the chosen tokens, a tenth stay as they are and eight tenths are masked.
        "mlm_accuracy": ("copying, or else the commonest token", 0.1 + 0.8 * top_frequency),
        "nsp_accuracy": ("chance", 0.5),
    }
    on_pairs = objective.stream.sampling.next_sentence
    report = ReportContent(
        recipes.model_report_rows(options, model) + trainer.settings.report_rows(options),
        {name: baseline for name, baseline in baselines.items() if name in trainer.metrics},
        loss_caption="on masked words, plus that on pairs" if on_pairs else "on masked words",
    )
    return Snapshot(model, trainer.settings.stored() | {"split": split.hash}, results, report)
