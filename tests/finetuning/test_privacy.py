"""A model's folder gets shared, so it quotes no row, rare word or path of the user's."""

import json
import pickle
from pathlib import Path

import pytest

import bertsmith
from bertsmith.cli.main import app
from support.commands import call
from support.samples import story, write
from support.tasks import TASKS, rows_for

# Each stands in one row, or in the path of the data.
SECRETS = ("zyxq", "555-0199", "ann@mail.example", "Qwyk!", "confidential")
TAIL = " zyxq 555-0199 ann@mail.example Qwyk!"
SAVE_NO_MODEL = {
    "pick",
    "tokenize",
    "evaluate",
    "audit",
    "predict",
    "embed",
    "search",
    "info",
    "explain",
    "serve",
    "cache",
}
# These save a vocabulary, weights that were no user's text, or else go through `pretrain` and `vocab`.
COVERED_OTHERWISE = {"vocab", "convert", "demo", "bert", "bert_vocab"}


def check(folder, *paths):
    files = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert "bertsmith.json" in files
    files["pickle"] = b"" if "model.onnx" in files else pickle.dumps(bertsmith.load(folder))
    quotes = [*SECRETS, "hunts mice", "drinks milk", *map(str, paths)]
    found = [(name, quote) for name, content in files.items() for quote in quotes if quote.encode() in content]
    assert found == []


def run(*arguments):
    outcome = call(*arguments)
    assert outcome.code == 0, outcome.err


def test_every_command_that_saves_a_model_is_checked_here():
    commands = {command.callback.__name__ for command in app.registered_commands}
    assert commands - SAVE_NO_MODEL - COVERED_OTHERWISE == {"pretrain", "finetune", "distill", "export"}


def test_pretrain(trained, tmp_path):
    corpus = write(tmp_path / "confidential" / "a.txt", "\n\n".join(story(40)) + TAIL)
    run(
        "pretrain",
        corpus,
        "-o",
        tmp_path / "out",
        "--vocab",
        trained,
        "--preset",
        "tiny",
        "--steps",
        2,
        "--valid",
        0.2,
    )
    check(tmp_path / "out", tmp_path, trained)


@pytest.mark.parametrize("task", [*TASKS, "words", "search"])
def test_finetune_and_distill(trained, tmp_path, task):
    rows = rows_for("classify" if task in ("words", "search") else task, 40)
    key = "context" if task == "qa" else "text"
    rows[0][key] += TAIL
    if task == "words":
        rows = [
            {"tokens": row["text"].split(), "tags": ["O", "B-WHO", *"O" * (len(row["text"].split()) - 2)]}
            for row in rows
        ]
    if task == "search":
        rows = [{"query": row["text"], "positive": row["text"].split(".")[0]} for row in rows]
    data = write(tmp_path / "confidential" / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    named = ("--task", task) if task in TASKS else ()
    run("finetune", data, "-o", tmp_path / "model", "--model", trained, "--steps", 2, *named)
    check(tmp_path / "model", tmp_path, trained)
    run("distill", tmp_path / "model", data, "-o", tmp_path / "student", "--steps", 2)
    check(tmp_path / "student", tmp_path, trained)
    if task == "words":
        run("export", tmp_path / "model", "-o", tmp_path / "onnx")
        check(tmp_path / "onnx", tmp_path, trained)


def test_the_rare_words_that_an_old_tagger_lists_are_not_passed_on(tmp_path):
    old = Path(__file__).parents[1] / "stored" / "format-1-568657c" / "word-tagger"
    listed = json.loads((old / "bertsmith.json").read_text("utf-8"))["settings"]["head"]["word_rules"][
        "whole_words"
    ]
    (phone,) = (word for word in listed if any(map(str.isdigit, word)))
    bertsmith.distill(old, texts=story(2), output=tmp_path / "student", steps=1)
    bertsmith.load(old).export(tmp_path / "onnx")
    for name in ("student", "onnx"):
        assert phone not in (tmp_path / name / "bertsmith.json").read_text("utf-8")
