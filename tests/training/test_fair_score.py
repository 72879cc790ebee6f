"""No score is on rows that a model, or a model that it learned from, trained on."""

import json
import shutil
from random import Random
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith import InputError
from bertsmith.labels import Example
from bertsmith.training.split import Seen, row_hashes
from support.reading import as_csv
from support.samples import SPECK, story, write
from support.tasks import QUICK, TASKS, rows_for
from support.training import interrupted_after

TRAINED_ON = rows_for("classify", 300)  # by the model of `tuned`
NEW = rows_for("classify", 30, seed=2)


def csv_of(path, rows):
    return write(path, as_csv([("text", "label"), *((row["text"], row["label"]) for row in rows)]))


def shouted(rows):
    return [row | {"text": f"{row['text'].upper()}!"} for row in rows]


@given(st.lists(st.text("ab ", min_size=1, max_size=4)), st.lists(st.text("ab ", min_size=1, max_size=4)))
def test_a_row_is_seen_if_a_training_row_has_its_letters(trained_on, asked):
    seen = Seen().plus(row_hashes(zip(trained_on)))
    letters = {text.replace(" ", "") for text in trained_on}
    found = seen.contains([Example((text.upper(),), 1) for text in asked])
    assert found.tolist() == [text.replace(" ", "") in letters for text in asked]


@pytest.mark.parametrize("task", TASKS)
def test_evaluate_leaves_out_the_training_rows(tuned, task):
    model, old, new = bertsmith.load(tuned(task)), rows_for(task, 50), rows_for(task, 30, seed=2)
    mixed, fair = model.evaluate(rows=old + new), model.evaluate(rows=new)
    assert (mixed["rows"], mixed["seen_rows"], fair["seen_rows"]) == (30, 50, 0)
    assert mixed["metrics"] == fair["metrics"]
    with pytest.raises(InputError, match="training data"):
        model.evaluate(rows=old)


