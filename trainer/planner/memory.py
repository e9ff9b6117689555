"""The memory model: each rank's bytes, by part and by phase. See docs/reference/memory.md.

Sizes are in elements until they are multiplied by a width in bytes: 4 for fp32, or `run.width`.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch

from trainer.config import Config
from trainer.core.activations import PIECE_BYTES
from trainer.core.checkpoint import PART_BYTES
from trainer.core.config import GIB, Settings
from trainer.core.optimizer import in_steps, split_into_groups
from trainer.core.precision import DTYPES, weight_dtype
from trainer.core.workers import BATCHES_AHEAD
from trainer.engines import paging
from trainer.engines.any_optimizer import Traits
from trainer.engines.gradients import NORM_PIECE, are_freed, count_carries
from trainer.engines.paged_adamw import chunk_elements, state_dtypes, state_width
from trainer.planner.plan import Memory
from trainer.planner.profile import Profile
from trainer.planner.trace import Cost
from trainer.runtime.allocator import pinned_bytes
from trainer.runtime.limits import Machine

HOST_MARGIN, GPU_MARGIN, DISK_MARGIN = 0.05, 0.08, 0.02
PARTS = "weights gradients optimizer activations buffers pinned pinned_rounding data runtime checkpoints model".split()  # noqa: SIM905

# Host RAM that does not depend on the model's size. CUDA_RANK_GIB is an estimate; the rest are measured on CPU.
RANK_GIB = 0.35  # Python, torch, the libraries and their caches, in each rank
TRANSFORMERS_GIB = 0.1  # extra for a transformers model
DEEPSPEED_GIB = 0.03  # extra for importing DeepSpeed
CUDA_BUILD_GIB = 0.12  # extra for a CUDA build of torch that runs on the CPU, in each rank and in the launcher
FIRST_WORKER_GIB, WORKER_GIB = 0.07, 0.01  # for a rank's first loader worker, and for each further one
MACHINE_GIB = 0.2  # the launcher and wandb's service
CUDA_RANK_GIB = 1.0  # the CUDA driver and NCCL, in each rank

# Bytes per parameter element.
ADAMW_BYTES = 8
STEP_BYTES = 16  # while an optimizer other than the built-in AdamW updates a tensor: its fp32 gradient and temporaries
CPU_QUANTIZING_BYTES = 14  # while a CPU quantizes a layer, counted from bitsandbytes' code


class PlannedRun:
    """One candidate run (model, settings and machine), with the sizes that the memory and time models both need."""

    def __init__(
        self, settings: Settings, config: Config, profile: Profile, machine: Machine, optimizer: Traits
    ) -> None:
        self.settings, self.config, self.profile = settings, config, profile
        self.machine, self.optimizer = machine, optimizer
        self.on_gpu = machine.card.is_gpu
        self.ranks = machine.count
        self.stage = settings.zero_stage
        self.offloads = settings.offload != "none"
        self.width = DTYPES[settings.precision].itemsize
        self.trainable = sum(profile.trainable) + profile.complex_elements  # a complex element counts as two
        self.largest = max(profile.trainable)
        self.frozen = sum(profile.frozen)
        self.frozen_bytes = self.width * self.frozen + (4 - self.width) * profile.frozen_in_fp32
        # Optimizer state per parameter, without the master weight. Muon updates only matrices, and AdamW the rest.
        own = profile.matrix_elements / self.trainable if optimizer.matrices_only else 1
        self.state_bytes = own * optimizer.state_bytes + (1 - own) * ADAMW_BYTES
        # The elements that this rank's optimizer updates: all trainable weights or, under ZeRO, this rank's shard.
        self.optimized = math.ceil(self.trainable / self.ranks) if self.stage else sum(profile.trainable)
        self.optimized_dtype = torch.float32 if self.stage else weight_dtype(settings)
        # The bytes of optimizer state that can be paged to host RAM, and of the GPU buffers that it is copied through.
        self.paged_width = state_width(self.optimized_dtype, optimizer.moments)
        self.pageable_bytes = self.paged_width * self.optimized
        self.staging_bytes = paging.STAGING_BUFFERS * self.paged_width * chunk_elements(self.optimized)

    @cached_property
    def deepspeed(self) -> dict[str, Any]:
        """The JSON that DeepSpeed will be given."""
        # Imported here because it needs engines/deepspeed/, which users may delete from their copy of the code.
        from trainer.planner.deepspeed_json import generate

        return generate(self.settings, self.config.train, self.ranks, self.trainable, self.config.deepspeed)


@dataclass
class Footprint:
    """One rank's bytes on a GPU, in host RAM or on disk: those held for the whole run, and those each phase adds."""

    pins: Callable[[float], int] | None = None  # rounds a size up as the pinned allocator does; None if not pinned
    held: Counter[str] = field(default_factory=Counter)
    phases: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def hold(self, **parts: float) -> None:
        self.held.update({name: round(size) for name, size in parts.items()})

    def during(self, *phases: str, **parts: float) -> None:
        for phase in phases:
            self.phases[phase].update({name: round(size) for name, size in parts.items()})

    def hold_pinnable(self, part: str, blocks: Sequence[float]) -> None:
        if self.pins:
            self.hold(pinned=sum(blocks), pinned_rounding=sum(map(self.pins, blocks)) - sum(blocks))
        else:
            self.hold(**{part: sum(blocks)})

    def adjustable_bytes(self) -> int:
        """Returns the peak bytes, not counting the runtime and the input data, which settings cannot reduce."""
        totals = (self.held + phase for phase in self.phases.values())
        return max(parts.total() - parts["runtime"] - parts["data"] for parts in totals)

    def peak(self, name: str, ranks: int, limit: float | None, margin: float) -> Memory:
        phase = max(self.phases, key=lambda phase: self.phases[phase].total(), default="forward")
        parts = self.held + self.phases[phase]
        gib = {part: round(parts[part] * ranks / GIB, 4) for part in PARTS if parts[part]}
        return Memory(name, round(sum(gib.values()), 4), limit and round(limit, 4), margin, phase, gib)


