"""The speed and exactness of each family's public models, compared with `transformers` and sentence-transformers.

    python benchmarks/inference_families.py DATA [EXPERIMENT...]

`speed` embeds 64 of SST-2's dev sentences, as the median of five rounds in one process. `transformers` has bf16
where the hardware does, our allocator setting, batches sorted by length and the better of two batch sizes.
"""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from common import (
    BASE,
    DISTILBERT,
    MINILM,
    MULTILINGUAL,
    argument_parser,
    keep_freed_memory,
    median_and_range,
    read_rows,
    seconds_of,
)

import bertsmith
from bertsmith.runtime.hardware import Hardware

ROBERTA = "FacebookAI/roberta-base"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
MODERNBERT = "answerdotai/ModernBERT-base"
MPNET = "sentence-transformers/all-mpnet-base-v2"
PRECISIONS = ("fp32", "bf16", "int16", "int8")
CHINESE_TEXTS = ["长江全长约6300公里，流入东海。", "服务很周到，房间也干净 😀"]


def sst2(data: Path) -> list[str]:
    return [row["text"].strip() for row in read_rows(data, "sst2", "test")]


def cosines(ours: np.ndarray, theirs: np.ndarray) -> str:
    values = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return f"{values.mean():.5f} (worst {values.min():.5f})"


@torch.no_grad()
def logits(data: Path) -> None:
    """The largest gap in the log probability of our top five predictions, through `predict`."""
    import transformers

    sentences = sst2(data)
    texts = [*sentences[:5], " ".join(sentences[:12]), *CHINESE_TEXTS]
    for name in (ROBERTA, XLM_ROBERTA, DISTILBERT, MODERNBERT):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        reference = transformers.AutoModelForMaskedLM.from_pretrained(name)
        results = bertsmith.load(name, precision="fp32").predict([f"{text} It is [MASK]." for text in texts])
        gaps = []
        for text, result in zip(texts, results, strict=True):
            inputs = tokenizer(f"{text} It is {tokenizer.mask_token}.", return_tensors="pt")
            scores = reference(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][0].log_softmax(0)
            scores[tokenizer.all_special_ids] = -torch.inf
            found = np.log([prediction["score"] for prediction in result["masks"][0]])
            gaps.append(np.abs(found - scores.topk(5).values.numpy()).max())
        print(f"| {name} | {max(gaps):.1e} |")


def vectors(data: Path) -> None:
    """The cosine to sentence-transformers in fp32."""
    from sentence_transformers import SentenceTransformer

    texts = [*sst2(data)[:30], *CHINESE_TEXTS]
    print("| Model | fp32 | bf16 | int16 | int8 |")
    for name in (MPNET, MULTILINGUAL, ROBERTA, XLM_ROBERTA, DISTILBERT, MODERNBERT):
        theirs = SentenceTransformer(name, device="cpu").encode(texts)
        ours = (bertsmith.load(name, precision=precision).embed(texts) for precision in PRECISIONS)
        print(f"| {name} | {' | '.join(cosines(own, theirs) for own in ours)} |")


def _resident_gigabytes(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text("ascii"))[0]) / 2**20


def _embed_long_text(data: Path, precision: str) -> str:
    model = bertsmith.load(MODERNBERT, precision=precision)
    text = " ".join(sst2(data))
    text = text[: model.tokenizer.tokenize(text)["offsets"][8190][1]]
    Path("/proc/self/clear_refs").write_text("5", "ascii")  # starts the peak again
    loaded, started = _resident_gigabytes("VmRSS"), perf_counter()
    model.embed(text)
    seconds, beyond = perf_counter() - started, _resident_gigabytes("VmHWM") - loaded
    return f"| {precision} | {len(model.tokenizer.encode(text)):,} tokens | {seconds:.0f} s | {beyond:.2f} GB |"


def long_text(data: Path) -> None:
    """Peak memory beyond that of the loaded model, in a new process. For Linux."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(_embed_long_text, data, "auto").result())


@torch.inference_mode()
def _embed_with_transformers(tokenizer: Any, model: torch.nn.Module, texts: list[str], size: int) -> None:
    rows = sorted(tokenizer(texts).input_ids, key=len)
    for start in range(0, len(rows), size):
        batch = tokenizer.pad({"input_ids": rows[start : start + size]}, return_tensors="pt")
        mask = batch["attention_mask"][:, :, None]
        _ = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def speed(data: Path) -> None:
    import transformers

    texts = sst2(data)[:64]
    print("| Model | Parameters | Sentences a second | Our speed-up (range) |")
    for name in (BASE, ROBERTA, MODERNBERT, DISTILBERT, MPNET, MINILM, MULTILINGUAL):
        model, tokenizer = bertsmith.load(name), transformers.AutoTokenizer.from_pretrained(name)
        reference = transformers.AutoModel.from_pretrained(name, dtype=Hardware.choose("cpu", "auto").dtype)
        baselines = [partial(_embed_with_transformers, tokenizer, reference, texts, size) for size in (8, 32)]
        ours = partial(model.embed, texts)
        ours()
        baseline = min(baselines, key=lambda work: min(seconds_of(work), seconds_of(work)))
        rounds = [(seconds_of(ours), seconds_of(baseline)) for _ in range(5)]
        ratios = [theirs / own for own, theirs in rounds]
        rate = len(texts) / median(own for own, _ in rounds)
        speedup = median_and_range(ratios)
        print(f"| {name} | {model.info()['parameters'] / 1e6:.0f}M | {rate:.0f} | {speedup} |", flush=True)


EXPERIMENTS = {experiment.__name__: experiment for experiment in (logits, vectors, long_text, speed)}


def main() -> None:
    parser = argument_parser(__doc__, "data")
    parser.add_argument("experiments", nargs="*", help=f"by default all: {', '.join(EXPERIMENTS)}")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.experiments or EXPERIMENTS:
        print(f"\n{name}")
        EXPERIMENTS[name](arguments.data)


if __name__ == "__main__":
    main()
