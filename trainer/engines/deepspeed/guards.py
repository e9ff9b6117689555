"""ZeRO-3 gathers a weight from all ranks while its module runs. These guards stop a task that this would break."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.errors import BadInput
from trainer.runtime.group import Group
from trainer.tasks.base import Task
from trainer.utils.compat import whole_shape
from trainer.utils.nested import leaves


def _property(name: str, method: str = "__get__") -> Any:
    return getattr(getattr(Tensor, name), method)


CURE = "Set plan.zero_stage=2, or lower."
NEED_NO_VALUES = {
    *map(_property, ("device", "dtype", "requires_grad", "is_cuda", "is_cpu", "is_meta")),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
    *(Tensor.new_empty, Tensor.new_tensor),
    _property("data", "__set__"),  # by which ZeRO-3 fills a weight
}


def takes_one_path(task: Task, model: nn.Module) -> bool:
    """Whether every batch is known to run the same modules: the task says so, and the model has no branches."""
    # Experts that share one module, as transformers has most of them, are fetched together.
    branches = any(
        re.search(r"experts?[._]\d", name) or getattr(m, "layerdrop", 0) for name, m in model.named_modules()
    )
    return task.static_graph and not branches


class Lockstep:
    """Ranks that run different modules would gather pieces of different weights, or hang.

    Their paths are compared before each update and, if `eager`, at each place that they reach.
    """

    def __init__(self, group: Group, eager: bool) -> None:
        self._group, self._eager, self._path = group, eager, 0

    def reach(self, place: str) -> None:
        self._path = zlib.crc32(place.encode(), self._path)
        if self._eager:
            self.compare(place)

    def compare(self, place: str) -> None:
        paths, places = zip(*self._group.gather((self._path, place)), strict=True)
        if len(set(paths)) > 1:
            other = next(rank for rank, path in enumerate(paths) if path != paths[0])
            where = f": rank 0 is at {places[0]}, and rank {other} at {places[other]}" if self._eager else ""
            raise BadInput(
                f"The ranks take different paths through the model{where}. ZeRO-3 needs all of them to run the same "
                f"modules in the same order, so the run stops before this update. {CURE}"
            )


class WeightGuard(TorchFunctionMode):
    """Refuses two uses of a weight that would go wrong with no error.

    Outside its module's forward a weight is an empty tensor, so a sum over it would be 0. Inside, it is a copy that
    was gathered, so an edit of it would be lost.
    """

    def __init__(self, model: nn.Module, compiled: bool) -> None:
        super().__init__()
        self._weights = dict(model.named_parameters())
        self._names = {id(weight): name for name, weight in self._weights.items()}
        self._run_eagerly = compiled  # once, since the guard cannot see into compiled blocks

    @contextmanager
    def watching(self) -> Iterator[None]:
        versions = {name: weight._version for name, weight in self._weights.items()}
        with torch.compiler.set_stance("force_eager") if self._run_eagerly else nullcontext(), self:
            yield
        self._run_eagerly = False
        for name, weight in self._weights.items():
            if weight._version != versions[name]:
                raise BadInput(f"Task.loss changes {name} in place, which ZeRO-3 would lose. {CURE}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or func in NEED_NO_VALUES:
            return func(*args, **kwargs or {})
        for value in leaves((args, kwargs)):
            if id(value) not in self._names:
                continue
            if func == _property("shape"):
                return whole_shape(value)
            if not value.numel():
                raise BadInput(
                    f"Task.loss uses {self._names[id(value)]} outside its module's forward, where ZeRO-3 holds only a "
                    f"shard of it. {CURE}"
                )
            if func == _property("data"):
                return value.detach()  # the same, but an edit of it is counted
        return func(*args, **kwargs or {})
