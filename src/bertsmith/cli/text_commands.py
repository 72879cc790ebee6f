"""`vocab` and `tokenize`."""

from typing import Annotated

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import print_json, print_tokens
from bertsmith.data.options import ReadOptions
from bertsmith.notes import counted, warn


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
    from bertsmith.workflows.vocab import train_vocab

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
    from bertsmith.text.counting import CountingTokenizer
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
