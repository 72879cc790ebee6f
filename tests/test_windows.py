"""What Windows does differently: open files, consoles and code pages. Most of these run on every system."""

import json
import subprocess
import sys

import pytest

import bertsmith
from bertsmith import InputError
from bertsmith.files import atomic
from support.commands import flags, spawn
from support.outside import needs_windows
from support.samples import SPECK, story, write

CHINESE = "这家的汤很好吃"


def train(folder, **options):
    return bertsmith.pretrain(texts=story(4), output=folder, overwrite=True, **SPECK | options)


def test_commands_take_chinese_paths(tmp_path):
    folder = tmp_path / "我的 文档"
    corpus = write(folder / "语料.txt", "\n".join(f"第{number}天。{CHINESE}。" for number in range(50)))
    cache = {"BERTSMITH_CACHE": str(folder / "缓存")}
    assert spawn("pretrain", corpus, "-o", folder / "模型", "--steps", 2, *flags(SPECK), "--json", **cache).json
    assert spawn("embed", folder / "模型", "--input", corpus, "-o", folder / "向量.npy", **cache).code == 0
    assert (folder / "向量.npy").stat().st_size > 50 * SPECK["hidden"] * 4


def test_a_model_that_is_loaded_can_be_replaced(tmp_path):
    loaded = train(tmp_path, steps=1)
    before = loaded.embed("The cat drinks milk.")
    assert train(tmp_path, steps=2).run["steps"] == 2
    assert (loaded.embed("The cat drinks milk.") == before).all()


def test_a_save_waits_for_a_program_that_reads_the_folder_briefly(tmp_path, monkeypatch):
    train(tmp_path, steps=1)
    monkeypatch.setattr(atomic, "_SECONDS_FOR_A_READER", 600)
    with (tmp_path / "model.safetensors").open("rb") as scanner:
        monkeypatch.setattr(atomic.time, "sleep", lambda _: scanner.close())
        assert train(tmp_path, steps=2).run["steps"] == 2


@needs_windows
def test_a_file_that_stays_open_is_named_as_the_cause_and_the_save_is_kept(tmp_path, monkeypatch):
    train(tmp_path, steps=1)
    monkeypatch.setattr(atomic, "_SECONDS_FOR_A_READER", 0)
    with (tmp_path / "model.safetensors").open("rb"), pytest.raises(InputError, match="Close any program"):
        train(tmp_path, steps=2)
    assert bertsmith.load(tmp_path).run["steps"] == 2


IN_CODE_PAGE_936 = """
import ctypes
from bertsmith.cli.main import main
assert ctypes.windll.kernel32.SetConsoleOutputCP(936)
main()
"""


def run_in_console(*arguments, python=(), stdout=subprocess.PIPE):
    command = [sys.executable, *python, "-c", IN_CODE_PAGE_936, *map(str, arguments)]
    hidden_console = subprocess.CREATE_NO_WINDOW
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, creationflags=hidden_console)


@needs_windows
def test_a_pipe_gets_the_code_page_of_its_console_and_a_file_gets_utf_8(tmp_path):
    bertsmith.train_vocab(texts=[CHINESE], output=tmp_path / "vocab")
    tokenize = ("tokenize", tmp_path / "vocab", CHINESE)
    assert "汤" in run_in_console(*tokenize).stdout.decode("gbk")
    assert "汤" in json.loads(run_in_console(*tokenize, "--json").stdout.decode("ascii"))["tokens"]
    assert "没有" in run_in_console("tokenize", tmp_path / "没有", CHINESE).stderr.decode("gbk")
    assert "汤" in run_in_console(*tokenize, python=["-X", "utf8"]).stdout.decode("utf-8")
    with (tmp_path / "out.txt").open("wb") as file:
        run_in_console(*tokenize, stdout=file)
    assert "汤" in (tmp_path / "out.txt").read_text("utf-8")
