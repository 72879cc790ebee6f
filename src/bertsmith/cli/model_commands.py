"""`predict`, `embed`, `evaluate` and `info`."""

import os
from itertools import tee
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import print_info, print_json, print_metrics, print_prediction
from bertsmith.files.options import ReadOptions
from bertsmith.nn.config import PRESETS, shaped
from bertsmith.notes import counted, note


def predict(
    model: opt.ModelName,
    texts: opt.Texts = None,
    pair: opt.Pair = None,
    input: opt.InputFile = None,
    task: Annotated[
        str | None,
        Option(metavar="NAME", help="fill or next. By default fill, and next for a pair without a mask."),
    ] = None,
    text_column: opt.TextColumn = None,
    header: opt.Header = None,
    format: opt.Format = None,
    encoding: opt.Encoding = None,
    device: opt.Device = None,
    precision: opt.Precision = "auto",
    json: opt.Json = False,
) -> None:
    """Fill masks, or judge whether one text follows another.

    Example: bertsmith predict my-bert "He was born in new [MASK]."
    """
    inputs, asked = tee(
        opt.given_inputs(texts, pair, input, ReadOptions.given(text_column, header, format, encoding))
    )
    from bertsmith.workflows.model import load, stream_predictions

    results = stream_predictions(load(model, device=device, precision=precision), inputs, task)
    for result, given in zip(results, asked, strict=True):
        if json:
            print_json(result)
        else:
            print_prediction(given, result)


def embed(
    model: opt.ModelName,
    texts: opt.Texts = None,
    input: opt.InputFile = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE.npy", help="Save a NumPy array.")] = None,
    text_column: opt.TextColumn = None,
    header: opt.Header = None,
    format: opt.Format = None,
    encoding: opt.Encoding = None,
    device: opt.Device = None,
    precision: opt.Precision = "auto",
    json: opt.Json = False,
) -> None:
    """Turn each text into a vector.

    Example: bertsmith embed my-bert --input sentences.txt -o vectors.npy
    """
    inputs = opt.given_inputs(texts, None, input, ReadOptions.given(text_column, header, format, encoding))
    from bertsmith.files.arrays import saved_as_they_pass
    from bertsmith.workflows.model import load, stream_embeddings

    loaded = load(model, device=device, precision=precision)
    vectors, rows = stream_embeddings(loaded, inputs), 0
    for vector in saved_as_they_pass(vectors, loaded.info()["hidden"], output) if output else vectors:
        rows += 1
        if json:
            print_json({"embedding": vector.tolist()})
        elif not output:
            print(" ".join(f"{value:.6g}" for value in vector))
    if output:
        note(f"Saved {counted(rows, 'vector')} in {output}.")


def evaluate(
    model: opt.ModelName,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Files or folders of text.")],
    text_column: opt.TextColumn = None,
    header: opt.Header = None,
    format: opt.Format = None,
    encoding: opt.Encoding = None,
    device: opt.Device = None,
    precision: opt.Precision = "auto",
    json: opt.Json = False,
) -> None:
    """Score masked words and next sentences on a text.

    Example: bertsmith evaluate my-bert test.txt
    """
    from bertsmith.workflows.model import load

    loaded = load(model, device=device, precision=precision)
    result = loaded.evaluate(files, text_column=text_column, header=header, format=format, encoding=encoding)
    if json:
        print_json(result)
    else:
        print(f"{model} on {counted(result['rows'], 'document')}:")
        print_metrics(result["metrics"])


def info(
    model: Annotated[str, Argument(metavar="MODEL|PRESET", help=f"A model, or one of {', '.join(PRESETS)}.")],
    json: opt.Json = False,
) -> None:
    """Show a model's shape, and where its parameters are.

    Example: bertsmith info base
    """
    from bertsmith.workflows.info import describe_shape
    from bertsmith.workflows.model import load

    is_preset = model in PRESETS and not os.path.isdir(model)
    described = describe_shape(shaped(model)) if is_preset else load(model, device="cpu", precision="fp32").info()
    if json:
        print_json(described)
    else:
        print_info(model, described)
