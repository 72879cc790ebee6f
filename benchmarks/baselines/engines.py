"""Embedding texts with `transformers`, ONNX Runtime, OpenVINO and CTranslate2, as their makers advise."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
Padded = dict[str, np.ndarray]
Run = Callable[[list[Padded]], list[np.ndarray]]  # batches to their last hidden states
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
STATIC_INT8 = "static-int8.xml"


class Embedder:
    def __init__(self, model: str, run: Run) -> None:
        from transformers import AutoTokenizer

        self._tokenizer, self._run = AutoTokenizer.from_pretrained(model).backend_tokenizer, run
        # Some models' files ask for a fixed length, which would be more work than ours.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def embed(self, texts: list[str], batch_tokens: int) -> np.ndarray:
        """Sorted by length, so that there is little padding."""
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        groups: list[list[int]] = [[]]
        for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
            if groups[-1] and (len(groups[-1]) + 1) * len(rows[index]) > batch_tokens:
                groups.append([])
            groups[-1].append(index)
        batches = [_padded([rows[index] for index in group]) for group in groups]
        vectors = {
            index: states[row, : len(rows[index])].mean(0)
            for group, states in zip(groups, self._run(batches), strict=True)
            for row, index in enumerate(group)
        }
        return np.stack([vectors[index] for index in range(len(rows))])


def _padded(rows: list[list[int]]) -> Padded:
    ids, mask = (np.zeros((len(rows), len(rows[-1])), np.int64) for _ in range(2))
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    return dict(zip(INPUTS, (ids, mask, np.zeros_like(ids)), strict=True))


def _attention(_: object, *given: torch.Tensor, **__: object) -> tuple[torch.Tensor, None]:
    """In the form that ONNX Runtime's optimiser recognises. It misses that of transformers 5."""
    query, key, value, bias = given
    scores = query @ key.transpose(2, 3) / int(query.shape[-1]) ** 0.5 + bias
    return (scores.softmax(-1) @ value).transpose(1, 2).contiguous(), None


def convert(model: str, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    convert_to_onnx(model, folder)
    if not (folder / "ctranslate2").exists():
        TransformersConverter(model).convert(str(folder / "ctranslate2"))


def convert_to_onnx(model: str, folder: Path) -> None:
    """ONNX Runtime gets its own optimiser for transformers, and what that fused is printed."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AttentionInterface, AutoModel

    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = AutoModel.from_pretrained(model, attn_implementation="fusable", add_pooling_layer=False)

        def forward(self, ids: torch.Tensor, mask: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
            bias = (1.0 - mask[:, None, None, :].float()) * -10000.0
            return self.bert.encoder(self.bert.embeddings(ids, segments), bias)[0]

    if (folder / "int8-unfused.onnx").exists():  # the last to be written
        return
    folder.mkdir(parents=True, exist_ok=True)
    AttentionInterface.register("fusable", _attention)
    states = States().eval()
    torch.onnx.export(
        states,
        tuple(torch.ones(2, 8, dtype=torch.long) for _ in INPUTS),
        folder / "plain.onnx",
        input_names=list(INPUTS),
        dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUTS},
        opset_version=17,
        dynamo=False,
    )
    config = states.bert.config
    # Without the shape it leaves attention alone, which can be quicker on long texts.
    for suffix, shape in (("", (config.num_attention_heads, config.hidden_size)), ("-unfused", ())):
        fused = optimize_model(str(folder / "plain.onnx"), "bert", *shape)
        counts = {name: count for name, count in fused.get_fused_operator_statistics().items() if count}
        print("ONNX Runtime fused:", counts, file=sys.stderr)
        fused.save_model_to_file(str(fp32 := folder / f"fp32{suffix}.onnx"))
        quantize_dynamic(
            fp32, folder / f"int8{suffix}.onnx", extra_options={"DefaultTensorType": TensorProto.FLOAT}
        )


def calibrate(model: str, folder: Path, texts: list[str]) -> None:
    """OpenVINO's static int8, by NNCF with its settings for transformers."""
    import nncf
    import openvino
    from transformers import AutoTokenizer

    if (folder / STATIC_INT8).exists():
        return
    rows = AutoTokenizer.from_pretrained(model)(texts, truncation=True, max_length=256)["input_ids"]
    samples = nncf.Dataset([_padded([row]) for row in rows])
    plain = openvino.Core().read_model(folder / "plain.onnx")
    quantized = nncf.quantize(plain, samples, subset_size=len(rows), model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(quantized, folder / STATIC_INT8, compress_to_fp16=False)


def with_transformers(dtype: torch.dtype, model: str, _: Path) -> Embedder:
    from transformers import AutoModel

    network = AutoModel.from_pretrained(model, dtype=dtype, add_pooling_layer=False).eval()

    @torch.inference_mode()
    def run(batch: Padded) -> np.ndarray:
        return network(**{name: torch.from_numpy(rows) for name, rows in batch.items()})[0].float().numpy()

    return Embedder(model, lambda batches: list(map(run, batches)))


def with_onnxruntime(precision: str, model: str, folder: Path) -> Embedder:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / f"{precision}.onnx", options, ["CPUExecutionProvider"])
    return Embedder(model, lambda batches: [session.run(None, batch)[0] for batch in batches])


def with_openvino(file: str, hint: str, model: str, folder: Path) -> Embedder:
    """It takes bf16 where the processor has it."""
    import openvino

    compiled = openvino.Core().compile_model(folder / file, "CPU", {"PERFORMANCE_HINT": hint})
    requests, states = openvino.AsyncInferQueue(compiled), {}
    requests.set_callback(lambda request, n: states.update({n: request.get_output_tensor(0).data.copy()}))

    def run(batches: list[Padded]) -> list[np.ndarray]:
        for number, batch in enumerate(batches):
            requests.start_async(batch, number)
        requests.wait_all()
        return [states.pop(number) for number in range(len(batches))]

    return Embedder(model, run)


def with_ctranslate2(precision: str, model: str, folder: Path) -> Embedder:
    import ctranslate2

    threads = torch.get_num_threads()
    encoder = ctranslate2.Encoder(str(folder / "ctranslate2"), compute_type=precision, intra_threads=threads)

    def run(batch: Padded) -> np.ndarray:
        rows = [
            ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return Embedder(model, lambda batches: list(map(run, batches)))
