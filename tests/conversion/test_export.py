import json
import re
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

import bertsmith
from bertsmith import InputError
from bertsmith.checkpoint.folder import write_model
from bertsmith.nn.attention import PlainAttention
from support.commands import call, python
from support.families import pruned_model, random_model
from support.folders import declare_pooling
from support.oracle import random_reference, save_reference
from support.outside import REPOSITORY
from support.tasks import QUICK, rows_for, sentence

PAIRS = [(sentence("owl", "barn"), "the hen"), ("", "a"), ("The cat " * 40, sentence("hen", "barn")), ("猫", "owl")]
TEXTS = [sentence("owl", "barn"), "", "the hen"]


def run_export(folder, inputs):
    """With `onnxruntime` and `tokenizers` alone."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    rows = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(inputs)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}
    return feed, dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


@pytest.mark.parametrize(
    ("task", "kind"),
    [
        ("fill", "MaskedLM"),
        ("multilabel", "SequenceClassification"),
        ("regress", "SequenceClassification"),
        ("tag", "TokenClassification"),
        ("qa", "QuestionAnswering"),
        ("choice", "MultipleChoice"),
    ],
)
def test_logits_equal_those_of_transformers_on_padded_pairs(trained, tuned, tmp_path, task, kind):
    source = trained if task == "fill" else tuned(task)
    result = call("export", source, "-o", tmp_path, "--json").json
    assert result["task"] == task and result["difference"] < 1e-4
    reference = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(source)
    for inputs in (PAIRS, PAIRS[:1]):
        feed, outputs = run_export(tmp_path, inputs)
        assert list(outputs) == result["outputs"]
        given = {name: torch.from_numpy(rows[:, None] if task == "choice" else rows) for name, rows in feed.items()}
        for name, expected in reference(**given).items():
            real = feed["attention_mask"] == 1 if task in ("fill", "tag", "qa") else ...
            np.testing.assert_allclose(outputs[name][real], expected.detach().numpy()[real], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("mode", ["mean", "cls", "max"])
def test_embeddings_keep_the_declared_pooling(tmp_path, mode):
    source = save_reference(random_reference(transformers.BertModel), tmp_path / "encoder")
    declare_pooling(source, mode, width=32, max_length=40, normalize=mode == "mean")
    bertsmith.load(source).export(tmp_path / "onnx")
    texts = [*TEXTS, "the " * 100]
    expected = SentenceTransformer(str(source), device="cpu").encode(texts)
    np.testing.assert_allclose(run_export(tmp_path / "onnx", texts)[1]["embeddings"], expected, atol=1e-4)


def test_a_frozen_models_layer_mix_is_exported(trained, tmp_path):
    model = bertsmith.finetune(
        rows=rows_for("regress", 40), output=tmp_path / "m", model=trained, freeze=True, steps=3, **QUICK
    )
    model.export(tmp_path / "onnx")
    texts = [text for text in TEXTS if text]
    expected = [result["value"] for result in model.predict(texts)]
    np.testing.assert_allclose(run_export(tmp_path / "onnx", texts)[1]["logits"][:, 0], expected, rtol=1e-5)


def test_the_manuals_program_gives_the_models_labels_without_torch(tuned, tmp_path):
    model = bertsmith.load(tuned("classify"), precision="fp32")
    model.export(tmp_path / "my-onnx")
    (code,) = re.findall(
        r"```python\n(import json.*?)```", (REPOSITORY / "docs/export.md").read_text("utf-8"), re.S
    )
    code = code.replace(
        '["太好吃了", "Never again."]', repr(texts := [sentence("owl", "barn"), sentence("cat", "barn")])
    )
    outcome = python(f"{code}\nimport sys; assert 'torch' not in sys.modules", cwd=tmp_path, PYTHONUTF8="1")
    assert outcome.code == 0, outcome.err
    assert outcome.out.split() == [result["label"] for result in model.predict(texts)] == ["鸟", "beast"]
    assert json.loads((tmp_path / "my-onnx/bertsmith.json").read_text("utf-8"))["run"]["difference"] < 1e-4
    assert b"bertsmith/nn" not in (tmp_path / "my-onnx/model.onnx").read_bytes()
    feed, _ = run_export(tmp_path / "my-onnx", [typed := "the [SEP] [MASK] owl"])
    assert feed["input_ids"].tolist() == [model.tokenizer.encode(typed)]
    with pytest.raises(InputError, match=r"my-onnx .*export"):
        bertsmith.load(tmp_path / "my-onnx")


def test_a_file_that_ignores_the_padding_is_not_saved(tuned, tmp_path, monkeypatch):
    def seeing_everything(mask, positions, heads):
        return PlainAttention(mask * 0, positions, heads)

    monkeypatch.setattr("bertsmith.conversion.onnx.PlainAttention", seeing_everything)
    with pytest.raises(InputError, match="differs from"):
        bertsmith.load(tuned("tag")).export(tmp_path / "onnx")
    assert not (tmp_path / "onnx").exists()


@pytest.mark.parametrize(("variant", "suffix"), [("bert", "ForMaskedLM"), ("modernbert", "ForTokenClassification")])
def test_int8_is_near_transformers_and_a_text_does_not_depend_on_its_batch(tmp_path, variant, suffix):
    reference = random_model(variant, suffix)
    result = call("export", save_reference(reference, tmp_path / "m"), "-o", tmp_path / "o", "--precision", "int8")
    assert float(re.search(r"cosine of (\S+)", result.out)[1]) > 0.995
    feed, outputs = run_export(tmp_path / "o", TEXTS)
    expected = reference(*(torch.from_numpy(feed[name]) for name in ("input_ids", "attention_mask"))).logits
    real = feed["attention_mask"] == 1
    assert torch.cosine_similarity(torch.from_numpy(outputs["logits"])[real], expected[real]).mean() > 0.998
    alone = run_export(tmp_path / "o", TEXTS[2:])[1]["logits"][0]
    np.testing.assert_allclose(alone, outputs["logits"][2][real[2]], atol=1e-4)
    matrices = [one for one in onnx.load(tmp_path / "o/model.onnx").graph.initializer if len(one.dims) == 2]
    in_bytes = [onnx.numpy_helper.to_array(one) for one in matrices if one.data_type == onnx.TensorProto.INT8]
    # All but the embeddings leave room for two products with 255 in 16 bits.
    assert sum(2 * 255 * int(np.abs(codes).max()) >= 2**15 for codes in in_bytes) == 1
    assert len(in_bytes) == 1 + (5 if variant == "modernbert" else 4) * reference.config.num_hidden_layers


def test_an_int8_file_that_strays_is_not_saved(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("bertsmith.conversion.onnx_int8._LARGEST_CODE", 0.6)
    with pytest.raises(InputError, match=r"cosine of only.*fp32"):
        bertsmith.load(tuned("tag")).export(tmp_path / "onnx", precision="int8")
    assert not (tmp_path / "onnx").exists()


def test_a_pruned_model_is_exported_without_its_zeros(tmp_path):
    (tmp_path / "pruned").mkdir()
    write_model(tmp_path / "pruned", pruned_model("mpnet", "ForTokenClassification", tmp_path / "whole"))
    bertsmith.load(tmp_path / "pruned").export(tmp_path / "onnx")
    feed, outputs = run_export(tmp_path / "onnx", TEXTS[:1])
    reference = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "pruned")
    np.testing.assert_allclose(
        outputs["logits"], reference(torch.from_numpy(feed["input_ids"])).logits.detach(), atol=1e-4
    )
    # Two heads of 8 in the first block, and 4 units in the second. A whole projection would be 32 by 32.
    shapes = [sorted(one.dims) for one in onnx.load(tmp_path / "onnx/model.onnx").graph.initializer]
    assert (shapes.count([16, 32]), shapes.count([32, 32]), shapes.count([32, 48])) == (4, 0, 0)


def test_a_model_is_never_written_over(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "model")
    outcome = call("export", folder, "-o", folder)
    assert outcome.code == 2 and str(folder) in outcome.err
    assert (folder / "model.safetensors").exists() and not (folder / "model.onnx").exists()


@pytest.mark.parametrize(("command", "extra"), [(["export", "-o", "unused"], "onnx"), (["serve"], "serve")])
def test_a_missing_extra_gives_the_line_that_installs_it(trained, monkeypatch, command, extra):
    monkeypatch.setattr("bertsmith.errors.find_spec", lambda _: None)
    outcome = call(*command, trained)
    assert outcome.code == 2 and f'pip install "bertsmith[{extra}]"' in outcome.err
