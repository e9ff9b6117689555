"""What a layout costs, in bytes and in seconds, and what it cannot hold. See docs/reference/memory.md and time.md.

Sizes are in elements until they are multiplied by a width in bytes: 4 for fp32, or `width`.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch

from trainer.config import Config
from trainer.core.checkpoint import SHARD_BYTES
from trainer.core.config import GIB, Settings
from trainer.core.precision import DTYPES, weight_dtype
from trainer.engines import paging
from trainer.engines.any_optimizer import Traits
from trainer.engines.base import find_obstacle
from trainer.engines.gradients import NORM_PIECE, count_carries
from trainer.engines.paged_adamw import chunk_elements, state_dtypes, state_width
from trainer.planner.plan import Memory
from trainer.planner.profile import Profile
from trainer.runtime.limits import Machine

PARTS = "weights gradients optimizer activations buffers pinned pinned_rounding data runtime checkpoints model".split()  # noqa: SIM905

TENSOR_SECONDS = 5e-5  # Python's time for each parameter tensor, in a loop over them; an estimate
ADAMW_BYTES = 8
# Other optimizers take these bytes for each element of the tensor being updated: its fp32 gradient and temporaries.
STEP_BYTES = 16

# Counted from the code: the bytes that an update reads and writes for each parameter, by the weights' dtype.
UPDATE_BYTES = {torch.float32: 36, torch.float16: 46, torch.bfloat16: 68}
EDIT_BYTES = {torch.float32: 0, torch.float16: 22, torch.bfloat16: 8}  # extra, to detect a task's edits
SAVED_BY_8_BITS = 16


@dataclass
class Footprint:
    """One rank's bytes in one memory: those held throughout, and those that each phase adds."""

    pins: Callable[[float], int] | None = None  # gives the bytes that a pinned block takes
    held: Counter[str] = field(default_factory=Counter)
    phases: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def hold(self, **parts: float) -> None:
        self.held.update({name: round(size) for name, size in parts.items()})

    def during(self, *phases: str, **parts: float) -> None:
        for phase in phases:
            self.phases[phase].update({name: round(size) for name, size in parts.items()})

    def hold_pinnable(self, part: str, blocks: Sequence[float]) -> None:
        if not self.pins:
            self.hold(**{part: sum(blocks)})
            return
        self.hold(pinned=sum(blocks), pinned_rounding=sum(map(self.pins, blocks)) - sum(blocks))

    def adjustable_bytes(self) -> int:
        """The peak, not counting the runtime and the input data, which no setting changes."""
        totals = (self.held + phase for phase in self.phases.values())
        return max(parts.total() - parts["runtime"] - parts["data"] for parts in totals)

    def peak(self, name: str, ranks: int, limit: float | None, margin: float) -> Memory:
        phase = max(self.phases, key=lambda phase: self.phases[phase].total(), default="forward")
        parts = self.held + self.phases[phase]
        gib = {part: round(parts[part] * ranks / GIB, 4) for part in PARTS if parts[part]}
        return Memory(name, round(sum(gib.values()), 4), limit and round(limit, 4), margin, phase, gib)


