"""Tasks as users write them, awkward on purpose."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import trainer


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(7), nn.Linear(7, 7)
        self.gain = nn.Parameter(torch.full([7], 0.5))

    def forward(self, x):
        return x + self.gain * torch.tanh(self.linear(self.norm(x)))


class NestedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.frozen, self.unused = nn.Embedding(5, 7), nn.Linear(3, 7), nn.Linear(7, 7)
        self.frozen.requires_grad_(False)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.linspace(0, 1, 7))

    def forward(self, inputs):
        first, second = inputs["views"]
        return self.head(self.blocks(self.frozen(first * second["scale"]) + self.embed(inputs["kind"]) + self.offset))


class Nested(trainer.Task):
    """Nested inputs, and frozen, unused and tied parameters."""

    def build_model(self):
        torch.manual_seed(1)
        return NestedModel()

    def dataset(self, split):
        generator = torch.Generator().manual_seed(len(split))
        return [
            {
                "inputs": {"views": (torch.randn(3, generator=generator), {"scale": torch.ones(1)}), "kind": row % 5},
                "name": f"row {row}",
                "label": row % 3,
            }
            for row in range(13 if split == "train" else 5)
        ]

    def loss(self, model, batch):
        assert batch["inputs"]["views"][0].dtype == torch.float32
        assert batch["label"].dtype == torch.int64 and batch["name"][0].startswith("row")
        logits = model(batch["inputs"])
        loss = F.cross_entropy(logits, batch["label"], reduction="sum")
        return {"loss": loss, "label": batch["label"].sum()}


class Normed(trainer.Task):
    """BatchNorm inside the blocks that are checkpointed, and torch's own Transformer layers."""

    def build_model(self):
        torch.manual_seed(2)
        stages = [nn.Sequential(nn.Conv1d(4, 4, 3, padding=1, bias=False), nn.BatchNorm1d(4), nn.ReLU()) for _ in "ab"]
        layers = [nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, bias=False) for _ in "ab"]
        return nn.Sequential(*stages, *layers, nn.Flatten(), nn.Linear(32, 1))

    def dataset(self, split):
        inputs = torch.randn(12, 4, 8, generator=torch.Generator().manual_seed(0))
        return [(row, row.mean()) for row in inputs]

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0])[:, 0], batch[1], reduction="sum")


class Dropping(Normed):
    """Dropout inside blocks that are called by keyword."""

    def build_model(self):
        return nn.ModuleList(nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8)) for _ in "ab")

    def loss(self, model, batch):
        return (model[1](input=model[0](input=batch[0])).mean((1, 2)) - batch[1]).square().sum()


class Underflowing(Nested):
    """Counts the denormal results of a product that is large enough for every thread to take a part."""

    def loss(self, model, batch):
        bits = (torch.full([2**18], 1e-30) * 1e-10).view(torch.int32)
        return super().loss(model, batch) | {"denormals": bits.count_nonzero()}


class Faulty(Nested):
    """At the third micro-batch of the last rank, it does what the variable FAULT says."""

    calls = 0

    def loss(self, model, batch):
        sums = super().loss(model, batch)
        if torch.is_grad_enabled() and type(sums["loss"]) is torch.Tensor:
            self.calls += 1
            time.sleep(float(os.environ.get("PAUSE", 0)))
            if self.calls >= 3 and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
                return {"loss": misbehave(os.environ.get("FAULT"), sums["loss"])}
        return sums


class Hungry(Nested):
    """From its third step on, it runs out of memory on more rows at once than the variable ROOM says."""

    def loss(self, model, batch):
        sums, started = super().loss(model, batch), Path(os.environ["RUN"], "checkpoints/step-2").exists()
        if started and type(sums["loss"]) is torch.Tensor and len(batch["label"]) > int(os.environ["ROOM"]):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return sums


def misbehave(fault, loss):
    if fault == "raise":
        raise ZeroDivisionError("the user's own bug")
    if fault == "bad row":
        raise trainer.BadInput("7.png is a broken image.")
    if fault == "kill":  # as the kernel does, once host RAM has filled
        _hoard = b"x" * 2**27
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
    if fault == "stall":
        time.sleep(1000)
    if fault == "allocate":
        torch.empty(2**46)
    return loss * {"nan": float("nan"), "overflow": 1e20}.get(fault, 1)


def named(task):
    """`task` as a recipe names it."""
    return f"{Path(__file__)}:{task.__name__}"