def predict(run: PlannedRun, cost: Cost, accumulates: bool) -> tuple[Memory, Memory, int]:
    """Returns the peaks of the fullest GPU and of one machine's host RAM, and the GPU's `adjustable_bytes`."""
    profile, machine = run.profile, run.machine
    host = Footprint(partial(pinned_bytes, settings=run.settings) if run.on_gpu and run.settings.pin_memory else None)
    gpu = Footprint() if run.on_gpu else host
    gpu.during("forward", activations=cost.peak)
    gpu.during("backward", activations=cost.late_peak)
    gpu.during("evaluation", activations=cost.evaluation_peak)
    gpu.hold(weights=profile.buffer_bytes + profile.quantized_bytes)
    if host.pins:  # torch keeps freed pinned memory, and each offloaded tensor wastes up to PIECE_BYTES of it
        host.hold(pinned=cost.offloaded, pinned_rounding=cost.offloads * PIECE_BYTES)
    else:
        host.during("forward", activations=cost.offloaded)
        host.during("backward", activations=cost.offloaded / 2)
    if run.stage:
        _count_zero(run, gpu, host, accumulates)
    else:
        _count_accelerate(run, gpu, host, accumulates)
    if profile.quantized:
        _count_quantizing(run, gpu)
    # The data is read before the model is loaded, so subtract the memory held so far from the "reading" phase.
    absent = {part: -size for part, size in host.held.items()}
    host.during("reading", **absent, data=profile.reading_bytes)
    _count_runtime(run, gpu, host)
    return (
        (gpu if run.on_gpu else Footprint()).peak("GPU memory", 1, machine.device_gib, GPU_MARGIN),
        host.peak("host RAM", machine.ranks_per_machine, machine.host_gib, HOST_MARGIN),
        gpu.adjustable_bytes(),
    )


