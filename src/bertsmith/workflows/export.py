"""From a model to a folder that ONNX Runtime runs."""

from typing import Any

from bertsmith.disk.atomic import write_text
from bertsmith.disk.paths import AnyPath
from bertsmith.errors import InputError, require_extra
from bertsmith.inference.onnx import ONNX_FILE, check_onnx, padding_tokenizer, write_onnx
from bertsmith.inference.padded import PaddedModel
from bertsmith.notes import warn
from bertsmith.store.config import write_config
from bertsmith.store.folder import TrainedBert, config_of_head
from bertsmith.store.output import claim_output
from bertsmith.store.record import EXPORT, Record
from bertsmith.store.sbert.cross_encoder import SCORE_RANGES
from bertsmith.tasks.pretrained.embed import Embed
from bertsmith.text.vocabulary_files import write_vocabulary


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
