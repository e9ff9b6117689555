"""Tasks whose gradients are hard on an engine, a plain loop for them, and a script that runs them on real ranks."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import trainer
from trainer.config import Hardware
from trainer.core.config import Settings, Train
from trainer.core.objective import Objective, evaluating
from trainer.engines import start_engine
from trainer.planner import deepspeed_json
from trainer.runtime import setup
from trainer.runtime.group import WatchedGroup

TRAIN = Train(batch_size=4, lr=0.02, weight_decay=0.3)
# The kinds of each step's rows. Kinds 2 and 3 come late and pause, and one step has only rows of kind 0.
STEPS = [(0, 1, 0, 1), (1, 1, 0, 2), (0, 0, 0, 0), (3, 0, 2, 1), (1, 0, 1), (2, 3, 1, 0)]


class Heads(trainer.Task):
    """A row's kind picks its head. One head is never used."""

    def build_model(self):
        return nn.ModuleList(nn.Linear(4, size) for size in (4, 4, 4, 7, 5))

    def dataset(self, split):
        inputs = iter(torch.randn(24, 4, generator=torch.Generator().manual_seed(0)))
        return [(next(inputs), kind) for step in STEPS for kind in step]

    def loss(self, model, batch):
        return sum(self.row_loss(model, x, int(kind)) for x, kind in zip(*batch, strict=True))

    def row_loss(self, model, x, kind):
        return (model[kind](x) - 1).square().sum()


class Reordered(Heads):
    def row_loss(self, model, x, kind):
        return model[kind % 2](model[1 - kind % 2](x).tanh()).square().sum()


class Reentrant(Heads):
    def row_loss(self, model, x, kind):
        return checkpoint(model[kind + 1], model[0](x), use_reentrant=True).square().sum()


class NoTargets(Heads):
    """The three ways in which people write a loss of nothing."""

    def row_loss(self, model, x, kind):
        if kind == 1:
            return super().row_loss(model, x, kind)
        return {0: torch.zeros(()), 2: 0, 3: torch.zeros((), requires_grad=True)}[kind]


class ReadOutside(Heads):
    def row_loss(self, model, x, kind):
        return (model[kind].weight @ x).square().sum()


class Penalised(Heads):
    def row_loss(self, model, x, kind):
        return model[0](x).square().sum() + sum(p.square().sum() for p in model.parameters())


class Detached(Heads):
    def row_loss(self, model, x, kind):
        return model[0](x).square().sum() * (1 + sum(p.detach().square().sum() for p in model.parameters()))


class ReadLate(Heads):
    """Only rows of kind 2 read weights, the first of them in the second step."""

    def row_loss(self, model, x, kind):
        return model[0](x).square().sum() * (1 + sum(p.data.norm() for p in model.parameters() if kind == 2))


class Clamped(Heads):
    def row_loss(self, model, x, kind):
        model[0].weight.data.clamp_(-0.25, 0.25)
        return (model[0](x) - 3).square().sum()


class Counted(Heads):
    def row_loss(self, model, x, kind):
        return model[0](x).square().sum() / (1 + sum(p.numel() for p in model.parameters()))


class Shaped(Heads):
    def row_loss(self, model, x, kind):
        weight = next(model.parameters())
        return (model[0](x.to(weight.device, weight.dtype)) + weight.new_ones(())).square().sum() / weight.shape[0]


class Slope(Heads):
    def build_model(self):
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in "ab"))

    def row_loss(self, model, x, kind):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope - kind).square().sum()


class Holder(nn.Module):
    def __init__(self, formula, **weights):
        super().__init__()
        self.formula, self.linear = formula, nn.Linear(4, 4)
        for name, weight in weights.items():
            setattr(self, name, weight if isinstance(weight, nn.Module | nn.Parameter) else nn.Parameter(weight))

    def forward(self, x, kind):
        return self.formula(self, self.linear(x.to(self.linear.weight.dtype)), torch.tensor([kind, 4]))


class Held(Heads):
    def row_loss(self, model, x, kind):
        return (model(x, kind) - 1).abs().square().sum()


class Complex(Held):
    def build_model(self):
        return Holder(lambda m, x, _: (x + 1j) @ m.w.conj(), w=torch.randn(4, 3, dtype=torch.complex64))


