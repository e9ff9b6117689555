"""ZeRO stages 1 to 3, with or without offload, through DeepSpeed's own engine."""

import copy
import math
from contextlib import ExitStack, nullcontext
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor

from trainer.core.config import Train
from trainer.core.engine import LossScale
from trainer.core.group import Group
from trainer.core.objective import Objective
from trainer.core.optimizer import elements
from trainer.core.precision import place_parameters, unrounded_weights
from trainer.engines.any_optimizer import Place
from trainer.engines.base import BaseEngine
from trainer.engines.deepspeed import compat
from trainer.engines.deepspeed.config import base_config
from trainer.engines.deepspeed.guards import Lockstep, ReductionOrder, WeightGuard, takes_one_path
from trainer.engines.paged_adamw import follow_edits


class DeepSpeedEngine(BaseEngine):
    module: Any

    def __init__(self, objective: Objective, train: Train, group: Group, config: dict[str, Any] | None = None) -> None:
        super().__init__(objective, train, group)
        if config is None:
            config = base_config(self.settings, train, group.size, sum(map(elements, self.trainable.values())))
        with ExitStack() as undo:  # undone at once if DeepSpeed fails to start, and otherwise at `close`
            undo.enter_context(compat.adapted(self.settings, group))
            undo.enter_context(compat.process_group(group))
            self._initialize(copy.deepcopy(config))
            undo.callback(self.module.destroy)
            self._undo = undo.pop_all()

    def _initialize(self, config: dict[str, Any]) -> None:
        objective, settings, group = self.objective, self.settings, self.group
        # Turn off DeepSpeed's throughput timer, which would synchronize with the GPU before every micro-batch.
        config.setdefault("timers", {"throughput": {"enabled": False}})
        self._empty = {name for name, p in self.trainable.items() if not elements(p)}
        held = {name: p for name, p in self.trainable.items() if name not in self._empty}  # ZeRO skips empty tensors
        loaded = unrounded_weights(self.trainable, settings)
        if settings.zero_stage == 3:
            compat.shard_weights(objective, settings, config)
        else:
            place_parameters(self.model, settings, group.device, objective.task)
        self.optimizer = self._make_optimizer(config["zero_optimization"]["sub_group_size"] * group.size)
        frozen = [p for p in self.model.parameters() if not p.requires_grad and settings.zero_stage < 3]
        in_fp32 = [(p, p.data) for p in frozen if p.dtype == torch.float32]
        self.module, self.zero, _, _ = deepspeed.initialize(model=objective, optimizer=self.optimizer, config=config)
        for parameter, values in in_fp32:  # restore the frozen fp32 weights, which DeepSpeed has cast to 16 bits
            parameter.data = values
        compat.leave_overflow_to_the_loop(self.zero, settings.zero_stage)
        while loaded:
            name, weight = loaded.popitem()
            self.write(name, "weight", weight)
        self._allocate_state(compat.fp32_shards(self.zero, settings.zero_stage), sharded=True)
        compat.link_state(self.zero, settings.zero_stage)
        self._order = ReductionOrder(self.zero, held, group) if settings.zero_stage < 3 else None
        self._guard = WeightGuard(self.model, settings.compile) if settings.zero_stage == 3 else None
        self._lockstep: Lockstep | None = None
        if settings.zero_stage == 3 and group.size > 1:
            self._lockstep = Lockstep(group, eager=not takes_one_path(objective.task, self.model))
            compat.before_collectives(self.zero, objective, self._lockstep.reach)

    def forward(self, batch: Any) -> dict[str, Any]:
        with self._guard.watching() if self._guard else nullcontext():
            return super().forward(batch)

    def backward(self, loss: Tensor) -> None:
        if loss.grad_fn is None:  # the loss is a constant, but this rank must still join the gradient reduction
            loss = loss.detach().requires_grad_().clone()
        if self._order:
            self._order.before_backward(loss)
        self.module.backward(loss, scale_wrt_gas=False)

    def _running_sums(self) -> dict[Any, Tensor]:
        if self.settings.zero_stage == 1:
            return super()._running_sums()
        return compat.running_sums(self.zero, self.settings.zero_stage)

    def _step(self) -> float:
        if self._order:
            self._order.before_step()
        if self._lockstep:
            self._lockstep.compare("the update")
        for parameter in self.trainable.values():
            self._follow_edits(parameter)
        self.module.step()
        norm = float(self.module.get_global_grad_norm()) if self.module.was_step_applied() else math.inf
        # DeepSpeed reports a norm that is not finite as -1.
        return norm if 0 <= norm < math.inf else math.inf

    def read(self, name: str, slot: str) -> Tensor:
        parameter = self.model.get_parameter(name)
        if name in self._empty:
            return parameter.detach().float()
        if not parameter.requires_grad:
            with deepspeed.zero.GatheredParameters(parameter):
                return parameter.detach().clone()
        if slot == "weight":
            self._follow_edits(parameter)
            return fragments.safe_get_full_fp32_param(parameter)
        self.optimizer.finish_copies()
        return fragments.safe_get_full_optimizer_state(parameter, slot)

    def write(self, name: str, slot: str, value: Tensor) -> None:
        if name in self._empty:
            return
        parameter: Any = self.model.get_parameter(name)
        self.optimizer.finish_copies()
        sharded = self.settings.zero_stage == 3
        if sharded:
            value = compat.own_shard(parameter, value, self.group.rank)
        if slot != "weight":
            setter = fragments.safe_set_local_optimizer_state if sharded else fragments.safe_set_full_optimizer_state
            setter(parameter, value, slot)
        elif sharded:
            fragments.safe_set_local_fp32_param(parameter, value)
            compat.write_shard(parameter, value)
        else:
            fragments.safe_set_full_fp32_param(parameter, value)
            parameter.data.copy_(value)

    def loss_scale(self) -> LossScale | None:
        return compat.loss_scale(self.zero) if self.settings.precision == "fp16" else None

    def set_loss_scale(self, scale: LossScale) -> None:
        compat.set_loss_scale(self.zero, scale)

    def close(self) -> None:
        with self._undo:
            self.optimizer.finish_copies()

    def _follow_edits(self, parameter: Tensor) -> None:
        """Copies a task's in-place edits of a weight to its master. Under ZeRO-3, `WeightGuard` refuses edits."""
        task = self.objective.task
        if task.may_edit_weights and self.settings.zero_stage < 3 and (place := self._locate(parameter)):
            master = place.tensor.detach()[place.span]
            follow_edits(master, parameter.detach().view(-1)[place.offset :][: len(master)].to(master.device))

    def _locate(self, parameter: Tensor) -> Place | None:
        return compat.locate(self.zero, self.settings.zero_stage, parameter, self.group.rank)
