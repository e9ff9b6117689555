"""Explains a plan in words: why each choice was made and, if the plan does not fit, which overrides would fix that."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache
from typing import Any

import torch

from trainer import recipe
from trainer.core.config import GIB, Settings
from trainer.core.errors import BadInput
from trainer.core.precision import weight_dtype
from trainer.core.terminal import counted
from trainer.engines.any_optimizer import with_8_bit_moments
from trainer.engines.paged_adamw import state_width
from trainer.planner.layouts import HAS_DEEPSPEED, layout_of
from trainer.planner.plan import Plan
from trainer.planner.profile import Profile
from trainer.planner.search import SIMPLER, UNPROVEN_OPTIMIZER, WORTHWHILE, Candidate, Planner
from trainer.planner.speed import StepTime
from trainer.planner.trace import Cost
from trainer.planner.tracer import MEASURED
from trainer.tasks.loading import Splits, load_task

NOTABLE = 0.1  # if an overhead exceeds this fraction of a step, the plan says how to reduce it
HEAVY_PAGING = 0.25  # if paging exceeds this fraction of a step, the plan says what 8-bit moments would save

Change = dict[str, Any]


def give_reasons(plan: Plan, planner: Planner) -> Iterator[str]:
    requested, profile, card = planner.requested, planner.profile, planner.machine.card
    if fixed := requested.fixed():
        yield f"Kept as you set them: {', '.join(f'{key}={value}'.lower() for key, value in fixed.items())}."
    if requested.precision is None:
        yield {
            "fp32": "fp32, with no GPU.",
            "bf16": f"bf16 over fp32 master weights, because the {card.name} computes in it and needs no loss scale.",
            "fp16": f"fp16 with loss scaling, because capability {card.capability} has no bf16.",
        }[plan.precision]
    if not plan.in_memory:
        yield "Of the settings that are left open, none fit; these come nearest."
    elif planner.failed:
        yield "These settings are leaner than those that ran out of memory."
    else:
        yield from _choices(plan, planner)
    if profile.has_batch_norm and (plan.micro_batch < planner.largest or plan.count > 1):
        rows = counted(min(plan.micro_batch, planner.largest), plan.size_unit)
        yield f"The step is split, so BatchNorm takes its statistics from {rows} at a time, and not from all of a step."
    yield from _activations(plan, planner)
    if plan.compile and requested.compile is None:
        yield f"Compiled, which was measured to be {card.compile_speedup:g} times as fast here."
    if HAS_DEEPSPEED:
        yield _what_zero_saves(plan, planner)
    if profile.method == MEASURED:
        yield f"Activations are measured on real rows: a trace fails ({profile.obstacle})."


def _choices(plan: Plan, planner: Planner) -> Iterator[str]:
    requested, layout = planner.requested, layout_of(plan)
    simplest = [option for option in planner.options if layout_of(option) == planner.layouts[0]]
    if plan.zero_stage and any(option.engine == "accelerate" and planner.is_risky(option) for option in simplest):
        yield f"{layout.name}, because Accelerate's DDP cannot follow the model's checkpoint(use_reentrant=True)."
    elif layout != planner.layouts[0]:
        rival = planner.fastest(simplest) or planner.nearest(simplest)
        yield f"{layout.name}, because {planner.layouts[0].name} {_compared(rival, plan, planner)}."
    elif len(planner.layouts) > 1:
        tried = {layout_of(each) for each in planner.options if not planner.is_risky(each) and planner.usable(each)}
        safe = "" if len(tried) == len(planner.layouts) else " and is safe for this task"
        margin = SIMPLER**2 - 1  # a DeepSpeed plan can get the 2% handicap twice: for its layout and its half weights
        yield f"{layout.name}, because no other layout that fits{safe} is predicted to be over {margin:.0%} faster."

    if layout.takes_fp32_weights and plan.precision != "fp32" and requested.half_weights is None:
        if plan.half_weights:
            outcome = _otherwise(plan, planner, half_weights=False)
            yield f"Half weights beside exact fp32 masters: with fp32 weights, {outcome}."
        elif planner.usable(replace(plan, half_weights=True)):
            yield f"fp32 weights under autocast: with half weights, {_otherwise(plan, planner, half_weights=True)}."
        else:
            yield "fp32 weights under autocast, because the task's loss fails with half weights."

    if plan.paged_share and planner.may_page:
        paged = plan.paged_share * planner.planned_run(plan).pageable_bytes / GIB
        resident = planner.assess(replace(plan, paged_share=0.0))
        yield (
            f"{plan.paged_share:.0%} of the optimizer's state, {paged:.1f} GiB per rank, is paged to host RAM. "
            f"With none paged, this plan {_compared(resident, plan, planner)}."
        )
    if not plan.pin_memory and planner.machine.card.is_gpu and requested.pin_memory is None:
        yield f"Nothing is pinned, because with the allocator's rounding {_otherwise(plan, planner, pin_memory=True)}."
    if requested.micro_batch is None:
        yield f"Micro-batches of {counted(plan.micro_batch, plan.size_unit)} per rank: {_micro_batch(plan, planner)}."


def _micro_batch(plan: Plan, planner: Planner) -> str:
    if planner.profile.task.rows_interact:
        return "all of a rank's rows in a step, since the task's rows interact"
    if plan.micro_batch >= planner.largest:
        return "that is all of a rank's rows in a step"
    if not (doubled := planner.doubled(plan)):
        return "no more, since the activations are not known"
    if planner.speedup(plan, doubled) < WORTHWHILE and not planner.profile.has_batch_norm:
        return f"with {doubled.micro_batch:,}, this plan would gain under {WORTHWHILE - 1:.1%} in speed"
    return f"with {doubled.micro_batch:,}, {_otherwise(plan, planner, micro_batch=doubled.micro_batch)}"


def _activations(plan: Plan, planner: Planner) -> Iterator[str]:
    requested, profile = planner.requested, planner.profile
    blocks = " and ".join(f"{count} {name}" for name, count in profile.blocks.items())
    if not blocks:
        yield (
            "Activation checkpointing would save nothing: the model has no repeated blocks. Task.checkpoint_blocks "
            "can name some."
        )
    elif not plan.checkpointing:
        yield f"No activation checkpointing; it would recompute {blocks} blocks."
    elif requested.checkpointing or requested.offload_activations:
        yield f"Activation checkpointing recomputes {blocks} blocks."
    else:
        without = _otherwise(plan, planner, checkpointing=False, offload_activations=False)
        yield f"Activation checkpointing recomputes {blocks} blocks. Without it, {without}."
    if not plan.offload_activations:
        return
    offloaded = profile.cost(plan).offloaded
    waiting = f"The blocks' inputs, {offloaded / GIB:.1f} GiB per rank, wait in host RAM."
    if not offloaded:
        yield "Activation offload saves nothing here: no checkpointed block takes an input that needs a gradient."
    elif requested.offload_activations:
        yield waiting
    else:
        yield f"{waiting} Otherwise {_otherwise(plan, planner, offload_activations=False)}."


def _otherwise(plan: Plan, planner: Planner, **changes: Any) -> str:
    """Says how `plan` would fare with `changes`. They are traced only if they would win with zero activations."""
    settings = replace(plan, **changes)
    other = planner.fit(settings, planner.profile.cost_if_known(settings))
    if other.fits and planner.score(other.plan) < planner.score(plan):
        other = planner.fit(settings)
    is_bound = not planner.profile.cost_if_known(settings).peak
    return f"this plan {_compared(other, plan, planner, is_bound)}"


def _compared(other: Candidate, plan: Plan, planner: Planner, is_bound: bool = False) -> str:
    """Compares `other` with `plan` in memory or time, as a phrase. `is_bound` says `other` omits its activations."""
    at_least, at_most = ("at least ", "at most ") if is_bound else ("", "")
    for short in (other.plan.device, other.plan.host):
        if short.short_gib and short.limit_gib:
            return (
                f"would need {at_least}{short.peak_gib:.2f} GiB of {short.name}, above the "
                f"{short.limit_gib * (1 - short.margin):.2f} that a margin of {short.margin:.0%} leaves"
            )
    if not other.fits:
        return "would not save enough GPU memory over the plan that ran out"
    longer = planner.speedup(other.plan, plan) - 1
    time = f"take {at_least}{longer:.1%} more time" if longer >= 0 else f"take {at_most}{-longer:.1%} less time"
    if is_bound or other.plan.paged_share == plan.paged_share:
        return f"would {time}"
    return f"would page {other.plan.paged_share:.0%} and {time}"


def _what_zero_saves(plan: Plan, planner: Planner) -> str:
    """Says how much memory ZeRO could save here, or why it cannot help. It shards model states, not activations."""
    run, optimizer, name = planner.planned_run(plan), planner.optimizer, planner.config.train.optimizer
    if not optimizer.elementwise:
        return f"ZeRO is left out, since {name} does not work element by element."
    if not optimizer.known_elementwise:
        return UNPROVEN_OPTIMIZER.format(name)
    if plan.count == 1 and plan.size_unit != "rows":
        return "On one rank ZeRO has nothing to shard; only paging or offload can move the model's states."
    if planner.profile.quantized:  # 4-bit weights rule out stage 3
        return "ZeRO can shard only the adapter's gradients and optimizer state, and no 4-bit weight."
    width = weight_dtype(plan).itemsize
    state_bytes = run.state_bytes + (4 if width == 2 else 0)  # with fp32 master weights
    if optimizer.pages:
        state_bytes = state_width(weight_dtype(plan), optimizer.moments)
    states = (plan.trainable * (2 * width + state_bytes) + run.frozen_bytes) / GIB
    others = states * (1 - 1 / plan.count)  # the other ranks' shards
    saving = f"ZeRO could save at most {others:.1f} GiB per rank, of {states:.1f} GiB of model states"
    whole = planner.profile.cost(plan).peak * planner.largest / max(plan.micro_batch, planner.profile.row_size) / GIB
    if plan.size_unit == "rows" and whole > max(states, 0.1):
        return (
            f"Activations dominate: a rank's whole part of a step would take about {whole:.1f} GiB of them. {saving}, "
            "and does not shrink activations; micro-batches and activation checkpointing do."
        )
    return f"{saving}, and none of the activations."


def explain_time(plan: Plan, time: StepTime, planner: Planner) -> Iterator[str]:
    """Names each large cost other than the GPU's compute, and what would reduce it."""
    on_gpu = planner.machine.card.is_gpu
    over_pcie = " over PCIe" if on_gpu else ""
    link = " over the network" if planner.machine.machines > 1 else over_pcie
    larger_step = "a larger train.batch_size, which spreads it over more rows"
    larger_gpu = "a GPU with more memory"
    pinning = ", or pinned memory" if on_gpu and not plan.pin_memory else ""
    less_paging = larger_gpu if planner.may_page else "a lower plan.paged_share, if that fits"
    no_offload = "plan.offload=auto" if planner.requested.offload else larger_gpu
    # ZeRO-2 and 3 communicate in every micro-batch, so only larger micro-batches reduce that cost.
    can_grow = plan.zero_stage > 1 and plan.micro_batch < planner.largest
    less_exchange = "a larger plan.micro_batch, if that fits" if can_grow else larger_step
    offload = f"Offload, with its copies{over_pcie} and its AdamW on the CPU,"
    for name, seconds, cure in [
        (f"Paging{over_pcie}", time.paging, f"{larger_step}, or {less_paging}{pinning}"),
        (f"Activation offload{over_pcie}", time.activations, f"{larger_gpu}{pinning}"),
        (offload, time.offload, f"{larger_step}, or {no_offload}{pinning}"),
        (f"The exchange between ranks{link}", time.exchange, less_exchange),
    ]:
        if seconds > NOTABLE * time.total:
            yield f"{name} adds {seconds / time.total:.0%} of a step. That fraction falls with {cure}."

    if time.paging > HEAVY_PAGING * time.total and _has_fp32_adamw(planner) and plan.in_memory:
        optimizer = with_8_bit_moments(planner.optimizer)
        other = Planner(planner.config, planner.profile, planner.machine, planner.failed, optimizer)
        other.workload = planner.workload
        with suppress(BadInput):  # raised if the recipe's `plan` keys rule out 8-bit AdamW
            if (found := other.best()).fits:
                saved = 1 - other.step_time(found.plan).total / planner.step_time(plan).total
                yield (
                    f"train.optimizer=adamw_8bit would page {found.plan.paged_share:.0%} of a smaller state, and save "
                    f"{saved:.0%} of a step. It changes the result, so it is left to you."
                )
    if plan.on_full_rows and plan.size_unit != "rows" and plan.in_memory:
        yield "This choice assumes full rows. A run reads the data, and takes the settings that are fastest for it."