def predict_disk(run: PlannedRun) -> Memory:
    """Predicts peak disk use. A new checkpoint is written before an old one is deleted, and the export is copied."""
    profile, train = run.profile, run.config.train
    frozen = run.frozen_bytes + profile.quantized_bytes if profile.task.saves_frozen else 0
    one = sum(profile.trainable) * (4 + run.state_bytes) + frozen + profile.buffer_bytes
    kept = train.keep if train.save_every else 0
    intervals: list[float] = [train.save_every] if train.save_every else []
    if train.export == "best" and train.eval_every:  # any evaluation may then save a checkpoint
        kept += 1
        intervals.append(train.eval_every)
    steps = train.max_steps
    saves = sum(math.ceil(steps / in_steps(every, steps)) if steps else math.inf for every in intervals)
    disk = Footprint()
    disk.during("saving", checkpoints=one * min(kept + 1, saves))
    disk.during("export", checkpoints=one * min(kept, saves), model=2 * (run.width * sum(profile.trainable) + frozen))
    return disk.peak("disk", 1, run.machine.disk_gib, DISK_MARGIN)


# The engines


def _count_accelerate(run: PlannedRun, gpu: Footprint, host: Footprint, accumulates: bool) -> None:
    """Adds the Accelerate engine's memory, with nothing sharded. Gradients are views of DDP's buckets, not copies."""
    half = run.settings.half_weights
    trained_bytes = weight_dtype(run.settings).itemsize * run.trainable
    gpu.hold(weights=trained_bytes + run.frozen_bytes, gradients=trained_bytes)
    if are_freed(run.settings, run.ranks, run.on_gpu) and not accumulates:
        gpu.during("forward", "evaluation", gradients=-trained_bytes)
    _count_optimizer(run, run.profile.trainable, gpu, host)
    _count_fp32_sums(run, host, run.trainable)
    if half and run.optimizer.pages:
        # Per element of the chunk being updated: an fp32 gradient and weight, and 1 byte to detect in-place edits.
        gpu.during("optimizer", buffers=9 * chunk_elements(run.trainable))
    if run.on_gpu:
        host.during("loading", weights=run.profile.built_bytes + 4 * run.largest)
        _count_saving(run, host, 6 if half else 4)
    elif half:
        host.during("norm", buffers=4 * min(run.largest, NORM_PIECE))
        # The fp32 weights from loading are freed before any gradient exists, so subtract the gradients' bytes.
        host.during("loading", weights=max(0, run.profile.built_bytes - trained_bytes))
        _count_saving(run, host, 6)
    elif run.width == 2:  # an fp32 run on a CPU saves straight from its weights, so it needs no buffer
        _count_saving(run, host, 2)


def _count_zero(run: PlannedRun, gpu: Footprint, host: Footprint, accumulates: bool) -> None:
    zero = run.deepspeed["zero_optimization"]
    # The optimizer flattens each group of parameters, and each rank takes a shard of every group.
    groups = split_into_groups(run.profile.trainable, zero["sub_group_size"] * run.ranks)
    shards = [sum(group) / run.ranks for group in groups]
    home = host if run.offloads else gpu  # where the optimizer's state lives
    if run.offloads or run.width == 2 or run.stage < 3:  # ZeRO-3 in fp32 needs no master copy of the weights
        home.hold_pinnable("optimizer", [4 * shard for shard in shards])
    _count_optimizer(run, list(map(math.ceil, shards)), home, host)
    if run.offloads:
        home.hold_pinnable("gradients", [4 * shard for shard in shards])
    else:  # a group's gradients are flattened and cast to fp32 for its update
        home.during("optimizer", buffers=(4 if run.width == 4 else 4 + run.width) * max(shards))
    bucket = zero["reduce_bucket_size"]
    if not run.on_gpu:  # on a CPU, the part of the bucket that is never written takes no RAM
        bucket = min(bucket, run.trainable)
    if run.stage == 3:
        _count_sharded_weights(run, gpu, host, shards)
        gpu.hold(buffers=run.width * bucket)
    else:
        _count_whole_weights(run, gpu, host, groups, run.width * bucket, accumulates)
    # The gradient norm copies one parameter's shard at a time to fp64. Offloaded ZeRO-2 does so during backward.
    gpu.during("backward" if run.offloads and run.stage == 2 else "norm", buffers=8 * min(run.largest, max(shards)))
    host.during("loading", weights=run.profile.built_bytes)
    home.during("loading", buffers=4 * max(shards))
    host.hold(runtime=DEEPSPEED_GIB * GIB)
    gpu.during("saving", buffers=4 * run.largest)  # one parameter, gathered from all ranks
    _count_saving(run, host, 4 if run.on_gpu else 0)


