import ast
import inspect
import logging
import re
from pathlib import Path

import pytest

import bertsmith
from bertsmith import InputError, keywords
from support.commands import call, python, spawn
from support.samples import SPECK, story, write


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ("Pass --overwrite, or give -o another.", "Pass overwrite=True, or give output= another."),
        ("Try a lower --lr, or --precision fp32.", 'Try a lower lr=, or precision="fp32".'),
        ("--task must be one of tag.", "task= must be one of tag."),
        ("(if it's data, pass --no-header)", "(if it's data, pass header=False)"),
        ("Run `bertsmith pretrain --model`.", "Run `bertsmith pretrain --model`."),
        ("No column ' --task' in a--task.csv.", "No column ' --task' in a--task.csv."),
    ],
)
def test_python_gets_keywords(written, in_python):
    assert str(InputError(written)) == in_python


def test_one_mistake_is_named_in_each_callers_terms(tmp_path):
    with pytest.raises(InputError, match=r"^Give only one of time=, tokens=, steps= and epochs=\.$"):
        bertsmith.pretrain("any", tmp_path, steps=1, epochs=1)
    done = call("pretrain", "any", "-o", tmp_path, "--steps", 1, "--epochs", 1)
    assert done.err == "Error: Give only one of --time, --tokens, --steps and --epochs.\n"


def test_every_flag_in_a_message_has_a_keyword_that_exists():
    package = Path(bertsmith.__file__).parent
    strings = [
        node.value
        for path in package.rglob("*.py")
        if path.parent.name not in ("cli", "serve")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    unquoted = re.sub("`.*?`", "", "\n".join(map(keywords.with_keywords, strings)))
    assert set(re.findall(r"(?<!\S)--[a-z-]{2,}", unquoted)) <= {"--input"}  # which Python has no form of
    functions = (
        bertsmith.Model.embed,
        bertsmith.Model.predict,
        bertsmith.Model.search,
        bertsmith.pretrain,
        bertsmith.finetune,
        bertsmith.train_vocab,
    )
    parameters = {name for function in functions for name in inspect.signature(function).parameters}
    assert {spelled.partition("=")[0] for spelled in keywords._KEYWORDS.values() if "=" in spelled} <= parameters


def test_progress_logs_at_info_and_what_was_skipped_at_warning(tmp_path, caplog):
    bertsmith.pretrain(texts=[*story(3), ""], output=tmp_path, steps=1, **SPECK)
    levels = {record.message.split()[0]: record.levelno for record in caplog.records}
    assert (levels["Training"], levels["Skipped"]) == (logging.INFO, logging.WARNING)


def test_a_program_with_no_logging_sees_warnings_and_the_command_line_sees_all(tmp_path):
    corpus = write(tmp_path / "corpus.jsonl", '{"text": "The owl hunts."}\n{"text": ""}\n')
    quiet = python("import bertsmith, sys; bertsmith.train_vocab(sys.argv[1])", corpus).err
    assert "Skipped" in quiet and "Learning" not in quiet
    loud = spawn("vocab", corpus, "-o", tmp_path / "vocab").err
    assert loud.count("Skipped") == loud.count("Learning") == 1
