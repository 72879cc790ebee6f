"""Every option of the library and the command line, declared once.

A field is a keyword of the Python function, a flag of the command, and a line in the help of both. So a new option
is one field here, which the feature reads from the object that it is given.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, cast

from bertsmith.errors import InputError, check_choice
from bertsmith.notes import option
from bertsmith.signatures import Help
from bertsmith.task_table import TASKS

if TYPE_CHECKING:
    from bertsmith.model import Model
    from bertsmith.text.tokenizer import Tokenizer

FORMATS = (
    "text",
    "paragraphs",
    "wiki",
    "html",
    "jsonl",
    "csv",
    "tsv",
    "pairs",
    "json",
    "xlsx",
    "parquet",
    "squad",
    "conll",
)


class Frame(Protocol):
    """A data frame of pandas, polars or pyarrow."""

    @property
    def columns(self) -> Any: ...


AnyPath = str | os.PathLike[str]
Paths = AnyPath | Iterable[AnyPath]
Texts = Iterable[str | Sequence[str] | Mapping[str, Any]] | Frame
Rows = Iterable[Mapping[str, Any] | Sequence[Any]] | Frame
Input = str | Mapping[str, Any]
Inputs = Input | Iterable[Input] | Frame | Path
FILES = list[Path]  # on the command line

OutputFolder = Annotated[AnyPath | None, Help("The folder to save in.", "DIR")]
TextsInMemory = Annotated[Texts | None, Help("Texts or pairs in memory, in place of files.", python_only=True)]
RowsInMemory = Annotated[Rows | None, Help("Labelled dicts or tuples, in place of files.", python_only=True)]
LabelledFiles = Annotated[Paths | Rows | None, Help("Labelled files, or a folder of them.", "FILE...", FILES)]
DocumentPrompt = Annotated[str | None, Help('A prefix for each document, such as "passage: ".', "TEXT")]


def files_of(model: "AnyPath | Model") -> AnyPath:
    """The folder or the hub name behind an option that also takes a loaded `Model`."""
    return cast("Model", model)._unchanged_files() if hasattr(model, "_unchanged_files") else model


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How to read the user's files. Whatever is None is inferred from each file."""

    text_column: Annotated[
        str | int | Sequence[str | int] | None,
        Help(
            "The column of texts, by header or by number from 1. Further ones are the second text.",
            "COL",
            list[str],
        ),
    ] = None
    header: Annotated[bool | None, Help("Whether a table's first row names its columns.")] = None
    format: Annotated[str | None, Help(f"{', '.join(FORMATS)}. Inferred by default.", "NAME")] = None
    sheet: Annotated[str | int | None, Help("A workbook's sheet, by name or by number from 1.", "NAME")] = None
    encoding: Annotated[str | None, Help("The files' encoding: utf-8 by default, gbk, utf-16...", "NAME")] = None
    encoding_errors: Annotated[
        str, Help("Refuse a byte that the encoding cannot read, or replace it with U+FFFD.", "strict|replace")
    ] = "strict"

    def __post_init__(self) -> None:
        if self.format is not None:
            object.__setattr__(self, "format", self.format.lower())
            check_choice(option("format"), self.format, FORMATS)
        check_choice(option("encoding_errors"), self.encoding_errors, ("strict", "replace"))
        try:
            "".encode(self.codec)
        except LookupError:
            raise InputError(
                f"There is no encoding {self.codec!r}. Common ones are utf-8, gbk and utf-16."
            ) from None

    @property
    def codec(self) -> str:
        return self.encoding or "utf-8"

    @property
    def text_columns(self) -> tuple[str, ...]:
        columns = [self.text_column] if isinstance(self.text_column, str | int) else self.text_column
        return tuple(map(str, columns or ()))

    @property
    def reading(self) -> "ReadOptions":
        """The reading options alone, out of all that a command was given."""
        names = (field.name for field in fields(ReadOptions))
        return ReadOptions(**{name: getattr(self, name) for name in names if hasattr(self, name)})


