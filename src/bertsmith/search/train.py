"""`finetune` on queries and documents: training a sentence encoder to retrieve, or a cross-encoder to rerank."""

import torch

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.checkpoint.head import Head, HeadSettings
from bertsmith.errors import InputError
from bertsmith.labels import Example
from bertsmith.notes import counted, note, option, quietly
from bertsmith.options import FinetuneOptions
from bertsmith.report.examples import show_examples
from bertsmith.results import Evaluation
from bertsmith.search.data import Judgements, SearchData, read_validation
from bertsmith.search.evaluation import RankingEvaluator, unseen_queries
from bertsmith.search.negatives import mine_negatives
from bertsmith.search.tasks import IRRELEVANT, RELEVANT, Reranker, Retriever
from bertsmith.search.vector_index import Indexer
from bertsmith.tasks.rerankers import is_cross_encoder, is_sentence_encoder, logit_weights
from bertsmith.tasks.similarity import Similarity
from bertsmith.tasks.task import Task
from bertsmith.text.tokenizer import check_readable
from bertsmith.training.hyperparameters import default_settings
from bertsmith.training.objective import TaskObjective, TokenizedDataset, tokenize
from bertsmith.training.split import ScoredRows, Seen, Split, duplicate_key, hold_out
from bertsmith.training.start import embedding_task, inherit_head, inherit_sbert_settings, new_task, window_length
from bertsmith.training.task_training import FinetuneRun, TaskTraining

# Validation comes after every epoch, so it must cost far less than one.
_VALIDATION_DOCUMENTS = 20_000
_VALIDATION_QUERIES = 2000
_RERANKED_QUERIES = 200
_RERANKED_HITS = 10


def train_for_search(run: FinetuneRun, data: SearchData) -> None:
    options, start, hardware, pairs = run.options, run.start, run.hardware, data.pairs

    # 1. Read the validation data. The folder may already hold this run, finished or not.
    if options.balance is not None:
        raise InputError(f"{option('balance')} is for labelled rows, and {pairs.name} has queries and documents.")
    Similarity.head_settings(pairs)  # refuses pairs that all have one document
    show_examples(pairs)
    given_valid = read_validation(data, options.valid, options.reading)
    check_readable(start.model.tokenizer, [pair.texts for pair in pairs.examples], pairs.name, start.model.name)
    run.begin(pairs.task, data.rows_hash(), given_valid.rows_hash() if given_valid else None)
    if run.folder.is_finished:
        return
    model = run.model_to_train(options.freeze)

    # 2. Split the queries, and mine hard negatives for those that train.
    seen = Seen.by(start.record).with_known_dataset(pairs.examples) if start.model.own_head else Seen()
    split, train, valid = _split(options, data, given_valid, seen)
    train = mine_negatives(train, data.for_reranker, options.negatives, start.model, hardware, options.seed)
    if valid:
        evaluator = RankingEvaluator(_validation_sample(valid, data.for_reranker, options.seed))
        split.valid = ScoredRows(evaluator.judgements.query_examples(), split.valid.seen_rows)

    def score(task: Task) -> Evaluation:
        indexer = Indexer.for_training(task.model, hardware)
        if data.for_reranker:
            return evaluator.report(evaluator.rerank(indexer.engine, _RERANKED_HITS))
        with quietly():
            return evaluator.evaluate_retriever(indexer)

    # 3. Build the head, and tokenize.
    if run.earlier:
        with quietly():
            task, new_outputs = _build(data, model, run.earlier.settings["length"], options.freeze, options.seed)
    else:
        length = window_length(model, pairs.task, options.max_length, options.freeze)
        task, new_outputs = _build(data, model, length, options.freeze, options.seed)
    dataset = _tokenize(task, train, options.seed)
    task = dataset.limit_window(task)
    task.init_head(dataset.examples, new_outputs)
    task.head.network.select_trainable_weights(dataset.token_ids)

    # 4. Fit. A model that already ranks needs few steps, and further epochs only make it forget.
    already_ranks = is_cross_encoder(start.model) if data.for_reranker else is_sentence_encoder(start.model)
    settings = run.resume_settings(default_settings(run, task, dataset, adapting=already_ranks))
    training = TaskTraining(run, split, TaskObjective(task, dataset, settings, hardware), score)
    training.score_start(_starting_task(data, start.model, task.settings.length), stay_near=already_ranks)
    outcome = training.fit()
    if not hardware.ranks.is_main:
        return

    # 5. Keep the starting model if it scores higher. Then save.
    if training.is_worse_than_start(outcome):
        outcome = training.revert_to(_starting_task(data, start.read_again(), task.settings.length))
    training.save(outcome)


