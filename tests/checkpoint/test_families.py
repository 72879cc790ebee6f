"""Each family against `transformers` on tiny random models: on every path, and saved by either side."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch.nn import functional

import bertsmith
from bertsmith import InputError
from bertsmith.checkpoint.families import FAMILIES
from bertsmith.checkpoint.folder import write_model
from bertsmith.explain import attention_maps
from bertsmith.inference.loaded import optimize_for_inference
from bertsmith.runtime.hardware import CPU, Hardware
from support.families import BATCH, VARIANTS, our_outputs, random_model, reference_class, their_outputs
from support.folders import edit_json
from support.oracle import open_ours, padded_inputs, random_batch, save_reference
from support.outside import hub
from support.samples import story, write
from support.tasks import QUICK, TASKS, as_input, rows_for
from support.tokenizer_kinds import backend_of, save_tokenizer

EXACT = {"atol": 1e-5, "rtol": 0}
TASK_CLASSES = ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"]
# The others differ from one of these in names alone.
DISTINCT = ["roberta", "distilbert", "mpnet", "modernbert", "electra", "ernie"]
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def loss_of(logits):
    return functional.cross_entropy(logits.reshape(1, -1), torch.tensor([1])) + logits.sin().mean()


@every_variant
@pytest.mark.parametrize("suffix", ["ForMaskedLM", *TASK_CLASSES])
def test_outputs_gradients_and_saved_folders_match_transformers(tmp_path, variant, suffix):
    reference = random_model(variant, suffix)
    ours = open_ours(save_reference(reference, tmp_path / "theirs"))
    found, expected = our_outputs(ours), their_outputs(reference)
    torch.testing.assert_close((found, loss_of(found)), (expected, loss_of(expected)), **EXACT)
    with torch.no_grad():
        torch.testing.assert_close(our_outputs(optimize_for_inference(ours, CPU)), expected, **EXACT)

    loss_of(found).backward()
    loss_of(expected).backward()
    family, network = FAMILIES[ours.network.config.family], ours.head.network if ours.head else ours.network
    naming = ours.head.settings.naming(family) if ours.head else family.naming(suffix)
    gradients = naming.store({name: p.grad for name, p in network.named_parameters() if p.grad is not None})
    assert len(gradients) == len(list(reference.parameters()))
    torch.testing.assert_close(gradients, {name: reference.get_parameter(name).grad for name in gradients}, **EXACT)

    with torch.no_grad(), CPU.seeded(1):
        for parameter in network.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    (tmp_path / "ours").mkdir()
    write_model(tmp_path / "ours", ours)
    reopened, report = reference_class(variant, suffix).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not report["missing_keys"]
    assert suffix == "ForMaskedLM" or not report["unexpected_keys"]
    assert type(transformers.AutoConfig.from_pretrained(tmp_path / "ours")) is type(reference.config)
    torch.testing.assert_close(our_outputs(ours), their_outputs(reopened), **EXACT)


@every_variant
def test_a_bare_encoder_loads_with_the_same_number_of_parameters(tmp_path, variant):
    reference = random_model(variant, "Model")
    info = bertsmith.load(save_reference(reference, tmp_path)).info()
    assert (info["architecture"], info["task"]) == (reference.config.model_type, None)
    assert info["parameters"] == reference.num_parameters()


@pytest.mark.parametrize("variant", DISTINCT)
def test_attention_maps_are_equal(tmp_path, variant):
    reference, batch = random_model(variant, "Model"), random_batch([20])
    expected = torch.cat(their_outputs(reference, batch, output_attentions=True).attentions)
    found = attention_maps(open_ours(save_reference(reference, tmp_path)).network.bert, batch)
    torch.testing.assert_close(found, expected, **EXACT)


@pytest.mark.parametrize("variant", DISTINCT)
def test_onnx_gives_the_logits_of_transformers(tmp_path, variant):
    reference = random_model(variant, "ForSequenceClassification")
    bertsmith.load(save_reference(reference, tmp_path / "model")).export(tmp_path / "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    (found,) = session.run(None, {name: tensor.numpy() for name, tensor in padded_inputs(BATCH).items()})
    np.testing.assert_allclose(found, their_outputs(reference).detach(), **EXACT)


@pytest.mark.parametrize("variant", DISTINCT)
def test_pretraining_continues_and_a_student_loads_in_transformers(tmp_path, variant, caplog):
    start = save_reference(random_model(variant, "ForMaskedLM"), tmp_path / "start")
    valid = write(tmp_path / "valid.txt", "\n\n".join(text for text in story(40) if "barn" in text))
    texts = [text for text in story(40) if "barn" not in text]
    run = bertsmith.pretrain(texts=texts, output=tmp_path / "bert", model=start, valid=valid, steps=25, lr=0.01).run
    assert run["metrics"]["mlm_loss"] < run["metrics_before"]["mlm_loss"] - 0.3
    assert (f"{variant} model" in caplog.text) == (variant != "ernie")  # a warning that it has no pair head

    rows = rows_for("classify", 30)
    teacher = bertsmith.finetune(rows, tmp_path / "teacher", model=tmp_path / "bert", steps=2, **QUICK)
    layers = teacher.info()["layers"] - 1
    bertsmith.distill(teacher, rows, tmp_path / "student", layers=layers, steps=2, **QUICK)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "student")
    has_pooling_layer = theirs.config.model_type != "modernbert"
    assert theirs.config.num_hidden_layers == layers + has_pooling_layer
    batch = random_batch([5, 30])
    # A head that began as a probe has large weights, which magnify the encoder's rounding.
    torch.testing.assert_close(
        our_outputs(open_ours(tmp_path / "student"), batch), their_outputs(theirs, batch), atol=1e-4, rtol=1e-4
    )

    frozen = bertsmith.finetune(rows, tmp_path / "frozen", model=start, freeze=True, steps=2, **QUICK)
    assert frozen.evaluate(rows_for("classify", 30, seed=2))["rows"] == 30


def test_what_a_family_lacks_is_refused_by_name(tmp_path):
    folder = save_reference(random_model("roberta", "ForMaskedLM"), tmp_path / "start")
    with pytest.raises(InputError, match="roberta model"):
        bertsmith.pretrain(texts=story(3), output=tmp_path / "out", model=folder, objective="mlm+sop")
    with pytest.raises(InputError, match=r"roberta .*next-sentence"):
        bertsmith.load(folder).predict({"text": "the cat", "pair": "the owl"})


def test_modernberts_older_keys_mean_the_same(tmp_path):
    bases = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 20.0}}
    reference = random_model("modernbert with biases", "ForMaskedLM", rope_parameters=bases)
    save_reference(reference, tmp_path)
    older = {"global_rope_theta": 500.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
    older["position_embedding_type"] = "sans_pos"
    edit_json(tmp_path / "config.json", removed=("rope_parameters", "layer_types"), **older)
    torch.testing.assert_close(our_outputs(open_ours(tmp_path)), their_outputs(reference), **EXACT)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("modernbert", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_type .*'yarn'"),
        ("modernbert", {"layer_types": ["other"]}, "damaged"),
        ("modernbert", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("distilbert", {"dropout": 2}, "dropout"),
        ("roberta", {"max_position_embeddings": "many"}, "damaged"),
    ],
)
def test_an_unsupported_setting_is_refused(tmp_path, variant, changes, message):
    edit_json(save_reference(random_model(variant, "Model"), tmp_path) / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        bertsmith.load(tmp_path)


def test_classifier_dropout_is_used_and_kept_with_the_rest_of_the_config(tmp_path):
    start = save_reference(
        random_model("bert", "ForMaskedLM", classifier_dropout=0.5, origin="here"), tmp_path / "a"
    )
    pairs = [row | {"pair": "the"} for row in rows_for("classify", 30)]  # whose head reads the pooler
    bertsmith.finetune(pairs[1:], tmp_path / "b", model=start, valid=pairs[:1], steps=1, **QUICK)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "b")
    assert (config.classifier_dropout, config.origin) == (0.5, "here")

    network, read = open_ours(tmp_path / "b").head.network.train(), []
    network.head.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    with CPU.seeded(0):
        network.read(torch.ones(200, 32))
    assert (read[0] == 0).float().mean().item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("variant", DISTINCT)
def test_bf16_trains_and_predicts_like_fp32(tmp_path, variant):
    model = open_ours(save_reference(random_model(variant, "ForSequenceClassification"), tmp_path))
    low, results = Hardware.choose("cpu", "bf16"), []
    for hardware in (CPU, low):
        with hardware.autocast():
            loss = loss_of(our_outputs(model))
        gradients = torch.autograd.grad(loss, list(model.head.network.parameters()))
        results.append(torch.cat([gradient.flatten() for gradient in gradients]))
    assert torch.cosine_similarity(*results, dim=0) > 0.995
    with torch.no_grad():
        fast = optimize_for_inference(model, low)
        with low.autocast():
            found = our_outputs(fast)
        torch.testing.assert_close(found, our_outputs(model), atol=0.06, rtol=0)


def save_with_byte_tokenizer(variant, folder):
    backend = backend_of("bytes")
    changes = {"vocab_size": backend.get_vocab_size(), "pad_token_id": 1}
    random_model(variant, "ForMaskedLM", **changes).save_pretrained(folder)
    return save_tokenizer(folder, backend)


@pytest.mark.parametrize("variant", DISTINCT)
def test_every_task_trains_predicts_and_loads_in_transformers(tmp_path, variant):
    start = save_with_byte_tokenizer(variant, tmp_path / "start")
    assert len(bertsmith.load(start).predict("The [MASK] hunts <mask>.")["masks"]) == 2
    for task in TASKS:
        rows, valid, folder = rows_for(task, 12), rows_for(task, 4, seed=1), tmp_path / task
        model = bertsmith.finetune(rows, folder, model=start, task=task, valid=valid, steps=1, **QUICK)
        if task != "multilabel":  # whose run scores each row with thresholds from the other rows
            assert model.evaluate(valid)["metrics"] == pytest.approx(model.run["metrics"], rel=1e-5, abs=0.01)
        assert "Ġ" not in model.explain(as_input(rows[0]))
        vectors = bertsmith.load(folder, precision="int8").embed("The owl."), model.embed("The owl.")
        assert np.corrcoef(*vectors)[0, 1] > 0.99
        (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
        assert name.startswith(VARIANTS[variant][0])
        _, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"]
)
def test_public_models_fill_masks_as_in_transformers(name):
    fill = transformers.pipeline("fill-mask", hub(name))
    expected = fill(f"The capital of France is {fill.tokenizer.mask_token}.")
    (found,) = bertsmith.load(name, precision="fp32").predict("The capital of France is [MASK].")["masks"]
    assert found[0]["token"].strip() == "Paris"
    assert [guess["score"] for guess in found] == pytest.approx([guess["score"] for guess in expected], rel=1e-3)