class Terms(ABC):
    """The memory and time that one rank spends on a layout."""

    slowdown = 1.0  # how many times longer the engine makes a micro-batch take on a GPU
    hook_seconds = 0.0  # spent in the engine's Python hooks, in each micro-batch
    library_config: dict[str, Any] | None = None  # what the engine will give its library

    def __init__(
        self, settings: Settings, config: Config, profile: Profile, machine: Machine, optimizer: Traits
    ) -> None:
        self.settings, self.config, self.profile, self.machine = settings, config, profile, machine
        self.on_gpu, self.ranks = machine.card.is_gpu, machine.count
        self.trainable, self.frozen, self.largest = sum(profile.trainable), sum(profile.frozen), max(profile.trainable)
        self.trainable += profile.complex_elements  # a complex weight is two real ones
        self.width, self.optimizer = DTYPES[settings.precision].itemsize, optimizer
        # The optimizer's bytes for a parameter, without its master. Beside Muon, AdamW updates all but the matrices.
        own = profile.matrix_elements / self.trainable if optimizer.matrices_only else 1
        self.state_bytes = own * optimizer.state_bytes + (1 - own) * ADAMW_BYTES
        self.frozen_bytes = self.frozen * (4 if profile.task.frozen_in_fp32 else self.width)

    # Limits

    def obstacle(self) -> str | None:
        """Why this layout cannot train this model, and how to fix that. None if it can."""
        return find_obstacle(self.settings, self.profile.task, self.config.train, self.optimizer)

    def is_last_resort(self) -> bool:
        """Whether it may fail in a way that no trace can rule out."""
        return False

    # Memory

    @abstractmethod
    def count_bytes(self, device: Footprint, host: Footprint, accumulates: bool) -> None:
        """Adds the weights, the gradients, the optimizer's state and the engine's buffers."""

    @abstractmethod
    def optimized(self) -> tuple[int, torch.dtype]:
        """The elements that this rank's optimizer is handed, and their dtype."""

    def pageable_bytes(self) -> tuple[int, int]:
        """The bytes of optimizer state that can be paged, and of the staging buffers that paging needs on the GPU."""
        elements, dtype = self.optimized()
        width = state_width(dtype, self.optimizer.moments)
        return width * elements, paging.STAGING_BUFFERS * width * chunk_elements(elements)

    def _count_state(self, sizes: list[int], home: Footprint, host: Footprint) -> None:
        """Adds the optimizer's state for tensors of `sizes`: to `home`, or to `host` as far as it is paged."""
        dtype = self.optimized()[1]
        if not self.optimizer.pages:
            masters = 4 * sum(sizes) * (dtype.itemsize == 2)
            home.hold(optimizer=self.state_bytes * sum(sizes) + masters)
            stepped = STEP_BYTES * min(self.largest, max(sizes))
            # Unless its updates are known to be separable, the optimizer is given all the fp32 gradients at once.
            home.during("optimizer", buffers=stepped + masters * (not self.optimizer.separable))
            return
        share, width = self.settings.paged_share, state_width(dtype, self.optimizer.moments)
        paged = list(compress(sizes, paging.choose_paged(sizes, share))) if share else []
        # Paging moves whole tensors, so a GPU keeps at most this fraction, however the engine splits them.
        home.hold(optimizer=width * ((1 - share) * sum(sizes) if self.on_gpu else sum(sizes) - sum(paged)))
        home.hold(optimizer=(self.state_bytes - 2 * self.optimizer.moments.itemsize) * sum(sizes))  # 8-bit scales
        if not paged:
            return
        home.hold(buffers=paging.STAGING_BUFFERS * width * chunk_elements(sum(sizes)))
        host.hold(**{"pinned" if host.pins else "optimizer": width * sum(paged)})
        if host.pins:
            slots = state_dtypes(dtype, self.optimizer.moments).values()
            tensors = [paging.aligned(size) * slot.itemsize for size in paged for slot in slots]
            host.hold(pinned_rounding=sum(paging.pack_blocks(tensors)[0]) - width * sum(paged))

    def _count_carry(self, host: Footprint, elements: float) -> None:
        """Adds the fp32 sums in host RAM into which a step with many micro-batches carries its 16-bit gradients."""
        rows_at_once = max(1, self.settings.micro_batch // self.profile.row_size)
        if count_carries(self.settings, math.ceil(self.config.train.batch_size / self.ranks / rows_at_once)):
            host.hold(**{"pinned" if host.pins else "gradients": 4 * elements})

    def _count_saving(self, host: Footprint, largest_width: int) -> None:
        """The first rank fills a file's worth of tensors before it writes them."""
        held = min(SHARD_BYTES, 4 * self.trainable) + largest_width * self.largest
        host.during("saving", buffers=held / self.machine.ranks_per_machine)

    # Time, in seconds a step

    @abstractmethod
    def update_seconds(self, memory_speed: float) -> float: ...

    def carry_seconds(self, micro_batches: int, link_speed: float) -> float:
        """The time to add 16-bit gradients into their fp32 sums, which travel from host RAM to the GPU and back."""
        elements = self.trainable / (self.ranks if self.settings.zero_stage > 1 else 1)
        return count_carries(self.settings, micro_batches) * 8 * elements / link_speed

    def offload_seconds(self, micro_batches: int, link_speed: float) -> float:
        return 0.0

    @abstractmethod
    def exchange_seconds(self, micro_batches: int, per_element: float, exposed: Callable[[float], float]) -> float:
        """The time spent in communication between ranks.

        `per_element` is an all-gather's time for one element. `exposed(seconds)` is the part that compute does not
        hide.
        """


class AccelerateTerms(Terms):
    def count_bytes(self, device: Footprint, host: Footprint, accumulates: bool) -> None:
        """Nothing is sharded. DDP needs no buffers, since the gradients are views of its buckets."""
        half, gradients = self.settings.half_weights, weight_dtype(self.settings).itemsize * self.trainable
        device.hold(weights=gradients + self.frozen_bytes, gradients=gradients)
        self._count_state(self.profile.trainable, device, host)
        self._count_carry(host, self.trainable)
        if half:
            device.during("optimizer", buffers=9 * chunk_elements(self.trainable) * self.optimizer.pages)
            device.during("norm", buffers=4 * min(self.largest, NORM_PIECE) * (not self.on_gpu))
        if self.on_gpu:
            host.during("loading", weights=self.profile.built_bytes + 4 * self.largest)
        elif half:  # the loaded fp32 weights are freed before any gradient exists
            host.during("loading", weights=max(0, self.profile.built_bytes - gradients))
        if self.on_gpu or self.width == 2:  # otherwise the files are written straight from the weights
            self._count_saving(host, 6 if half else 4 if self.on_gpu else 2)

    def optimized(self) -> tuple[int, torch.dtype]:
        return sum(self.profile.trainable), weight_dtype(self.settings)

    def update_seconds(self, memory_speed: float) -> float:
        elements, dtype = self.optimized()
        passes = 1 + self.settings.half_weights + (0 if self.optimizer.pages else 3)  # in Python, over the tensors
        python = passes * len(self.profile.trainable) * TENSOR_SECONDS
        moved = UPDATE_BYTES[dtype] - SAVED_BY_8_BITS * (self.optimizer.moments == torch.uint8)
        moved += EDIT_BYTES[dtype] * self.profile.task.may_edit_weights
        return moved * elements / memory_speed + python

    def exchange_seconds(self, micro_batches: int, per_element: float, exposed: Callable[[float], float]) -> float:
        """One all-reduce, during the last backward pass."""
        return exposed(2 * sum(self.profile.trainable) * per_element)
