"""The model that will train, with its shapes and no weights, and copies of it for a trace."""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import BadInput
from trainer.core.task import Task
from trainer.core.torch_utils import seed_everything
from trainer.planner import compat
from trainer.planner.leftovers import leaving_nothing
from trainer.tasks.quantized import is_quantized


@dataclass(frozen=True)
class Skeleton:
    model: nn.Module
    task: Task  # a copy, with whatever building the model has set on it
    built_bytes: int  # of the weights that build_model makes in host memory


def build_skeleton(task: Task, seed: int) -> Skeleton:
    with leaving_nothing(task):
        seed_everything(seed)
        inherited = _inherits_skeleton(task)
        is_default = getattr(task.build_skeleton, "__func__", None) is Task.build_skeleton
        model = build_on_meta(task) if inherited or is_default else task.build_skeleton()
        _require_trainable(model)
        _refuse_shared_memory(model)
        planned = copy.copy(task)
        if not task.maps_weights:
            return Skeleton(model, planned, sum(p.nbytes for p in model.parameters() if not is_quantized(p)))
        added = _sizes(model) - _sizes(task.build_skeleton() if inherited else model)  # a subclass's additions, in fp32
        return Skeleton(model, planned, 4 * sum(added.elements()) + task.loading_bytes())


def build_on_meta(task: Task) -> nn.Module:
    """Runs `build_model` on the meta device or, if it needs the weights' values, with real weights."""
    attempt = copy.copy(task)
    try:
        with leaving_nothing(task):
            model = Task.build_skeleton(attempt)
    except Exception:  # if the error is a real bug, the call below raises it again
        return task.build_model()
    vars(task).update(vars(attempt))
    return model


def _sizes(model: nn.Module) -> Counter[int]:
    return Counter(p.numel() for p in model.parameters())


def _inherits_skeleton(task: Task) -> bool:
    """Whether `build_skeleton` was written for a parent's model, and a subclass builds another."""
    own = next(vars(cls) for cls in type(task).__mro__ if {"build_model", "build_skeleton"} & vars(cls).keys())
    return "build_skeleton" not in own and type(task).build_skeleton is not Task.build_skeleton


def _require_trainable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise BadInput("Task.build_model must return a torch.nn.Module with a parameter to train.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise BadInput(
                f"Task.build_model returned a model with a lazy module: {name} has no shape yet. "
                "Call the model once on an example before you return it, or give the layer its input size."
            )


def _refuse_shared_memory(model: nn.Module) -> None:
    """No engine can train a weight that shares elements with another tensor."""
    by_storage = defaultdict(list)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.layout == torch.strided and tensor.numel():
            by_storage[compat.storage_id(tensor.untyped_storage())].append((name, tensor))
    for tensors in by_storage.values():
        for (name, first), (other, second) in combinations(tensors, 2):
            if (first.requires_grad or second.requires_grad) and _overlap(first, second):
                raise BadInput(
                    f"The model's {name} and {other} are two tensors on the same memory, and every engine would part "
                    "them. To tie them, use one Parameter in both places, as in `b.weight = a.weight`. "
                    "Otherwise .clone() one."
                )


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors share an element. Some, such as an LSTM's weights, only share a storage."""
    (start, stop), (other_start, other_stop) = _extent(first), _extent(second)
    if max(start, other_start) >= min(stop, other_stop):
        return False
    least = min(start, other_start)
    taken = torch.zeros(max(stop, other_stop) - least, dtype=torch.bool)
    taken.as_strided(first.shape, first.stride(), start - least).fill_(True)
    return bool(taken.as_strided(second.shape, second.stride(), other_start - least).any())


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    return start, start + 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def copy_model(model: nn.Module, like: Callable[[Tensor], Tensor]) -> Any:
    """`model` with `like(tensor)` in place of each parameter, buffer and plain tensor. Tied weights stay tied."""
    values = [value for module in model.modules() for value in vars(module).values()]
    plain = [value for value in values if isinstance(value, Tensor)]
    replacements: dict[int, Any] = {id(tensor): like(tensor) for tensor in (*model.buffers(), *plain)}
    # Each module has a dozen empty tables of hooks, over which deepcopy would take most of a trace's time.
    replacements |= {id(value): type(value)() for value in values if type(value) in (OrderedDict, set) and not value}
    for parameter in model.parameters():
        made = like(parameter)
        is_ready = isinstance(made, nn.Parameter)
        replacements[id(parameter)] = made if is_ready else nn.Parameter(made, parameter.requires_grad)
    return copy.deepcopy(model, replacements)
