"""Setting up a run of `pretrain`, and what it saves."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.corpus.candidates import CandidateSampler
from bertsmith.corpus.pairs import Sampling
from bertsmith.corpus.parts import SMALLEST_TO_SPLIT, CorpusPart, hold_out
from bertsmith.corpus.stream import Stream
from bertsmith.corpus.token_cache import prepare
from bertsmith.corpus.words import Words
from bertsmith.data.sources import Source
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import hash_files, hash_values
from bertsmith.indexing import Ints
from bertsmith.nn.start.further_positions import can_continue_positions, continue_positions
from bertsmith.notes import caveat, counted, note, shortened, status, warn
from bertsmith.report.run_page import SettingRow
from bertsmith.results import CorpusSize
from bertsmith.runs import report_content, verdict
from bertsmith.runs.added_words import check_can_add_words, with_words_added
from bertsmith.runs.recipes import RECIPES, PretrainOptions, PretrainSettings
from bertsmith.runs.run import EarlierRun, RunState, new_trainer
from bertsmith.runs.starting import (
    BEST_CONFIG_WHY,
    best_config,
    check_objective,
    new_config,
    new_model,
    start_new_heads,
    starting_weights_row,
)
from bertsmith.runs.vocabulary import cached_vocabulary
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import MASKED_WORD, TrainedBert, read_model
from bertsmith.store.record import MODEL, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.task_table import PRETRAINING_TASK
from bertsmith.tasks.metric_table import metric
from bertsmith.tasks.objectives.memory import check_memory
from bertsmith.tasks.objectives.overlap import OverlapLoss
from bertsmith.tasks.objectives.pretraining import Pretraining, describe_pretraining
from bertsmith.text.tokenizer import Tokenizer
from bertsmith.text.vocabulary import Vocabulary

# In nats, on hidden tokens.
_LOSS_NOISE = 0.02


@dataclass(frozen=True)
class PretrainJob:
    options: PretrainOptions
    hardware: Hardware
    source: Source
    valid: Source | None = None
    vocabulary: Vocabulary | None = None
    start: ModelFiles | None = None
    terms: list[str] | None = None
    valid_share: float | None = None

    def record(self) -> Record:
        hashes = {
            "data": self.source.fingerprint,
            "valid": self.valid.fingerprint if self.valid else self.valid_share,
            "vocab": self.vocabulary and self.vocabulary.fingerprint,
            "model": self.start and hash_files(weight_files(self.start)),
            "dictionary": self.terms and hash_values(self.terms),
        }
        options = asdict(self.options)
        return Record(
            MODEL, task=PRETRAINING_TASK, options=options, hashes=hashes, base_model=base_model(self.start)
        )

    def prepare_only(self) -> CorpusSize:
        start = self._with_added_words(read_model(self.start)[0]) if self.start else None
        train, _, _ = self._prepare_corpus(self._tokenizer(start))
        corpus = train.corpus
        return {"documents": corpus.documents, "sentences": corpus.sentences, "tokens": len(corpus.tokens)}

    def set_up(self, earlier: EarlierRun | None = None) -> "PretrainRun":
        """The quick checks come before the long work on the corpus."""
        options = self.options
        hardware = self.hardware
        files = earlier.files if earlier else self.start
        start = replace(read_model(files)[0], head=None) if files else None
        check_memory(start.network.config if start else replace(options.shape(), vocab_size=1), 0, hardware)
        if start and not earlier:
            check_objective(start, options.objective)
            start = self._with_added_words(start)
        tokenizer = self._tokenizer(start)
        config = start.network.config if start else new_config(options, tokenizer)
        options.length(config)  # refuses one that is too long

        train, valid, counts = self._prepare_corpus(tokenizer)
        workload = options.workload(config, train.tokens, hardware)
        if not start and not options.shape_set_by():
            config = best_config(options, tokenizer, workload)
        settings = PretrainSettings.derive(options, config, workload, adapting=self.start is not None)
        if start and settings.next_sentence and not start.network.config.has_next_sentence:
            settings = settings.without_pairs("The --model has no head for pairs of sentences.")
        settings = self._suited_to_corpus(settings, train, quiet=bool(earlier))
        if earlier:
            settings = settings.restored(earlier.settings)
        check_memory(config, min(settings.max_length, train.tokens), hardware)

        start = start or new_model(self.source, options, config, tokenizer, train)
        if not earlier:
            start_new_heads(start, options, settings, counts)
        start.network.bert.embeddings.train_positions(not start.sinusoidal)
        shape = report_content.shape_in_words(start)
        status(f"The model has {shape}, with {len(tokenizer):,} tokens in its vocabulary.")
        status(f"Training on {hardware} for {settings.budget}: {settings}.")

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
        objective = Pretraining(start, hardware, stream, valid, counts, weight, sampler, overlap)
        return PretrainRun(objective, settings, self._model_rows(start))

    def _tokenizer(self, start: TrainedBert | None) -> Tokenizer:
        if start:
            return start.tokenizer
        return Tokenizer(
            self.vocabulary or cached_vocabulary(self.source, self.options.vocab_size, self.options.cased)
        )

    def _with_added_words(self, start: TrainedBert) -> TrainedBert:
        if not self.options.add_words:
            return start
        check_can_add_words(start)
        text = CorpusPart.whole(prepare(self.source, start.tokenizer))
        return with_words_added(start, text, self.options.add_words)

    def _prepare_corpus(self, tokenizer: Tokenizer) -> tuple[CorpusPart, CorpusPart, Ints]:
        """The text to train on, the text to measure on, and how often each token stands in the first."""
        given_valid = CorpusPart.whole(prepare(self.valid, tokenizer)) if self.valid else None
        corpus = prepare(self.source, tokenizer)
        _show_a_pair(CorpusPart.whole(corpus), tokenizer)
        size = f"{counted(corpus.documents, 'document')}, {counted(corpus.sentences, 'sentence')}"
        size += f" and {counted(len(corpus.tokens), 'token')}"
        if given_valid:
            note(f"The corpus has {size}. Measuring on {given_valid.tokens:,} --valid tokens.")
            return CorpusPart.whole(corpus), given_valid, corpus.counts.copy()
        train, held_out = hold_out(corpus, self.valid_share)
        if held_out:
            note(f"The corpus has {size}. Measuring on {held_out.tokens:,} held-out tokens.")
            return train, held_out, corpus.counts - train.rest().token_counts()
        caveat(
            f"The corpus has {size}, too few to hold any out (that takes {SMALLEST_TO_SPLIT:,}). "
            "The metrics are on the training text, so they show memory. Give --valid other text for a fair measure."
        )
        return train, train, corpus.counts.copy()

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

    def _model_rows(self, model: TrainedBert) -> list[SettingRow]:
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
    def __init__(self, objective: Pretraining, settings: PretrainSettings, model_rows: list[SettingRow]) -> None:
        self.objective = objective
        self.settings = settings
        self.trainer = new_trainer(
            objective.start.network, objective, settings, settings.dropout, describe=describe_pretraining
        )
        self._model_rows = model_rows

    def begin(self) -> None:
        if MASKED_WORD in self.objective.start.heads and self.objective.hardware.ranks.leads:
            status("Scoring the model as it is.")
            metrics = self.objective.score_start()
            self.trainer.progress.history.append({"step": 0} | metrics)
            status(f"Before training: {describe_pretraining(metrics)}.")

    def state(self, finished: bool, output: Path) -> RunState:
        before = self._metrics_before()
        results: dict[str, Any] = {"intervals": dict(self.objective.intervals)}
        if before:
            results["metrics_before"] = before
        model = self.objective.model_after(self.trainer.progress)
        if finished:
            model = _with_positions_continued(model)
            self._say_how_it_went()
            results["verdict"] = self._verdict(results | {"metrics": self.trainer.metrics}, output)
        rows = self._model_rows + self.settings.rows()
        content = report_content.of_pretraining(self.objective, model, self.trainer.metrics, rows, finished)
        return RunState(model, self.settings.stored(), results, content)

    def _verdict(self, run: dict[str, Any], output: Path) -> str:
        objective, progress = self.objective, self.trainer.progress
        rows = [row for row in progress.history if row["step"] and "mlm_loss" in row]
        if objective.quick_part.tokens < objective.valid.tokens:
            rows = rows[:-1]  # the last is on all the text, and cannot be compared with those on a sample
        losses = [row["mlm_loss"] for row in rows]
        # Every point is on the same masked words, so their differences are far less noisy than each one is.
        trend = verdict.trend_of(losses, metric("mlm_loss"), _LOSS_NOISE)
        return verdict.of_pretraining(
            run, trend, progress.epochs, output, objective.valid is not objective.stream.part
        )

    def _metrics_before(self) -> dict[str, float]:
        history = self.trainer.progress.history
        if not history or history[0]["step"] != 0:
            return {}
        return {name: value for name, value in history[0].items() if name != "step"}

    def _say_how_it_went(self) -> None:
        progress = self.trainer.progress
        metrics = self.trainer.metrics
        if trimmed := progress.tallies["trimmed"]:
            warn(
                f"Dropped {counted(trimmed, 'token')} ({trimmed / (progress.tokens + trimmed):.1%}) "
                f"by trimming pairs to length {self.settings.max_length}. A larger --max-length keeps more."
            )
        if self.settings.next_sentence and not progress.tallies["pairs"]:
            caveat("The text gave no true and false pairs to compare, so only masked words were trained.")
        if metrics.get("mlm_loss", 0) > self._metrics_before().get("mlm_loss", math.inf):
            caveat("The held-out loss is higher than before training. Try a lower --lr, or a larger budget.")
        if metrics.get("context_gain", 0) < verdict.LEAST_CONTEXT_GAIN:
            caveat(
                "The model has learned nothing past word frequency: on hidden tokens it is no better than the "
                "unigram baseline. Give it a larger budget, or more text."
            )
