"""A model's vectors for a set of documents, through the cache."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice, tee

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.retrieval.documents import Documents
from bertsmith.disk.paths import hash_values
from bertsmith.inference.engine import Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.notes import counted, warn
from bertsmith.retrieval.nearest import Floats
from bertsmith.retrieval.vector_cache import VectorIndex, index_of
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.pretrained.passages import SearchEncoder
from bertsmith.text.readability import check_readable, why_unreadable
from bertsmith.text.tokenizer import Tokenizer

_FORMAT = 2  # of the cache's files, of how a text is cut into windows, and of which texts are unreadable
_SAMPLED_DOCUMENTS = 1000
_TEXTS_AT_ONCE = 64


class Indexer:
    def __init__(self, stored: TrainedBert, engine: Engine) -> None:
        """`engine` runs the fast copy of `stored`."""
        self._stored = stored
        self.engine = engine

    @staticmethod
    def during_training(model: TrainedBert, hardware: Hardware) -> "Indexer":
        """For the weights as they are now. It shares its vectors with a search by the same weights."""
        hardware = hardware.for_inference()
        return Indexer(model, Engine(optimize_for_inference(model, hardware), hardware, None))

    def index(self, documents: Documents, encoder: SearchEncoder) -> VectorIndex:
        key = hash_values(_FORMAT, self._fingerprint, self.engine.hardware.precision, encoder.document_settings)
        tokenizer = self._stored.tokenizer

        def check() -> None:
            sample = range(0, len(documents), max(1, len(documents) // _SAMPLED_DOCUMENTS))
            check_readable(tokenizer, zip(documents.texts(sample)), documents.name, self._stored.name)

        def embed(texts: Iterable[str]) -> Iterator[Floats]:
            check()
            asked, screened = tee(texts)
            vectors = encoder.embed_documents(asked, replace(self.engine, noun="document").ask)
            pairs = zip(vectors, reasons_of(tokenizer, screened), strict=True)
            return (np.zeros_like(own[:1]) if reason else own for own, reason in pairs)

        index = index_of(documents, key, encoder.width, embed)
        if hidden := int(index.is_hidden.sum()):
            if 2 * hidden > len(documents):
                check()  # they were all in the cache, as part of other documents
            warn(f"{self._stored.name} cannot read {counted(hidden, 'document')}, which no search finds.")
        return index

    @cached_property
    def _fingerprint(self) -> str:
        """Of the model as it is in memory, so that it is the same under any name, and new after any training."""
        model = self._stored
        pooling = model.pooling()
        network = model.head.network if model.head else model.network.bert
        # In training, `seen_tokens` repeats rows of the token table.
        tensors = [tensor for name, tensor in network.state_dict().items() if name != "seen_tokens"]
        for layer in pooling.dense:
            tensors += [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
        return hash_values(
            _hash_tensors(tensors),
            repr(model.network.config),
            model.tokenizer.vocabulary.fingerprint,
            model.tokenizer.vocabulary.settings.get("truncation_side"),
            repr(replace(pooling, dense=(), max_length=None)),  # the length in use is among the documents' settings
            [(layer.activation, layer.normalize_input) for layer in pooling.dense],
        )


def reasons_of(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[str | None]:
    """For each text, why it cannot be read, or None."""
    waiting = iter(texts)
    while batch := list(islice(waiting, _TEXTS_AT_ONCE)):
        for text, ids in zip(batch, tokenizer.pieces(batch), strict=True):
            yield why_unreadable(tokenizer, text, ids)


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
