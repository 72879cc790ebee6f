"""Pruned blocks, against `transformers` on the standard folder that holds them as zeros."""

import pytest
import torch

import bertsmith
from bertsmith.checkpoint.folder import write_model
from bertsmith.explain import attention_maps
from bertsmith.inference.loaded import optimize_for_inference
from bertsmith.nn.memory import describe_shape
from bertsmith.runtime import native
from bertsmith.runtime.hardware import CPU, Hardware
from support.families import BATCH, VARIANTS, our_outputs, pruned_model, reference_class, their_outputs
from support.oracle import open_ours, random_batch
from support.tasks import QUICK, rows_for

EXACT = {"atol": 1e-5, "rtol": 0}


def saved(model, folder):
    folder.mkdir()
    write_model(folder, model)
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("suffix", ["ForMaskedLM", "ForSequenceClassification"])
def test_transformers_gives_the_same_outputs_and_the_zeros_are_cut_out_again(
    tmp_path, monkeypatch, variant, suffix
):
    model = pruned_model(variant, suffix, tmp_path / "whole")
    folder = saved(model, tmp_path / "pruned")
    expected = their_outputs(reference_class(variant, suffix).from_pretrained(folder))
    again = open_ours(folder)
    assert (
        again.network.config.block_shapes[:2] == (((1, 3), 0), ((), 4))
        and again.network.config.intermediate_size == 4
    )
    for kernels in (native.for_type, lambda dtype: None):
        monkeypatch.setattr(native, "for_type", kernels)
        torch.testing.assert_close(our_outputs(model), expected, **EXACT)
        with torch.no_grad():
            torch.testing.assert_close(our_outputs(optimize_for_inference(again, CPU)), expected, **EXACT)


@pytest.mark.parametrize("precision", ["bf16", "int16", "int8"])
def test_it_runs_in_each_precision(tmp_path, precision):
    model, hardware = pruned_model("bert", "ForTokenClassification", tmp_path), Hardware.choose("cpu", precision)
    expected = our_outputs(model)
    with torch.no_grad(), hardware.autocast():
        torch.testing.assert_close(
            our_outputs(optimize_for_inference(model, hardware)), expected, atol=0.06, rtol=0
        )


def test_pruning_a_head_is_zeroing_its_values(tmp_path):
    """So a kept head has its own place, and in MPNet its own bias by distance."""
    model = pruned_model("mpnet", "ForTokenClassification", tmp_path)
    reference = reference_class("mpnet", "ForTokenClassification").from_pretrained(tmp_path)
    first, second = reference.mpnet.encoder.layer
    with torch.no_grad():
        first.attention.attn.o.weight.view(32, 4, 8)[:, [0, 2]] = 0
        first.output.dense.weight.zero_()
        second.attention.attn.o.weight.zero_()
        second.output.dense.weight[:, [unit for unit in range(48) if unit not in (0, 5, 6, 40)]] = 0
    torch.testing.assert_close(our_outputs(model, BATCH), their_outputs(reference), **EXACT)
    sums = attention_maps(model.network.bert, random_batch([5])).sum(-1).mean(-1)
    torch.testing.assert_close(sums, torch.tensor([[0.0, 1, 0, 1], [0, 0, 0, 0]]))


def test_it_is_fine_tuned_in_its_own_shape(tmp_path):
    model = pruned_model("bert", "ForMaskedLM", tmp_path / "whole")
    start = saved(model, tmp_path / "pruned")
    tuned = bertsmith.finetune(rows=rows_for("tag", 40), output=tmp_path / "tuned", model=start, steps=2, **QUICK)
    parts = tuned.info()["parameters_by_part"]
    # Three layers of 16 by 32 with their biases, one of 32 by 16, and two output biases. Likewise for 4 units.
    assert (parts["attention"], parts["feed_forward"]) == (3 * 528 + 512 + 64, 132 + 128 + 64)
    assert tuned.info()["parameters"] == describe_shape(model.network.config)["parameters"]
