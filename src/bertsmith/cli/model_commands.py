"""`predict`, `embed`, `evaluate`, `info` and `explain`."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import print_info, print_json, print_prediction
from bertsmith.cli.reports import print_report
from bertsmith.cli.streams import even_if_unread
from bertsmith.data.options import ReadOptions, reading_arguments
from bertsmith.disk.paths import list_files
from bertsmith.nn.config import PRESETS, shaped
from bertsmith.notes import counted, note
from bertsmith.report.wording import scored_rows


def predict(
    model: opt.ModelName,
    texts: opt.Texts = None,
    pair: opt.Pair = None,
    choice: opt.Choice = None,
    input: opt.InputFile = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write a table, with the answers added.")
    ] = None,
    task: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="By default the model's own. Any model can do similarity; a pre-trained one, fill, next and "
            "likelihood.",
        ),
    ] = None,
    min_score: Annotated[
        float | None, Option(metavar="X", help="Give no label under this score. `evaluate` helps to choose it.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="N", help="Give only the best N scores.")] = None,
    truncate: opt.Truncate = False,
    prompt: opt.Prompt = None,
    prompt_name: opt.PromptName = None,
    text_column: opt.TextColumn = None,
    label_column: Annotated[str | None, Option(metavar="COL", help="A column that is not the text.")] = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    device: opt.Device = None,
    precision: opt.InferencePrecision = "auto",
    json: opt.Json = False,
) -> None:
    """Answer a model's task for each text, or fill its masks.

    Example: bertsmith predict my-classifier --input reviews.xlsx -o answered.xlsx
    """
    typed = opt.typed_inputs(texts, input, pair, choice)
    reading = ReadOptions.from_arguments(locals())
    list_files(input or [])
    from bertsmith.tasks.selection import Selection
    from bertsmith.tasks.text_options import TextOptions
    from bertsmith.workflows.model import load
    from bertsmith.workflows.predict import answer_rows

    options = TextOptions(truncate, prompt, prompt_name)
    selection = Selection(min_score, top_k)

    def show(given: dict[str, Any], result: dict[str, Any]) -> None:
        if json:
            _print_beside(output, result)
        elif not output:
            print_prediction(given, result, all_scores=top_k is not None)

    loaded = load(model, device=device, precision=precision)
    answer_rows(loaded, input or typed, reading, task, output, show, options, selection, choice or None)


def _print_beside(output: Path | None, result: dict[str, Any]) -> None:
    """With a file to write, the work goes on after a reader such as `head` has left."""
    with even_if_unread(sys.stdout) if output else nullcontext():
        print_json(result)


def embed(
    model: opt.ModelName,
    texts: opt.Texts = None,
    input: opt.InputFile = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE.npy", help="Save a NumPy array.")] = None,
    truncate: opt.Truncate = False,
    prompt: opt.Prompt = None,
    prompt_name: opt.PromptName = None,
    text_column: opt.TextColumn = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    device: opt.Device = None,
    precision: opt.InferencePrecision = "auto",
    json: opt.Json = False,
) -> None:
    """Turn each text into a vector.

    Example: bertsmith embed my-bert --input sentences.txt -o vectors.npy
    """
    inputs = opt.given_inputs(texts, None, input, ReadOptions.from_arguments(locals()))
    from bertsmith.data.arrays import saved_as_they_pass
    from bertsmith.tasks.text_options import TextOptions
    from bertsmith.workflows.loaded import embedding_width, stream_embeddings
    from bertsmith.workflows.model import load

    options = TextOptions(truncate, prompt, prompt_name)
    loaded = load(model, device=device, precision=precision)
    vectors = stream_embeddings(loaded, inputs, options)
    rows = 0
    for vector in saved_as_they_pass(vectors, embedding_width(loaded), output) if output else vectors:
        rows += 1
        if json:
            _print_beside(output, {"embedding": vector.tolist()})
        elif not output:
            print(" ".join(f"{value:.6g}" for value in vector))
    if output:
        note(f"Saved {counted(rows, 'vector')} in {output}.")


def evaluate(
    model: opt.ModelName,
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Labelled files, a BEIR folder, or text for a pre-trained model."),
    ],
    truncate: opt.Truncate = False,
    prompt: opt.Prompt = None,
    prompt_name: opt.PromptName = None,
    document_prompt: opt.DocumentPrompt = None,
    text_column: opt.TextColumn = None,
    label_column: opt.LabelColumn = None,
    labels: opt.Labels = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    device: opt.Device = None,
    precision: opt.InferencePrecision = "auto",
    json: opt.Json = False,
) -> None:
    """Score a model on its task, beside the trivial baseline.

    Example: bertsmith evaluate my-classifier test.csv
    """
    from bertsmith.workflows.model import load

    loaded = load(model, device=device, precision=precision)
    result = loaded.evaluate(
        files,
        truncate=truncate,
        prompt=prompt,
        prompt_name=prompt_name,
        document_prompt=document_prompt,
        **reading_arguments(locals()),
    )
    if json:
        print_json(result)
    else:
        print_report(result, f"{model} on {scored_rows(result)}:")


def info(
    model: Annotated[str, Argument(metavar="MODEL|PRESET", help=f"A model, or one of {', '.join(PRESETS)}.")],
    json: opt.Json = False,
) -> None:
    """Show a model's shape, and where its parameters are.

    Example: bertsmith info base
    """
    from bertsmith.nn.parameters import describe_shape
    from bertsmith.workflows.model import load

    is_preset = model in PRESETS and not os.path.isdir(model)
    described = describe_shape(shaped(model)) if is_preset else load(model, device="cpu", precision="fp32").info()
    if json:
        print_json(described)
    else:
        print_info(model, described)


def explain(
    model: opt.ModelName,
    text: Annotated[
        str, Argument(metavar="TEXT", help="A sentence or two. A pre-trained model also reads [MASK].")
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="PAGE.html", help="The page to write.")],
    pair: opt.Pair = None,
    choice: opt.Choice = None,
    device: opt.Device = None,
    precision: opt.InferencePrecision = "auto",
) -> None:
    """Follow one input through a model, on a page to open in a browser.

    Example: bertsmith explain google-bert/bert-base-chinese "今天天气很好" -o page.html
    """
    (given,) = opt.typed_inputs([text], None, pair, choice)
    from bertsmith.workflows.model import load

    load(model, device=device, precision=precision).explain(given, output=output)
    print(f"Saved the page in {output}. Open it in a browser.")
