"""`export` and `serve`."""

from typing import Annotated

from typer import Option

from bertsmith.cli import options as opt
from bertsmith.cli.printing import print_json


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
    device: opt.Device = None,
    precision: opt.InferencePrecision = "auto",
) -> None:
    """Answer over HTTP, with a page for trying the model.

    Example: bertsmith serve my-classifier --precision int8
    """
    from bertsmith.serve.server import serve

    serve(model, host, port, api_key, device, precision)
