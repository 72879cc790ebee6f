"""`pretrain`, `finetune`, `distill` and `demo`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import plain, print_json, print_prediction
from bertsmith.cli.reports import print_comparison, print_report
from bertsmith.cli.streams import even_if_unread
from bertsmith.data.options import ReadOptions
from bertsmith.errors import InputError
from bertsmith.notes import counted, shortened
from bertsmith.report.wording import scored_rows
from bertsmith.results import DryRun
from bertsmith.task_table import TASKS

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
    from bertsmith.workflows.pretrain import pretrain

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
        from bertsmith.workflows.dry_run import preview  # which does not import torch

        reading = ReadOptions.from_arguments(keywords)
        _print_dry_run(preview(data, None, valid or None, reading, task, model, negatives), json)
        return
    if output is None or model is None:
        raise InputError(f"Missing option {'-o' if output is None else '--model'}. Only --dry-run does without it.")
    from bertsmith.workflows.finetune import finetune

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
    from bertsmith.workflows.distill import distill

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
    from bertsmith.workflows.demo import QUESTIONS, train_demo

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
