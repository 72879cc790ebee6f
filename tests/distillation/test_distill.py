import json
from random import Random

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertsmith
from bertsmith import InputError
from bertsmith.distillation.student import Distillation
from support.beir import random_texts
from support.commands import call
from support.families import random_model
from support.oracle import save_reference
from support.samples import HABITS, PLACES, write
from support.sbert import save_cross_encoder
from support.tasks import QUICK, TASKS, as_input, rows_for, sentence
from support.training import interrupted_after, timed_by_weights

HEADLINES = {"classify": "accuracy", "multilabel": "micro_f1", "tag": "f1", "qa": "f1", "choice": "accuracy"}


@pytest.fixture(scope="module")
def start(corpus_file, tmp_path_factory):
    """With several heads that can learn to look anywhere, which a student of one layer needs."""
    folder = tmp_path_factory.mktemp("start")
    bertsmith.pretrain(corpus_file, folder, layers=2, hidden=64, heads=4, max_length=32, recipe="paper", steps=1)
    return folder


@pytest.fixture(scope="module")
def other_start(corpus_file, tmp_path_factory):
    """With another width, and a vocabulary that cuts the words into other pieces."""
    folder = tmp_path_factory.mktemp("other")
    shape = {"layers": 1, "hidden": 48, "heads": 4, "max_length": 96, "vocab_size": 75}
    bertsmith.pretrain(corpus_file, folder, recipe="paper", steps=1, **shape)
    return folder


@pytest.mark.parametrize("task", TASKS)
def test_each_kind_of_student_learns_any_task_from_text_alone(start, other_start, tmp_path, task):
    rows, folder, metric = rows_for(task, 300), tmp_path / "teacher", HEADLINES.get(task, "pearson")
    teacher = bertsmith.finetune(rows=rows, output=folder, model=start, task=task, epochs=4, **QUICK)
    test_rows = rows_for(task, 100, seed=2)
    full = teacher.evaluate(rows=test_rows)["metrics"][metric]
    for name, method in {
        "layers": {},
        "pruned": {"speedup": 2},
        "other": {"student": other_start, "epochs": 12},
    }.items():
        with timed_by_weights():
            student = bertsmith.distill(
                folder, texts=map(as_input, rows), output=tmp_path / name, **QUICK | {"epochs": 4} | method
            )
        run = student.run
        assert run["scored_against"] == "teacher" and run["teacher"]["metrics"][metric] == pytest.approx(1)
        layers = 2 if name == "pruned" else 1
        assert (run["teacher"]["layers"], run["student"]["layers"], student.info()["task"]) == (2, layers, task)
        assert student.evaluate(rows=test_rows)["metrics"][metric] > 0.9 * full > 0.4, name
        assert name != "pruned" or 2 < run["speedup"] < 3
    assert len(student.tokenizer.encode(sentence("owl", "barn"))) > len(
        teacher.tokenizer.encode(sentence("owl", "barn"))
    )


def test_the_report_has_both_models_true_figures_and_the_student_is_a_standard_folder(tuned, tmp_path):
    valid = write(
        tmp_path / "valid.jsonl", "".join(f"{json.dumps(row)}\n" for row in rows_for("classify", 40, seed=3))
    )
    texts = write(tmp_path / "texts.txt", "".join(f"{row['text']}\n\n" for row in rows_for("classify", 50)))
    command = ("distill", tuned("classify"), texts, "-o", tmp_path / "student", "--valid", valid, "--steps", 1)
    run = call(*command, "--precision", "fp32", "--json").json
    assert run["steps"] == 1 and run["scored_against"] == "labels" and run["metrics"] == run["student"]["metrics"]
    for name, folder in (("teacher", tuned("classify")), ("student", tmp_path / "student")):
        reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        del reference.bert.encoder.layer[-1]  # the one that only pools
        assert run[name]["parameters"] == reference.bert.num_parameters()
        assert run[name]["metrics"] == pytest.approx(
            bertsmith.load(folder, precision="fp32").evaluate(valid)["metrics"]
        )
    assert run["speedup"] == pytest.approx(run["student"]["rows_per_second"] / run["teacher"]["rows_per_second"])
    assert f"{run['speedup']:.1f} times as fast" in call(*command).out


