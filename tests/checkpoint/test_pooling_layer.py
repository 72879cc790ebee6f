import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertsmith
from support.tasks import rows_for

TEXTS = ["The owl hunts mice in the barn.", "cat"]


def scores_of(reference, folder):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        return reference.eval()(**batch).logits.float().softmax(1)


def our_scores(folder):
    answers = bertsmith.load(folder, precision="fp32").predict(TEXTS)
    return torch.tensor([list(answer["scores"].values()) for answer in answers])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.01)])
def test_transformers_gives_the_same_scores(tuned, dtype, tolerance):
    folder = tuned("classify")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype)
    assert reference.config.num_hidden_layers == bertsmith.load(folder).info()["layers"] + 1
    torch.testing.assert_close(scores_of(reference, folder), our_scores(folder), atol=tolerance, rtol=0)


def test_loading_undoes_the_pooling_layer_exactly(tuned, tmp_path):
    options = {"steps": 1, "lr": 1e-30, "precision": "fp32"}  # on rows that it has seen, so nothing calibrates it
    bertsmith.finetune(rows=rows_for("classify", 30), output=tmp_path, model=tuned("classify"), **options)
    before, after = (load_file(folder / "model.safetensors") for folder in (tuned("classify"), tmp_path))
    torch.testing.assert_close(after, before, atol=1e-25, rtol=0)


def test_a_model_that_transformers_has_changed_is_read_as_it_is(tuned, tmp_path):
    folder = shutil.copytree(tuned("classify"), tmp_path / "model")
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(tuned("classify"))
    with torch.no_grad():
        reference.bert.pooler.dense.weight.mul_(0.2)
    reference.save_pretrained(folder)
    torch.testing.assert_close(our_scores(folder), scores_of(reference, folder), atol=1e-4, rtol=0)
