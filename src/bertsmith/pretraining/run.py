"""From raw text to a pre-trained BERT."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from bertsmith import options as declared
from bertsmith.checkpoint.folder import MASKED_WORD, TrainedBert, read_model
from bertsmith.checkpoint.record import MODEL, Record, base_model
from bertsmith.data.files import read_terms
from bertsmith.data.sources import Source, open_source
from bertsmith.data.splits import training_and_validation
from bertsmith.errors import InputError
from bertsmith.files.model_files import ModelFiles
from bertsmith.files.paths import hash_values
from bertsmith.indexing import Ints
from bertsmith.inputs import readable_twice
from bertsmith.nn.memory import check_memory
from bertsmith.notes import counted, note, quietly, shortened, warn
from bertsmith.options import AnyPath, files_of
from bertsmith.pretraining.corpus import SMALLEST_TO_SPLIT, CorpusPart, all_sentence_keys, find_copies, hold_out
from bertsmith.pretraining.evaluate import exclude_seen, mark_seen
from bertsmith.pretraining.further_positions import can_continue_positions, continue_positions
from bertsmith.pretraining.masking import CandidateSampler, Words
from bertsmith.pretraining.network import (
    BEST_CONFIG_WHY,
    best_config,
    check_can_add_words,
    check_objective,
    new_config,
    new_model,
    start_new_heads,
    starting_weights_row,
    with_words_added,
)
from bertsmith.pretraining.objective import OverlapLoss, Pretraining, describe_pretraining
from bertsmith.pretraining.recipes import RECIPES, PretrainOptions, PretrainSettings
from bertsmith.pretraining.stream import Sampling, Stream
from bertsmith.pretraining.token_cache import prepare
from bertsmith.pretraining.vocabulary import cached_vocabulary, texts_of
from bertsmith.report import content as report_content
from bertsmith.report import verdict
from bertsmith.report.run_page import SettingRow
from bertsmith.results import CorpusSize
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.task_table import PRETRAINING_TASK
from bertsmith.text.casing import lowercased_if_needed
from bertsmith.text.readability import check_readable
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary
from bertsmith.text.vocabulary_files import open_vocabulary
from bertsmith.training.fair_score import Seen
from bertsmith.training.run_folder import SPLIT_LOST, EarlierRun, RunState, new_trainer, train
from bertsmith.training.split import held_out_share
from bertsmith.training.start import StartingModel


# Setting up a run of `pretrain`, and what it saves.
class TextSplit(NamedTuple):
    train: CorpusPart
    valid: CorpusPart | None
    counts: Ints  # of each token in the training text
    seen_sentences: int | None = 0  # left out of `valid`
    why_unscored: str = ""

    @property
    def hash(self) -> str:
        return hash_values([array.tobytes().hex() for array in (self.train.starts, self.train.ends, self.counts)])


@dataclass(frozen=True)
class PretrainJob:
    options: PretrainOptions
    hardware: Hardware
    source: Source
    valid: Source | None = None
    vocabulary: Vocabulary | None = None
    start: StartingModel | None = None
    terms: list[str] | None = None
    valid_share: float | None = None

    def record(self) -> Record:
        hashes = {
            "data": self.source.fingerprint,
            "valid": self.valid.fingerprint if self.valid else self.valid_share,
            "vocab": self.vocabulary and self.vocabulary.fingerprint,
            "model": self.start and self.start.weights_hash(),
            "dictionary": self.terms and hash_values(self.terms),
        }
        hashes |= {"rows": hashes["data"], "valid_rows": hashes["valid"]}
        options = asdict(self.options)
        return Record(
            MODEL,
            task=PRETRAINING_TASK,
            options=options,
            hashes=hashes,
            base_model=base_model(self.start.files if self.start else None),
        )

    def prepare_only(self) -> CorpusSize:
        start = self.with_added_words(self.start.model) if self.start else None
        corpus = self._split(self._tokenizer(start)).train.corpus
        return {"documents": corpus.documents, "sentences": corpus.sentences, "tokens": len(corpus.tokens)}

    def set_up(self, earlier: EarlierRun | None = None) -> "PretrainRun":
        """The quick checks come before the long work on the corpus."""
        options = self.options
        hardware = self.hardware
        start = read_model(earlier.files)[0] if earlier else self.start.model if self.start else None
        start = start and replace(start, head=None)
        check_memory(start.network.config if start else replace(options.shape(), vocab_size=1), 0, hardware)
        if start and not earlier:
            check_objective(start, options.objective)
            start = self.with_added_words(start)
        tokenizer = self._tokenizer(start)
        config = start.network.config if start else new_config(options, tokenizer)
        options.length(config)  # refuses one that is too long

        split = self._split(tokenizer)
        train, counts = split.train, split.counts
        split_hash = split.hash
        if earlier and not self.valid and not earlier.has_same_data(split_hash):
            split = split._replace(valid=None, why_unscored=SPLIT_LOST)
            split_hash = ""
        workload = options.workload(config, train.tokens, hardware)
        if not start and not options.shape_set_by():
            config = best_config(options, tokenizer, workload)
        settings = PretrainSettings.derive(options, config, workload, adapting=self.start is not None)
        if start and settings.next_sentence and not start.network.config.has_next_sentence:
            settings = settings.without_pairs("The --model has no head for pairs of sentences.")
        settings = self._suited_to_corpus(settings, train, quiet=bool(earlier))
        if earlier:
            settings = settings.restored({key: value for key, value in earlier.settings.items() if key != "split"})
        check_memory(config, min(settings.max_length, train.tokens), hardware)

        start = start or new_model(self.source, options, config, tokenizer, train)
        if not earlier:
            start_new_heads(start, options, settings, counts)
        start.network.bert.embeddings.train_positions(not start.sinusoidal)
        shape = report_content.shape_in_words(start)
        note(f"The model has {shape}, with {len(tokenizer):,} tokens in its vocabulary.")
        note(f"Training on {hardware} for {settings.budget}: {settings}.")

        sampling = Sampling(
            settings.max_length, settings.next_sentence, settings.short_share, settings.sentence_order
        )
        words = Words(tokenizer, self.terms or ()) if settings.whole_words else None
        stream = Stream(train, tokenizer, sampling, settings.mask_rate, settings.batch_tokens, settings.seed, words)
        sampler = CandidateSampler(counts, settings.softmax_draws) if settings.softmax_draws else None
        overlap = None
        if settings.overlap_weight:
            overlap = OverlapLoss(counts, config.hidden_size, settings.overlap_weight, hardware.device)
        weight = settings.next_sentence_weight
        objective = Pretraining(start, hardware, stream, split.valid, counts, weight, sampler, overlap)
        has_same_data = bool(earlier and earlier.has_same_data(split_hash))
        return PretrainRun(self, objective, settings, split, split_hash, has_same_data)

    @cached_property
    def seen(self) -> Seen:
        """The text that the starting model was trained on."""
        return Seen.by(self.start.record) if self.start else Seen()

    def _tokenizer(self, start: TrainedBert | None) -> Tokenizer:
        if start:
            return start.tokenizer
        if self.vocabulary:
            return lowercased_if_needed(Tokenizer(self.vocabulary))
        return Tokenizer(cached_vocabulary(self.source, self.options.vocab_size, self.options.cased))

    def with_added_words(self, start: TrainedBert) -> TrainedBert:
        if not self.options.add_words:
            return start
        check_can_add_words(start)
        text = CorpusPart.whole(prepare(self.source, start.tokenizer))
        return with_words_added(start, text, self.options.add_words)

    def _split(self, tokenizer: Tokenizer) -> TextSplit:
        if self.start or self.vocabulary:
            reader = self.start.files.name if self.start else "The --vocab"
            check_readable(tokenizer, zip(texts_of(self.source, Counter())), self.source.name, reader)
        given_valid = prepare(self.valid, tokenizer) if self.valid else None
        corpus = prepare(self.source, tokenizer)
        whole = CorpusPart.whole(corpus)
        _show_a_pair(whole, tokenizer)
        size = f"{counted(corpus.documents, 'document')}, {counted(corpus.sentences, 'sentence')}"
        size = f"The corpus has {size} and {counted(len(corpus.tokens), 'token')}."
        if self.valid and given_valid:
            _, also_trained = find_copies(corpus, all_sentence_keys(given_valid, given_valid.sentences))
            valid, left_out = exclude_seen(
                CorpusPart.whole(given_valid), self.seen.plus(also_trained), self.valid.name
            )
            note(f"{size} Measuring on {valid.tokens:,} --valid tokens.")
            return TextSplit(whole, valid, corpus.counts.copy(), left_out)

        train, held_out = hold_out(corpus, self.valid_share)
        if not held_out:
            why = f"Holding text out takes {SMALLEST_TO_SPLIT:,} tokens that do not repeat."
            note(f"{size} {why} So the run has no score, unless --valid gives other text.")
            return TextSplit(train, None, corpus.counts.copy(), why_unscored=why)
        unseen = held_out.without_keys(self.seen.keys)
        counts = corpus.counts - train.rest().token_counts()
        if not unseen.tokens:
            note(size)
            return TextSplit(
                train, None, counts, why_unscored="Its starting model was trained on the held-out text."
            )
        note(f"{size} Measuring on {unseen.tokens:,} held-out tokens.")
        return TextSplit(train, unseen, counts, self.seen.counted(held_out.sentences - unseen.sentences))

    def _suited_to_corpus(self, settings: PretrainSettings, train: CorpusPart, quiet: bool) -> PretrainSettings:
        if len(train.corpus.tokens) < SMALLEST_TO_SPLIT:
            settings = replace(settings, short_share=RECIPES[self.options.recipe].tiny_corpus_short_share)
        if settings.next_sentence and not train.corpus.has_pairs:
            settings = settings.without_pairs("No document has two sentences to pair.")
            if not quiet:
                warn(
                    "Every document is a single sentence, so none has a next one. Training on masked words alone. "
                    "For pairs, put a document's sentences on adjacent lines, or give two text columns."
                )
        return settings

    def model_rows(self, model: TrainedBert) -> list[SettingRow]:
        """The report's rows for the model that the run starts from."""
        options = self.options
        shape = report_content.shape_in_words(model)
        casing = "uncased" if model.tokenizer.vocabulary.lowercase else "cased"
        vocabulary = f"{counted(len(model.tokenizer), 'token')}, {casing}"
        if self.start:
            inherited = "That of the --model."
            return [
                SettingRow("Shape", shape, inherited),
                SettingRow("Vocabulary", vocabulary, options.set_by("add_words") or inherited),
            ]
        learned = options.set_by("vocab_size") or "Learned from the corpus, at a size that its length can support."
        return [
            SettingRow("Shape", shape, options.shape_set_by() or BEST_CONFIG_WHY),
            SettingRow("Vocabulary", vocabulary, "Set by --vocab." if self.vocabulary else learned),
            starting_weights_row(options),
        ]


