"""The memory model: each rank's bytes, by part and by phase. docs/memory.md explains every term."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from trainer.batching import BATCHES_AHEAD
from trainer.config import Train
from trainer.objective import DTYPES, weight_dtype
from trainer.optimizer import MOMENTS, split_into_groups
from trainer.planner.hardware import Machine
from trainer.planner.plan import GIB, Memory, Settings
from trainer.planner.profile import Profile
from trainer.shards import SHARD_BYTES

PARTS = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "buffers",
    "pinned",
    "pinned_rounding",
    "data",
    "runtime",
)
HOST_MARGIN, DEVICE_MARGIN, DISK_MARGIN = 0.05, 0.08, 0.02

# Host GiB that do not depend on the model. The first three are measured on CPU; the last is an estimate.
RANK_GIB = 0.5  # Python, torch, the libraries and their caches, in each rank
MACHINE_GIB = 0.25  # the launcher and wandb's service
CUDA_RANK_GIB = 1.0  # the CUDA driver and NCCL, in each rank
NCCL_DEVICE_GIB = 0.4  # an estimate too


@dataclass
class Footprint:
    """One rank's bytes: those held throughout, and those that each phase adds."""

    held: Counter[str] = field(default_factory=Counter)
    phases: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, phase: str | None = None, **parts: float) -> None:
        (self.phases[phase] if phase else self.held).update({name: round(size) for name, size in parts.items()})


