"""The stages of gpu_check.py, which runs each in a process of its own.

Both sides of a race get the same made-up texts, the same shape, and the precision that bertsmith chooses for the
GPU: bf16, or fp16 with loss scaling before Ampere. Only real tokens count. Warming up and compiling are not timed.
"""

import json
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from pretrain import needed_operations, padded, write_made_up_corpus

import bertsmith
from bertsmith.nn.memory import pretraining_micro_batch_tokens
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.objective import Pretraining
from bertsmith.pretraining.recipes import matmul_speed
from bertsmith.pretraining.run import build_trainer, read_inputs, tokenize_and_split
from bertsmith.runtime.hardware import CPU, Hardware, to_device
from bertsmith.training.loop import Trainer

ROWS_A_STEP, PEER_TEXTS_A_BATCH, LENGTH, ROUNDS = 32, 256, 128, 3
LEARNING_STEPS, STOP_AFTER = 300, 280
# One step, which returns its tokens and the floating-point operations that it needed.
Work = Callable[[], tuple[int, float]]


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    batch_tokens: int  # of pre-training
    texts: int
    round_seconds: float


SIZES = {"full": Size(12, 768, 32_768, 4096, 2.0), "tiny": Size(2, 64, 256, 64, 0.05)}


@dataclass(frozen=True)
class Bench:
    folder: Path
    hardware: Hardware
    size: Size

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def on_gpu(self) -> bool:
        return self.hardware.device.type == "cuda"

    def texts(self) -> list[str]:
        """Of 8 to 126 words, with more short ones than long. Each word is one token."""
        generator = np.random.default_rng(0)
        lengths = np.geomspace(8, LENGTH - 2, self.size.texts).round().astype(int)
        words = [generator.zipf(1.2, length) % 30_000 for length in generator.permutation(lengths)]
        return [" ".join(f"w{word}" for word in text) for text in words]

    def measure(self, work: Work, warm_up_steps: int) -> dict:
        for _ in range(warm_up_steps):
            work()
        rates = []
        for _ in range(ROUNDS):
            started = self._time_when_idle()
            done = np.array(work(), dtype=float)
            while perf_counter() < started + self.size.round_seconds:
                done += work()
            rates.append(done / (self._time_when_idle() - started))
        tokens, operations = np.transpose(rates).tolist()
        memory = torch.cuda.max_memory_allocated(self.hardware.device) if self.on_gpu else None
        return {"tokens": tokens, "operations": operations, "memory": memory}

    def _time_when_idle(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize(self.hardware.device)
        return perf_counter()


def token_count(texts: Iterable[str]) -> int:
    return sum(len(text.split()) + 2 for text in texts)


def prepare(bench: Bench) -> dict:
    """Writes a corpus, a vocabulary and a model with random weights, and describes the machine."""
    import transformers

    _, vocabulary = write_made_up_corpus(bench.folder)
    size = bench.size
    config = transformers.BertConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.hidden,
        num_attention_heads=size.hidden // 64,
        intermediate_size=4 * size.hidden,
    )
    transformers.BertForPreTraining(config).save_pretrained(bench.model)
    (bench.model / "vocab.txt").write_bytes(vocabulary.read_bytes())
    (bench.model / "tokenizer_config.json").write_text('{"do_lower_case": true}', encoding="utf-8")
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    return {
        "name": torch.cuda.get_device_name(bench.hardware.device) if bench.on_gpu else bench.hardware.device.type,
        "description": f"{size.layers} layers of {size.hidden} in {bench.hardware.precision}, {versions}",
        "is_cuda": bench.on_gpu,
        "matmul_speed": matmul_speed(bench.hardware),
    }


def learn_and_resume(bench: Bench) -> dict:
    """Sentences are made of fixed phrases, so a word's neighbours give it away.

    The run is interrupted so late that the steps after it could not learn that alone.
    """
    generator = np.random.default_rng(0)
    phrases = [f"a{number} b{number} c{number}" for number in range(20)]
    sentences = [" ".join(generator.choice(phrases, 2)) + "." for _ in range(8000)]
    documents = [" \n".join(sentences[start : start + 20]) for start in range(0, len(sentences), 20)]
    pretrain = partial(
        bertsmith.pretrain,
        texts=documents,
        output=bench.folder / "learned",
        layers=2,
        hidden=128,
        max_length=32,
        batch_tokens=1024,
        steps=LEARNING_STEPS,
        device=str(bench.hardware.device),
    )
    steps_taken = []
    step = Trainer.step

    def step_and_interrupt(trainer: Trainer) -> None:
        step(trainer)
        steps_taken.append(trainer.progress.steps)
        if len(steps_taken) == STOP_AFTER:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with patch.object(Trainer, "step", step_and_interrupt):
        with suppress(KeyboardInterrupt):
            pretrain()
        assert len(steps_taken) == STOP_AFTER, "the run did not stop"
        metrics = pretrain().run["metrics"]
    assert steps_taken == list(range(1, LEARNING_STEPS + 1)), "the run did not resume where it stopped"
    losses = f"a loss of {metrics['mlm_loss']:.2f}, where word frequency alone gives {metrics['unigram_loss']:.2f}"
    assert metrics["mlm_loss"] < metrics["unigram_loss"] / 2, f"the run did not learn: {losses}"
    return {"summary": f"passed, with {losses}"}


def pretraining_run(bench: Bench, hardware: Hardware) -> tuple[Trainer, Pretraining]:
    size = bench.size
    options = PretrainOptions(
        bench.folder / "corpus.txt",
        vocab=bench.model,
        layers=size.layers,
        hidden=size.hidden,
        recipe="paper",
        steps=10**6,
        batch_tokens=size.batch_tokens,
    )
    inputs = read_inputs(options)
    return build_trainer(options, hardware, inputs, tokenize_and_split(options, inputs))


