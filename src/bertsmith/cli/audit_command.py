"""`audit`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import plain, print_json
from bertsmith.cli.streams import even_if_unread
from bertsmith.notes import shortened

_SHOWN = 20


def audit(
    data: Annotated[list[Path], Argument(metavar="FILE...", help="Labelled files, or a folder of them.")],
    model: Annotated[
        str, Option("--model", metavar="MODEL", help="An encoder that was not fine-tuned on these rows.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the suspects as a table.")
    ] = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="classify, multilabel or tag. Inferred by default.")
    ] = None,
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
    """List the rows that are most likely mislabelled, worst first.

    Example: bertsmith audit tickets.csv --model sentence-transformers/all-MiniLM-L6-v2 -o suspects.xlsx
    """
    keywords = {name: value for name, value in locals().items() if name != "json"}
    from bertsmith.workflows.audit import audit, label_in_words

    suspects = audit(**keywords)
    with even_if_unread(sys.stdout):
        if json:
            for suspect in suspects:
                print_json(suspect)
        elif not output:
            for suspect in suspects[:_SHOWN]:
                text = " | ".join(filter(None, [suspect["text"], suspect.get("pair")]))
                print(plain(f"{suspect['score']:.3f}  {suspect['where']}: {shortened(text, 200)}"))
                label = label_in_words(suspect["label"]) or "nothing"
                print(plain(f"       Labelled: {label}. {suspect['reason']}"))
            if len(suspects) > _SHOWN:
                print(f"These are the first {_SHOWN} of {len(suspects):,}. -o suspects.xlsx writes them all.")
