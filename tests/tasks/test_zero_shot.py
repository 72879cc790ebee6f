"""Choices with an NLI model, against transformers' pipeline, and templates and descriptions."""

import pytest
import transformers

import bertsmith
from bertsmith import InputError
from support.beir import random_texts
from support.commands import call
from support.oracle import random_reference, save_reference
from support.sbert import save_encoder

TEXTS, CHOICES = random_texts(4), ["owl", "cat drinks milk", "barn"]


def save_nli(folder, labels=("contradiction", "ENTAILMENT", "neutral")):
    kind = transformers.BertForSequenceClassification
    names = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    return save_reference(random_reference(kind, **names), folder)


@pytest.mark.parametrize("labels", [("contradiction", "ENTAILMENT", "neutral"), ("entailment", "not_entailment")])
@pytest.mark.parametrize("template", [None, "the {} in the barn ."])
def test_scores_equal_the_pipelines(tmp_path, labels, template):
    folder = save_nli(tmp_path, labels)
    pipeline = transformers.pipeline("zero-shot-classification", str(folder), device="cpu")
    expected = pipeline(TEXTS, CHOICES, **({"hypothesis_template": template} if template else {}))
    ours = bertsmith.load(folder, precision="fp32").predict(TEXTS, choices=CHOICES, template=template)
    for prediction, theirs in zip(ours, expected, strict=True):
        scores = dict(zip(theirs["labels"], theirs["scores"], strict=True))
        assert prediction["scores"] == pytest.approx([scores[choice] for choice in CHOICES], abs=1e-6)
        assert prediction["label"] == theirs["labels"][0]


@pytest.mark.parametrize("save", [save_nli, save_encoder])
def test_the_model_reads_a_description_in_its_template_and_answers_with_the_name(tmp_path, save):
    model = bertsmith.load(save(tmp_path / "model"), precision="fp32")
    described = dict(zip(("鸟", 7, "place"), CHOICES, strict=True))
    plain = model.predict(TEXTS, choices=[f"the {choice} ." for choice in CHOICES], template="{}")
    named = model.predict(TEXTS, choices=described, template="the {} .")
    for prediction, expected in zip(named, plain, strict=True):
        assert prediction["scores"] == pytest.approx(expected["scores"], abs=1e-6)
        assert prediction["label"] == list(described)[expected["choice"]]
    assert set(model.predict(TEXTS[0], choices=described, top_k=3)["scores"]) == set(described)
    assert model.predict(" ", choices=described)["label"] is None
    assert model.predict(TEXTS[0], choices=CHOICES)["label"] in model.explain(TEXTS[0], choices=CHOICES)


def test_the_command_takes_a_template(tmp_path):
    folder, choices = save_nli(tmp_path), ["--choice", "owl", "--choice", "cat"]
    expected = bertsmith.load(folder).predict(TEXTS[0], choices=["owl", "cat"], template="the {}")
    assert call("predict", folder, TEXTS[0], *choices, "--template", "the {}", "--json").json == expected


def test_what_cannot_work_is_refused(tmp_path, tuned):
    model = bertsmith.load(save_nli(tmp_path))
    for message, predict in {
        "template=.*{}": lambda: model.predict("owl", choices=CHOICES, template="the owl"),
        "template=.*for choices": lambda: model.predict({"text": "owl", "pair": "cat"}, template="the {}"),
        "cannot read the template": lambda: model.predict("owl", choices=CHOICES, template="Это про {}"),
        "cannot choose 'Привет'": lambda: model.predict("owl", choices=["cat", "Привет"]),
        "NLI model": lambda: bertsmith.load(tuned("classify")).predict("owl", choices=CHOICES),
    }.items():
        with pytest.raises(InputError, match=message):
            predict()
