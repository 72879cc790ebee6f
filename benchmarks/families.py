"""The public models of each family, beside `transformers` and sentence-transformers.

    python benchmarks/families.py DATA [LINE...]

`speed` embeds SST-2's dev sentences. The peer has bf16 where the hardware does, our allocator setting, batches
sorted by length and the better of two batch sizes. The contenders take turns in one process.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
import torch

import bertsmith
from bertsmith.cli.main import keep_freed_memory
from bertsmith.runtime.hardware import Hardware

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
XLM_ROBERTA, MODERNBERT = "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"
DISTILBERT = "distilbert/distilbert-base-uncased"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PRECISIONS = ("fp32", "bf16", "int16", "int8")
CHINESE = ["长江全长约6300公里，流入东海。", "服务很周到，房间也干净 😀"]


def sst2(data: Path) -> tuple[list[str], list[int]]:
    rows = [line.split("\t") for line in (data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:]]
    return [text.strip() for text, _ in rows], [int(label) for _, label in rows]


def cosines(ours: np.ndarray, theirs: np.ndarray) -> str:
    values = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    return f"{values.mean():.5f} (worst {values.min():.5f})"


@torch.no_grad()
def logits(data: Path) -> None:
    """The largest gap in the log probability of our five guesses, through `predict`."""
    import transformers

    sentences = sst2(data)[0]
    texts = [*sentences[:5], " ".join(sentences[:12]), *CHINESE]
    for name in (ROBERTA, XLM_ROBERTA, DISTILBERT, MODERNBERT):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        reference = transformers.AutoModelForMaskedLM.from_pretrained(name)
        answers = bertsmith.load(name, precision="fp32").predict([f"{text} It is [MASK]." for text in texts])
        gaps = []
        for text, answer in zip(texts, answers, strict=True):
            inputs = tokenizer(f"{text} It is {tokenizer.mask_token}.", return_tensors="pt")
            scores = reference(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][0].log_softmax(0)
            scores[tokenizer.all_special_ids] = -torch.inf
            found = np.log([guess["score"] for guess in answer["masks"][0]])
            gaps.append(np.abs(found - scores.topk(5).values.numpy()).max())
        print(f"| {name} | {max(gaps):.1e} |")


def vectors(data: Path) -> None:
    """The cosine to sentence-transformers in fp32."""
    from sentence_transformers import SentenceTransformer

    texts = [*sst2(data)[0][:30], *CHINESE]
    print("| Model | fp32 | bf16 | int16 | int8 |")
    for name in (MPNET, MULTILINGUAL, ROBERTA, XLM_ROBERTA, DISTILBERT, MODERNBERT):
        theirs = SentenceTransformer(name, device="cpu").encode(texts)
        ours = (bertsmith.load(name, precision=precision).embed(texts) for precision in PRECISIONS)
        print(f"| {name} | {' | '.join(cosines(own, theirs) for own in ours)} |")


def sentiment(data: Path) -> None:
    for precision in ("fp32", "auto"):
        metrics = bertsmith.load(SENTIMENT, precision=precision).evaluate(data / "sst2/dev.tsv")["metrics"]
        print(f"| {SENTIMENT} | {precision} | {metrics['accuracy']:.4f} |")


def _resident_gigabytes(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text("ascii"))[0]) / 2**20


def _embed_long_text(data: Path, precision: str) -> str:
    model = bertsmith.load(MODERNBERT, precision=precision)
    text = " ".join(sst2(data)[0])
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
def _embed_with_transformers(tokenizer: object, model: torch.nn.Module, texts: list[str], size: int) -> None:
    rows = sorted(tokenizer(texts).input_ids, key=len)
    for start in range(0, len(rows), size):
        batch = tokenizer.pad({"input_ids": rows[start : start + size]}, return_tensors="pt")
        mask = batch["attention_mask"][:, :, None]
        _ = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def _seconds(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def speed(data: Path) -> None:
    import transformers

    texts = sst2(data)[0][:64]
    print("| Model | Parameters | Sentences a second | Our speed over theirs (range) |")
    for name in (BERT, ROBERTA, MODERNBERT, DISTILBERT, MPNET, MINILM, MULTILINGUAL):
        model, tokenizer = bertsmith.load(name), transformers.AutoTokenizer.from_pretrained(name)
        reference = transformers.AutoModel.from_pretrained(name, dtype=Hardware.choose("cpu", "auto").dtype)
        peers = [partial(_embed_with_transformers, tokenizer, reference, texts, size) for size in (8, 32)]
        ours = partial(model.embed, texts)
        ours()
        peer = min(peers, key=lambda work: min(_seconds(work), _seconds(work)))
        rounds = [(_seconds(ours), _seconds(peer)) for _ in range(5)]
        ratios = [theirs / own for own, theirs in rounds]
        rate = len(texts) / median(own for own, _ in rounds)
        lead = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| {name} | {model.info()['parameters'] / 1e6:.0f}M | {rate:.0f} | {lead} |", flush=True)


LINES = {line.__name__: line for line in (logits, vectors, sentiment, long_text, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("lines", nargs="*", help=f"by default all: {', '.join(LINES)}")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.lines or LINES:
        print(f"\n{name}")
        LINES[name](arguments.data)


if __name__ == "__main__":
    main()
