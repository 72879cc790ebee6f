import json
import re
import shlex

import pytest

import bertsmith
from bertsmith.cli.reports import print_report
from bertsmith.report.verdict import SavedModel, of_evaluation, of_finetuned, of_pretrained, of_unscored
from support.commands import call
from support.samples import story, write
from support.tasks import rows_for

BEST_METRIC = "macro_f1"


def run_with(macro_f1=0.8, **others):
    return {
        "task": "classify",
        "rows": 400,
        "epochs": 3,
        "best_epoch": 3,
        "metrics": {"accuracy": 0.907, "macro_f1": macro_f1},
        "intervals": {"accuracy": [0.88, 0.93], "macro_f1": [macro_f1 - 0.04, macro_f1 + 0.04]},
        "baseline": {"name": "always yes", "metrics": {"accuracy": 0.6, "macro_f1": 0.41}},
        **others,
    }


def by_label(**hits_and_support):
    return {label: {"recall": hits / max(1, of), "support": of} for label, (hits, of) in hits_and_support.items()}


@pytest.mark.parametrize(
    ("macro_f1", "relation"),
    [(0.767, "clearly worse than"), (0.83, "within the noise of"), (0.91, "clearly better than")],
)
def test_tf_idf_is_beaten_only_beyond_the_interval_and_the_trivial_baseline_earns_no_praise(macro_f1, relation):
    verdict = of_evaluation(run_with(macro_f1, lexical={"macro_f1": 0.86}), BEST_METRIC)
    assert verdict.startswith(f"On 400 rows, its macro F1 is {macro_f1:.3f}")
    assert verdict.endswith(f": {relation} TF-IDF (0.860).")


def test_the_verdict_is_on_the_tasks_own_metric_even_if_no_baseline_has_it():
    report = run_with(metrics={"macro_f1": 0.8, "rmse": 0.25})
    assert "0.250" in of_evaluation(report, "rmse") and "0.800" not in of_evaluation(report, "rmse")
    assert "macro F1 is 0.800" in of_evaluation(run_with(), "accuracy")


def test_the_trivial_baseline_is_the_rival_where_it_is_the_better_one():
    report = {"task": "regress", "rows": 50, "metrics": {"rmse": 2.0}, "intervals": {"rmse": [1.5, 2.5]}}
    report |= {"baseline": {"name": "always 7", "metrics": {"rmse": 4.0}}, "lexical": {"rmse": 5.0}}
    assert 'clearly better than the baseline "always 7" (4.000)' in of_evaluation(report, "rmse")


@pytest.mark.parametrize(("task", "chance"), [("classify", 0.5), ("multilabel", 0.667)])
def test_a_coin_is_not_praised_for_beating_a_constant(task, chance):
    report = run_with(chance, task=task, labels=by_label(heads=(100, 200), tails=(100, 200)))
    assert f"within the noise of guessing ({chance:.3f})" in of_evaluation(report, BEST_METRIC)


def test_a_tagger_is_compared_with_a_look_up():
    report = {"task": "tag", "rows": 50, "metrics": {"f1": 0.022}, "intervals": {"f1": [0.01, 0.04]}}
    report |= {"baseline": {"name": "no entities", "metrics": {"f1": 0}}, "lexical": {"f1": 0.5}}
    verdict = of_evaluation(report | {"labels": by_label(PER=(9, 10))}, "f1", ["PER", "LOC"])
    assert "clearly worse than a look-up" in verdict and verdict.endswith('no scored row has: "LOC".')


