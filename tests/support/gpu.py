"""What the tests of the GPU path share."""

import torch

from bertsmith.data.options import ReadOptions
from bertsmith.data.sources import open_source
from bertsmith.runs.pretraining import PretrainJob
from bertsmith.runs.recipes import PretrainOptions

HAS_GPU = torch.cuda.is_available()


def pretraining_on(hardware, corpus_file, **options):
    options = PretrainOptions(layers=2, hidden=64, max_length=32, batch_tokens=200, steps=100, **options)
    return PretrainJob(options, hardware, open_source(corpus_file, None, ReadOptions())).set_up()
