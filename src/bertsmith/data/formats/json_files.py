"""JSON Lines, and JSON with its rows in an array, in an object of columns, or as SQuAD nests them."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.table import Records
from bertsmith.errors import InputError
from bertsmith.files import lines
from bertsmith.options import ReadOptions

START = re.compile(r'\s*\[?\s*\{\s*"[^"]*"\s*:')
# An object whose first fields hold rows or columns, and not the cells of one row.
_WRAPPER = re.compile(r'\s*\{\s*(?:"(?:version|count|total|next|previous)"\s*:[^,]*,\s*)*"[^"]*"\s*:\s*[\[{]')


def has_an_object_a_line(sample: list[tuple[int, str]]) -> bool:
    first_line = "".join(fragment for number, fragment in sample if number == sample[0][0]).strip()
    if not first_line.startswith("{"):
        return False
    return first_line.endswith("}") if sample[-1][0] > sample[0][0] else not _WRAPPER.match(first_line)


def read_lines(path: Path, options: ReadOptions) -> Records:
    read = partial(lines.read_objects, path, options.codec, options.encoding_errors)
    return Records.open(str(path), "JSON Lines", "line", read, parse_row=lines.first_object)


def read_document(path: Path, options: ReadOptions) -> Records:
    document = lines.read_document(path, options.codec, options.encoding_errors)
    articles = document.get("data") if isinstance(document, dict) else document
    first = articles[0] if isinstance(articles, list) and articles else None
    if options.format == "squad" or (isinstance(first, dict) and "paragraphs" in first):
        return Records.open(str(path), "SQuAD", "question", partial(enumerate, _squad_questions(articles, path), 1))
    return Records.open(str(path), "JSON", "item", partial(enumerate, lines.json_rows(document, path), 1))


def _squad_questions(articles: Any, path: Path) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    try:
        for paragraph in (paragraph for article in articles for paragraph in article["paragraphs"]):
            for qa in paragraph["qas"]:
                row = {"id": qa.get("id"), "question": qa["question"], "context": paragraph["context"]}
                if str(qa.get("is_impossible")).lower() == "true":
                    row["answers"] = []
                elif "answers" in qa:
                    row["answers"] = qa["answers"]
                rows.append(row)
    except (AttributeError, KeyError, TypeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else "a part has the wrong type"
        shape = "SQuAD's format is data, paragraphs, then context and qas."
        raise InputError(f"{path}, question {len(rows) + 1}: {fault}. {shape}") from None
    return rows
