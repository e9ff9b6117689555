"""What the loop and the checkpoints need of an engine. `trainer.engines` has one on Accelerate and one on DeepSpeed."""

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
    good_steps: int = 0  # since the value last changed

    def after(self, overflow: bool) -> "LossScale":
        if overflow:
            return LossScale(self.value / 2)
        if self.good_steps + 1 == SCALE_WINDOW:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.good_steps + 1)


class Engine(ABC):
    """Holds the weights, the gradients and the optimizer's state. All ranks call each method together.

    The optimizer updates fp32 master weights. With `half_weights`, the model's 16-bit weights are rounded from those.
    """

    def __init__(self, objective: Objective, train: Train, group: Group) -> None:
        self.objective, self.train_config, self.group = objective, train, group
        self.model, self.settings = objective.model, objective.settings
        self.trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.updates = 0  # those applied; a step whose gradient norm is not finite is skipped
        self.skipped_in_a_row = 0
        self.missed: Counter[str] = Counter()  # by parameter, the updates with no gradient, for Adam's step count

    # A step

    @abstractmethod
    def micro_step(self, is_last: bool, is_filler: bool) -> AbstractContextManager[None]:
        """Surrounds one micro-batch's forward and backward pass.

        A filler (see `MicroBatch`) must leave BatchNorm's statistics alone.
        """

    @abstractmethod
    def forward(self, batch: Any) -> dict[str, Any]:
        """Calls the objective, through DDP or ZeRO. It returns the batch's "loss" and the task's other sums."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Adds the gradients of `loss` to those of the step so far. In fp16, it scales the loss first."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """The update. It returns the norm that the gradients had before they were clipped.

        1. The gradients are by now averaged over the ranks. They are unscaled, and clipped to a norm of `train.clip`.
        2. The optimizer, AdamW by default, updates the masters of each parameter group at `lr` times its "lr_scale".
           If the norm is not finite, it skips the update. A parameter that no rank's loss reached stays as it is.
        3. The model's weights are set from the masters, and the gradients are cleared.
        """

    # The state that a checkpoint holds

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of the optimizer's tensors that have their parameter's shape, such as AdamW's two moments."""

    @abstractmethod
    def read(self, name: str, slot: str) -> Tensor:
        """Gives every rank a parameter's whole master "weight", or one of its `slots`, in fp32 if it trains.

        The tensor may be on the GPU or the CPU, and may be the engine's own memory: copy it to keep it past a step.
        """

    @abstractmethod
    def write(self, name: str, slot: str, value: Tensor) -> None:
        """The reverse of `read`, with the whole `value` on every rank. A "weight" sets the model's copy too."""

    @abstractmethod
    def other_state(self) -> Iterable[tuple[str, Any]]:
        """Any state of the optimizer that is not in `slots`, as named `state_dict`s."""

    @abstractmethod
    def load_other_state(self, name: str, state: Any) -> None:
        """Takes back one of those."""

    @abstractmethod
    def loss_scale(self) -> LossScale | None:
        """None unless the precision is fp16."""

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
        """Gives every rank the first one's buffers, such as BatchNorm's statistics."""
        if self.group.size > 1:
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, src=0)

    # The end

    @abstractmethod
    def close(self) -> None:
        """Undoes what the library did to the process, so that another run can follow."""
