"""What the two engines share: the optimizer, and the bookkeeping around each micro-batch and each update."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.core.activations import frozen_statistics
from trainer.core.config import Settings, Train
from trainer.core.engine import Engine
from trainer.core.errors import BadInput
from trainer.core.group import Group
from trainer.core.objective import Objective
from trainer.core.optimizer import parameter_groups
from trainer.core.precision import place_buffers
from trainer.core.task import Task
from trainer.core.torch_utils import pinning_failures
from trainer.engines.any_optimizer import AnyOptimizer, Place, Traits, traits
from trainer.engines.gradients import Carry
from trainer.engines.paged_adamw import Lag, PagedAdamW, PagedAdamW8bit


class BaseEngine(Engine):
    """The base of both engines. A subclass starts its library, and adds `backward`, `_step`, `read` and `write`."""

    module: Callable[[Any], dict[str, Any]]  # the objective, as DDP or ZeRO wraps it
    optimizer: PagedAdamW | AnyOptimizer

    def __init__(self, objective: Objective, train: Train, group: Group) -> None:
        super().__init__(objective, train, group)
        self._traits = traits(train)
        if obstacle := find_obstacle(self.settings, objective.task, train, self._traits):
            raise BadInput(obstacle)
        pinning_failures.clear()  # so that each run warns once if pinning memory fails
        self._reached: set[str] = set()  # the parameters that have had a gradient in this step
        self._carry = Carry(self.settings)
        for name, parameter in self.trainable.items():
            parameter.register_hook(partial(_note_gradient, self._reached, name))
            parameter.register_post_accumulate_grad_hook(_make_dense)  # must run before DDP's or ZeRO's hooks
        place_buffers(self.model, self.settings, group.device)

    @contextmanager
    def micro_step(self, is_last: bool, is_filler: bool) -> Iterator[None]:
        self._carry.before_micro_batch(self._running_sums, is_last)
        with self._accumulating(is_last), frozen_statistics(self.model) if is_filler else nullcontext():
            yield

    def forward(self, batch: Any) -> dict[str, Any]:
        return self.module(batch)

    def step(self, lr: float) -> float:
        # As in plain PyTorch, a parameter with no gradient on any rank keeps its weight, moments and step count.
        unreached = set.intersection(*self.group.gather(self.trainable.keys() - self._reached))
        self._reached.clear()
        self.optimizer.prepare(lr, self.updates, self._lags(unreached))  # sets the learning rate and Adam's step counts
        norm = self._step()
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if not self.skipped_in_a_row:
            self.updates += 1
            self.missed.update(unreached)
        return norm

    @property
    def slots(self) -> tuple[str, ...]:
        return self.optimizer.slots

    def other_state(self) -> Iterable[tuple[str, Any]]:
        return self.optimizer.saved_state() if isinstance(self.optimizer, AnyOptimizer | PagedAdamW8bit) else ()

    def load_other_state(self, name: str, state: Any) -> None:
        if isinstance(self.optimizer, AnyOptimizer | PagedAdamW8bit):
            self.optimizer.load_state(name, state)

    @abstractmethod
    def _step(self) -> float:
        """Clips the gradients, updates the weights, clears the gradients. Returns the norm; inf or NaN if skipped."""

    @abstractmethod
    def _locate(self, parameter: Tensor) -> Place | None:
        """Returns where this rank's shard of `parameter` is in the optimizer's tensors, or None if it has none."""

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Returns a micro-batch's context, in which a subclass can skip the all-reduce unless it is the `last`."""
        return nullcontext()

    def _running_sums(self) -> dict[Any, Tensor]:
        """Returns the tensors in which this step's gradients accumulate, under keys that are the same at every step."""
        return {name: p.grad for name, p in self.trainable.items() if p.grad is not None}

    def _make_optimizer(self, most_elements: float = math.inf) -> PagedAdamW | AnyOptimizer:
        train, kind = self.train_config, self._traits
        groups = parameter_groups(self.objective.task, self.model, train, kind.group_options, most_elements)
        if not kind.pages:
            return AnyOptimizer(groups, kind, self.trainable, self.group)
        if kind.moments == torch.uint8:
            return PagedAdamW8bit(groups, self.trainable, train.lr, **train.optimizer_args)
        return PagedAdamW(groups, train.lr, **train.optimizer_args)

    def _allocate_state(self, stepped: list[Tensor], sharded: bool) -> None:
        if isinstance(self.optimizer, PagedAdamW):
            self.optimizer.follows_edits = self.objective.task.may_edit_weights
            self.optimizer.allocate(stepped, self.settings.paged_share, self.settings.pin_memory)
        else:
            places = {name: self._locate(parameter) for name, parameter in self.trainable.items()}
            self.optimizer.allocate(places, self.train_config.lr, sharded)

    def _lags(self, unreached: set[str]) -> dict[Tensor, list[Lag]]:
        """Finds the parameters that skip this update or skipped earlier ones, for Adam's bias correction."""
        lags: dict[Tensor, list[Lag]] = {}
        for name in unreached | self.missed.keys():
            if place := self._locate(self.trainable[name]):
                missed = None if name in unreached else self.missed[name]
                lags.setdefault(place.tensor, []).append((place.span, missed))
        return lags


def find_obstacle(settings: Settings, task: Task, train: Train, optimizer: Traits) -> str | None:
    """Returns why these settings would silently go wrong for this task or optimizer, or None. The planner uses it."""
    if settings.paged_share and not optimizer.pages:
        return (
            f"plan.paged_share is {settings.paged_share:g}, but only adamw and adamw_8bit can be paged, with "
            "no argument but betas and eps. Drop one."
        )
    if settings.zero_stage and not optimizer.elementwise:
        return (
            f"ZeRO would cut the weights into flat shards, on which {train.optimizer} would become "
            "another optimizer: it does not work element by element. Set plan.engine=accelerate."
        )
    if settings.zero_stage == 3 and task.has_after_step:
        return "Task.after_step needs the model's whole weights, which ZeRO-3 shards. Set plan.zero_stage=2."
    return None


def _note_gradient(reached: set[str], name: str, gradient: Tensor | None) -> None:
    """Records that a parameter got a gradient. As a method, it would leak the engine in a cycle through DDP's C++."""
    if gradient is not None:
        reached.add(name)


def _make_dense(parameter: Tensor) -> None:
    """Converts a sparse gradient to a dense one, since AdamW and the buckets of DDP and ZeRO need that."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
