"""How well search ranks, before and after training, and the time and memory of searching cached vectors.

    python benchmarks/search.py DATA RUNS EXPERIMENT...

- `nfcorpus` scores 323 test queries among 3,633 abstracts, of which 2,829 are longer than MiniLM's window.
- `methods` scores dense search, BM25 and hybrid search on further sets, in English and Chinese.
- `codes` gives each of 3,080 banking questions a part number, and asks for 300 of them in other words.
- `nfcorpus_trained` first trains with the default settings, on the 110,575 training judgements.
- `zh_pairs` tests on the first 2,000 pairs, whose 1,948 distinct answers are the documents, and trains on the
  others.
- `rerank` rescores the best 100 hits of three queries, and compares with sentence-transformers' CrossEncoder in
  fp32.
- `100k` and `1m` time real queries among that many documents. Run them twice: the first run fills the cache.
"""

import csv
import json
import operator
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from common import (
    MINILM,
    MULTILINGUAL,
    argument_parser,
    keep_freed_memory,
    read_lines,
    read_rows,
    texts,
)

import bertsmith
from bertsmith.search.vector_index import Indexer

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RERANKED_QUERIES = 3
HELD_OUT_QUESTIONS = 2000


def texts_by_id(path: Path) -> dict[str, str]:
    rows = map(json.loads, read_lines(path))
    return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in rows}


def judged_pairs(folder: Path, split: str) -> list[tuple[str, str]]:
    """The ids of a query and of a document that is relevant to it."""
    rows = [line.split("\t") for line in read_lines(folder / "qrels" / f"{split}.tsv")[1:]]
    return [(query, document) for query, document, _ in rows]


def questions(folder: Path) -> list[str]:
    texts = texts_by_id(folder / "queries.jsonl")
    return list(dict.fromkeys(texts[query] for query, _ in judged_pairs(folder, "test")))


def show(name: str, metrics: dict[str, float]) -> None:
    print(name, {key: round(value, 4) for key, value in metrics.items()}, flush=True)


@contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    show(name, {"minutes": (time.perf_counter() - wall) / 60, "cpu_minutes": (time.process_time() - cpu) / 60})


def nfcorpus(data: Path, runs: Path) -> None:
    for truncate in (True, False):
        report = bertsmith.load(MINILM).evaluate(data / "nfcorpus", truncate=truncate)
        show("truncated" if truncate else "in windows", report["metrics"])
    show("BM25", report["baseline"]["metrics"])
    show("hybrid", report["hybrid"])


def methods(data: Path, runs: Path) -> None:
    def paragraphs(name: str, count: int) -> list[tuple[str, str]]:
        articles = json.loads("".join(read_lines(data / name)))["data"]
        found = [paragraph for article in articles for paragraph in article["paragraphs"]][:count]
        return [(one["question"], paragraph["context"]) for paragraph in found for one in paragraph["qas"][:2]]

    stored = {row["label"]: row["text"] for row in read_rows(data, "banking77", "train")}
    scored = [line.split("\t") for line in read_lines(data / "stsb" / "sts-test.csv")]
    kbqa = read_lines(data / "zh_pairs" / "nlpcc2016.tsv")[:HELD_OUT_QUESTIONS]
    for name, model, pairs in (
        ("squad1", MINILM, paragraphs("squad1/dev-v1.1.json", 1000)),
        (
            "banking77",
            MINILM,
            [(row["text"], stored[row["label"]]) for row in read_rows(data, "banking77", "test")],
        ),
        ("stsb", MINILM, [cells[5:7] for cells in scored if float(cells[4]) >= 3]),
        ("cmrc2018", MULTILINGUAL, paragraphs("cmrc2018/cmrc2018_dev.json", 400)),
        ("zh_pairs", MULTILINGUAL, [line.split("\t") for line in kbqa]),
    ):
        report = bertsmith.load(model).evaluate(rows=[{"query": query, "positive": text} for query, text in pairs])
        found = {"dense": report["metrics"], "BM25": report["baseline"]["metrics"], "hybrid": report["hybrid"]}
        show(name, {method: metrics["ndcg_at_10"] for method, metrics in found.items()})


def codes(data: Path, runs: Path) -> None:
    """A query has the words of another row, and types its code in one of three ways."""
    random, rows = Random(0), texts(read_rows(data, "banking77", "test"))
    numbers = random.sample(range(1000, 10_000), len(rows))
    documents = [f"{text} (part TX-{number})" for text, number in zip(rows, numbers, strict=True)]
    wanted = random.sample(range(len(rows)), 300)
    queries = [f"{random.choice(rows)} {random.choice(['TX-', 'tx', 'TX_'])}{numbers[row]}" for row in wanted]
    for method in ("dense", "bm25", "hybrid"):
        results = bertsmith.load(MINILM).search(queries, documents, method=method, top_k=1)
        first = [result["hits"][0]["row"] for result in results]
        show(method, {"first": sum(map(operator.eq, first, wanted)) / len(wanted)})


