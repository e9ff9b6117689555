"""The time model: a step's seconds on one GPU, by what they are spent on. See docs/reference/time.md."""

import math
from dataclasses import astuple, dataclass

from trainer.core.precision import weight_dtype
from trainer.engines.gradients import can_fuse_accumulation
from trainer.planner.terms import Terms
from trainer.planner.trace import Cost
from trainer.runtime.cards import Speeds

# Fitted to the published runs of benchmarks/published.py.
LAUNCH_SECONDS = 1.5e-5  # for Python to start a kernel on a GPU
ATTENTION_RATE, CONVOLUTION_RATE = 0.7, 0.5  # as fractions of a large matrix product's
# With both directions busy, PCIe 4.0 carries 11 to 19 GB/s to a GPU and 24 back, where it carries 25 one way:
# https://github.com/NVIDIA/nvbandwidth/issues/11 and /15.
BOTH_WAYS = 0.7
# Estimates.
CPU_CALL_SECONDS = 1e-5  # for Python to start a kernel on the CPU
KERNEL_SECONDS = 3e-6  # a GPU's fixed cost to start and finish a kernel
HOST_COPY = 100e9  # a machine's bytes a second, for all its PCIe copies
NETWORK = 10e9  # bytes a second between machines
OVERLAP = 0.5  # the fraction of a micro-batch's time that communication can overlap with
HIDDEN = 0.7  # at most this fraction of the communication is hidden, since its kernels use the GPU too


@dataclass(frozen=True)
class StepTime:
    """Seconds. What overlaps with the GPU's own work is not counted."""

    compute: float  # forward and backward passes
    update: float
    paging: float  # the optimizer's state, over PCIe
    activations: float  # those that are offloaded, over PCIe
    offload: float  # an engine's own offload: its copies over PCIe, and the update on the CPU
    exchange: float  # between the ranks

    @property
    def total(self) -> float:
        return sum(astuple(self))


def predict(terms: Terms, speeds: Speeds, cost: Cost, traced_size: float, step_size: float) -> StepTime:
    """`cost` is that of `traced_size` rows or tokens, and a GPU takes `step_size` of them in a step."""
    count = math.ceil(step_size / terms.settings.micro_batch)
    micro_batch = _micro_batch(terms, speeds, cost, step_size / count / traced_size)
    update, to_host = terms.update_seconds(speeds.memory), _to_host(terms, speeds)
    return StepTime(
        compute=count * micro_batch + terms.carry_seconds(count, to_host),
        update=update,
        paging=_paging(terms, to_host, update),
        activations=2 * cost.offloaded * step_size / traced_size / to_host,
        offload=terms.offload_seconds(count, to_host),
        exchange=_exchange(terms, speeds, count, micro_batch),
    )


def _micro_batch(terms: Terms, speeds: Speeds, cost: Cost, scale: float) -> float:
    """One micro-batch's seconds. `scale` is its size divided by that of the traced micro-batch."""
    settings, profile, width = terms.settings, terms.profile, terms.width
    trainable, held, passes = sum(profile.trainable), weight_dtype(settings).itemsize, 2 + settings.checkpointing
    is_fused = can_fuse_accumulation(settings, terms.ranks, profile.task.static_graph)

    # These bytes move however small the micro-batch is: some inside its matmuls, and some in separate kernels.
    weights = passes * width * (trainable + terms.frozen + sum(profile.quantized))
    gradients = width * trainable * (2 if is_fused else 1)
    casts = min(cost.traffic, passes * (held + width) * trainable * (held != width))  # autocast's
    adding = 0 if is_fused else 3 * held * trainable
    dequantizing = passes * (profile.quantized_bytes + width * sum(profile.quantized))

    arithmetic, reading = scale * cost.flops / speeds.products, (weights + gradients) / speeds.memory
    others = (casts + adding + dequantizing + scale * (cost.traffic - casts)) / speeds.memory
    if not terms.on_gpu:
        return arithmetic + reading + others + cost.kernels * CPU_CALL_SECONDS + terms.hook_seconds

    slower = cost.attention_flops * (1 / ATTENTION_RATE - 1) + cost.convolution_flops * (1 / CONVOLUTION_RATE - 1)
    # A GPU reads the weights while it multiplies, so the longer of the two hides most of the other.
    products = math.hypot(arithmetic + scale * slower / speeds.products, reading)
    busy = (products + others) * terms.slowdown + cost.kernels * KERNEL_SECONDS
    python = cost.kernels * LAUNCH_SECONDS + terms.hook_seconds
    speedup = terms.machine.card.compile_speedup if settings.compile else 1
    return max(busy, python) / speedup  # a GPU works while Python runs ahead


def _paging(terms: Terms, to_host: float, update: float) -> float:
    """Pinned copies run both ways at once, and pageable ones take turns. On a GPU, both overlap the update."""
    one_way = terms.settings.paged_share * terms.pageable_bytes()[0] / to_host
    if not terms.on_gpu:
        return 2 * one_way
    return max(0.0, one_way * (1 / BOTH_WAYS if terms.settings.pin_memory else 2) - update)


def _exchange(terms: Terms, speeds: Speeds, count: int, micro_batch: float) -> float:
    machine = terms.machine
    speed = speeds.link / (1 if machine.card.peer_to_peer else 2)  # or each copy passes through the host
    speed = 1e9 * machine.card.nvlink_gbs if machine.card.nvlink_gbs else speed
    speed = min(speed, NETWORK) if machine.machines > 1 else speed

    def exposed(seconds: float) -> float:
        return seconds - min(HIDDEN * seconds, OVERLAP * micro_batch) * terms.on_gpu

    per_element = weight_dtype(terms.settings).itemsize * (1 - 1 / machine.count) / speed
    return terms.exchange_seconds(count, per_element, exposed)


def _to_host(terms: Terms, speeds: Speeds) -> float:
    if not terms.on_gpu:
        return speeds.memory / 2
    link = min(speeds.link, HOST_COPY / 2 / terms.machine.ranks_per_machine)
    return link if terms.settings.pin_memory else link / 2
