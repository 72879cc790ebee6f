import logging

import pytest

import bertsmith
from bertsmith import InputError
from support.commands import call, flags, python, spawn
from support.samples import SPECK, story, write


@pytest.mark.parametrize(
    "mistake", [{"steps": 1, "epochs": 1}, {"format": "docx"}, {"max_length": 1}, {"lr": 7}, {"recipe": "slow"}]
)
def test_a_message_names_an_option_as_the_caller_types_it(tmp_path, corpus_file, mistake):
    with pytest.raises(InputError) as in_python:
        bertsmith.pretrain(corpus_file, tmp_path, **mistake)
    in_a_shell = call("pretrain", corpus_file, "-o", tmp_path, *flags(mistake)).err
    for name, flag in zip(mistake, flags(mistake)[::2], strict=True):
        assert f"{name}=" in str(in_python.value) and flag not in str(in_python.value)
        assert flag in in_a_shell and f"{name}=" not in in_a_shell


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
