"""What a run on the simulated GPU is compared with: a plain fp32 loop on the CPU."""

import json
from dataclasses import dataclass

import pytest
import torch

from tests.support import reference

# The GPU's own precision, and its name in a plan.
CARDS = {"v100": ("fp16", "v100_16gb"), "4090d": ("bf16", "rtx4090d")}
# Relative errors: of a loss, of a gradient norm, and of all the weights' change over the run.
TOLERANCES = {"fp16": (1e-3, 5e-3, 0.15), "bf16": (2e-2, 4e-2, 0.35)}


@dataclass
class Expected:
    curve: reference.Curve
    start: dict  # the weights that train, as they began
    eval_loss: float


def train(model, rows, eval_rows, row_loss, settings=reference.TRAIN):
    start = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    curve = reference.train(model.train(), rows, row_loss, settings)
    with torch.no_grad():
        sums, counts = zip(*(row_loss(model.eval(), row) for row in eval_rows), strict=True)
    return Expected(curve, start, float(sum(sums) / sum(counts)))


def plan_of(output):
    return json.loads((output / "plan.json").read_text())


def assert_follows(expected, output, weights):
    """Rounding to 16 bits hides much of a single weight's change, so all the changes are compared as one vector."""
    lines, (of_loss, of_norm, of_change) = reference.metrics(output), TOLERANCES[plan_of(output)["precision"]]
    assert [line["train/loss"] for line in lines] == pytest.approx(expected.curve.losses, rel=of_loss)
    assert [line["train/grad_norm"] for line in lines] == pytest.approx(expected.curve.norms, rel=of_norm)
    assert lines[-1]["eval/loss"] == pytest.approx(expected.eval_loss, rel=of_loss)

    def change(end):
        return torch.cat([(end[name].float() - start).flatten() for name, start in expected.start.items()])

    wanted = change(expected.curve.weights)
    assert (change(weights) - wanted).norm() <= of_change * wanted.norm()
