"""How to read the user's data files."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any, Self

from bertsmith.errors import InputError, check_choice

FORMATS = ("text", "wiki", "jsonl", "csv", "tsv", "pairs", "json", "xlsx", "parquet", "squad", "conll")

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
    ) -> Self:
        listed = [text_column] if isinstance(text_column, str | int) else text_column or []
        if format is not None:
            format = format.lower()
            check_choice("--format", format, FORMATS)
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise InputError(f"There is no encoding {encoding!r}. Common ones are utf-8, gbk and utf-16.") from None
        sheet, label_column = (None if name is None else str(name) for name in (sheet, label_column))
        return cls(tuple(map(str, listed)), header, format, encoding or "utf-8", sheet, label_column)


def reading_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `ReadOptions.given` takes. Its parameters have the options' public names."""
    return {name: arguments[name] for name in signature(ReadOptions.given).parameters if name in arguments}
