"""One device or DDP through Accelerate: fp32 weights, whole on every rank."""

import math
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState
from torch import Tensor

from trainer import optimizer
from trainer.config import Train
from trainer.engines.base import Engine, LossScale, Slot, Update
from trainer.objective import Objective
from trainer.plans import Plan
from trainer.ranks.group import Group


class AccelerateEngine(Engine):
    def __init__(self, objective: Objective, plan: Plan, train: Train, group: Group) -> None:
        super().__init__(objective, plan, train, group)
        self._convert_parameters()
        self.accelerator = _accelerator(group)
        self.module = self.accelerator.prepare_model(objective, device_placement=False)
        self.optimizer = optimizer.build_optimizer(self.trainable, train)
        # Accelerate's own scaler exists only on a GPU.
        self.scaler = torch.amp.GradScaler(
            group.device.type,
            init_scale=2.0**optimizer.INITIAL_SCALE_POWER,
            growth_interval=optimizer.SCALE_WINDOW,
            enabled=plan.precision == "fp16",
        )
        self._gradients_exist = False
        for parameter in self.trainable.values():
            optimizer.state_of(self.optimizer, parameter)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # A gradient becomes a view of DDP's bucket at its first exchange. Until then it is a second copy.
        return nullcontext() if last or not self._gradients_exist else self.accelerator.no_sync(self.module)

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(self.scaler.scale(loss))
        self._gradients_exist = True

    def _step(self, lr: float) -> Update:
        parameters = list(self.trainable.values())
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self.scaler.unscale_(self.optimizer)
        norm = _norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        skipped = not math.isfinite(norm)
        if not skipped:
            optimizer.prepare_step(self.optimizer, lr, self.updates)
            # The fused kernel divides the gradients by this as it reads them, which clips them for free.
            divisor = max(1.0, (norm + 1e-6) / self.train.clip) if self.train.clip else 1.0
            vars(self.optimizer)["grad_scale"] = torch.tensor(divisor, device=self.group.device)
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=False)
        return Update(norm, skipped)

    def read(self, name: str, slot: Slot) -> Tensor:
        parameter = self.model.get_parameter(name)
        return parameter.detach() if slot == "weight" else self.optimizer.state[parameter][slot]

    def write(self, name: str, slot: Slot, value: Tensor) -> None:
        self.read(name, slot).copy_(value)

    def loss_scale(self) -> LossScale | None:
        state = self.scaler.state_dict()
        return LossScale(state["scale"], state["_growth_tracker"]) if state else None

    def set_loss_scale(self, scale: LossScale) -> None:
        state = {"scale": scale.value, "_growth_tracker": scale.good_steps}
        self.scaler.load_state_dict(self.scaler.state_dict() | state)

    def close(self) -> None:
        self.accelerator.free_memory()
        AcceleratorState._reset_state(reset_partial_state=True)


def _norm(gradients: list[Tensor]) -> float:
    if gradients[0].is_cuda:
        return torch.nn.utils.get_total_norm(gradients).item()
    # On the CPU, torch's norm runs on one thread and loses digits on a large tensor; a dot product does neither.
    return math.sqrt(sum(torch.dot(flat, flat).item() for flat in map(torch.ravel, gradients)))


def _accelerator(group: Group) -> Accelerator:
    """An Accelerator that follows the plan, whatever `accelerate launch` was configured with."""
    own = {key: value for key, value in os.environ.items() if not key.startswith("ACCELERATE_")}
    own |= {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}  # it insists on RTX 4090s; NCCL has already started
    own["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or it shares out the threads again
    own["LOCAL_RANK"] = str(group.device.index or 0) if group.size > 1 else "-1"
    own |= {"RANK": str(group.rank), "WORLD_SIZE": str(group.size), "LOCAL_WORLD_SIZE": str(group.local_size)}
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=True, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    with mock.patch.dict(os.environ, own, clear=True):
        AcceleratorState._reset_state(reset_partial_state=True)
        return Accelerator(cpu=group.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])
