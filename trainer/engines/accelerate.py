"""The Accelerate engine, for one GPU or DDP. Every rank holds all the weights and all the optimizer state."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from torch import Tensor

from trainer.core.config import Train
from trainer.core.engine import LossScale
from trainer.core.errors import BadInput
from trainer.core.group import Group
from trainer.core.objective import Objective
from trainer.core.precision import place_parameters, unrounded_weights
from trainer.core.utils import environment
from trainer.engines import gradients
from trainer.engines.any_optimizer import Place
from trainer.engines.base import BaseEngine
from trainer.engines.gradients import gradient_norm, has_reentrant_checkpoint


class AccelerateEngine(BaseEngine):
    def __init__(self, objective: Objective, train: Train, group: Group) -> None:
        super().__init__(objective, train, group)
        settings = objective.settings
        loaded = unrounded_weights(self.trainable, settings)
        place_parameters(self.model, settings, group.device, objective.task)
        self.optimizer = self._make_optimizer()
        self._allocate_state(list(self.trainable.values()), sharded=False)
        self._write_masters(loaded)
        if gradients.can_fuse_accumulation(settings, group.size, objective.task.static_graph):
            gradients.fuse_accumulation(self.model)
        if group.size > 1:
            # DDP all-reduces in parameters' gradient hooks. A constant loss would fire none, and the other ranks would
            # hang, so add one parameter to every loss's autograd graph.
            anchor = next(iter(self.trainable.values()))
            objective.register_forward_hook(lambda _, __, sums: sums | {"loss": _Anchored.apply(sums["loss"], anchor)})
        self.accelerator = make_accelerator(group)
        # Stop Accelerate from passing `device_ids`, with which DDP would move each batch itself and wait for the copy.
        with environment({"ACCELERATE_BYPASS_DEVICE_MAP": "true"}):
            self.module = self.accelerator.prepare_model(objective, device_placement=False)
        self._scale = LossScale() if settings.precision == "fp16" else None
        self._gradients_exist = False

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # Only a step's last micro-batch needs an all-reduce. The run's first micro-batch also does one, because that
        # turns the gradients into views of DDP's buckets. Until then, gradients and buckets both take memory.
        return nullcontext() if last or not self._gradients_exist else self.accelerator.no_sync(self.module)

    def backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            return
        try:
            self.accelerator.backward(loss * self._scale.value if self._scale else loss)
        except RuntimeError as error:
            if self.group.size == 1 or not has_reentrant_checkpoint(loss):
                raise
            raise BadInput(
                "The model runs a backward pass of its own, which DDP cannot follow. Give its checkpoint() calls "
                "use_reentrant=False, or leave them to plan.checkpointing."
            ) from error
        self._gradients_exist = True

    def _step(self) -> float:
        for parameter in self.trainable.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        scale = self._scale.value if self._scale else 1.0
        norm = gradient_norm(p.grad for p in self.trainable.values() if p.grad is not None) / scale
        skipped = not math.isfinite(norm)
        if not skipped:
            clipping = max(1.0, (norm + 1e-6) / self.train_config.clip) if self.train_config.clip else 1.0
            self.optimizer.step(divisor=scale * clipping)
        if self._scale:
            self._scale = self._scale.after(overflow=skipped)
        on_gpu = self.group.device.type == "cuda"
        self.optimizer.zero_grad(set_to_none=gradients.are_freed(self.settings, self.group.size, on_gpu))
        return norm

    def read(self, name: str, slot: str) -> Tensor:
        parameter = self.model.get_parameter(name)
        if name in self.trainable and parameter.numel():
            return self.optimizer.read(parameter, slot)
        return parameter.detach()

    def write(self, name: str, slot: str, value: Tensor) -> None:
        if name in self.trainable and value.numel():
            self.optimizer.write(self.trainable[name], slot, value)
        else:
            self.read(name, slot).copy_(value)

    def loss_scale(self) -> LossScale | None:
        return self._scale

    def set_loss_scale(self, scale: LossScale) -> None:
        self._scale = scale

    def close(self) -> None:
        self.optimizer.finish_copies()
        self.accelerator.free_memory()
        forget_accelerator()

    def _write_masters(self, loaded: dict[str, Tensor]) -> None:
        """Sets the fp32 masters from the `loaded`, unrounded weights, and frees each of those once it is copied."""
        # DDP broadcasts rank 0's weights but not its masters, so every master is broadcast here.
        if self.group.size > 1 and self.settings.half_weights:
            for name, parameter in self.trainable.items():
                loaded[name] = loaded.pop(name, parameter.data)
        while loaded:
            name, weight = loaded.popitem()
            self.write(name, "weight", self.group.broadcast(weight))

    def _locate(self, parameter: Tensor) -> Place:
        numbers = 2 * parameter.numel() if parameter.is_complex() else parameter.numel()
        return Place(parameter, slice(0, numbers))


def make_accelerator(group: Group) -> Accelerator:
    """Creates an Accelerator for this group, ignoring what `accelerate launch` has put in the environment."""
    own: dict[str, str | None] = {name: None for name in os.environ if name.startswith("ACCELERATE_")}
    # On an RTX 4090, Accelerate raises unless these are set. NCCL has already started, so they do not affect it.
    own |= {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    own["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or Accelerate would cut this rank's CPU threads again
    own["LOCAL_RANK"] = str(group.device.index or 0) if group.size > 1 else "-1"
    own |= {"RANK": str(group.rank), "WORLD_SIZE": str(group.size), "LOCAL_WORLD_SIZE": str(group.local_size)}
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=True, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    with environment(own):
        forget_accelerator()
        return Accelerator(cpu=group.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])


def forget_accelerator() -> None:
    """Resets Accelerate's process-wide state, since a later run in this process may need different settings."""
    AcceleratorState._reset_state(reset_partial_state=True)


class _Anchored(torch.autograd.Function):
    """Adds `parameter` to the loss's autograd graph, without changing the loss or giving the parameter a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, parameter: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
