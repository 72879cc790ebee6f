"""How a model did: its metrics beside the baseline, each label's metrics, and the confusion matrix."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from bertsmith.cli.printing import even_if_unread, plain, print_json
from bertsmith.notes import counted, shortened
from bertsmith.report.verdict import LINEAR_PROBE, lexical_meaning, lexical_name, scored_rows
from bertsmith.tasks.metrics import commonest_labels, commonest_mistakes, confused_labels, metric

_WIDEST_MATRIX = 16
_WIDEST_LABEL = 32
_SHOWN_CHANGES = 3  # of each kind


def print_run(output: object, run: Any, json: bool) -> None:
    from bertsmith.runtime.ranks import launched_rank

    if launched_rank():
        return
    with even_if_unread(sys.stdout):
        if json:
            print_json(run)
        elif "teacher" in run:
            _print_comparison(run, _run_heading(output, run))
        else:
            print_report(run, _run_heading(output, run))


def _run_heading(output: object, run: Mapping[str, Any]) -> str:
    from bertsmith.training.budget import clock

    heading = (
        f"{output}: {counted(run['steps'], 'step')}, {run['tokens']:,} tokens and {run['epochs']:.2f} epochs in "
        f"{clock(run['train_seconds'])}, at {run['tokens'] / run['train_seconds']:,.0f} tokens/s"
    )
    if "folds" in run:
        return f"{heading}\nBy cross-validation in {run['folds']} folds, on {counted(run['rows'], 'row')}:"
    if "best_epoch" in run and run["metrics"]:
        untrained = "the starting model" if run.get("kept_start") else "the linear probe"
        kept = f"epoch {run['best_epoch']:.3g}" if run["best_epoch"] else untrained
        return f"{heading}\nKept {kept}. On {scored_rows(run, 'validation ')}:"
    return heading


def print_report(report: Mapping[str, Any], heading: str) -> None:
    """The headline comes last, so that a long table of labels does not push it off the screen."""
    if labels := report.get("labels"):
        gains = report.get("label_differences", {})
        rows = [[label, *metrics.values()] for label, metrics in commonest_labels(labels).items()]
        rows = [[*row, f"{gains[row[0]]:+.4f}"] for row in rows] if gains else rows
        _print_table(["", *next(iter(labels.values())), *(["f1 difference"] if gains else [])], rows)
        if len(labels) > len(rows):
            print(f"  --json has the {len(labels) - len(rows):,} rarer labels too.")
        print()
    if report.get("confusion"):
        _print_confusion(report["confusion"])
        print()
    if len(report.get("coverage", ())) > 1:
        print("  With `predict --min-score`, the fraction of rows that get a label, and the accuracy on those:")
        rows = [[f"{row['min_score']:g}", row["coverage"], row["accuracy"]] for row in report["coverage"]]
        _print_table(["min score", "coverage", "accuracy"], rows)
        print()
    if "changed" in report:
        _print_changes(report["changed"])
    print(heading)
    if report["metrics"]:
        _print_metrics(report)
    if "candidates" in report:
        print(f"  Among {counted(report['candidates'], 'document')}.")
    _print_verdict(report)


def _print_changes(changed: Sequence[Mapping[str, Any]]) -> None:
    by_kind = {kind: [row for row in changed if row["change"] == kind] for kind in ("worse", "better")}
    tally = " and ".join(f"{len(rows):,} {kind}" for kind, rows in by_kind.items())
    print(
        f"  The two models differ on {counted(len(changed), 'row')}, where this one is {tally}. -o writes them all."
    )
    for row in [*by_kind["worse"][:_SHOWN_CHANGES], *by_kind["better"][-_SHOWN_CHANGES:]]:
        print(plain(f"  {row['change']:<6}  {row['where']}: {shortened(row['text'], 100)}"))
        labels = (shortened(row[key], 100) for key in ("label", "predicted", "other"))
        print(plain("          Labelled: {}. This model: {}. The other: {}.".format(*labels)))
    print()


def _print_metrics(report: Mapping[str, Any]) -> None:
    intervals = report.get("intervals", {})
    columns = {
        "model": report["metrics"],
        "95% interval": {name: " to ".join(map(_cell_text, ends)) for name, ends in intervals.items()},
    }
    if report.get("lexical"):
        columns[lexical_name(report)] = report["lexical"]
    if differences := report.get("difference"):
        columns["other model"] = report["against"]["metrics"]
        columns["difference"] = {
            name: "{:+.4f} ({:+.4f} to {:+.4f})".format(one["value"], *one["interval"])
            for name, one in differences.items()
        }
    columns["hybrid search"] = report.get("hybrid")
    columns |= {"before training": report.get("metrics_before"), "linear probe": report.get("probe")}
    if baseline := report.get("baseline"):
        columns[f"baseline ({baseline['name'][:_WIDEST_LABEL]})"] = baseline["metrics"]
    shown = {title: values for title, values in columns.items() if values}
    rows = []
    for name in report["metrics"]:
        title = f"{name} (lower is better)" if metric(name).lower_is_better else name
        rows.append([title, *(values.get(name, "") for values in shown.values())])
    _print_table(["", *shown], rows)
    if report.get("lexical"):
        print(f"  {lexical_meaning(report)}")
    if report.get("probe"):
        print(f"  {LINEAR_PROBE}")


def _print_verdict(report: Mapping[str, Any]) -> None:
    """A run that an earlier release finished has none."""
    if "verdict" in report:
        print(f"\n{plain(report['verdict'])}")


def _print_comparison(run: Mapping[str, Any], heading: str) -> None:
    print(heading)
    teacher = _metrics_and_size(run["teacher"])
    student = _metrics_and_size(run["student"])
    rows = [
        [name, value, student[name], f"{student[name] / value:.3f}" if value else ""]
        for name, value in teacher.items()
    ]
    header = ["", "teacher", "student", "ratio"]
    if lexical := run.get("lexical"):
        header.append(lexical_name(run))
        rows = [[*row, lexical.get(row[0], "")] for row in rows]
    _print_table(header, rows)
    if "speedup" in run:
        print(f"  The student is {run['speedup']:.1f} times as fast as its teacher.")
    if run["metrics"] and run["scored_against"] == "teacher":
        print("  The teacher's own answers stand for the truth. Pass --valid to score both on labels.")
    _print_verdict(run)


def _metrics_and_size(model: Mapping[str, Any]) -> dict[str, Any]:
    size = {name: model[name] for name in ("layers", "parameters", "rows_per_second") if name in model}
    return model.get("metrics", {}) | size


def _print_confusion(table: dict[str, dict[str, int]]) -> None:
    labels = confused_labels(table)
    if len(labels) > _WIDEST_MATRIX:
        print("  The commonest mistakes (--json has the whole confusion matrix):")
        _print_table(["", "times"], [[f"{truth} as {guess}", n] for truth, guess, n in commonest_mistakes(table)])
        return
    # Long names would make it too wide, so the columns go by the rows' numbers.
    numbered = sum(cell_len(label) + 2 for label in labels) > 70
    print("  Confusion matrix, with a row for each true label and a column for each predicted one:")
    rows = []
    for number, truth in enumerate(labels, 1):
        counts = [table.get(truth, {}).get(guess, 0) for guess in labels]
        rows.append([f"{number:>2} {truth}" if numbered else truth, *counts])
    _print_table(["", *(range(1, len(labels) + 1) if numbered else labels)], rows)


def _cell_text(cell: Any) -> str:
    if isinstance(cell, int | float) and abs(cell) >= 1000:
        return f"{cell:,.0f}"
    return f"{cell:.4f}" if isinstance(cell, float) else plain(str(cell))


def _print_table(header: Sequence[Any], rows: Sequence[Sequence[Any]]) -> None:
    names = Column(max_width=2 * _WIDEST_LABEL, no_wrap=True)
    table = Table.grid(names, *(Column(justify="right") for _ in header[1:]), padding=(0, 0, 0, 2), pad_edge=True)
    for row in (header, *rows):
        table.add_row(*(Text(_cell_text(cell)) for cell in row))  # as `Text`, a label is never taken for markup
    # A table is printed whole, however narrow the terminal, and by `print`, which reports a closed pipe.
    for line in Console(width=10_000).render_lines(table, pad=False):
        print("".join(segment.text for segment in line).rstrip())