def _has_fp32_adamw(planner: Planner) -> bool:
    return planner.optimizer.pages and planner.optimizer.moments == torch.float32


# Suggestions


def suggest(planner: Planner) -> Iterator[list[str]]:
    """Yields overrides that make the run fit, those that keep its result first. Skips supersets of earlier ones."""
    found: list[Change] = []
    for change in _changes(planner):
        if change and not any(earlier.items() <= change.items() for earlier in found):
            with suppress(BadInput):  # the change conflicts with the recipe, or needs a missing library
                if fitting := _fitting(planner, change):
                    found.append(change)
                    yield _overrides(fitting)


def _changes(planner: Planner) -> list[Change]:
    config, task, row_size = planner.config, planner.profile.task, planner.profile.row_size
    freed: Change = {f"plan.{key}": "auto" for key in config.plan.fixed()}
    if config.deepspeed:
        freed["deepspeed"] = {}
    lighter = list(task.lighter_settings()) if config.task else []
    if _has_fp32_adamw(planner):
        lighter.append({"train.optimizer": "adamw_8bit"})
    if task.rows_interact and not planner.requested.micro_batch:
        lighter.append({"plan.micro_batch": range(row_size, planner.largest, row_size)})
    return [freed, {"train.keep": 1}, {"train.save_every": 0}, *lighter, *(freed | each for each in lighter if freed)]


