"""Losses and models that would train the wrong thing are refused by their true cause, and no others are."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainer
from tests.engines import awkward
from tests.support import reference
from trainer import checks

ROWS = list(torch.randn(4, 2, generator=torch.Generator().manual_seed(0)))
CPU = {"wandb": {"mode": "disabled"}, "hardware": {"card": "cpu"}}


def diffusion(x):
    level = torch.randint(1, 100, (len(x), 1)) / 10
    return (x + level * torch.randn_like(x)).square().sum(1)


TERMS = {
    "plain": lambda x: x.square().sum(1),
    "same for every row": lambda x: torch.full([len(x)], 0.7),
    "diffusion": diffusion,
    "row by row": lambda x: torch.stack([(row + torch.empty(2).normal_()).square().sum() for row in x]),
    "masked": lambda x: (x.square() * torch.rand(x.shape).lt(0.5)).sum(1),
    "numpy": lambda x: (x[:, :1] + torch.tensor(np.random.randn(len(x), 400))).square().mean(1),
}


def judge(loss):
    return checks.judge_additivity(lambda rows: float(loss(torch.stack(rows))), [[row] for row in ROWS], 1e-3)


@pytest.mark.parametrize("terms", TERMS)
def test_a_mean_is_told_from_a_sum(terms):
    assert judge(lambda x: TERMS[terms](x).sum()) == "sum"
    assert judge(lambda x: TERMS[terms](x).mean()) == "mean"


def test_a_plain_sum_is_known_from_eleven_rows():
    sizes = []
    assert judge(lambda x: sizes.append(len(x)) or x.square().sum()) == "sum" and sum(sizes) <= 11


def test_a_sum_with_wild_noise_is_a_sum():
    for power in range(1, 30, 4):
        assert judge(lambda x, power=power: np.abs(np.random.randn(len(x), power)[:, -1] ** power).sum()) == "sum"


def contrastive(a, b):
    return F.cross_entropy(10 * F.normalize(a) @ F.normalize(b).T, torch.arange(len(a)), reduction="sum")


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: contrastive(x, x.flip(1)),
        lambda x: contrastive(x, x + torch.randn_like(x)),
        lambda x: len(x) * (1 - 2 * (x.sigmoid() * (x > 0)).sum() / (x.sigmoid().sum() + (x > 0).sum())),  # batch Dice
        lambda x: (x - x.mean(0)).square().sum() / (len(x) - 1),  # not a number for one row
        lambda x: x.square().sum() + 0.1,  # a penalty that counts once a micro-batch
    ],
)
def test_rows_that_interact_are_found(loss):
    assert judge(loss) == "interacts"


class Contrastive(trainer.Task):
    def build_model(self):
        return nn.Linear(8, 8)

    def dataset(self, split):
        return list(torch.randn(32, 8)) if split == "train" else None

    def loss(self, model, batch):
        return contrastive(model(batch), model(batch.flip(1)))


def test_rows_that_interact_are_split_only_by_the_user(tmp_path, capsys, monkeypatch):
    def run(name, task, **plan):
        train = {"batch_size": 16, "max_steps": 1, "shuffle": False}
        trainer.fit(CPU | {"output": tmp_path / name, "train": train, "plan": plan}, task)
        return reference.metrics(tmp_path / name)[0]["train/loss"], capsys.readouterr().err

    task = Contrastive()
    torch.manual_seed(0)
    rows = torch.stack(task.dataset("train"))[:16]
    torch.manual_seed(0)
    whole = task.loss(task.build_model(), rows).item() / 16
    loss, said = run("whole", task)
    assert loss == pytest.approx(whole) and "rows_interact = True" in said and "changes the result" not in said
    assert "plan.micro_batch=2 changes the result" in run("set", task, micro_batch=2)[1]
    task.rows_interact = True
    assert run("declared", task) == (pytest.approx(whole), "")

    tight = trainer.plan(CPU | {"plan": {"micro_batch": 4}}, Contrastive())
    monkeypatch.setattr("trainer.api.plan_for_run", lambda *_: tight)  # as `auto` would choose on a small GPU
    with pytest.raises(trainer.BadInput, match=r"would change the result.*rows_interact"):
        run("auto", Contrastive())


@pytest.mark.parametrize("penalty", [0, 3e4])
def test_a_mean_or_a_large_penalty_is_refused(tmp_path, penalty):
    class Mean(Contrastive):
        def loss(self, model, batch):
            return model(batch).square().sum() + penalty if penalty else model(batch).square().mean()

    with pytest.raises(trainer.BadInput, match=r"is a mean.*penalty on the weights"):
        fit(Mean(), tmp_path)


def fit(task, folder, **train):
    return trainer.fit(CPU | {"output": str(folder), "train": {"batch_size": 4, "shuffle": False} | train}, task)


def test_a_loss_that_calls_autograd_is_trained_and_evaluated(tmp_path):
    task = awkward.Slope()
    result = fit(task, tmp_path, lr=1e-9, max_steps=1)
    torch.manual_seed(0)
    model, rows = task.build_model(), task.dataset("eval")
    assert result.metrics["eval/loss"] == pytest.approx(task.loss(model, task.collate(rows)).item() / len(rows))


def test_batches_with_no_targets_train_but_a_cut_graph_is_refused(tmp_path):
    class Cut(awkward.Heads):
        def loss(self, model, batch):
            return super().loss(model, batch).detach()

    assert fit(awkward.NoTargets(), tmp_path / "some", epochs=1).steps == 6
    with pytest.raises(trainer.BadInput, match="depended on no trained parameter in 6 steps"):
        fit(Cut(), tmp_path / "none", epochs=3)


class Compiled(awkward.Slope):
    def build_model(self):
        return torch.compile(super().build_model(), backend="eager")

    def row_loss(self, model, x, kind):
        return model(x).sum()


class CompiledInPlace(Compiled):
    def build_model(self):
        model = awkward.Slope.build_model(self)
        model.compile(backend="eager")
        return model


class Views(awkward.Heads):
    columns = slice(4, 8)

    def build_model(self):
        model, block = super().build_model(), torch.randn(4, 8)
        model[0].weight, model[1].weight = nn.Parameter(block[:, :4]), nn.Parameter(block[:, self.columns].t())
        return model


class Overlapping(Views):
    columns = slice(3, 7)


@pytest.mark.parametrize(
    ("task", "stage", "message"),
    [
        (awkward.Complex, 1, "complex parameters"),
        (awkward.Empty, 3, "no elements"),
        (awkward.Slope, 3, "calls torch.autograd"),
        (Compiled, 3, "torch.compile"),
        (CompiledInPlace, 3, "torch.compile"),
        (Overlapping, 0, "0.weight and 1.weight are two tensors on the same memory"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused_by_the_plan(task, stage, message):
    with pytest.raises(trainer.BadInput, match=message):
        trainer.plan(CPU | {"plan": {"zero_stage": stage}}, task())


def test_disjoint_views_of_one_block_are_planned():
    assert trainer.plan(CPU, Views()).fits
