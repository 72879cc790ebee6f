"""What the tests of the GPU path share."""

import torch

from bertsmith.data.labelled import read_dataset
from bertsmith.data.sources import open_source
from bertsmith.finetuning.run import FinetuneJob
from bertsmith.labels import ColumnSchema
from bertsmith.options import ReadOptions
from bertsmith.pretraining.recipes import PretrainOptions
from bertsmith.pretraining.run import PretrainJob
from bertsmith.training.tuning import TuningOptions
from support.tasks import rows_for

HAS_GPU = torch.cuda.is_available()


def pretraining_on(hardware, corpus_file, **options):
    options = PretrainOptions(layers=2, hidden=64, max_length=32, batch_tokens=200, steps=100, **options)
    return PretrainJob(options, hardware, open_source(corpus_file, None, ReadOptions())).set_up()


def finetuning_on(hardware, model, task):
    data = read_dataset(None, rows_for(task, 40), ReadOptions(), ColumnSchema(task))
    options = TuningOptions(steps=10, batch_tokens=200)
    return FinetuneJob.read(options, hardware, data, None, ReadOptions(), model).set_up()
