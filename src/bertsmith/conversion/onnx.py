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
from torch import Tensor, nn

from bertsmith.checkpoint.config import write_config
from bertsmith.checkpoint.folder import MASKED_WORD, TrainedBert, config_of_head
from bertsmith.checkpoint.output import claim_output
from bertsmith.checkpoint.record import EXPORT, Record
from bertsmith.checkpoint.sbert import SCORE_RANGES
from bertsmith.errors import InputError, require_extra
from bertsmith.files.atomic import write_text
from bertsmith.inference.optimize import SAMPLES
from bertsmith.nn.attention import PlainAttention
from bertsmith.nn.batch import pack
from bertsmith.nn.layout import Layout
from bertsmith.nn.task_bert import TaskBert
from bertsmith.notes import warn
from bertsmith.options import AnyPath
from bertsmith.task_table import PRETRAINING_TASK, gives_embeddings
from bertsmith.tasks.embed import Embed
from bertsmith.text.backend import standard_backend
from bertsmith.text.vocabulary_files import write_vocabulary

# A model as other runtimes take it: from padded tensors, through the same blocks and heads.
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


# From a model to a folder that ONNX Runtime runs.
def export_model(model: TrainedBert, output: AnyPath) -> dict[str, Any]:
    """`model` is as it was read, and not its copy that is optimized for inference."""
    require_extra("onnx", "export", "onnx", "onnxscript", "onnxruntime")
    padded = PaddedModel(model)
    head = model.own_head
    if padded.pooling:
        length = Embed.of(model).length
    elif head:
        length = head.settings.length
    else:
        length = model.positions
    with claim_output(output) as out:
        if out.previous and out.previous.kind != EXPORT:
            raise InputError(f"{out.folder} holds a {out.previous.kind}. Give -o a new folder for the export.")
        result: dict[str, Any] = {
            "task": padded.task,
            "inputs": padded.inputs,
            "outputs": padded.outputs,
            "labels": list(head.settings.labels) if head else [],
            "max_length": length,
        }
        result |= _left_to_the_caller(model, padded)
        settings = {"head": head.settings.stored()} if head else {}
        with out.saving(Record(EXPORT, task=padded.task or "", settings=settings, run=result)) as folder:
            write_onnx(folder / ONNX_FILE, padded)
            write_config(folder, model.network.config, config_of_head(model, head))
            write_vocabulary(folder, model.tokenizer.vocabulary, length)
            write_text(folder / "tokenizer.json", padding_tokenizer(model, length).to_str())
            result |= check_onnx(folder, model, padded, length)
    return result


def _left_to_the_caller(model: TrainedBert, padded: PaddedModel) -> dict[str, Any]:
    """The settings that are applied before the graph or after it."""
    found: dict[str, Any] = {}
    prompts = padded.pooling.prompts if padded.pooling else model.cross_encoder.prompts
    if prompts:
        found |= prompts.stored()
    if prompts.default:
        warn(f"Put the prompt {prompts.default[:80]!r} in front of each text, as {model.name} does by default.")
    if padded.pooling and padded.pooling.similarity != "cosine":
        found["similarity"] = padded.pooling.similarity
    if model.cross_encoder.activation in SCORE_RANGES:
        found["activation"] = model.cross_encoder.activation
        warn(f"The export gives logits. For the scores of {model.name}, apply {found['activation']} to them.")
    return found
