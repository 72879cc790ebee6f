"""`cache`."""

import os
import shlex
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import even_if_unread, plain, print_info, print_json, print_prediction, print_tokens
from bertsmith.cli.reports import print_comparison, print_report
from bertsmith.data.options import ReadOptions, reading_arguments
from bertsmith.errors import InputError
from bertsmith.files.paths import list_files
from bertsmith.nn.config import PRESETS, shaped
from bertsmith.notes import counted, note, shortened, warn
from bertsmith.report.wording import scored_rows
from bertsmith.results import DryRun, SearchResult
from bertsmith.task_table import TASKS

# `pretrain`, `finetune`, `distill` and `demo`.
_TIME_HELP = "Training time, such as 90s, 10m or 2h."


def pretrain(
    corpus: opt.Corpus,
    output: opt.OutputFolder,
    model: Annotated[str | None, Option("--model", metavar="MODEL", help="Continue from this checkpoint.")] = None,
    vocab: Annotated[str | None, Option(metavar="FILE|DIR", help="By default, one is learned.")] = None,
    vocab_size: opt.VocabSize = None,
    cased: opt.Cased = False,
    add_words: Annotated[
        int | None, Option(metavar="N", help="Give the --model tokens for the words that it splits most.")
    ] = None,
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help="tiny, mini, small, medium, base or large. Chosen by default."),
    ] = None,
    layers: Annotated[int | None, Option(metavar="N", help="In place of the preset's.")] = None,
    hidden: Annotated[int | None, Option(metavar="N", help="The width, in place of the preset's.")] = None,
    heads: Annotated[int | None, Option(metavar="N", help="By default, one for each 64 of the width.")] = None,
    positions: Annotated[str | None, Option(metavar="NAME", help="learned (the default) or sinusoidal.")] = None,
    objective: Annotated[
        str, Option(metavar="NAME", help="mlm+nsp, mlm+sop for sentence order, or mlm for masked words alone.")
    ] = "mlm+nsp",
    recipe: Annotated[str, Option(metavar="NAME", help="fast, or paper for the settings of 2018.")] = "fast",
    masking: Annotated[
        str | None, Option(metavar="NAME", help="token (the default), or word for whole words.")
    ] = None,
    dictionary: Annotated[
        Path | None, Option(metavar="FILE", help="Terms to mask whole, one on each line.")
    ] = None,
    prepare_only: Annotated[bool, Option("--prepare-only", help="Fill the token cache, and stop.")] = False,
    time: Annotated[
        str | None, Option("--time", metavar="TIME", help=f"{_TIME_HELP} By default 10m, or 40 epochs if sooner.")
    ] = None,
    tokens: opt.TokenBudget = None,
    steps: opt.StepBudget = None,
    epochs: Annotated[float | None, Option(metavar="N", help="A budget in passes over the corpus.")] = None,
    valid: Annotated[
        list[Path] | None,
        Option(metavar="FILE|SHARE", help="Text to measure on, or a share to hold out, such as 0.2."),
    ] = None,
    max_length: Annotated[int | None, Option(metavar="N", help="Tokens in an example, 128 by default.")] = None,
    batch_tokens: opt.BatchTokens = None,
    lr: opt.LearningRate = None,
    seed: Annotated[int, Option(metavar="N", help="For the weights, the order and the masks.")] = 0,
    overwrite: opt.Overwrite = False,
    text_column: opt.TextColumn = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    device: opt.Device = None,
    precision: opt.Precision = "auto",
    json: opt.Json = False,
) -> None:
    """Pre-train a BERT on raw text. The same command resumes it.

    Example: bertsmith pretrain corpus/ -o my-bert --time 10m
    """
    # Each option is the library's keyword of the same name.
    keywords = {name: value for name, value in locals().items() if name != "json"}
    from bertsmith.pretraining.run import pretrain

    result: Any = pretrain(**keywords)
    if not prepare_only:
        _print_run(output, result.run, json)
    elif json:
        print_json(result)
    else:
        print(f"The cache holds {counted(result['tokens'], 'token')}. To train, leave out --prepare-only.")


