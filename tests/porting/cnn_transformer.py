"""A CNN+Transformer on dicts, with OneCycle, AMP and checkpoints of its own: its author's program, and the port."""

import io
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

import trainer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GELU(), nn.Conv2d(8, 8, 3, 2, 1))
        self.points, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        layers = (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, bias=False) for _ in range(2))
        self.blocks = nn.ModuleList(layers)

    def forward(self, inputs):
        with torch.autocast("cuda", torch.float16, enabled=inputs["camera"].is_cuda):
            x = self.cnn(inputs["camera"]).flatten(2).mT + self.points(inputs["lidar"]["points"]).amax(1)[:, None]
            for layer in self.blocks:
                x = checkpoint(layer, x, use_reentrant=False) if self.training else layer(x)
            return self.head(x.mean(1))


def make_loader(split, rank=None, ranks=None):
    generator = torch.Generator().manual_seed(len(split))
    rows = [
        {
            "camera": torch.randn(3, 8, 8, generator=generator),
            "lidar": {"points": torch.randn(5, 4, generator=generator)},
            "label": number % 3,
        }
        for number in range(12 if split == "train" else 4)
    ]
    return DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows, ranks, rank, shuffle=split == "train"))


def main():
    """On one CPU, where its AMP is off. It returns the losses, the last eval loss and the weights that it saved."""
    torch.manual_seed(0)
    model, loader, losses = Net(), make_loader("train", 0, 1), []
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    scheduler = OneCycleLR(optimizer, 5e-3, total_steps=2 * len(loader), cycle_momentum=False)
    scaler = torch.amp.GradScaler(enabled=False)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            loss = F.cross_entropy(model(batch), batch["label"])
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            losses.append(loss.item())
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, saved := io.BytesIO())
    (batch,) = make_loader("val", 0, 1)
    held_out = F.cross_entropy(model.eval()(batch), batch["label"]).item()
    return losses, {"eval/loss": held_out}, torch.load(io.BytesIO(saved.getvalue()))["model"]


# The port.


class Port(trainer.Task):
    def build_model(self):
        return Net()

    def dataset(self, split):
        return make_loader("train" if split == "train" else "val")

    def loss(self, model, batch):
        return F.cross_entropy(model(batch), batch["label"], reduction="sum")

    def lr_scheduler(self, optimizer, steps):
        return OneCycleLR(optimizer, 5e-3, total_steps=steps, cycle_momentum=False)


RECIPE = {"train": {"batch_size": 4, "epochs": 2}}
DEEPSPEED = str(Path(__file__).parents[1] / "data/no_saving.json")
