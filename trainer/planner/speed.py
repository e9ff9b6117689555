"""The time model: predicts a step's seconds on one GPU, broken down by activity. See docs/reference/time.md."""

import math
from dataclasses import dataclass

import torch

from trainer.core.precision import weight_dtype
from trainer.engines.gradients import can_fuse_accumulation, count_carries
from trainer.planner.memory import PlannedRun
from trainer.planner.trace import Cost
from trainer.runtime.cards import Speeds

# Fitted to the published runs of benchmarks/published.py.
LAUNCH_SECONDS = 1.5e-5  # Python's time to launch one GPU kernel
ATTENTION_RATE, CONVOLUTION_RATE = 0.7, 0.5  # their FLOP/s, as fractions of a large matmul's
# The fraction of PCIe's speed left when both directions are busy. PCIe 4.0 then carries 11 to 19 GB/s to a GPU and 24
# back, against 25 in one direction alone: https://github.com/NVIDIA/nvbandwidth/issues/11 and /15.
BOTH_WAYS = 0.7

# Counted from the code: the bytes that an optimizer update reads and writes for each parameter.
UPDATE_BYTES = {torch.float32: 36, torch.float16: 46, torch.bfloat16: 68}  # by the weights' dtype
EDIT_BYTES = {torch.float32: 0, torch.float16: 22, torch.bfloat16: 8}  # extra, to detect in-place weight edits
SAVED_BY_8_BITS = 16
ZERO_UPDATE_BYTES = 96  # including ZeRO's buckets, overflow check and fp64 gradient norm
OFFLOADED_UPDATE_BYTES = 50  # the part that the CPU does, under ZeRO's offload

# Estimates. None has been measured on a GPU.
CPU_CALL_SECONDS = 1e-5  # Python's time to launch one CPU kernel
KERNEL_SECONDS = 3e-6  # a GPU's fixed cost to start and finish a kernel
TENSOR_SECONDS = 5e-5  # Python's time for each parameter tensor, in a loop over them
HOST_COPY = 100e9  # bytes per second, for all of a machine's PCIe copies together
HOST_COMPUTE = 40e9  # bytes per second that a machine's CPUs read and write in AdamW
NETWORK = 10e9  # bytes per second between machines
OVERLAP = 0.5  # the fraction of a micro-batch's time that communication can overlap with
HIDDEN = 0.7  # at most this fraction of communication overlaps with compute, since both run on the GPU
ZERO_STEP_SECONDS = 3e-3
SLOWDOWN = (1, 1, 1.03, 1.15)  # by ZeRO stage, for copies into buckets and, at stage 3, waits for weights
HOOK_PASSES = (0, 1, 2, 6)  # by ZeRO stage: how many Python hooks run per parameter in each micro-batch


@dataclass(frozen=True)
class StepTime:
    """A step's seconds, by activity. Transfer time that overlaps with the GPU's compute is not counted."""

    compute: float  # forward and backward passes
    update: float
    paging: float  # moving paged optimizer state over PCIe
    activations: float  # moving offloaded activations over PCIe
    offload: float  # ZeRO's offload: its copies over PCIe, and the update on the CPU
    exchange: float  # gradient and weight communication between ranks

    @property
    def total(self) -> float:
        return sum(vars(self).values())


def predict(run: PlannedRun, speeds: Speeds, cost: Cost, traced_size: float, step_size: float) -> StepTime:
    """Predicts a step's time. `cost` was traced on `traced_size` rows or tokens; a GPU does `step_size` per step."""
    count = math.ceil(step_size / run.settings.micro_batch)
    micro_batch = _micro_batch(run, speeds, cost, step_size / count / traced_size)
    update = _update(run, speeds)
    host_link = _host_link(run, speeds)
    # Long gradient accumulation keeps fp32 totals in host RAM. Adding to them copies 4 bytes per element each way.
    summed = run.trainable / (run.ranks if run.stage > 1 else 1)
    return StepTime(
        compute=count * micro_batch + count_carries(run.settings, count) * 8 * summed / host_link,
        update=update,
        paging=_paging(run, host_link, update),
        activations=2 * cost.offloaded * step_size / traced_size / host_link,
        offload=_offload(run, host_link, count) if run.offloads else 0.0,
        exchange=_exchange(run, speeds, count, micro_batch),
    )


