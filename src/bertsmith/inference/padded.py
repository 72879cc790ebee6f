"""A model as other runtimes take it: from padded tensors, through the same blocks and heads."""

import torch
from torch import Tensor, nn

from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.layout import Layout
from bertsmith.nn.task_bert import TaskBert
from bertsmith.store.folder import MASKED_WORD, TrainedBert
from bertsmith.task_table import PRETRAINING_TASK, gives_embeddings

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
PROMPT_LENGTH = "prompt_length"  # [B]: how many tokens at the start of each row stay out of the pooling


class PaddedModel(nn.Module):
    def __init__(self, model: TrainedBert) -> None:
        super().__init__()
        head = model.own_head
        self.network, self.head = model.network, head.network if head else None
        self.words = len(model.tokenizer)
        self.fills_masks = not head and MASKED_WORD in model.heads
        self.pooling = model.pooling() if not head or gives_embeddings(head.settings.task) else None
        self.inputs = list(INPUTS)
        if self.pooling and self.pooling.prompts and not self.pooling.include_prompt:
            self.inputs.append(PROMPT_LENGTH)
        self.task = PRETRAINING_TASK if self.fills_masks else None
        if head:
            self.task = head.settings.task
            self.outputs = list(head.settings.spec.onnx_outputs)
        else:
            self.outputs = ["logits", "embeddings"] if self.fills_masks else ["embeddings"]
        self.eval().requires_grad_(False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor, prompt_length: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        bert, head, real = self.network.bert, self.head, attention_mask.float()[:, :, None]
        positions = torch.arange(input_ids.shape[1])
        # A row's padding counts as a second text, which the first cannot see.
        attention = PlainAttention(attention_mask, positions, bert.config.num_attention_heads)
        layers = list(bert.layers(Layout(input_ids, token_type_ids, positions, attention)))
        x = layers[-1]
        if head and head.mix:
            x = head.read(torch.stack([_gather(head, layer, real) for layer in layers], dim=-1))
        elif head:
            x = head.read(_gather(head, x, real))
        if not self.pooling:
            return x.unbind(-1) if len(self.outputs) > 1 else (x,)
        if prompt_length is not None:
            real = real * (positions >= prompt_length[:, None])[:, :, None]
        vectors = self.pooling.finish(_pool(self.pooling.mode, x, real))
        return (self.network.word_logits(x, self.words), vectors) if self.fills_masks else (vectors,)


def _gather(head: TaskBert, x: Tensor, real: Tensor) -> Tensor:
    """As `TaskBert.gather`, from [B, L, H]."""
    if head.reads_mean:
        return _mean(x, real)
    return x[:, 0] if head.pooled else x


def _pool(mode: str, x: Tensor, real: Tensor) -> Tensor:
    if mode == "max":
        return (x + (real - 1) * 1e9).amax(1)
    if mode == "cls":
        real = real * (real.cumsum(1) == 1)  # the first token that counts
    return _mean(x, real)


def _mean(x: Tensor, real: Tensor) -> Tensor:
    return (x * real).sum(1) / real.sum(1)
