"""Task models, ours and others', give the same predictions here as in `transformers`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import bertsmith
from bertsmith import InputError
from support.oracle import random_reference, save_reference
from support.outside import hub
from support.tasks import as_input, rows_for

AUTO = {
    **dict.fromkeys(("classify", "multilabel", "regress"), transformers.AutoModelForSequenceClassification),
    "tag": transformers.AutoModelForTokenClassification,
    "qa": transformers.AutoModelForQuestionAnswering,
    "choice": transformers.AutoModelForMultipleChoice,
}


def close(value):
    return pytest.approx(value, rel=1e-4, abs=1e-5)


@torch.no_grad()
def assert_parity(folder, task, inputs):
    theirs, loading = AUTO[task].from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    tokenizer, names = transformers.AutoTokenizer.from_pretrained(folder), theirs.config.id2label
    for given, ours in zip(inputs, bertsmith.load(folder, precision="fp32").predict(inputs), strict=True):
        if task == "choice":
            batch = tokenizer(
                [given["text"]] * len(given["choices"]), given["choices"], padding=True, return_tensors="pt"
            )
            logits = theirs(**{name: tensor[None] for name, tensor in batch.items()}).logits
            assert ours["scores"] == close(logits[0].softmax(0).tolist())
            continue
        batch = tokenizer(given["text"], given.get("pair"), return_tensors="pt")
        output = theirs(**batch)
        if task == "qa":
            rows = [0, *(n for n, side in enumerate(batch.sequence_ids()) if side == 1)]
            starts, ends = (logits[0, rows].softmax(0) for logits in (output.start_logits, output.end_logits))
            first, last = (
                (rows.index(batch.char_to_token(n, sequence_index=1)) for n in (ours["start"], ours["end"] - 1))
                if ours["answer"]
                else (0, 0)
            )
            assert ours["score"] == close(float(starts[first] * ends[last]))
            spans = torch.outer(starts, ends).triu()
            spans[0, 1:] = 0  # [CLS] stands for no answer, and starts no span
            assert (first, last) == divmod(int(spans.argmax()), len(rows))
        elif task == "tag":
            assert ours["entities"]
            for entity in ours["entities"]:
                words = dict.fromkeys(batch.char_to_word(n) for n in range(entity["start"], entity["end"]))
                firsts = [batch.word_to_tokens(word).start for word in words if word is not None]
                scores, tags = output.logits[0, firsts].softmax(1).max(1)
                assert {names[tag][2:] for tag in tags.tolist()} == {entity["label"]}
                assert entity["score"] == close(float(scores.mean()))
        elif task == "regress":
            assert ours["value"] == close(output.logits.item())
        else:
            scores = output.logits[0].softmax(0) if task == "classify" else output.logits[0].sigmoid()
            assert ours["scores"] == close(dict(zip(names.values(), scores.tolist(), strict=True)))


@pytest.mark.parametrize("task", AUTO)
def test_our_task_models_match_in_transformers(tuned, task):
    assert_parity(tuned(task), task, [as_input(row) for row in rows_for(task, 6, seed=2)])


def test_a_sentence_encoder_opens_in_sentence_transformers(tuned):
    texts, ours = ["The cat drinks milk.", "The owl"], bertsmith.load(tuned("similarity"), precision="fp32")
    theirs = SentenceTransformer(str(tuned("similarity")), device="cpu").encode(texts)
    np.testing.assert_allclose(ours.embed(texts), theirs, atol=1e-5)
    assert ours.predict({"text": texts[0], "pair": texts[1]})["similarity"] == close(theirs[0] @ theirs[1])


@pytest.mark.parametrize(
    ("task", "kind", "config"),
    [
        ("classify", "SequenceClassification", {"id2label": {0: "no", 1: "maybe", 2: "yes"}}),
        ("classify", "SequenceClassification", {}),
        ("multilabel", "SequenceClassification", {"num_labels": 3, "problem_type": "multi_label_classification"}),
        ("choice", "MultipleChoice", {}),
    ],
)
def test_task_models_from_transformers_match_here(tmp_path, task, kind, config):
    folder = save_reference(random_reference(getattr(transformers, f"BertFor{kind}"), **config), tmp_path)
    assert bertsmith.load(folder).info()["task"] == task
    assert_parity(folder, task, [as_input(row) for row in rows_for(task, 3)])


CONTEXT = "Marit Hansen has worked for Telenor in Trondheim since 2011."


@pytest.mark.parametrize(
    ("name", "task", "inputs"),
    [
        ("dslim/bert-base-NER", "tag", [{"text": CONTEXT}]),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "regress", [{"text": "Who employs Marit?", "pair": CONTEXT}]),
        (
            "deepset/bert-base-cased-squad2",
            "qa",
            [
                {"text": question, "pair": CONTEXT}
                for question in ("Where does she work?", "What is her dog's name?")
            ],
        ),
    ],
)
def test_the_hubs_task_models(name, task, inputs):
    assert_parity(hub(name), task, inputs)


def test_a_declared_head_without_weights_is_refused_for_prediction(tmp_path, caplog):
    folder = save_reference(random_reference(transformers.BertModel), tmp_path)
    config = folder / "config.json"
    config.write_text(config.read_text("utf-8").replace("BertModel", "BertForQuestionAnswering"))
    with pytest.raises(InputError, match=r"head .*qa"):
        bertsmith.load(folder).predict({"text": "a", "pair": "b"}, task="qa")
    assert "task qa" in caplog.text


def test_a_third_party_models_labels_may_be_given_by_number(tmp_path):
    reference = random_reference(transformers.BertForSequenceClassification, id2label={0: "no", 1: "yes"})
    model, rows = bertsmith.load(save_reference(reference, tmp_path)), [("the cat", 0), ("the owl", 1), ("milk", 1)]
    named = model.evaluate(rows=[{"text": text, "label": ["no", "yes"][label]} for text, label in rows])
    assert (
        model.evaluate(rows=[{"text": text, "label": label} for text, label in rows])["metrics"] == named["metrics"]
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"id2label": dict.fromkeys(range(20_001), "a")}, "20,001 labels.* 20,000"),
        ("config.json", {"hidden_size": 10**9}, "hidden_size .* 8,192"),
        (
            "config.json",
            {"hidden_size": 8192, "num_hidden_layers": 128},
            "10,000,000,000",
        ),
        *(
            (name, {"more": json.loads("[" * 100 + "]" * 100)}, f"{name}.* 100 levels")
            for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "bertsmith.json")
        ),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_folder_past_a_limit_is_refused(trained, tmp_path, name, change, message):
    path = shutil.copytree(trained, tmp_path / "model") / name
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    if name != "bertsmith.json":
        path.with_name("bertsmith.json").unlink()
    with pytest.raises(InputError, match=message):
        bertsmith.load(path.parent)
