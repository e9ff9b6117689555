"""Any optimizer and any groups, against a plain torch loop, across a resume on another engine."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainer
from tests.support import reference
from tests.support.processes import ROOT, fit_many
from tests.support.tasks import Nested
from trainer.core.config import Train
from trainer.engines.any_optimizer import traits

TRAIN = {"batch_size": 6, "lr": 0.01, "schedule": "constant", "weight_decay": 0.1, "shuffle": False, "max_steps": 6}
SGD = {"optimizer": "torch.optim:SGD", "optimizer_args": {"momentum": 0.9, "nesterov": True}}


class Sometimes(Nested):
    """Only the first step of an epoch reaches `unused`."""

    def loss(self, model, batch):
        early = torch.tensor([int(name.split()[1]) < 6 for name in batch["name"]])
        loss = super().loss(model, batch)["loss"]
        return {"loss": loss + model.unused(torch.ones(7)).square().sum() * early.sum() if early.any() else loss}


class TwoRates(Nested):
    def parameter_groups(self, model):
        return [
            {"params": model.blocks[0].parameters(), "lr_scale": 0.1, "weight_decay": 0.0},
            {"params": model.embed.weight, "lr": 0.03},
        ]


class Wide(trainer.Task):
    def build_model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 1))

    def dataset(self, split):
        return list(torch.randn(13, 64, generator=torch.Generator().manual_seed(0))) if split == "train" else None

    def loss(self, model, batch):
        return {"loss": (model(batch)[:, 0] - batch[:, 0]).square().sum()}


class Coupled(torch.optim.Optimizer):
    """Its step size comes from all the gradients, and its state lies in its groups, as Prodigy's does."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "seen": 0.0})

    @torch.no_grad()
    def step(self):
        due = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        self.param_groups[0]["seen"] += float(sum(p.grad.square().sum() for _, p in due))
        for group, p in due:
            p -= group["lr"] * p.grad / self.param_groups[0]["seen"] ** 0.5


