"""Files that are named as splits train, validate, or are left out."""

import shutil

import pytest

import bertsmith
from bertsmith.data.files import training_and_validation
from support.reading import as_csv
from support.samples import SPECK, story, write
from support.tasks import QUICK, rows_for


def names_in(files, folder):
    return sorted(path.relative_to(folder).as_posix() for path in files or ())


@pytest.mark.parametrize(
    ("train", "valid", "others"),
    [
        (["train.csv"], ["dev.csv"], ["test.csv", "LICENSE.txt"]),
        (["Train.tsv.gz"], ["Validation.tsv"], []),
        (["sts-train.csv"], ["sts-dev.csv"], ["sts-test.csv"]),
        (["wnut17train.conll"], ["emerging.dev.conll"], ["emerging.test.annotated"]),
        (["eng.train"], ["eng.testa"], ["eng.testb"]),
        (["reviewsTrain.csv", "extra.csv"], [], ["reviewsTest.csv"]),
        (["trainset.csv"], ["val_data.csv"], ["test_set.csv"]),
        (["训练集.csv"], ["验证集.csv"], ["测试集.csv"]),
        (["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"], [], ["data/test-00000.jsonl"]),
        (["train/good/1.txt", "train/bad/test.txt"], ["val/good/1.txt"], ["test/bad/1.txt"]),
        (["reviews.csv"], [], ["test.csv"]),
        (["dev.csv"], [], ["test.csv"]),
        (["reviews.tsv"], ["reviews_dev.tsv"], ["reviews_test.tsv"]),
        (["reviews_train.tsv"], [], ["reviews_heldout.tsv"]),
        (["train.csv"], [], ["final_test.csv", "tst.csv"]),
        (["training.csv"], ["development.csv"], ["README.md", "testing.csv"]),
        (["training/a/1.txt", "training/b/2.txt"], [], ["test/a/3.txt"]),
    ],
)
def test_each_file_gets_the_role_that_its_name_says(tmp_path, train, valid, others):
    for name in train + valid + others:
        write(tmp_path / name, "x")
    found = training_and_validation(tmp_path, None)
    assert [names_in(files, tmp_path) for files in found] == [sorted(train), valid]


@pytest.mark.parametrize(
    "names",
    [
        ["blood_test.csv", "xray.csv"],
        ["dev_tickets.csv", "sales_tickets.csv"],
        ["dog_training.txt", "blood_test.txt", "child_development.txt", "cooking.txt"],
        ["train_times.txt", "blood_test.txt"],
        ["install.md", "usage.md", "development.md", "testing.md"],
        ["legal/1.txt", "sales/1.txt", "training/1.txt", "testing/1.txt", "development/1.txt"],
        ["latest.csv", "constraint.csv", "train.csv"],
        ["dev/1.txt", "test/1.txt", "sales/1.txt"],
        ["good/1.txt", "good/2.txt", "bad/3.txt", "bad/test.txt"],
    ],
)
def test_other_names_are_not_splits(tmp_path, names):
    for name in names:
        write(tmp_path / name, "x")
    assert training_and_validation(tmp_path, None) == (tmp_path, None)


def test_with_other_validation_data_a_named_dev_file_trains_and_one_in_a_folder_does_not(tmp_path):
    train, dev, test = (write(tmp_path / f"{name}.csv", "x") for name in ("train", "dev", "test"))
    assert training_and_validation([train, dev], test) == ([train, dev], test)
    assert training_and_validation([train, dev], dev) == ([train], dev)
    assert training_and_validation(tmp_path, 0.2) == ([train], 0.2)


@pytest.mark.parametrize("form", ["folder", "glob", "zip", "list"])
def test_finetune_trains_on_one_split_and_validates_on_another(trained, tmp_path, form):
    folder = tmp_path / "data"
    for seed, (name, count) in enumerate({"train": 60, "dev": 20, "test": 30}.items()):
        write(
            folder / f"{name}.csv",
            as_csv([("text", "label"), *map(dict.values, rows_for("classify", count, seed))]),
        )
    archive = shutil.make_archive(tmp_path / "all", "zip", folder)
    data = {"folder": folder, "glob": folder / "*.csv", "zip": archive, "list": sorted(folder.iterdir())}[form]
    assert bertsmith.finetune(data, dry_run=True)["rows"] == 60
    model = bertsmith.finetune(data, tmp_path / "model", model=trained, steps=1, **QUICK)
    assert (model.run["rows"], model.run["seen_rows"]) == (20, 0)
    assert model.evaluate(folder / "test.csv")["rows"] == 30
    assert (model.evaluate(data)["rows"], model.evaluate(data)["seen_rows"]) == (50, 0)


def test_pretrain_learns_nothing_from_the_other_splits(tmp_path):
    write(tmp_path / "data" / "train" / "a.txt", "\n\n".join(story(4)))
    write(tmp_path / "data" / "valid" / "a.txt", story(1)[0].replace("in the", "in"))
    write(tmp_path / "data" / "test" / "a.txt", "The fjord.")
    model = bertsmith.pretrain(tmp_path / "data", tmp_path / "model", steps=2, **SPECK)
    assert "mlm_loss" in model.run["metrics"] and not any("j" in token for token in model.tokenizer.vocab)
