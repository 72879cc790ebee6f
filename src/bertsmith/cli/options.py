"""The arguments and options that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bertsmith.data.file_names import names_a_data_file
from bertsmith.data.options import FORMATS, ReadOptions
from bertsmith.errors import InputError

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A model folder, or NAME[@REVISION] on the Hugging Face hub.")
]
Corpus = Annotated[list[Path], Argument(metavar="CORPUS...", help="Files or folders of text.")]
Texts = Annotated[list[str] | None, Argument(metavar="[TEXT]...", help="Each is one input.")]
OutputFolder = Annotated[str, Option("-o", "--output", metavar="DIR", help="The folder to write.")]
Pair = Annotated[str | None, Option(metavar="TEXT", help="The second text of a pair.")]
Choice = Annotated[
    list[str] | None, Option(metavar="TEXT", help="An ending, or for a sentence encoder a label's name. Repeat it.")
]
InputFile = Annotated[Path | None, Option("--input", metavar="FILE", help="One input for each line or row.")]
VocabSize = Annotated[int | None, Option(metavar="N", help="By default, a size that fits the corpus.")]
Cased = Annotated[bool, Option("--cased", help="Keep capitals and accents.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the folder's model, once this run has finished.")]

TextColumn = Annotated[
    list[str] | None, Option(metavar="COL", help="A table's header, or a number from 1. Twice for pairs.")
]
LabelColumn = Annotated[str | None, Option(metavar="COL", help="The column of labels. Inferred by default.")]
Labels = Annotated[str | None, Option(metavar="NAME,NAME,...", help="The names of labels that a file numbers.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="Of a spreadsheet that has several.")]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether a table's first row names its columns.")
]
Format = Annotated[str | None, Option(metavar="NAME", help=f"{', '.join(FORMATS)}. Inferred by default.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Of the data files: utf-8 by default, gbk, utf-16...")]
EncodingErrors = Annotated[
    str, Option(metavar="strict|replace", help="Refuse a byte that the encoding cannot read, or replace it.")
]

BatchTokens = Annotated[int | None, Option(metavar="N", help="Tokens in a step.")]
LearningRate = Annotated[float | None, Option(metavar="X", help="The peak learning rate.")]
TokenBudget = Annotated[str | None, Option(metavar="N", help="A budget in tokens, such as 3M.")]
StepBudget = Annotated[int | None, Option(metavar="N", help="A budget in updates of the weights.")]
TuningEpochs = Annotated[float | None, Option(metavar="N", help="By default, what suits the data and the model.")]
WindowLength = Annotated[int | None, Option(metavar="N", help="Tokens in a window. A longer text has several.")]
ValidRows = Annotated[
    list[Path] | None,
    Option(metavar="FILE|SHARE", help="Rows that pick the best epoch, or a share to hold out, such as 0.2."),
]

Truncate = Annotated[bool, Option("--truncate", help="Cut a long text. By default it is read whole, in windows.")]
Prompt = Annotated[
    str | None, Option(metavar="TEXT", help='Words to put in front of each text, such as "query: ".')
]
PromptName = Annotated[str | None, Option(metavar="NAME", help="One of the prompts that the model declares.")]
DocumentPrompt = Annotated[
    str | None, Option(metavar="TEXT", help='Words to put in front of each document, such as "passage: ".')
]

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda, cuda:1 or mps. By default CUDA if present.")]
Precision = Annotated[str, Option(metavar="NAME", help="auto, fp32, bf16 or fp16. auto follows the hardware.")]
InferencePrecision = Annotated[
    str, Option(metavar="NAME", help="auto, fp32, bf16, fp16, or on a CPU int16 or int8. int8 is the fastest.")
]


def typed_inputs(
    texts: list[str] | None, file: Path | None, pair: str | None = None, choices: list[str] | None = None
) -> list[dict[str, Any]]:
    """The inputs that were typed on the command line, which are none if they are in a file."""
    if bool(texts) == (file is not None):
        raise InputError("Give either texts or --input FILE.")
    if file is not None and pair is not None:
        raise InputError("--pair goes with a typed text. For a file, pass --text-column for each column.")
    if texts and all(map(names_a_data_file, texts)):
        raise InputError(f"{texts[0]} is the name of a file, and not a text. To read it, pass --input {texts[0]}.")
    others: dict[str, Any] = {}
    if pair is not None:
        others["pair"] = pair
    if choices:
        others["choices"] = choices
    return [{"text": text} | others for text in texts or []]


def given_inputs(
    texts: list[str] | None, pair: str | None, file: Path | None, reading: ReadOptions
) -> Iterable[dict[str, Any]]:
    from bertsmith.data.inputs import read_inputs

    typed = typed_inputs(texts, file, pair)
    return read_inputs(file, reading) if file else typed
