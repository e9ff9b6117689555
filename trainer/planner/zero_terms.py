"""The bytes and the seconds of each ZeRO stage, and what it cannot hold."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from trainer.config import Config
from trainer.core.config import GIB
from trainer.core.optimizer import split_into_groups
from trainer.core.precision import weight_dtype
from trainer.engines.paged_adamw import state_width
from trainer.planner.layouts import deepspeed_key
from trainer.planner.plan import Plan
from trainer.planner.terms import TENSOR_SECONDS, Footprint, Terms

IMPORT_GIB = 0.03  # of host RAM, measured on CPU
# Counted from the code: the bytes that an update reads and writes for each parameter.
UPDATE_BYTES = 96  # with its buckets, its test for overflow and its norm in fp64
OFFLOADED_UPDATE_BYTES = 50  # the part that the CPU does, under offload
# Estimates. None has been measured on a GPU.
STEP_SECONDS = 3e-3
HOST_COMPUTE = 40e9  # a machine's bytes a second, for its CPU's AdamW
SLOWDOWN = {1: 1, 2: 1.03, 3: 1.15}  # by stage, for copies into buckets and, at stage 3, waits for weights
HOOK_PASSES = {1: 1, 2: 2, 3: 6}  # by stage, the hooks' passes over the parameters in each micro-batch


class ZeroTerms(Terms):
    def __init__(self, *arguments: Any) -> None:
        from trainer.planner.deepspeed_json import generate  # it imports engines/deepspeed/, which a fork may delete

        super().__init__(*arguments)
        settings, config, sizes = self.settings, self.config, self.profile.trainable
        self.stage, self.offloads = settings.zero_stage, settings.offload != "none"
        self.slowdown, self.hook_seconds = SLOWDOWN[self.stage], len(sizes) * TENSOR_SECONDS * HOOK_PASSES[self.stage]
        self.library_config = generate(settings, config.train, self.ranks, sum(sizes), config.deepspeed)
        self._zero = self.library_config["zero_optimization"]

    # Limits

    def obstacle(self) -> str | None:
        profile = self.profile
        if general := super().obstacle():
            return general
        if profile.complex_elements:
            return "ZeRO cannot hold complex parameters. Set plan.engine=accelerate."
        if not (self.optimizer.known_elementwise or deepspeed_key(self.config)):
            return _not_known(self.config)
        if self.stage < 3:
            return None
        if profile.quantized:
            return "ZeRO-3 cannot shard or offload 4-bit weights. Set plan.zero_stage=2, or drop model.quantize."
        if 0 in profile.trainable + profile.frozen:
            return "ZeRO-3 cannot hold a parameter with no elements. Make it a buffer, or set plan.zero_stage=2."
        if profile.is_compiled:
            return "ZeRO-3 cannot run a model that torch.compile has wrapped. Unwrap it, or set plan.zero_stage=2."
        if profile.takes_gradients(self.settings):
            return "ZeRO-3 cannot run a loss that calls torch.autograd itself. Set plan.zero_stage=2, or lower."
        return None

    def is_last_resort(self) -> bool:
        """ZeRO-3 stops a task whose ranks run different modules."""
        from trainer.engines.deepspeed.guards import takes_one_path

        return self.stage == 3 and not takes_one_path(self.profile.task, self.profile.skeleton)

    # Memory

    def optimized(self) -> tuple[int, torch.dtype]:
        """ZeRO holds the masters."""
        return math.ceil(sum(self.profile.trainable) / self.ranks), torch.float32

    def count_bytes(self, device: Footprint, host: Footprint, accumulates: bool) -> None:
        # The optimizer flattens each group of parameters, and each rank takes a shard of every group.
        groups = split_into_groups(self.profile.trainable, self._zero["sub_group_size"] * self.ranks)
        shares = [sum(group) / self.ranks for group in groups]
        home = host if self.offloads else device
        if self.offloads or self.width == 2 or self.stage < 3:  # ZeRO-3's fp32 weights are their own masters
            home.hold_pinnable("optimizer", [4 * share for share in shares])
        self._count_state(list(map(math.ceil, shares)), home, host)
        if self.offloads:
            home.hold_pinnable("gradients", [4 * share for share in shares])
        else:  # a group's gradients are flattened and cast to fp32 for its update
            home.during("optimizer", buffers=(4 if self.width == 4 else 4 + self.width) * max(shares))
        if self.stage == 3:
            self._sharded_weights(device, host, shares)
        else:
            self._whole_weights(device, host, groups, accumulates)
        # The gradient norm is taken in fp64, one parameter's shard at a time.
        as_they_arrive = self.offloads and self.stage == 2
        device.during("backward" if as_they_arrive else "norm", buffers=8 * min(self.largest, max(shares)))
        host.during("loading", weights=self.profile.built_bytes)
        home.during("loading", buffers=4 * max(shares))
        host.hold(runtime=IMPORT_GIB * GIB)
        device.during("saving", buffers=4 * self.largest)  # a whole parameter, gathered
        self._count_saving(host, 4 * self.on_gpu)

    def _bucket_bytes(self) -> int:
        elements = self._zero["reduce_bucket_size"]
        return self.width * (elements if self.on_gpu else min(elements, self.trainable))  # unwritten pages take no RAM

    def _whole_weights(self, device: Footprint, host: Footprint, groups: list[list[int]], accumulates: bool) -> None:
        """Counts the memory of stages 1 and 2, where every rank holds all the weights."""
        width, bucket, ranks = self.width, self._bucket_bytes(), self.ranks
        share_bytes = [width * sum(group) / ranks for group in groups]
        device.hold(weights=width * self.trainable + self.frozen_bytes)
        # A rank keeps the whole gradient of any parameter that overlaps its shard.
        own = sum(min(sum(group), sum(group) / ranks + max(group) * (1 - 1 / ranks)) for group in groups)
        exchange = 2 * bucket + width * self.largest * (ranks > 1)  # the bucket, and a flat copy of what is sent
        if self.offloads:
            host.hold_pinnable("buffers", share_bytes)  # the updated weights, on their way back to the GPU
            device.hold(buffers=width * self.largest / (1 if self.on_gpu else ranks))
            host.hold_pinnable("buffers", [width * self.largest * self.on_gpu])
        self._count_carry(host, self.trainable if self.stage == 1 else self.trainable / ranks if self.offloads else own)
        if self.stage == 1:
            device.during("backward", "exchange", gradients=width * self.trainable)
            device.during("forward", gradients=width * self.trainable if accumulates else 0)
            device.during("exchange", buffers=exchange)
            device.during("norm", "optimizer", gradients=width * (self.trainable if self.offloads else own))
            return
        device.during("forward", "backward", buffers=bucket * bool(self._zero["overlap_comm"]))
        device.during("backward", buffers=exchange)
        if self.offloads:
            host.hold_pinnable("gradients", share_bytes)  # the micro-batches' running sums
        else:  # each micro-batch's gradients are collected apart, then added to the earlier ones
            device.during("backward", "norm", "optimizer", gradients=width * own)
            device.during("forward", "backward", gradients=width * own * accumulates)

    def _sharded_weights(self, device: Footprint, host: Footprint, shares: list[float]) -> None:
        """Counts the memory of stage 3, where the weights are sharded too."""
        zero, width, offloads_weights = self._zero, self.width, self.settings.offload == "all"
        store = host if offloads_weights else device
        store.hold_pinnable("weights", [width * share for share in shares])
        store.hold_pinnable("weights", [width * size / self.ranks for size in self.profile.frozen])
        (host if self.offloads else device).hold_pinnable("gradients", [width * sum(shares)])
        self._count_carry(host, sum(shares))
        kept = min(zero["stage3_max_live_parameters"], zero["stage3_max_reuse_distance"])
        gathered = self.profile.largest_module + zero["stage3_prefetch_bucket_size"] + kept
        if self.ranks > 1 or offloads_weights:  # otherwise a shard is the whole weight, in its place
            device.during("forward", "backward", buffers=width * min(gathered, self.trainable + self.frozen))
            # A gradient is copied as it is reduced. By then a tied weight has freed its partial gradients, which the
            # trace counts, so its copy adds nothing.
            device.during("backward", buffers=width * self.profile.largest_untied)
        device.hold(buffers=self._bucket_bytes())
        if self.on_gpu and not self.offloads:  # the shards are made contiguous by way of the host
            host.during("loading", buffers=width * sum(shares))

    # Time

    def update_seconds(self, memory_speed: float) -> float:
        own = 0 if self.offloads and self.on_gpu else UPDATE_BYTES * sum(self.profile.trainable) / self.ranks
        return own / memory_speed + 2 * len(self.profile.trainable) * TENSOR_SECONDS + STEP_SECONDS

    def offload_seconds(self, micro_batches: int, link_speed: float) -> float:
        if not self.offloads:
            return 0.0
        share = sum(self.profile.trainable) / self.ranks
        copied = (4 + self.width) * share  # fp32 gradients out, and new weights in
        if self.stage > 1:  # the running sum of the gradients lies on the host
            copied += 2 * self.width * share * micro_batches
        if self.settings.offload == "all":
            copied += 2 * self.width * (share + self.frozen / self.ranks) * micro_batches
        adamw = OFFLOADED_UPDATE_BYTES * share * self.machine.ranks_per_machine / HOST_COMPUTE * self.on_gpu
        return copied / link_speed + adamw

    def exchange_seconds(self, micro_batches: int, per_element: float, exposed: Callable[[float], float]) -> float:
        trained, frozen = sum(self.profile.trainable) * per_element, self.frozen * per_element
        return {
            1: 3 * trained,  # an all-reduce after the last backward pass, and an all-gather of the new weights
            2: micro_batches * exposed(2 * trained) + trained,  # an all-reduce in each micro-batch
            3: micro_batches * exposed(3 * trained + 2 * frozen),  # each does a reduce-scatter and two all-gathers
        }[self.stage]


def _not_known(config: Config) -> str:
    return (
        f"ZeRO is right only for an optimizer that works element by element. {config.train.optimizer} did so in a "
        "short trial, but is not known to, so it is sharded only if you set plan.zero_stage or plan.engine=deepspeed."
    )


def possible_saving(plan: Plan, terms: Terms, rows: int) -> str:
    """A sentence on what ZeRO could save. It shards the model's states among the GPUs, but not the activations."""
    profile, held = terms.profile, weight_dtype(plan)
    state = (
        state_width(held, terms.optimizer.moments)
        if terms.optimizer.pages
        else terms.state_bytes + 4 * (held.itemsize == 2)
    )
    states = plan.trainable * (2 * held.itemsize + state) + terms.frozen_bytes
    if terms.optimizer.elementwise and not terms.optimizer.known_elementwise:
        return _not_known(terms.config)
    if not terms.optimizer.elementwise:
        return f"ZeRO is left out, since {terms.config.train.optimizer} does not work element by element."
    if plan.count == 1 and plan.size_unit != "rows":
        return "On one device ZeRO has nothing to shard; only paging or offload can move the model's states."
    if profile.quantized:  # which rules out stage 3
        return "ZeRO can shard only the adapter's gradients and optimizer state, and no 4-bit weight."
    saving = states * (1 - 1 / plan.count) / GIB
    sentence = f"ZeRO could save at most {saving:.1f} GiB a device, of {states / GIB:.1f} GiB of model states"
    plain = profile.cost(replace(plan, checkpointing=False))
    whole = plain.peak / max(plan.micro_batch, profile.row_size) * rows * profile.row_size / GIB
    if plan.size_unit == "rows" and whole > max(states / GIB, 0.1):
        return (
            f"Activations dominate: a device's whole share of a step would take about {whole:.1f} GiB of them. "
            f"{sentence}, and does not shrink activations; micro-batches and checkpointing do."
        )
    return f"{sentence}, and none of the activations."
