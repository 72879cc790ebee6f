"""Questions and their answers: SQuAD 1 and 2, CMRC, and tables of the same."""

import re
from collections import Counter
from itertools import zip_longest
from pathlib import Path
from typing import Any

from bertsmith.data.tables.cells import as_text
from bertsmith.errors import InputError
from bertsmith.labels import Answer as Answer

_MOVED = "answers that are not at their offset, and were moved to the nearest place that has their text"
_ABSENT = "answers that are nowhere in their context, and so are scored but not trained on"
_GUESSED = "answers that have no offset and stand in several places, of which the first was taken"


def is_squad(document: Any) -> bool:
    articles = document.get("data") if isinstance(document, dict) else document
    if not isinstance(articles, list) or not articles:
        return False
    return isinstance(articles[0], dict) and "paragraphs" in articles[0]


def questions_in(document: Any, path: Path) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    try:
        for article in document["data"] if isinstance(document, dict) else document:
            for paragraph in article["paragraphs"]:
                for asked in paragraph["qas"]:
                    row = {"id": asked.get("id"), "question": asked["question"], "context": paragraph["context"]}
                    if str(asked.get("is_impossible")).lower() == "true":
                        row["answers"] = []
                    elif "answers" in asked:
                        row["answers"] = asked["answers"]
                    rows.append(row)
    except (AttributeError, KeyError, TypeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else "a part has the wrong type"
        raise InputError(
            f"{path}, question {len(rows) + 1}: {fault}. SQuAD's form is data, paragraphs, then context and qas."
        ) from None
    return rows


def parse_answers(cell: Any, offset: Any, context: str, remarks: Counter[str]) -> tuple[Answer, ...]:
    """Reads a list of objects, an object of lists, or a text with its `offset`. An empty cell means "no answer"."""
    if isinstance(cell, dict):
        given = list(zip_longest(_as_list(cell["text"]), _as_list(cell.get("answer_start"))))
    elif isinstance(cell, list):
        given = [(one["text"], one.get("answer_start")) if isinstance(one, dict) else (one, None) for one in cell]
    else:
        given = [(cell, offset)]

    answers = []
    for text, start in given:
        if as_text(text).strip():
            start = int(float(as_text(start))) if as_text(start).strip() else None
            answers.append(_locate(as_text(text), start, context, remarks))
    return tuple(answers)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _locate(text: str, start: int | None, context: str, remarks: Counter[str]) -> Answer:
    if start is not None and start >= 0 and context.startswith(text, start):
        return Answer(text, start)
    text = text.strip()
    places = [found.start() for found in re.finditer(f"(?={re.escape(text)})", context)]
    if not places:
        remarks[_ABSENT] += 1
        return Answer(text, None)
    if start is not None:
        remarks[_MOVED] += 1
    elif len(places) > 1:
        remarks[_GUESSED] += 1
    nearest = min(places, key=lambda place: abs(place - (start or 0)))
    return Answer(text, nearest)
