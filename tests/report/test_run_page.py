import json
import re

import pytest
from sklearn.metrics import confusion_matrix

import bertsmith
from bertsmith.report.page import ReportContent, run_page
from bertsmith.tasks.metrics import METRICS
from support.commands import call
from support.samples import SPECK, story, write
from support.tasks import QUICK, TASKS, rows_for
from support.training import interrupted_after


def cells(page, table):
    return page.eval_on_selector_all(
        f"#{table} tr:has(td)",
        "rows => rows.map(row => [...row.querySelectorAll('td')].map(cell => cell.innerText))",
    )


def test_pretraining_has_its_figures_baselines_and_reasons(view, trained):
    page, model = view(trained / "report.html"), bertsmith.load(trained, precision="fp32")
    metrics = model.run["metrics"]
    figures = page.inner_text("#figures")
    low, high = model.run["intervals"]["mlm_loss"]
    assert f"masked-word loss\n{metrics['mlm_loss']:.3f}\n95% interval: {low:.3f} to {high:.3f}\n" in figures
    assert (
        f"word frequency alone: {metrics['unigram_loss']:.3f}\nSurprise" in figures and "Lower is better" in figures
    )
    assert page.inner_text("#verdict") == model.run["verdict"].replace("`", "")
    assert "clearly better than word frequency" in model.run["verdict"]
    assert f"{model.run['tokens']:,} tokens and 250 steps" in figures
    loss = page.locator("figure").first
    dot, dashes = loss.locator("circle").last.bounding_box(), loss.locator("polyline.baseline").bounding_box()
    assert metrics["mlm_loss"] < metrics["unigram_loss"] and dot["y"] > dashes["y"]
    assert len(page.get_attribute("figure:has-text('training loss') polyline", "points").split()) == 250
    assert "Losses are in nats: the natural logarithm" in page.inner_text("#curves")
    settings = {name: rest for name, *rest in cells(page, "settings")}
    assert settings["Tokens a step"] == ["512", "Set by --batch-tokens."]
    assert settings["Masking"][0] == "30% of tokens" and "--recipe fast" in settings["Masking"][1]


def test_a_classifier_has_its_matrix_with_markup_as_text_and_quotes_no_row(view, trained, tmp_path):
    def labelled(rows):
        return [row | {"label": row["label"].replace("beast", "<u>beast")} for row in rows]

    valid = labelled(rows_for("classify", 40, seed=1))
    for number, row in enumerate(valid):
        row["text"] += f" Zebedee {number}"
    for row in valid[:3]:
        row["label"] = "鸟" if "beast" in row["label"] else "<u>beast"
    folder, rows = tmp_path / "<u>模型", labelled(rows_for("classify", 200))
    model = bertsmith.finetune(rows=rows, output=folder, model=trained, valid=valid, epochs=3, **QUICK)
    page, answers = view(folder / "report.html"), model.predict([row["text"] for row in valid])
    labels = page.locator("#confusion th[scope=col]").all_inner_texts()
    expected = confusion_matrix([row["label"] for row in valid], [a["label"] for a in answers], labels=labels)
    assert sorted(labels) == ["<u>beast", "鸟"] and cells(page, "confusion") == expected.astype(str).tolist()
    assert page.inner_text("h1") == "<u>模型"
    assert not re.search(f"Zebedee|in the (barn|wood)|{re.escape(str(tmp_path))}", page.content())


def page_of(tmp_path, labels, **more):
    """A finished run of two epochs, which mistakes each label for the next one once."""
    metrics = {"accuracy": 0.9}
    confusion = {
        label: {label: 1200, other: 1} for label, other in zip(labels, [*labels[1:], labels[0]], strict=True)
    }
    run = {
        "task": "classify",
        "steps": 2,
        "epochs": 2,
        "tokens": 9,
        "train_seconds": 1.0,
        "best_epoch": 2,
        "verdict": "",
    }
    run |= {"rows": 240, "metrics": metrics, "confusion": confusion, **more}
    history = [{"step": n, "epoch": n, "tokens": n, "train_seconds": n, "accuracy": 0.6} for n in (1, 2)]
    heading = {"name": "m", "command": "finetune", "task": "classify", "hardware": "", "duration": ""}
    content = ReportContent([], {"accuracy": ("always a", 0.5)})
    (tmp_path / "report.html").write_text(run_page(heading, run, history, [], content), "utf-8")
    return tmp_path / "report.html"


