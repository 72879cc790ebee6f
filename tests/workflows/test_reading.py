"""What the commands show of their data, and runs that the first release began."""

import json
import textwrap
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import pytest

import bertsmith
from bertsmith.training.loop import Trainer
from support.commands import call, python
from support.reading import as_csv
from support.samples import SPECK, story, write
from support.tasks import QUICK

SENTENCES = "\n".join(story(4)).split("\n")
NUMBERED = [("text", "label"), *((text, int("owl" in text) + 2 * int("cat" in text)) for text in SENTENCES)]


def test_a_dry_run_needs_no_model_and_no_torch_and_writes_nothing(tmp_path):
    path = write(tmp_path / "a.csv", as_csv(NUMBERED))
    arguments = ["finetune", str(path), "--dry-run", "--labels", "other,owl,cat"]
    code = f"import sys\nfrom bertsmith.cli.main import main\nsys.argv[1:] = {arguments}\n"
    done = python(code + "try: main()\nfinally: print('torch' in sys.modules)")
    assert done.out.startswith("Task classify, on 32 rows.\n3 labels: cat, other, owl\n  'The cow")
    assert done.out.endswith("False\n")

    found = json.loads(call(*arguments, "--json", "-o", tmp_path / "out", "--model", "none").out)
    assert found == bertsmith.finetune(path, dry_run=True, labels=["other", "owl", "cat"])
    assert [example["text"] for example in found["examples"]] == SENTENCES[:5]
    assert list(tmp_path.iterdir()) == [path]
    assert "Missing option -o" in call("finetune", path).err


def test_a_run_shows_its_examples_and_its_model_remembers_the_names_of_numbers(trained, tmp_path, caplog):
    path = write(tmp_path / "a.csv", as_csv(NUMBERED))
    bertsmith.finetune(path, tmp_path / "out", model=trained, labels="other,owl,cat", steps=1, **QUICK)
    assert "Example: 'The owl hunts mice in the meadow.' -> owl" in caplog.text
    assert "The owl hunts mice in the meadow.&#39; -&gt; owl" in (tmp_path / "out" / "report.html").read_text(
        "utf-8"
    )
    report = bertsmith.load(tmp_path / "out").evaluate(path)
    assert report["labels"]["owl"]["support"] == sum("owl" in text for text in SENTENCES)


def begun_by_the_release(run, folder):
    """Stops `run` after its third step, having read as the release did, and stores the record as it did."""
    step = Trainer.step

    def stopping(trainer):
        if trainer.progress.steps == 3:
            raise KeyboardInterrupt
        step(trainer)

    def as_released(released, reading):
        return replace(reading, as_released=True)

    with (
        suppress(KeyboardInterrupt),
        patch.object(Trainer, "step", stopping),
        patch("bertsmith.workflows.pretrain.reading_for", as_released),
        patch("bertsmith.workflows.finetune.reading_for", as_released),
    ):
        run(folder)
    record = json.loads((folder / "bertsmith.json").read_text("utf-8"))
    del record["reading_version"]
    write(folder / "bertsmith.json", json.dumps(record))


def corpus_notes(caplog):
    found = [
        record.message for record in caplog.records if record.message.startswith(("The corpus has", "A sentence"))
    ]
    caplog.clear()
    return found


def test_a_released_run_resumes_on_its_unjoined_lines_and_its_own_split(tmp_path, caplog):
    documents = [textwrap.fill(text, 70) for text in story(20)] * 10
    corpus = write(tmp_path / "book.txt", "\n\n".join(documents))

    def run(folder):
        return bertsmith.pretrain(corpus, folder, steps=5, **SPECK)

    begun_by_the_release(run, tmp_path / "old")
    as_released = corpus_notes(caplog)
    run(tmp_path / "old")
    assert "Resuming after step 3" in caplog.text
    assert corpus_notes(caplog) == as_released

    run(tmp_path / "new")
    shown, size = corpus_notes(caplog)
    assert "200 documents, 1,600 sentences" in size and "1,600 sentences" not in as_released[1]
    assert shown.count("in the") == shown.count(".'") == 2


@pytest.mark.parametrize("mark", ["-", "-1"])
def test_a_released_run_resumes_on_the_rows_that_it_had(trained, tmp_path, caplog, mark):
    path = write(tmp_path / "a.csv", as_csv([*NUMBERED, *NUMBERED[1:], ("The hen.", mark)]))

    def run(folder):
        return bertsmith.finetune(path, folder, model=trained, steps=5, **QUICK)

    begun_by_the_release(run, tmp_path / "old")
    assert mark in run(tmp_path / "old").info()["labels"]
    assert "Resuming after step 3" in caplog.text
    assert mark not in run(tmp_path / "new").info()["labels"]