class FrozenOdd(Held):
    def build_model(self):
        z, n = (nn.Parameter(t, False) for t in (torch.randn(4, dtype=torch.complex64), torch.arange(4) + 1001))
        return Holder(lambda m, x, _: x * m.z * (m.n - 1000), z=z, n=n)


class Double(Held):
    def build_model(self):
        model = Holder(lambda m, x, _: x @ m.mix)
        model.register_buffer("mix", torch.randn(4, 4))
        return model.double()


class Empty(Held):
    def build_model(self):
        return Holder(lambda m, x, _: torch.cat([x, m.rows @ x]), rows=torch.empty(0, 4), marker=torch.empty(0))


class Sparse(Held):
    def build_model(self):
        def formula(m, x, ids):
            return x * m.table(ids) + F.embedding(ids, m.w, sparse=True)

        return Holder(formula, table=nn.Embedding(5, 4, sparse=True), w=torch.randn(5, 4))


class Strided(Held):
    def build_model(self):
        weights = {"a": torch.randn(3, 4).t(), "b": torch.randn(3, 6)[:, ::2], "scalar": torch.tensor(0.5)}
        return Holder(lambda m, x, _: x @ m.a @ m.b * m.scalar, **weights)


def steps_of(task):
    rows = iter(task.dataset("train"))
    return [[next(rows) for _ in step] for step in STEPS]


def plain_loop(task):
    """Torch's AdamW, which leaves alone a parameter that has no gradient."""
    torch.manual_seed(0)
    model, norms = task.build_model(), []
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [{"params": [p], "weight_decay": TRAIN.weight_decay * (p.ndim > 1)} for p in trained.values()]
    optimizer = torch.optim.AdamW(groups, TRAIN.lr)
    for rows in steps_of(task):
        loss = sum(task.row_loss(model, *row) for row in rows) / len(rows)
        if loss.requires_grad:
            loss.backward()
        for parameter in trained.values():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        norms.append(float(nn.utils.clip_grad_norm_(trained.values(), TRAIN.clip)))
        optimizer.step()
        optimizer.zero_grad()
    return {"norms": norms, "weights": {name: p.detach() for name, p in trained.items()}}


def engine_for(task, group, stage, offload="none", precision="fp32", checkpointing=False, paged_share=0.0):
    library, half = "deepspeed" if stage else "accelerate", precision != "fp32"
    settings = Settings(
        library, stage, offload, False, precision, checkpointing, 1, False, half_weights=half, paged_share=paged_share
    )
    small = {"zero_optimization": {"reduce_bucket_size": 24, "stage3_param_persistence_threshold": 4}}
    config = deepspeed_json.generate(settings, TRAIN, group.size, 1, small)
    torch.manual_seed(0)
    return start_engine(Objective(task, task.build_model(), settings, group.device), TRAIN, group, config)


def on_engine(task, group, *layout):
    """A row to a micro-batch. A rank with none left runs one with a weight of 0, as in the loop."""
    engine, norms = engine_for(task, group, *layout), []
    try:
        with evaluating(engine.model):
            engine.forward(task.collate(task.dataset("train")[:1]))
        for rows in steps_of(task):
            for start in range(0, len(rows), group.size):
                mine = rows[start + group.rank :][:1]
                with engine.micro_step(start + group.size >= len(rows), is_filler=False):
                    loss = engine.forward(task.collate(mine or rows[:1]))["loss"]
                    engine.backward(loss * (len(mine) * group.size / len(rows)))
            norms.append(engine.step(TRAIN.lr))
        return {"norms": norms, "weights": {name: engine.read(name, "weight").clone() for name in engine.trainable}}
    except trainer.BadInput as error:
        return str(error)
    finally:
        engine.close()


def cpu_group():
    setup.prepare_environment(Hardware(card="cpu"))
    return WatchedGroup("cpu", 300)


def alone(task, *layout):
    group = cpu_group()
    try:
        return on_engine(task, group, *layout)
    finally:
        group.watchdog.stop()


if __name__ == "__main__":
    group, results = cpu_group(), {}
    for name, *layout in json.loads(Path(sys.argv[1]).read_text()):
        results[name, *layout] = on_engine(globals()[name](), group, *layout)
    if group.rank == 0:
        torch.save(results, sys.argv[2])
    group.watchdog.stop()