def nfcorpus_trained(data: Path, runs: Path) -> None:
    with timed("finetune"):
        model = bertsmith.finetune(data / "nfcorpus", runs / "nfcorpus", model=MINILM)
    show("dev, before", model.run["metrics_before"])
    show("dev", model.run["metrics"])
    show("test", model.evaluate(data / "nfcorpus")["metrics"])


def rerank(data: Path, runs: Path) -> None:
    """Each query's best 100 hits, rescored by both libraries."""
    import torch
    from sentence_transformers import CrossEncoder

    folder = data / "nfcorpus"
    documents = list(texts_by_id(folder / "corpus.jsonl").values())
    model = bertsmith.load(MINILM)
    reference = CrossEncoder(RERANKER, device="cpu", activation_fn=torch.nn.Sigmoid())
    rerankers = {precision: bertsmith.load(RERANKER, precision=precision) for precision in ("fp32", "auto")}
    for query in Random(0).sample(questions(folder), RERANKED_QUERIES):
        search = partial(model.search, query, folder, top_k=100, truncate=True)
        rows = [hit["row"] for hit in search()["hits"]]
        scores = reference.predict([(query, documents[row]) for row in rows], batch_size=8)
        theirs = dict(zip(rows, scores.tolist(), strict=True))
        their_order = sorted(rows, key=lambda row: -theirs[row])
        for precision, reranker in rerankers.items():
            hits = search(rerank=reranker)["hits"]
            order = [hit["row"] for hit in hits]
            figures = {
                "largest_difference_ppm": 1e6 * max(abs(hit["score"] - theirs[hit["row"]]) for hit in hits),
                "same_rank": sum(map(operator.eq, order, their_order)),
                "shared_of_first_10": len(set(order[:10]) & set(their_order[:10])),
            }
            show(f"{query}, {precision}", figures)


def zh_pairs(data: Path, runs: Path) -> None:
    """The file's first lines are the test, and their answers are the documents."""
    lines = read_lines(data / "zh_pairs" / "nlpcc2016.tsv")
    test, train = runs / "test.tsv", runs / "train.tsv"
    test.write_text("\n".join(lines[:HELD_OUT_QUESTIONS]) + "\n", "utf-8")
    train.write_text("\n".join(lines[HELD_OUT_QUESTIONS:]) + "\n", "utf-8")
    report = bertsmith.load(MULTILINGUAL).evaluate(test)
    show("BM25", report["baseline"]["metrics"])
    show("before", report["metrics"])
    with timed("finetune"):
        model = bertsmith.finetune(train, runs / "zh_pairs", model=MULTILINGUAL)
    report = model.evaluate(test)
    show("trained", report["metrics"])
    show("trained, hybrid", report["hybrid"])


def short_texts(data: Path) -> list[str]:
    reviews = [line.split("\t")[0].strip() for line in read_lines(data / "sst2" / "train.tsv")[1:]]
    comments = [row[0] for row in csv.reader(read_lines(data / "goemotions" / "train.tsv"), delimiter="\t")]
    return list(dict.fromkeys([*reviews, *comments]))


def large_corpus(count: int) -> Callable[[Path, Path], None]:
    """The cost of exact search does not depend on what the vectors are, so the documents get random ones.

    They go in a cache of their own. Run it twice: the second process finds them there, as a second search does.
    """

    def random_vectors(indexer: Indexer, documents: Any, encoder: Any, texts: Any) -> Iterator[np.ndarray]:
        generator = np.random.default_rng(0)
        width = encoder.documents.width
        for _ in texts:
            yield generator.standard_normal((1, width), np.float32) / np.float32(width**0.5)

    def measure(data: Path, runs: Path) -> None:
        path = runs / f"{count}.jsonl"
        if not path.exists():
            pool = short_texts(data)
            with path.open("w", encoding="utf-8") as file:
                for row in range(count):
                    print(json.dumps({"id": row, "text": f"{pool[row % len(pool)]} {row}"}), file=file)
        queries = texts(read_rows(data, "sst2", "test"))  # long ones, whose words many documents have
        model = bertsmith.load(MINILM)
        seconds = []
        with (
            patch.dict(os.environ, BERTSMITH_CACHE=str(runs / "random-vectors")),
            patch.object(Indexer, "_embed", random_vectors),
        ):
            for query in queries[: 1 + 10**7 // count]:
                started = time.perf_counter()
                model.search(query, path)
                seconds.append(time.perf_counter() - started)
        first, *others = seconds
        figures = {"first_s": first, "median_ms": 1000 * median(others), "slowest_ms": 1000 * max(others)}
        show(f"{count:,}", figures | {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024})

    return measure


EXPERIMENTS = {
    "nfcorpus": nfcorpus,
    "nfcorpus_trained": nfcorpus_trained,
    "methods": methods,
    "codes": codes,
    "rerank": rerank,
    "zh_pairs": zh_pairs,
    "100k": large_corpus(100_000),
    "1m": large_corpus(1_000_000),
}


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    arguments = parser.parse_args()
    arguments.runs.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()  # as the command line does
    for name in arguments.experiments:
        EXPERIMENTS[name](arguments.data, arguments.runs)


if __name__ == "__main__":
    main()
