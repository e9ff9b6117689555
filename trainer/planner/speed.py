"""A rough time for a step. It only ranks the settings within one tier, so round figures serve."""

import math

from trainer.hardware.cards import Card
from trainer.objective import weight_dtype
from trainer.plans import Plan

SHARE_OF_PEAK = 0.5  # of a card's FLOP/s, that training reaches
KERNEL_SECONDS = 1e-5  # to start one
LINK_BYTES_PER_SECOND = 1e10  # PCIe, to another card or to the host


def step_seconds(plan: Plan, card: Card, flops: float, kernels: float, micro_batch: int, size: int) -> float:
    """For a device that takes `size` rows or tokens, of `flops` each, with `kernels` in each micro-batch."""
    weights, gradients = (elements * weight_dtype(plan).itemsize for elements in (plan.parameters, plan.trainable))
    count = math.ceil(size / micro_batch)
    arithmetic = size / count * flops / (SHARE_OF_PEAK * card.tflops * 1e12)
    traffic = (2 * weights + 3 * gradients) / (card.bandwidth_gbs * 1e9)
    starting = kernels * KERNEL_SECONDS * (2 if plan.zero_stage == 3 else 1)
    # A GPU works while the next kernels are being started.
    computing = max(arithmetic + traffic, starting) if card.is_gpu else arithmetic + traffic + starting

    # Stage 2 sends gradients after every micro-batch, and stage 3 also gathers the weights twice.
    per_byte = ((plan.count > 1) + (plan.offload != "none") * (1 if plan.pin_memory else 2)) / LINK_BYTES_PER_SECOND
    sending = per_byte * (gradients * (plan.zero_stage > 1) + 2 * weights * (plan.zero_stage > 2))
    return count * (computing + sending) + per_byte * gradients
