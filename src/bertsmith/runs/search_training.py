"""Setting up a run of `finetune` on queries and documents, for a sentence encoder or for a reranker."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from bertsmith.corpus.split import held_out_share, twin_key
from bertsmith.data.labelled import Dataset, judgements_of
from bertsmith.data.labels.examples import Example
from bertsmith.data.options import ReadOptions
from bertsmith.data.preview import show_examples
from bertsmith.data.retrieval.judgements import Judgements
from bertsmith.disk.model_files import ModelFiles
from bertsmith.disk.paths import AnyPath, hash_files, hash_values
from bertsmith.errors import InputError
from bertsmith.inference.searching import Indexer
from bertsmith.notes import caveat, counted, keeping_notes, note, status
from bertsmith.runs.before import Before
from bertsmith.runs.finetuning import LENGTH_WHY, inherit_head, window_length
from bertsmith.runs.labelled_data import held_out_rows, split
from bertsmith.runs.negatives import with_mined_negatives
from bertsmith.runs.run import EarlierRun
from bertsmith.runs.sbert_settings import with_inherited_settings
from bertsmith.runs.task_runs import TaskRun, keep_to_trained_positions, tuning_settings
from bertsmith.runs.training_data import read_search_validation
from bertsmith.runs.tuning import TuningOptions
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.store.folder import TrainedBert, read_model
from bertsmith.store.head import Head, HeadSettings
from bertsmith.store.record import MODEL, Record, base_model
from bertsmith.store.weights import weight_files
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks.objectives.finetuning import Finetuning, TokenizedDataset
from bertsmith.tasks.objectives.memory import check_memory
from bertsmith.tasks.pretrained.passages import SearchEncoder
from bertsmith.tasks.ranking import RankingTest
from bertsmith.tasks.relevance import is_cross_encoder, is_sentence_encoder, logit_weights, relevance_of
from bertsmith.tasks.supervised.search import IRRELEVANT, RELEVANT, Reranker, Retriever
from bertsmith.tasks.supervised.similarity import Similarity
from bertsmith.tasks.supervised.task import Report

# Validation comes after every epoch, so it must cost far less than one.
_VALIDATION_DOCUMENTS = 20_000
_VALIDATION_QUERIES = 2000
_RERANKED_QUERIES = 200
_RERANKED_HITS = 10


@dataclass(frozen=True)
class SearchJob:
    options: TuningOptions
    hardware: Hardware
    start: ModelFiles
    data: Dataset
    valid: Dataset | Judgements | None
    valid_share: float | None

    @staticmethod
    def read(
        options: TuningOptions, hardware: Hardware, data: Dataset, valid: Any, reading: ReadOptions, model: AnyPath
    ) -> "SearchJob":
        Similarity.settings_for(data)  # refuses pairs that all have one answer
        show_examples(data)
        share = held_out_share(valid)
        valid = read_search_validation(data, valid, reading)
        return SearchJob(replace(options, task=data.task), hardware, ModelFiles.locate(model), data, valid, share)

    def record(self) -> Record:
        hashes = {
            "data": _fingerprint(self.data.judgements or self.data),
            "valid": _fingerprint(self.valid) if self.valid else self.valid_share,
            "model": hash_files(weight_files(self.start)),
        }
        options = asdict(self.options)
        return Record(MODEL, task=self.data.task, options=options, hashes=hashes, base_model=base_model(self.start))

    def set_up(self, earlier: EarlierRun | None = None) -> TaskRun:
        options, hardware = self.options, self.hardware
        start, _ = read_model(self.start)
        length = earlier.settings["length"] if earlier else window_length(start, self.data.task, options)
        if not options.freeze:
            check_memory(start.network.config, 0, hardware)
        train, valid = self._split()
        train = with_mined_negatives(train, self.data.task, options.negatives, start, hardware, options.seed)
        if earlier:
            start, _ = read_model(earlier.files)

        set_up_task = self._retriever if gives_embeddings(self.data.task) else self._reranker
        task, dataset = set_up_task(start, length, train, bool(earlier))
        keep_to_trained_positions(task, dataset)
        task.test = RankingTest(self._for_validation(valid))
        task.head.network.prepare_to_learn(dataset.token_ids)
        if start.sinusoidal:
            start.network.bert.embeddings.train_positions(False)
        could_rank = is_sentence_encoder(start) if isinstance(task, Retriever) else is_cross_encoder(start)
        settings = tuning_settings(options, task, dataset, hardware, earlier, adapting=could_rank)
        training = "Training the head alone" if options.freeze else "Training"
        status(f"{training} {settings.describe(dataset, task, hardware)}")

        def score(model: TrainedBert) -> Report:
            indexer = Indexer.during_training(model, hardware)
            fast, ask = indexer.engine.model, indexer.engine.ask
            if isinstance(task, Retriever):
                report = _score_encoder(task.test, indexer)
            else:
                report = task.test.of_reranker(relevance_of(fast), ask, _RERANKED_HITS)
            return {"rows": sum(query.rows for query in task.test.judgements.queries)} | report

        score_start: Callable[[], Report] | None = None
        if isinstance(task, Retriever) or is_cross_encoder(start):
            score_start = partial(score, start)
        asked = [Example((query.text,), None) for query in task.test.judgements.queries]
        return TaskRun(
            objective=Finetuning(
                task, hardware, dataset, partial(score, task.model), settings.batching, asked.copy
            ),
            options=options,
            settings=settings,
            dropout=True,
            shape_why="That of the --model.",
            length_why=LENGTH_WHY,
            validates_on="validation queries",
            before=Before.of(start, score_start, earlier),
            stays_near_start=could_rank,
        )

    def _split(self) -> tuple[Judgements, Judgements]:
        data, seed = self.data, self.options.seed
        if self.valid:
            train = judgements_of(data)
            valid = judgements_of(self.valid) if isinstance(self.valid, Dataset) else self.valid
            _say_overlap(train, valid)
            return train, valid
        if data.judgements is None:
            kept, held_out = split(replace(data, task="similarity"), seed, self.valid_share)
            return judgements_of(kept), judgements_of(held_out)
        whole = data.judgements
        keys = [twin_key([query.text]) for query in whole.queries]
        chosen = held_out_rows(keys, [()] * len(keys), seed, self.valid_share)
        if not chosen:
            return whole, whole
        return whole.of_queries(n for n in range(len(keys)) if n not in chosen), whole.of_queries(sorted(chosen))

    def _for_validation(self, valid: Judgements) -> Judgements:
        trains_an_encoder = gives_embeddings(self.data.task)
        count = len(valid.queries)
        most = min(count, _VALIDATION_QUERIES if trains_an_encoder else _RERANKED_QUERIES)
        sample = valid.of_queries(count * number // most for number in range(most))
        if trains_an_encoder:
            sample = sample.among_at_most(_VALIDATION_DOCUMENTS, self.options.seed)
        if most < count or len(sample.documents) < len(valid.documents):
            note(
                f"Validating on a sample: {most:,} of {counted(count, 'query')}, "
                f"among {len(sample.documents):,} of {counted(len(valid.documents), 'document')}."
            )
        if not trains_an_encoder:
            note(f"In validation, the model reorders {_RERANKED_HITS} candidates for each query.")
        return sample

    def _new_model(self, start: TrainedBert, length: int, labels: tuple[str, ...]) -> tuple[TrainedBert, Head]:
        settings = HeadSettings(self.data.task, length, labels, self.options.freeze, self.data.layout)
        with CPU.seeded(self.options.seed):
            head = Head.new(start.network.bert, settings)
        model = with_inherited_settings(start, settings, self.data, for_search=True)
        return replace(model, head=head, heads=frozenset()), head

    def _retriever(
        self, start: TrainedBert, length: int, train: Judgements, quiet: bool
    ) -> tuple[Retriever, TokenizedDataset]:
        model, head = self._new_model(start, length, ())
        inherit_head(head, start, quiet)
        task = Retriever(model, head)
        return task, TokenizedDataset.of_examples(task, task.examples_of(train, self.options.seed), train.pairs)

    def _reranker(
        self, start: TrainedBert, length: int, train: Judgements, quiet: bool
    ) -> tuple[Reranker, TokenizedDataset]:
        if not any(query.negatives for query in train.queries):
            raise InputError(
                f"A reranker learns from wrong answers too, and {self.data.name} gave none. "
                "Add a column of negatives, or mine some with --negatives."
            )
        model, head = self._new_model(start, length, (IRRELEVANT, RELEVANT))
        inherited = _inherit_logit(head, start)
        new_outputs = [] if inherited else inherit_head(head, start, quiet)
        if inherited and not quiet:
            note(f"Going on from the head of {start.name}.")
        task = Reranker(model, head)
        dataset = TokenizedDataset.of(task, task.labelled_pairs(train), task.training_examples)
        task.start(dataset.examples, new_outputs)
        return task, dataset


def _score_encoder(test: RankingTest, indexer: Indexer) -> Report:
    """A corpus goes through the cache, so that an earlier search saves this work, and this saves a later one's."""
    encoder = SearchEncoder(indexer.engine.model)
    blocks = None
    if not test.judgements.from_pairs:
        with keeping_notes(quiet=True):
            blocks = indexer.index(test.judgements.documents, encoder).blocks()
    return test.of_encoder(encoder, indexer.engine.ask, blocks)


