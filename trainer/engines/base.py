"""What the loop and the checkpoints need of an engine. An engine takes a plan and decides nothing."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.config import Plan, Train
from trainer.engines.any_optimizer import AnyOptimizer, Place
from trainer.engines.gradients import Carry, LossScale
from trainer.engines.optimizer_traits import traits
from trainer.engines.paged_adamw import Lag, PagedAdamW, PagedAdamW8bit
from trainer.modeling import placement
from trainer.modeling.checkpointing import frozen_statistics
from trainer.objective import Objective
from trainer.optimizer import parameter_groups
from trainer.runtime import pinning
from trainer.runtime.group import Group


class Engine(ABC):
    """Holds the weights, gradients and optimizer state. All ranks call each method together.

    The optimizer updates fp32 master weights. A model's 16-bit weights are rounded from those.
    """

    module: Callable[[Any], dict[str, Any]]  # the objective, as DDP or ZeRO wraps it
    optimizer: PagedAdamW | AnyOptimizer

    def __init__(self, objective: Objective, plan: Plan, train: Train, group: Group) -> None:
        self.objective, self.plan, self.train, self.group = objective, plan, train, group
        self.model = objective.model
        pinning.failures.clear()  # each run warns once
        self.trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.updates = 0  # the steps that were not skipped
        self.skipped_in_a_row = 0
        self.missed: Counter[str] = Counter()  # by parameter, the updates whose loss did not reach it
        self._reached: set[str] = set()
        self._carry = Carry(plan)
        for name, parameter in self.trainable.items():
            parameter.register_hook(partial(_note_gradient, self._reached, name))
            parameter.register_post_accumulate_grad_hook(_make_dense)  # before the library's own hook
        placement.place_buffers(self.model, plan, group.device)

    @contextmanager
    def micro_step(self, is_last: bool, is_filler: bool) -> Iterator[None]:
        """Surrounds one micro-batch's forward and backward pass."""
        self._carry.before_micro_batch(self._running_sums, is_last)
        with self._accumulating(is_last), frozen_statistics(self.model) if is_filler else nullcontext():
            yield

    def forward(self, batch: Any) -> dict[str, Any]:
        """The batch's loss, and the task's other sums, by name."""
        return self.module(batch)

    def step(self, lr: float) -> float:
        """Clips, updates the weights and clears the gradients. It returns their norm: if not finite, it skipped."""
        # As in a plain loop, a parameter that no rank reached keeps its weight, its moments and its step count.
        unreached = set.intersection(*self.group.gather(self.trainable.keys() - self._reached))
        self._reached.clear()
        self.optimizer.prepare(lr, self.updates, self._lags(unreached))  # sets the rate
        norm = self._step()
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if not self.skipped_in_a_row:
            self.updates += 1
            self.missed.update(unreached)
        return norm

    def saved_parameters(self) -> dict[str, torch.nn.Parameter]:
        """Those that checkpoints and the export hold."""
        return dict(self.model.named_parameters()) if self.objective.task.saves_frozen else self.trainable

    def share_buffers(self) -> None:
        """Gives every rank the first one's buffers, such as BatchNorm's statistics."""
        if self.group.size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Adds the gradients of `loss`. Those of the ranks are averaged."""

    @abstractmethod
    def _step(self) -> float: ...

    @abstractmethod
    def _locate(self, parameter: Tensor) -> Place | None:
        """The optimizer's tensor that holds this rank's part of `parameter`, and where in it."""

    @abstractmethod
    def read(self, name: str, slot: str) -> Tensor:
        """A parameter's whole "weight", or one of the optimizer's `slots`, in fp32 if it trains. It may be no copy."""

    @abstractmethod
    def write(self, name: str, slot: str, value: Tensor) -> None: ...

    @abstractmethod
    def loss_scale(self) -> LossScale | None:
        """None unless the precision is fp16."""

    @abstractmethod
    def set_loss_scale(self, scale: LossScale) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Undoes what the library did to the process, so that another run can follow."""

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Tells the library whether this micro-batch is the step's last, if it needs to know."""
        return nullcontext()

    def _running_sums(self) -> dict[Any, Tensor]:
        """The tensors in which this step's gradients are added up, by keys that last for the run."""
        return {name: p.grad for name, p in self.trainable.items() if p.grad is not None}

    def _make_optimizer(self, most_elements: float = math.inf) -> PagedAdamW | AnyOptimizer:
        train, kind = self.train, traits(self.train)
        groups = parameter_groups(self.objective.task, self.model, train, kind.group_options, most_elements)
        if not kind.pages:
            return AnyOptimizer(groups, kind, self.trainable, self.group)
        if kind.moments == torch.uint8:
            return PagedAdamW8bit(groups, self.trainable, train.lr, **train.optimizer_args)
        return PagedAdamW(groups, train.lr, **train.optimizer_args)

    def _allocate_state(self, stepped: list[Tensor], sharded: bool) -> None:
        if isinstance(self.optimizer, PagedAdamW):
            self.optimizer.follows_edits = self.objective.task.may_edit_weights
            self.optimizer.allocate(stepped, self.plan.paged_share, self.plan.pin_memory)
        else:
            places = {name: self._locate(parameter) for name, parameter in self.trainable.items()}
            self.optimizer.allocate(places, self.train.lr, sharded)

    def _lags(self, unreached: set[str]) -> dict[Tensor, list[Lag]]:
        """Where the optimizer holds parameters that miss this update (None), or have missed some before."""
        lags: dict[Tensor, list[Lag]] = {}
        for name in unreached | self.missed.keys():
            if place := self._locate(self.trainable[name]):
                lags.setdefault(place.tensor, []).append((place.span, None if name in unreached else self.missed[name]))
        return lags


def _note_gradient(reached: set[str], name: str, gradient: Tensor | None) -> None:
    """Not a method: a hook that held the engine would close a cycle through DDP's C++, which is never collected."""
    if gradient is not None:
        reached.add(name)


def _make_dense(parameter: Tensor) -> None:
    """Neither AdamW nor a bucket takes a sparse gradient."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
