"""From raw text to a pre-trained BERT."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

from bertsmith.corpus.pairs import Sampling
from bertsmith.corpus.parts import SMALLEST_TO_SPLIT, CorpusPart, hold_out
from bertsmith.corpus.split import held_out_share
from bertsmith.corpus.stream import Stream
from bertsmith.corpus.token_cache import prepare
from bertsmith.corpus.words import Words
from bertsmith.data.dictionary import read_terms
from bertsmith.data.frames import Frame
from bertsmith.data.options import ColumnNames, ReadOptions
from bertsmith.data.sources import Paths, Source, Texts, open_source
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, hash_files, hash_values
from bertsmith.errors import InputError
from bertsmith.indexing import Ints
from bertsmith.notes import caveat, counted, note, status, warn
from bertsmith.results import CorpusSize
from bertsmith.runs import reasons, report_content
from bertsmith.runs.added_words import check_can_add_words, with_words_added
from bertsmith.runs.recipes import RECIPES, Options, Settings
from bertsmith.runs.run import resume, run_once, run_trainer, save_run, training_output
from bertsmith.runs.starting import (
    best_config,
    check_memory,
    check_objective,
    new_config,
    new_model,
    start_new_heads,
)
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.store.folder import MASKED_WORD, TrainedBert, read_model
from bertsmith.store.output import Output, is_same_folder
from bertsmith.store.record import MODEL, VOCABULARY, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.task_table import PRETRAINING_TASK
from bertsmith.tasks.objectives.pretraining import Pretraining
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import open_vocabulary
from bertsmith.training.display import describe_metrics
from bertsmith.training.loop import Trainer
from bertsmith.workflows.model import Model, files_of
from bertsmith.workflows.vocab import vocabulary_for

# In nats, on hidden tokens.
_LEAST_CONTEXT_GAIN = 0.1


@dataclass(frozen=True)
class Job:
    """A command's inputs, once they have been found and checked."""

    options: Options
    hardware: Hardware
    source: Source
    valid: Source | None = None
    vocabulary: Vocabulary | None = None
    start: ModelFiles | None = None
    terms: list[str] | None = None
    valid_share: float | None = None


def pretrain(
    corpus: Paths | Frame | None = None,
    output: AnyPath | None = None,
    *,
    texts: Texts | None = None,
    model: AnyPath | Model | None = None,
    vocab: AnyPath | Tokenizer | None = None,
    vocab_size: int | None = None,
    cased: bool = False,
    add_words: int | None = None,
    preset: str | None = None,
    layers: int | None = None,
    hidden: int | None = None,
    heads: int | None = None,
    positions: str | None = None,
    objective: str = "mlm+nsp",
    recipe: str = "fast",
    masking: str | None = None,
    dictionary: AnyPath | None = None,
    prepare_only: bool = False,
    text_column: ColumnNames | None = None,
    header: bool | None = None,
    format: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    time: str | float | None = None,
    tokens: str | float | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    valid: Paths | Frame | float | None = None,
    max_length: int | None = None,
    batch_tokens: int | None = None,
    lr: float | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str | None = None,
    precision: str = "auto",
) -> Model | Any:
    """Pre-trains a BERT on raw text. The same call resumes its run. Settings left out follow from the recipe.

    Args:
        corpus: A file, a folder, a list of them, or a data frame.
        output: The folder to save the model in.
        texts: Documents or pairs in memory, in place of `corpus`.
        model: A model to go on from: a folder, a name on the Hugging Face hub, or a `Model`.
        vocab: A `vocab.txt`, a folder or a `Tokenizer`. By default a vocabulary is learned from the corpus.
        vocab_size: The size of the vocabulary to learn.
        cased: Keep capitals and accents.
        add_words: Give `model` tokens for this many of the words that it splits most.
        preset: "tiny", "mini", "small", "medium", "base" or "large". By default, what suits the budget.
        layers: The number of layers, in place of the preset's.
        hidden: The width, in place of the preset's.
        heads: The number of attention heads. By default, one for each 64 of the width.
        positions: "learned" (the default) or "sinusoidal".
        objective: "mlm+nsp", "mlm+sop" for sentence order, or "mlm" for masked words alone.
        recipe: "fast", or "paper" for the settings of 2018.
        masking: "token" (the default), or "word" for whole words.
        dictionary: A file of terms to mask whole, one on each line.
        prepare_only: Fill the token cache, and stop.
        text_column: A table's column of texts, by header or by number from 1, or a list of two for pairs.
        header: Whether a table's first row names its columns.
        format: The files' format, such as "text", "csv" or "jsonl". It is inferred by default, as are the columns.
        sheet: The sheet of a workbook that has several, by name or by number from 1.
        encoding: The files' encoding, UTF-8 by default.
        time: A budget of training time, in seconds or as "90s", "10m" or "2h". Give one budget at most.
        tokens: A budget in tokens, such as 3_000_000 or "3M".
        steps: A budget in updates of the weights.
        epochs: A budget in passes over the data. The default is 10 minutes, or 40 epochs if that is sooner.
        valid: Text to measure on, or the share of the corpus to hold out, such as 0.2. By default up to 5%.
        max_length: The tokens in one example, 128 by default.
        batch_tokens: The tokens in one step.
        lr: The peak learning rate.
        seed: The seed of all that is random.
        overwrite: Replace another model in `output`, once this run has finished.
        device: "cpu", "cuda", "cuda:1" or "mps". By default CUDA if there is one.
        precision: "fp32", "bf16" or "fp16". "auto" follows the hardware.

    Returns:
        The trained model, whose `run` has the metrics. With `prepare_only`, a `bertsmith.results.CorpusSize`.

    Raises:
        InputError: For a mistake in a file, an argument or a model folder.
    """
    options = Options.from_arguments(locals()).checked(
        has_model=model is not None, has_vocabulary=vocab is not None, has_dictionary=dictionary is not None
    )
    reading = ReadOptions.from_arguments(locals())
    model = None if model is None else files_of(model)
    share = held_out_share(valid)

    def read_job(hardware: Hardware) -> Job:
        valid_source = None if valid is None or share else open_source(cast(Paths, valid), None, reading)
        return Job(
            options,
            hardware,
            open_source(corpus, texts, reading, valid_source),
            valid_source,
            None if vocab is None else _given_vocabulary(vocab, cased),
            None if model is None else ModelFiles.locate(model),
            None if dictionary is None else read_terms(dictionary, reading.encoding),
            share,
        )

    if prepare_only:
        return _prepare_only(read_job(CPU))
    if output is None:
        raise InputError("Give an output folder for the model.")
    hardware, in_place = Hardware.for_training(device, precision), is_same_folder(model, output)
    with training_output(output, hardware, in_place, overwrite) as out:
        job = read_job(hardware)
        asked = _as_record(job)
        if out.replaces == VOCABULARY and is_same_folder(vocab, output):
            out.replaces = None  # the model keeps this vocabulary
        run_once(out, hardware.ranks, asked, overwrite, in_place, lambda earlier: _train(job, out, asked, earlier))
        return Model(ModelFiles.locate(out.folder), hardware)


