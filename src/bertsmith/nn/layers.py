"""New layers, with BERT's starting weights: normal with a small standard deviation, and biases of zero."""

import torch
from torch import Tensor, nn

from bertsmith.kernels.layer_norm import LayerNorm
from bertsmith.kernels.linear import Linear
from bertsmith.nn.config import Architecture, BertConfig


def table(rows: int, columns: int, config: BertConfig) -> nn.Parameter:
    weight = torch.empty(rows, columns)
    if not weight.is_meta:  # a model that is about to be loaded has shapes only
        weight.normal_(std=config.initializer_range)
    return nn.Parameter(weight)


def dense(inputs: int, outputs: int, config: BertConfig, bias: bool = True) -> Linear:
    layer = Linear(inputs, outputs, bias=bias, device="meta")
    layer.weight = table(outputs, inputs, config)
    if bias:
        layer.bias = nn.Parameter(torch.zeros(outputs))
    return layer


def layer_norm(width: int, config: Architecture, present: bool = True) -> nn.Module:
    if not present:
        return nn.Identity()
    kind = _UnbiasedLayerNorm if config.unbiased_norm else LayerNorm
    return kind(width, config.layer_norm_eps, bias=config.norm_bias)


def low_precision(x: Tensor) -> Tensor:
    """In the type that the linear layers multiply in."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class _UnbiasedLayerNorm(nn.LayerNorm):
    """BERT-pytorch's. It also adds epsilon to the standard deviation, and not to the variance."""

    def forward(self, input: Tensor) -> Tensor:
        x = input.float()
        centred = x - x.mean(-1, keepdim=True)
        deviation = (centred.square().sum(-1, keepdim=True) / (x.shape[-1] - 1)).sqrt()
        return (self.weight * centred / (deviation + self.eps) + self.bias).to(input.dtype)
