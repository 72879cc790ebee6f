"""Our network against `transformers`, on tiny random models."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import bertsmith
from bertsmith.checkpoint.folder import write_model
from bertsmith.checkpoint.weights import standard_name
from bertsmith.nn.batch import PackedBatch
from bertsmith.pretraining.masking import MaskedBatch
from bertsmith.pretraining.objective import PretrainingLoss, SampledSoftmax
from bertsmith.pretraining.stream import Cursor, MaskedStep
from bertsmith.runtime.hardware import CPU, Hardware
from support.oracle import (
    TOKENS,
    assert_same_logits,
    open_ours,
    padded,
    padded_inputs,
    random_batch,
    random_reference,
    save_reference,
)

EXACT = {"atol": 1e-5, "rtol": 0}
# Far enough apart to fall into several attention groups.
MIXED_LENGTHS = [2, 256, 17, 90, 3, 255, 64, 9, 130, 33]


@pytest.fixture(scope="module", params=["saved by transformers", "saved by us"])
def both_models(request, tmp_path_factory):
    reference = random_reference()
    ours = open_ours(save_reference(reference, tmp_path_factory.mktemp("theirs")))
    if request.param == "saved by us":
        with torch.no_grad(), CPU.seeded(1):
            for parameter in ours.network.parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))
        write_model(folder := tmp_path_factory.mktemp("ours"), ours)
        reference, report = transformers.BertForPreTraining.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
    return ours, reference.eval()


def masked(packed, seed=0):
    generator = np.random.default_rng(seed)
    rows = np.flatnonzero(generator.random(len(packed.ids)) < 0.3)
    targets = generator.integers(len(TOKENS), size=len(rows))
    return MaskedBatch(packed, rows, targets, np.arange(len(packed.lengths)) % 2)


def our_loss(ours, *batches, hardware=CPU, **options):
    ours.network.zero_grad()
    step = MaskedStep.of(list(batches), 0, Cursor(), 0)
    loss = sum(
        part()
        for part in PretrainingLoss(ours.network, len(TOKENS), hardware, 100, **options).per_micro_batch(step)
    )
    loss.backward()
    return loss, {standard_name(name): p.grad.clone() for name, p in ours.network.named_parameters()}


def reference_loss(reference, batch):
    labels = np.full(len(batch.packed.ids), -100)
    labels[batch.rows] = batch.targets
    reference.zero_grad()
    loss = reference(
        **padded_inputs(batch.packed),
        labels=padded(batch.packed, labels, -100),
        next_sentence_label=torch.from_numpy(batch.next_labels),
    ).loss
    loss.backward()
    return loss, {name: p.grad for name, p in reference.named_parameters()}


def test_logits_are_equal_at_mixed_lengths(both_models):
    assert_same_logits(*both_models, random_batch(MIXED_LENGTHS), 1e-5)


@given(lengths=st.lists(st.integers(1, 200), min_size=1, max_size=12))
def test_logits_are_equal_however_the_lengths_fall(both_models, lengths):
    assert_same_logits(*both_models, random_batch(lengths), 1e-5)


def test_loss_and_every_gradient_are_equal(both_models):
    batch = masked(random_batch(MIXED_LENGTHS))
    torch.testing.assert_close(our_loss(both_models[0], batch), reference_loss(both_models[1], batch), **EXACT)


def test_the_next_sentence_weight_scales_that_loss_alone(both_models):
    batch = masked(random_batch(MIXED_LENGTHS))
    _, gradients = our_loss(both_models[0], batch, nsp_weight=0.1)
    _, unweighted = reference_loss(both_models[1], batch)
    for name, weight in (("cls.seq_relationship.weight", 0.1), ("cls.predictions.bias", 1)):
        torch.testing.assert_close(gradients[name], weight * unweighted[name], **EXACT)


def test_a_sampled_softmax_is_that_of_transformers_on_the_candidates_corrected_logits(both_models):
    ours, reference = both_models
    batch = masked(random_batch([12, 20]))
    sampler = SampledSoftmax(np.arange(len(TOKENS)) + 1, draws=len(TOKENS) // 10)
    ids, log_probabilities, _ = sampler(batch.targets)
    assert len(ids) < len(TOKENS) / 2

    def keep_candidates(_module, _inputs, logits):
        correction = torch.full((logits.shape[-1],), -torch.inf)
        correction[ids] = -torch.from_numpy(log_probabilities)
        return logits + correction

    with reference.cls.predictions.register_forward_hook(keep_candidates):
        expected = reference_loss(reference, batch)
    torch.testing.assert_close(our_loss(ours, batch, sampled_softmax=sampler), expected, **EXACT)


def test_micro_batches_give_the_gradients_of_the_whole_batch(both_models):
    whole = masked(random_batch([4, 9, 30, 70]))
    packed, parts = whole.packed, []
    for text, start in enumerate(packed.starts):
        own, chosen = packed.text_of_row == text, packed.text_of_row[whole.rows] == text
        alone = PackedBatch(packed.ids[own], packed.segments[own], packed.positions[own], packed.lengths[[text]])
        parts.append(
            MaskedBatch(alone, whole.rows[chosen] - start, whole.targets[chosen], whole.next_labels[[text]])
        )
    torch.testing.assert_close(our_loss(both_models[0], *parts), reference_loss(both_models[1], whole), **EXACT)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_stays_finite_and_close_with_lengths_2_and_256(both_models, precision):
    batch = masked(random_batch([2, 256]))
    loss, gradients = our_loss(both_models[0], batch, hardware=Hardware(CPU.device, precision))
    expected_loss, expected = reference_loss(both_models[1], batch)
    assert loss.item() == pytest.approx(expected_loss.item(), abs=0.03)
    ours, theirs = (torch.cat([by_name[name].flatten() for name in expected]) for by_name in (gradients, expected))
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.999


@pytest.mark.parametrize("label", [0, 1])
def test_each_next_sentence_class_pulls_towards_itself(both_models, label):
    batch = masked(random_batch([12]))
    _, gradients = our_loss(both_models[0], MaskedBatch(batch.packed, batch.rows, batch.targets, np.array([label])))
    bias = gradients["cls.seq_relationship.bias"]
    assert bias[label] < 0 < bias[1 - label]


def test_the_public_encoder_takes_padded_tensors_with_any_mask(both_models):
    ours, reference = both_models
    assert isinstance(ours.network.bert, bertsmith.Bert)
    inputs = padded_inputs(random_batch([5, 12, 9]))
    inputs["attention_mask"][1, 4:7] = 0
    real = inputs["attention_mask"].bool()
    got, expected = ours.network.bert(**inputs), reference.bert(**inputs)
    torch.testing.assert_close(got.last_hidden_state[real], expected.last_hidden_state[real], **EXACT)
    torch.testing.assert_close(got.pooler_output, expected.pooler_output, **EXACT)


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_pytorch_tanh", "relu"])
def test_other_activations(tmp_path, activation):
    reference = random_reference(hidden_act=activation, layer_norm_eps=1e-3)
    assert_same_logits(open_ours(save_reference(reference, tmp_path)), reference, random_batch([7, 20]), 1e-5)
