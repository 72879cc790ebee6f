"""A model's vectors for a set of documents, through the cache."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from bertsmith.data.retrieval.documents import Documents
from bertsmith.disk.paths import hash_values
from bertsmith.inference.engine import Engine
from bertsmith.inference.optimize import optimize_for_inference
from bertsmith.retrieval.vector_cache import VectorCache, VectorIndex
from bertsmith.runtime.hardware import Hardware
from bertsmith.store.folder import TrainedBert
from bertsmith.tasks.pretrained.passages import SearchEncoder

_FORMAT = 1  # of the cache's files, and of how a text is cut into windows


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
        embed = partial(encoder.embed_documents, ask=replace(self.engine, noun="document").ask)
        return VectorCache(key, encoder.width).index(documents, embed)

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


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
