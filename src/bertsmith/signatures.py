"""From a dataclass of options to the parameters of a public function. `cli/signatures.py` makes flags of them."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args

Keywords = ParamSpec("Keywords")
Options = TypeVar("Options")
Result = TypeVar("Result")
Owner = TypeVar("Owner")


class Help(NamedTuple):
    """What `help()` and `--help` say of an option."""

    text: str
    metavar: str = ""
    cli_type: Any = None  # by default bool, int or float if the option takes just that, and otherwise str
    flag: str = ""  # by default the option's name
    python_only: bool = False


def declared(options_type: Any) -> list[tuple[inspect.Parameter, Help]]:
    """Returns each option as a parameter, with its help. A class's own keywords come before those it inherits."""
    own_first = [name for base in options_type.__mro__ for name in inspect.get_annotations(base)]
    parameters = list(inspect.signature(options_type).parameters.values())
    positional = [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    keywords = sorted(parameters[len(positional) :], key=lambda parameter: own_first.index(parameter.name))
    described = []
    for parameter in positional + keywords:
        annotation, help = get_args(parameter.annotation)
        described.append((parameter.replace(annotation=annotation), help))
    return described


def function_of(
    options_type: Callable[Keywords, Options],
) -> Callable[[Callable[[Options], Result]], Callable[Keywords, Result]]:
    """Decorates `f(options)` so that callers, `help()` and type checkers see a parameter for each option."""
    return lambda function: expand_options(function, options_type)


def method_of(
    options_type: Callable[Keywords, Options],
) -> Callable[[Callable[[Owner, Options], Result]], Callable[Concatenate[Owner, Keywords], Result]]:
    """As `function_of`, for `f(self, options)`."""
    return lambda method: expand_options(method, options_type)


def expand_options(function: Callable[..., Any], options_type: Any) -> Any:
    signature = inspect.signature(function)
    own = list(signature.parameters.values())[:-1]
    options = declared(options_type)
    expanded = signature.replace(parameters=[*own, *(parameter for parameter, _ in options)])

    @cache  # binding is slow, and a program repeats a few forms of call
    def check_call(positional: int, *keywords: str) -> None:
        expanded.bind(*range(positional), **dict.fromkeys(keywords))

    @wraps(function)
    def public(*positional: Any, **keywords: Any) -> Any:
        try:
            check_call(len(positional), *keywords)
        except TypeError as error:
            raise TypeError(f"{function.__qualname__}() {error}") from None
        arguments = dict(zip(expanded.parameters, positional, strict=False)) | keywords
        own_arguments = [arguments.pop(parameter.name) for parameter in own]
        return function(*own_arguments, options_type(**arguments))

    lines = "".join(f"\n    {parameter.name}: {help.text}" for parameter, help in options)
    summary, heading, rest = (inspect.getdoc(function) or "").partition("\n\nReturns:")
    if "Args:" not in summary:
        summary += "\n\nArgs:"
    public.__doc__ = summary + lines + heading + rest
    public.__signature__ = expanded  # type: ignore[attr-defined]
    return public
