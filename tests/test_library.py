"""What a Python programmer expects of any library."""

import copy
import inspect
import json
import pickle
import re
import shutil
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from huggingface_hub import ModelCard

import bertsmith
from bertsmith import InputError, results
from support.commands import call, flags, python
from support.outside import hub, needs_fork
from support.samples import SPECK, story, write
from support.tasks import QUICK, rows_for

TEXTS = ["The owl hunts mice in the barn.", "The cat drinks milk."]
ROWS = rows_for("classify", 100, seed=2)
VALID = rows_for("classify", 9, seed=3)
ONE_STEP = QUICK | {"steps": 1}

# The parent uses its threads first, which is what made a forked child hang.
POOL = """
import json, multiprocessing, sys, torch, bertsmith
torch.set_num_threads(2)
model, texts = bertsmith.load(sys.argv[1], precision="fp32"), [text * 40 for text in sys.argv[3:]]
expected = [model.predict(text)["score"] for text in texts]
torch.ones(2**20).sum()
with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
    answers = pool.map_async(model.predict, texts).get(120)
print(json.dumps([expected, [answer["score"] for answer in answers]]))
"""


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_model_works_in_a_process_pool(tuned, method):
    expected, answered = python(POOL, tuned("classify"), method, *TEXTS, OMP_NUM_THREADS="2").json
    assert answered == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("task", ["classify", "similarity"])
def test_a_pickle_opens_without_the_folder(tuned, tmp_path, task):
    folder = shutil.copytree(tuned(task), tmp_path / "model")
    model = bertsmith.load(folder)
    pickled = pickle.dumps(model)
    shutil.rmtree(folder)
    restored = pickle.loads(pickled)
    np.testing.assert_array_equal(restored.embed(TEXTS), model.embed(TEXTS))
    assert restored.run == model.run
    with pytest.raises(InputError, match="changed or moved"):
        pickle.dumps(model)


def test_a_deep_copy_answers_alike_and_has_its_own_run(tuned):
    model = bertsmith.load(tuned("classify"))
    duplicate = copy.deepcopy(model)
    duplicate.run["metrics"].clear()
    assert duplicate.predict(TEXTS) == model.predict(TEXTS)
    assert model.run["metrics"]


def test_a_model_outlives_a_change_of_directory(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(trained.parent)
    model = bertsmith.load(trained.name)
    monkeypatch.chdir(tmp_path)
    assert "milk" in model.explain(TEXTS[1])


def data_hash(folder):
    return json.loads((folder / "bertsmith.json").read_text(encoding="utf-8"))["hashes"]["data"]


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        pyarrow.Table.from_pylist,
        lambda rows: pd.DataFrame(rows).to_numpy(),
        lambda rows: pd.DataFrame(rows).to_records(index=False),
        lambda rows: pd.DataFrame(rows).convert_dtypes(),
        iter,
    ],
    ids=["pandas", "arrow", "array", "structured", "nullable", "iterator"],
)
def test_rows_in_memory_go_where_a_file_does(trained, tmp_path, make):
    pd.DataFrame(ROWS).to_csv(tmp_path / "rows.csv", index=False)
    from_file = bertsmith.finetune(tmp_path / "rows.csv", tmp_path / "a", model=trained, valid=VALID, **ONE_STEP)
    model = bertsmith.finetune(make(ROWS), tmp_path / "b", model=trained, valid=make(VALID), **ONE_STEP)
    assert model.run["metrics"] == from_file.run["metrics"]
    assert model.predict(TEXTS) == from_file.predict(TEXTS)
    pd.DataFrame(VALID).to_csv(tmp_path / "valid.csv", index=False)
    assert model.evaluate(make(VALID)) == model.evaluate(tmp_path / "valid.csv")


def test_a_frame_gets_one_answer_for_each_row_even_an_empty_one(tuned):
    model = bertsmith.load(tuned("classify"))
    frame = pd.DataFrame({"id": [7, 8, 9], "text": [TEXTS[0], None, TEXTS[1]]})
    assert model.predict(frame) == model.predict([TEXTS[0], "", TEXTS[1]])
    np.testing.assert_array_equal(model.embed(frame), model.embed([TEXTS[0], "", TEXTS[1]]))