def _show_a_pair(text: CorpusPart, tokenizer: Tokenizer) -> None:
    """Shows how the text was cut, with two sentences from the middle of the corpus."""
    sentences = [shortened(tokenizer.decode(ids.tolist())) for ids in text.sample_sentences()]
    if len(sentences) == 2:
        note(f"A sentence and the next, as they were cut and tokenized: {sentences[0]!r} and {sentences[1]!r}.")
    else:
        note(f"A sentence, as it was cut and tokenized: {sentences[0]!r}.")


def _with_positions_continued(model: TrainedBert) -> TrainedBert:
    bert = model.network.bert
    if model.sinusoidal or not can_continue_positions(bert, model.positions):
        return replace(model, continued_positions=False)
    continue_positions(bert, model.positions)
    return replace(model, continued_positions=True)


class PretrainRun:
    def __init__(
        self,
        job: PretrainJob,
        objective: Pretraining,
        settings: PretrainSettings,
        split: TextSplit,
        split_hash: str,
        has_same_data: bool,
    ) -> None:
        self._job, self._split, self._split_hash = job, split, split_hash
        self.objective, self.settings, self.has_same_data = objective, settings, has_same_data
        self.trainer = new_trainer(
            objective.start.network, objective, settings, settings.dropout, describe=describe_pretraining
        )

    def begin(self, record: Record) -> None:
        train = self._split.train
        mark_seen(self._job.seen, train if self._split_hash else CorpusPart.whole(train.corpus)).remember_for(
            record
        )
        if MASKED_WORD in self.objective.start.heads and self.objective.valid and not self.trainer.progress.steps:
            note("Scoring the model as it is.")
            metrics = self.objective.score_start()
            self.trainer.progress.history.append({"step": 0} | metrics)
            note(f"Before training: {describe_pretraining(metrics)}.")

    def state(self, finished: bool) -> RunState:
        objective, progress = self.objective, self.trainer.progress
        results: dict[str, Any] = {}
        if before := self._metrics_before():
            results["metrics_before"] = before
        model = objective.model_after(progress)
        if finished and (start := self._start_if_better(model)):
            model = start
            self.trainer.metrics = replace(objective, start=start).validate(progress, quick=False)
            results["kept_start"] = True
        elif finished:
            model = _with_positions_continued(model)
        results |= {"intervals": dict(objective.intervals), "seen_rows": self._split.seen_sentences}
        if finished:
            self._say_how_it_went()
            run = results | {"metrics": self.trainer.metrics, "epochs": progress.epochs}
            results["verdict"] = verdict.of_pretrained(run, self._split.why_unscored)
        rows = self._job.model_rows(model) + self.settings.rows()
        content = report_content.of_pretraining(objective, model, self.trainer.metrics, rows, finished)
        return RunState(model, self.settings.stored() | {"split": self._split_hash}, results, content)

    def _start_if_better(self, trained: TrainedBert) -> TrainedBert | None:
        """The starting model, if its loss was lower and training has taught no new head or positions."""
        job = self._job
        if not job.start or self.trainer.metrics.get("mlm_loss", 0) <= self._metrics_before().get(
            "mlm_loss", math.inf
        ):
            return None
        start = replace(job.start.read_again(), head=None)
        if (start.heads, start.positions, start.sentence_order) != (
            trained.heads,
            trained.positions,
            trained.sentence_order,
        ):
            return None
        with quietly():
            start = job.with_added_words(start)
        start.network.to(job.hardware.device)
        return start

    def _metrics_before(self) -> dict[str, float]:
        history = self.trainer.progress.history
        if not history or history[0]["step"] != 0:
            return {}
        return {name: value for name, value in history[0].items() if name != "step"}

    def _say_how_it_went(self) -> None:
        progress = self.trainer.progress
        if trimmed := progress.tallies["trimmed"]:
            warn(
                f"Dropped {counted(trimmed, 'token')} ({trimmed / (progress.tokens + trimmed):.1%}) "
                f"by trimming pairs to length {self.settings.max_length}. A larger --max-length keeps more."
            )
        if self.settings.next_sentence and not progress.tallies["pairs"]:
            warn("The text gave no true and false pairs to compare, so only masked words were trained.")


