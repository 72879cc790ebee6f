"""`export`: from a model to a folder that ONNX Runtime runs, checked against the model before it is saved."""

import logging
import os
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import tokenizers
import torch
from torch import Tensor, nn

from bertsmith.checkpoint.folder import MASKED_WORD, TrainedBert, head_config, write_config
from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import EXPORT, Record
from bertsmith.checkpoint.sbert import SCORE_RANGES
from bertsmith.conversion.onnx_int8 import quantized
from bertsmith.errors import InputError, check_choice, require_extra
from bertsmith.files.atomic import write_text
from bertsmith.inference.loaded import SAMPLES
from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.batch import pack
from bertsmith.nn.layout import Layout
from bertsmith.notes import option, warn
from bertsmith.options import AnyPath
from bertsmith.results import Export
from bertsmith.task_table import PRETRAINING_TASK, gives_embeddings
from bertsmith.tasks.embed import unit
from bertsmith.text.vocabulary import standard_backend
from bertsmith.text.vocabulary_files import write_vocabulary

_ONNX_FILE = "model.onnx"
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_TOLERANCE = 1e-3  # relative to an output's largest value, or to 1. Rounding in fp32 gives a hundredth of it
_MIN_INT8_COSINE = 0.98


def export_model(model: TrainedBert, output: AnyPath, precision: str) -> Export:
    """Exports a model as it was read, not its copy that is optimized for inference."""
    check_choice(option("precision"), precision, ("fp32", "int8"))
    require_extra("onnx", "export", "onnx", "onnxscript", "onnxruntime")
    padded, head = PaddedModel(model), model.own_head
    length = head.settings.length if head else model.positions
    if padded.pooling:
        length = model.embedding_length
    with claim_output(output) as out:
        if out.previous and out.previous.kind != EXPORT:
            raise InputError(f"{out.folder} holds a {out.previous.kind}. Give {option('output')} a new folder.")
        result = {
            "task": padded.task,
            "inputs": padded.inputs,
            "outputs": padded.outputs,
            "labels": list(head.settings.labels) if head else [],
            "max_length": length,
            "precision": precision,
            **_settings_outside_graph(model, padded),
        }
        settings = {"head": head.settings.stored()} if head else {}
        with out.saving(Record(EXPORT, task=padded.task or "", settings=settings, run=result)) as folder:
            _write_graph(folder / _ONNX_FILE, PaddedModel(quantized(model)) if precision == "int8" else padded)
            write_config(folder, model.network.config, head_config(model, head))
            _write_tokenizer(folder, model, length)
            result |= _check_export(folder, model, padded, length)  # the record is written after this block
            _refuse_if_unfaithful(model, result)
    return cast(Export, result)


class PaddedModel(nn.Module):
    """The model's own blocks and heads on padded batches, which is the input that other runtimes expect."""

    def __init__(self, model: TrainedBert) -> None:
        super().__init__()
        head = model.own_head
        self.network, self.head = model.network, head.network if head else None
        self.words = len(model.tokenizer)
        self.fills_masks = not head and MASKED_WORD in model.heads
        self.pooling = model.pooling() if not head or gives_embeddings(head.settings.task) else None
        self.skips_prompt = bool(self.pooling and self.pooling.prompts and not self.pooling.include_prompt)
        self.inputs = [*_TOKEN_INPUTS, "prompt_length"] if self.skips_prompt else list(_TOKEN_INPUTS)
        self.task = PRETRAINING_TASK if self.fills_masks else None
        self.outputs = ["logits", "embeddings"] if self.fills_masks else ["embeddings"]
        if head:
            self.task, self.outputs = head.settings.task, list(head.settings.spec.onnx_outputs)
        self.eval().requires_grad_(False)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor, prompt_length: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """`prompt_length` [B] is how many tokens at the start of each row stay out of the pooling."""
        bert, head, mask = self.network.bert, self.head, attention_mask.float()[:, :, None]
        positions = torch.arange(input_ids.shape[1])
        # A row's padding counts as a second text, which the first cannot see.
        attention = partial(PlainAttention, attention_mask, positions)
        layers = list(bert.layers(Layout(input_ids, token_type_ids, positions, attention)))
        x = layers[-1]
        if head:
            read = layers if head.mix else [x]
            if head.reads_mean or head.pooled:
                read = [_pool("mean", layer, mask) if head.reads_mean else layer[:, 0] for layer in read]
            x = head.read(torch.stack(read, dim=-1) if head.mix else read[0])
        if not self.pooling:
            return x.unbind(-1) if len(self.outputs) > 1 else (x,)
        if prompt_length is not None:
            mask = mask * (positions >= prompt_length[:, None])[:, :, None]
        vectors = self.pooling.finish(_pool(self.pooling.mode, x, mask))
        return (self.network.word_logits(x, self.words), vectors) if self.fills_masks else (vectors,)


def _pool(mode: str, x: Tensor, mask: Tensor) -> Tensor:
    """From [B, L, H] to [B, H]."""
    if mode == "max":
        return (x + (mask - 1) * 1e9).amax(1)
    if mode == "cls":
        mask = mask * (mask.cumsum(1) == 1)  # the first token that is not masked
    return (x * mask).sum(1) / mask.sum(1)


