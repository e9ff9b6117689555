"""Watches torch's operations, and counts the bytes that are alive and the work that is done."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.planner import compat, kernels
from trainer.planner.compat import FakeTensor, TorchDispatchMode
from trainer.planner.work import TO_HOST, Work, tensors_in, work_of


class TooLong(Exception):
    """A trace has spent its budget."""


@dataclass(frozen=True)
class Budget:
    """It counts operations and not seconds, so that the same model always gets the same plan."""

    recorded: float = math.inf  # operations of the forward pass that autograd can record
    operations: float = math.inf
    flops: float = math.inf
    live: float = math.inf


@dataclass
class Stretch:
    """A part of the trace, which ends as a gradient is finished or at the edge of a block."""

    peak: float
    elements: int = 0  # of the gradients that it finishes


class Counter(TorchDispatchMode):
    def __init__(self, given: list[Tensor], budget: Budget, on_gpu: bool) -> None:
        super().__init__()
        self.live, self.work, self.stretches = 0.0, Work(), [Stretch(0)]
        self.forward = True  # until the loss is known
        self.inner_gradients = False  # the loss itself calls autograd
        self._budget, self._on_gpu = budget, on_gpu
        self._operations = self._recorded = 0
        self._known = {compat.storage_id(tensor.untyped_storage()) for tensor in given}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # half of all calls ask this
        if func.namespace == "prim":
            return func(*args, **kwargs)
        self._spend()
        result = kernels.run(func, args, kwargs)
        if func.is_view:
            return result
        before = self.live
        for tensor in [] if func.name() == TO_HOST else tensors_in(result):
            self._count(tensor.untyped_storage())
        workspace = kernels.workspace(func, args, kwargs, self.live - before, self._on_gpu)
        self.stretches[-1].peak = max(self.stretches[-1].peak, self.live + workspace)
        self.work += work_of(func, args, kwargs, result)
        return result

    def end_stretch(self, elements: int = 0, freed: float = 0) -> Stretch:
        ended = self.stretches[-1]
        ended.elements = elements
        self.live -= freed
        self.stretches.append(Stretch(self.live))
        return ended

    def _spend(self) -> None:
        self._operations += 1
        if self.forward:
            self._recorded += torch.is_grad_enabled()
            self.inner_gradients |= compat.in_backward_pass()
        budget = self._budget
        if self._operations > budget.operations or self._recorded > budget.recorded:
            raise TooLong("it takes too many operations")
        if self.work.flops > budget.flops or self.live > budget.live:
            raise TooLong("it is too large to try here")

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := compat.storage_id(storage)) not in self._known:
            self._known.add(key)
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, key, storage.nbytes())

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size