def finetune(
    data: Annotated[list[Path], Argument(metavar="FILE...", help="Labelled files, or a folder of them.")],
    output: Annotated[str | None, Option("-o", "--output", metavar="DIR", help="The folder to write.")] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="The BERT to start from: a folder or a name.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show how the data is understood, and stop. It needs no -o or --model.")
    ] = False,
    task: Annotated[str | None, Option(metavar="NAME", help=f"{', '.join(TASKS)}. Inferred by default.")] = None,
    freeze: Annotated[
        bool, Option("--freeze", help="Keep the encoder fixed, and learn a mix of its layers.")
    ] = False,
    negatives: Annotated[
        int | None, Option(metavar="N", help="For queries and documents: mine N hard negatives for each query.")
    ] = None,
    balance: Annotated[
        float | None,
        Option(metavar="X", help="0 keeps the labels' frequencies, 1 evens them out. Chosen by default."),
    ] = None,
    valid: opt.ValidRows = None,
    epochs: opt.TuningEpochs = None,
    time: Annotated[str | None, Option("--time", metavar="TIME", help=_TIME_HELP)] = None,
    tokens: opt.TokenBudget = None,
    steps: opt.StepBudget = None,
    max_length: opt.WindowLength = None,
    batch_tokens: opt.BatchTokens = None,
    lr: opt.LearningRate = None,
    seed: Annotated[int, Option(metavar="N", help="For the split, the head and the order.")] = 0,
    overwrite: opt.Overwrite = False,
    text_column: opt.TextColumn = None,
    label_column: opt.LabelColumn = None,
    labels: opt.Labels = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    device: opt.Device = None,
    precision: opt.Precision = "auto",
    json: opt.Json = False,
) -> None:
    """Teach a BERT a task from labelled data. The same command resumes it.

    Example: bertsmith finetune reviews.xlsx -o my-classifier --model google-bert/bert-base-chinese
    """
    keywords = {name: value for name, value in locals().items() if name != "json"}
    if dry_run:
        from bertsmith.finetuning.data import preview  # which does not import torch

        reading = ReadOptions.from_arguments(keywords)
        _print_dry_run(preview(data, None, valid or None, reading, task, model, negatives), json)
        return
    if output is None or model is None:
        raise InputError(f"Missing option {'-o' if output is None else '--model'}. Only --dry-run does without it.")
    from bertsmith.finetuning.run import finetune

    _print_run(output, finetune(**keywords).run, json)


def _print_dry_run(found: DryRun, json: bool) -> None:
    from bertsmith.data.preview import in_words

    if json:
        print_json(found)
        return
    print(f"Task {found['task']}, on {counted(found['rows'], 'row')}.")
    if found["labels"]:
        print(f"{counted(len(found['labels']), 'label')}: {shortened(', '.join(map(plain, found['labels'])), 600)}")
    for example in found["examples"]:
        print(f"  {plain(in_words(example))}")
    print("Nothing was trained. To train, leave out --dry-run.")


