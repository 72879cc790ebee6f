"""Making a copy of a model that is optimized for inference and cannot be trained. The original is unchanged."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.kernels.fused_ops import LayerNorm
from bertsmith.kernels.packed_linear import PackedLinear, PlainLinear, float_linear, int8_linear, int16_linear
from bertsmith.nn.batch import pack
from bertsmith.nn.bert import Block
from bertsmith.runtime import native
from bertsmith.runtime.hardware import Hardware

# The texts that int8 is calibrated on, and that an export is checked on. They are the same for every user.
SAMPLES: list[tuple[str, str | None]] = [
    ("Hello.", None),
    ("I wouldn't watch it again: the plot is slow, and the jokes are awful!", None),
    ("服务很周到，房间也干净，就是离地铁站有点远。", None),
    (
        "When did Marie Curie move to Paris?",
        "She left Warsaw in 1891 to study physics at the Sorbonne (then the University of Paris), where she later "
        "became the first woman to teach. Her work on radium won two Nobel Prizes.",
    ),
    ("长江有多长？", "长江全长约6300公里，流入东海。"),
    ("The drug lowered blood pressure by 12% in older patients, but had no effect on their sleep.", None),
]


@torch.no_grad()
def optimize_for_inference(model: TrainedBert, hardware: Hardware) -> TrainedBert:
    """Swaps the blocks' linear layers for packed or quantized ones. Embeddings and heads stay in fp32."""
    fast = _copy_sharing_weights(model, hardware.device)
    bert = fast.network.bert
    if hardware.device.type != "cpu":
        for layer in _linear_layers(bert.blocks).values():
            layer.to(hardware.dtype)
        return fast

    dtype = hardware.for_inference().product_type
    kernels = native.for_type(dtype)
    samples = _sample_inputs(fast) if dtype == torch.int8 else {}

    def packed(*layers: nn.Linear, after_activation: bool = False) -> nn.Module:
        if kernels is None:
            return PlainLinear(layers, hardware.dtype)
        if dtype == torch.int8:
            return int8_linear(kernels, layers, samples[layers[0]], after_activation)
        if dtype == torch.int16:
            return int16_linear(kernels, layers)
        return float_linear(kernels, layers, dtype)

    for block in bert.blocks:
        assert isinstance(block, Block)
        layers = _linear_layers(block)
        block.joined_qkv = packed(layers.pop("query"), layers.pop("key"), layers.pop("value"))
        for name, layer in layers.items():
            setattr(block, name, packed(layer, after_activation=name == "contract" and not block.gate))
        if not bert.architecture.norm_first:
            block.attention_norm = _fuse_norm(block.attention_output, block.attention_norm)
            block.output_norm = _fuse_norm(block.contract, block.output_norm)
    bert.planner.for_cpu_inference = True
    return fast


def _fuse_norm(layer: nn.Module, norm: nn.Module) -> nn.Module:
    """Fuses a norm into the layer before it, if the layer can take it. Returns what runs in the norm's place."""
    if not (isinstance(layer, PackedLinear) and isinstance(norm, LayerNorm)):
        return norm
    layer.absorb(norm)
    return nn.Identity()


def _copy_sharing_weights(model: TrainedBert, device: torch.device) -> TrainedBert:
    """Returns new modules around the same memory, unless the weights must move to another device."""
    networks = nn.ModuleList([model.network, model.head.network] if model.head else [model.network])
    shared = {id(weight): nn.Parameter(weight.to(device), requires_grad=False) for weight in networks.parameters()}
    network, head = deepcopy((model.network, model.head), shared)
    network.eval()
    if head:
        head.network.eval()
    return replace(model, network=network, head=head)


def _linear_layers(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}


def _sample_inputs(model: TrainedBert) -> dict[nn.Module, Tensor]:
    """Returns each linear layer's input when the model runs on the sample texts."""
    bert = model.network.bert
    rows = [model.tokenizer.tokenize(text, pair) for text, pair in SAMPLES]
    has_segments = bert.config.type_vocab_size > 1
    first_lengths = [row["segments"].count(0) if has_segments else model.positions for row in rows]
    batch = pack([row["ids"][: model.positions] for row in rows], first_lengths)
    inputs: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[layer] = arguments[0][: len(batch.ids)]

    hooks = [layer.register_forward_pre_hook(record) for layer in _linear_layers(bert.blocks).values()]
    bert.encode(batch)
    for hook in hooks:
        hook.remove()
    return inputs
