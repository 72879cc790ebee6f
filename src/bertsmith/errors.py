"""The one error that users are meant to see, and the checks on options that raise it."""

from collections.abc import Collection
from importlib.util import find_spec
from numbers import Integral


class InputError(ValueError):
    """A mistake in a file, an option or a model folder. The message says where it is and what to do."""


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def check_range(option: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{option} must be a whole number from {low:,} to {high:,}, not {value!r}.")


def require_extra(extra: str, job: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        # Double quotes, which Windows' shell understands too.
        raise InputError(f'{job} needs {", ".join(missing)}. Install it with: pip install "bertsmith[{extra}]"')
