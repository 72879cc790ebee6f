import errno
import gzip
import os
import stat
import subprocess
import threading
from collections import Counter
from pathlib import Path

import pytest

import bertsmith
from bertsmith import InputError
from bertsmith.data.texts import Source, read_inputs
from bertsmith.files.atomic import OutputFile
from bertsmith.options import ReadOptions
from support.commands import COMMAND, call, python
from support.outside import needs_posix_files, needs_resource
from support.samples import SPECK, story, write


def save(path, content=b"new"):
    with OutputFile.checked(path).writing() as draft:
        draft.write(content)


def test_a_read_only_file_is_refused_even_to_root(tmp_path):
    path = write(tmp_path / "train.csv", "mine")
    path.chmod(0o400)
    with pytest.raises(InputError, match="read-only"):
        save(path)
    assert path.read_text() == "mine"


@pytest.mark.parametrize("name", ["config.json", "bertsmith.json", "vocab.txt", "1_Pooling/config.json"])
def test_a_models_own_file_is_refused(tuned, name):
    before = (tuned("similarity") / name).read_bytes()
    done = call("predict", tuned("classify"), "hello", "-o", tuned("similarity") / name)
    assert done.code == 2 and "a model's own" in done.err
    assert (tuned("similarity") / name).read_bytes() == before


def test_a_model_files_name_is_allowed_outside_a_model_folder(tmp_path):
    save(write(tmp_path / "config.json", "old"))
    assert (tmp_path / "config.json").read_text() == "new"


@needs_posix_files
def test_a_link_stays_and_its_file_keeps_its_mode(tmp_path, caplog):
    target = write(tmp_path / "elsewhere" / "a.csv", "old")
    target.chmod(0o640)
    (tmp_path / "link.csv").symlink_to(target)
    save(tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", 0o640)
    assert "Replaced the earlier" in caplog.text


@needs_posix_files
def test_a_pipe_is_written_into(tmp_path, caplog):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=save, args=[pipe], daemon=True)
    writer.start()
    assert pipe.read_bytes() == b"new"
    writer.join()
    assert pipe.is_fifo() and not caplog.text


@needs_posix_files
def test_a_link_to_an_open_stream_does_not_replace_the_file_behind_it(tmp_path):
    log = write(tmp_path / "log", "earlier\n")
    with log.open("a") as stream:
        (tmp_path / "out.csv").symlink_to(f"/dev/fd/{stream.fileno()}")
        with OutputFile.checked(tmp_path / "out.csv").writing() as draft:
            draft.write(b"answers\n")
        stream.write("later\n")
    assert log.read_text() == "earlier\nanswers\nlater\n"


@needs_posix_files
def test_a_link_to_itself_is_refused(tmp_path):
    (tmp_path / "out.csv").symlink_to("out.csv")
    with pytest.raises(InputError, match="in a circle"):
        OutputFile.checked(tmp_path / "out.csv")


def test_writing_leaves_no_temporary_file_and_removes_an_earlier_one(tmp_path):
    write(tmp_path / ".a.csv.123.partial", "left by a killed process")
    with OutputFile.checked(tmp_path / "a.csv").writing() as draft:
        draft.write(b"new")
        assert os.name == "nt" or os.listdir(tmp_path) == [".a.csv.123.partial"]  # noqa: PTH208
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_a_result_is_kept_under_another_name_if_excel_has_opened_the_file(tmp_path, monkeypatch):
    path, move = write(tmp_path / "a.xlsx", "old"), Path.replace

    def refusing(source, target):
        if target.name == path.name:
            raise PermissionError(errno.EACCES, "Access is denied")
        return move(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    with pytest.raises(InputError, match=r"a \(2\)\.xlsx"):
        save(path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.xlsx": "old", "a (2).xlsx": "new"}


FULL_DISK = """
import json, resource, signal, sys
from bertsmith.cli.main import run
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
model, source, *outputs = sys.argv[1:]
for output in outputs:
    try:
        run(["embed" if output.endswith("npy") else "predict", model, "--input", source, "-o", output])
    except SystemExit as end:
        print(end.code)
"""


@needs_resource
def test_a_full_disk_names_the_file_and_leaves_the_old_one(tuned, tmp_path):
    source = write(tmp_path / "in.txt", "The owl hunts mice.\n" * 30)
    outputs = [write(tmp_path / f"out.{suffix}", "old") for suffix in ("csv", "jsonl", "xlsx", "parquet", "npy")]
    done = python(FULL_DISK, tuned("classify"), source, *outputs, PYTHONDONTWRITEBYTECODE="1")
    assert done.lines == [2] * len(outputs) and "Traceback" not in done.err
    for output in outputs:
        assert f"Cannot write {output}: File too large" in done.err
        assert output.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 1 + len(outputs)


def test_the_file_is_written_even_if_stdout_is_closed_early(tuned, tmp_path):
    source, output = write(tmp_path / "in.txt", "The owl hunts mice.\n" * 3000), tmp_path / "out.jsonl.gz"
    command = [*COMMAND, "predict", tuned("classify"), "--input", source, "-o", output, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0
    assert gzip.decompress(output.read_bytes()).count(b"predicted_label") == 3000


def test_an_input_that_is_shortened_while_it_is_read_is_noticed(tmp_path):
    path = write(tmp_path / "in.txt", "The owl hunts mice.\n" * 3000)
    rows = read_inputs(path, ReadOptions()).rows(Counter())
    next(rows)
    os.truncate(path, 20_000)
    with pytest.raises(InputError, match=r"in\.txt changed while"):
        list(rows)


def test_a_corpus_that_changes_after_hashing_is_not_cached(tmp_path, cache, monkeypatch):
    def size():
        return bertsmith.pretrain(path, prepare_only=True, **SPECK)["documents"]

    def edited_first(source, skipped, read=Source.passages):
        write(path, "\n\n".join(story(2)))
        return read(source, skipped)

    path = write(tmp_path / "corpus.txt", "\n\n".join(story(5)))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while"):
        patch.setattr(Source, "passages", edited_first)
        size()
    write(path, "\n\n".join(story(5)))
    assert size() == 5


def test_wildcards_in_a_path_are_expanded_where_the_shell_has_not(tmp_path):
    for number, text in enumerate(story(3)):
        write(tmp_path / f"{number}.txt", text)
    assert bertsmith.pretrain(tmp_path / "*.txt", prepare_only=True, **SPECK)["documents"] == 3


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "merges.txt", "added_tokens.json", "pytorch_model.bin", "model-1-of-2.safetensors"]
)
def test_every_file_that_a_model_may_have_is_protected(tmp_path, name):
    write(tmp_path / "bertsmith.json", "{}")
    with pytest.raises(InputError, match="a model's own"):
        save(tmp_path / name)


def test_a_dash_is_stdout_for_a_table_and_is_refused_for_anything_else(
    trained, tmp_path, monkeypatch, capsysbinary
):
    monkeypatch.chdir(tmp_path)
    save("-", "text\t鸟\n".encode())
    assert capsysbinary.readouterr().out == "text\t鸟\n".encode()
    for command in (["embed", trained, "owl"], ["explain", trained, "owl"], ["export", trained]):
        done = call(*command, "-o", "-")
        assert done.code == 2 and "stdout" in done.err
    assert list(tmp_path.iterdir()) == []