def predict(
    profile: Profile,
    machine: Machine,
    settings: Settings,
    deepspeed: dict[str, Any] | None,
    activations: float,
) -> tuple[Memory, Memory]:
    """The peaks of the fullest device and of a machine's RAM."""
    card, host = machine.card, Footprint()
    device = Footprint() if card.is_gpu else host
    if deepspeed:
        _zero(profile, machine.count, settings, deepspeed["zero_optimization"], device, host, card.is_gpu)
    else:
        _ddp(profile, settings, device, host, card.is_gpu)
    device.add(weights=profile.buffer_bytes)
    device.add("training", activations=activations)

    batch = profile.row_bytes * max(1, settings.micro_batch // profile.row_size)
    host.add(data=profile.data_bytes + batch * (1 + BATCHES_AHEAD / 2 * bool(profile.task.loader_threads)))
    host.add(runtime=(RANK_GIB + CUDA_RANK_GIB * card.is_gpu + MACHINE_GIB / machine.ranks_per_machine) * GIB)
    if card.is_gpu:
        device.add(runtime=(card.runtime_gib + NCCL_DEVICE_GIB * (machine.count > 1)) * GIB)
    return (
        _peak("device memory", device if card.is_gpu else Footprint(), 1, machine.device_gib, DEVICE_MARGIN),
        _peak("host RAM", host, machine.ranks_per_machine, machine.host_gib, HOST_MARGIN),
    )


def predict_disk(profile: Profile, machine: Machine, settings: Settings, train: Train) -> Memory:
    """A new checkpoint is whole before an old one goes, and the export passes through a copy."""
    frozen = sum(profile.frozen) * profile.task.saves_frozen * DTYPES[settings.precision].itemsize
    one = (sum(profile.trainable) * 4 * (1 + len(MOMENTS)) + frozen + profile.buffer_bytes) * bool(train.save_every)
    model = sum(profile.trainable) * DTYPES[settings.precision].itemsize + frozen
    saves = math.ceil(train.max_steps / train.save_every) if train.max_steps and train.save_every else math.inf
    disk = Footprint()
    disk.add("saving", checkpoints=one * min(train.keep + 1, saves))
    disk.add("export", checkpoints=one * min(train.keep, saves), model=2 * model)
    return _peak("disk", disk, 1, machine.disk_gib, DISK_MARGIN)


def _ddp(profile: Profile, settings: Settings, device: Footprint, host: Footprint, on_gpu: bool) -> None:
    """Everything whole and in fp32. The gradients are DDP's buckets, and fused AdamW has no temporaries."""
    trainable, largest, half = (
        sum(profile.trainable),
        max(profile.trainable),
        DTYPES[settings.precision].itemsize,
    )
    device.add(weights=4 * trainable + half * sum(profile.frozen), gradients=4 * trainable)
    device.add(optimizer=4 * len(MOMENTS) * trainable)
    if on_gpu:
        host.add("loading", weights=profile.built_bytes + 4 * largest)
    if on_gpu or half == 2:
        host.add("saving", buffers=min(SHARD_BYTES, 4 * trainable) + (4 if on_gpu else 2) * largest)


def _zero(
    profile: Profile,
    ranks: int,
    settings: Settings,
    zero: dict[str, Any],
    device: Footprint,
    host: Footprint,
    on_gpu: bool,
) -> None:
    stage, offload, width = settings.zero_stage, settings.offload != "none", weight_dtype(settings).itemsize
    trainable, largest = sum(profile.trainable), max(profile.trainable)
    share = trainable / ranks
    # The optimizer flattens each group of parameters, and each rank takes its share of every group.
    groups = [sum(group) / ranks for group in split_into_groups(profile.trainable, zero["sub_group_size"] * ranks)]
    group, bucket = max(groups), zero["reduce_bucket_size"] * width
    home = host if offload else device

    def hold(place: Footprint, part: str, blocks: list[float], pinnable: bool = True) -> None:
        if place is host and on_gpu and settings.pin_memory and pinnable:
            rounded = sum(2 ** math.ceil(math.log2(max(block, 1))) for block in blocks)  # as torch's allocator does
            host.add(pinned=sum(blocks), pinned_rounding=rounded - sum(blocks))
        else:
            place.add(**{part: sum(blocks)})

    hold(home, "optimizer", [4 * size for size in groups])  # the master weights
    home.add(optimizer=4 * len(MOMENTS) * share)
    if offload or stage == 3:
        hold(home, "gradients", [4 * size for size in groups] if offload else [])
    if stage == 3:
        hold(host if settings.offload == "all" else device, "weights", [width * size for size in groups])
        hold(
            host if settings.offload == "all" else device,
            "weights",
            [width * size / ranks for size in profile.frozen],
        )
        hold(home, "gradients", [width * share])
        gathered = zero["stage3_prefetch_bucket_size"] + profile.largest_module
        gathered += min(zero["stage3_max_live_parameters"], zero["stage3_max_reuse_distance"])
        device.add(buffers=bucket)
        device.add("training", buffers=width * (min(gathered, trainable + sum(profile.frozen)) + largest))
        home.add("optimizer", buffers=(4 + width) * group)
    else:
        device.add(weights=width * (trainable + sum(profile.frozen)))
        if offload:
            hold(host, "buffers", [width * size for size in groups])  # the new weights, on their way back
            hold(host, "buffers", [width * largest])
            device.add(buffers=width * largest)
        if stage == 1:
            device.add("training", gradients=width * trainable)
            device.add("optimizer", gradients=width * trainable, buffers=bucket + 8 * largest)
        else:
            if offload:
                hold(host, "gradients", [width * size / ranks for size in profile.trainable])
            else:
                device.add("training", gradients=2 * width * share)
                device.add("optimizer", gradients=width * share)
            device.add("training", buffers=bucket * (1 + bool(zero["overlap_comm"])))
            device.add("optimizer", buffers=8 * largest)
    host.add("loading", weights=profile.built_bytes)
    device.add("saving", buffers=4 * largest)
    host.add("saving", buffers=min(SHARD_BYTES, 4 * trainable) + 4 * largest * on_gpu)


def _peak(name: str, footprint: Footprint, ranks: int, limit: float | None, margin: float) -> Memory:
    phase = max(footprint.phases, key=lambda phase: footprint.phases[phase].total(), default="training")
    parts = footprint.held + footprint.phases[phase]
    names = [part for part in (*PARTS, "checkpoints", "model") if parts[part]]
    gib = {part: round(parts[part] * ranks / GIB, 4) for part in names}
    return Memory(name, round(sum(gib.values()), 4), limit and round(limit, 4), margin, phase, gib)