def pretrain_ours(bench: Bench) -> dict:
    trainer, objective = pretraining_run(bench, bench.hardware)
    trainer.dropout = False
    trainer.compiles = True
    steps = []
    trainer.objective = SimpleNamespace(losses=lambda step: steps.append(step) or objective.losses(step))

    def work() -> tuple[int, float]:
        trainer.step()
        step = steps.pop()
        return step.tokens, sum(needed_operations(trainer.network.config, batch) for batch in step.batches)

    return bench.measure(work, warm_up_steps=3)


def peer_updater(model: torch.nn.Module, hardware: Hardware) -> Callable[[list[dict]], None]:
    """A step from its micro-batches, with fused AdamW and clipping, and with none of the Trainer's overhead."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.01, fused=True)
    scaler = torch.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")

    def update(batches: list[dict]) -> None:
        for inputs in batches:
            with hardware.autocast():
                loss = model(**inputs).loss
            scaler.scale(loss / len(batches)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return update


def pretrain_peer(bench: Bench, compiled: bool = False) -> dict:
    import transformers

    hardware = bench.hardware
    _, objective = pretraining_run(bench, CPU)  # for its batches. Its network stays off the GPU
    steps = objective.stream.steps()
    # The peer keeps logits for every token, as if all were masked.
    max_tokens = pretraining_micro_batch_tokens(objective.model.network.config, 1, LENGTH, hardware)
    model = transformers.BertForPreTraining.from_pretrained(bench.model).to(hardware.device).eval()  # no dropout
    if compiled:
        model.compile(backend="inductor" if bench.on_gpu else "eager")
    update = peer_updater(model, hardware)

    def work() -> tuple[int, float]:
        step = next(steps)
        batches = [padded(batch, hardware.device) for batch in step.micro_batches(max_tokens)]
        for inputs in batches if compiled else ():
            for tensor in inputs.values():
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        update(batches)
        return step.tokens, 0

    return bench.measure(work, warm_up_steps=3)


def pretrain_compiled_peer(bench: Bench) -> dict:
    return pretrain_peer(bench, compiled=True)


def finetune_ours(bench: Bench) -> dict:
    texts = bench.texts()
    rows = [{"text": text, "label": "ab"[number % 2]} for number, text in enumerate(texts)]
    batch_tokens = round(ROWS_A_STEP * token_count(texts) / len(texts))
    # Stops the command at the start of training, to take its trainer.
    with (
        patch.object(Trainer, "fit", autospec=True, side_effect=KeyboardInterrupt) as fit,
        suppress(KeyboardInterrupt),
    ):
        bertsmith.finetune(
            rows=rows,
            output=bench.folder / "finetuned",
            model=bench.model,
            task="classify",
            steps=10**6,
            batch_tokens=batch_tokens,
            device=str(bench.hardware.device),
        )
    trainer = fit.call_args.args[0]

    def work() -> tuple[int, float]:
        before = trainer.progress.tokens
        trainer.step()
        return trainer.progress.tokens - before, 0

    return bench.measure(work, warm_up_steps=5)


def finetune_peer(bench: Bench) -> dict:
    """Its rows are sorted by length, so that it pads as little as it can."""
    import transformers

    device = bench.hardware.device
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    model = transformers.BertForSequenceClassification.from_pretrained(bench.model).to(device).train()
    update = peer_updater(model, bench.hardware)
    texts = sorted(bench.texts(), key=lambda text: len(text.split()))
    batches = []
    for start in np.random.default_rng(0).permutation(range(0, len(texts), ROWS_A_STEP)):
        arrays = tokenizer(texts[start : start + ROWS_A_STEP], padding=True, return_tensors="np")
        batches.append({**arrays, "labels": np.arange(ROWS_A_STEP) % 2})
    endless = cycle(batches)

    def work() -> tuple[int, float]:
        arrays = next(endless)
        update([{name: to_device(array, device) for name, array in arrays.items()}])
        return int(arrays["attention_mask"].sum()), 0

    return bench.measure(work, warm_up_steps=5)


def embed_ours(bench: Bench) -> dict:
    model = bertsmith.load(bench.model, device=str(bench.hardware.device))
    texts = bench.texts()
    tokens = token_count(texts)

    def work() -> tuple[int, float]:
        model.embed(texts)
        return tokens, 0

    return bench.measure(work, warm_up_steps=1)


def embed_peer(bench: Bench) -> dict:
    """From texts to mean vectors on the host, with weights in low precision and batches sorted by length."""
    import transformers

    device = bench.hardware.device
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    model = transformers.BertModel.from_pretrained(bench.model, dtype=bench.hardware.dtype).to(device).eval()
    texts = bench.texts()
    tokens = token_count(texts)

    @torch.inference_mode()
    def work() -> tuple[int, float]:
        ordered = sorted(texts, key=len)
        vectors = []
        for start in range(0, len(ordered), PEER_TEXTS_A_BATCH):
            arrays = tokenizer(ordered[start : start + PEER_TEXTS_A_BATCH], padding=True, return_tensors="np")
            inputs = {name: to_device(array, device) for name, array in arrays.items()}
            mask = inputs["attention_mask"][..., None]
            vectors.append((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))
        torch.cat(vectors).float().cpu()
        return tokens, 0

    return bench.measure(work, warm_up_steps=1)


if __name__ == "__main__":
    stage, folder, device, size = sys.argv[1:]
    try:
        result = globals()[stage](Bench(Path(folder), Hardware.choose(device, "auto"), SIZES[size]))
    except bertsmith.InputError as error:
        sys.exit(str(error))
    (Path(folder) / f"{stage}.json").write_text(json.dumps(result), encoding="utf-8")
