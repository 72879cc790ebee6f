"""`bert-vocab` and `bert`: the commands of BERT-pytorch, translated to `vocab` and `pretrain`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import NoReturn

from typer import Context

from bertsmith.errors import InputError
from bertsmith.notes import note, shell_word, warn

# argparse reads the flags, as it does there: typer has no list after one flag, and no abbreviations.
UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
_SPECIAL_TOKENS = 5
_TRUTHS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0", ""), False)
# Each of its defaults, and the native options that take its place.
_DEFAULTS = {
    "--layers": (8, {"--preset"}),
    "--hidden": (256, {"--preset"}),
    "--heads": (8, {"--preset"}),
    "--max-length": (20, set()),
    "--epochs": (10, {"--time", "--tokens", "--steps"}),
}
_IGNORED = {
    ("-w", "--num_workers"): "batches come from a cache of tokens, and need no workers",
    ("--on_memory",): "the corpus is always mapped from the disk",
    ("--corpus_lines",): "the lines are counted as they are read",
    ("--log_freq",): "progress is shown by the clock",
    ("-d", "--dropout"): "the recipe sets the dropout",
    ("--adam_weight_decay",): "the recipe sets the optimizer",
    ("--adam_beta1",): "the recipe sets the optimizer",
    ("--adam_beta2",): "the recipe sets the optimizer",
}


class _Parser(ArgumentParser):
    def __init__(self, command: str, native: str, example: str) -> None:
        super().__init__(
            prog=f"bertsmith {command}",
            description=f"BERT-pytorch's `{command}`. It prints the `bertsmith {native}` that it stands for, and "
            f"runs it. Any other option goes to `{native}` as it is.",
            epilog=f"Example: bertsmith {command} {example}",
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. `{self.prog} --help` lists the flags.")


def bert_vocab(context: Context) -> None:
    """BERT-pytorch's command, run as `vocab`."""
    given, others = bert_vocab_parser().parse_known_args(context.args)
    options = {
        "-o": given.output_path,
        "--kind": "whitespace",
        "--vocab-size": given.vocab_size and given.vocab_size + _SPECIAL_TOKENS,
        "--min-count": given.min_freq if given.min_freq > 1 else None,
        "--format": "text",
        "--encoding": given.encoding,
    }
    _run(context, "vocab", given.corpus_path, options, others)


def bert_vocab_parser() -> _Parser:
    parser = _Parser("bert-vocab", "vocab", "-c corpus.small -o vocab.small")
    parser.add_argument("-c", "--corpus_path", required=True, metavar="FILE", help="Words with spaces between.")
    parser.add_argument("-o", "--output_path", required=True, metavar="DIR", help="The folder to write.")
    parser.add_argument("-s", "--vocab_size", type=_count, metavar="N", help="Words, besides the special tokens.")
    parser.add_argument("-e", "--encoding", metavar="NAME", help="Of the corpus: utf-8 by default.")
    parser.add_argument("-m", "--min_freq", type=int, default=1, metavar="N", help="Leave out rarer words.")
    return parser


def bert(context: Context) -> None:
    """BERT-pytorch's command, run as `pretrain`."""
    given, others = bert_parser().parse_known_args(context.args)
    for flags, reason in _IGNORED.items():
        if getattr(given, flags[-1].removeprefix("--")) is not None:
            warn(f"Ignored {flags[-1]}: {reason}.")
    options = {
        "-o": given.output_path,
        "--vocab": given.vocab_path,
        "--valid": given.test_dataset,
        "--layers": given.layers,
        "--hidden": given.hidden,
        "--heads": given.attn_heads,
        "--max-length": given.seq_len,
        "--epochs": given.epochs,
    }
    native = {argument.partition("=")[0] for argument in others}
    for name, (default, replacements) in _DEFAULTS.items():
        if options[name] is None and native.isdisjoint(replacements):
            options[name] = default
    options |= {
        "--batch-tokens": given.batch_size and given.batch_size * options["--max-length"],
        "--lr": given.lr,
        "--device": _device(given),
        "--format": "pairs",
    }
    _run(context, "pretrain", given.train_dataset, options, ["--no-header", *others])


def bert_parser() -> _Parser:
    parser = _Parser("bert", "pretrain", "-c corpus.small -v vocab.small -o bert.model")
    add = parser.add_argument
    add("-c", "--train_dataset", required=True, metavar="FILE", help="On each line, two texts and a tab between.")
    add("-t", "--test_dataset", metavar="FILE", help="Pairs to measure on. By default, some are held out.")
    add("-v", "--vocab_path", required=True, metavar="FILE|DIR", help="From bert-vocab, here or there.")
    add("-o", "--output_path", required=True, metavar="DIR", help="The folder to write.")
    add("-hs", "--hidden", type=_count, metavar="N", help="The width, 256 by default.")
    add("-l", "--layers", type=_count, metavar="N", help="8 by default.")
    add("-a", "--attn_heads", "--heads", type=_count, metavar="N", help="8 by default.")
    add("-s", "--seq_len", "--max-length", type=_count, metavar="N", help="Tokens in an example, 20 by default.")
    add("-e", "--epochs", type=_count, metavar="N", help="10 by default.")
    add("-b", "--batch_size", type=_count, metavar="N", help="A step holds this many times --seq_len tokens.")
    add("--lr", type=float, metavar="X", help="The peak learning rate. By default, the recipe's.")
    add("--with_cuda", type=_truth, default=True, metavar="true|false", help="Use a GPU if there is one.")
    add("--cuda_devices", type=int, nargs="+", metavar="N", help="The GPU to use. Several need torchrun.")
    for flags, reason in _IGNORED.items():
        add(*flags, metavar="X", help=f"Ignored: {reason}.")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"give a whole number from 1, not {text!r}")
    return int(text)


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ArgumentTypeError(f"give true or false, not {text!r}")
    return _TRUTHS[text.lower()]


def _device(given: Namespace) -> str | None:
    unlisted = None if given.with_cuda else "cpu"
    if not given.cuda_devices:
        return unlisted
    import torch

    from bertsmith.runtime.ranks import launched_rank

    if not (given.with_cuda and torch.cuda.is_available()):
        warn(f"Ignored --cuda_devices: {'there is no CUDA device' if given.with_cuda else '--with_cuda is false'}.")
        return unlisted
    if launched_rank() is not None:
        warn("Ignored --cuda_devices: under torchrun each rank takes its own GPU. Set CUDA_VISIBLE_DEVICES.")
        return None
    if len(given.cuda_devices) > 1:
        warn("Ignored all but the first of --cuda_devices. To train on several, start the command with torchrun.")
    return f"cuda:{given.cuda_devices[0]}"


def _run(context: Context, command: str, corpus: str, options: dict[str, object], others: list[str]) -> None:
    """Prints the equivalent bertsmith command, and runs it."""
    arguments = [command, f"./{corpus}" if corpus.startswith("-") else corpus]
    for name, value in options.items():
        if value is not None:
            arguments += [name, str(value)]
    arguments += others
    note(f"Running: bertsmith {' '.join(map(shell_word, arguments))}")
    context.find_root().command.main(arguments, prog_name="bertsmith")