@pytest.mark.parametrize("count", [2, 6, 12, 40])
def test_on_a_phone_the_whole_matrix_shows_or_else_the_commonest_confusions(view, tmp_path, count):
    labels = [f"refund_not_showing_up_{n}" for n in range(count)]
    page = view(page_of(tmp_path, labels), viewport={"width": 360, "height": 800})
    shown = [box for cell in page.locator("section td").all() if (box := cell.bounding_box())]
    assert len(shown) == (count**2 if count <= 6 else 3 * min(count, 15))
    assert max(box["x"] + box["width"] for box in shown) <= 360


def test_the_page_tells_the_saved_model_from_the_curve_and_explains_its_rivals(view, tmp_path):
    more = {"lexical": {"accuracy": 0.86}, "probe": {"accuracy": 0.7}, "distinct_rows": 12}
    page = view(page_of(tmp_path, ["a", "b"], **more))
    values = page.locator("figure").first.locator("circle title").all_text_contents()
    assert values == ["0.600", "0.600", "0.900"] and "The ring is the saved model" in page.inner_text("#curves")
    assert "TF-IDF: 0.860" in page.inner_text("#figures") and page.locator("polyline.lexical").count() == 1
    for words in ("240 validation rows (12 distinct)", "TF-IDF is a linear model", "A linear probe is"):
        assert words in page.inner_text("#rows")


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_curve_and_a_baseline_for_each_metric_and_fits_a_phone(view, tuned, task):
    page = view(tuned(task) / "report.html", viewport={"width": 400, "height": 800})
    metrics = json.loads((tuned(task) / "bertsmith.json").read_text("utf-8"))["run"]["metrics"]
    for name in metrics.keys() - {"ece"}:
        assert METRICS[name].meaning in page.inner_text(f"#figures [title={name}]")
        chart = page.locator(f"figure:has(b:text-is('{METRICS[name].title}'))")
        assert "0" in chart.locator("svg text[text-anchor=end]").all_text_contents()
        assert [chart.locator(part).count() for part in ("circle", "circle.dots", "polyline.baseline")] == [5, 1, 1]
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    right_edges = page.eval_on_selector_all(
        "#settings td, #labels td, #confusion td", "cells => cells.map(c => c.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= 400


def test_an_interrupted_run_has_a_report_that_says_so(view, corpus_file, tmp_path):
    with interrupted_after(3):
        bertsmith.pretrain(corpus_file, tmp_path, steps=6, **SPECK)
    assert "has not finished" in view(tmp_path / "report.html").inner_text("#verdict")
    bertsmith.pretrain(corpus_file, tmp_path, steps=6, **SPECK)
    page = view(tmp_path / "report.html")
    assert page.locator("figure:has-text('training loss') circle").count() == 6


def test_a_student_stands_beside_its_teacher(view, tuned, tmp_path):
    rows, valid = rows_for("classify", 60), rows_for("classify", 30, seed=2)
    run = bertsmith.distill(tuned("classify"), rows=rows, valid=valid, output=tmp_path, steps=3).run
    figures = view(tmp_path / "report.html").inner_text("#figures")
    assert f"the teacher: {run['teacher']['metrics']['accuracy']:.3f}" in figures
    assert f"{run['student']['parameters']:,} parameters against its {run['teacher']['parameters']:,}" in figures


@pytest.mark.parametrize("command", ["pretrain", "finetune", "distill"])
def test_a_run_with_no_score_shows_none(view, trained, tuned, tmp_path, command):
    rows = [next(row for row in rows_for("classify", 60) if row["label"] == label) for label in ("鸟", "beast")]
    table = write(tmp_path / "rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    arguments = {
        "pretrain": [write(tmp_path / "story.txt", "\n\n".join(story(4))), "--layers", 1, "--hidden", 64],
        "finetune": [table, "--model", trained],
        "distill": [tuned("classify"), table],
    }
    done = call(command, *arguments[command], "-o", tmp_path / "model", "--steps", 2)
    page = view(tmp_path / "model/report.html")
    for shown in (done.out, page.inner_text("body")):
        assert "This model has no score" in shown and "accuracy" not in shown and "interval" not in shown


def test_metrics_of_earlier_weights_are_not_shown_as_the_saved_models(view, trained, tmp_path):
    options = {"rows": rows_for("classify", 64), "valid": rows_for("classify", 20, seed=1), "epochs": 3, **QUICK}
    with interrupted_after(6):
        bertsmith.finetune(output=tmp_path, model=trained, **options)
    run, page = bertsmith.load(tmp_path).run, view(tmp_path / "report.html")
    assert 0 < run["scored_at_step"] < run["steps"]
    assert f"step {run['steps']}, have not been scored" in page.inner_text("#verdict")
    assert "accuracy" not in page.inner_text("#figures") and not page.locator("#confusion").count()
    assert "| accuracy" not in (tmp_path / "README.md").read_text("utf-8")