def pretrain(given: declared.PretrainOptions) -> tuple[ModelFiles, Hardware]:
    options = _checked(given)
    if given.output is None:
        raise InputError("Give an output folder for the model.")
    hardware = Hardware.for_training(given.device, given.precision)
    model = None if given.model is None else files_of(given.model)
    vocab_files = None if isinstance(given.vocab, Tokenizer) else given.vocab
    read_job = partial(_read_job, given, options, hardware)
    return train(read_job, given.output, hardware, given.overwrite, model, vocab_files), hardware


def prepare_only(given: declared.PretrainOptions) -> Any:
    return _read_job(given, _checked(given), CPU).prepare_only()


def _checked(given: declared.PretrainOptions) -> PretrainOptions:
    held_out_share(given.valid)
    return PretrainOptions.from_arguments(vars(given)).checked(
        has_model=given.model is not None,
        has_vocabulary=given.vocab is not None,
        has_dictionary=given.dictionary is not None,
    )


def _read_job(given: declared.PretrainOptions, options: PretrainOptions, hardware: Hardware) -> PretrainJob:
    reading = given.reading
    share = held_out_share(given.valid)
    files, scored = training_and_validation(readable_twice(given.corpus), given.valid)
    valid_source = None if scored is None or share else open_source(scored, None, reading)
    return PretrainJob(
        options,
        hardware,
        open_source(files, given.texts, reading, valid_source),
        valid_source,
        None if given.vocab is None else _given_vocabulary(given.vocab, given.cased),
        None if given.model is None else StartingModel.at(files_of(given.model)),
        None if given.dictionary is None else read_terms(given.dictionary, reading.codec, reading.encoding_errors),
        share,
    )


def _given_vocabulary(vocab: AnyPath | Tokenizer, cased: bool) -> Vocabulary:
    return vocab.vocabulary if isinstance(vocab, Tokenizer) else open_vocabulary(vocab, cased)
