"""BERT's network made to read as GPT does (Radford et al., 2018): each token sees only those before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from bertsmith.indexing import Ints
from bertsmith.kernels.fused_ops import word_loss
from bertsmith.nn.batch import PackedBatch
from bertsmith.nn.bert import Bert
from bertsmith.nn.layout import Layout
from bertsmith.pretraining.masking import MaskedBatch
from bertsmith.pretraining.objective import Pretraining
from bertsmith.pretraining.stream import MaskedStep, Stream
from bertsmith.runtime.hardware import Hardware
from bertsmith.tasks.classify import Classify
from bertsmith.tasks.predictor import Window
from bertsmith.tasks.tag import Tag
from bertsmith.text.tokenizer import CountingTokenizer
from bertsmith.training.budget import Progress
from bertsmith.training.optimizer import Loss


class CausalBert(Bert):
    @staticmethod
    def sharing(bert: Bert) -> "CausalBert":
        with torch.device("meta"):
            causal = CausalBert(bert.config)
        causal.embeddings, causal.blocks, causal.pooler = bert.embeddings, bert.blocks, bert.pooler
        return causal

    def lay_out(self, batch: PackedBatch, rows: Ints | None) -> Layout:
        layout = super().lay_out(batch, None)
        by_distance = torch.tensor([0, 0, -1e9])  # before, at and after the query
        hiding_later_tokens = by_distance.expand(self.config.num_attention_heads, -1)

        def causal(query, key, value, window, bias, dropout):
            return layout.attention(len(hiding_later_tokens))(
                query, key, value, window, hiding_later_tokens, dropout
            )

        return replace(
            layout,
            attention=lambda _: causal,
            output_rows=layout.output_rows if rows is None else torch.from_numpy(rows),
        )


@dataclass(frozen=True)
class NextToken:
    """An objective on the examples of `masked`, with their masks taken off."""

    masked: Pretraining
    hardware: Hardware

    def steps(self, cursor: Sequence[int]) -> Iterator[MaskedStep]:
        return self.masked.steps(cursor)

    def losses(self, step: MaskedStep) -> list[Loss]:
        targets = sum(len(_predicting_rows(batch.packed)) for batch in step.batches)
        return [partial(self._loss, batch, targets) for batch in step.batches]

    def _loss(self, batch: MaskedBatch, among: int) -> Tensor:
        model, ids, rows = self.masked.model, batch.packed.ids.copy(), _predicting_rows(batch.packed)
        ids[batch.rows] = batch.targets
        head, bert = model.network.masked_word, model.network.bert
        with self.hardware.autocast():
            x = bert.encode(replace(batch.packed, ids=ids), rows, tied=True)
            targets, words = torch.from_numpy(ids[rows + 1]), len(model.tokenizer)
            return (
                word_loss(
                    head(x).to(x.dtype),
                    bert.embeddings.tokens,
                    head.bias,
                    targets,
                    words,
                    self.hardware.integer_dtype,
                )
                / among
            )

    @torch.no_grad()
    def validate(self, progress: Progress, quick: bool) -> dict[str, float]:
        self.masked.model.network.eval()
        stream: Stream = replace(self.masked.stream, part=self.masked.valid)
        steps = takewhile(lambda step: step.cursor.epoch == 0, stream.steps())
        batches = [batch for step in steps for batch in step.batches]
        targets = sum(len(_predicting_rows(batch.packed)) for batch in batches)
        return {"next_token_loss": sum(float(self._loss(batch, targets)) for batch in batches)}


def _predicting_rows(batch: PackedBatch) -> Ints:
    """Those that a token of the text follows. The end token is no target, as it is none for masked words."""
    return np.flatnonzero(batch.positions < batch.lengths[batch.text_of_row] - 2)


class ClassifyAtTheEnd(Classify):
    """The first token has seen nothing of the text, and the last has seen it all."""

    def split_into_windows(self, sides: list[list[int]], prompt: Sequence[int] = ()) -> list[Window]:
        return [
            window._replace(rows=(len(window.ids) - 1,)) for window in super().split_into_windows(sides, prompt)
        ]


class TagAtTheEnd(Tag):
    """Likewise for a word, whose first piece has not seen the rest of it."""

    def _words(self, text: str, encoder: CountingTokenizer) -> tuple[list[int], dict[int, tuple[int, int]]]:
        ids, words = super()._words(text, encoder)
        afters = [*words, len(ids)][1:]
        return ids, {after - 1: place for after, place in zip(afters, words.values(), strict=True)}
