"""The memory model: each rank's bytes, by part and by phase. An engine adds its own. See docs/reference/memory.md."""

import math
from functools import partial

import torch

from trainer.core.activations import PIECE_BYTES
from trainer.core.config import GIB, Train
from trainer.core.optimizer import in_steps
from trainer.core.workers import BATCHES_AHEAD
from trainer.planner.plan import Memory
from trainer.planner.terms import Footprint, Terms
from trainer.planner.trace import Cost
from trainer.runtime.allocator import pinned_bytes

HOST_MARGIN, DEVICE_MARGIN, DISK_MARGIN = 0.05, 0.08, 0.02

# Host memory that does not depend on the model's size. CUDA_RANK_GIB is an estimate; the rest are measured on CPU.
RANK_GIB = 0.35  # Python, torch, the libraries and their caches, in each rank
TRANSFORMERS_GIB = 0.1  # more for a model of that library
CUDA_BUILD_GIB = 0.12  # more for a CUDA build of torch with no GPU, in each rank and in the launcher
WORKER_GIB = 0.01  # the pages that a loader's worker does not share with its rank
MACHINE_GIB = 0.2  # the launcher and wandb's service
CUDA_RANK_GIB = 1.0  # the CUDA driver and NCCL, in each rank
CPU_QUANTIZING_BYTES = 14  # bytes per weight while a CPU quantizes a layer, counted from bitsandbytes' code


def predict(terms: Terms, cost: Cost, accumulates: bool) -> tuple[Memory, Memory, int]:
    """The peaks of the fullest GPU and of a machine's RAM, and the GPU's bytes that settings can change."""
    profile, machine, settings = terms.profile, terms.machine, terms.settings
    host = Footprint(partial(pinned_bytes, settings=settings) if terms.on_gpu and settings.pin_memory else None)
    device = Footprint() if terms.on_gpu else host
    device.during("forward", activations=cost.peak)
    device.during("backward", activations=cost.late_peak)
    device.during("evaluation", activations=cost.evaluation_peak)
    device.hold(weights=profile.buffer_bytes + profile.quantized_bytes)
    _count_offloaded(cost, host)
    terms.count_bytes(device, host, accumulates)
    if profile.quantized:
        _count_quantizing(terms, device)
    # The data is read before the model is loaded, so that phase subtracts everything counted above.
    absent = {part: -size for part, size in host.held.items()}
    host.during("reading", **absent | {"data": profile.reading_bytes})
    _count_runtime(terms, device, host)
    return (
        (device if terms.on_gpu else Footprint()).peak("device memory", 1, machine.device_gib, DEVICE_MARGIN),
        host.peak("host RAM", machine.ranks_per_machine, machine.host_gib, HOST_MARGIN),
        device.adjustable_bytes(),
    )


def _count_offloaded(cost: Cost, host: Footprint) -> None:
    if host.pins:  # torch caches pinned blocks for the next micro-batch; a tensor's last block may be nearly empty
        host.hold(pinned=cost.offloaded, pinned_rounding=cost.offloads * PIECE_BYTES)
    else:
        host.during("forward", activations=cost.offloaded)
        host.during("backward", activations=cost.offloaded / 2)


def _count_quantizing(terms: Terms, device: Footprint) -> None:
    """Each layer is quantized on the GPU, and the other weights are cast there, before any optimizer exists."""
    quantizing = max(terms.profile.quantized) * (4 if terms.on_gpu else CPU_QUANTIZING_BYTES)
    casting = max(terms.profile.frozen, default=0) * terms.width * terms.on_gpu
    device.during("quantizing", **{part: -device.held[part] for part in ("gradients", "optimizer")})
    device.during("quantizing", buffers=max(quantizing, casting) + 4 * terms.trainable)


def _count_runtime(terms: Terms, device: Footprint, host: Footprint) -> None:
    profile, machine = terms.profile, terms.machine
    batch = profile.row_bytes * max(1, terms.settings.micro_batch // profile.row_size)
    # A worker holds the batches that are ready, on a GPU their pinned copies too, and the next one with its rows.
    batches = 1 + profile.workers * (BATCHES_AHEAD * (1 + terms.on_gpu) + 2)
    host.hold(data=profile.data_bytes + batches * batch + max(1, profile.workers) * profile.task.decoding_bytes())
    host.hold(runtime=profile.workers * WORKER_GIB * GIB)
    host.hold(runtime=(RANK_GIB + MACHINE_GIB / machine.ranks_per_machine) * GIB)
    host.hold(runtime=TRANSFORMERS_GIB * GIB * profile.from_transformers)
    if terms.on_gpu:
        host.hold(runtime=CUDA_RANK_GIB * GIB)
        device.hold(runtime=machine.card.runtime_among(machine.count) * GIB)
    elif torch.version.cuda:
        host.hold(runtime=CUDA_BUILD_GIB * (1 + 1 / machine.ranks_per_machine) * GIB)


def predict_disk(terms: Terms) -> Memory:
    """A new checkpoint is written before an old one is deleted, and the export needs a temporary copy."""
    profile, train = terms.profile, terms.config.train
    frozen = (terms.frozen_bytes + profile.quantized_bytes) * profile.task.saves_frozen
    one = sum(profile.trainable) * (4 + terms.state_bytes) + frozen + profile.buffer_bytes
    kept, saves = train.keep * bool(train.save_every) + (train.export == "best"), _most_saves(train)
    disk = Footprint()
    disk.during("saving", checkpoints=one * min(kept + 1, saves))
    disk.during("export", checkpoints=one * min(kept, saves), model=2 * (terms.width * sum(profile.trainable) + frozen))
    return disk.peak("disk", 1, terms.machine.disk_gib, DISK_MARGIN)


def _most_saves(train: Train) -> float:
    """Under `train.export: best`, any evaluation may be saved."""
    intervals = [every for every in (train.save_every, train.export == "best" and train.eval_every) if every]
    if not train.max_steps:
        return math.inf if intervals else 0
    return sum(math.ceil(train.max_steps / in_steps(every, train.max_steps)) for every in intervals)
