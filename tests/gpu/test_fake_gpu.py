"""Types, devices and waits on the CUDA path, with fake tensors in place of a T4 and an H100."""

import pytest
import torch

import bertsmith
from bertsmith.inference.engine import Engine
from bertsmith.kernels.gpu_attention import PackedAttention
from bertsmith.nn.bert import Bert
from bertsmith.nn.config import BertConfig
from bertsmith.runtime.hardware import Hardware, to_device
from bertsmith.training.optimizer import total_norm
from support.fake_cuda import H100, T4, fake_gpu
from support.gpu import finetuning_on, pretraining_on
from support.oracle import random_batch
from support.tasks import TASKS, as_input, rows_for

GPUS = {"T4": T4, "H100": H100}


def the_gpu():
    return Hardware.choose("cuda:0", "auto")


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.tolist(),
        lambda x: x[0].item(),
        lambda x: bool(x.isfinite().all()),
        lambda x: x.cpu(),
        lambda x: x[torch.tensor([0, 1])],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_the_fake_gpu_sees_each_kind_of_wait(wait):
    with fake_gpu(T4) as gpu:
        x = to_device([1.0, 2.0], torch.device("cuda:0"))
        assert not gpu.waits
        wait(x)
        assert gpu.waits


@pytest.mark.parametrize(("name", "dtype"), [("T4", torch.float16), ("H100", torch.bfloat16)])
def test_every_block_reads_and_writes_low_precision(name, dtype):
    config = BertConfig(vocab_size=200, hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
    with fake_gpu(GPUS[name]):
        hardware = the_gpu()
        bert = Bert(config).to(hardware.device).eval()
        with hardware.autocast():
            layers = list(bert.hidden_states(random_batch([5, 9])))
            assert torch.nn.functional.layer_norm(layers[0], [64]).dtype == torch.float32  # CUDA's own rule
            assert isinstance(bert.lay_out(random_batch([5, 9]), None).attention(2), PackedAttention)
    assert [x.dtype for x in layers] == [dtype] * 3


def assert_steps_do_not_wait(gpu, trainer):
    gpu.events.clear()
    trainer.step()
    gpu.waits.clear()
    gpu.operators.clear()
    trainer.step()
    assert gpu.waits == []
    # The host reads the first step's loss only once the second step is in the queue.
    assert gpu.events == [("record", 0), ("record", 1), ("wait", 0)]
    assert gpu.operators.count("_foreach_norm") == 1 and "_fused_adamw_" in gpu.operators


@pytest.mark.parametrize(
    ("name", "recipe", "attention"),
    [
        ("T4", "fast", "_efficient_attention_forward"),
        ("T4", "paper", "index_fill_"),  # with dropout, its texts are padded
        ("H100", "fast", "_flash_attention_forward"),
        ("H100", "paper", "_flash_attention_forward"),
    ],
)
def test_a_step_of_pretraining_never_waits(corpus_file, name, recipe, attention):
    with fake_gpu(GPUS[name]) as gpu:
        assert_steps_do_not_wait(gpu, pretraining_on(the_gpu(), corpus_file, recipe=recipe))
    assert attention in gpu.operators


def test_the_overlap_loss_never_waits(corpus_file):
    with fake_gpu(GPUS["T4"]) as gpu:
        trainer = pretraining_on(the_gpu(), corpus_file, heads=2)
        assert trainer.objective.loss.overlap
        assert_steps_do_not_wait(gpu, trainer)


@pytest.mark.parametrize(("name", "task"), [("T4", "classify"), *(("H100", task) for task in TASKS)])
def test_a_step_of_finetuning_never_waits(trained, name, task):
    with fake_gpu(GPUS[name]) as gpu:
        assert_steps_do_not_wait(gpu, finetuning_on(the_gpu(), trained, task))


def test_the_norm_of_many_gradients_takes_few_launches():
    with fake_gpu(H100) as gpu:
        gradients = [torch.empty(3, size, device="cuda:0") for size in range(1, 50)]
        gpu.operators.clear()
        total_norm(gradients)
    assert len(gpu.operators) <= 3


@pytest.mark.parametrize("task", ["embed", "fill", "next", "classify", "tag", "qa", "similarity"])
def test_inference_copies_back_once_a_batch_and_never_waits_for_an_input(trained, tuned, task):
    folder = tuned(task) if task in TASKS else trained
    inputs = {
        "embed": ["The owl hunts."] * 40,
        "fill": ["The [MASK] hunts."] * 40,
        "next": [{"text": "The owl hunts.", "pair": "It sleeps."}] * 40,
    }.get(task) or [as_input(row) for row in rows_for(task, 40)]
    with fake_gpu(T4) as gpu:
        model = bertsmith.load(folder, device="cuda:0")
        gpu.waits.clear()
        answers = model.embed(inputs) if task == "embed" else model.predict(inputs)
    assert len(answers) == 40
    assert gpu.waits == []
    assert gpu.events == [("record", 0), ("wait", 0)]


def test_the_next_batch_is_tokenized_and_queued_before_the_host_waits_for_one(trained, monkeypatch):
    monkeypatch.setattr(Engine, "batch_tokens", 3000)
    with fake_gpu(T4) as gpu:
        model = bertsmith.load(trained, device="cuda:0")
        assert len(model.embed(["The owl hunts mice in the barn."] * 800)) == 800
    assert gpu.events == [("record", 0), ("record", 1), ("wait", 0), ("record", 2), ("wait", 1), ("wait", 2)]


def test_the_other_uses_of_a_model_never_mix_devices(trained, tuned, tmp_path):
    classifier, text = tuned("classify"), "The owl hunts mice."
    with fake_gpu(T4):
        model = bertsmith.load(trained, device="cuda:0")
        assert len(model.predict(text, task="likelihood")["tokens"]) >= 5
        model.explain(text, output=tmp_path / "pretrained.html")
        bertsmith.load(classifier, device="cuda:0").explain(text, output=tmp_path / "classifier.html")
    assert len(list(tmp_path.glob("*.html"))) == 2