def test_a_frame_is_a_corpus_and_a_students_text(tuned, tmp_path):
    frame = pd.DataFrame({"id": range(3), "text": story(3)})
    assert bertsmith.train_vocab(frame).vocab == bertsmith.train_vocab(texts=story(3)).vocab
    bertsmith.pretrain(frame, tmp_path / "a", valid=pd.DataFrame({"text": story(1, seed=1)}), steps=1, **SPECK)
    bertsmith.pretrain(texts=story(3), output=tmp_path / "b", steps=1, **SPECK)
    assert data_hash(tmp_path / "a") == data_hash(tmp_path / "b")
    teacher = bertsmith.load(tuned("classify"))
    for data, truth in ((pd.DataFrame(ROWS), "labels"), (pd.DataFrame(ROWS)[["text"]], "teacher")):
        assert bertsmith.distill(teacher, data, tmp_path / truth, **ONE_STEP).run["scored_against"] == truth


def test_a_column_is_many_texts_and_a_row_is_not(tuned):
    model = bertsmith.load(tuned("classify"))
    assert model.predict(pyarrow.table({"text": TEXTS})["text"]) == model.predict(TEXTS)
    assert model.predict(pd.Series(TEXTS)) == model.predict(TEXTS)
    with pytest.raises(InputError, match="one row of a data frame"):
        model.predict(pd.DataFrame(ROWS).iloc[0])
    with pytest.raises(InputError, match="text_column="):
        model.predict(pd.DataFrame([TEXTS, TEXTS[::-1]]))


def test_predict_and_embed_take_the_reading_options(tuned, tmp_path):
    model = bertsmith.load(tuned("classify"))
    frame = pd.DataFrame({"甲": TEXTS, "乙": TEXTS[::-1]})
    frame.to_csv(tmp_path / "a.csv", index=False, encoding="gbk")
    assert model.predict(tmp_path / "a.csv", text_column="乙", encoding="gbk") == model.predict(TEXTS[::-1])
    np.testing.assert_array_equal(model.embed(frame, text_column=1), model.embed(TEXTS))
    with pytest.raises(InputError, match="text_column="):
        model.predict([{"text": TEXTS[0], "title": TEXTS[1]}], text_column="title")


def test_a_frame_with_a_repeated_column_is_refused(tuned):
    with pytest.raises(InputError, match="'text'"):
        bertsmith.load(tuned("classify")).evaluate(
            pd.DataFrame([["a", "b", "c"]], columns=["text", "text", "label"])
        )


@pytest.mark.parametrize("missing", [pd.NA, pd.NaT, float("nan"), None])
def test_a_missing_label_is_no_class(trained, tmp_path, caplog, missing):
    rows = [*ROWS, {"text": "The bee.", "label": missing}]
    assert bertsmith.finetune(rows=rows, output=tmp_path, model=trained, **ONE_STEP).info()["labels"] == [
        "beast",
        "鸟",
    ]
    assert re.search(r"\b1\b.*no label|no label.*\b1\b", caplog.text)


@pytest.mark.parametrize(("fraction", "held_out"), [("0.3", 60), ("25%", 50), (".05", 10)])
def test_valid_holds_out_a_fraction_of_the_rows(trained, tmp_path, fraction, held_out):
    lines = [f"The owl {number}.,{'ab'[number % 2]}\n" for number in range(200)]
    data = write(tmp_path / "rows.csv", "text,label\n" + "".join(lines))
    command = ["finetune", data, "-o", tmp_path / "m", "--model", trained, *flags(ONE_STEP), "--json"]
    assert call(*command, "--valid", fraction).json["rows"] == held_out
    other = call(*command, "--valid", "0.5")
    assert other.code == 2 and "valid" in other.err.removeprefix(f"Error: {tmp_path}")


def test_valid_holds_out_a_fraction_of_a_corpus(tmp_path, caplog):
    texts = [f"The owl hunts {number} mice. The bee makes {number} honey." for number in range(1500)]
    bertsmith.pretrain(texts=texts, output=tmp_path, valid=0.3, steps=1, **SPECK)
    total, held_out = re.search(r"([\d,]+) tokens.*?([\d,]+) held-out", caplog.text, re.DOTALL).groups()
    assert int(held_out.replace(",", "")) / int(total.replace(",", "")) == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("fraction", [0, 1, 20, -0.1, True, "100%"])
def test_a_fraction_lies_between_0_and_1(trained, tmp_path, fraction):
    with pytest.raises(InputError, match="between 0 and 1"):
        bertsmith.finetune(ROWS, tmp_path, model=trained, valid=fraction)


def test_a_fraction_that_holds_out_no_row_is_refused(trained, tmp_path):
    with pytest.raises(InputError, match=r"0\.0001"):
        bertsmith.finetune(ROWS, tmp_path, model=trained, valid=0.0001, **ONE_STEP)


