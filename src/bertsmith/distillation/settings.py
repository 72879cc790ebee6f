"""The defaults of a student's run: its budget, its schedule, and how much text the teacher reads."""

from dataclasses import replace

from bertsmith.distillation.speed import Stopwatch
from bertsmith.options import DistillOptions
from bertsmith.tasks.task import Task
from bertsmith.training.budget import Budget
from bertsmith.training.hyperparameters import default_settings
from bertsmith.training.objective import TokenizedDataset
from bertsmith.training.settings import TuningSettings, given_budget, two_digits, with_given_options
from bertsmith.training.task_training import TaskRun

_PRUNING_BUDGET = Budget(time=12 * 60, tokens=6_000_000)
_PRUNING_BATCH_TOKENS = 1024
_PASSES = 3  # how often the student is to see each text that the teacher has read
_TEACHING_FRACTION = 0.35  # of a budget in time
_DEFAULT_LESSON_TOKENS = 1_500_000
_MIN_LESSON_TOKENS = 200_000
# A copy has far to go from where it starts, and a teacher's targets are not noisy, as labels are.
_LR_MULTIPLIER = 4


def lesson_tokens(run: TaskRun[DistillOptions], teaching: Stopwatch) -> int | None:
    """How many tokens the teacher is to read. None for all the data, which a budget in epochs asks for."""
    if run.earlier:
        return run.earlier.settings["tuning"].get("lesson_tokens")
    options = run.options
    budget = given_budget(options) or (_PRUNING_BUDGET if options.speedup else None)
    if budget is None:
        return _DEFAULT_LESSON_TOKENS
    limits = []
    if budget.time:
        speed = run.hardware.ranks.all_min(teaching.tokens_per_second())
        limits.append(_TEACHING_FRACTION * budget.time * speed)
    if budget.tokens:
        limits.append(budget.tokens / _PASSES)
    if budget.steps:
        limits.append(budget.steps * (options.batch_tokens or _PRUNING_BATCH_TOKENS) / _PASSES)
    return max(round(min(limits)), _MIN_LESSON_TOKENS) if limits else None


def student_settings(
    run: TaskRun[DistillOptions], student: Task, dataset: TokenizedDataset, lesson_tokens: int | None
) -> TuningSettings:
    """Those of fine-tuning, with what differs for each kind of student."""
    options = run.options
    settings = replace(default_settings(run, student, dataset), lesson_tokens=lesson_tokens)
    reasons = dict(settings.reasons)
    if options.student is not None:
        return replace(settings, reasons=reasons | {"shape": "That of the --student."})

    schedule = replace(settings.schedule, lr=two_digits(_LR_MULTIPLIER * settings.schedule.lr))
    reasons["schedule"] += " A student's is higher, as its targets are not noisy."
    reasons["shape"] = "Fewer layers than the teacher: half, unless --layers says."
    if options.max_length is None:
        reasons["length"] = "The teacher's. A longer text is read in several."
    if options.speedup:
        schedule = replace(schedule, warmup_share=0.02, decay_share=0.5, beta2=0.98)
        reasons["shape"] = "The teacher's, pruned until it met --speedup."
        reasons["budget"] = "A pruned model goes on improving for long."
        reasons["batch_tokens"] = "Small steps let it recover sooner from each round of pruning."
        reasons["epoch"] = "The model changes shape as it trains."
        budget = given_budget(options) or _PRUNING_BUDGET
        settings = replace(settings, budget=budget, batch_tokens=options.batch_tokens or _PRUNING_BATCH_TOKENS)
    return replace(settings, schedule=with_given_options(schedule, options), reasons=reasons)


def variant_count(settings: TuningSettings, dataset: TokenizedDataset) -> int:
    """How many versions of each text the teacher reads. With little text, it has time for several."""
    if settings.budget.epochs or settings.lesson_tokens is None:
        return max(1, round((settings.budget.epochs or 1) / _PASSES))
    return max(1, round(settings.lesson_tokens / dataset.sizes.sum()))
