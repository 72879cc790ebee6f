"""Continuing a fine-tuned model on corrections, and resuming a run whose file is now read differently."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import bertsmith
from bertsmith.finetuning import data
from support.commands import call
from support.reading import as_csv
from support.samples import write
from support.tasks import QUICK, rows_for
from support.training import interrupted_after


def by_animal(count, seed, animals=("owl", "cat", "dog")):
    rows = [(row["text"], row["text"].split()[1]) for row in rows_for("classify", count, seed)]
    return [(text, animal) for text, animal in rows if animal in animals]


@pytest.fixture(scope="module")
def classifier(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("animals")
    rows = [("note", "team", "label"), *((text, animal, "x") for text, animal in by_animal(400, 0))]
    columns = {"text_column": "note", "label_column": "team"}
    path = write(folder / "all.csv", as_csv(rows))
    return bertsmith.finetune(path, folder / "model", model=trained, epochs=4, **columns, **QUICK)


@pytest.mark.parametrize("animals", [("cat", "dog"), ("cat",), ("cat", "hen")])
def test_corrections_keep_the_other_labels_and_the_columns(classifier, tmp_path, animals):
    rows = [("note", "team", "label"), *((text, animal, "x") for text, animal in by_animal(90, 2, animals))]
    model = bertsmith.finetune(write(tmp_path / "new.csv", as_csv(rows)), tmp_path / "model", model=classifier)
    assert model.info()["labels"] == sorted({"owl", "cat", "dog", *animals})
    owls = [text for text, _ in by_animal(60, 3, ("owl",))]
    assert {answer["label"] for answer in model.predict(owls)} == {"owl"}


def test_a_tagger_keeps_its_types_and_other_labels_start_a_new_head(tuned, tmp_path):
    rows = [row | {"label": row["label"][:1]} for row in rows_for("tag", 20, seed=2)]
    tagger = bertsmith.finetune(
        rows=rows, output=tmp_path / "a", model=tuned("tag"), epochs=1, valid=rows_for("tag", 9, 3)
    )
    assert tagger.run["tokens"] > 3 * sum(
        len(tagger.tokenizer.encode(row["text"])) for row in rows
    )  # 50 kept rows too
    assert tagger.info()["labels"] == bertsmith.load(tuned("tag")).info()["labels"]
    other = bertsmith.finetune(rows=by_animal(40, 2), output=tmp_path / "b", model=tuned("classify"), steps=1)
    assert other.info()["labels"] == ["cat", "dog", "owl"]


@pytest.mark.parametrize("valid", [False, True])
def test_a_run_resumes_when_a_reader_has_changed(trained, tmp_path, monkeypatch, caplog, valid):
    path = write(tmp_path / "rows.csv", as_csv([("text", "label"), *by_animal(120, 0)]))
    valid = write(tmp_path / "new.csv", as_csv([("text", "label"), *by_animal(30, 2)])) if valid else None
    options = QUICK | {"model": trained, "valid": valid, "steps": 6, "task": "classify"}

    def skipping_five_rows(*arguments, read=data.read_dataset, **keywords):
        dataset = read(*arguments, **keywords)
        return replace(dataset, examples=dataset.examples[5:])

    with monkeypatch.context() as patch, interrupted_after(3):
        patch.setattr(data, "read_dataset", skipping_five_rows)
        bertsmith.finetune(path, tmp_path / "model", **options)
    run = bertsmith.finetune(path, tmp_path / "model", **options).run
    assert "Resuming after step 3" in caplog.text and run["steps"] == 6
    assert bool(run["metrics"]) == bool(valid)


def test_an_old_unfinished_run_does_not_resume_with_other_labels(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "stored")
    options = QUICK | {"model": stored / "pretrained", "steps": 12}
    with pytest.raises(bertsmith.InputError, match="other labels"):
        bertsmith.finetune(rows=by_animal(40, 0), output=stored / "unfinished-classifier", **options)


def test_a_label_is_rehearsed_on_its_kept_rows_until_their_file_is_gone(trained, tmp_path, cache):
    def tokens_of_corrections(name):
        return bertsmith.finetune(rows=corrections, output=tmp_path / name, model=model, epochs=1, valid=valid).run[
            "tokens"
        ]

    earlier, corrections, valid = by_animal(60, 0, ("owl", "cat")), by_animal(30, 2, ("cat",)), by_animal(30, 3)
    path = write(tmp_path / "all.csv", as_csv([("text", "label"), *earlier]))
    model = bertsmith.finetune(path, tmp_path / "model", model=trained, valid=valid, steps=1, **QUICK)
    expected = sum(len(model.tokenizer.encode(text)) for text, _ in earlier + corrections)
    assert tokens_of_corrections("a") == expected
    path.unlink()
    assert call("cache", "--json").json["kinds"]["sample"]["entries"] == 1  # of the corrections
    assert tokens_of_corrections("b") != expected


def test_corrections_keep_the_labels_spelling_and_type_and_the_lexical_baseline(trained, tuned, tmp_path):
    test = rows_for("classify", 40, seed=3)
    rows = [(text, "BEAST") for text, _ in by_animal(30, 2, ("cat",))]
    model = bertsmith.finetune(rows=rows, output=tmp_path / "a", model=tuned("classify"), steps=1)
    assert model.info()["labels"] == ["beast", "鸟"]
    assert model.evaluate(rows=test)["lexical"] == bertsmith.load(tuned("classify")).evaluate(rows=test)["lexical"]

    rows = [{"text": text, "label": int(animal == "owl")} for text, animal in by_animal(40, 0)]
    numbered = bertsmith.finetune(rows=rows, output=tmp_path / "b", model=trained, steps=1)
    path = write(tmp_path / "new.csv", as_csv([("text", "label"), *((text, 2) for text, _ in by_animal(30, 2))]))
    later = bertsmith.finetune(path, tmp_path / "c", model=numbered, steps=1)
    assert list(later.predict("the owl")["scores"]) == [0, 1, 2]
