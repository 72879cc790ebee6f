"""Dry runs, and the examples that a run shows."""

import json

import bertsmith
from support.commands import call, python
from support.reading import as_csv
from support.samples import story, write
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
    assert "-o" in call("finetune", path).err


def test_a_run_shows_its_examples_and_its_model_remembers_the_names_of_numbers(trained, tmp_path, caplog):
    path = write(tmp_path / "a.csv", as_csv(NUMBERED))
    bertsmith.finetune(path, tmp_path / "out", model=trained, labels="other,owl,cat", steps=1, **QUICK)
    assert "Example: 'The owl hunts mice in the meadow.' -> owl" in caplog.text
    new = write(tmp_path / "b.csv", as_csv([("text", "label"), ("An owl.", 1), ("The owl.", 1), ("A cat.", 2)]))
    assert bertsmith.load(tmp_path / "out").evaluate(new)["labels"]["owl"]["support"] == 2
