import json

import pytest

from support.commands import call, flags
from support.samples import write
from support.tasks import QUICK, TASKS, as_input, rows_for


def test_from_a_table_to_answers_with_the_columns_remembered(trained, tmp_path):
    lines = "".join(
        f"{n},Seen on a walk at dusk,{row['text']},{row['label']},x{n % 2}\n"
        for n, row in enumerate(rows_for("classify", 200))
    )
    table, out = write(tmp_path / "a.csv", "n,text,report,kind,batch\n" + lines), tmp_path / "out"
    columns = ["--text-column", "report", "--label-column", "kind"]
    command = ["finetune", table, "-o", out, "--model", trained, "--epochs", 3, *columns, *flags(QUICK)]
    assert {"steps", "tokens", "train_seconds", "metrics"} <= call(*command, "--json").json.keys()
    assert "Kept epoch" in call(*command).out
    metrics = call("evaluate", out, table, "--json").json["metrics"]
    assert metrics == {"accuracy": 1, "macro_f1": 1, "matthews": 1, "ece": pytest.approx(0, abs=0.05)}
    assert all(
        part in call("evaluate", out, table).out for part in ("baseline (always beast)", "recall", "Confusion")
    )
    predicted = [line["label"] for line in call("predict", out, "--input", table, "--json").lines]
    assert predicted == [row["label"] for row in rows_for("classify", 200)]
    assert "Labels: beast, 鸟" in call("info", out).out


KEYS = {
    "classify": {"label", "score", "scores"},
    "multilabel": {"labels", "scores"},
    "regress": {"value"},
    "tag": {"entities"},
    "qa": {"answer", "start", "end", "score"},
    "choice": {"choice", "scores"},
    "similarity": {"similarity"},
}


@pytest.mark.parametrize("task", TASKS)
def test_a_typed_input_and_a_files_row_agree(tuned, tmp_path, task):
    rows = rows_for(task, 5, seed=2)
    given, path = as_input(rows[0]), write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    typed = [given["text"], *["--pair", given.get("pair")] * ("pair" in given), "--precision", "fp32"]
    typed += [part for ending in given.get("choices", []) for part in ("--choice", ending)]
    result = call("predict", tuned(task), *typed, "--json").json
    first, *_ = call("predict", tuned(task), "--input", path, "--json", "--precision", "fp32").lines
    assert result.keys() == KEYS[task]
    rounded = [
        json.loads(json.dumps(one), parse_float=lambda n: float(f"{float(n):.2g}")) for one in (result, first)
    ]
    assert rounded[0] == rounded[1]
    assert call("predict", tuned(task), *typed).out.count("\n  ") >= 1
    assert "on 5 rows" in call("evaluate", tuned(task), path).out


def test_an_id_is_not_taken_for_the_text_that_stood_in_its_column(trained, tmp_path, caplog):
    rows = rows_for("classify", 20)
    table = write(tmp_path / "a.tsv", "".join(f"{row['text']}\t{row['label']}\n" for row in rows))
    assert call("finetune", table, "-o", tmp_path / "out", "--model", trained, "--steps", 1).code == 0
    new = write(tmp_path / "new.tsv", "".join(f"{1000 + n}\t{row['text']}\n" for n, row in enumerate(rows)))
    assert rows[0]["text"] in call("predict", tmp_path / "out", "--input", new).out


@pytest.mark.parametrize(
    ("name", "content"), [("a.conll", "The\nowl\n"), ("a.jsonl", '{"tokens": ["The", "owl"]}')]
)
def test_a_tagger_reads_words_without_tags(tuned, tmp_path, name, content):
    assert call("predict", tuned("tag"), "--input", write(tmp_path / name, content)).out.startswith("The owl\n")
