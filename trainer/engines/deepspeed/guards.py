"""ZeRO-3 gathers a weight from all ranks while its module runs. These guards stop a task that cannot live with that."""

import re
import zlib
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
                "modules in the same order, so the run stops before this update. Set plan.zero_stage=2, or lower."
            )


class AbsentWeights(TorchFunctionMode):
    """Between its uses a weight is an empty tensor, and a sum over it would be 0 with no error. This refuses that."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in model.named_parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and func not in NEED_NO_VALUES:
            for value in leaves((args, kwargs)):
                if id(value) in self._names and not value.numel():
                    if func == _property("shape"):
                        return whole_shape(value)
                    raise BadInput(
                        f"Task.loss uses {self._names[id(value)]} outside its module's forward, where ZeRO-3 holds "
                        "only a shard of it. Use it inside that forward, or set plan.zero_stage=2, or lower."
                    )
        return func(*args, **kwargs or {})
