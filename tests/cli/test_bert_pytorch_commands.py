import argparse
import json
import shlex

import pytest
import torch
import transformers

from bertsmith import Tokenizer
from bertsmith.cli import bert_pytorch as bert_pytorch_commands
from support.commands import call
from support.outside import package
from support.samples import write

CORPUS = "Welcome to the \t the jungle\nI can stay \t here all night\n"
REQUIRED = ("-c", "c", "-v", "v", "-o", "o")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data" / "corpus.small", CORPUS)


def printed(caplog):
    """The arguments of the last native command."""
    line = [message for message in caplog.messages if message.startswith("Running: bertsmith ")][-1]
    return shlex.split(line)[2:]


def translated(caplog, *flags):
    # The files are missing, so the native command stops at once.
    call("bert", *REQUIRED, *flags)
    return " ".join(printed(caplog))


def their_parser(monkeypatch, command):
    def interrupt(parser):
        raise StopIteration(parser)

    with monkeypatch.context() as patch, pytest.raises(StopIteration) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_args", interrupt)
        command()
    return stopped.value.value


def test_the_commands_of_its_readme_give_a_standard_folder(tmp_path):
    assert call(*["bert-vocab", "-c", "data/corpus.small", "-o", "data/vocab.small"]).code == 0
    assert call(*["bert", "-c", "data/corpus.small", "-v", "data/vocab.small", "-o", "output/bert.model"]).code == 0
    network, loading = transformers.BertForPreTraining.from_pretrained(
        "output/bert.model", output_loading_info=True
    )
    config, record = network.config, json.loads((tmp_path / "output/bert.model/bertsmith.json").read_text("utf-8"))
    assert not loading["missing_keys"]
    assert (config.num_hidden_layers, config.hidden_size, config.num_attention_heads) == (8, 256, 8)
    assert (record["run"]["epochs"], record["settings"]["max_length"]) == (10, 20)
    assert record["trained_heads"] == ["masked_word", "next_sentence"]
    theirs = package("bert_pytorch.dataset").WordVocab(CORPUS.splitlines())
    assert transformers.AutoTokenizer.from_pretrained("output/bert.model").get_vocab() == theirs.stoi


def test_the_printed_command_trains_the_same_model(tmp_path, caplog):
    # A first line that would pass for a header, and a name that needs quotes.
    corpus = write(tmp_path / "it's a $file.csv", f"question\tanswer\n{CORPUS}")
    package("bert_pytorch.dataset").WordVocab(CORPUS.splitlines()).save_vocab("vocab.small")
    write(tmp_path / "data/other.small", "Welcome to the night\tI can stay\n")
    flags = "-v vocab.small -o first -hs 16 -l 1 -a 2 -s 12 -b 2 -e 3 --lr 0.01 -t data/other.small --json"
    assert call("bert", "-c", corpus.name, *flags.split()).json["epochs"] == 3
    assert "The corpus has 3 documents" in caplog.text
    assert call(*("second" if part == "first" else part for part in printed(caplog))).code == 0
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second"))
    assert first == second


@pytest.mark.parametrize(
    "flags", ["-s 3 -e gbk", "-m 2 -e gbk", "--vocab_size=4 --min_freq 0 --encoding gbk", "--vocab 100 --enc gbk"]
)
def test_bert_vocab_gives_the_ids_of_the_original(tmp_path, monkeypatch, flags):
    write(tmp_path / "c", f"{CORPUS}我们 喜欢 \t 我们 Night, night\n".encode("gbk"))
    module = package("bert_pytorch.dataset.vocab")
    monkeypatch.setattr("sys.argv", ["bert-vocab", "-c", "c", "-o", "theirs", *flags.split()])
    module.build()
    assert call("bert-vocab", "--corpus_path", "c", "--output_path", "ours", *flags.split()).code == 0
    assert Tokenizer.load("ours").vocab == module.WordVocab.load_vocab("theirs").stoi


def test_every_flag_of_the_original_is_used_or_said_to_be_ignored(monkeypatch, caplog):
    actions = their_parser(monkeypatch, package("bert_pytorch.__main__").train)._actions[1:]
    usual = translated(caplog)
    assert len(actions) == 20 and "Ignored" not in caplog.text
    for action in actions:
        for flag in action.option_strings:
            caplog.clear()
            command = translated(caplog, flag, "false" if action.type is bool else "7")
            assert command != usual or f"Ignored {action.option_strings[-1]}:" in caplog.text, flag
            assert command.endswith("--no-header"), flag


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-hs 64 -l 2 -a 4 -s 30 -e 5", "--layers 2 --hidden 64 --heads 4 --max-length 30 --epochs 5"),
        ("-b 32", "--layers 8 --hidden 256 --heads 8 --max-length 20 --epochs 10 --batch-tokens 640"),
        ("--preset tiny --time=1m -s 9 -b 2 --with_cuda False", "--max-length 9 --batch-tokens 18 --device cpu"),
    ],
)
def test_flags_become_options(caplog, flags, expected):
    assert translated(caplog, *flags.split()).startswith(f"pretrain c -o o --vocab v {expected} --format pairs")


@pytest.mark.parametrize(
    ("has_cuda", "flags", "device", "said"),
    [
        (True, "--cuda_devices 1", "cuda:1", None),
        (True, "--cuda_devices 2 3 -e 1", "cuda:2", "torchrun"),
        (True, "--cuda_devices 1 --with_cuda false", "cpu", "--with_cuda is false"),
        (False, "--cuda_devices 0 1 --with_cuda True", None, "there is no CUDA device"),
    ],
)
def test_devices(monkeypatch, caplog, has_cuda, flags, device, said):
    options = {}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(bert_pytorch_commands, "_run", lambda *arguments: options.update(arguments[3]))
    call("bert", *REQUIRED, *flags.split())
    assert options["--device"] == device
    assert said in caplog.text if said else not caplog.text


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-c", "c"], "required: -v/--vocab_path, -o/--output_path"),
        ([*REQUIRED, "-b", "0"], "-b/--batch_size: give a whole number from 1"),
        ([*REQUIRED, "--with_cuda", "maybe"], "give true or false"),
        ([*REQUIRED, "--no_such_flag"], "No such option"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, complaint):
    done = call("bert", *flags)
    assert done.code == 2 and complaint in done.err


@pytest.mark.parametrize("line", [r"Welcome to the \t the jungle\n", "Welcome to the jungle"])
def test_a_corpus_without_tabs_is_refused(tmp_path, line):
    write(tmp_path / "c", f"{line}\n")
    call("bert-vocab", "-c", "c", "-o", "v")
    done = call("bert", *REQUIRED)
    assert done.code == 2 and "line 1" in done.err and "tab" in done.err


@pytest.mark.parametrize("command", ["bert", "bert-vocab"])
def test_help(command):
    done = call(command, "-h")
    assert done.code == 0 and "--output_path" in done.out
