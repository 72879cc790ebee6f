import json

import pytest
from sklearn.metrics import confusion_matrix

import bertsmith
from bertsmith.tasks.metric_table import METRICS
from support.samples import MARKUP, SPECK
from support.tasks import QUICK, TASKS, rows_for
from support.training import interrupted_after


def cells(page, table):
    return page.eval_on_selector_all(
        f"#{table} tr:has(td)",
        "rows => rows.map(row => [...row.querySelectorAll('td')].map(cell => cell.innerText))",
    )


def test_pretraining_has_its_figures_baselines_guesses_and_reasons(view, trained):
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
    assert "The corpus has 240 documents, 1,920 sentences" in page.inner_text("#findings")
    assert "Tokenizing" not in page.inner_text("#findings")
    settings = {name: rest for name, *rest in cells(page, "settings")}
    assert settings["Tokens a step"] == ["512", "Set by --batch-tokens."]
    assert settings["Masking"][0] == "30% of tokens" and "--recipe fast" in settings["Masking"][1]
    text, guesses = cells(page, "samples")[0]
    masked = page.locator("#samples td").first.evaluate(
        "cell => [...cell.childNodes].map(n => n.nodeName == 'MARK' ? '[MASK]' : n.textContent).join('')"
    )
    best = model.predict(masked)["masks"][0][0]
    assert text != masked and guesses.startswith(f"{best['token']} {best['score']:.1%}")


def test_a_classifier_has_its_matrix_and_its_surest_mistakes_with_markup_as_text(view, trained, tmp_path):
    def labelled(rows):
        return [row | {"label": row["label"].replace("beast", "<u>beast")} for row in rows]

    valid = labelled(rows_for("classify", 40, seed=1))
    for row in valid[:3]:
        row |= {"text": f"{row['text']} {MARKUP}", "label": "鸟" if "beast" in row["label"] else "<u>beast"}
    folder, rows = tmp_path / "<u>模型", labelled(rows_for("classify", 200))
    model = bertsmith.finetune(rows=rows, output=folder, model=trained, valid=valid, epochs=3, **QUICK)
    page, answers = view(folder / "report.html"), model.predict([row["text"] for row in valid])
    labels = page.locator("#confusion th[scope=col]").all_inner_texts()
    expected = confusion_matrix([row["label"] for row in valid], [a["label"] for a in answers], labels=labels)
    assert sorted(labels) == ["<u>beast", "鸟"] and cells(page, "confusion") == expected.astype(str).tolist()
    wrong = [(row, a) for row, a in zip(valid, answers, strict=True) if row["label"] != a["label"]]
    wrong.sort(key=lambda pair: -pair[1]["score"])
    assert wrong and cells(page, "mistakes") == [
        [row["text"], row["label"], f"✗ {a['label']}", f"{a['score']:.1%}"] for row, a in wrong[:15]
    ]
    assert page.inner_text("h1") == "<u>模型" and "also stand in the training data" in page.inner_text(".warning")


def test_a_mistake_among_bare_pairs_shows_the_text_that_was_found(view, trained, tmp_path):
    texts = list(dict.fromkeys(row["text"] for row in rows_for("classify", 200)))[:20]
    # A text is nearest to itself, so only the first three rows, whose second texts have changed places, are wrong.
    rows = [{"text": a, "pair": b} for a, b in zip(texts, [*texts[1:3], texts[0], *texts[3:]], strict=True)]
    bertsmith.finetune(rows=rows, output=tmp_path, model=trained, valid=rows, task="similarity", steps=1, **QUICK)
    page = view(tmp_path / "report.html")
    assert sorted(cells(page, "mistakes")) == sorted([r["text"], r["pair"], f"✗ {r['text']}"] for r in rows[:3])
    assert cells(page, "samples")[-1] == [texts[17], texts[17], f"✓ {texts[17]}"]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_a_curve_and_a_baseline_for_each_metric_and_fits_a_phone(view, tuned, task):
    page = view(tuned(task) / "report.html", viewport={"width": 400, "height": 800})
    metrics = json.loads((tuned(task) / "bertsmith.json").read_text("utf-8"))["run"]["metrics"]
    for name in metrics.keys() - {"ece"}:
        assert METRICS[name].meaning in page.inner_text(f"#figures [title={name}]")
        chart = page.locator(f"figure:has(b:text-is('{METRICS[name].title}'))")
        assert "0" in chart.locator("svg text[text-anchor=end]").all_text_contents()
        assert [chart.locator(part).count() for part in ("circle", "circle.dots", "polyline.baseline")] == [4, 1, 1]
    samples = cells(page, "samples")
    assert len(samples) == 8 and samples[0][0].startswith(next(iter(rows_for(task, 1, seed=1)[0].values())))
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    right_edges = page.eval_on_selector_all(
        "#samples td, #labels td", "cells => cells.map(c => c.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= 400


def test_an_interrupted_run_has_a_report_that_says_so(view, corpus_file, tmp_path):
    with interrupted_after(3):
        bertsmith.pretrain(corpus_file, tmp_path, steps=6, **SPECK)
    assert "has not finished" in view(tmp_path / "report.html").inner_text("#verdict")
    bertsmith.pretrain(corpus_file, tmp_path, steps=6, **SPECK)
    page = view(tmp_path / "report.html")
    assert "outlasted the run" in page.inner_text(".warning") and "The corpus has" in page.inner_text("#findings")
    assert page.locator("figure:has-text('training loss') circle").count() == 6


def test_a_student_stands_beside_its_teacher(view, tuned, tmp_path):
    run = bertsmith.distill(tuned("classify"), rows=rows_for("classify", 60), output=tmp_path, steps=3).run
    figures = view(tmp_path / "report.html").inner_text("#figures")
    assert f"the teacher: {run['teacher']['metrics']['accuracy']:.3f}" in figures and "1 of its 2 layers" in figures
    assert "teacher may have been trained on the validation rows" in run["verdict"].partition(". ")[0]


def test_metrics_of_earlier_weights_are_not_shown_as_the_saved_models(view, trained, tmp_path):
    options = {"rows": rows_for("classify", 64), "valid": rows_for("classify", 20), "epochs": 3, **QUICK}
    with interrupted_after(6):
        bertsmith.finetune(output=tmp_path, model=trained, **options)
    run, page = bertsmith.load(tmp_path).run, view(tmp_path / "report.html")
    assert 0 < run["scored_at_step"] < run["steps"]
    assert f"after step {run['steps']}, have not been scored" in page.inner_text("#verdict")
    assert "accuracy" not in page.inner_text("#figures") and not page.locator("#confusion").count()
    assert "| accuracy" not in (tmp_path / "README.md").read_text("utf-8")
