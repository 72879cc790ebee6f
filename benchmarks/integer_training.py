"""Whether training in integers learns as well as in fp32, at equal tokens and seeds. It runs on one thread.

    python benchmarks/integer_training.py DATA RUNS [PART...] [--precisions fp32 int8]
    BERTSMITH_KERNELS=avx2 python benchmarks/integer_training.py DATA RUNS   # whose int8 is coarser

- `pretraining`: the held-out loss of `mini` after 3M tokens of Wikipedia.
- `finetuning`: MiniLM on three sets, 200,000 tokens, seeds 0 to 2. A cell is a mean and its standard error.
- `families`: one run of 40,000 tokens for each of three `base` models.
- `gradients`: the cosine to fp32 of the blocks' gradient, from the MLM loss of 600 real tokens.

Every model is scored in fp32. The linear probe is turned off, since it could take the trained model's place. The
runs in fp32 are shared between instruction sets.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from common import BASE, CHINESE, MINILM, SETS, argument_parser, keep_freed_memory, read_rows, sample_texts, texts
from threadpoolctl import threadpool_limits

import bertsmith
from bertsmith.checkpoint.folder import read_model
from bertsmith.files.model_files import ModelFiles
from bertsmith.kernels.fused_ops import multiply_in_integers, word_loss
from bertsmith.nn.batch import pack
from bertsmith.runtime.hardware import Hardware

METRICS = {"sst2": "accuracy", "wnut17": "f1", "stsb": "pearson", "resume_ner": "f1"}
FAMILIES = {CHINESE: "resume_ner", "FacebookAI/roberta-base": "sst2", "answerdotai/ModernBERT-base": "sst2"}
PARTS = ("gradients", "pretraining", "finetuning", "families")


@dataclass(frozen=True)
class Bench:
    data: Path
    runs: Path
    precision: str

    def cached(self, name: str, measure: Callable[[Path], float]) -> float:
        kernels = "" if self.precision == "fp32" else Hardware.for_training("cpu", self.precision).kernels
        path = self.runs / f"{name} {self.precision} {kernels}.json"
        if not path.exists():
            with TemporaryDirectory() as output:
                path.write_text(json.dumps(measure(Path(output))))
        return json.loads(path.read_text())

    def pretraining(self) -> dict[str, str]:
        def measure(output: Path) -> float:
            corpus, vocab = self.data / "enwiki", self.data / "vocab/bert-base-uncased/vocab.txt"
            options = {"vocab": vocab, "preset": "mini", "tokens": 3_000_000, "precision": self.precision}
            bertsmith.pretrain(corpus / "train", output, **options)
            return bertsmith.load(output, precision="fp32").evaluate(corpus / "valid")["metrics"]["mlm_loss"]

        return {"`mini`, held-out loss": f"{self.cached('mini', measure):.3f}"}

    def score(self, model: str, name: str, tokens: int, seed: int) -> float:
        def measure(output: Path) -> float:
            with patch("bertsmith.finetuning.run.has_probe", return_value=False):
                SETS[name].finetune(self.data, output, model, tokens=tokens, seed=seed, precision=self.precision)
            scores = bertsmith.load(output, precision="fp32").evaluate(self.data / SETS[name].test)
            return scores["metrics"][METRICS[name]]

        return self.cached(f"{Path(model).name} {name} {tokens} {seed}", measure)

    def finetuning(self) -> dict[str, str]:
        cells = {}
        for name in ("sst2", "wnut17", "stsb"):
            scores = [self.score(MINILM, name, 200_000, seed) for seed in range(3)]
            cells[f"MiniLM, `{name}`"] = f"{mean(scores):.3f} ± {stdev(scores) / sqrt(len(scores)):.3f}"
        return cells

    def families(self) -> dict[str, str]:
        return {
            f"{model}, `{name}`": f"{self.score(model, name, 40_000, 0):.3f}" for model, name in FAMILIES.items()
        }

    def gradients(self) -> dict[str, str]:
        cells = {}
        for model in (BASE, *FAMILIES) if self.precision != "fp32" else ():
            rows = read_rows(self.data, "zh_news" if model == CHINESE else "sst2", "test")
            cosine = gradient_cosine(model, [text[:150] for text in texts(rows)], self.precision)
            cells[f"{model}, gradient's cosine"] = f"{cosine:.4f}"
        return cells


def gradient_cosine(name: str, pool: list[str], precision: str) -> float:
    model, _ = read_model(ModelFiles.locate(name), to_train=True)
    network, tokenizer = model.network.eval(), model.tokenizer
    sample = [tokenizer.encode(text) for text in sample_texts(pool, tokenizer, 600)[0]]
    batch = pack(sample, [len(ids) for ids in sample])
    is_word = (batch.positions > 0) & (batch.positions < batch.lengths[batch.text_of_row] - 1)
    rows = np.flatnonzero(is_word & (np.random.default_rng(0).random(len(is_word)) < 0.15))
    targets = torch.tensor(batch.ids[rows])
    batch.ids[rows] = tokenizer.mask_id

    def gradients(hardware: Hardware) -> tuple[torch.Tensor, ...]:
        multiply_in_integers(network.bert.blocks, hardware.integer_dtype)
        words, head = network.bert.embeddings.tokens, network.masked_word
        with hardware.autocast():
            x = head(network.bert.encode(batch, rows)).to(hardware.dtype)
            loss = word_loss(x, words, head.bias, targets, len(words), hardware.integer_dtype)
        return torch.autograd.grad(loss, list(network.bert.blocks.parameters()))

    def dot(first: tuple[torch.Tensor, ...], second: tuple[torch.Tensor, ...]) -> float:
        return sum(float((one.double() * other).sum()) for one, other in zip(first, second, strict=True))

    found, exact = (gradients(Hardware.for_training("cpu", each)) for each in (precision, "fp32"))
    return dot(found, exact) / sqrt(dot(found, found) * dot(exact, exact))


def main() -> None:
    parser = argument_parser(__doc__, "data", "runs")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    arguments = parser.parse_args()
    keep_freed_memory()
    logging.disable()
    torch.set_num_threads(1)
    threadpool_limits(1)
    arguments.runs.mkdir(parents=True, exist_ok=True)
    print("| Experiment | Trained on | Result |\n|---|---|---|")
    for part in arguments.parts or PARTS:
        for precision in arguments.precisions:
            for title, cell in getattr(Bench(arguments.data, arguments.runs, precision), part)().items():
                print(f"| {title} | {Hardware.for_training('cpu', precision)} | {cell} |", flush=True)


if __name__ == "__main__":
    main()
