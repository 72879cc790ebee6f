"""From the dataclasses of `bertsmith.options` to a command's arguments and flags."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from inspect import Parameter
from types import NoneType
from typing import Annotated, Any, get_args

from typer import Argument, Option

from bertsmith.notes import flag
from bertsmith.signatures import Help, declared


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each dataclass parameter of a command into a flag for each of its fields, and back again."""
    parameters: list[Parameter] = []
    groups: dict[str, Any] = {}
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            options = declared(parameter.annotation)
            parameters += [_for_typer(option, help) for option, help in options if not help.python_only]
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    @wraps(command)
    def run(**arguments: Any) -> None:
        for name, options_type in groups.items():
            fields = {
                option.name: None if help.python_only else arguments.pop(option.name)
                for option, help in declared(options_type)
            }
            arguments[name] = options_type(**fields)
        command(**arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _for_typer(option: Parameter, help: Help) -> Parameter:
    cli_type = help.cli_type or _scalar_type(option.annotation)
    if option.kind is not Parameter.KEYWORD_ONLY and option.name != "output":
        argument = Annotated[cli_type, Argument(metavar=help.metavar, help=help.text)]  # type: ignore[valid-type]
        return Parameter(option.name, Parameter.KEYWORD_ONLY, annotation=argument)

    flags = [help.flag or flag(option.name)]
    if option.name == "output":
        flags.append("--output")
    elif cli_type is bool and option.default is None:
        flags = [f"{flag(option.name)}/{flag(option.name, False)}"]
    annotation = Annotated[cli_type | None, Option(*flags, metavar=help.metavar or None, help=help.text)]  # type: ignore[valid-type]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)


def _scalar_type(annotation: Any) -> type:
    """Any other option is a string, which the library parses."""
    types = set(get_args(annotation) or [annotation]) - {NoneType}
    return types.pop() if types in ({bool}, {int}, {float}) else str
