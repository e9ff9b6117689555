"""ZeRO-1 and 2 reduce gradients by their place in a bucket, so every rank must hand them over in one order."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.engines.deepspeed.compat import replace
from trainer.engines.gradients import graph_nodes, is_reentrant_checkpoint
from trainer.runtime.group import Group


class ReductionOrder:
    """Every parameter has its turn in each reduction, with a gradient of zero if this rank's loss does not reach it."""

    def __init__(self, zero: Any, parameters: Mapping[str, Tensor], group: Group) -> None:
        self._zero, self._parameters, self._group = zero, parameters, group
        self._group_of = {p: number for number, members in enumerate(zero.bit16_groups) for p in members}
        self._order: list[Tensor] = []
        self._waiting: deque[Tensor] = deque()
        self._unfinished: set[Tensor] = set()
        self._process = zero.process_gradients
        if zero.partition_gradients:  # ZeRO-2 reduces in each backward pass, from hooks that now come here first
            replace(zero, "process_gradients", self._on_gradient)
            self._finish = replace(zero, "overlapping_partition_gradients_reduce_epilogue", self._on_end)

    def before_backward(self, loss: Tensor) -> None:
        if not self._zero.partition_gradients:
            return
        reached = gradient_order(loss)
        if reached is None:
            reached = list(self._parameters.values())[::-1]
        if not self._order:  # a gradient that waits for its turn takes memory, so follow the first backward pass
            names = {parameter: name for name, parameter in self._parameters.items()}
            orders = [*self._group.gather([names[p] for p in reached if p in names]), list(self._parameters)]
            self._order = list(dict.fromkeys(self._parameters[name] for order in orders for name in order))
        self._waiting, self._unfinished = deque(self._order), set(reached)

    def before_step(self) -> None:
        """ZeRO-1 reduces at the step, in its own order, but leaves out a parameter that has no gradient."""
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
    """The leaves that `loss` reaches, as their gradients finish. None if a reentrant checkpoint hides some."""
    first_use: dict[Tensor, int] = {}
    for node in graph_nodes(loss):
        if is_reentrant_checkpoint(node):
            return None
        age = node._sequence_nr()  # autograd runs its nodes from the newest to the oldest
        for leaf in (child.variable for child, _ in node.next_functions if hasattr(child, "variable")):
            first_use[leaf] = min(age, first_use.get(leaf, age))
    return sorted(first_use, key=first_use.__getitem__, reverse=True)
