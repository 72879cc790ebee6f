"""A sentence encoder as a search engine: one vector for a query, and one for each window of a document."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.search.nearest import Floats
from bertsmith.tasks.embed import Embed, unit
from bertsmith.tasks.protocol import Predictor, Window
from bertsmith.tasks.text_options import PLAIN, TextOptions
from bertsmith.text.readability import CountingTokenizer
from bertsmith.text.template import even_cuts

Ask = Callable[[Iterable[Sequence[str]], Predictor], Iterator[Any]]


class EmbedWindows:
    """Like `Embed`, but it gives [W, D]: each window's own vector."""

    takes_pieces: ClassVar[bool] = True

    def __init__(self, embed: Embed, as_units: bool) -> None:
        self.embed = embed
        self.outputs = embed.outputs
        self._as_units = as_units

    def windows(self, sides: Sequence[str], tokenizer: CountingTokenizer, remarks: Counter[str]) -> list[Window]:
        return self.embed.windows(sides, tokenizer, remarks)

    def read(self, vectors: Tensor) -> tuple[Tensor, int]:
        return self.embed.read(vectors)

    def answer(self, sides: Sequence[str], windows: list[Window], readings: list[tuple[Tensor, int]]) -> Floats:
        vectors = np.stack([self.embed.answer(sides, [], [reading]) for reading in readings])
        return unit(vectors) if self._as_units else vectors


class SearchEncoder:
    def __init__(self, model: TrainedBert, options: TextOptions = PLAIN) -> None:
        self._tokenizer = model.tokenizer
        pooling = model.pooling()
        self.similarity = pooling.similarity
        self.queries = Embed.of(model, options.for_queries(pooling.prompts))
        self._document_options = options.for_documents(pooling.prompts)
        self.documents = EmbedWindows(Embed.of(model, self._document_options), self.similarity == "cosine")
        self.width = self.queries.width

    def scaled(self, vectors: Floats) -> Floats:
        """Makes queries' vectors fit for `window_scores`."""
        return unit(vectors) if self.similarity == "cosine" else vectors

    def embed_queries(self, texts: Iterable[str], ask: Ask) -> Floats:
        row = np.dtype((np.float32, (self.width,)))
        return self.scaled(np.fromiter(ask(zip(texts), self.queries), row))

    def embed_documents(self, texts: Iterable[str], ask: Ask) -> Iterator[Floats]:
        return ask(zip(texts), self.documents)

    @property
    def document_settings(self) -> list[Any]:
        """All that a document's vectors depend on, beside the model."""
        embed = self.documents.embed
        return [
            embed.length,
            embed.prepare.prompt,
            self._document_options.truncate,
            self._document_options.keep_end,
        ]

    def passage(self, text: str, window: int) -> tuple[int, int]:
        """Where in a document one of its windows starts and ends."""
        embed = self.documents.embed
        prompt = embed.prepare.prompt
        prompt_ids, (ids,) = embed.prepare([text], CountingTokenizer(self._tokenizer, False), Counter())
        edges = even_cuts(0, len(ids), self._tokenizer.template.room(embed.length) - len(prompt_ids))
        if len(edges) == 2:
            return 0, len(text)
        first, last = (len(prompt_ids) + edge for edge in edges[window : window + 2])
        start, end = self._tokenizer.spans(prompt + text).characters(first, last)
        return max(0, start - len(prompt)), len(text) if window == len(edges) - 2 else end - len(prompt)