class SelfTuning(torch.optim.Optimizer):
    """Its rate starts tiny, and grows with the distance that a group's weights have come, as DoG's and Prodigy's do."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "distance": 1e-4})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            due = [p for p in group["params"] if p.grad is not None]
            for p in due:
                self.state[p].setdefault("start", p.clone())
            moved = torch.cat([(p - self.state[p]["start"]).flatten() for p in due]).norm()
            group["distance"] = min(0.1, max(group["distance"], 10 * float(moved)))
            for p in due:
                p -= group["lr"] * group["distance"] * p.grad


class Momentum(torch.optim.SGD):
    """It works element by element, which the planner cannot know of a subclass."""


def decayed(parameters):
    parameters = [p for p in parameters if p.requires_grad]
    return [{"params": [p for p in parameters if (p.ndim > 1) == d], "weight_decay": 0.1 * d} for d in (True, False)]


def plain(task, make):
    model, rows = task.build_model(), task.dataset("train")
    optimizers, curve = make(model), reference.Curve([], [], model.state_dict())
    for start in [0, 6, 12] * 2:
        batch = rows[start : start + 6]
        loss = task.loss(model, task.collate(batch))["loss"] / len(batch)
        loss.backward()
        curve.losses.append(loss.item())
        curve.norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return curve


def fit(output, task, train, **plan):
    quiet = {"hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}, "output": output}
    return trainer.fit(quiet | {"train": TRAIN | train, "plan": plan}, task)


def check(output, task, train, make, first=0, second=0, tolerance=1e-4):
    fit(output, task, train | {"max_steps": 3}, zero_stage=first)
    fit(output, task, train, zero_stage=second)
    weights = load_file(output / "model/model.safetensors")
    reference.assert_follows(plain(task, make), output, weights, tolerance, tolerance)


def sgd(model):
    return [torch.optim.SGD(decayed(model.parameters()), lr=0.01, momentum=0.9, nesterov=True)]


def radam(model):
    return [torch.optim.RAdam(decayed(model.parameters()), lr=0.01, betas=(0.5, 0.6))]


@pytest.mark.parametrize(("first", "second"), [(0, 2), (3, 0)])
def test_sgd_with_momentum(tmp_path, first, second):
    check(tmp_path, Nested(), SGD, sgd, first, second)
    assert json.loads((tmp_path / "checkpoints/step-6/state.json").read_text())["format"] == 2


def test_a_step_count_of_each_parameter_moves_between_ranks_and_stages(tmp_path):
    train = TRAIN | {"optimizer": "torch.optim:RAdam", "optimizer_args": {"betas": [0.5, 0.6]}}
    legs = [("Sometimes", 2, 2), ("Sometimes", 4, 1), ("Sometimes", 6, 0), ("Nested", 2, 3), ("Nested", 4, 2)]
    recipes = [
        {"task": f"{__file__}:{name}", "output": tmp_path / name, "train": train | {"max_steps": steps}}
        | {"plan": {"zero_stage": stage}}
        for name, steps, stage in [*legs, ("Nested", 6, 3)]
    ]
    fit_many(tmp_path, 2, recipes)
    for task in (Sometimes(), Nested()):
        output = tmp_path / type(task).__name__
        reference.assert_follows(plain(task, radam), output, load_file(output / "model/model.safetensors"))


def test_muon_takes_the_matrices_and_adamw_the_rest(tmp_path, capsys):
    def make(model):
        matrices, others = decayed(model.parameters())
        return [torch.optim.Muon([matrices], lr=0.01), torch.optim.AdamW([others], lr=0.01)]

    check(tmp_path, Wide(), {"optimizer": "torch.optim:Muon"}, make, tolerance=1e-3)  # it computes in bf16
    assert "AdamW updates 2 parameters, such as 0.bias" in capsys.readouterr().err


def test_adamw_8bit_is_that_of_bitsandbytes(tmp_path):
    from bitsandbytes.optim import AdamW8bit

    check(tmp_path, Wide(), {"optimizer": "adamw_8bit"}, lambda m: [AdamW8bit(decayed(m.parameters()), lr=0.01)])


def test_a_checkpoint_with_bitsandbytes_own_state_resumes_paged(tmp_path):
    """tests/data/adamw_8bit is from the release that stored format 2, after 3 of these steps. Never remake it."""
    from bitsandbytes.optim import AdamW8bit

    shutil.copytree(ROOT / "tests/data/adamw_8bit", tmp_path / "run")
    fit(tmp_path / "run", Wide(), {"optimizer": "adamw_8bit"}, paged_share=1)
    expected = plain(Wide(), lambda model: [AdamW8bit(decayed(model.parameters()), lr=0.01)])
    weights = load_file(tmp_path / "run/model/model.safetensors")
    reference.assert_follows(expected, tmp_path / "run", weights, 1e-4, 1e-4)


def test_an_optimizer_that_couples_the_parameters_gets_them_all(tmp_path):
    check(tmp_path, Nested(), {"optimizer": f"{__file__}:Coupled"}, lambda m: [Coupled(decayed(m.parameters()), 0.01)])


def test_an_optimizer_that_finds_its_own_rate_has_the_groups_of_a_plain_loop(tmp_path):
    train = {"optimizer": f"{__file__}:SelfTuning", "lr": 1.0}
    check(tmp_path, Wide(), train, lambda m: [SelfTuning(decayed(m.parameters()), 1.0)])


@pytest.mark.parametrize(("first", "second"), [(0, 2), (3, 0)])
def test_the_state_of_an_unknown_optimizer_moves_between_one_instance_and_shards(tmp_path, first, second):
    check(tmp_path, Nested(), SGD | {"optimizer": f"{__file__}:Momentum"}, sgd, first, second)


def test_a_stored_instance_with_a_group_for_each_parameter_resumes(tmp_path):
    """tests/data/coupled is this run's first 3 steps, as a release stored them. Never remake it."""
    shutil.copytree(ROOT / "tests/data/coupled", tmp_path / "run")
    fit(tmp_path / "run", Nested(), {"optimizer": "tests.engines.test_optimizers:Coupled", "save_every": 3})
    expected = plain(Nested(), lambda m: [Coupled(decayed(m.parameters()), 0.01)])
    reference.assert_follows(expected, tmp_path / "run", load_file(tmp_path / "run/model/model.safetensors"))