def _count_whole_weights(
    run: PlannedRun, gpu: Footprint, host: Footprint, groups: list[list[int]], bucket_bytes: int, accumulates: bool
) -> None:
    """Adds the weights, gradients and buffers of ZeRO stages 1 and 2, where every rank holds all the weights."""
    width, ranks = run.width, run.ranks
    shard_bytes = [width * sum(group) / ranks for group in groups]
    gpu.hold(weights=width * run.trainable + run.frozen_bytes)
    # A rank keeps the whole gradient of any parameter that overlaps its shard.
    own = sum(min(sum(group), sum(group) / ranks + max(group) * (1 - 1 / ranks)) for group in groups)
    exchange = 2 * bucket_bytes + (width * run.largest if ranks > 1 else 0)  # 2 buckets, 1 gradient's flat copy
    if run.offloads:
        host.hold_pinnable("buffers", shard_bytes)  # the updated weights, on their way back to the GPU
        gpu.hold(buffers=width * run.largest / (1 if run.on_gpu else ranks))
        host.hold_pinnable("buffers", [width * run.largest if run.on_gpu else 0])
    if run.stage == 1:
        _count_fp32_sums(run, host, run.trainable)
        gpu.during("backward", "exchange", gradients=width * run.trainable)
        gpu.during("forward", gradients=width * run.trainable if accumulates else 0)
        gpu.during("exchange", buffers=exchange)
        gpu.during("norm", "optimizer", gradients=width * (run.trainable if run.offloads else own))
        return
    _count_fp32_sums(run, host, run.trainable / ranks if run.offloads else own)
    if run.deepspeed["zero_optimization"]["overlap_comm"]:
        gpu.during("forward", "backward", buffers=bucket_bytes)
    gpu.during("backward", buffers=exchange)
    if run.offloads:
        host.hold_pinnable("gradients", shard_bytes)  # the gradients, accumulated over micro-batches
    else:  # each micro-batch's gradients go into a separate buffer, and are then added to the accumulated ones
        gpu.during("backward", "norm", "optimizer", gradients=width * own)
        gpu.during("forward", "backward", gradients=width * own if accumulates else 0)


def _count_sharded_weights(run: PlannedRun, gpu: Footprint, host: Footprint, shards: list[float]) -> None:
    """Adds the weights, gradients and buffers of ZeRO stage 3, where the weights are sharded too."""
    zero, width = run.deepspeed["zero_optimization"], run.width
    offloads_weights = run.settings.offload == "all"
    store = host if offloads_weights else gpu
    store.hold_pinnable("weights", [width * shard for shard in shards])
    store.hold_pinnable("weights", [width * size / run.ranks for size in run.profile.frozen])
    (host if run.offloads else gpu).hold_pinnable("gradients", [width * sum(shards)])
    _count_fp32_sums(run, host, sum(shards))
    if run.ranks > 1 or offloads_weights:  # otherwise the weights are already whole on the GPU, so none are gathered
        kept = min(zero["stage3_max_live_parameters"], zero["stage3_max_reuse_distance"])
        gathered = run.profile.largest_module + zero["stage3_prefetch_bucket_size"] + kept
        gpu.during("forward", "backward", buffers=width * min(gathered, run.trainable + run.frozen))
        # ZeRO-3 copies each gradient to reduce it. A tied weight's copy does not raise the peak: it takes the place
        # of that weight's partial gradients (one for each use), which the trace already counts.
        gpu.during("backward", buffers=width * run.profile.largest_untied)
    if run.on_gpu and not run.offloads:  # DeepSpeed makes the shards contiguous by copying them through host RAM
        host.during("loading", buffers=width * sum(shards))


# Memory that both engines use


