"""The commands. Each takes its options, calls the library and prints the result. Its docstring is its --help."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

import bertsmith
from bertsmith.cli.printing import (
    even_if_unread,
    print_cache,
    print_dry_run,
    print_hits,
    print_info,
    print_json,
    print_json_beside,
    print_picked,
    print_prediction,
    print_suspects,
    print_tokens,
)
from bertsmith.cli.signatures import with_flags
from bertsmith.errors import InputError, require_extra
from bertsmith.files.paths import list_files
from bertsmith.inputs import is_data_file_name
from bertsmith.notes import counted, flag, shell_word, warn
from bertsmith.options import (
    AuditOptions,
    ConvertOptions,
    DeviceOptions,
    DistillOptions,
    EmbedOptions,
    EvaluateOptions,
    FileOptions,
    FinetuneOptions,
    LoadOptions,
    PickOptions,
    PredictOptions,
    PretrainOptions,
    PromptOptions,
    SearchOptions,
    VocabOptions,
)
from bertsmith.results import SearchResult

if TYPE_CHECKING:
    from bertsmith.inference.loaded import LoadedModel

# The arguments that only the command line has. All others are declared in `bertsmith.options`.
Texts = Annotated[list[str] | None, Argument(metavar="[TEXT]...", help="Each is one input.")]
Pair = Annotated[str | None, Option(metavar="TEXT", help="The second text of a pair.")]
InputFile = Annotated[Path | None, Option("--input", metavar="FILE", help="One input for each line or row.")]
OutputFolder = Annotated[str, Option("-o", "--output", metavar="DIR", help="The folder to save in.")]
OutputTable = Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write the results as a table.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_DEMO_TEXTS = (
    "If the key is not found, an exception is [MASK].",
    "The function is [MASK] with two arguments.",
    "Return a [MASK] of the string with leading characters removed.",
    "Keyword [MASK] are passed to the method.",
)


app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # it would take [MASK] for a style
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def command(function: Callable[..., None]) -> None:
    app.command()(with_flags(function))


@command
def demo(
    device_options: DeviceOptions,
    output: OutputFolder = "bertsmith-demo",
    time: Annotated[str, Option("--time", metavar="TIME", help="How long to train.")] = "100s",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output folder's model.")] = False,
    json: Json = False,
) -> None:
    """Train a first BERT in two minutes, with no download.

    Example: bertsmith demo
    """
    from bertsmith.cli.reports import print_run

    model = bertsmith.pretrain(
        texts=_demo_corpus(),
        output=output,
        preset="tiny",
        max_length=64,
        time=time,
        overwrite=overwrite,
        **vars(device_options),
    )
    print_run(output, model.run, json)
    if json:
        return
    print("\nIt has read only Python's language reference. Here are its guesses:\n")
    for question, result in zip(_DEMO_TEXTS, model.predict(_DEMO_TEXTS), strict=True):
        print_prediction({"text": question}, result)
    print(
        "\nWhat to try next:\n"
        f'  bertsmith predict {shell_word(output)} "The [MASK] statement ends the loop."\n'
        f"  bertsmith info {shell_word(output)}\n"
        "  bertsmith pretrain your-text.txt -o my-bert --time 10m"
    )


@command
def vocab(options: VocabOptions, json: Json = False) -> None:
    """Learn a vocabulary from text.

    Example: bertsmith vocab corpus/ -o my-vocab --vocab-size 8000
    """
    if options.output is None:
        raise InputError("Give -o a folder to save the vocabulary in.")
    tokenizer = bertsmith.train_vocab(**vars(options))
    if json:
        print_json(
            {"vocab_size": len(tokenizer), "kind": options.kind, "cased": not tokenizer.vocabulary.lowercase}
        )
    else:
        print(f"Saved a vocabulary of {len(tokenizer):,} tokens in {options.output}.")


@command
def tokenize(
    source: Annotated[str, Argument(metavar="MODEL|VOCAB", help="A model, or a vocabulary's folder or file.")],
    texts: Texts = None,
    pair: Pair = None,
    input: InputFile = None,
    max_length: Annotated[int | None, Option(metavar="N", help="Cut or pad to this many tokens.")] = None,
    *,
    file_options: FileOptions,
    json: Json = False,
) -> None:
    """Show the tokens, ids and segments of a text.

    Example: bertsmith tokenize google-bert/bert-base-uncased "Penguins are flightless."
    """
    from bertsmith.data.texts import read_inputs
    from bertsmith.text.tokenizer import CountingTokenizer

    typed = _inputs(texts, input, pair)
    inputs = read_inputs(typed, file_options.reading) if isinstance(typed, Path) else typed
    tokenizer = bertsmith.Tokenizer.load(source)
    counting = CountingTokenizer(tokenizer)
    cut = 0
    for given in inputs:
        segments = [counting.spans(given[name]) for name in ("text", "pair") if name in given]
        result = tokenizer.assemble(segments, max_length)
        cut += result["cut"]
        (print_json if json else print_tokens)(result)
    counting.warn()
    if cut:
        warn(f"Cut {counted(cut, 'token')} to fit --max-length {max_length}.")


@command
def pretrain(options: PretrainOptions, json: Json = False) -> None:
    """Pre-train a BERT on raw text. The same command resumes it.

    With no budget it trains for 10 minutes, or for 40 epochs if that is sooner.

    Example: bertsmith pretrain corpus/ -o my-bert --time 10m
    """
    from bertsmith.cli.reports import print_run

    result: Any = bertsmith.pretrain(**vars(options))
    if not options.prepare_only:
        print_run(options.output, result.run, json)
    elif json:
        print_json(result)
    else:
        print(f"The cache holds {counted(result['tokens'], 'token')}. To train, leave out --prepare-only.")


@command
def finetune(options: FinetuneOptions, json: Json = False) -> None:
    """Fine-tune a BERT on labelled data. The same command resumes it.

    Example: bertsmith finetune reviews.xlsx -o my-classifier --model google-bert/bert-base-chinese
    """
    from bertsmith.cli.reports import print_run

    result: Any = bertsmith.finetune(**vars(options))
    if not options.dry_run:
        print_run(options.output, result.run, json)
    elif json:
        print_json(result)
    else:
        print_dry_run(result)


@command
def distill(options: DistillOptions, json: Json = False) -> None:
    """Train a smaller, faster copy of a fine-tuned model. The same command resumes it.

    Example: bertsmith distill my-classifier reviews.txt -o my-student --speedup 8
    """
    from bertsmith.cli.reports import print_run

    print_run(options.output, bertsmith.distill(**vars(options)).run, json)


@command
def evaluate(load_options: LoadOptions, options: EvaluateOptions, json: Json = False) -> None:
    """Score a model on labelled data, beside the baselines. A pre-trained model is scored on raw text.

    Example: bertsmith evaluate my-classifier test.csv
    """
    from bertsmith.cli.reports import print_report
    from bertsmith.report.verdict import scored_rows

    result = bertsmith.load(**vars(load_options)).evaluate(**vars(options))
    if json:
        print_json(result)
    else:
        print_report(result, f"{load_options.model} on {scored_rows(result)}:")


@command
def audit(options: AuditOptions, json: Json = False) -> None:
    """List the rows that are most likely mislabelled, worst first.

    Example: bertsmith audit tickets.csv --model sentence-transformers/all-MiniLM-L6-v2 -o suspects.xlsx
    """
    suspects = bertsmith.audit(**vars(options))
    with even_if_unread(sys.stdout):
        if json:
            for suspect in suspects:
                print_json(suspect)
        elif not options.output:
            print_suspects(suspects)


@command
def pick(
    load_options: LoadOptions,
    pool: Annotated[Path, Argument(metavar="FILE", help="Unlabelled texts, one for each line or row.")],
    options: PickOptions,
    json: Json = False,
) -> None:
    """Choose the rows that are most worth labelling, and write a sheet to fill in.

    Example: bertsmith pick my-classifier tickets.csv --rows 100 -o round-2.xlsx
    """
    list_files(pool)  # refuses a missing one before a model is loaded
    picked = bertsmith.load(**vars(load_options)).pick(**vars(replace(options, inputs=pool)))
    with even_if_unread(sys.stdout):
        if json:
            for row in picked:
                print_json(row)
        elif not options.output:
            print_picked(picked)


@command
def predict(
    load_options: LoadOptions,
    texts: Texts = None,
    pair: Pair = None,
    input: InputFile = None,
    output: OutputTable = None,
    *,
    options: PredictOptions,
    json: Json = False,
) -> None:
    """Predict with a model's task for each text, or fill its masks.

    Example: bertsmith predict my-classifier --input reviews.xlsx -o answered.xlsx
    """
    inputs = _inputs(texts, input, pair)
    from bertsmith.inference.predict import predict_rows

    def show(given: dict[str, Any], result: dict[str, Any]) -> None:
        if json:
            print_json_beside(output, result)
        elif not output:
            print_prediction(given, result, all_scores=options.top_k is not None)

    predict_rows(_load(load_options), inputs, options, output, show)


@command
def embed(
    load_options: LoadOptions,
    texts: Texts = None,
    input: InputFile = None,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE.npy", help="Save a NumPy array.")] = None,
    *,
    options: EmbedOptions,
    json: Json = False,
) -> None:
    """Turn each text into a vector.

    Example: bertsmith embed my-bert --input sentences.txt -o vectors.npy
    """
    inputs = _inputs(texts, input)
    from bertsmith.inference.predict import embed_rows

    for vector in embed_rows(_load(load_options), inputs, options, output):
        if json:
            print_json_beside(output, {"embedding": vector.tolist()})
        elif not output:
            print(" ".join(f"{value:.6g}" for value in vector))


@command
def search(
    load_options: LoadOptions,
    source: Annotated[
        Path, Argument(metavar="DOCUMENTS", help="A table, a text file, a folder of them, or a BEIR folder.")
    ],
    texts: Annotated[list[str] | None, Argument(metavar="[QUERY]...", help="Each is one query.")] = None,
    input: Annotated[Path | None, Option("--input", metavar="FILE", help="One query for each line or row.")] = None,
    output: OutputTable = None,
    *,
    options: SearchOptions,
    json: Json = False,
) -> None:
    """Find the documents that best match each query, by meaning and by words. Their index is cached.

    Example: bertsmith search sentence-transformers/all-MiniLM-L6-v2 faq.csv "How do I reset my password?"
    """
    if bool(texts) == (input is not None):
        raise InputError("Give either queries or --input FILE, after the model and the documents.")
    from bertsmith.search.run import Search

    def show(query: str, result: SearchResult) -> None:
        if json:
            print_json_beside(output, result)
        elif not output:
            print_hits(query, result)

    planned = Search(replace(options, queries=texts or [], documents=source), input, output)
    planned.open_documents()  # so that a bad file is refused before any model is loaded
    if options.rerank:
        planned.set_reranker(_load(replace(load_options, model=str(options.rerank))))
    planned.run(_load(load_options), show)


@command
def info(
    model: Annotated[str, Argument(metavar="MODEL|PRESET", help="A model, or a preset of pretrain, such as base.")],
    json: Json = False,
) -> None:
    """Show a model's shape, and where its parameters are.

    Example: bertsmith info base
    """
    from bertsmith.nn.config import PRESETS, preset_config
    from bertsmith.nn.memory import describe_shape

    is_preset = model in PRESETS and not os.path.isdir(model)
    described = (
        describe_shape(preset_config(model))
        if is_preset
        else bertsmith.load(model, device="cpu", precision="fp32").info()
    )
    if json:
        print_json(described)
    else:
        print_info(model, described)


@command
def explain(
    load_options: LoadOptions,
    text: Annotated[
        str, Argument(metavar="TEXT", help="A sentence or two. A pre-trained model also reads [MASK].")
    ],
    output: Annotated[Path, Option("-o", "--output", metavar="PAGE.html", help="The page to write.")],
    pair: Pair = None,
    choice: Annotated[list[str] | None, Option(metavar="TEXT", help="A choice, as for predict. Repeat it.")] = None,
) -> None:
    """Explain one prediction on a page. Open it in a browser.

    Example: bertsmith explain google-bert/bert-base-chinese "今天天气很好" -o page.html
    """
    _refuse_file_names([text])
    bertsmith.load(**vars(load_options)).explain(text, pair, choices=choice or None, output=output)
    print(f"Saved the page in {output}. Open it in a browser.")


@command
def convert(options: ConvertOptions, json: Json = False) -> None:
    """Convert a checkpoint to a model folder. It reads those of Google's TensorFlow code, and of BERT-pytorch.

    Example: bertsmith convert chinese_L-12_H-768_A-12.zip -o chinese-bert
    """
    result = bertsmith.convert(**vars(options))
    if json:
        print_json(result)
        return
    heads = " and ".join(head.replace("_", "-") for head in result["trained_heads"]) or "none"
    print(
        f"{options.output}: {counted(result['layers'], 'layer')} of width {result['hidden']} from "
        f"{result['tool']}, with {result['vocab_size']:,} tokens, {'cased' if result['cased'] else 'uncased'}. "
        f"Trained heads: {heads}."
    )


@command
def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A model folder, or a name on the Hugging Face hub.")],
    output: OutputFolder,
    precision: Annotated[str, Option(metavar="fp32|int8", help="int8 has a quarter of the size.")] = "fp32",
    json: Json = False,
) -> None:
    """Write a model as ONNX, with its tokenizer and labels.

    Example: bertsmith export my-classifier -o my-classifier-onnx
    """
    result = bertsmith.load(model, device="cpu", precision="fp32").export(output, precision=precision)
    if json:
        print_json(result)
    else:
        fidelity = f"it differs from {model} by at most {result['difference']:.1e}"
        if precision == "int8":
            fidelity = f"its outputs have a cosine of {result['cosine']:.4f} with those of {model}"
        print(
            f"{output}: model.onnx gives {' and '.join(result['outputs'])}, for up to {result['max_length']} "
            f"tokens. On {result['texts']} texts {fidelity}."
        )


@command
def serve(
    load_options: LoadOptions,
    options: PromptOptions,
    host: Annotated[str, Option("--host", metavar="HOST", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="BERTSMITH_API_KEY", help="Clients must send it as a bearer token."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the server. Repeat it.")
    ] = None,
) -> None:
    """Serve a model over HTTP, with a page for trying it.

    Example: bertsmith serve my-classifier --precision int8
    """
    require_extra("serve", "serve", "fastapi", "uvicorn", "prometheus_client")
    from bertsmith.serve.app import serve

    serve(load_options, options, host, port, api_key, allow_origin or ())


@command
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete every entry that no command is using.")] = False,
    json: Json = False,
) -> None:
    """Show what the cache holds, or clear it.

    Example: bertsmith cache --clear
    """
    from bertsmith.files.cache import cache_folder, cache_limit, clear_cache, prune_cache, stored_entries

    def totals(entries: list[Any]) -> dict[str, int]:
        return {"entries": len(entries), "bytes": sum(entry.size for entry in entries)}

    removed = clear_cache() if clear else []
    prune_cache()
    entries = stored_entries()
    names = sorted({entry.kind for entry in entries})
    kinds = {kind: totals([entry for entry in entries if entry.kind == kind]) for kind in names}
    summary = {"folder": str(cache_folder()), "limit": cache_limit(), **totals(entries), "kinds": kinds}
    if clear:
        # The entries of one model share their key, which ends their names.
        lost = {entry.folder.name.rpartition("-")[2] for entry in removed if not entry.rebuildable}
        summary["removed"] = totals(removed) | {"lost": len(lost)}
    (print_json if json else print_cache)(summary)


def _demo_corpus() -> list[str]:
    """Returns the prose of Python's language reference, which comes with Python."""
    from pydoc_data.topics import topics

    # Topics repeat each other, and a repeat in the held-out part would flatter the model.
    seen: set[str] = set()
    documents = []
    for topic in topics.values():
        paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in topic.split("\n\n"))
        prose = [text for text in paragraphs if text not in seen and sum(map(str.isalpha, text)) > 0.7 * len(text)]
        seen.update(prose)
        if prose:
            documents.append("\n".join(prose))
    return documents


def _load(options: LoadOptions) -> "LoadedModel":
    """For the commands that print results as they come, where a method of `Model` returns a list."""
    from bertsmith.model import loaded_model

    return loaded_model(bertsmith.load(**vars(options)))


def _inputs(texts: list[str] | None, file: Path | None, pair: str | None = None) -> Path | list[dict[str, Any]]:
    """The --input file, or else the inputs that were typed. It is quick, so it comes before a model is loaded."""
    if bool(texts) == (file is not None):
        raise InputError("Give either texts or --input FILE.")
    if file is None:
        _refuse_file_names(texts or [])
        return [{"text": text} if pair is None else {"text": text, "pair": pair} for text in texts or []]
    if pair is not None:
        raise InputError("--pair goes with a typed text. For a file, pass --text-column for each column.")
    list_files(file)  # refuses a missing one
    return file


def _refuse_file_names(texts: list[str]) -> None:
    if all(map(is_data_file_name, texts)):
        name = texts[0]
        raise InputError(f"{name} is the name of a file, and not a text. To read it, pass {flag('input', name)}.")
