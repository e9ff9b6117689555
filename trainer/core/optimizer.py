"""Builds the optimizer's parameter groups, and computes each step's learning rate."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.core.config import SCHEDULES, Train
from trainer.core.errors import BadInput, first_line
from trainer.core.task import Task
from trainer.core.torch_utils import whole_shape

MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's state: one fp32 tensor of each per parameter


def parameter_groups(
    task: Task, model: nn.Module, train: Train, option_names: Iterable[str], most_elements: float = math.inf
) -> list[dict]:
    """Groups the trainable parameters by options. `most_elements` caps a group, as ZeRO copies a group at a time."""
    own = _options_by_parameter(task, model, train, option_names)
    alike: dict[str, tuple[dict[str, Any], list[Tensor]]] = {}  # each set of options, and its parameters
    decaying_first = sorted(model.named_parameters(), key=lambda named: not decays(*named))
    for name, parameter in decaying_first:
        if parameter.requires_grad and elements(parameter):
            weight_decay = train.weight_decay if decays(name, parameter) else 0.0
            options = {"lr_scale": 1.0, "weight_decay": weight_decay} | own.get(parameter, {})
            alike.setdefault(repr(options), (options, []))[1].append(parameter)
    groups = []
    for options, parameters in alike.values():
        for sizes in split_into_groups(map(elements, parameters), most_elements):
            groups.append({"params": parameters[: len(sizes)], **options})
            del parameters[: len(sizes)]
    return groups


def decays(name: str, parameter: Tensor) -> bool:
    """Whether weight decay applies to a parameter. Biases and 1-D weights, such as a norm's, are exempt."""
    return len(whole_shape(parameter)) > 1 and not name.endswith("bias")


def elements(parameter: Tensor) -> int:
    return whole_shape(parameter).numel()


def split_into_groups(sizes: Iterable[int], limit: float) -> list[list[int]]:
    """Cuts `sizes` into consecutive groups that add up to at most `limit`. A size above it gets its own group."""
    groups: list[list[int]] = []
    room = limit
    for size in sizes:
        if size > room or not groups:
            groups.append([])
            room = limit
        groups[-1].append(size)
        room -= size
    return groups


def _options_by_parameter(
    task: Task, model: nn.Module, train: Train, option_names: Iterable[str]
) -> dict[Tensor, dict[str, Any]]:
    """Checks `Task.parameter_groups`, and returns the options that it gives each parameter."""
    known, allowed = set(model.parameters()), {"params", "lr", "lr_scale", *option_names}
    found: dict[Tensor, dict[str, Any]] = {}
    for group in task.parameter_groups(model):
        if not isinstance(group, Mapping) or "params" not in group:
            raise BadInput('Task.parameter_groups must return a list of dicts, each with "params".')
        if unknown := group.keys() - allowed:
            raise BadInput(f"Task.parameter_groups sets {min(unknown)}, but a group can set only {sorted(allowed)}.")
        options = {key: value for key, value in group.items() if key != "params"}
        if "lr" in options:  # kept as a multiple of train.lr, so that it follows the schedule
            if not train.lr or "lr_scale" in options:
                raise BadInput('Task.parameter_groups: a group\'s "lr" needs a train.lr above 0, and no "lr_scale".')
            options["lr_scale"] = options.pop("lr") / train.lr
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        for parameter in members:
            if parameter not in known:
                raise BadInput("Task.parameter_groups lists a value that is not a parameter of the model.")
            if found.setdefault(parameter, options) is not options:
                raise BadInput("Task.parameter_groups has a parameter in two groups.")
    return found


class Rates(NamedTuple):
    of_step: Callable[[int], float]  # the learning rate of a step, by its number from 1
    warnings: list[str]  # each names a scheduler setting that will be ignored


def learning_rates(task: Task, train: Train, steps: int) -> Rates:
    """Returns each step's learning rate, from `train.schedule` or from the task's own scheduler.

    A scheduler's rates are all computed here, on a stand-in optimizer, so that checkpoints need no scheduler state.
    """
    stand_in = torch.optim.AdamW([torch.zeros(1)], train.lr)
    group = stand_in.param_groups[0]
    options = {key: value for key, value in group.items() if key != "lr"}
    try:
        scheduler = task.lr_scheduler(stand_in, steps)
        if scheduler is None:
            return Rates(lambda number: learning_rate(train, number - 1, steps), [])
        _require_plain_step(scheduler)
        stand_in.step()  # otherwise torch warns that the scheduler was stepped before the optimizer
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
            "For OneCycleLR and CyclicLR, pass cycle_momentum=False."
        )
    return Rates(lambda number: rates[number - 1], warnings)


def learning_rate(train: Train, done: int, steps: int) -> float:
    """Returns the learning rate after `done` steps: linear warm-up, then `train.schedule`, as in transformers."""
    warmup = in_steps(train.warmup_steps, steps)
    if done < warmup:
        return train.lr * done / warmup
    progress = (done - warmup) / max(1, steps - warmup)
    return train.min_lr + (train.lr - train.min_lr) * SCHEDULES[train.schedule](progress)


def in_steps(value: float | None, steps: int) -> int:
    """Converts `value` to a number of steps, rounded up. A value below 1 is a fraction of the run's `steps`."""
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
