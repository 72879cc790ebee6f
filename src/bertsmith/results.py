"""The keys of each result, for type checkers and editors. The results themselves are plain dicts.

They are the same keys that `--json` prints. A type with `total=False` has those of its keys that apply to the task.
"""

from typing import Any, NotRequired, TypedDict

Metrics = dict[str, float]


class Guess(TypedDict):
    token: str
    score: float


class PhraseGuess(TypedDict):
    text: str
    tokens: list[str]
    score: float


class Phrase(TypedDict):
    """Adjacent masks, filled together."""

    masks: list[int]
    guesses: list[PhraseGuess]


class Entity(TypedDict):
    text: str
    label: str
    start: int
    end: int
    score: float


class Suspect(TypedDict):
    """A word that may be a typo."""

    text: str
    segment: int
    start: int
    end: int
    score: float
    suggestions: list[Guess]


class ScoredToken(Suspect):
    token: str
    log_likelihood: float


class Prediction(TypedDict, total=False):
    """From `Model.predict`."""

    label: str | None  # classify, next, a sentence encoder's choice. None under `min_score`
    reason: str  # why there is no answer, for a blank or unreadable text
    score: float  # classify, next, qa
    scores: Any  # a dict by label. For choice, a list by ending, or with `top_k` a dict by its text
    labels: list[str]  # multilabel
    value: float  # regress
    entities: list[Entity]  # tag
    answer: str | None  # qa, as are start and end
    start: int | None
    end: int | None
    choice: int | None
    similarity: float
    masks: list[list[Guess]]  # fill, as is phrases
    phrases: list[Phrase]
    log_likelihood: float  # likelihood, as are tokens and suspects
    tokens: list[ScoredToken]
    suspects: list[Suspect]


class Hit(TypedDict):
    row: int  # from 0
    text: str  # the document, or the best passage of a long one
    score: float  # the model's similarity, or the reranker's score
    rank_score: float  # what the hits are ordered by
    start: int  # where `text` stands in the document, in characters
    end: int
    line: NotRequired[int]  # in a text file, from 1
    heading: NotRequired[str | None]  # the nearest above it there
    fields: dict[str, Any]  # the row's other columns


class SearchResult(TypedDict):
    """From `Model.search`."""

    hits: list[Hit]  # best first
    reason: NotRequired[str]  # why there are no hits, for a blank or unreadable query


class Rank(TypedDict):
    """From `Model.rerank`."""

    index: int  # among the given texts
    text: str
    score: float | None
    reason: NotRequired[str]  # why a text has no score


class Baseline(TypedDict):
    """A trivial predictor, such as always the most common label, on the same rows."""

    name: str
    metrics: Metrics


class Coverage(TypedDict):
    """With this `min_score`, the fraction of rows that get a label, and the accuracy on those."""

    min_score: float
    coverage: float
    accuracy: float


class Difference(TypedDict):
    """A model's metric, minus another model's on the same rows."""

    value: float
    interval: list[float]  # paired, at 95%


class OtherModel(TypedDict):
    name: str
    metrics: Metrics
    labels: NotRequired[dict[str, Metrics]]


class ChangedRow(TypedDict):
    """A row that two models answer differently. Its labels are worded for a reader."""

    row: int  # from 0
    where: str
    text: str
    pair: NotRequired[str]
    label: str
    predicted: str
    other: str  # the other model's prediction
    change: str  # "better", "worse" or "neither"


class Evaluation(TypedDict, total=False):
    """From `Model.evaluate`."""

    task: str
    rows: int
    distinct_rows: int  # among them, apart from punctuation and case
    seen_rows: int | None  # left out because the model or its teacher trained on them. None if that is unknown
    metrics: Metrics  # empty for a run that had no rows to be scored on
    intervals: dict[str, list[float]]  # the low and the high end of each metric's 95% interval
    verdict: str
    baseline: Baseline
    lexical: Metrics  # of TF-IDF with a linear model, or for tags of a look-up
    hybrid: Metrics  # of hybrid search, where `metrics` are of the model alone
    lexical_folds: int  # if that was cross-validated on the scored rows
    coverage: list[Coverage]  # classify
    labels: dict[str, Metrics]
    confusion: dict[str, dict[str, int]]  # from true label to predicted label to count
    scoring: str  # the rules that a qa model was scored by
    queries: int  # of a ranking, as is candidates
    candidates: int  # the documents
    warnings: list[str]
    against: OtherModel  # with `against`, as are the next three
    difference: dict[str, Difference]
    label_differences: Metrics  # of each label's F1
    changed: list[ChangedRow]  # the worst first