def _split(
    options: FinetuneOptions, data: SearchData, given_valid: SearchData | None, seen: Seen
) -> tuple[Split, Judgements, Judgements | None]:
    """Returns the split of the queries, and the judgements for training and for validation."""
    queries = data.judgements.query_examples()
    if given_valid:
        split = Split(queries, seen)
        valid, split.valid = unseen_queries(given_valid.judgements, seen.plus(split.train_hashes))
        return split, data.judgements, valid

    # Of a table of pairs, a fraction of the rows is held out, and of a BEIR folder a fraction of the queries.
    rows = queries if data.beir else [Example(pair.texts[:1], None) for pair in data.pairs.examples]
    keys = [duplicate_key(row.texts) for row in rows]
    split = hold_out(rows, keys, [()] * len(rows), seen, options)
    train = data.select({row.texts[0] for row in split.train})
    held_out = {row.texts[0] for row in split.valid.examples}
    return split, train, data.select(held_out) if held_out else None


def _validation_sample(valid: Judgements, for_reranker: bool, seed: int) -> Judgements:
    count = len(valid.queries)
    limit = min(count, _RERANKED_QUERIES if for_reranker else _VALIDATION_QUERIES)
    sample = valid.select(count * number // limit for number in range(limit))
    if not for_reranker:
        sample = sample.sample_documents(_VALIDATION_DOCUMENTS, seed)
    if limit < count or len(sample.documents) < len(valid.documents):
        note(
            f"Validating on a sample: {limit:,} of {counted(count, 'query')}, "
            f"among {len(sample.documents):,} of {counted(len(valid.documents), 'document')}."
        )
    if for_reranker:
        note(f"In validation, the model reorders {_RERANKED_HITS} candidates for each query.")
    return sample


def _build(data: SearchData, start: TrainedBert, length: int, frozen: bool, seed: int) -> tuple[Task, list[int]]:
    """Returns the task to train, and those of its outputs that `start` has not learned."""
    labels = (IRRELEVANT, RELEVANT) if data.for_reranker else ()
    head = HeadSettings(data.pairs.task, length, labels, frozen, data.pairs.layout)
    model = inherit_sbert_settings(start, head, data.pairs.examples, for_search=True)
    task_type: type[Task] = Reranker if data.for_reranker else Retriever
    task = new_task(task_type, model, head, seed)
    if data.for_reranker and _inherit_logit(task.head, start):
        return task, []
    return task, inherit_head(task.head, start)


@torch.no_grad()
def _inherit_logit(head: Head, start: TrainedBert) -> bool:
    """Gives the two new outputs a difference that is the logit of a cross-encoder, which may have only one."""
    old = start.own_head
    weights = logit_weights(old.settings) if old else None
    if not old or weights is None or old.settings.frozen or head.settings.frozen:
        return False
    if list(old.settings.labels) == list(head.settings.labels):
        return False  # then it is copied as it is, which a run that resumes depends on
    assert old.network.head is not None
    mixing = torch.outer(torch.tensor([-0.5, 0.5]), torch.tensor(weights))
    head.network.set_output_layer(mixing @ old.network.head.weight, mixing @ old.network.head.bias)
    note(f"Continuing from the head of {start.name}.")
    return True


def _tokenize(task: Task, train: Judgements, seed: int) -> TokenizedDataset:
    if isinstance(task, Retriever):
        return TokenizedDataset.of(task, task.examples_of(train, seed), train.pair_count)
    if not any(query.negatives for query in train.queries):
        raise InputError(
            f"A reranker learns from irrelevant documents too, and {train.name} gave none. "
            f"Add a column of negatives, or mine some with {option('negatives')}."
        )
    return tokenize(task, Reranker.labelled_pairs(train))


def _starting_task(data: SearchData, start: TrainedBert, length: int) -> Task | None:
    """The task as the starting model does it without training. None if that model cannot do it."""
    with quietly():
        if not data.for_reranker:
            return embedding_task(Retriever, start, HeadSettings(data.pairs.task, length, layout=data.pairs.layout))
        if not (start.head and is_cross_encoder(start)):
            return None
        task, new_outputs = _build(data, start, length, start.head.settings.frozen, seed=0)
    return None if new_outputs else task