@pytest.mark.parametrize(
    ("header", "extra", "against"), [("text,label", "{label}", "labels"), ("text,source", "web", "teacher")]
)
def test_a_table_is_scored_on_labels_only_if_it_has_the_teachers(tuned, tmp_path, header, extra, against):
    lines = [f"{row['text']},{extra.format(**row)}\n" for row in rows_for("classify", 60, seed=2)]
    table = write(tmp_path / "rows.csv", "".join([f"{header}\n", *lines]))
    assert bertsmith.distill(tuned("classify"), table, tmp_path / "s", steps=1).run["scored_against"] == against


@pytest.mark.parametrize(("labels", "against"), [(["beast", *[""] * 4], "labels"), (["beast", *"1234"], "teacher")])
def test_rows_without_one_of_the_teachers_labels_are_learned_from(tuned, tmp_path, labels, against):
    rows = [f"the owl {'a ' * n},{labels[n % 5]}\n" for n in range(20)]
    table = write(tmp_path / "rows.csv", "".join(["text,label\n", *rows]))
    run = bertsmith.distill(tuned("classify"), table, tmp_path / "s", epochs=1).run
    # All 20 rows have 270 tokens, and the 4 labelled ones 46.
    assert run["scored_against"] == against and run["tokens"] > 180


def test_a_sentence_encoder_learns_from_single_texts_and_a_reader_does_not(tuned, tmp_path):
    texts = [row["text"] for row in rows_for("classify", 41)]
    assert (
        "spearman"
        in bertsmith.distill(tuned("similarity"), texts=texts, output=tmp_path / "s", steps=1).run["metrics"]
    )
    with pytest.raises(InputError, match="column"):
        bertsmith.distill(tuned("qa"), texts=texts, output=tmp_path / "r")


def test_a_sentence_encoder_is_scored_on_pairs_with_no_scores_by_its_ranking(tuned, tmp_path):
    texts = [row["text"] for row in rows_for("classify", 40)]
    pairs = [{"query": row["text"], "positive": row["pair"]} for row in rows_for("similarity", 20, seed=2)]
    run = bertsmith.distill(tuned("similarity"), texts=texts, valid=pairs, output=tmp_path, steps=1).run
    ranked = bertsmith.load(tuned("similarity")).evaluate(rows=pairs)["metrics"]
    assert run["teacher"]["metrics"] == pytest.approx(ranked, abs=0.06) and run["metrics"].keys() == ranked.keys()


