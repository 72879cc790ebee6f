import errno
import os
import shutil

import pytest
import transformers

import bertsmith
from bertsmith import InputError
from bertsmith.checkpoint.output import claim_output
from support.samples import SPECK, story, write


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def train(output, **options):
    return bertsmith.pretrain(texts=story(3), output=output, steps=1, **SPECK | options)


def test_an_unwritable_output_fails_before_any_work(tmp_path, caplog):
    with pytest.raises(InputError, match="Cannot write to"):
        train(write(tmp_path / "file", "") / "model")
    assert not caplog.text


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_holds_something_else_is_never_touched(tmp_path, overwrite):
    write(tmp_path / "README.md", "my thesis")
    with pytest.raises(InputError, match="files that bertsmith did not write"):
        train(tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == {"README.md": b"my thesis"}


def test_a_refused_command_leaves_no_folder_behind(tmp_path):
    with pytest.raises(InputError, match="no file or folder"):
        bertsmith.pretrain(tmp_path / "missing.txt", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_a_second_run_on_one_folder_is_refused(tmp_path):
    with claim_output(tmp_path), pytest.raises(InputError, match="Another run"):
        train(tmp_path)


def test_a_full_disk_leaves_the_earlier_model_whole(trained, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = shutil.copytree(trained, tmp_path / "model")
    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(InputError, match="No space left"):
        train(folder, overwrite=True)
    assert contents(folder) == contents(trained)


def test_the_tokenizer_files_of_a_replaced_model_go_with_it(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    write(folder / "special_tokens_map.json", '{"mask_token": "<mask>"}')
    write(folder / "added_tokens.json", '{"<mask>": 9999}')
    write(folder / "notes.txt", "mine")
    model = train(folder, overwrite=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.mask_token, len(tokenizer)) == ("[MASK]", len(model.tokenizer))
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_classifier_that_replaces_a_sentence_encoder_is_as_in_a_new_folder(tuned, tmp_path):
    folder = shutil.copytree(tuned("similarity"), tmp_path / "model")
    (folder / "bertsmith.json").unlink()
    rows = [("a good one", "yes"), ("a bad one", "no")]
    bertsmith.finetune(rows, tmp_path / "new", model=folder, steps=1)
    bertsmith.finetune(rows, folder, model=folder, steps=1, overwrite=True)
    assert contents(folder).keys() == contents(tmp_path / "new").keys()


def test_a_vocabulary_never_replaces_a_models(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    with pytest.raises(InputError, match="holds a model"):
        bertsmith.train_vocab(texts=["other words"], output=folder)
    assert contents(folder) == contents(trained)


def test_a_model_may_be_trained_into_its_vocabularys_folder(tmp_path):
    vocabulary = bertsmith.train_vocab(texts=story(3), output=tmp_path, kind="char").vocab
    assert train(tmp_path, vocab=tmp_path).tokenizer.vocab == vocabulary
