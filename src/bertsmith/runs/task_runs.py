"""Running and saving the training of a task's model, for `finetune` and `distill` alike."""

from collections.abc import Callable
from dataclasses import asdict, replace

from bertsmith.notes import caveat
from bertsmith.runs import reasons, report_content
from bertsmith.runs.run import resume, run_trainer, save_run
from bertsmith.runs.tuning import Tuning
from bertsmith.store.head import Head
from bertsmith.store.output import Output
from bertsmith.store.record import Record
from bertsmith.tasks.objectives.finetuning import Finetuning
from bertsmith.tasks.supervised.task import Report
from bertsmith.training.loop import Trainer


def train_and_save(
    out: Output,
    asked: Record,
    earlier: Record | None,
    trainer: Trainer,
    objective: Finetuning,
    tuning: Tuning,
    final_figures: Callable[[], Report] = dict,
) -> None:
    if earlier:
        resume(out, trainer)
    model, head, best = objective.task.model, objective.task.head, trainer.best

    def save(finished: bool) -> None:
        # A window never reaches a position that neither pre-training nor this run has trained.
        positions = max(model.positions, trainer.progress.longest)
        settings = replace(head.settings, length=min(head.settings.length, positions))
        derived = {
            "head": asdict(settings),
            "tuning": asdict(tuning),
            "length": head.settings.length,
            "training_rows": objective.course.rows,
        }
        record = replace(asked, settings=derived)
        saved = replace(model, positions=positions, head=Head(settings, head.network))
        outcome = {
            "task": settings.name,
            **objective.report,
            "best_epoch": best.epoch if best and finished else None,
            **(final_figures() if finished else {}),
        }
        for warning in objective.report.get("warnings", ()) if finished else ():
            caveat(warning)
        account = report_content.of_finetuning(objective, reasons.of_finetuning(asked, tuning, objective), finished)
        save_run(out, record, saved, trainer, finished, outcome, account)

    run_trainer(out, trainer, save)
