"""The bytes and the seconds of one GPU or DDP."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from trainer.engines.gradients import NORM_PIECE
from trainer.engines.paged_adamw import chunk_elements
from trainer.modeling.placement import weight_dtype
from trainer.planner.terms import TENSOR_SECONDS, Terms

if TYPE_CHECKING:
    from trainer.planner.memory import Footprint

# Counted from the code: the bytes that an update reads and writes for each parameter, by the weights' dtype.
UPDATE_BYTES = {torch.float32: 36, torch.float16: 46, torch.bfloat16: 68}
EDIT_BYTES = {torch.float32: 0, torch.float16: 22, torch.bfloat16: 8}  # more, to find the weights that a task edited
SAVED_BY_8_BITS = 16


class AccelerateTerms(Terms):
    def count_bytes(self, device: "Footprint", host: "Footprint", accumulates: bool) -> None:
        """Everything is whole. The gradients are DDP's buckets."""
        half, gradients = self.settings.half_weights, weight_dtype(self.settings).itemsize * self.trainable
        device.hold(weights=gradients + self.width * self.frozen, gradients=gradients)
        self._count_state(self.profile.trainable, device, host)
        self._count_carry(host, self.trainable)
        if half:
            device.during("optimizer", buffers=9 * chunk_elements(self.trainable) * self.optimizer.pages)
            device.during("norm", buffers=4 * min(self.largest, NORM_PIECE) * (not self.on_gpu))
        if self.on_gpu:
            host.during("loading", weights=self.profile.built_bytes + 4 * self.largest)
        elif half:  # the built weights live until their masters are written, which is before any gradient exists
            host.during("loading", weights=max(0, self.profile.built_bytes - gradients))
        if self.on_gpu or self.width == 2:  # otherwise the files are written straight from the weights
            self._count_saving(host, 6 if half else 4 if self.on_gpu else 2)

    def optimized(self) -> tuple[int, torch.dtype]:
        return sum(self.profile.trainable), weight_dtype(self.settings)

    def update_seconds(self, memory_speed: float) -> float:
        elements, dtype = self.optimized()
        python = (
            len(self.profile.trainable)
            * TENSOR_SECONDS
            * (1 + self.settings.half_weights + 3 * (not self.optimizer.pages))
        )
        moved = UPDATE_BYTES[dtype] - SAVED_BY_8_BITS * (self.optimizer.moments == torch.uint8)
        moved += EDIT_BYTES[dtype] * self.profile.task.may_edit_weights
        return moved * elements / memory_speed + python

    def exchange_seconds(self, micro_batches: int, per_element: float, exposed: Callable[[float], float]) -> float:
        """One all-reduce, during the last backward pass."""
        return exposed(2 * sum(self.profile.trainable) * per_element)
