"""Guards that enforce ZeRO's assumptions, such as that all ranks run the same modules in order, or stop the run."""

import re
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.core.errors import BadInput
from trainer.core.group import Group
from trainer.core.task import Task
from trainer.core.torch_utils import tensors_in, whole_shape
from trainer.core.utils import swap
from trainer.engines.gradients import graph_nodes, is_reentrant_checkpoint


def _property(name: str, method: str = "__get__") -> Any:
    return getattr(getattr(Tensor, name), method)


CURE = "Set plan.zero_stage=2, or lower."
# Operations that do not read a weight's values, and so are safe while ZeRO-3 holds only a shard of it.
NEED_NO_VALUES = {
    *map(_property, ("device", "dtype", "requires_grad", "is_leaf", "is_cuda", "is_cpu", "is_meta")),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full),
    *(Tensor.new_empty, Tensor.new_tensor),
    *(Tensor.element_size, Tensor.requires_grad_, _property("requires_grad", "__set__")),  # peft toggles requires_grad
    _property("data", "__set__"),  # ZeRO-3 itself sets `.data` when it gathers a weight
}
NEED_THE_SHAPE = {_property("shape"), _property("ndim"), Tensor.size, Tensor.dim, Tensor.numel}


def takes_one_path(task: Task, model: nn.Module) -> bool:
    """Whether every batch is known to run the same modules: the task says so, and the model has no branches."""
    # Separate expert modules may be skipped. Experts fused in one module, as in most of transformers, never are.
    branches = any(
        re.search(r"experts?[._]\d", name) or getattr(m, "layerdrop", 0) for name, m in model.named_modules()
    )
    return task.static_graph and not branches


class Lockstep:
    """Stops the run if ranks run different modules, since ZeRO-3 would then mix up different weights or hang.

    Ranks compare a hash of their collectives so far before each update and, if `eager`, before each collective.
    """

    def __init__(self, group: Group, eager: bool) -> None:
        self._group, self._eager, self._path = group, eager, 0

    def reach(self, place: str) -> None:
        self._path = zlib.crc32(place.encode(), self._path)
        if self._eager:
            self.compare(place)

    def compare(self, place: str) -> None:
        if not self._group.agree(self._path):
            paths, places = zip(*self._group.gather((self._path, place)), strict=True)
            other = next(rank for rank, path in enumerate(paths) if path != paths[0])
            where = f": rank 0 is at {places[0]}, and rank {other} at {places[other]}" if self._eager else ""
            raise BadInput(
                f"The ranks take different paths through the model{where}. ZeRO-3 needs all of them to run the same "
                f"modules in the same order, so the run stops before this update. {CURE}"
            )


class WeightGuard(TorchFunctionMode):
    """Refuses two uses of a weight that ZeRO-3 would silently get wrong: reading it while sharded, and editing it.

    Outside its module's forward, a weight is an empty tensor, so a sum over it would be 0. Inside, it is a gathered
    copy, so an in-place edit would be lost.
    """

    def __init__(self, model: nn.Module, compiled: bool) -> None:
        super().__init__()
        self._weights = dict(model.named_parameters())
        self._names = {id(weight): name for name, weight in self._weights.items()}
        self._run_eagerly = compiled  # run the first forward eagerly, since the guard cannot see into compiled blocks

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
        for value in tensors_in([*args, *(kwargs or {}).values()]):
            if id(value) not in self._names:
                continue
            if func in NEED_THE_SHAPE:
                return func(torch.empty(whole_shape(value), device="meta"), *args[1:], **kwargs or {})
            if not value.numel():
                raise BadInput(
                    f"Task.loss uses {self._names[id(value)]} outside its module's forward, where ZeRO-3 holds only a "
                    f"shard of it. {CURE}"
                )
            if func == _property("data"):
                return value.detach()  # unlike `.data`, this shares `_version`, so `watching` sees in-place edits
        return func(*args, **kwargs or {})


class ReductionOrder:
    """Makes all ranks reduce gradients in the same order, as ZeRO-1 and ZeRO-2 match them by position in a bucket.

    Every parameter takes part in each reduction, with a gradient of zero if this rank's loss does not depend on it.
    """

    def __init__(self, zero: Any, parameters: Mapping[str, Tensor], group: Group) -> None:
        self._zero, self._parameters, self._group = zero, parameters, group
        self._group_of = {p: number for number, members in enumerate(zero.bit16_groups) for p in members}
        self._order: list[Tensor] = []
        self._waiting: deque[Tensor] = deque()
        self._unfinished: set[Tensor] = set()
        self._process = zero.process_gradients
        if zero.partition_gradients:  # ZeRO-2 reduces from hooks in each backward pass, so intercept those
            swap(zero, "process_gradients", self._on_gradient)
            self._finish = swap(zero, "overlapping_partition_gradients_reduce_epilogue", self._on_end)

    def before_backward(self, loss: Tensor) -> None:
        if not self._zero.partition_gradients:
            return
        reached = gradient_order(loss)
        if reached is None:
            reached = list(self._parameters.values())[::-1]
        if not self._order:  # reduce in the first backward pass's order, so that few gradients wait in memory
            names = {parameter: name for name, parameter in self._parameters.items()}
            orders = [*self._group.gather([names[p] for p in reached if p in names]), list(self._parameters)]
            self._order = list(dict.fromkeys(self._parameters[name] for order in orders for name in order))
        self._waiting = deque(self._order)
        self._unfinished = set(reached)

    def before_step(self) -> None:
        """Under ZeRO-1, gives a zero gradient to each parameter without one, since its reduction would skip those."""
        if not self._zero.partition_gradients:
            for parameter in self._parameters.values():
                if self._zero.get_gradient_for_reduction(parameter) is None:
                    self._hand_over(parameter)

    def _on_gradient(self, parameter: Tensor, group_number: int) -> None:
        self._unfinished.discard(parameter)
        while self._waiting and self._waiting[0] not in self._unfinished:
            self._hand_over(self._waiting.popleft())

    def _on_end(self) -> None:
        while self._waiting:
            self._hand_over(self._waiting.popleft())
        self._finish()

    def _hand_over(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        self._process(parameter, self._group_of[parameter])


def gradient_order(loss: Tensor) -> list[Tensor] | None:
    """Lists the leaves of `loss` in the order their gradients finish. None if a reentrant checkpoint hides any."""
    first_use: dict[Tensor, int] = {}
    for node in graph_nodes(loss):
        if is_reentrant_checkpoint(node):
            return None
        age = node._sequence_nr()  # autograd runs its nodes from the newest to the oldest
        for leaf in (child.variable for child, _ in node.next_functions if hasattr(child, "variable")):
            first_use[leaf] = min(age, first_use.get(leaf, age))
    return sorted(first_use, key=first_use.__getitem__, reverse=True)
