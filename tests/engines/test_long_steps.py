"""Gradients that are summed in 16 bits stay within 1% of a plain fp32 loop's, however many micro-batches there are."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainer
from tests.support import reference
from tests.support.processes import QUIET, fit_many

TRAIN = {"optimizer": "torch.optim:SGD", "lr": 1e-4, "clip": 0, "schedule": "constant", "shuffle": False}
PLAN = {"precision": "bf16", "half_weights": True, "micro_batch": 1}


class Line(trainer.Task):
    """Each step has `rows`. The first `heavy` count 16 times, which makes a short step as hard to sum as a long one.

    The second layer gets no gradient from those.
    """

    def __init__(self, rows=132, heavy=64, **_):
        self.rows, self.heavy = rows, heavy

    def build_model(self):
        torch.manual_seed(0)
        return nn.ModuleList([nn.Linear(16, 1), nn.Linear(16, 1)])

    def dataset(self, split):
        inputs = 1 + torch.randn(2 * self.rows, 16, generator=torch.Generator().manual_seed(0))
        return [(x, at % self.rows < self.heavy) for at, x in enumerate(inputs)] if split == "train" else None

    def loss(self, model, batch):
        inputs, is_heavy = batch
        loss = ((model[0](inputs).float()[:, 0] - 8).square() * (1 + 15 * is_heavy)).sum()
        return loss if is_heavy.all() else loss + ((model[1](inputs).float()[:, 0] - 8).square() * ~is_heavy).sum()


def recipe(task, output, steps, stage, offload="none"):
    train = TRAIN | {"batch_size": task.rows, "max_steps": steps}
    return {"train": train, "plan": PLAN | {"zero_stage": stage, "offload": offload}, "output": output}


def assert_as_in_fp32(task, output, steps):
    model, rows, norms = task.build_model(), task.dataset("train"), []
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for step in range(steps):
        (task.loss(model, task.collate(rows[step * task.rows :][: task.rows])) / task.rows).backward()
        norms.append(float(nn.utils.get_total_norm([p.grad for p in model.parameters()])))
        torch.optim.SGD(model.parameters(), TRAIN["lr"]).step()
        model.zero_grad()
    assert [line["train/grad_norm"] for line in reference.metrics(output)] == pytest.approx(norms, rel=0.01)
    masters = load_file(output / f"checkpoints/step-{steps}/part-00000.safetensors")
    for name in ("0.weight", "1.weight"):
        weight = model.get_parameter(name)
        assert (masters[f"weight/{name}"] - weight).norm() < 0.01 * (weight - before[name]).norm()


def test_a_thousand_micro_batches(tmp_path):
    trainer.fit(recipe(task := Line(1024, 0), tmp_path, 1, 0), task, QUIET)
    assert_as_in_fp32(task, tmp_path, 1)


@pytest.mark.parametrize(("stage", "offload"), [(1, "optimizer"), (2, "none"), (2, "optimizer"), (3, "all")])
def test_two_steps_under_zero(stage, offload, tmp_path):
    trainer.fit(recipe(task := Line(66, 32), tmp_path, 2, stage, offload), task, QUIET)
    assert_as_in_fp32(task, tmp_path, 2)


def test_two_ranks(tmp_path):
    recipes = [recipe(Line(), tmp_path / str(stage), 1, stage) | {"task": f"{__file__}:Line"} for stage in (0, 1, 2)]
    fit_many(tmp_path, 2, recipes)
    for each in recipes:
        assert_as_in_fp32(Line(), each["output"], 1)


def test_the_plan_counts_the_fp32_sums_of_a_long_step_alone():
    class Wide(Line):
        def build_model(self):
            return nn.ModuleList([nn.Linear(16, 2**22), nn.Linear(16, 1)])

    def pinned_bytes(batch_size):
        keys = {"train": {"batch_size": batch_size}, "plan": PLAN | {"engine": "accelerate"}}
        plan = trainer.plan(keys | {"hardware": {"card": "rtx4090d", "count": 1, "host_gib": 64}}, Wide(2))
        return plan.host.parts.get("pinned", 0) * 2**30 / plan.trainable

    assert [pinned_bytes(32), pinned_bytes(64)] == pytest.approx([0, 4], abs=0.01)