def distill(
    teacher: Annotated[str, Argument(metavar="TEACHER", help="A fine-tuned model: a folder or a name.")],
    data: Annotated[list[Path], Argument(metavar="FILE...", help="Labelled files, or a text on each line.")],
    output: opt.OutputFolder,
    layers: Annotated[int | None, Option(metavar="N", help="By default, half of the teacher's.")] = None,
    valid: opt.ValidRows = None,
    epochs: opt.TuningEpochs = None,
    time: Annotated[str | None, Option("--time", metavar="TIME", help=_TIME_HELP)] = None,
    tokens: opt.TokenBudget = None,
    steps: opt.StepBudget = None,
    max_length: opt.WindowLength = None,
    batch_tokens: opt.BatchTokens = None,
    lr: opt.LearningRate = None,
    seed: Annotated[int, Option(metavar="N", help="For the split and the order.")] = 0,
    overwrite: opt.Overwrite = False,
    text_column: opt.TextColumn = None,
    label_column: opt.LabelColumn = None,
    labels: opt.Labels = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    device: opt.Device = None,
    precision: opt.Precision = "auto",
    json: opt.Json = False,
) -> None:
    """Train a shallower, quicker copy of a fine-tuned model. The same command resumes it.

    Example: bertsmith distill my-classifier reviews.txt -o my-student --valid dev.csv
    """
    keywords = {name: value for name, value in locals().items() if name != "json"}
    from bertsmith.distillation.run import distill

    _print_run(output, distill(**keywords).run, json)


def demo(
    output: opt.OutputFolder = "bertsmith-demo",
    time: Annotated[str, Option("--time", metavar="TIME", help=_TIME_HELP)] = "100s",
    overwrite: opt.Overwrite = False,
    device: opt.Device = None,
    precision: opt.Precision = "auto",
    json: opt.Json = False,
) -> None:
    """Train a first BERT in two minutes, with no download.

    Example: bertsmith demo
    """
    from bertsmith.pretraining.demo import QUESTIONS, train_demo

    model = train_demo(output, time, overwrite, device, precision)
    _print_run(output, model.run, json)
    if json:
        return
    print("\nIt has read only Python's language reference. Here are its guesses:\n")
    for question, result in zip(QUESTIONS, model.predict(QUESTIONS), strict=True):
        print_prediction({"text": question}, result)
    print(
        "\nWhat to try next:\n"
        f'  bertsmith predict {shlex.quote(output)} "The [MASK] statement ends the loop."\n'
        f"  bertsmith info {shlex.quote(output)}\n"
        "  bertsmith pretrain your-text.txt -o my-bert --time 10m"
    )


def _print_run(output: str, run: Any, json: bool) -> None:
    from bertsmith.runtime.ranks import launched_rank

    if launched_rank():
        return
    with even_if_unread(sys.stdout):
        if json:
            print_json(run)
        else:
            _print_summary(output, run)


def _print_summary(output: str, run: Any) -> None:
    from bertsmith.training.budget import clock

    lines = [
        f"{output}: {counted(run['steps'], 'step')}, {run['tokens']:,} tokens and {run['epochs']:.2f} epochs in "
        f"{clock(run['train_seconds'])}, at {run['tokens'] / run['train_seconds']:,.0f} tokens/s"
    ]
    if "folds" in run:
        lines.append(f"By cross-validation in {run['folds']} folds, on {counted(run['rows'], 'row')}:")
    elif "best_epoch" in run and run["metrics"]:
        untrained = "the starting model" if run.get("kept_start") else "the linear probe"
        kept = f"epoch {run['best_epoch']:.3g}" if run["best_epoch"] else untrained
        lines.append(f"Kept {kept}. On {scored_rows(run, 'validation ')}:")
    (print_comparison if "teacher" in run else print_report)(run, "\n".join(lines))


# `vocab` and `tokenize`.
def vocab(
    corpus: opt.Corpus,
    output: opt.OutputFolder,
    kind: Annotated[
        str, Option(metavar="NAME", help="wordpiece, word, char, or whitespace for text that is already split.")
    ] = "wordpiece",
    vocab_size: opt.VocabSize = None,
    min_count: Annotated[int, Option(metavar="N", help="With --kind whitespace, leave out rarer words.")] = 1,
    cased: opt.Cased = False,
    text_column: opt.TextColumn = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    json: opt.Json = False,
) -> None:
    """Learn a vocabulary from text.

    Example: bertsmith vocab corpus/ -o my-vocab --vocab-size 8000
    """
    from bertsmith.pretraining.vocabulary import train_vocab

    tokenizer = train_vocab(
        corpus,
        output,
        kind=kind,
        vocab_size=vocab_size,
        min_count=min_count,
        cased=cased,
        text_column=text_column,
        header=header,
        format=format,
        sheet=sheet,
        encoding=encoding,
        encoding_errors=encoding_errors,
    )
    if json:
        print_json({"vocab_size": len(tokenizer), "kind": kind, "cased": not tokenizer.vocabulary.lowercase})
    else:
        print(f"Saved a vocabulary of {len(tokenizer):,} tokens in {output}.")