@torch.no_grad()
def _inherit_logit(head: Head, start: TrainedBert) -> bool:
    """Gives the two new outputs a difference that is the logit of a cross-encoder, which may have only one."""
    old = start.own_head
    weights = logit_weights(old.settings) if old else None
    if not old or weights is None or old.settings.frozen or head.settings.frozen:
        return False
    if list(old.settings.labels) == list(head.settings.labels):
        return False  # then it is copied as it is, which a run that resumes depends on
    assert old.network.head is not None and head.network.head is not None
    mixing = torch.outer(torch.tensor([-0.5, 0.5]), torch.tensor(weights))
    head.network.head.weight.copy_(mixing @ old.network.head.weight)
    head.network.head.bias.copy_(mixing @ old.network.head.bias)
    return True


def _fingerprint(data: Dataset | Judgements) -> str:
    if isinstance(data, Judgements):
        queries = [(query.text, list(query.grades.items()), query.negatives) for query in data.queries]
        return hash_values(queries, data.documents.digests.tobytes().hex())
    # Stored runs on pairs have hashed their examples alone.
    return (
        hash_values(data.examples, list(data.negatives.items())) if data.negatives else hash_values(data.examples)
    )


def _say_overlap(train: Judgements, valid: Judgements) -> None:
    seen = {twin_key([query.text]) for query in train.queries}
    if shared := sum(twin_key([query.text]) in seen for query in valid.queries):
        caveat(
            f"{shared:,} of the {counted(len(valid.queries), 'validation query')} "
            f"({shared / len(valid.queries):.1%}) also stand in the training data, but for punctuation and case. "
            "They flatter the metrics."
        )
