"""The model of memory, against the tensors that a real step holds."""

import pytest
import torch

from bertsmith.nn.batch import pack
from bertsmith.nn.bert import Bert
from bertsmith.nn.config import BertConfig
from bertsmith.nn.memory import min_training_bytes, parameter_bytes
from bertsmith.runtime import native
from bertsmith.runtime.hardware import CPU, Hardware
from support.gpu import pretraining_on


def set_up(corpus_file, recipe):
    return pretraining_on(CPU, corpus_file, max_length=64, batch_tokens=4000, recipe=recipe)


def bytes_kept_for_backward(compute_loss, network):
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        compute_loss()
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


def test_the_parameters_take_what_adamw_holds(corpus_file):
    network = set_up(corpus_file, "paper").network
    optimizer = torch.optim.AdamW(network.parameters())
    sum(parameter.sum() for parameter in network.parameters()).backward()
    optimizer.step()
    held = sum(
        tensor.nbytes
        for parameter, state in optimizer.state.items()
        for tensor in (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])
    )
    assert parameter_bytes(network.config) == min_training_bytes(network.config, 0, CPU) == held


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_long_text_is_not_refused_for_memory_that_it_does_not_need(is_plain):
    length = 1000
    config = BertConfig(
        vocab_size=10,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=128,
        max_position_embeddings=length,
    )
    bert = Bert(config)
    with native.using(None if is_plain else native.active()):
        kept = bytes_kept_for_backward(lambda: bert.encode(pack([[5] * length], [length])), bert)
        least = min_training_bytes(config, length, CPU) - parameter_bytes(config)
    assert kept / 5 < least < kept


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_a_step_that_would_not_fit_is_cut_into_micro_batches_that_do(corpus_file, monkeypatch, recipe):
    def largest_micro_batch(memory):
        monkeypatch.setattr(Hardware, "memory", memory)
        trainer = set_up(corpus_file, recipe)
        network = trainer.network.train(trainer.dropout)
        losses = trainer.objective.losses(next(trainer.objective.steps(())))
        return max(bytes_kept_for_backward(loss, network) for loss in losses), parameter_bytes(network.config)

    whole_step, weights = largest_micro_batch(2**40)
    spare = whole_step // 2
    micro_batch, _ = largest_micro_batch(weights + spare)
    assert spare / 5 < micro_batch < spare
