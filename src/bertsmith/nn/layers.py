"""New layers, with BERT's starting weights: normal with a small standard deviation, and biases of zero."""

import torch
from torch import nn

from bertsmith.kernels.linear import Linear
from bertsmith.nn.config import BertConfig


def table(rows: int, columns: int, config: BertConfig) -> nn.Parameter:
    weight = torch.empty(rows, columns)
    if not weight.is_meta:  # a model that is about to be loaded has shapes only
        weight.normal_(std=config.initializer_range)
    return nn.Parameter(weight)


def dense(inputs: int, outputs: int, config: BertConfig) -> Linear:
    layer = Linear(inputs, outputs, device="meta")
    layer.weight = table(outputs, inputs, config)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


def layer_norm(width: int, config: BertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(width, config.layer_norm_eps)
