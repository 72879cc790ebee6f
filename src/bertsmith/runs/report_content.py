"""What each training command tells its report: baselines, and sample predictions."""

from collections.abc import Sequence
from heapq import nlargest

import numpy as np

from bertsmith.inference.engine import Engine
from bertsmith.nn.parameters import describe_shape
from bertsmith.notes import counted
from bertsmith.report.run_page import MaskedSample, ReportContent, SettingRow
from bertsmith.store.folder import MASKED_WORD, TrainedBert
from bertsmith.tasks.objectives.finetuning import Finetuning
from bertsmith.tasks.objectives.pretraining import Pretraining
from bertsmith.tasks.pretrained.guessing import Guesser
from bertsmith.tasks.protocol import Window
from bertsmith.tasks.supervised.task import Ask

_SAMPLES = 8
_MISTAKES = 15
_MOST_SEARCHED = 2000
_SAMPLE_TOKENS = 40


def shape_in_words(model: TrainedBert) -> str:
    shape = describe_shape(model.network.config)
    return (
        f"{counted(shape['layers'], 'layer')}, width {shape['hidden']}, {counted(shape['heads'], 'head')} "
        f"and {shape['parameters']:,} parameters"
    )


def of_pretraining(
    objective: Pretraining,
    model: TrainedBert,
    metrics: dict[str, float],
    settings: Sequence[SettingRow],
    finished: bool,
) -> ReportContent:
    """Until the run has finished nothing is predicted, because its saves must be quick."""
    counts = objective.counts[model.tokenizer.vocabulary.ordinary_ids]
    commonest = float(counts.max(initial=0) / max(1, counts.sum()))
    baselines = {
        "mlm_loss": ("word frequency alone", metrics.get("unigram_loss", 0.0)),
        # Of the chosen tokens, a tenth stay in view and eight tenths are masked.
        "mlm_accuracy": ("copying, or else the commonest token", 0.1 + 0.8 * commonest),
        "nsp_accuracy": ("chance", 0.5),
    }
    on_pairs = objective.stream.sampling.next_sentence
    return ReportContent(
        settings,
        {name: baseline for name, baseline in baselines.items() if name in metrics},
        curves_on_a_sample=finished and objective.quick_part.tokens < objective.valid.tokens,
        loss_caption="on masked words, plus that on pairs" if on_pairs else "on masked words",
        masked=_masked_samples(objective, model) if finished and MASKED_WORD in model.heads else (),
    )


def _spread(count: int, most: int) -> list[int]:
    return [count * n // min(count, most) for n in range(min(count, most))]


def _masked_samples(objective: Pretraining, model: TrainedBert) -> list[MaskedSample]:
    tokenizer = model.tokenizer
    part = objective.valid
    guesser = Guesser(model, objective.hardware)
    tokens = part.corpus.tokens
    edges = part.corpus.sentence_edges
    template = tokenizer.template
    generator = np.random.default_rng(0)
    samples = []
    model.network.eval()
    for rank in _spread(int(part.sentences_before[-1]), _SAMPLES):
        sentence, run_end = part.sentence_at(rank)
        start = edges[sentence]
        ids = tokens[
            start : min(edges[run_end], start + min(_SAMPLE_TOKENS, template.room(model.positions)))
        ].tolist()
        words = [n for n, index in enumerate(ids) if tokenizer.spelling.shown(index).isalnum()] or range(len(ids))
        hidden = int(generator.choice(words))
        row = len(template.opening) + hidden
        window = guesser.hiding(Window.of(template, [ids]), row, row + 1)
        ((_, guesses),) = guesser.judged(guesser.vectors([window]), [ids[hidden]])
        before = guesser.spelled(ids[:hidden])
        after = guesser.spelled(ids[hidden + 1 :])
        samples.append(MaskedSample(before, tokenizer.spelling.shown_in_turn(ids)[hidden], after, guesses))
    return samples


def of_finetuning(
    objective: Finetuning, settings: Sequence[SettingRow], finished: bool, ask: Ask | None = None
) -> ReportContent:
    report = objective.report
    task = objective.task
    baseline = report.get("baseline", {"metrics": {}})
    valid = objective.validation_rows() if finished else []
    examples = [valid[row] for row in _spread(len(valid), _MOST_SEARCHED)]
    rows = task.review(examples, ask or Engine(task.model, objective.hardware, None).ask) if examples else []
    return ReportContent(
        settings,
        {name: (baseline["name"], value) for name, value in baseline["metrics"].items() if name != "ece"},
        samples=[rows[row] for row in _spread(len(rows), _SAMPLES)],
        mistakes=nlargest(_MISTAKES, (row for row in rows if row.error), lambda row: row.error),
        searched=len(examples),
        headline=task.headline,
    )
