"""An example of a custom task, on scikit-learn's handwritten digits. A task needs only three methods."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import trainer


class Digits(trainer.Task):
    def __init__(self, model: dict | None = None) -> None:
        self.channels = (model or {}).get("channels", 32)

    def build_model(self) -> nn.Module:
        width = self.channels
        return nn.Sequential(
            nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.GroupNorm(4, width), nn.GELU()),
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(4, width), nn.GELU()),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(width * 4 * 4, 10),
        )

    def dataset(self, split: str) -> list[dict]:
        """Returns the split's rows, which can be anything with len and []. Every fifth image is held out for eval."""
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
        rows = [{"image": image, "label": label} for image, label in zip(images, digits.target, strict=True)]
        return [row for number, row in enumerate(rows) if (number % 5 == 0) == (split == "eval")]

    def loss(self, model: nn.Module, batch: dict) -> dict[str, torch.Tensor]:
        """Returns sums over the batch, not means. The batch is already on the GPU. Extra keys are logged as metrics."""
        logits = model(batch["image"])
        return {
            "loss": F.cross_entropy(logits, batch["label"], reduction="sum"),
            "accuracy": (logits.argmax(1) == batch["label"]).sum(),
        }