@pytest.mark.parametrize("method", ["layers", "speedup", "student"])
def test_a_stopped_run_resumes_to_the_same_weights(tuned, other_start, tmp_path, method):
    options = {method: {"layers": 1, "speedup": 3, "student": other_start}[method]} | QUICK

    def distill(name):
        with timed_by_weights():
            bertsmith.distill(tuned("tag"), rows=rows_for("tag", 60), output=tmp_path / name, steps=12, **options)
        return load_file(tmp_path / name / "model.safetensors")

    whole = distill("whole")
    with interrupted_after(3):
        distill("stopped")
    torch.testing.assert_close(distill("stopped"), whole, atol=0, rtol=0)
    with pytest.raises(InputError, match=r"distill.*overwrite"):
        bertsmith.finetune(rows=rows_for("tag", 60), output=tmp_path / "whole", model=tuned("tag"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 2}, r"layers.*1 to 1"),
        ({"speedup": 1}, "above 1"),
        ({"speedup": "8x"}, "such as 8"),
        ({"speedup": 40}, r"pruning cannot save.*at most about \d"),
        ({"speedup": 2, "layers": 1}, "only one of"),
        ({"texts": ["", " "]}, "no text"),
        ({"texts": None}, r"texts=.*rows="),
        ({"texts": [{"text": "a", "pair": "b"}]}, "single"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(tuned, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        bertsmith.distill(tuned("classify"), output=tmp_path / "s", **{"texts": random_texts(30)} | options)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("budget", [{"steps": 1}, {"time": 0.001}])
def test_the_smallest_budget_still_ends_at_the_speed_that_was_asked_for(tuned, tmp_path, budget):
    with timed_by_weights():
        run = bertsmith.distill(tuned("tag"), rows=rows_for("tag", 60), output=tmp_path, speedup=3, **budget).run
    assert run["speedup"] > 3


def test_the_teacher_reads_a_text_once_and_only_a_sample_of_a_large_file(tuned, tmp_path, monkeypatch, caplog):
    read, teach = [], Distillation._teach
    monkeypatch.setattr(Distillation, "_teach", lambda self, windows: read.extend(windows) or teach(self, windows))
    monkeypatch.setattr("bertsmith.distillation.settings._MIN_LESSON_TOKENS", 0)
    monkeypatch.setattr("bertsmith.distillation.data.MAX_SIZE", 200_000)
    rows = [" ".join(Random(number).choices(list(HABITS), k=12)) for number in range(3000)]
    table = write(tmp_path / "rows.csv", "".join(["text,label\n", *(f"{row},beast\n" for row in rows)]))
    outcome = call("distill", tuned("classify"), table, "-o", tmp_path / "s", "--tokens", 9000, "--json")
    # A row has 47 characters, and is counted as 200 more.
    assert "a random 809 of the 3,000" in caplog.text and outcome.json["scored_against"] == "teacher"
    assert outcome.json["tokens"] >= 9000 and 2500 < sum(len(window.ids) for window in read) < 3500


def test_the_student_of_a_third_party_model_also_takes_its_labels_by_number(tmp_path):
    reference = random_model("bert", "ForSequenceClassification", id2label={0: "bad", 1: "good"})
    student = bertsmith.distill(
        save_reference(reference, tmp_path / "t"), texts=["the"], output=tmp_path / "s", steps=1
    )
    number = ["bad", "good"].index(student.predict("the the")["label"])
    assert student.evaluate(rows=[{"text": "the the", "label": str(number)}])["metrics"]["accuracy"] == 1


def test_a_teacher_needs_a_task_and_is_never_written_over(trained, tuned, tmp_path):
    with pytest.raises(InputError, match="finetune"):
        bertsmith.distill(trained, texts=["a"], output=tmp_path)
    with pytest.raises(InputError, match="output"):
        bertsmith.distill(tuned("tag"), texts=["a"], output=tuned("tag"), overwrite=True)


@pytest.mark.parametrize("keys", [("text", "label"), ("text",)])
def test_how_a_file_is_read_is_said_once(tuned, tmp_path, caplog, keys):
    teacher = tuned("classify")
    lines = [json.dumps({key: row[key] for key in keys}) for row in rows_for("classify", 30)]
    data = write(tmp_path / "rows.jsonl", "\n".join(lines))
    caplog.clear()
    bertsmith.distill(teacher, data, tmp_path / "student", steps=1)
    assert caplog.text.count(f"Reading {data}") == 1


def test_the_tags_of_a_conll_file_are_used(tuned, tmp_path):
    blocks = [f"The O\n{animal} B-WHO\nand O\n{place} O\n" for animal in HABITS for place in PLACES]
    data = write(tmp_path / "train.conll", "\n".join(blocks))
    student = bertsmith.distill(tuned("tag"), data, tmp_path / "student", steps=1)
    assert student.run["scored_against"] == "labels"


def test_what_is_skipped_in_a_file_with_no_labels_is_counted(tuned, tmp_path, caplog):
    texts = [row["text"] for row in rows_for("classify", 30)]
    data = write(tmp_path / "wiki.txt", "\n".join(['<doc id="1" url="u" title="t">', *texts, "</doc>"]))
    bertsmith.distill(tuned("classify"), data, tmp_path / "student", steps=1)
    assert caplog.text.count("Skipped 2 <doc> tags.") == 1


def test_a_handful_of_rows_is_refused_for_pruning(tuned, tmp_path):
    with pytest.raises(InputError, match="1 distinct row,"):
        bertsmith.distill(tuned("classify"), output=tmp_path / "student", texts=["the owl"] * 30, speedup=2)


def test_a_student_of_unlabelled_text_is_held_to_its_teachers_lexical_baseline(tuned, tmp_path):
    texts, test = [row["text"] for row in rows_for("classify", 40, seed=2)], rows_for("classify", 20, seed=3)
    student = bertsmith.distill(tuned("classify"), output=tmp_path, texts=texts, steps=1)
    own, teachers = student.evaluate(rows=test), bertsmith.load(tuned("classify")).evaluate(rows=test)
    assert "lexical_folds" not in own and own["lexical"] == teachers["lexical"]


def test_a_reranker_learns_from_queries_and_passages(tmp_path, caplog):
    lines = [f"the {row['text'][4:7]}\t{row['text']}\n" for row in rows_for("classify", 40)]
    pairs = write(tmp_path / "pairs.tsv", "query\tpassage\n" + "".join(lines))
    bertsmith.distill(save_cross_encoder(tmp_path / "teacher"), pairs, tmp_path / "student", steps=1)
    assert "text in columns query, passage" in caplog.text
