"""What each training command tells its report: the baselines and the settings."""

from collections.abc import Sequence

from bertsmith.checkpoint.folder import TrainedBert
from bertsmith.nn.memory import describe_shape
from bertsmith.notes import counted
from bertsmith.pretraining.objective import Pretraining
from bertsmith.report.run_page import ReportContent, SettingRow
from bertsmith.training.objective import Finetuning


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
    counts = objective.counts[model.tokenizer.vocabulary.ordinary_ids]
    commonest = float(counts.max(initial=0) / max(1, counts.sum()))
    baselines = {
        "mlm_loss": ("word frequency alone", metrics.get("unigram_loss", 0.0)),
        # Of the chosen tokens, a tenth stay in view and eight tenths are masked.
        "mlm_accuracy": ("copying, or else the commonest token", 0.1 + 0.8 * commonest),
        "nsp_accuracy": ("chance", 0.5),
    }
    on_pairs = objective.stream.sampling.next_sentence
    valid, sample = objective.valid, objective.quick_part
    return ReportContent(
        settings,
        {name: baseline for name, baseline in baselines.items() if name in metrics},
        curves_on_a_sample=bool(finished and valid and sample and sample.tokens < valid.tokens),
        loss_caption="on masked words, plus that on pairs" if on_pairs else "on masked words",
    )


def of_finetuning(objective: Finetuning, settings: Sequence[SettingRow]) -> ReportContent:
    baseline = objective.report.get("baseline", {"metrics": {}})
    return ReportContent(
        settings,
        {name: (baseline["name"], value) for name, value in baseline["metrics"].items() if name != "ece"},
        headline=objective.task.headline,
    )
