"""How often memory is measured, and what a run says when it runs out."""

import re
import time

import pytest
import torch
from torch import nn

import trainer
from tests.support.processes import QUIET
from tests.support.tasks import Nested
from trainer.monitor import memory


class Failing(trainer.Task):
    def __init__(self, error, blocks=0, row_size=1):
        self.error, self.blocks, self.row_size = error, blocks, row_size

    def build_model(self):
        return nn.Sequential(nn.Linear(1, 1), *(nn.Sequential(nn.Linear(1, 1)) for _ in range(self.blocks)))

    def dataset(self, split):
        return [torch.ones(1)] * 8 if split == "train" else None

    def row_sizes(self, dataset):
        return [self.row_size] * len(dataset)

    def loss(self, model, batch):
        loss = model(batch).sum()
        if type(loss) is torch.Tensor and loss.requires_grad:  # not while it is planned
            raise self.error
        return loss


def fit(output, task, batch_size=4, micro_batch=4):
    plan = {"micro_batch": micro_batch, "checkpointing": False, "engine": "accelerate"}
    trainer.fit({"train": {"batch_size": batch_size}, "plan": plan, "output": output}, task, QUIET)


@pytest.mark.parametrize(
    ("shape", "batch_size", "micro_batch", "cures"),
    [
        ({"blocks": 2}, 4, 4, ["plan.micro_batch=2", "plan.checkpointing=true"]),
        ({}, 4, 64, ["plan.micro_batch=2"]),
        ({}, 1, 64, []),
        ({"row_size": 64}, 4, 64, []),
    ],
)
def test_only_what_can_help_is_suggested(tmp_path, shape, batch_size, micro_batch, cures):
    with pytest.raises(trainer.DoesNotFit, match=r"ran out \(OOM\) in the forward .*\n.*hardware\.") as failure:
        fit(tmp_path, Failing(torch.OutOfMemoryError(), **shape), batch_size, micro_batch)
    assert re.findall(r"plan\.\w+=\w+", str(failure.value)) == cures


@pytest.mark.parametrize(("code", "raised"), [(2, trainer.DoesNotFit), (700, torch.AcceleratorError)])
def test_an_error_of_cuda_itself_is_known_by_its_code(tmp_path, code, raised):
    error = torch.AcceleratorError()
    error.error_code = code
    with pytest.raises(raised):
        fit(tmp_path, Failing(error))


def test_other_processes_are_counted_less_often_when_that_is_slow(tmp_path, monkeypatch):
    counts = []  # each takes a minute of the sampling thread's CPU time
    monkeypatch.setattr(memory, "SLOW_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(time, "thread_time", lambda: 60 * len(counts))
    monkeypatch.setattr(memory.limits, "held_by_helpers", lambda with_launcher: counts.append(1) or 0)
    recipe = {"train": {"max_steps": 2}, "output": tmp_path}
    trainer.fit(recipe, Nested(), QUIET, on_step=lambda _: time.sleep(0.2))
    assert len(counts) == 1
