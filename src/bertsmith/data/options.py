"""How to read the user's data files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, Self

from bertsmith.errors import InputError, check_choice

FORMATS = ("text", "wiki", "jsonl", "csv", "tsv", "pairs", "json", "xlsx", "parquet", "squad", "conll")
ENCODING_ERRORS = ("strict", "replace")

ColumnNames = str | int | list[str] | list[int] | list[str | int] | tuple[str | int, ...]


@dataclass(frozen=True)
class ReadOptions:
    """What is None or empty is inferred from each file."""

    text_columns: tuple[str, ...] = ()
    header: bool | None = None
    format: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    label_column: str | None = None
    encoding_errors: str = "strict"
    labels: tuple[str, ...] = ()  # the names of labels that a file numbers
    keeps_places: bool = False  # whether a data set remembers where each example stood

    def explicit(self) -> dict[str, Any]:
        """The options that were given. One that a later release adds leaves this as it was."""
        defaults = vars(ReadOptions())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """The reading options among a public function's or a command's `locals()`."""
        return cls.given(**reading_arguments(arguments))

    @classmethod
    def given(
        cls,
        text_column: ColumnNames | None = None,
        header: bool | None = None,
        format: str | None = None,
        encoding: str | None = None,
        sheet: str | int | None = None,
        label_column: str | int | None = None,
        encoding_errors: str = "strict",
        labels: str | Sequence[str] | None = None,
    ) -> Self:
        text_columns = [text_column] if isinstance(text_column, str | int) else text_column or []
        if format is not None:
            format = format.lower()
            check_choice("--format", format, FORMATS)
        check_choice("--encoding-errors", encoding_errors, ENCODING_ERRORS)
        encoding = encoding or "utf-8"
        try:
            "".encode(encoding)
        except LookupError:
            raise InputError(f"There is no encoding {encoding!r}. Common ones are utf-8, gbk and utf-16.") from None
        return cls(
            text_columns=tuple(map(str, text_columns)),
            header=header,
            format=format,
            encoding=encoding,
            sheet=None if sheet is None else str(sheet),
            label_column=None if label_column is None else str(label_column),
            encoding_errors=encoding_errors,
            labels=_label_names(labels),
        )


def _label_names(labels: str | Sequence[str] | None) -> tuple[str, ...]:
    if labels is None:
        return ()
    given = labels.split(",") if isinstance(labels, str) else labels
    names = tuple(str(name).strip() for name in given)
    if len(names) < 2 or not all(names) or len(set(names)) < len(names):
        raise InputError("--labels takes different names in the order of their numbers, such as O,B-PER,I-PER.")
    return names


def reading_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `ReadOptions.given` takes. Its parameters have the options' public names."""
    return {name: arguments[name] for name in signature(ReadOptions.given).parameters if name in arguments}