def _settings_outside_graph(model: TrainedBert, padded: PaddedModel) -> dict[str, Any]:
    """Returns the settings that the user has to apply before the graph or after it."""
    prompts = padded.pooling.prompts if padded.pooling else model.cross_encoder.prompts
    found = prompts.stored() if prompts else {}
    if prompts.default:
        warn(f"Put the prompt {prompts.default[:80]!r} in front of each text, as {model.name} does by default.")
    if padded.pooling and padded.pooling.similarity != "cosine":
        found["similarity"] = padded.pooling.similarity
    if model.cross_encoder.activation in SCORE_RANGES:
        found["activation"] = model.cross_encoder.activation
        warn(f"The export gives logits. For the scores of {model.name}, apply {found['activation']} to them.")
    return found


def _write_graph(path: Path, padded: PaddedModel) -> None:
    sample = tuple(torch.full((2, 3), value) for value in (0, 1, 0))
    batch = torch.export.Dim("batch")
    sizes = [{0: batch, 1: torch.export.Dim("length")}] * len(sample)
    if padded.skips_prompt:
        sample += (torch.full((2,), 1),)
        sizes.append({0: batch})
    # The exporter warns of its own deprecations and of optional libraries.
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
                opset_version=18,
                dynamo=True,
                verbose=False,
            )
    finally:
        log.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with local paths
    program.save(path)


def _write_tokenizer(folder: Path, model: TrainedBert, length: int) -> None:
    """The exported tokenizer.json pads and truncates, so that its output always fits the graph."""
    vocabulary = model.tokenizer.vocabulary
    write_vocabulary(folder, vocabulary, length)
    backend = standard_backend(vocabulary, [vocabulary.specials.mask] if MASKED_WORD in model.heads else [])
    backend.enable_padding(pad_id=model.tokenizer.pad_id, pad_token=vocabulary.specials.pad)
    backend.enable_truncation(length)
    write_text(folder / "tokenizer.json", backend.to_str())


def _check_export(folder: Path, model: TrainedBert, padded: PaddedModel, length: int) -> dict[str, Any]:
    """Runs the folder's files as a user would, and compares them with our own tokenizer and packed batches."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # its official builds report to Microsoft
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / _ONNX_FILE, providers=["CPUExecutionProvider"])
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [(text, pair if model.network.config.type_vocab_size > 1 else None) for text, pair in SAMPLES]
    long_text = " ".join(text for text, _ in SAMPLES)
    if not model.tokenizer.vocabulary.pipeline:  # a checkpoint's own tokenizer.json is exported as it is
        long_text = long_text.replace(".", " [SEP]", 1)
    compared = defaultdict(list)  # for each output, pairs of the graph's values and the model's
    for batch in (texts, [(long_text * 8, None)]):
        encodings = tokenizer.encode_batch([text if pair is None else (text, pair) for text, pair in batch])
        # The fourth column is a prompt length of 1, for a graph that takes one.
        columns = zip(*((row.ids, row.attention_mask, row.type_ids, 1) for row in encodings), strict=True)
        feed = {name: np.array(rows, np.int64) for name, rows in zip(padded.inputs, columns, strict=False)}
        results = session.run(None, feed)
        for row, (text, pair) in enumerate(batch):
            fitted = min(length, len(model.tokenizer.encode(text, pair)))
            tokens = model.tokenizer.tokenize(text, pair, max_length=fitted)
            outputs = _packed_outputs(model, padded, tokens["ids"], tokens["segments"])
            for name, result, expected in zip(padded.outputs, results, map(Tensor.numpy, outputs), strict=True):
                compared[name].append((result[row, : len(expected)].ravel(), expected.ravel()))
    gaps, cosines = [], []
    for pairs in compared.values():
        gaps += [np.abs(found - expected).max() / max(1, np.abs(expected).max()) for found, expected in pairs]
        all_found, all_expected = (np.concatenate(side, dtype=np.float64) for side in zip(*pairs, strict=True))
        cosines.append(unit(all_found) @ unit(all_expected))
    return {"texts": len(texts) + 1, "difference": float(np.max(gaps)), "cosine": float(np.min(cosines))}


def _refuse_if_unfaithful(model: TrainedBert, result: dict[str, Any]) -> None:
    """The comparisons are negated, so that a NaN fails them."""
    if result["precision"] == "fp32" and not result["difference"] <= _TOLERANCE:
        raise InputError(
            f"The ONNX file differs from {model.name} by {result['difference']:.2g}, so nothing was saved. "
            "Upgrade torch, onnxscript and onnxruntime, and try again."
        )
    if result["precision"] == "int8" and not result["cosine"] >= _MIN_INT8_COSINE:
        raise InputError(
            f"In int8, the outputs have a cosine of only {result['cosine']:.3f} with those of {model.name}, "
            f"so nothing was saved. Export it with {option('precision', 'fp32')}."
        )


def _packed_outputs(model: TrainedBert, padded: PaddedModel, ids: list[int], segments: list[int]) -> list[Tensor]:
    batch, head = pack([ids], [segments.count(0)]), padded.head
    if head and head.pooled:
        return [head(batch, batch.starts)[0]]
    x = head(batch, None) if head else model.network.bert.encode(batch)
    if not padded.pooling:
        return list(x.T) if len(padded.outputs) > 1 else [x]
    rows = x[1:] if padded.skips_prompt else x
    vector = padded.pooling.finish({"mean": rows.mean(0), "max": rows.amax(0), "cls": rows[0]}[padded.pooling.mode])
    return [model.network.word_logits(x, padded.words), vector] if padded.fills_masks else [vector]