class ComparedModel(TypedDict):
    metrics: Metrics
    layers: int
    parameters: int
    rows_per_second: float


class Run(Evaluation, total=False):
    """`Model.run`. The evaluation is on the validation data."""

    steps: int
    tokens: int
    epochs: float
    train_seconds: float
    best_epoch: float | None  # 0 if the model is the linear probe, or the starting model
    kept_start: bool  # training scored lower, so the saved weights are the starting model's
    balance: float  # how far the saved weights even out the labels' frequencies
    probe: Metrics  # of a linear probe on the frozen encoder
    folds: int  # if the metrics are from cross-validation
    temperature: float  # what the logits were divided by, in the saved weights
    scored_at_step: int | None  # of an unfinished run, whose saved weights may be later ones
    metrics_before: Metrics  # of the starting model
    scored_against: str  # from `distill`, as are the next three
    speedup: float  # of the student, as it was measured
    teacher: ComparedModel
    student: ComparedModel


class SuspectRow(TypedDict):
    """From `audit`."""

    row: int  # from 0, among the rows of data
    where: str  # the file and its line or row, as an editor counts them
    text: str
    pair: NotRequired[str]
    label: Any  # a class, a list of labels, or a list of entities
    suggested: Any
    score: float  # from 0 to 1: the higher, the more likely the label is wrong
    reason: str


class PickedRow(TypedDict):
    """From `Model.pick`."""

    row: int  # from 0
    text: str
    pair: NotRequired[str]
    label: Any  # the model's guess: a class, a list of labels, or None from an encoder
    score: float | None  # of the class, or of the least sure among several labels


class Info(TypedDict):
    """From `Model.info`."""

    architecture: str  # the `model_type` of its config
    kernels: str  # what does the arithmetic here: an instruction set of the CPU kernels, or "torch"
    task: str | None
    labels: list[str]
    finished: bool
    layers: int
    hidden: int
    heads: int
    vocab_size: int
    max_length: int
    parameters: int
    parameters_by_part: dict[str, int]
    head_parameters: dict[str, int]
    rule_of_thumb: int


class CorpusSize(TypedDict):
    """From `pretrain(prepare_only=True)`."""

    documents: int
    sentences: int
    tokens: int


class DryRun(TypedDict):
    """From `finetune(dry_run=True)`."""

    task: str
    rows: int
    labels: list[str]  # the classes, or the types of entity
    # The first five: `text`, any `pair` or `choices`, and `label`, `labels`, `entities` or `negatives`.
    examples: list[dict[str, Any]]


class Tokens(TypedDict):
    """From `Tokenizer.tokenize`."""

    tokens: list[str]
    ids: list[int]
    segments: list[int]
    offsets: list[list[int]]
    cut: int


class Export(TypedDict):
    """From `Model.export`."""

    task: str | None
    inputs: list[str]
    outputs: list[str]
    labels: list[str]
    max_length: int
    precision: str
    texts: int  # how many the export was checked on
    difference: float  # the largest that the check found
    cosine: float  # with the model's values on those texts, for the output where it is lowest
    # What a sentence-transformers folder declares, and the graph does not do:
    prompts: NotRequired[dict[str, str]]
    default_prompt_name: NotRequired[str | None]
    similarity: NotRequired[str]  # if not the cosine
    activation: NotRequired[str]  # of a cross-encoder's logit


class Conversion(TypedDict):
    """From `convert`."""

    checkpoint: str  # the one that was read
    tool: str  # "TensorFlow" or "BERT-pytorch"
    architecture: str
    layers: int
    hidden: int
    vocab_size: int
    cased: bool
    trained_heads: list[str]
    skipped_tensors: int  # the optimizer's, and those of a task's head
