"""Reading labelled data as `finetune` does, with no model."""

import csv
import io
import json

from bertsmith.data.options import ReadOptions
from bertsmith.workflows.dry_run import preview


def understood(data, task=None, model=None, valid=None, **options):
    return preview(data, None, valid, ReadOptions.given(**options), task, model)


def entities(found, row=0):
    return [(entity["text"], entity["label"]) for entity in found["examples"][row]["entities"]]


def as_csv(rows, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