def test_a_loaded_model_is_a_starting_model_even_under_inference_mode(trained, tmp_path):
    bertsmith.finetune(ROWS, tmp_path / "a", model=trained, **ONE_STEP)
    with torch.inference_mode():
        bertsmith.finetune(ROWS, tmp_path / "b", model=bertsmith.load(trained), **ONE_STEP).predict(TEXTS)
    assert (tmp_path / "b/model.safetensors").read_bytes() == (tmp_path / "a/model.safetensors").read_bytes()


def test_keys_that_were_not_read_are_named(trained, caplog):
    bertsmith.load(trained).embed([{"text": "The owl.", "text_pair": "The cat.", "second": "The bee."}])
    assert "second" in caplog.text


def test_the_card_names_the_starting_model_the_labels_and_the_rows(trained, tmp_path):
    name = hub("google/bert_uncased_L-2_H-128_A-2")
    for start, on_the_hub in ((name, name), (trained, None)):
        bertsmith.finetune(ROWS, tmp_path, model=start, valid=VALID, overwrite=True, **ONE_STEP)
        card = ModelCard.load(tmp_path / "README.md")
        record = json.loads((tmp_path / "bertsmith.json").read_text(encoding="utf-8"))
        assert card.data.base_model == on_the_hub
        assert record["base_model"]["name"] == (on_the_hub or "model")
        assert '["beast", "鸟"]' in card.text and "100 rows" in card.text and "9 validation rows" in card.text
        assert str(trained) not in card.text


def public_functions():
    yield from filter(inspect.isfunction, (getattr(bertsmith, name) for name in bertsmith.__all__))
    yield from (method for name, method in vars(bertsmith.Model).items() if name[0] != "_")
    yield from (getattr(bertsmith.Tokenizer, name) for name in ("load", "encode", "decode", "tokenize"))
    yield bertsmith.Bert.forward


@pytest.mark.parametrize("function", list(public_functions()), ids=lambda function: function.__qualname__)
def test_each_parameter_and_result_is_documented(function):
    text = inspect.getdoc(function)
    described = re.findall(r"^    ([a-z_]+): ", text, re.MULTILINE)
    assert described == [name for name in inspect.signature(function).parameters if name != "self"]
    assert "Returns:" in text


def declared_keys(kind, prefix=""):
    if is_typeddict(kind):
        for key, inner in get_type_hints(kind).items():
            yield f"{prefix} .{key}"
            yield from declared_keys(inner, f"{prefix} .{key}")
    else:
        for argument in get_args(kind):
            yield from declared_keys(argument, prefix)


@pytest.mark.parametrize(
    ("commands", "kind"),
    [
        (r"predict \w+", results.Prediction),
        (r"evaluate \w+", results.Evaluation),
        (r"finetune \w+|distill|pretrain(?: --model)?", results.Run),
        ("info", results.Info),
        ("tokenize", results.Tokens),
        ("pretrain --prepare-only", results.CorpusSize),
    ],
)
def test_the_types_declare_the_keys_that_results_have(commands, kind):
    promised = json.loads((Path(__file__).parent / "public_api.json").read_text(encoding="utf-8"))
    keys = {found[1] for line in promised if (found := re.fullmatch(rf"(?:{commands})( \..+)", line))}
    # Under these, the keys are names of metrics or of parts.
    open_ended = re.compile(
        r"\.(metrics(_before)?|intervals|lexical|hybrid|probe|parameters_by_part|head_parameters) \."
    )
    assert {key for key in keys if not open_ended.search(key)} <= set(declared_keys(kind))


def test_embedding_imports_nothing_of_training_or_of_reading_files(trained):
    code = "import bertsmith, json, sys; bertsmith.load(sys.argv[1]).embed(['The owl.'])\n"
    code += "print(json.dumps(list(sys.modules)))"
    ours = [name for name in python(code, trained).json if name.startswith("bertsmith")]
    packages = {name.split(".")[1] for name in ours if "." in name}
    assert packages.isdisjoint({"data", "training", "pretraining", "finetuning", "distillation", "search", "cli"})
    assert len(ours) <= 80


def test_an_unknown_keyword_is_a_type_error_that_names_it(trained):
    with pytest.raises(TypeError, match=r"finetune.*epoch"):
        bertsmith.finetune(ROWS, "out", model=trained, epoch=1)
    with pytest.raises(TypeError, match="truncation"):
        bertsmith.load(trained).predict(TEXTS, truncation=True)