def test_labels_that_failed_or_were_never_measured_are_named():
    labels = by_label(yes=(360, 370), rare=(0, 9), poor=(2, 21), guessed=(0, 0))
    verdict = of_finetuned(run_with(labels=labels), BEST_METRIC, [*labels, "absent"])
    assert 'It fails on 2 labels: "poor" (finds 2 of 21), "rare" (finds 0 of 9).' in verdict
    assert 'no scored row has: "guessed", "absent".' in verdict and "0.907" not in verdict
    many = of_evaluation(run_with(labels=by_label(yes=(1, 1))), BEST_METRIC, list(map(str, range(100))))
    assert many.endswith('"4" and 95 more.')


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"distinct_rows": 12}, "On 400 rows (12 distinct), its"),
        ({"distinct_rows": 400, "folds": 3}, "On 400 rows, by cross-validation, its"),
        ({"seen_rows": 25}, "leaves out 25 rows that the model trained on"),
        ({"seen_rows": None}, "unknown whether the model trained on"),
        ({"lexical": {"macro_f1": 0.5}, "lexical_folds": 5}, "TF-IDF cross-validated on these rows"),
        ({"scored_against": "teacher"}, "with its teacher's predictions as the truth"),
        ({"epochs": 0.16}, "before one pass over the rows, at epoch 0.16"),
    ],
)
def test_it_says_what_the_score_is_of(keys, words):
    assert words in of_finetuned(run_with(**keys), BEST_METRIC, ())
    assert words not in of_finetuned(run_with(seen_rows=0), BEST_METRIC, ())


def test_the_saved_model_is_named_and_not_compared_with_itself():
    run = run_with(probe={"macro_f1": 0.111}, metrics_before={"macro_f1": 0.222})
    trained, probe, start = (of_finetuned(run, BEST_METRIC, (), saved) for saved in SavedModel)
    assert "0.111" in trained and "0.222" in trained
    assert "is the probe" in probe and "0.111" not in probe
    assert "are the starting model's" in start and "0.222" not in start


def test_a_run_with_no_score_says_why(capsys):
    run = {"task": "classify", "rows": 0, "metrics": {}}
    run["verdict"] = of_unscored("No row could be held out.")
    print_report(run, "")
    assert capsys.readouterr().out.strip().startswith("No row could be held out. This model has no score.")
    assert of_pretrained(run, "The text is too short.").startswith(
        "The text is too short. This model has no score."
    )


def test_the_terminal_shows_tf_idf_beside_the_model(capsys):
    print_report(run_with(lexical={"accuracy": 0.85, "macro_f1": 0.84}), "")
    header, accuracy, *_ = (line.split() for line in capsys.readouterr().out.strip().splitlines())
    assert header[:4] == ["model", "95%", "interval", "TF-IDF"]
    assert accuracy == ["accuracy", "0.9070", "0.8800", "to", "0.9300", "0.8500", "0.6000"]


@pytest.mark.parametrize(
    ("option", "budget"), [("--steps", 60), ("--time", 0.05), ("--tokens", 9000), ("--epochs", 0.2)]
)
def test_each_suggested_command_runs(trained, tmp_path, option, budget):
    def table(name, rows):
        return write(tmp_path / name, "".join(json.dumps(row) + "\n" for row in rows))

    files = {
        "LABELLED_FILE": table("train.jsonl", rows_for("classify", 40)),
        "TEST_FILE": table("test.jsonl", rows_for("classify", 20, seed=2)),
        "NEW_MODEL": tmp_path / "new",
    }

    def follow(verdict, model):
        (command,) = re.findall(r"`bertsmith (.*?)`", verdict)
        return call(*((files | {"MODEL": model}).get(word, word) for word in shlex.split(command)), "--json").json

    tuning = ["finetune", files["LABELLED_FILE"], "--model", trained, "-o", tmp_path / "tuned", "--json"]
    verdict = call(*tuning, option, budget).json["verdict"]
    assert follow(verdict, tmp_path / "tuned")["metrics"] and str(tmp_path) not in verdict

    text = write(tmp_path / "story.txt", "\n\n".join(story(600)))
    pretraining = [
        "pretrain",
        text,
        "--layers",
        1,
        "--hidden",
        64,
        "--batch-tokens",
        256,
        "-o",
        tmp_path / "bert",
        "--json",
    ]
    short = call(*pretraining, option, budget).json
    assert ("`--overwrite` and four times the budget" in short["verdict"]) == (short["epochs"] < 1)
    assert call(*pretraining, option, 4 * budget, "--overwrite").json["metrics"]

    if option == "--steps":
        assert follow(bertsmith.load(trained).run["verdict"], trained)["task"] == "classify"