def tokenize(
    source: Annotated[str, Argument(metavar="MODEL|VOCAB", help="A model, or a vocabulary's folder or file.")],
    texts: opt.Texts = None,
    pair: opt.Pair = None,
    input: opt.InputFile = None,
    max_length: Annotated[int | None, Option(metavar="N", help="Cut or pad to this many tokens.")] = None,
    text_column: opt.TextColumn = None,
    header: opt.Header = None,
    format: opt.Format = None,
    sheet: opt.Sheet = None,
    encoding: opt.Encoding = None,
    encoding_errors: opt.EncodingErrors = "strict",
    json: opt.Json = False,
) -> None:
    """Show the tokens, ids and segments of a text.

    Example: bertsmith tokenize google-bert/bert-base-uncased "Penguins are flightless."
    """
    from bertsmith.text.readability import CountingTokenizer
    from bertsmith.text.tokenizer import Tokenizer

    inputs = opt.given_inputs(texts, pair, input, ReadOptions.from_arguments(locals()))
    tokenizer = Tokenizer.load(source)
    counting = CountingTokenizer(tokenizer)
    cut = 0
    for given in inputs:
        result = tokenizer.tokenize(given["text"], given.get("pair"), max_length=max_length)
        counting.pieces(list(given.values()))
        cut += result["cut"]
        (print_json if json else print_tokens)(result)
    counting.say()
    if cut:
        warn(f"Cut {counted(cut, 'token')} to fit --max-length {max_length}.")


# `predict`, `embed`, `evaluate`, `info` and `explain`.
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
    from bertsmith.inference.predict_file import answer_rows
    from bertsmith.inference.selection import Selection
    from bertsmith.model import load
    from bertsmith.tasks.text_options import TextOptions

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
    from bertsmith.data.predictions import saved_as_they_pass
    from bertsmith.inference.loaded import embedding_width, stream_embeddings
    from bertsmith.model import load
    from bertsmith.tasks.text_options import TextOptions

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
    from bertsmith.model import load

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
    from bertsmith.model import load
    from bertsmith.nn.memory import describe_shape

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
    from bertsmith.model import load

    load(model, device=device, precision=precision).explain(given, output=output)
    print(f"Saved the page in {output}. Open it in a browser.")


# `search`.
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
    from bertsmith.model import load
    from bertsmith.search.run import Queries, Reranking, answer_queries, check_top_k, searcher_for
    from bertsmith.tasks.text_options import TextOptions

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


# `audit`.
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
    from bertsmith.finetuning.audit import audit, label_in_words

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


# `convert`, `export` and `serve`.
def convert(
    checkpoint: Annotated[
        str,
        Argument(metavar="CHECKPOINT", help="Google's folder, zip file or bert_model.ckpt, or a bert.model.ep0."),
    ],
    output: opt.OutputFolder,
    vocab: Annotated[
        str | None, Option(metavar="FILE", help="The vocabulary that it was trained with. BERT-pytorch needs it.")
    ] = None,
    json: opt.Json = False,
) -> None:
    """Turn a checkpoint of Google's TensorFlow code, or of BERT-pytorch, into a model folder.

    Example: bertsmith convert chinese_L-12_H-768_A-12.zip -o chinese-bert
    """
    from bertsmith.conversion.run import convert

    result = convert(checkpoint, output, vocab=vocab)
    if json:
        print_json(result)
        return
    heads = " and ".join(head.replace("_", "-") for head in result["trained_heads"]) or "none"
    print(
        f"{output}: {counted(result['layers'], 'layer')} of width {result['hidden']} from {result['tool']}, with "
        f"{result['vocab_size']:,} tokens, {'cased' if result['cased'] else 'uncased'}. Trained heads: {heads}."
    )


