"""`convert`, `export` and `serve`."""

from typing import Annotated

from typer import Argument, Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import print_json
from bertsmith.notes import counted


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
    from bertsmith.workflows.convert import convert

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
    from bertsmith.disk.model_files import ModelFiles
    from bertsmith.store.folder import read_model
    from bertsmith.workflows.export import export_model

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
    from bertsmith.serve.server import serve
    from bertsmith.tasks.text_options import TextOptions

    serve(model, host, port, api_key, device, precision, TextOptions(truncate, prompt, prompt_name))