@dataclass(frozen=True, kw_only=True)
class ReadOptions(FileOptions):
    """How to read files that may have labels."""

    label_column: Annotated[str | int | None, Help('The column of labels, or "" for none.', "COL")] = None
    labels: Annotated[
        Sequence[str] | str | None,
        Help("Names for labels that the data gives as numbers, in order.", "NAME,NAME,..."),
    ] = None
    missing: Annotated[
        Sequence[str | int] | str | int | None,
        Help('The cells that mean "no label", or "" for just the empty one.', "VALUE,...", list[str]),
    ] = None
    decimal: Annotated[str | None, Help("The labels' decimal mark, for numbers such as 1.200.", ".|,")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decimal not in (None, ".", ","):
            raise InputError(f"{option('decimal')} is a point or a comma, not {self.decimal!r}.")
        names = self.label_names
        if self.labels is not None and (len(names) < 2 or not all(names) or len(set(names)) < len(names)):
            raise InputError(
                f"{option('labels')} takes different names in the order of their numbers, such as O,B-PER,I-PER."
            )

    @property
    def label_header(self) -> str | None:
        return None if self.label_column is None else str(self.label_column)

    @property
    def sheet_name(self) -> str | None:
        return None if self.sheet is None else str(self.sheet)

    @property
    def label_names(self) -> tuple[str, ...]:
        names = self.labels.split(",") if isinstance(self.labels, str) else self.labels
        return () if names is None else tuple(str(name).strip() for name in names)

    @property
    def missing_cells(self) -> tuple[str, ...] | None:
        if self.missing is None:
            return None
        cells = [self.missing] if isinstance(self.missing, str | int) else self.missing
        return tuple(str(cell).strip() for cell in cells)

    def explicit(self) -> dict[str, Any]:
        """The options that differ from their defaults. Runs store a hash of this, so its keys must not change."""
        defaults = ReadOptions()._normalized()
        return {name: value for name, value in self._normalized().items() if value != defaults[name]}

    def _normalized(self) -> dict[str, Any]:
        values = vars(self.reading) | {"text_columns": self.text_columns, "labels": self.label_names}
        values |= {"encoding": self.codec, "sheet": self.sheet_name, "label_column": self.label_header}
        values["missing"] = self.missing_cells
        del values["text_column"]
        return values


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    device: Annotated[str | None, Help("cpu, cuda, cuda:1 or mps. By default CUDA if there is one.", "NAME")] = None
    precision: Annotated[
        str, Help("fp32, bf16, fp16, or on a CPU int16 or int8. On most CPUs, auto trains in int8.", "NAME")
    ] = "auto"


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """What is done to a text before a model reads it."""

    truncate: Annotated[bool, Help("Cut a long text to the model's length. By default it is read in windows.")] = (
        False
    )
    prompt: Annotated[
        str | None, Help('A prefix for each text or query, such as "query: ". "" turns the default off.', "TEXT")
    ] = None
    prompt_name: Annotated[str | None, Help("The name of a prompt that the model declares.", "NAME")] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions(DeviceOptions):
    """What every training command takes. Whatever is None is chosen to suit the data and the model."""

    valid: Annotated[
        Paths | Rows | float | None,
        Help("Validation data, or the fraction to hold out, such as 0.2.", "FILE|X", FILES),
    ] = None
    time: Annotated[
        str | float | None, Help("A budget in time: 90s, 10m or 2h. Give one budget at most.", "TIME")
    ] = None
    tokens: Annotated[str | float | None, Help("A budget in tokens, such as 3M.", "N")] = None
    steps: Annotated[int | None, Help("A budget in optimizer steps.", "N")] = None
    epochs: Annotated[float | None, Help("A budget in passes over the data.", "N")] = None
    max_length: Annotated[int | None, Help("The tokens in one window. A longer text has several.", "N")] = None
    batch_tokens: Annotated[int | None, Help("The tokens in one step.", "N")] = None
    lr: Annotated[float | None, Help("The peak learning rate.", "X")] = None
    seed: Annotated[int, Help("The seed of the split, the new weights and the order of the data.", "N")] = 0
    overwrite: Annotated[bool, Help("Replace the output folder's model, once this run has finished.")] = False


@dataclass(frozen=True)
class CorpusOptions(FileOptions):
    corpus: Annotated[Paths | Frame | None, Help("Files or folders of text.", "CORPUS...", FILES)] = None
    output: OutputFolder = None
    _: KW_ONLY
    texts: TextsInMemory = None
    vocab_size: Annotated[int | None, Help("The most tokens to learn. By default it fits the corpus.", "N")] = None
    cased: Annotated[bool, Help("Keep capitals and accents.")] = False


@dataclass(frozen=True, kw_only=True)
class VocabOptions(CorpusOptions):
    kind: Annotated[str, Help("wordpiece, word, char, or whitespace for text that is split.", "NAME")] = "wordpiece"
    min_count: Annotated[int, Help("For the kind whitespace: leave out rarer words.", "N")] = 1


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(RunOptions, CorpusOptions):
    model: Annotated["AnyPath | Model | None", Help("A model to continue pre-training.", "MODEL")] = None
    vocab: Annotated["AnyPath | Tokenizer | None", Help("A vocabulary. By default one is learned.", "FILE|DIR")] = (
        None
    )
    add_words: Annotated[int | None, Help("Give the model tokens for the N words that it splits most.", "N")] = None
    preset: Annotated[
        str | None, Help("tiny, mini, small, medium, base or large. By default it suits the budget.", "NAME")
    ] = None
    layers: Annotated[int | None, Help("The number of layers, in place of the preset's.", "N")] = None
    hidden: Annotated[int | None, Help("The hidden size, in place of the preset's.", "N")] = None
    heads: Annotated[int | None, Help("Attention heads. By default one for each 64 of the hidden size.", "N")] = (
        None
    )
    positions: Annotated[str | None, Help("learned (the default) or sinusoidal.", "NAME")] = None
    objective: Annotated[str, Help("mlm+nsp, mlm+sop for sentence order, or mlm alone.", "NAME")] = "mlm+nsp"
    recipe: Annotated[str, Help("fast, or paper for the settings of 2018.", "NAME")] = "fast"
    masking: Annotated[str | None, Help("token (the default), or word for whole words.", "NAME")] = None
    dictionary: Annotated[AnyPath | None, Help("Terms to mask whole, one on each line.", "FILE")] = None
    max_length: Annotated[int | None, Help("The tokens in one example, 128 by default.", "N")] = None
    prepare_only: Annotated[bool, Help("Fill the token cache, and stop.")] = False


@dataclass(frozen=True)
class FinetuneOptions(RunOptions, ReadOptions):
    data: LabelledFiles = None
    output: OutputFolder = None
    _: KW_ONLY
    rows: RowsInMemory = None
    model: Annotated[
        "AnyPath | Model | None", Help("The model to start from: a folder or a hub name.", "MODEL")
    ] = None
    task: Annotated[str | None, Help(f"{', '.join(TASKS)}. Inferred by default.", "NAME")] = None
    freeze: Annotated[bool, Help("Keep the encoder fixed, and learn a mix of its layers.")] = False
    negatives: Annotated[int | None, Help("For queries and documents: hard negatives to mine a query.", "N")] = None
    balance: Annotated[
        float | None, Help("0 keeps the labels' frequencies, and 1 evens them out. Chosen by default.", "X")
    ] = None
    dry_run: Annotated[bool, Help("Show how the data is read, and stop. It needs no output or model.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.output, str | os.PathLike | None):
            raise InputError(
                "The second argument is the folder to save the model in. For texts and their labels, give "
                'finetune([{"text": text, "label": label} for text, label in zip(X, y)], "my-model", model=...).'
            )


@dataclass(frozen=True)
class DistillOptions(RunOptions, ReadOptions):
    teacher: Annotated["AnyPath | Model", Help("A fine-tuned model: a folder or a hub name.", "TEACHER")]
    data: Annotated[Paths | Rows | None, Help("Files of texts, with labels or without.", "FILE...", FILES)] = None
    output: OutputFolder = None
    _: KW_ONLY
    texts: TextsInMemory = None
    rows: RowsInMemory = None
    layers: Annotated[int | None, Help("The student's layers. By default half of the teacher's.", "N")] = None
    speedup: Annotated[
        float | None, Help("Prune the teacher until it is this many times as fast on this CPU, such as 8.", "X")
    ] = None
    student: Annotated["AnyPath | Model | None", Help("A small pre-trained model to teach.", "MODEL")] = None


@dataclass(frozen=True)
class AuditOptions(ReadOptions, DeviceOptions):
    data: LabelledFiles = None
    output: Annotated[AnyPath | None, Help("A table to write the suspects in, such as a .xlsx file.", "FILE")] = (
        None
    )
    _: KW_ONLY
    rows: RowsInMemory = None
    model: Annotated["AnyPath | Model | None", Help("An encoder not fine-tuned on these rows.", "MODEL")] = None
    task: Annotated[str | None, Help("classify, multilabel or tag. Inferred by default.", "NAME")] = None


@dataclass(frozen=True)
class ConvertOptions:
    checkpoint: Annotated[
        AnyPath,
        Help("Google's folder, zip file or bert_model.ckpt, or BERT-pytorch's bert.model.ep0.", "CHECKPOINT"),
    ]
    output: Annotated[AnyPath, Help("The folder to save in.", "DIR")]
    _: KW_ONLY
    vocab: Annotated[AnyPath | None, Help("The checkpoint's vocabulary. BERT-pytorch's need it.", "FILE")] = None


@dataclass(frozen=True)
class LoadOptions(DeviceOptions):
    model: Annotated[AnyPath, Help("A model folder, or NAME[@REVISION] on the Hugging Face hub.", "MODEL")]


@dataclass(frozen=True)
class EmbedOptions(PromptOptions, FileOptions):
    inputs: Annotated[
        Inputs,
        Help("A string, a dict of text and pair, a list of those, a frame or a Path.", python_only=True),
    ]


@dataclass(frozen=True, kw_only=True)
class PredictOptions(PromptOptions, FileOptions):
    task: Annotated[
        str | None,
        Help(
            "By default the model's own. Any model does similarity; a pre-trained one fill, next, likelihood.",
            "NAME",
        ),
    ] = None
    choices: Annotated[
        Sequence[str] | Mapping[Any, str] | None,
        Help("Choices for every input. For zero-shot classification, the labels.", "TEXT", list[str], "--choice"),
    ] = None
    template: Annotated[str | None, Help('A sentence for each choice, such as "This is about {}."', "TEXT")] = None
    min_score: Annotated[float | None, Help("Give no label, answer or entity under this score.", "X")] = None
    top_k: Annotated[int | None, Help("Give only the best N scores.", "N")] = None
    label_column: Annotated[str | int | None, Help("A column that is not the text.", "COL")] = None


@dataclass(frozen=True)
class EvaluateOptions(PromptOptions, ReadOptions):
    data: Annotated[
        Paths | Rows | None,
        Help("Labelled data, a BEIR folder, or text for a pre-trained model.", "FILE...", FILES),
    ] = None
    _: KW_ONLY
    texts: TextsInMemory = None
    rows: RowsInMemory = None
    document_prompt: DocumentPrompt = None
    against: Annotated[
        "AnyPath | Model | None", Help("Another model, to compare with on the same rows.", "MODEL")
    ] = None
    output: Annotated[
        AnyPath | None,
        Help("A table for the mistakes, surest first, or for the rows that two models differ on.", "FILE"),
    ] = None


@dataclass(frozen=True)
class PickOptions(FileOptions):
    inputs: Annotated[Inputs, Help("The pool: a list of strings or dicts, a frame or a Path.", python_only=True)]
    _: KW_ONLY
    rows: Annotated[int, Help("How many rows to pick.", "N")] = 100
    output: Annotated[AnyPath | None, Help("A sheet to fill in, such as a .xlsx file.", "FILE")] = None
    label_column: Annotated[
        str | int | None, Help('Rows with a label in this column are left out. "" for none.', "COL")
    ] = None


@dataclass(frozen=True)
class SearchOptions(PromptOptions, FileOptions):
    queries: Annotated[str | Iterable[str], Help("A string, or a list of them.", python_only=True)]
    documents: Annotated[
        Paths | Texts, Help("A file, a folder, a data frame, or a list of strings or dicts.", python_only=True)
    ]
    _: KW_ONLY
    top_k: Annotated[int, Help("How many hits each query gets.", "N")] = 10
    method: Annotated[
        str, Help("dense goes by meaning, bm25 by words, and hybrid by both.", "hybrid|dense|bm25")
    ] = "hybrid"
    min_score: Annotated[
        float | None, Help("Drop the hits under this score, unless they have a code that the query has.", "X")
    ] = None
    rerank: Annotated["AnyPath | Model | None", Help("A cross-encoder to rescore the best 100 hits.", "MODEL")] = (
        None
    )
    document_prompt: DocumentPrompt = None
    text_column: Annotated[
        str | int | Sequence[str | int] | None,
        Help("The documents' column to search. Several are searched as one text.", "COL", list[str]),
    ] = None


@dataclass(frozen=True)
class RerankOptions(PromptOptions):
    query: Annotated[str, Help("The query.")]
    texts: Annotated[Iterable[str], Help("The texts to order.")]
    _: KW_ONLY
    raw_scores: Annotated[bool, Help("Give a cross-encoder's logits, and not their sigmoids.")] = False
