"""`finetune` on queries and documents, for a sentence encoder or for a reranker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.data.dataset import show_examples
from bertsmith.data.labelled import judgements_of
from bertsmith.errors import InputError
from bertsmith.files.paths import hash_values
from bertsmith.finetuning.data import read_search_validation
from bertsmith.labels import Dataset, Example
from bertsmith.notes import counted, note, quietly
from bertsmith.options import AnyPath, ReadOptions
from bertsmith.runtime.hardware import CPU, Hardware
from bertsmith.search.evaluate import RankingTest
from bertsmith.search.index import Indexer
from bertsmith.search.judgements import Judgements
from bertsmith.search.negatives import with_mined_negatives
from bertsmith.search.relevance import is_cross_encoder, is_sentence_encoder, relevance_of
from bertsmith.search.scoring import SearchEncoder
from bertsmith.search.tasks import IRRELEVANT, RELEVANT, Reranker, Retriever
from bertsmith.task_table import gives_embeddings
from bertsmith.tasks.rerankers import logit_weights
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import Report, Task
from bertsmith.text.readability import check_readable
from bertsmith.training.fair_score import FairRows, Seen, keys_of, queries_of
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.run_folder import EarlierRun
from bertsmith.training.split import held_out_share, twin_key
from bertsmith.training.start import (
    StartingModel,
    as_it_embeds,
    inherit_head,
    window_length,
    with_inherited_settings,
)
from bertsmith.training.task_job import Method, Split, TaskJob, hold_out
from bertsmith.training.tuning import TuningOptions, TuningSettings

# Validation comes after every epoch, so it must cost far less than one.
_VALIDATION_DOCUMENTS = 20_000
_VALIDATION_QUERIES = 2000
_RERANKED_QUERIES = 200
_RERANKED_HITS = 10


@dataclass(kw_only=True)
class SearchJob(TaskJob):
    data: Dataset
    valid: Dataset | Judgements | None
    valid_share: float | None

    @staticmethod
    def read(
        options: TuningOptions, hardware: Hardware, data: Dataset, valid: Any, reading: ReadOptions, model: AnyPath
    ) -> "SearchJob":
        if options.balance is not None:
            raise InputError(f"--balance is for labelled rows, and {data.name} has queries and documents.")
        Similarity.settings_for(data)  # refuses pairs that all have one answer
        show_examples(data)
        share = held_out_share(valid)
        valid = read_search_validation(data, valid, reading)
        start = StartingModel.at(model)
        check_readable(start.model.tokenizer, [pair.texts for pair in data.examples], data.name, start.model.name)
        return SearchJob(
            options=replace(options, task=data.task),
            hardware=hardware,
            start=start,
            task_name=data.task,
            hashes={"rows": _hash(data.judgements or data), "valid_rows": _hash(valid) if valid else share},
            data=data,
            valid=valid,
            valid_share=share,
        )

    @cached_property
    def seen(self) -> Seen:
        return Seen.by(self.start.record).recognising(self.data.examples) if self.start.model.own_head else Seen()

    @property
    def _start_ranks(self) -> bool:
        return (is_sentence_encoder if gives_embeddings(self.task_name) else is_cross_encoder)(self.start.model)

    def split(self, model: TrainedBert, earlier: EarlierRun | None) -> Split:
        options, whole = self.options, judgements_of(self.data)
        queries = queries_of(whole)
        train: Judgements | None
        if self.valid:
            given = judgements_of(self.valid) if isinstance(self.valid, Dataset) else self.valid
            split = Split(queries, FairRows.of_ranking(given, self.seen.plus(keys_of(queries))))
            train, valid = whole, split.valid.judgements
        else:
            # Of a file of pairs, a share of the rows is held out, and of a BEIR folder a share of the queries.
            rows = (
                queries if self.data.judgements else [Example(pair.texts[:1], None) for pair in self.data.examples]
            )
            keys = [twin_key(row.texts) for row in rows]
            split = hold_out(rows, keys, [()] * len(rows), self.seen, options.seed, self.valid_share)
            train, valid = (self._asked_in(own) for own in (split.train, split.valid.examples))
        assert train is not None
        mined = with_mined_negatives(
            train, self.task_name, options.negatives, self.start.model, self.hardware, options.seed
        )
        if valid:
            valid = self._sample_of(valid)
            split = replace(split, valid=FairRows(queries_of(valid), split.valid.seen_rows, valid))
        return replace(split, judgements=mined)

    def _asked_in(self, queries: Sequence[Example]) -> Judgements | None:
        texts = {query.texts[0] for query in queries}
        if not texts:
            return None
        if whole := self.data.judgements:
            return whole.of_queries(number for number, query in enumerate(whole.queries) if query.text in texts)
        return judgements_of(
            replace(self.data, examples=[pair for pair in self.data.examples if pair.texts[0] in texts])
        )

    def _sample_of(self, valid: Judgements) -> Judgements:
        trains_an_encoder = gives_embeddings(self.task_name)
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
        self._test = RankingTest(sample)
        return sample

    def new_task(self, model: TrainedBert, length: int | None) -> tuple[Task, list[int]]:
        return self._task(model, length or window_length(model, self.task_name, self.options), self.options.freeze)

    def _task(self, start: TrainedBert, length: int, frozen: bool) -> tuple[Task, list[int]]:
        trains_an_encoder = gives_embeddings(self.task_name)
        labels = () if trains_an_encoder else (IRRELEVANT, RELEVANT)
        settings = HeadSettings(self.task_name, length, labels, frozen, self.data.layout)
        with CPU.seeded(self.options.seed):
            head = Head.new(start.network.bert, settings)
        model = with_inherited_settings(start, settings, self.data, for_search=True)
        new_outputs = [] if not trains_an_encoder and _inherit_logit(head, start) else inherit_head(head, start)
        task_type = Retriever if trains_an_encoder else Reranker
        return task_type(replace(model, head=head, heads=frozenset()), head), new_outputs

    def untrained(self, start: TrainedBert, length: int) -> Task | None:
        if gives_embeddings(self.task_name):
            return Retriever(*as_it_embeds(start, HeadSettings(self.task_name, length, layout=self.data.layout)))
        if not (start.head and is_cross_encoder(start)):
            return None
        task, new_outputs = self._task(start, length, start.head.settings.frozen)
        return None if new_outputs else task

    def tokenize(self, task: Task, split: Split) -> TokenizedDataset:
        train = split.judgements
        assert train is not None
        if isinstance(task, Retriever):
            return TokenizedDataset.of_examples(task, task.examples_of(train, self.options.seed), train.pairs)
        if not any(query.negatives for query in train.queries):
            raise InputError(
                f"A reranker learns from wrong answers too, and {self.data.name} gave none. "
                "Add a column of negatives, or mine some with --negatives."
            )
        return TokenizedDataset.of(task, Reranker.labelled_pairs(train), task.training_examples)

    def method(
        self,
        task: Task,
        dataset: TokenizedDataset,
        new_outputs: list[int],
        split: Split,
        earlier: EarlierRun | None,
    ) -> Method:
        task.start(dataset.examples, new_outputs)
        task.head.network.select_trainable_weights(dataset.token_ids)
        settings = TuningSettings.derive(self.options, task, dataset, self.hardware, adapting=self._start_ranks)
        return Method(self.restored(settings, earlier), stays_near_start=self._start_ranks)

    def score(self, task: Task, valid: FairRows, noun: str | None = None) -> Report:
        indexer = Indexer.during_training(task.model, self.hardware)
        if isinstance(task, Retriever):
            return _score_encoder(self._test, indexer)
        return self._test.of_reranker(relevance_of(indexer.engine.model), indexer.engine.ask, _RERANKED_HITS)


def _score_encoder(test: RankingTest, indexer: Indexer) -> Report:
    """A corpus goes through the cache, so that an earlier search saves this work, and this saves a later one's."""
    encoder = SearchEncoder(indexer.engine.model)
    blocks = None
    if not test.judgements.from_pairs:
        with quietly():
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
    note(f"Going on from the head of {start.name}.")
    return True


def _hash(data: Dataset | Judgements) -> str:
    if isinstance(data, Judgements):
        queries = [(query.text, list(query.grades.items()), query.negatives) for query in data.queries]
        return hash_values(queries, data.documents.digests.tobytes().hex())
    return (
        hash_values(data.examples, list(data.negatives.items())) if data.negatives else hash_values(data.examples)
    )