def _given_vocabulary(vocab: AnyPath | Tokenizer, cased: bool) -> Vocabulary:
    return vocab.vocabulary if isinstance(vocab, Tokenizer) else open_vocabulary(vocab, cased)


def _as_record(job: Job) -> Record:
    hashes = {
        "data": job.source.fingerprint,
        "valid": job.valid.fingerprint if job.valid else job.valid_share,
        "vocab": job.vocabulary and job.vocabulary.fingerprint,
        "model": job.start and hash_files(weight_files(job.start)),
        "dictionary": job.terms and hash_values(job.terms),
    }
    return Record(
        MODEL, task=PRETRAINING_TASK, options=asdict(job.options), hashes=hashes, base_model=base_model(job.start)
    )


def _prepare_only(job: Job) -> CorpusSize:
    tokenizer = _with_tokenizer(job, read_model(job.start)[0] if job.start else None, job.options.add_words)[1]
    corpus = _prepare_parts(job, tokenizer)[0].corpus
    return {"documents": corpus.documents, "sentences": corpus.sentences, "tokens": len(corpus.tokens)}


def _with_tokenizer(
    job: Job, start: TrainedBert | None, new_words: int | None
) -> tuple[TrainedBert | None, Tokenizer]:
    if start is None:
        return None, Tokenizer(
            job.vocabulary or vocabulary_for(job.source, job.options.vocab_size, job.options.cased)
        )
    if new_words:
        check_can_add_words(start)
        start = with_words_added(start, CorpusPart.whole(prepare(job.source, start.tokenizer)), new_words)
    return start, start.tokenizer


def _train(job: Job, out: Output, asked: Record, earlier: Record | None) -> None:
    if earlier:
        job = replace(job, start=ModelFiles.locate(out.working.folder))
    trainer, objective, settings = set_up(job, Settings.restore(earlier.settings) if earlier else None)
    if earlier:
        resume(out, trainer)
    elif MASKED_WORD in objective.start.heads and job.hardware.ranks.leads:
        status("Scoring the model as it is.")
        trainer.progress.history.append({"step": 0} | objective.score_start())
        status(f"Before training: {describe_metrics(trainer.progress.history[0])}.")
    asked = replace(asked, settings=asdict(settings))

    def save(finished: bool) -> None:
        outcome = {"metrics_before": before} if (before := _metrics_before(trainer)) else {}
        model = objective.model_after(trainer.progress)
        if finished:
            _say_how_it_went(trainer, settings)
        account = report_content.of_pretraining(
            objective, model, trainer.metrics, reasons.of_pretraining(asked, settings, model), finished
        )
        save_run(out, asked, model, trainer, finished, outcome, account)

    run_trainer(out, trainer, save)


