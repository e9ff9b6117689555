"""A 3D U-Net with a weighted sampler, workers and a Dice metric: its author's program, and then the port."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

import trainer


def block(before, after):
    return nn.Sequential(nn.Conv3d(before, after, 3, padding=1, bias=False), nn.GroupNorm(2, after), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up = block(1, 4), block(4, 8), block(8, 4)
        self.grow, self.head = nn.ConvTranspose3d(8, 4, 2, stride=2), nn.Conv3d(4, 1, 1)

    def forward(self, volumes):
        skip = self.down(volumes)
        return self.head(self.up(torch.cat([skip, self.grow(self.bottom(F.max_pool3d(skip, 2)))], 1)))


class Scans(Dataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        volume = np.random.default_rng(self.numbers[index]).normal(size=(6, 6, 6))
        return volume, volume > 0.5


def collate(scans):
    volumes, masks = (torch.from_numpy(np.stack(part))[:, None].float() for part in zip(*scans, strict=True))
    return {"image": volumes, "mask": masks}


def make_loader(split):
    if split != "train":
        return DataLoader(Scans(range(100, 105)), batch_size=4, collate_fn=collate)
    sampler = WeightedRandomSampler([1, 5] * 10, num_samples=11, generator=torch.Generator())
    return DataLoader(Scans(range(20)), batch_size=4, sampler=sampler, collate_fn=collate, num_workers=2)


def dice(predicted, masks):
    return (2 * (predicted * masks).sum((1, 2, 3, 4)) + 1) / ((predicted + masks).sum((1, 2, 3, 4)) + 1)


def criterion(logits, masks):
    return F.binary_cross_entropy_with_logits(logits, masks) + 1 - dice(logits.sigmoid(), masks).mean()


def main():
    """What Lightning's Trainer does with this module. It returns the losses, the last Dice and the weights."""
    torch.manual_seed(0)
    model, loader, losses = UNet(), make_loader("train"), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    for epoch in range(2):
        loader.sampler.generator.manual_seed(int(np.random.SeedSequence([0, epoch]).generate_state(1)[0]))
        for batch in loader:
            loss = criterion(model(batch["image"]), batch["mask"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    with torch.no_grad():
        scores = [dice((model(batch["image"]) > 0).float(), batch["mask"]) for batch in make_loader("val")]
    return losses, {"eval/dice": torch.cat(scores).mean().item()}, model.state_dict()


# The port.


class Port(trainer.Task):
    def build_model(self):
        return UNet()

    def dataset(self, split):
        return make_loader(split)

    def loss(self, model, batch):
        logits, masks = model(batch["image"]), batch["mask"]
        return {"loss": criterion(logits, masks) * len(masks), "dice": dice((logits > 0).float(), masks).sum()}


RECIPE = {"train": {"batch_size": 4, "lr": 3e-3, "schedule": "constant", "clip": 0, "epochs": 2}}