def _count_optimizer(run: PlannedRun, sizes: list[int], home: Footprint, host: Footprint) -> None:
    """Adds the optimizer's state for tensors of `sizes` elements: the paged part to `host`, and the rest to `home`."""
    optimizer, elements = run.optimizer, sum(sizes)
    if not optimizer.pages:
        masters = 4 * elements if run.optimized_dtype.itemsize == 2 else 0
        home.hold(optimizer=run.state_bytes * elements + masters)
        home.during("optimizer", buffers=STEP_BYTES * min(run.largest, max(sizes)))
        if not optimizer.separable:  # its parameters are updated together, so all the fp32 gradients exist at once
            home.during("optimizer", buffers=masters)
        return
    fraction, width = run.settings.paged_share, run.paged_width
    paged = list(compress(sizes, paging.choose_paged(sizes, fraction))) if fraction else []
    # Paging rounds up to whole tensors, so a GPU keeps at most 1 - fraction of the state, however it is grouped.
    home.hold(optimizer=width * ((1 - fraction) * elements if run.on_gpu else elements - sum(paged)))
    home.hold(optimizer=(run.state_bytes - 2 * optimizer.moments.itemsize) * elements)  # the scales of 8-bit moments
    if not paged:
        return
    home.hold(buffers=paging.STAGING_BUFFERS * width * chunk_elements(elements))
    if host.pins:
        dtypes = state_dtypes(run.optimized_dtype, optimizer.moments).values()
        blocks, _ = paging.pack_blocks([paging.aligned(size) * dtype.itemsize for size in paged for dtype in dtypes])
        host.hold(pinned=width * sum(paged), pinned_rounding=sum(blocks) - width * sum(paged))
    else:
        host.hold(optimizer=width * sum(paged))


def _count_fp32_sums(run: PlannedRun, host: Footprint, elements: float) -> None:
    """Adds the fp32 buffers in host RAM into which a step of many micro-batches accumulates its 16-bit gradients."""
    rows_at_once = max(1, run.settings.micro_batch // run.profile.row_size)
    if count_carries(run.settings, math.ceil(run.config.train.batch_size / run.ranks / rows_at_once)):
        host.hold(**{"pinned" if host.pins else "gradients": 4 * elements})


def _count_saving(run: PlannedRun, host: Footprint, largest_width: int) -> None:
    """Adds the host RAM for saving: rank 0 buffers one file's worth of tensors, and a copy of the largest tensor."""
    held = min(PART_BYTES, 4 * run.trainable) + largest_width * run.largest
    host.during("saving", buffers=held / run.machine.ranks_per_machine)


def _count_quantizing(run: PlannedRun, gpu: Footprint) -> None:
    """Adds the phase that quantizes layers and casts other weights on the GPU, before gradients or optimizer exist."""
    quantizing = max(run.profile.quantized) * (4 if run.on_gpu else CPU_QUANTIZING_BYTES)
    casting = max(run.profile.frozen, default=0) * run.width if run.on_gpu else 0
    gpu.during("quantizing", gradients=-gpu.held["gradients"], optimizer=-gpu.held["optimizer"])
    gpu.during("quantizing", buffers=max(quantizing, casting) + 4 * run.trainable)


def _count_runtime(run: PlannedRun, gpu: Footprint, host: Footprint) -> None:
    profile, machine = run.profile, run.machine
    batch = profile.row_bytes * max(1, run.settings.micro_batch // profile.row_size)
    # Each loader worker holds its ready batches (and on a GPU, pinned copies), plus the next batch and its raw rows.
    batches = 1 + profile.workers * (BATCHES_AHEAD * (2 if run.on_gpu else 1) + 2)
    host.hold(data=profile.data_bytes + batches * batch + max(1, profile.workers) * profile.task.decoding_bytes())
    gib = RANK_GIB + MACHINE_GIB / machine.ranks_per_machine
    if profile.workers:
        gib += FIRST_WORKER_GIB + (profile.workers - 1) * WORKER_GIB
    if profile.from_transformers:
        gib += TRANSFORMERS_GIB
    if run.on_gpu:
        gib += CUDA_RANK_GIB
        gpu.hold(runtime=machine.card.runtime_among(machine.count) * GIB)
    elif torch.version.cuda:
        gib += CUDA_BUILD_GIB * (1 + 1 / machine.ranks_per_machine)
    host.hold(runtime=gib * GIB)
