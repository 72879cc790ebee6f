"""`search`."""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import plain, print_json
from bertsmith.cli.streams import even_if_unread
from bertsmith.data.options import ReadOptions
from bertsmith.errors import InputError
from bertsmith.notes import shortened
from bertsmith.results import SearchResult

_SHOWN_FIELDS = 8


def search(
    model: opt.ModelName,
    documents: Annotated[
        Path, Argument(metavar="DOCUMENTS", help="A table, a text file, a folder of them, or a BEIR folder.")
    ],
    queries: Annotated[list[str] | None, Argument(metavar="[QUERY]...", help="Each is one query.")] = None,
    input: Annotated[Path | None, Option("--input", metavar="FILE", help="One query for each line or row.")] = None,
    top_k: Annotated[int, Option(metavar="N", help="How many hits each query gets.")] = 10,
    rerank: Annotated[
        str | None, Option(metavar="MODEL", help="A cross-encoder, which rescores the best 100 hits.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write a table with a row for each hit.")
    ] = None,
    truncate: opt.Truncate = False,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help='Words to put in front of each query, such as "query: ".')
    ] = None,
    prompt_name: opt.PromptName = None,
    document_prompt: opt.DocumentPrompt = None,
    text_column: Annotated[
        list[str] | None,
        Option(metavar="COL", help="The documents' column to search. Several are searched as one text."),
    ] = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    device: opt.Device = None,
    precision: opt.InferencePrecision = "auto",
    json: opt.Json = False,
) -> None:
    """Find the documents that best answer each query. Their vectors are cached for the next search.

    Example: bertsmith search sentence-transformers/all-MiniLM-L6-v2 faq.csv "How do I reset my password?"
    """
    if bool(queries) == (input is not None):
        raise InputError("Give either queries or --input FILE, after the model and the documents.")
    reading = ReadOptions.from_arguments(locals())
    from bertsmith.tasks.text_options import TextOptions
    from bertsmith.workflows.model import load
    from bertsmith.workflows.search import Reranking, check_top_k, searcher_for
    from bertsmith.workflows.search_file import Queries, answer_queries

    check_top_k(top_k)
    options = TextOptions(truncate, prompt, prompt_name, document_prompt=document_prompt)
    asked = Queries.read(queries or [], input, reading)
    saved = asked.plan_output(output) if output else None
    open_model = partial(load, device=device, precision=precision)
    reranking = Reranking.by(open_model(rerank), TextOptions(truncate)) if rerank else None
    encoder = open_model(model)
    asked.check_readable(encoder)
    searcher = searcher_for(encoder, documents, reading, options)

    def show(query: str, result: SearchResult) -> None:
        if json:
            with even_if_unread(sys.stdout) if output else nullcontext():
                print_json(result)
        elif not output:
            _print_hits(query, result)

    find = partial(searcher.search, top_k=top_k, reranking=reranking)
    answer_queries(asked, find, searcher.documents.field_names, saved, show)


def _print_hits(query: str, result: SearchResult) -> None:
    print(shortened(plain(query), 200))
    if "reason" in result:
        print(f"  No hits. {result['reason']}")
    for rank, hit in enumerate(result["hits"]):
        opening = "..." if hit["start"] else ""
        # What matched may be anywhere in a passage, so the best one is shown whole.
        passage = shortened(plain(hit["text"]), 300 if rank else 5000)
        print(f"  {hit['score']:.3f}  row {hit['row']}  {opening}{passage}")
        for name, value in list(hit["fields"].items())[:_SHOWN_FIELDS]:
            if value not in (None, "", {}, []):
                print(f"         {shortened(plain(f'{name}: {value}'), 300)}")
