"""The optimizer's parameter groups."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from trainer.config import Train
from trainer.errors import BadInput
from trainer.tasks.base import Task
from trainer.utils.compat import whole_shape

MOMENTS = ("exp_avg", "exp_avg_sq")  # AdamW's state: one fp32 tensor of each per parameter


def parameter_groups(
    task: Task, model: nn.Module, train: Train, option_names: Iterable[str], most_elements: float = math.inf
) -> list[dict]:
    """Parameters with the same options, in groups of at most `most_elements`, since ZeRO copies a group at a time."""
    own = _options_by_parameter(task, model, train, option_names)
    alike: dict[str, tuple[dict[str, Any], list[Tensor]]] = {}
    for name, parameter in sorted(model.named_parameters(), key=lambda named: not decays(*named)):
        if parameter.requires_grad and elements(parameter):
            options = {"lr_scale": 1.0, "weight_decay": train.weight_decay * decays(name, parameter)}
            options |= own.get(parameter, {})
            alike.setdefault(repr(options), (options, []))[1].append(parameter)
    groups = []
    for options, parameters in alike.values():
        for sizes in split_into_groups(map(elements, parameters), most_elements):
            groups.append({"params": parameters[: len(sizes)], **options})
            del parameters[: len(sizes)]
    return groups


def decays(name: str, parameter: Tensor) -> bool:
    """Weight decay spares biases and norms."""
    return len(whole_shape(parameter)) > 1 and not name.endswith("bias")


def elements(parameter: Tensor) -> int:
    return whole_shape(parameter).numel()


def split_into_groups(sizes: Iterable[int], limit: float) -> list[list[int]]:
    """`sizes` in their order, in runs that add up to at most `limit`, or hold a single larger one."""
    groups: list[list[int]] = []
    room = -1.0
    for size in sizes:
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(size)
        room -= size
    return groups


def _options_by_parameter(
    task: Task, model: nn.Module, train: Train, option_names: Iterable[str]
) -> dict[Tensor, dict[str, Any]]:
    known, allowed = set(model.parameters()), {"params", "lr", "lr_scale", *option_names}
    found: dict[Tensor, dict[str, Any]] = {}
    for group in task.parameter_groups(model):
        if not isinstance(group, Mapping) or "params" not in group:
            raise BadInput('Task.parameter_groups must return a list of dicts, each with "params".')
        if unknown := group.keys() - allowed:
            raise BadInput(f"Task.parameter_groups sets {min(unknown)}, but a group can set only {sorted(allowed)}.")
        options = {key: value for key, value in group.items() if key != "params"}
        if "lr" in options:  # a rate of its own follows the schedule too
            if not train.lr or "lr_scale" in options:
                raise BadInput('Task.parameter_groups: a group\'s "lr" needs a train.lr above 0, and no "lr_scale".')
            options["lr_scale"] = options.pop("lr") / train.lr
        for parameter in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            if parameter not in known or found.setdefault(parameter, options) is not options:
                fault = "a parameter in two groups" if parameter in known else "something that is no model parameter"
                raise BadInput(f"Task.parameter_groups has {fault}.")
    return found