@pytest.mark.parametrize(
    ("train", "kind", "options", "stage"),
    [
        ({"optimizer_args": {"betas": [0.8, 0.9], "eps": 1e-3}}, "AdamW", {"betas": (0.8, 0.9), "eps": 1e-3}, 2),
        ({"optimizer_args": {"amsgrad": True}}, "AdamW", {"amsgrad": True}, 0),
        (SGD, "SGD", SGD["optimizer_args"], 3),
    ],
)
def test_groups_keep_their_own_rates(tmp_path, train, kind, options, stage):
    def make(model):
        slow, rest = [*model.blocks[0].parameters()], [*model.blocks[1].parameters(), *model.unused.parameters()]
        own = [{"params": slow, "lr": 0.001, "weight_decay": 0}, {"params": [model.embed.weight], "lr": 0.03}]
        return [getattr(torch.optim, kind)([*own, *decayed(rest)], lr=0.01, weight_decay=0.1, **options)]

    check(tmp_path, TwoRates(), train, make, 0, stage)


def test_another_optimizer_updates_fp32_masters_beside_half_weights(tmp_path):
    train = SGD | {"lr": 1e-5, "weight_decay": 0, "max_steps": 3}  # far less than a bf16 weight can show
    fit(tmp_path / "half", Wide(), train, precision="bf16", half_weights=True, zero_stage=0)
    fit(tmp_path / "full", Wide(), train, precision="fp32", zero_stage=0)
    half, full = (
        load_file(tmp_path / name / "checkpoints/step-3/part-00000.safetensors")["weight/0.weight"]
        - Wide().build_model()[0].weight
        for name in ("half", "full")
    )
    assert 0 < (half - full).norm() < 0.05 * full.norm()


@pytest.mark.parametrize(
    ("optimizer", "state_bytes", "separable", "elementwise"),
    [
        ("adamw", 8, True, True),
        ("torch.optim:SGD", 0, True, True),
        ("torch.optim:Adagrad", 4, True, True),
        ("torch.optim:Muon", 4, True, False),
        ("torch.optim:Adafactor", 0.07, True, False),
        ("adamw_8bit", 2.03, True, False),
        (f"{__file__}:Coupled", 0, False, False),
        (f"{__file__}:SelfTuning", 4, False, False),
        (f"{__file__}:Momentum", 0, False, True),
    ],
)
def test_what_is_learnt_of_an_optimizer(optimizer, state_bytes, separable, elementwise):
    found = traits(Train(optimizer=optimizer))
    assert found.state_bytes == pytest.approx(state_bytes, abs=0.02)
    assert (found.separable, found.elementwise) == (separable, elementwise)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"optimizer_args": {"beta1": 0.9}}, "beta1"),
        ({"optimizer_args": {"betas": [0.9, 1.5]}}, "beta"),
        ({"optimizer_args": {"lr": 0.9}}, "Set train.lr"),
        ({"optimizer": "adamw8bit"}, "Did you mean adamw_8bit"),
        ({"optimizer": "torch.optim:Sgd"}, "no class named Sgd"),
        ({"optimizer": "absent_package:Lion"}, "cannot be imported"),
        ({"optimizer": "torch.optim:LBFGS"}, "closure"),
        ({"optimizer": "torch.optim:Rprop"}, "has no weight decay"),
    ],
)
def test_a_bad_optimizer_is_named_before_the_model_is_built(tmp_path, train, message):
    class Unbuilt(Wide):
        def build_model(self):
            assert torch.empty(0).is_meta
            return super().build_model()

    with pytest.raises(trainer.BadInput, match=message):
        fit(tmp_path, Unbuilt(), train)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (lambda m: [{"params": m.parameters(), "rate": 2}], "sets rate"),
        (lambda m: [{"params": m.parameters()}, {"params": m[0].bias}], "in two groups"),
        (lambda m: [{"params": m.named_parameters()}], "not a parameter of the model"),
        (lambda m: m.parameters(), "list of dicts"),
    ],
)
def test_bad_groups_are_named(tmp_path, groups, message):
    task = Wide()
    task.parameter_groups = groups
    with pytest.raises(trainer.BadInput, match=message):
        fit(tmp_path, task, {})
