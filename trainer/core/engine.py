"""The Engine interface that the loop and checkpoints use. `trainer.engines` has Accelerate and DeepSpeed versions."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.core.config import Train
from trainer.core.group import Group
from trainer.core.objective import Objective

INITIAL_SCALE_POWER = 12
SCALE_WINDOW = 1000  # steps without an overflow, after which the loss scale doubles


@dataclass(frozen=True)
class LossScale:
    """In fp16 the loss is multiplied by `value`, so that small gradients do not round to zero."""

    value: float = 2.0**INITIAL_SCALE_POWER
    good_steps: int = 0  # steps without an overflow since `value` last changed

    def after(self, overflow: bool) -> "LossScale":
        if overflow:
            return LossScale(self.value / 2)
        if self.good_steps + 1 == SCALE_WINDOW:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.good_steps + 1)


class Engine(ABC):
    """Holds the weights, the gradients and the optimizer's state. All ranks call each method together.

    Starting an engine moves the model's weights and buffers to the device, and builds the optimizer.
    The optimizer updates fp32 master weights. With `half_weights`, the model's 16-bit weights are rounded from those.
    """

    def __init__(self, objective: Objective, train: Train, group: Group) -> None:
        self.objective, self.train_config, self.group = objective, train, group
        self.model, self.settings = objective.model, objective.settings
        self.trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.updates = 0  # optimizer updates applied; a step whose gradient norm is not finite is skipped
        self.skipped_in_a_row = 0
        self.missed: Counter[str] = Counter()  # for Adam's step count: the updates in which a parameter had no gradient

    # A step

    @abstractmethod
    def micro_step(self, is_last: bool, is_filler: bool) -> AbstractContextManager[None]:
        """Surrounds one micro-batch's forward and backward pass.

        For a filler (see `MicroBatch`), it must leave BatchNorm's running statistics unchanged.
        """

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Any]:
        """Calls the objective through DDP or ZeRO. Returns the "loss" and other metrics, summed over the batch."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Adds the gradients of `loss` to those of the step so far. In fp16, it scales the loss first."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Updates the weights, and returns the gradient norm from before clipping.

        1. The gradients are by now averaged over the ranks. They are unscaled, and clipped to a norm of `train.clip`.
        2. The optimizer, AdamW by default, updates the masters of each parameter group at `lr` times its "lr_scale".
           If the norm is not finite, it skips the update. A parameter with no gradient on any rank is left unchanged.
        3. The model's weights are set from the masters, and the gradients are cleared.
        """

    # The state that a checkpoint holds

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of the optimizer's state tensors that are shaped like their parameter, such as AdamW's moments."""

    @abstractmethod
    def read(self, name: str, slot: str) -> Tensor:
        """Returns, on every rank, a parameter's unsharded master "weight" or one of its `slots` (fp32 if trainable).

        The tensor may be on the GPU or the CPU, and may be the engine's own memory: copy it to keep it past a step.
        """

    @abstractmethod
    def write(self, name: str, slot: str, value: Tensor) -> None:
        """The reverse of `read`. Every rank passes the unsharded `value`. A "weight" also sets the model's copy."""

    @abstractmethod
    def other_state(self) -> Iterable[tuple[str, Any]]:
        """Returns the optimizer state that `slots` does not cover, as (name, state_dict) pairs."""

    @abstractmethod
    def load_other_state(self, name: str, state: Any) -> None:
        """Restores one (name, state_dict) pair that `other_state` returned."""

    @abstractmethod
    def loss_scale(self) -> LossScale | None:
        """Returns the current loss scale, or None unless the precision is fp16."""

    @abstractmethod
    def set_loss_scale(self, scale: LossScale) -> None: ...

    def saved_parameters(self) -> dict[str, torch.nn.Parameter]:
        """The parameters that checkpoints and the export hold."""
        return dict(self.model.named_parameters()) if self.objective.task.saves_frozen else self.trainable

    def saved_buffers(self) -> dict[str, Tensor]:
        """The buffers that checkpoints hold: all but those that were registered with `persistent=False`."""
        persistent = self.model.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self.model.named_buffers() if name in persistent}

    def broadcast_buffers(self) -> None:
        """Copies rank 0's buffers, such as BatchNorm's running statistics, to every rank."""
        if self.group.size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)

    # Shutdown

    @abstractmethod
    def close(self) -> None:
        """Undoes Accelerate's or DeepSpeed's changes to global state, so that another run can use this process."""
