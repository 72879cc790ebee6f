"""The baseline of benchmarks/ablation.py must be what it claims to be."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from left_to_right import CausalBert, NextToken

from bertsmith.pretraining.masking import Masker
from bertsmith.runtime.hardware import CPU
from support.oracle import open_ours, padded, padded_inputs, random_batch, random_reference, save_reference


@torch.no_grad()
def test_the_causal_models_vectors_and_loss_are_those_of_a_decoder_in_transformers(tmp_path):
    network = random_reference(transformers.BertForMaskedLM)
    model = open_ours(save_reference(network, tmp_path))
    decoder = random_reference(transformers.BertLMHeadModel, is_decoder=True)
    decoder.load_state_dict(network.state_dict())
    model.network.bert = CausalBert.sharing(model.network.bert).eval()
    packed = random_batch([9, 200, 4, 30])
    packed = replace(packed, segments=np.zeros_like(packed.segments))
    labels = np.where(packed.positions < packed.lengths[packed.text_of_row] - 1, packed.ids, -100)
    inputs = padded_inputs(packed)
    expected = decoder(**inputs, labels=padded(packed, labels, -100), output_hidden_states=True)
    vectors = expected.hidden_states[-1][inputs["attention_mask"].bool()]
    torch.testing.assert_close(model.network.bert.encode(packed), vectors, atol=1e-5, rtol=0)
    masked = Masker(model.tokenizer, 0.3)(packed, np.zeros(4), np.random.default_rng(0))
    (loss,) = NextToken(SimpleNamespace(model=model), CPU).losses(SimpleNamespace(batches=[masked]))
    assert float(loss()) == pytest.approx(float(expected.loss), abs=1e-5)