def _fitting(planner: Planner, change: Change) -> Change | None:
    """Returns `change` if the run fits with it, or else None. A range in it becomes the largest value that fits."""

    def planner_with(change: Change) -> Planner:
        config, profile = recipe.load(planner.config, _overrides(change)), planner.profile
        if (config.model, config.data) != (planner.config.model, planner.config.data):
            profile = Profile(Splits(load_task(config), config.train.seed, config.hardware.workers), profile.on_gpu)
        return Planner(config, profile, planner.machine)

    key = next((key for key, value in change.items() if isinstance(value, range)), None)
    if key is None:
        return change if planner_with(change).anything_fits() else None
    largest = _largest(cache(lambda value: planner_with(change | {key: value})), change[key])
    return None if largest is None else change | {key: largest}


def _largest(planner_at: Callable[[int], Planner], values: range) -> int | None:
    """Returns the largest of `values` that fits. Tracing is slow, so each guess is interpolated from two traces."""
    low, high = values.start, values.stop
    if not values or not planner_at(low).anything_fits():
        return None

    def looks_too_large(value: int) -> bool:
        def interpolated(settings: Settings) -> Cost:
            ends = [planner_at(low), planner_at(high)]
            first, last = (astuple(end.profile.cost(replace(settings, micro_batch=end.smallest))) for end in ends)
            return Cost(*(a + (b - a) * (value - low) / (high - low) for a, b in zip(first, last, strict=True)))

        return not planner_at(low).anything_fits(interpolated)

    while count := bisect_left(range(low + values.step, high, values.step), True, key=looks_too_large):
        tried = low + count * values.step
        if planner_at(tried).anything_fits():
            low = tried
        else:
            high = tried
    return low


def _overrides(change: Change) -> list[str]:
    return [f"{key}={value}" for key, value in change.items()]