def test_without_the_cache_the_training_file_is_refused_and_other_rows_are_unknown(tuned, tmp_path, monkeypatch):
    model = bertsmith.load(tuned("classify"))
    monkeypatch.setenv("BERTSMITH_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="training data"):
        model.evaluate(csv_of(tmp_path / "rows.csv", TRAINED_ON))
    report = model.evaluate(rows=NEW)
    assert report["seen_rows"] is None and report["lexical_folds"] == 5


def test_what_a_third_party_model_saw_is_unknown(tuned, tmp_path):
    folder = shutil.copytree(tuned("classify"), tmp_path / "theirs")
    (folder / "bertsmith.json").unlink()
    assert bertsmith.load(folder).evaluate(rows=NEW)["seen_rows"] is None
    student = bertsmith.distill(folder, rows=NEW, output=tmp_path / "student", steps=1)
    assert student.run["seen_rows"] is None and "unknown" in (tmp_path / "student" / "README.md").read_text("utf-8")


def test_validation_rows_that_also_train_change_nothing(trained, tmp_path):
    def train(name, valid):
        options = QUICK | {"model": trained, "epochs": 2}
        run = bertsmith.finetune(rows=TRAINED_ON[:100], output=tmp_path / name, valid=valid, **options).run
        return run, (tmp_path / name / "model.safetensors").read_bytes()

    (mixed, mixed_weights), (fair, weights) = train("mixed", shouted(TRAINED_ON[:70]) + NEW), train("fair", NEW)
    assert (mixed["rows"], mixed["seen_rows"], mixed["metrics"]) == (30, 70, fair["metrics"])
    assert mixed_weights == weights
    with pytest.raises(InputError, match="training data"):
        train("none", TRAINED_ON[:70])
    assert not (tmp_path / "none").exists()


def test_a_repeated_row_counts_once_in_the_interval(tuned):
    rows = NEW[:12]
    model = bertsmith.load(tuned("classify"))
    rows = [row | {"label": answer["label"]} for row, answer in zip(rows, model.predict(rows), strict=True)]
    rows[0] = rows[0] | {"label": "beast" if rows[0]["label"] == "鸟" else "鸟"}
    report = model.evaluate(rows=rows * 20)
    assert (report["rows"], report["distinct_rows"]) == (240, 12)
    assert report["intervals"]["accuracy"] == pytest.approx([0.646, 0.985], abs=1e-3)  # Wilson's, for 11 of 12
    low, high = report["intervals"]["macro_f1"]
    assert high - low > 0.2


def test_a_student_is_scored_on_the_rows_that_its_teacher_held_out(trained, tmp_path):
    path = csv_of(tmp_path / "rows.csv", TRAINED_ON)
    teacher = bertsmith.finetune(path, tmp_path / "teacher", model=trained, epochs=1, **QUICK)
    student = bertsmith.distill(teacher, path, tmp_path / "student", steps=2, seed=5, **QUICK)
    assert (student.run["rows"], student.run["seen_rows"]) == (50, 250)
    assert student.run["teacher"]["metrics"] == pytest.approx(teacher.run["metrics"], abs=1e-4)
    assert student.evaluate(path)["seen_rows"] == 250


def test_a_student_has_no_score_if_its_teacher_saw_every_row(tuned, tmp_path):
    run = bertsmith.distill(tuned("classify"), rows=TRAINED_ON, output=tmp_path, steps=2).run
    assert run["metrics"] == run["teacher"]["metrics"] == {} and run["rows"] == 0
    assert "accuracy" not in (tmp_path / "README.md").read_text("utf-8")


def test_a_continued_model_is_not_scored_on_what_its_start_saw(tuned, tmp_path):
    options = QUICK | {"model": tuned("classify"), "steps": 2}
    assert bertsmith.finetune(rows=TRAINED_ON, output=tmp_path / "a", **options).run["metrics"] == {}
    later = bertsmith.finetune(rows=NEW, output=tmp_path / "b", **options)
    assert later.evaluate(rows=TRAINED_ON + rows_for("classify", 9, seed=3))["rows"] == 9


def test_search_is_scored_on_new_queries(trained, tmp_path):
    pairs = [{"query": row["text"], "positive": f"the {row['text'].split()[1]}"} for row in TRAINED_ON[:60]]
    model = bertsmith.finetune(rows=pairs[:40], output=tmp_path, model=trained, valid=pairs[30:], steps=2, **QUICK)
    for report, seen in ((model.run, 10), (model.evaluate(rows=pairs), 40)):
        assert (report["queries"], report["seen_rows"]) == (20, seen)


def test_a_pretrained_model_is_scored_on_new_sentences(tmp_path):
    old, new = story(4), [text.replace("in the", "in") for text in story(2, seed=1)]
    model = bertsmith.pretrain(texts=old, output=tmp_path / "a", steps=2, **SPECK)
    assert model.run["metrics"] == {} and "mlm_" not in (tmp_path / "a" / "README.md").read_text("utf-8")
    assert model.evaluate(texts=old + new)["seen_rows"] == 32
    with pytest.raises(InputError, match="training data"):
        model.evaluate(texts=old)

    valid = write(tmp_path / "other.txt", "\n\n".join(old[:1] + new))
    assert bertsmith.pretrain(texts=old, output=tmp_path / "b", valid=valid, steps=2, **SPECK).run["seen_rows"] == 8


@pytest.mark.parametrize("task", ["classify", "tag", "regress", "similarity"])
def test_a_run_that_scores_under_its_start_saves_the_start(tuned, tmp_path, task):
    rows = rows_for(task, 60, seed=4)
    key = "score" if task == "similarity" else "label"
    wrong = [[] if task == "tag" else row[key] for row in rows]
    Random(0).shuffle(wrong)
    rows[1:] = [row | {key: label} for row, label in zip(rows[1:], wrong, strict=False)]
    options = QUICK | {"model": tuned(task), "valid": rows_for(task, 60, seed=2), "epochs": 1, "lr": 0.5}
    model = bertsmith.finetune(rows=rows, output=tmp_path, task=task, missing="NA", **options)
    assert model.run["kept_start"] and model.run["metrics"] == model.run["metrics_before"]
    test = rows_for(task, 40, seed=3)
    expected = bertsmith.load(tuned(task), precision="fp32").evaluate(rows=test)["metrics"]
    assert model.evaluate(rows=test)["metrics"] == pytest.approx(expected, rel=1e-3, abs=1e-4)
    last = json.loads((tmp_path / "metrics.jsonl").read_text("utf-8").splitlines()[-1])
    assert last["saved"] and model.run["metrics"].items() <= last.items()


def test_a_few_validation_rows_do_not_pick_the_epoch(trained, tmp_path):
    rows = [row | {"label": Random(row["text"]).choice(["heads", "tails"])} for row in rows_for("classify", 66)]
    run = bertsmith.finetune(rows=rows[:60], output=tmp_path, model=trained, valid=rows[60:], epochs=8, **QUICK).run
    assert run["best_epoch"] in (0, 8)  # the probe, or the last


def test_markup_and_full_width_forms_do_not_make_a_row_new(tuned):
    copies = [row | {"text": row["text"].replace("The", "Ｔｈｅ") + "<br />"} for row in TRAINED_ON[:5]]
    report = bertsmith.load(tuned("classify")).evaluate(rows=copies + NEW)
    assert (report["rows"], report["seen_rows"]) == (30, 5)


def test_copies_with_markup_are_not_held_out_against_their_originals(trained, tmp_path):
    rows = rows_for("classify", 60)
    copies = [row | {"text": row["text"].replace("The", "Ｔｈｅ") + "<br />"} for row in rows]
    run = bertsmith.finetune(rows=rows + copies, output=tmp_path, model=trained, steps=1).run
    assert run["rows"] == 2 * run["distinct_rows"] > 0


@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize("markup", ["", "<br />"])
def test_an_older_run_whose_split_saw_markup_as_text_resumes_with_no_score(
    trained, tmp_path, stored_format, markup
):
    rows = rows_for("classify", 60)
    rows += [row | {"text": row["text"] + markup} for row in rows]
    options = {"rows": rows, "output": tmp_path, "model": trained, "steps": 4}

    def older_key(texts):
        return "".join(filter(str.isalpha, texts[0]))

    with patch("bertsmith.training.labels.duplicate_key", older_key), interrupted_after(2):
        bertsmith.finetune(**options)
    if stored_format == 1:  # which has no hash of the split
        record = json.loads((tmp_path / "bertsmith.json").read_text("utf-8"))
        del record["settings"]["split"]
        write(tmp_path / "bertsmith.json", json.dumps(record))
    model = bertsmith.finetune(**options)
    assert model.run["steps"] == 4 and bool(model.run["metrics"]) == (not markup)
    if markup:
        with pytest.raises(InputError, match="training data"):
            model.evaluate(rows=rows)


def test_without_the_cache_the_starting_models_training_file_is_refused_too(tuned, tmp_path, monkeypatch):
    later = bertsmith.finetune(rows=NEW, output=tmp_path / "later", model=tuned("classify"), steps=1)
    monkeypatch.setenv("BERTSMITH_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"training data.*cache"):
        later.evaluate(rows=TRAINED_ON)
