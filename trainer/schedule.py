"""The learning rate of each step: by `train.schedule`, or by the task's own scheduler."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from trainer.config import SCHEDULES, Train
from trainer.errors import BadInput, first_line
from trainer.tasks.base import Task


class Rates(NamedTuple):
    of: Callable[[int], float]  # the rate of the step that follows this many steps
    warnings: list[str]  # what is not used


def learning_rates(task: Task, train: Train, steps: int) -> Rates:
    """A task's scheduler is replayed on a stand-in optimizer, so a rate depends on the step alone."""
    stand_in = torch.optim.AdamW([torch.zeros(1)], train.lr)
    group = stand_in.param_groups[0]
    options = {key: value for key, value in group.items() if key != "lr"}
    try:
        scheduler = task.lr_scheduler(stand_in, steps)
        if scheduler is None:
            return Rates(partial(learning_rate, train, steps=steps), [])
        _require_plain_step(scheduler)
        stand_in.step()  # or torch warns that the scheduler steps first
        rates = [float(group["lr"])]
        while len(rates) < steps:
            scheduler.step()
            rates.append(float(group["lr"]))
    except (ValueError, TypeError) as error:
        raise BadInput(
            f"Task.lr_scheduler, with one parameter group and {steps:,} steps: {first_line(error)}"
        ) from error

    warnings = []
    keys = ("schedule", "warmup_steps", "min_lr")
    if replaced := [f"train.{key}" for key in keys if getattr(train, key) != getattr(Train(), key)]:
        warnings.append(f"Task.lr_scheduler sets the rate, so these are not used: {', '.join(replaced)}.")
    if changed := [key for key, value in options.items() if group[key] != value]:
        warnings.append(
            f"Task.lr_scheduler also changes {' and '.join(changed)}, but only its rate is used. "
            "For OneCycleLR and CyclicLR, cycle_momentum=False says so."
        )
    return Rates(rates.__getitem__, warnings)


def learning_rate(train: Train, done: int, steps: int) -> float:
    """The rate of the step after the first `done`, as transformers' schedules have it."""
    warmup = in_steps(train.warmup_steps, steps)
    if done < warmup:
        return train.lr * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    return train.min_lr + (train.lr - train.min_lr) * SCHEDULES[train.schedule](progress)


def in_steps(value: float | None, steps: int) -> int:
    """A value below 1 is a fraction of the run's `steps`, rounded up."""
    if not value:
        return 0
    return math.ceil(round(value * steps, 6) if value < 1 else value)


def _require_plain_step(scheduler: object) -> None:
    name = type(scheduler).__name__
    if not hasattr(scheduler, "step"):
        raise BadInput(f"it returned a {name}. Return the scheduler itself, which is stepped once a step.")
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise BadInput(
            f"{name}.step needs an argument, such as a metric, but a rate can depend on the step alone. "
            "To react to a plateau, let train.patience end the run, and go on with resume_from and a lower train.lr."
        ) from None