def export(model: opt.ModelName, output: opt.OutputFolder, json: opt.Json = False) -> None:
    """Write a model as ONNX, with its tokenizer and labels.

    Example: bertsmith export my-classifier -o my-classifier-onnx
    """
    from bertsmith.checkpoint.folder import read_model
    from bertsmith.conversion.onnx import export_model
    from bertsmith.files.model_files import ModelFiles

    result = export_model(read_model(ModelFiles.locate(model))[0], output)
    if json:
        print_json(result)
    else:
        print(
            f"{output}: model.onnx gives {' and '.join(result['outputs'])}, for up to {result['max_length']} "
            f"tokens. On {result['texts']} texts it differs from {model} by at most {result['difference']:.1e}."
        )


def serve(
    model: opt.ModelName,
    host: Annotated[str, Option("--host", metavar="HOST", help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="BERTSMITH_API_KEY", help="Clients must send it as a bearer token."),
    ] = None,
    truncate: opt.Truncate = False,
    prompt: opt.Prompt = None,
    prompt_name: opt.PromptName = None,
    device: opt.Device = None,
    precision: opt.InferencePrecision = "auto",
) -> None:
    """Answer over HTTP, with a page for trying the model.

    Example: bertsmith serve my-classifier --precision int8
    """
    from bertsmith.serve.app import serve
    from bertsmith.tasks.text_options import TextOptions

    serve(model, host, port, api_key, device, precision, TextOptions(truncate, prompt, prompt_name))


if TYPE_CHECKING:
    from bertsmith.files.cache import Stored

_LOST = (
    "What was known of the training rows of {} is lost, and cannot be built again. The models still work, but "
    "`evaluate` can no longer leave those rows out, or compare with the lexical baseline."
)


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete every entry that no command is using.")] = False,
    json: opt.Json = False,
) -> None:
    """Show what the cache holds, or clear it.

    Example: bertsmith cache --clear
    """
    from bertsmith.files.cache import cache_folder, cache_limit, clear_cache, stored_entries, tidy

    removed = clear_cache() if clear else []
    tidy()
    entries = stored_entries()
    names = sorted({entry.kind for entry in entries})
    kinds = {kind: _totals([entry for entry in entries if entry.kind == kind]) for kind in names}
    # The entries of one model share their key, which ends their names.
    lost = len({entry.folder.name.rpartition("-")[2] for entry in removed if not entry.rebuildable})
    if json:
        summary = {"folder": str(cache_folder()), "limit": cache_limit(), **_totals(entries), "kinds": kinds}
        print_json(summary | {"removed": _totals(removed) | {"lost": lost}} if clear else summary)
        return
    if clear:
        print(f"Removed {_in_words(_totals(removed))}.{' The rest is in use.' if entries else ''}")
    if lost:
        print(_LOST.format(counted(lost, "model")))
    print(f"{cache_folder()} holds {_in_words(_totals(entries))}. Its limit is {cache_limit() / 1e9:g} GB.")
    for kind, totals in kinds.items():
        print(f"  {kind:<11} {_in_words(totals)}")


def _totals(entries: list["Stored"]) -> dict[str, int]:
    return {"entries": len(entries), "bytes": sum(entry.size for entry in entries)}


def _in_words(totals: dict[str, int]) -> str:
    return (
        f"{totals['bytes'] / 1e6:,.1f} MB in {totals['entries']:,} entr{'y' if totals['entries'] == 1 else 'ies'}"
    )
