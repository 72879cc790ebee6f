"""The size, fidelity and speed of int8 exports in ONNX Runtime, and of a pruned student beside OpenVINO.

    python benchmarks/export.py DATA RUNS

The second part needs the `chnsenticorp` models that `distill.py` left in RUNS, and OpenVINO (see `inference.py`).
"""

from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from baselines import engines
from common import (
    BASE,
    CHINESE,
    MINILM,
    argument_parser,
    keep_freed_memory,
    median_and_range,
    read_lines,
    read_rows,
    sample_texts,
    seconds_of,
    texts,
)

import bertsmith

ROUNDS, TOKENS = 5, 4000
BATCH_TOKENS = (256, 1024)


def with_onnxruntime(model: str, folder: Path) -> partial:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def run(batch: engines.Padded) -> np.ndarray:
        return session.run(["embeddings"], batch)[0][:, None]  # already pooled, so as a text of one token

    return partial(engines.Embedder(model, lambda batches: list(map(run, batches))).embed, batch_tokens=512)


def compare_exports(name: str, pool: list[str], runs: Path) -> None:
    # Without its masked-word head, whose logits would take much of the time.
    from transformers import AutoModel, AutoTokenizer

    folder = runs / name.replace("/", "--")
    for part in (AutoModel, AutoTokenizer):
        part.from_pretrained(name).save_pretrained(folder / "encoder")
    model = bertsmith.load(folder / "encoder", precision="fp32")
    sample, _ = sample_texts(pool, model.tokenizer, TOKENS)
    for precision in ("fp32", "int8"):
        model.export(folder / precision, precision=precision)
    fp32, int8 = (partial(with_onnxruntime(name, folder / precision), sample) for precision in ("fp32", "int8"))
    exact, rounded = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in (fp32(), int8()))
    cosines = (exact * rounded).sum(1)
    sizes = [(folder / precision / "model.onnx").stat().st_size / 1e6 for precision in ("fp32", "int8")]
    ratios = [seconds_of(fp32) / seconds_of(int8) for _ in range(ROUNDS)]
    print(
        f"{name}: {sizes[0]:.0f} MB to {sizes[1]:.0f} MB, cosine {cosines.mean():.4f} "
        f"(lowest {cosines.min():.4f}), speed-up {median_and_range(ratios)}",
        flush=True,
    )


def compare_student(pool: list[str], runs: Path) -> None:
    """OpenVINO runs the teacher's encoder alone, with the fastest of its settings."""
    from transformers import AutoModel, AutoTokenizer

    teacher, folder = runs / "chnsenticorp-teacher", runs / "openvino"
    layers = bertsmith.load(teacher).info()["layers"]  # without any that only pools
    AutoModel.from_pretrained(teacher, num_hidden_layers=layers).save_pretrained(folder)
    AutoTokenizer.from_pretrained(teacher).save_pretrained(folder)
    engines.convert_to_onnx(str(folder), folder)
    student = bertsmith.load(runs / "chnsenticorp-speedup", precision="int8")
    sample, _ = sample_texts(pool, student.tokenizer, 2 * TOKENS)
    peers = [engines.with_openvino("plain.onnx", hint, str(folder), folder) for hint in ("LATENCY", "THROUGHPUT")]
    settings = [partial(peer.embed, sample, tokens) for peer in peers for tokens in BATCH_TOKENS]
    fastest = min(settings, key=lambda run: min(seconds_of(run), seconds_of(run)))
    ours = partial(student.predict, sample)
    ratios = [seconds_of(fastest) / median(seconds_of(ours) for _ in range(5)) for _ in range(ROUNDS)]
    print(f"The student in int8, beside its teacher in OpenVINO: {median_and_range(ratios)}")


def main() -> None:
    arguments = argument_parser(__doc__, "data", "runs").parse_args()
    keep_freed_memory()
    english = texts(read_rows(arguments.data, "sst2", "test"))
    chinese = [line.split("\t")[-1] for line in read_lines(arguments.data / "chnsenticorp/dev.tsv")[1:]]
    for name, pool in ((MINILM, english), (BASE, english), (CHINESE, chinese)):
        compare_exports(name, pool, arguments.runs)
    if (arguments.runs / "chnsenticorp-speedup").exists():
        compare_student(chinese, arguments.runs)


if __name__ == "__main__":
    main()
