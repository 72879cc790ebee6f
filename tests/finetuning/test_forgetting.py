import pytest
import torch

from bertsmith.checkpoint.folder import read_model
from bertsmith.files.model_files import ModelFiles
from bertsmith.finetuning.forgetting import shrink_update
from bertsmith.labels import Example
from bertsmith.runtime.hardware import CPU
from bertsmith.tasks.task import task_class


@pytest.mark.parametrize(("lead", "fraction"), [(-1, 0.1), (3, 0.35), (9, 1)])
def test_the_weights_go_back_as_far_as_the_rows_allow(tuned, lead, fraction):
    # The first label leads by `lead` in the starting model, and training has raised the second by 10.
    start, model = (read_model(ModelFiles.locate(tuned("classify")))[0] for _ in range(2))
    for own, second in ((start, 0.0), (model, 10.0)):
        own.head.network.set_output_layer(torch.zeros(2, 64), torch.tensor([lead, second]))
    task = task_class("classify")(model, model.head)
    shrink_update(task, start, [Example(("the owl",), task.settings.labels[1])], CPU)
    assert task.head.network.head.bias.tolist() == pytest.approx([lead, 10 * fraction])
