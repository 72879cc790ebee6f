"""What the tests of the GPU path share."""

import torch

import bertsmith
from support.tasks import rows_for
from support.training import prepared_trainer

HAS_GPU = torch.cuda.is_available()


def pretraining_on(hardware, corpus_file, **options):
    """The trainer, before its first step."""
    options = {"layers": 2, "hidden": 64, "max_length": 32, "batch_tokens": 200, "steps": 100} | options
    return prepared_trainer(bertsmith.pretrain, on=hardware, corpus=corpus_file, **options)


def finetuning_on(hardware, model, task):
    rows = rows_for(task, 40)
    return prepared_trainer(
        bertsmith.finetune, on=hardware, rows=rows, model=model, task=task, steps=10, batch_tokens=200
    )
