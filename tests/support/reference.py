"""A plain torch loop that takes one row at a time. It shares no code with the trainer."""

import json
import math
from dataclasses import dataclass

import pytest
import torch
from transformers import get_scheduler

TRAIN = {"batch_size": 6, "lr": 1e-3, "warmup_steps": 1, "epochs": 2, "weight_decay": 0.1, "shuffle": False}


@dataclass
class Curve:
    losses: list
    norms: list
    weights: dict


def train(model, rows, row_loss, settings=TRAIN):
    """`row_loss(model, row)` gives the row's summed loss and its count of terms."""
    size, trained = settings["batch_size"], [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings["weight_decay"]},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings["lr"])
    steps = settings["epochs"] * math.ceil(len(rows) / size)
    schedule = get_scheduler("linear", optimizer, settings["warmup_steps"], steps)
    losses, norms = [], []
    for start in [*range(0, len(rows), size)] * settings["epochs"]:
        sums, counts = zip(*(row_loss(model, row) for row in rows[start : start + size]), strict=True)
        loss = sum(sums) / sum(counts)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return Curve(losses, norms, model.state_dict())


def train_task(task, settings=TRAIN):
    """The same, for a task whose loss is a dict and has one term a row."""
    torch.manual_seed(0)
    model, rows = task.build_model(), task.dataset("train")
    rows = [rows[index] for index in range(len(rows))]
    return train(model, rows, lambda model, row: (task.loss(model, task.collate([row]))["loss"], 1), settings)


def language_loss(model, row):
    ids, labels = (torch.tensor([row[name]], device=model.device) for name in ("input_ids", "labels"))
    count = int((labels[0, 1:] != -100).sum())
    return model(input_ids=ids, labels=labels).loss * count, count


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def assert_follows(expected, output, weights, tolerance=1e-4, weight_tolerance=1e-4):
    lines = metrics(output)
    assert [line["step"] for line in lines] == list(range(1, len(expected.losses) + 1))
    assert [line["train/loss"] for line in lines] == pytest.approx(expected.losses, rel=tolerance / 5, abs=tolerance)
    assert [line["train/grad_norm"] for line in lines] == pytest.approx(expected.norms, rel=tolerance)
    weights = {name: weight.to(expected.weights[name].dtype) for name, weight in weights.items()}
    torch.testing.assert_close(weights, dict(expected.weights), atol=weight_tolerance, rtol=0, check_device=False)
