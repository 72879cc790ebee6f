"""Inputs that are given in Python or over HTTP: strings, pairs, dicts and lists of them. It opens no file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bertsmith.errors import InputError
from bertsmith.notes import either, warn

_DATA_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".parquet", ".conll"),
    *(".gz", ".bz2", ".xz", ".zip"),
)


class Description(str):
    """A choice that the model reads in place of its name."""

    __slots__ = ("name",)
    name: Any


def choice_name(choice: str) -> Any:
    return choice.name if isinstance(choice, Description) else choice


def is_single_input(inputs: object) -> bool:
    return isinstance(inputs, str | Mapping)


def as_iterable(inputs: Any) -> Iterable[Any]:
    """Wraps a single input in a list, and returns many as they are."""
    if hasattr(type(inputs), "to_pylist"):  # a column of pyarrow, whose items are not strings
        return inputs.to_pylist()
    if hasattr(type(inputs), "iloc") and inputs.ndim == 1 and "text" in inputs.index:
        raise InputError("This is one row of a data frame. Give its to_dict(), or the whole frame.")
    if not isinstance(inputs, Iterable):
        raise InputError(f"Give a string, a dict of text and pair, or a list of them, not {repr(inputs)[:60]}.")
    return [inputs] if is_single_input(inputs) else inputs


def inputs_in_memory(inputs: Any) -> Iterator[Any]:
    """Yields the inputs of `predict` or `embed`, and then warns of the dict keys that nothing reads."""
    if isinstance(inputs, str) and is_data_file_name(inputs):
        raise InputError(
            f"{inputs!r} is the name of a file, and a string is taken as a text. To read the file, give "
            f"Path({inputs!r}). For the name as a text, give it in a list."
        )
    unused: dict[str, None] = {}
    for given in as_iterable(inputs):
        unused |= dict.fromkeys(unused_keys(given))
        yield given
    if unused:
        warn(f"These keys of the inputs were not read: {', '.join(list(unused)[:10])}.")


def is_data_file_name(text: str) -> bool:
    return text[-12:].lower().endswith(_DATA_SUFFIXES) and os.path.isfile(text)


def is_path_or_frame(inputs: object) -> bool:
    """Whether these inputs need a reader of `data/`. A string is a text, and is never opened."""
    return isinstance(inputs, os.PathLike) or is_frame(inputs)


def is_frame(given: object) -> bool:
    return frame_columns(given) is not None


def frame_columns(given: Any) -> Any:
    """A data frame's column names, or None for anything else. It imports no data frame library."""
    # The class is asked, because a pandas Series has an attribute for each label of its index.
    if hasattr(type(given), "column_names"):  # pyarrow, and Hugging Face's datasets
        return given.column_names
    if hasattr(type(given), "collect_schema"):  # polars, whose lazy frames warn when asked for their columns
        return given.collect_schema().names()
    if hasattr(type(given), "columns"):  # pandas
        return given.columns
    return getattr(getattr(given, "dtype", None), "names", None)  # NumPy's structured arrays


def reiterable(given: Any) -> Any:
    """Turns an iterator into a list, so that it can be read more than once."""
    return list(given) if isinstance(given, Iterator) else given


def text_and_pair(given: object) -> list[str]:
    """One string for a text, and two for a pair."""
    texts: list[Any] = [given]
    if isinstance(given, Mapping):
        pair = _pair_of(given)
        texts = [given.get("text")] if pair is None else [given.get("text"), pair]
    elif isinstance(given, Sequence) and not isinstance(given, str) and len(given) == 2:
        texts = list(given)
    if all(isinstance(text, str) for text in texts):
        return texts
    raise InputError(
        f"A text is a string, two strings, or a dict with a string for text and for pair, not {repr(given)[:60]}."
    )


def segments_of(given: object) -> list[str]:
    """An input's texts: a single text, the two of a pair, or a prompt and its choices."""
    if not isinstance(given, Mapping) or given.get("choices") is None:
        return text_and_pair(given)
    choices = given["choices"]
    if isinstance(choices, Mapping):
        choices = [_described(name, text) for name, text in choices.items()]
    if isinstance(choices, str) or not isinstance(choices, Sequence) or len(choices) < 2:
        raise InputError(f"Give two or more choices, {either('each with --choice', 'as a list of strings')}.")
    if _pair_of(given):
        raise InputError("Give either choices or a pair, and not both.")
    return [text_and_pair({"text": text})[0] for text in (given.get("text"), *choices)]


def _described(name: Any, text: Any) -> Description:
    description = Description(text_and_pair({"text": text})[0])
    description.name = name
    return description


def with_choices(given: Any, choices: Sequence[str] | Mapping[Any, str] | None) -> Any:
    """Adds the choices that all inputs share to one input."""
    if choices is None:
        return given
    return {**(given if isinstance(given, Mapping) else {"text": given}), "choices": choices}


def unused_keys(given: object) -> list[str]:
    """The keys of a dict that `segments_of` does not read."""
    if not isinstance(given, Mapping):
        return []
    pair = ["pair", "text_pair"] if given.get("pair") is None else ["pair"]
    return [str(key) for key in given if key not in ("text", "choices", *pair)]


def _pair_of(given: Mapping[str, Any]) -> Any:
    """The second text, which `transformers` calls `text_pair`."""
    pair = given.get("pair")
    return given.get("text_pair") if pair is None else pair
