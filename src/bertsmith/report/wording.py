"""What the verdict, the terminal and the report all say of a score."""

from collections.abc import Mapping
from typing import Any

from bertsmith.notes import counted
from bertsmith.task_table import PRETRAINING_TASK, LabelKind, label_kind

LINEAR_PROBE = "A linear probe is a linear model on the starting model's vectors, with no fine-tuning."


def _noun(report: Mapping[str, Any], of_text: str) -> str:
    if "queries" in report:
        return "query"
    return of_text if report.get("task") == PRETRAINING_TASK else "row"


def scored_rows(report: Mapping[str, Any], kind: str = "") -> str:
    """Such as "240 validation rows (12 distinct)"."""
    words = counted(report.get("queries", report["rows"]), kind + _noun(report, "document"))
    if "queries" not in report and report.get("distinct_rows", report["rows"]) < report["rows"]:
        words += f" ({report['distinct_rows']:,} distinct)"
    return f"{words}, by cross-validation" if "folds" in report else words


def seen_rows(report: Mapping[str, Any]) -> str:
    """A sentence on the rows that the model trained on. Empty if it is known to have seen none."""
    seen = report.get("seen_rows", 0)
    learner = "the model or its teacher" if "teacher" in report else "the model"
    if seen is None:
        return f"It is unknown whether {learner} trained on this data. If so, the score is too high."
    return f"That leaves out {counted(seen, _noun(report, 'sentence'))} that {learner} trained on." if seen else ""


def lexical_name(report: Mapping[str, Any]) -> str:
    return "look-up" if label_kind(report["task"]) is LabelKind.ENTITIES else "TF-IDF"


def lexical_meaning(report: Mapping[str, Any]) -> str:
    rows = "the training rows"
    if "lexical_folds" in report:
        rows = "these rows, by cross-validation"
    if lexical_name(report) == "look-up":
        return f"The look-up tags the phrases that are entities in {rows}."
    if report["task"] == "similarity":
        return "TF-IDF is the cosine of the two texts' weighted word counts."
    return f"TF-IDF is a linear model of word counts, fitted on {rows}."
