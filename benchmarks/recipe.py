"""What a token and a second buy: `--recipe fast` beside `transformers` with the stock recipe.

    python benchmarks/recipe.py CORPUS VALID RUNS

Both sides train `mini` with 8,192 pieces on masked words and next sentences, at the same time and on one thread
each. The peer has our allocator setting, and the best of several learning rates in shorter trials. Our time
includes building the starting weights. RUNS gets the plot, and keeps the curves, so a stopped benchmark goes on.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from pretrain import padded
from threadpoolctl import threadpool_limits

from bertsmith.checkpoint.families.bert import BERT
from bertsmith.checkpoint.folder import TrainedBert, read_model, write_model
from bertsmith.cli.main import keep_freed_memory
from bertsmith.data.sources import open_source
from bertsmith.files.model_files import ModelFiles
from bertsmith.options import ReadOptions
from bertsmith.pretraining.objective import Pretraining, Scorer
from bertsmith.pretraining.recipes import PretrainOptions
from bertsmith.pretraining.run import PretrainJob
from bertsmith.runtime.hardware import Hardware
from bertsmith.text.vocabulary_files import write_vocabulary
from bertsmith.training.loop import Trainer
from bertsmith.training.optimizer import Schedule

PEER_RATES = (2.5e-4, 5e-4, 1e-3)
# Our short runs get these shares of the peer's time.
SPRINTS = (1 / 400, 1 / 200, 1 / 100, 1 / 50)
POINTS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1)
_CURVE_TOKENS, _FINAL_TOKENS = 2**14, 2**16
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class Bench:
    corpus: Path
    valid: Path
    runs: Path

    def set_up(self, **options: object) -> tuple[Trainer, Pretraining]:
        sources = (open_source(path, None, ReadOptions()) for path in (self.corpus, self.valid))
        run = PretrainJob(PretrainOptions(preset="mini", vocab_size=8192, **options), hardware(), *sources).set_up()
        return run.trainer, run.objective

    def kept(self, name: str, train: Callable[[], Iterator[dict[str, float]]]) -> Curve:
        path = self.runs / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(list(train())))
        return json.loads(path.read_text())

    def ours(self, name: str, points: tuple[float, ...], **budget: float) -> Curve:
        def train() -> Iterator[dict[str, float]]:
            started = perf_counter()
            trainer, objective = self.set_up(**budget)
            before, progress = perf_counter() - started, trainer.progress
            for point in points:
                while trainer.budget.spent(progress) < point:
                    trainer.step()
                row = {"tokens": progress.tokens, "seconds": before + progress.seconds, "set_up_seconds": before}
                yield row | score(objective.model_after(progress), objective, point)
            (self.runs / name).mkdir(exist_ok=True)
            write_model(self.runs / name, objective.model_after(progress))

        return self.kept(name, train)

    def peer(self, lr: float, seconds: float, points: tuple[float, ...]) -> Curve:
        return self.kept(f"peer-{seconds:g}s-{lr:g}", lambda: self._train_peer(lr, seconds, points))

    def _train_peer(self, lr: float, seconds: float, points: tuple[float, ...]) -> Iterator[dict[str, float]]:
        import transformers

        _, objective = self.set_up(recipe="paper", steps=1)
        schedule, machine = Schedule(lr, 0.06, 0.94, beta2=0.999, epsilon=1e-6), objective.hardware
        torch.manual_seed(0)
        shape = BERT.write_config(objective.start.network.config)
        model = transformers.BertForPreTraining(transformers.BertConfig(**shape))
        groups = [
            {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
            for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, schedule.beta2), eps=schedule.epsilon, fused=True)
        steps, spent, tokens = enumerate(objective.stream.steps()), 0.0, 0
        for point in points:
            while spent < point * seconds:
                started = perf_counter()
                number, step = next(steps)
                for group in optimizer.param_groups:
                    group["lr"] = schedule.lr_at(spent / seconds, number)
                (batch,) = step.batches
                with machine.autocast():
                    loss = model(**padded(batch, machine.device)).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                spent, tokens = spent + perf_counter() - started, tokens + step.tokens
            with TemporaryDirectory() as folder:
                model.save_pretrained(folder)
                write_vocabulary(Path(folder), objective.start.tokenizer.vocabulary)
                trained = replace(read_model(ModelFiles.locate(folder))[0], positions=128)
                yield {"tokens": tokens, "seconds": spent} | score(trained, objective, point)

    def our_side(self, seconds: float, tokens: int) -> tuple[Curve, Curve]:
        sprints = [self.ours(f"fast-{share * seconds:g}s", (1,), time=share * seconds)[-1] for share in SPRINTS]
        return sprints, self.ours(f"fast-{tokens}", POINTS, tokens=tokens)


def hardware() -> Hardware:
    return Hardware.choose("cpu", "auto")


def on_one_thread() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)
    threadpool_limits(1)  # NumPy's, which the word vectors use


def score(model: TrainedBert, objective: Pretraining, point: float) -> dict[str, float]:
    """The end of a run is scored on more of the held-out text than the points on its way."""
    valid = objective.valid
    sample = valid.only(valid.spread_runs(_FINAL_TOKENS if point == 1 else _CURVE_TOKENS))
    return Scorer(model, objective.hardware, objective.counts)(sample)


def plot(path: Path, peer: Curve, ours: Curve, sprints: Curve) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    lines = (
        ("transformers, stock recipe", peer, {"color": "#b45309", "marker": "."}),
        ("bertsmith", ours, {"color": "#1d4ed8", "marker": "."}),
        ("bertsmith, whole short runs", sprints, {"color": "#1d4ed8", "marker": "x", "linestyle": "none"}),
    )
    for axes, key in zip(figure.subplots(1, 2, sharey=True), ("tokens", "seconds"), strict=True):
        for label, curve, style in lines:
            axes.plot([row[key] for row in curve], [row["mlm_loss"] for row in curve], label=label, **style)
        axes.axhline(peer[-1]["unigram_loss"], color="grey", linestyle=":", label="word frequency alone")
        axes.set(xscale="log", xlabel="Tokens trained on" if key == "tokens" else "Seconds on one core")
        axes.grid(alpha=0.25)
    figure.axes[0].set(ylabel="Held-out loss, nats")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def report(trials: dict[float, float], peer: Curve, sprints: Curve, ours: Curve) -> None:
    print(f"On {hardware()}. The peer's trials:", ", ".join(f"{loss:.3f} at {lr:g}" for lr, loss in trials.items()))
    print("\n| Run | Seconds | Of those, setting up | Tokens | `mlm_loss` | `nsp_accuracy` |\n" + "|---" * 6 + "|")
    for name, row in (("transformers", peer[-1]), *(("bertsmith", row) for row in (*sprints, ours[-1]))):
        print(
            f"| {name} | {row['seconds']:,.1f} | {row.get('set_up_seconds', 0):.1f} | {row['tokens']:,} "
            f"| {row['mlm_loss']:.3f} | {row['nsp_accuracy']:.2f} |"
        )
    reached = [row["seconds"] for row in (*sprints, ours[-1]) if row["mlm_loss"] <= peer[-1]["mlm_loss"]]
    sooner = f"{peer[-1]['seconds'] / min(reached):.0f} times sooner" if reached else "in no run"
    print(f"\nbertsmith passes the peer's last loss {sooner}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("corpus", "valid", "runs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float, default=1800, help="of the peer's run")
    parser.add_argument("--trial-seconds", type=float, default=240, help="for each of the peer's learning rates")
    parser.add_argument("--tokens", type=int, default=3_000_000, help="of our long run")
    arguments = parser.parse_args()
    bench = Bench(arguments.corpus, arguments.valid, arguments.runs)
    bench.runs.mkdir(parents=True, exist_ok=True)
    # Both sides read the same token cache, so neither pays for it.
    bench.set_up(recipe="paper", steps=1)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), on_one_thread) as pool:
        trials = {lr: pool.submit(bench.peer, lr, arguments.trial_seconds, (1,)) for lr in PEER_RATES}
        losses = {lr: trial.result()[-1]["mlm_loss"] for lr, trial in trials.items()}
        peer_run = pool.submit(bench.peer, min(losses, key=losses.__getitem__), arguments.seconds, POINTS)
        sprints, ours = pool.submit(bench.our_side, arguments.seconds, arguments.tokens).result()
        peer = peer_run.result()
    report(losses, peer, sprints, ours)
    plot(bench.runs / "recipe.png", peer, ours, sprints)


if __name__ == "__main__":
    main()
