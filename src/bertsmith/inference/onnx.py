"""Writing a model as ONNX, and checking the file against the model."""

import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from numpy.typing import NDArray

from bertsmith.errors import InputError
from bertsmith.inference.padded import INPUTS, PROMPT_LENGTH, PaddedModel
from bertsmith.inference.sample import SAMPLES
from bertsmith.nn.batch import pack
from bertsmith.store.folder import MASKED_WORD, TrainedBert
from bertsmith.tasks.pretrained.embed import Embed
from bertsmith.text.backend import standard_backend

ONNX_FILE = "model.onnx"
_OPSET = 18
_CHECKED_PROMPT_LENGTH = 1
# Of an output's largest value, or of 1. Rounding in fp32 gives about a hundredth of it.
_TOLERANCE = 1e-3


def padding_tokenizer(model: TrainedBert, length: int) -> tokenizers.Tokenizer:
    """A tokenizer that pads a batch and cuts a long text, so that its output always fits the network."""
    vocabulary = model.tokenizer.vocabulary
    backend = standard_backend(vocabulary, [vocabulary.specials.mask] if MASKED_WORD in model.heads else [])
    backend.enable_padding(pad_id=model.tokenizer.pad_id, pad_token=vocabulary.specials.pad)
    backend.enable_truncation(length)
    return backend


def write_onnx(path: Path, padded: PaddedModel) -> None:
    sample = tuple(torch.full((2, 3), value) for value in (0, 1, 0))
    batch = torch.export.Dim("batch")
    sizes = [{0: batch, 1: torch.export.Dim("length")}] * len(INPUTS)
    if PROMPT_LENGTH in padded.inputs:
        sample += (torch.full((2,), 1),)
        sizes.append({0: batch})
    # The exporter tells of its own deprecations and of libraries that it would also support.
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                padded,
                sample,
                input_names=padded.inputs,
                output_names=padded.outputs,
                dynamic_shapes=sizes,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        log.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path)


def check_onnx(folder: Path, model: TrainedBert, padded: PaddedModel, length: int) -> dict[str, Any]:
    """Runs the folder's files as a user would, beside our own tokenizer and packed batches."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its official builds report to Microsoft
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / ONNX_FILE, providers=["CPUExecutionProvider"])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [(text, pair if model.network.config.type_vocab_size > 1 else None) for text, pair in SAMPLES]
    longest = " ".join(text for text, _ in SAMPLES)
    if not model.tokenizer.vocabulary.pipeline:  # a checkpoint's own tokenizer.json is exported as it is
        longest = longest.replace(".", " [SEP]", 1)
    longest *= 8
    difference = 0.0
    for batch in (texts, [(longest, None)]):
        encodings = tokenizer.encode_batch([text if pair is None else (text, pair) for text, pair in batch])
        fields = zip(*((e.ids, e.attention_mask, e.type_ids) for e in encodings), strict=True)
        feed = {name: np.array(rows, np.int64) for name, rows in zip(INPUTS, fields, strict=True)}
        if PROMPT_LENGTH in padded.inputs:
            feed[PROMPT_LENGTH] = np.full(len(batch), _CHECKED_PROMPT_LENGTH, np.int64)
        results = session.run(None, feed)
        for row, (text, pair) in enumerate(batch):
            fitted = min(length, len(model.tokenizer.encode(text, pair)))
            own = model.tokenizer.tokenize(text, pair, max_length=fitted)
            for result, expected in zip(results, _own_outputs(model, padded, own), strict=True):
                gap = np.abs(result[row, : len(expected)] - expected).max() / max(1, np.abs(expected).max())
                difference = float(np.maximum(difference, gap))
    if not difference <= _TOLERANCE:
        raise InputError(
            f"The ONNX file differs from {model.name} by {difference:.2g}, so nothing was saved. "
            "Upgrade torch, onnxscript and onnxruntime, and try again."
        )
    return {"texts": len(texts) + 1, "difference": difference}


def _own_outputs(model: TrainedBert, padded: PaddedModel, tokens: Mapping[str, Any]) -> list[NDArray[Any]]:
    batch, head = pack([tokens["ids"]], [tokens["segments"].count(0)]), padded.head
    if head and head.pooled:
        return [head(batch, batch.starts)[0].numpy()]
    x = head(batch, None) if head else model.network.bert.encode(batch)
    if not padded.pooling:
        return list(x.T.numpy()) if len(padded.outputs) > 1 else [x.numpy()]
    embed = Embed.of(model)
    pooled = x[_CHECKED_PROMPT_LENGTH:] if PROMPT_LENGTH in padded.inputs else x
    vector = embed.answer((), [], [embed.read(pooled[:1] if padded.pooling.mode == "cls" else pooled)])
    return [model.network.word_logits(x, padded.words).numpy(), vector] if padded.fills_masks else [vector]
