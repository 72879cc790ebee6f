"""An encoder that will not learn any more, made ready to answer quickly."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.indexing import Ints, round_up
from bertsmith.inference.sample import sample_batch
from bertsmith.kernels.packed_linear import Int8Linear, PackedLinear
from bertsmith.nn.attention import SMALL_PRODUCT, Attention, Boundaries, attend
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import Bert, Block
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert


@dataclass(frozen=True)
class SameLengthAttention:
    """Attention with no padding and no mask: neighbouring texts of one length are a grid as they stand."""

    runs: list[tuple[int, slice, slice]]  # how many texts, their rows among the queries, and among the keys
    heads: int

    @staticmethod
    def of(queries: Ints, keys: Ints, heads: int) -> "SameLengthAttention":
        """From how many of each there are in each text."""
        changes = np.flatnonzero((np.diff(queries) != 0) | (np.diff(keys) != 0)) + 1
        edges = np.concatenate([[0], changes, [len(keys)]])
        texts, query_at, key_at = (
            a.tolist() for a in (np.diff(edges), *(np.append(0, n.cumsum())[edges] for n in (queries, keys)))
        )
        runs = [(count, slice(*query_at[n : n + 2]), slice(*key_at[n : n + 2])) for n, count in enumerate(texts)]
        return SameLengthAttention([run for run in runs if run[1].stop > run[1].start], heads)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result = query.new_zeros(query.shape)
        for texts, asking, asked in self.runs:
            q, k, v = (
                self._grid(query, texts, asking),
                self._grid(key, texts, asked),
                self._grid(value, texts, asked),
            )
            if q.dtype == torch.bfloat16 and q.numel() // texts * k.shape[2] >= SMALL_PRODUCT:
                attended = (q * q.shape[3] ** -0.5 @ k.mT).softmax(-1) @ v
            else:
                attended = functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
            self._grid(result, texts, asking).copy_(attended)
        return result

    def _grid(self, x: Tensor, texts: int, rows: slice) -> Tensor:
        """A view [texts, heads, length, D]. It is one operation, because a short text pays for their number."""
        length, width, step = (rows.stop - rows.start) // texts, x.shape[1] // self.heads, x.stride(0)
        start = x.storage_offset() + rows.start * step
        return x.as_strided((texts, self.heads, length, width), (length * step, width, step, 1), start)


class FixedBlock(nn.Module):
    """`Block`, for the CPU. Only the `last` one can update some rows and not others."""

    def __init__(self, block: Block, last: bool, dtype: torch.dtype, samples: dict[nn.Module, Tensor]) -> None:
        super().__init__()

        def product(*layers: nn.Linear) -> PackedLinear | Int8Linear:
            if samples:
                return Int8Linear(list(layers), samples[layers[0]], activated=layers[0] is block.contract)
            return PackedLinear(list(layers), dtype)

        self.config, self.attention_norm, self.output_norm = block.config, block.attention_norm, block.output_norm
        self._query = product(block.query) if last else None
        self._projections = product(*[block.query] * (not last), block.key, block.value)
        self._attention_output = product(block.attention_output)
        self._expand, self._contract = product(block.expand), product(block.contract)

    def forward(self, x: Tensor, context: Tensor, boundaries: Boundaries | Attention) -> Tensor:
        *queries, key, value = self._projections(context).chunk(2 if self._query else 3, dim=1)
        attended = attend(self._query(x) if self._query else queries[0], key, value, boundaries, 0)
        x = _normalised(self._attention_output(attended, residual=x), self.attention_norm)
        return _normalised(self._contract(self._expand(x, self.config.hidden_act), residual=x), self.output_norm)


def _normalised(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    return torch.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _rows_with_filler(rows: int) -> int:
    """Kernels are compiled for each number of rows. A short text cannot afford much filler, and a long one can."""
    return round_up(rows, min(16, 2 ** max(0, rows.bit_length() - 5)))


class FixedBert(Bert):
    def __init__(self, bert: Bert, dtype: torch.dtype, samples: dict[nn.Module, Tensor]) -> None:
        """It takes over the parts of `bert`, a block at a time, so that memory holds one copy."""
        nn.Module.__init__(self)
        self.config, self.embeddings, self.pooler = bert.config, bert.embeddings, bert.pooler
        self.blocks = bert.blocks
        for index in range(len(self.blocks)):
            block = self.blocks[index]
            assert isinstance(block, Block)
            self.blocks[index] = FixedBlock(block, index == len(self.blocks) - 1, dtype, samples)

    def encode(
        self, batch: PackedBatch, rows: Ints | None = None, *, tied: bool = False, tokens: Tensor | None = None
    ) -> Tensor:
        x = self.embeddings(batch)[: _rows_with_filler(len(batch.ids))]
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return self._through_blocks(x, batch, rows)

    def _through_blocks(self, x: Tensor, batch: PackedBatch, rows: Ints | None) -> Tensor:
        heads, lengths = self.config.num_attention_heads, batch.lengths
        runs = SameLengthAttention.of(lengths, lengths, heads)
        *earlier, last = self.blocks
        for block in earlier:
            x = block(x, x, runs)
        if rows is None:
            return last(x, x, runs)[: len(batch.ids)]
        order = np.argsort(rows, kind="stable")
        wanted = x[np.pad(rows[order], (0, _rows_with_filler(len(rows)) - len(rows)))]
        runs = SameLengthAttention.of(np.bincount(batch.owners[rows], minlength=len(lengths)), lengths, heads)
        return last(wanted, x, runs)[np.argsort(order)]


@torch.no_grad()
def fix_for_inference(model: TrainedBert, hardware: Hardware) -> None:
    """The norms and the heads stay in fp32."""
    networks = [model.network, *([model.head.network] if model.head else [])]
    for network in networks:
        network.to(hardware.device).eval().requires_grad_(False)
    bert = model.network.bert
    if hardware.device.type != "cpu":
        for layer in _linear_layers(bert):
            layer.to(hardware.dtype)
        return
    fixed = FixedBert(bert, hardware.dtype, _sample_inputs(model) if hardware.precision == "int8" else {})
    for network in networks:
        network.set_submodule("bert", fixed.eval())


def _linear_layers(bert: Bert) -> list[nn.Linear]:
    return [layer for layer in bert.blocks.modules() if isinstance(layer, nn.Linear)]


def _sample_inputs(model: TrainedBert) -> dict[nn.Module, Tensor]:
    """What each linear layer reads of the sample text."""
    bert, inputs = model.network.bert, dict[nn.Module, Tensor]()
    batch = sample_batch(model.tokenizer, model.positions, pairs=bert.config.type_vocab_size > 1)
    hooks = [
        layer.register_forward_pre_hook(lambda layer, given: inputs.update({layer: given[0][: len(batch.ids)]}))
        for layer in _linear_layers(bert)
    ]
    bert.encode(batch)
    for hook in hooks:
        hook.remove()
    return inputs