def _micro_batch(run: PlannedRun, speeds: Speeds, cost: Cost, scale: float) -> float:
    """One micro-batch's seconds. `scale` is its size divided by that of the traced micro-batch."""
    settings, profile, width = run.settings, run.profile, run.width
    trainable = sum(profile.trainable)
    held = weight_dtype(settings).itemsize
    passes = 3 if settings.checkpointing else 2
    is_fused = can_fuse_accumulation(settings, run.ranks, profile.task.static_graph)

    # Bytes read and written whatever the micro-batch's size. The matmuls read `weights` and write `gradients`.
    weights = passes * width * (trainable + run.frozen + sum(profile.quantized))
    gradients = width * trainable * (2 if is_fused else 1)
    casts = min(cost.traffic, passes * (held + width) * trainable) if held != width else 0  # by autocast
    adding = 0 if is_fused else 3 * held * trainable
    dequantizing = passes * (profile.quantized_bytes + width * sum(profile.quantized))

    arithmetic = scale * cost.flops / speeds.products
    reading = (weights + gradients) / speeds.memory
    others = (casts + adding + dequantizing + scale * (cost.traffic - casts)) / speeds.memory
    hooks = len(profile.trainable) * TENSOR_SECONDS * HOOK_PASSES[run.stage]
    if not run.on_gpu:
        return arithmetic + reading + others + cost.kernels * CPU_CALL_SECONDS + hooks

    slower = cost.attention_flops * (1 / ATTENTION_RATE - 1) + cost.convolution_flops * (1 / CONVOLUTION_RATE - 1)
    # A GPU reads the weights while it multiplies, so the two times mostly overlap: hypot is a smooth maximum.
    products = math.hypot(arithmetic + scale * slower / speeds.products, reading)
    busy = (products + others) * SLOWDOWN[run.stage] + cost.kernels * KERNEL_SECONDS
    python = cost.kernels * LAUNCH_SECONDS + hooks
    speedup = run.machine.card.compile_speedup if settings.compile else 1
    return max(busy, python) / speedup  # Python queues kernels while the GPU runs, so the slower one sets the time


def _update(run: PlannedRun, speeds: Speeds) -> float:
    python_loop = len(run.profile.trainable) * TENSOR_SECONDS
    if run.stage:
        moved = 0 if run.offloads and run.on_gpu else ZERO_UPDATE_BYTES * run.trainable / run.ranks
        return moved / speeds.memory + 2 * python_loop + ZERO_STEP_SECONDS
    each = UPDATE_BYTES[run.optimized_dtype]
    if run.optimizer.moments == torch.uint8:
        each -= SAVED_BY_8_BITS
    if run.profile.task.may_edit_weights:
        each += EDIT_BYTES[run.optimized_dtype]
    loops = (2 if run.settings.half_weights else 1) + (0 if run.optimizer.pages else 3)
    return each * run.optimized / speeds.memory + loops * python_loop


def _paging(run: PlannedRun, host_link: float, update: float) -> float:
    """Returns the seconds that paging adds. On a GPU it overlaps the update, and pinned copies go both ways at once."""
    one_way = run.settings.paged_share * run.pageable_bytes / host_link
    if not run.on_gpu:
        return 2 * one_way
    return max(0.0, one_way * (1 / BOTH_WAYS if run.settings.pin_memory else 2) - update)


def _offload(run: PlannedRun, host_link: float, micro_batches: int) -> float:
    shard = run.trainable / run.ranks
    copied = (4 + run.width) * shard  # fp32 gradients out, and new weights in
    if run.stage > 1:  # the gradients accumulate in host RAM, so each micro-batch copies them both ways
        copied += 2 * run.width * shard * micro_batches
    if run.settings.offload == "all":
        copied += 2 * run.width * (shard + run.frozen / run.ranks) * micro_batches
    adamw = OFFLOADED_UPDATE_BYTES * shard * run.machine.ranks_per_machine / HOST_COMPUTE if run.on_gpu else 0
    return copied / host_link + adamw


def _exchange(run: PlannedRun, speeds: Speeds, micro_batches: int, micro_batch: float) -> float:
    card = run.machine.card
    link = speeds.link if card.peer_to_peer else speeds.link / 2  # without peer-to-peer, copies go through host RAM
    if card.nvlink_gbs:
        link = 1e9 * card.nvlink_gbs
    if run.machine.machines > 1:
        link = min(link, NETWORK)
    # The seconds of an all-gather, or of a reduce-scatter. An all-reduce is one of each.
    per_element = weight_dtype(run.settings).itemsize * (1 - 1 / run.ranks) / link
    trained, frozen = sum(run.profile.trainable) * per_element, run.frozen * per_element

    def exposed(seconds: float) -> float:
        """Returns the part of `seconds` of communication that does not overlap with compute."""
        return seconds - min(HIDDEN * seconds, OVERLAP * micro_batch) if run.on_gpu else seconds

    return {
        0: exposed(2 * trained),  # an all-reduce, during the last backward pass
        1: 3 * trained,  # an all-reduce after the last backward pass, and an all-gather of the new weights
        2: micro_batches * exposed(2 * trained) + trained,  # an all-reduce in each micro-batch
        3: micro_batches * exposed(3 * trained + 2 * frozen),  # per micro-batch: a reduce-scatter, two all-gathers
    }[run.stage]


def _host_link(run: PlannedRun, speeds: Speeds) -> float:
    """Returns the bandwidth between a GPU and host RAM, in bytes per second."""
    if not run.on_gpu:
        return speeds.memory / 2
    link = min(speeds.link, HOST_COPY / 2 / run.machine.ranks_per_machine)
    return link if run.settings.pin_memory else link / 2
