"""Reading data as the commands do, with no model, and writing files to read."""

import csv
import io
import json
import re

import pytest
import xlsxwriter

import bertsmith
from bertsmith.data.dataset import read_dataset
from bertsmith.data.questions import Question
from bertsmith.data.texts import open_source, read_inputs
from bertsmith.labels import ColumnSchema
from bertsmith.notes import Counts, warn_counts
from bertsmith.options import ReadOptions


def dry_run(data, task=None, **options):
    return bertsmith.finetune(data, task=task, dry_run=True, **options)


def dataset(data, task=None, **options):
    """Every example that `finetune` reads. A dry run shows only five, and no offsets of answers."""
    return read_dataset(data, None, ReadOptions(**options), ColumnSchema(task))


def inputs(path, model_columns=(), **options):
    """What `embed` reads, or `predict` with a model that has this `ColumnSchema`."""
    return list(read_inputs(path, ReadOptions(**options), ColumnSchema(*model_columns)))


def texts(path, model_columns=(), **options):
    return [given["text"] for given in inputs(path, model_columns, **options)]


def documents(paths, **options):
    """What `pretrain` reads: each document's paragraphs, or the two texts of each pair."""
    counts = Counts()
    found = []
    for text, opens_document, pair in open_source(paths, None, ReadOptions(**options)).passages(counts):
        if opens_document:
            found.append([])
        found[-1] += [part.strip() for part in (text, pair) if part]
    warn_counts(counts)
    return found


def answers(read, *arguments, **options):
    """The options that settle the question which this reading must ask."""
    with pytest.raises(Question) as asked:
        read(*arguments, **options)
    return asked.value.answers


def entities(found, row=0):
    return [(entity["text"], entity["label"]) for entity in found["examples"][row]["entities"]]


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def warned(caplog, *facts):
    """Whether one warning has all of these words and numbers, in any order."""
    patterns = [rf"(?<![\w/-]){re.escape(str(fact))}(?![\w/])" for fact in facts]
    return any(all(re.search(pattern, warning) for pattern in patterns) for warning in warnings(caplog))


def as_csv(rows, separator=",", lineterminator="\n", **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator=lineterminator, **dialect).writerows(rows)
    return buffer.getvalue()


def as_windows_csv(rows, separator=","):
    return as_csv(rows, separator, "\r\n")


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_xlsx(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return buffer.getvalue()
