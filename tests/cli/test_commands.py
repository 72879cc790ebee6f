import re
import shlex

import numpy as np
import pytest
import typer

import bertsmith
from bertsmith.cli.main import app
from support.commands import call, flags, python, spawn
from support.samples import SPECK, write


def test_from_a_vocabulary_to_a_scored_model(tmp_path, corpus_file):
    vocab, model = tmp_path / "vocab", tmp_path / "model"
    assert call("vocab", corpus_file, "-o", vocab, "--kind", "word", "--json").json["vocab_size"] == 34
    command = ["pretrain", corpus_file, "-o", model, "--vocab", vocab, "--steps", 3, *flags(SPECK)]
    run = call(*command, "--json").json
    assert run["steps"] == 3 and 600 < run["tokens"] <= 768 and run["train_seconds"] > 0
    assert {"mlm_loss", "mlm_accuracy", "nsp_accuracy"} <= set(run["metrics"])
    assert f"{run['metrics']['mlm_loss']:.4f}" in call(*command).out
    scored = call("evaluate", model, corpus_file, "--json").json
    assert (scored["task"], scored["rows"]) == ("fill", 240)
    info = call("info", model, "--json").json
    assert [info[key] for key in ("layers", "hidden", "heads", "vocab_size", "task")] == [1, 16, 2, 34, "fill"]


@pytest.mark.parametrize(
    ("preset", "parameters", "thumb"), [("base", 109_482_240, 108_375_552), ("large", 335_141_888, 333_244_416)]
)
def test_info_of_a_preset(preset, parameters, thumb):
    info = call("info", preset, "--json").json
    assert (info["parameters"], info["rule_of_thumb"]) == (parameters, thumb)
    assert f"{parameters:,}" in call("info", preset).out


def test_tokenize(trained):
    result = call("tokenize", trained, "The cat", "--pair", "milk", "--max-length", 7, "--json").json
    assert result["tokens"] == ["[CLS]", "the", "cat", "[SEP]", "milk", "[SEP]", "[PAD]"]
    assert result["segments"] == [0, 0, 0, 0, 1, 1, 0]
    assert result["offsets"][1:5] == [[0, 3], [4, 7], [0, 0], [0, 4]]


def test_predict_gives_a_line_for_each_line_of_a_file(tmp_path, trained):
    path = write(tmp_path / "in.txt", "The bee makes [MASK] in the barn.\n\nThe hen lays [MASK] in the barn.\n")
    results = call("predict", trained, "--input", path, "--json").lines
    assert [result["masks"] and result["masks"][0][0]["token"] for result in results] == ["honey", None, "eggs"]


def test_predict_shows_the_text_as_typed_but_no_escape_codes(trained):
    first, second = call("predict", trained, "The BEE makes [MASK] in the barn.\x1b").out.splitlines()
    assert first == "The BEE makes [MASK] in the barn. "
    assert second.split()[0] == "honey"


def test_a_pair_without_a_mask_is_judged(trained):
    assert call("predict", trained, "The cat.", "--pair", "The dog.", "--json").json["label"] in ("next", "random")


def test_embed_saves_what_it_prints(tmp_path, trained):
    printed = call("embed", trained, "the cat", "the dog", "-o", tmp_path / "out.npy", "--json").lines
    saved = np.load(tmp_path / "out.npy")
    np.testing.assert_array_equal(saved, [line["embedding"] for line in printed])
    np.testing.assert_array_equal(saved, bertsmith.load(trained).embed(["the cat", "the dog"]))


def test_the_demo_fills_masks_and_says_what_to_try(tmp_path):
    done = call("demo", "-o", tmp_path, "--time", "1s")
    assert done.code == 0
    assert done.out.count("%") >= 20
    (suggested,) = re.findall(r"bertsmith predict .*", done.out)
    assert shlex.split(suggested)[2] == str(tmp_path) and "'" not in suggested  # cmd knows no single quotes


def test_a_mistake_is_one_message_and_exit_code_2(tmp_path):
    done = spawn("pretrain", write(tmp_path / "empty.txt", ""), "-o", tmp_path / "model")
    assert (done.code, done.out) == (2, "")
    assert done.err.splitlines()[-1].startswith("Error: ") and "empty.txt" in done.err
    assert "Traceback" not in done.err


def imported_by(*arguments):
    done = spawn(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert done.code == 0, done.err
    modules = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert "typer" in modules
    return modules


def test_help_imports_neither_torch_nor_the_readers():
    assert imported_by("pretrain", "--help").isdisjoint({"torch", "numpy", "bertsmith.data"})


def test_embedding_a_typed_text_imports_only_what_it_uses(trained):
    slow = {"huggingface_hub", "joblib", "rich.console", "scipy", "sklearn", "sympy", "torch._dynamo"}
    ours = {"bertsmith.data", "bertsmith.report", "bertsmith.training.loop"}
    assert imported_by("embed", trained, "The owl.").isdisjoint(slow | ours)


def test_the_library_changes_no_global_state():
    code = """
import json, logging, os, signal, torch
def state():
    of_torch = torch.get_num_threads(), torch.initial_seed()
    return dict(os.environ), of_torch, signal.getsignal(15), logging.root.handlers[:]
before = state()
from bertsmith import *
print(json.dumps(state() == before))
"""
    assert python(code).json is True


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_each_commands_help_has_an_example(command):
    done = call(command, "--help")
    assert done.code == 0 and f"Example: bertsmith {command}" in done.out


def test_chinese_arguments_in_an_ascii_locale(tmp_path, trained):
    table, output = write(tmp_path / "表.csv", "文本,备注\nThe owl.,The cat.\n"), tmp_path / "结果.parquet"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = spawn("predict", trained, "--input", table, "--text-column", "文本", "-o", output, **locale)
    assert done.code == 0 and str(output) in done.err


def test_the_advice_for_a_file_name_can_be_typed(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "my texts.txt", "The [MASK] drinks milk.")
    assert '--input "my texts.txt"' in call("predict", trained, "my texts.txt").err