def _metrics_before(trainer: Trainer) -> dict[str, float]:
    rows = [row for row in trainer.progress.history[:1] if row["step"] == 0]
    return {name: value for row in rows for name, value in row.items() if name != "step"}


def set_up(job: Job, stored: Settings | None = None) -> tuple[Trainer, Pretraining, Settings]:
    """Everything up to the first step. The quick checks come before the long work on the corpus."""
    options, hardware = job.options, job.hardware
    start = replace(read_model(job.start)[0], head=None) if job.start else None
    if start and not stored:
        check_objective(start, options.objective)
    config = start.network.config if start else replace(options.shape(), vocab_size=1)
    check_memory(config, 0, hardware)
    start, tokenizer = _with_tokenizer(job, start, None if stored else options.add_words)
    config = start.network.config if start else new_config(options, tokenizer)
    options.length(config)
    train, valid, counts = _prepare_parts(job, tokenizer)
    workload = options.workload(config, train.tokens, hardware)
    if not (start or options.gives_shape):
        config = best_config(options, tokenizer, workload)
    settings = stored or Settings.derive(options, config, workload, adapting=start is not None)
    if settings.next_sentence and start and not start.network.config.has_next_sentence:
        settings = replace(settings, next_sentence=False)
    if settings.next_sentence and not train.corpus.has_pairs:
        warn(
            "Every document is a single sentence, so none has a next one. Training on masked words alone. "
            "For pairs, put a document's sentences on adjacent lines, or give two text columns."
        )
        settings = replace(settings, next_sentence=False)
    check_memory(config, min(settings.max_length, train.tokens), hardware)
    start = start or new_model(job.source.name, options, config, tokenizer, train)
    if not stored:
        if len(train.corpus.tokens) < SMALLEST_TO_SPLIT:
            settings = replace(settings, short_share=RECIPES[options.recipe].tiny_corpus_short_share)
        start_new_heads(start, options, settings, counts)
    start.network.bert.embeddings.train_positions(not start.sinusoidal)
    _announce(start, settings, hardware)
    sampling = Sampling(settings.max_length, settings.next_sentence, settings.short_share, settings.sentence_order)
    words = Words(tokenizer, job.terms or ()) if settings.whole_words else None
    stream = Stream(train, tokenizer, sampling, settings.mask_rate, settings.batch_tokens, settings.seed, words)
    objective = Pretraining(start, hardware, stream, valid, counts)
    trainer = Trainer(
        start.network, objective, hardware, settings.budget, settings.schedule, settings.dropout, settings.seed
    )
    return trainer, objective, settings


def _prepare_parts(job: Job, tokenizer: Tokenizer) -> tuple[CorpusPart, CorpusPart, Ints]:
    """The text to train on, the text to measure on, and how often each token stands in the first."""
    given_valid = job.valid and CorpusPart.whole(prepare(job.valid, tokenizer))
    corpus = prepare(job.source, tokenizer)
    train, held_out = (CorpusPart.whole(corpus), None) if given_valid else hold_out(corpus, job.valid_share)
    valid = given_valid or held_out
    size = f"{counted(corpus.documents, 'document')}, {counted(corpus.sentences, 'sentence')}"
    size += f" and {counted(len(corpus.tokens), 'token')}"
    if valid:
        note(
            f"The corpus has {size}. Measuring on {valid.tokens:,} {'held-out' if held_out else '--valid'} tokens."
        )
    else:
        caveat(
            f"The corpus has {size}, too few to hold any out (that takes {SMALLEST_TO_SPLIT:,}). "
            "The metrics are on the training text, so they show memory. Give --valid other text for a fair measure."
        )
    return train, valid or train, corpus.counts - (held_out.token_counts() if held_out else 0)


def _announce(start: TrainedBert, settings: Settings, hardware: Hardware) -> None:
    status(
        f"The model has {reasons.shape_in_words(start)}, with {len(start.tokenizer):,} tokens in its vocabulary."
    )
    status(f"Training on {hardware} for {settings.budget}: {settings}.")


def _say_how_it_went(trainer: Trainer, settings: Settings) -> None:
    if trimmed := trainer.progress.tallies["trimmed"]:
        warn(
            f"Dropped {counted(trimmed, 'token')} ({trimmed / (trainer.progress.tokens + trimmed):.1%}) "
            f"by trimming pairs to length {settings.max_length}. A larger --max-length keeps more."
        )
    if settings.next_sentence and not trainer.progress.tallies["pairs"]:
        caveat("The text gave no true and false pairs to compare, so only masked words were trained.")
    if trainer.metrics.get("mlm_loss", 0) > _metrics_before(trainer).get("mlm_loss", math.inf):
        caveat("The held-out loss is higher than before training. Try a lower --lr, or a larger budget.")
    if trainer.metrics.get("context_gain", 0) < _LEAST_CONTEXT_GAIN:
        caveat(
            "The model has learned nothing past word frequency: on hidden tokens it is no better than the unigram "
            "baseline. Give it a larger budget, or more text."
        )
