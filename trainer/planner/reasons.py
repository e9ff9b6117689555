"""What a plan says in words: why each choice was made and, if it does not fit, overrides with which it would."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache
from typing import Any

from trainer import recipe
from trainer.core.config import GIB, Settings
from trainer.core.errors import BadInput
from trainer.core.terminal import counted
from trainer.engines.any_optimizer import with_8_bit_moments
from trainer.planner.layouts import HAS_DEEPSPEED, layout_of
from trainer.planner.plan import Plan
from trainer.planner.profile import Profile
from trainer.planner.search import SIMPLER, WORTHWHILE, Candidate, Planner
from trainer.planner.speed import StepTime
from trainer.planner.trace import Cost
from trainer.planner.zero_terms import possible_saving
from trainer.tasks.loading import Splits, load_task

NOTABLE = 0.1  # for a cost above this fraction of a step, the plan says what would shorten it
HEAVY_PAGING = 0.25  # and for paging above this one, what 8-bit moments would save

Change = dict[str, Any]


def give_reasons(plan: Plan, planner: Planner) -> Iterator[str]:
    requested, profile = planner.requested, planner.profile
    if fixed := requested.fixed():
        yield f"Kept as you set them: {', '.join(f'{key}={value}'.lower() for key, value in fixed.items())}."
    if requested.precision is None:
        yield _precision(plan, planner)
    if not plan.in_memory:
        yield "Of the settings that are left open, none fit; these come nearest."
    elif planner.after_failure:
        yield "These settings are leaner than those that ran out of memory."
    else:
        yield from _choices(plan, planner)
    if profile.has_batch_norm and (plan.micro_batch < planner.largest or plan.count > 1):
        rows = counted(min(plan.micro_batch, planner.largest), plan.size_unit)
        yield f"The step is split, so BatchNorm takes its statistics from {rows} at a time, and not from all of a step."
    yield _checkpointing(plan, planner)
    if plan.offload_activations:
        yield _offloaded_activations(plan, planner)
    if plan.compile and requested.compile is None:
        yield f"Compiled, which was measured to be {planner.machine.card.compile_speedup:g} times as fast here."
    if HAS_DEEPSPEED:
        yield possible_saving(plan, planner.terms(plan), planner.rows)
    if profile.method == "measured":
        yield f"Activations are measured on real rows: a trace fails ({profile.obstacle})."


def explain_time(plan: Plan, time: StepTime, planner: Planner, on_full_rows: bool) -> Iterator[str]:
    """Names each large cost other than the GPU's compute, and what would reduce it."""
    requested, machine, on_gpu = planner.requested, planner.machine, planner.machine.card.is_gpu
    spread = ["a larger train.batch_size, which spreads it over more rows"]
    pin, over_pcie = ["pinned memory"] * (on_gpu and not plan.pin_memory), " over PCIe" * on_gpu
    less_paged = "a GPU with more memory" if planner.may_page else "a lower plan.paged_share, if that fits"
    no_offload = "plan.offload=auto" if requested.offload else "a GPU with more memory"
    # ZeRO-2 and 3 communicate in every micro-batch, so only larger micro-batches reduce that cost.
    can_grow = plan.zero_stage > 1 and plan.micro_batch < planner.largest
    larger = ["a larger plan.micro_batch, if that fits"] * can_grow
    link = " over the network" if machine.machines > 1 else over_pcie
    costs = [
        (f"Paging{over_pcie}", time.paging, [*spread, less_paged, *pin]),
        (f"Activation offload{over_pcie}", time.activations, ["a GPU with more memory", *pin]),
        (f"Offload, with its copies{over_pcie} and its AdamW on the CPU,", time.offload, [*spread, no_offload, *pin]),
        (f"The exchange between devices{link}", time.exchange, larger or spread),
    ]
    for name, seconds, cures in costs:
        if seconds > NOTABLE * time.total:
            yield f"{name} adds {seconds / time.total:.0%} of a step. That share falls with {', or '.join(cures)}."
    if time.paging > HEAVY_PAGING * time.total and planner.has_fp32_adamw and plan.in_memory:
        yield from _with_8_bit_moments(plan, planner)
    if on_full_rows and plan.size_unit != "rows" and plan.in_memory:
        yield "This choice assumes full rows. A run reads the data, and takes the settings that are fastest for it."


def _with_8_bit_moments(plan: Plan, planner: Planner) -> Iterator[str]:
    other = copy.copy(planner)
    other.optimizer = with_8_bit_moments(planner.optimizer)
    with suppress(BadInput):  # the recipe asks for a layout that cannot run it
        if (found := other.best()).fits:
            saved = 1 - other.step_time(found.plan).total / planner.step_time(plan).total
            yield (
                f"train.optimizer=adamw_8bit would page {found.plan.paged_share:.0%} of a smaller state, and save "
                f"{saved:.0%} of a step. It changes the result, so it is left to you."
            )


def _precision(plan: Plan, planner: Planner) -> str:
    return {
        "fp32": "fp32, with no GPU.",
        "bf16": f"bf16 over fp32 master weights, because the {plan.card} computes in it and it needs no loss scale.",
        "fp16": f"fp16 with loss scaling, because capability {planner.machine.card.capability} has no bf16.",
    }[plan.precision]


def _choices(plan: Plan, planner: Planner) -> Iterator[str]:
    requested, options = planner.requested, planner.options()
    if len(planner.layouts) > 1:
        simplest = [option for option in options if layout_of(option) == planner.layouts[0]]
        if layout_of(plan) == planner.layouts[0]:
            tried = [o for o in options if not planner.terms(o).is_last_resort() and planner.usable(o)]
            safe = "" if len({*map(layout_of, tried)}) == len(planner.layouts) else " and is safe for this task"
            faster = f"is predicted to be over {SIMPLER**2 - 1:.0%} faster"  # it may need half weights too
            yield f"{layout_of(plan).name}, because no other layout that fits{safe} {faster}."
        else:
            rival = planner.fastest(simplest) or planner.nearest(simplest)
            yield f"{layout_of(plan).name}, because {layout_of(rival.plan).name} {_outcome(rival, plan, planner)}."
    if layout_of(plan).takes_fp32_weights and plan.precision != "fp32" and requested.half_weights is None:
        yield _weights(plan, planner)
    if plan.paged_share and planner.may_page:
        paged = plan.paged_share * planner.terms(plan).pageable_bytes()[0] / GIB
        resident = _outcome(planner.assess(replace(plan, paged_share=0.0)), plan, planner)
        yield (
            f"{plan.paged_share:.0%} of the optimizer's state, {paged:.1f} GiB a device, is paged to host RAM. "
            f"With none paged, this plan {resident}."
        )
    if not plan.pin_memory and planner.machine.card.is_gpu and requested.pin_memory is None:
        pinned = planner.fit(replace(plan, pin_memory=True))
        yield f"Nothing is pinned, because with the allocator's rounding this plan {_outcome(pinned, plan, planner)}."
    if requested.micro_batch is None:
        yield f"Micro-batches of {counted(plan.micro_batch, plan.size_unit)} a device: {_micro_batch(plan, planner)}."


def _weights(plan: Plan, planner: Planner) -> str:
    other = replace(plan, half_weights=not plan.half_weights)
    if not planner.usable(other):
        return "fp32 weights under autocast, because the task's loss fails with half weights."
    names = ["fp32 weights under autocast", "Half weights beside exact fp32 masters"]
    outcome = _outcome(planner.fit(other), plan, planner)
    return f"{names[plan.half_weights]}: with {'fp32' if plan.half_weights else 'half'} weights, this plan {outcome}."


def _micro_batch(plan: Plan, planner: Planner) -> str:
    if planner.profile.task.rows_interact:
        return "all of its part of a step, since the task's rows interact"
    if plan.micro_batch >= planner.largest:
        return "that is all of its share of a step"
    if not (doubled := planner.doubled(plan)):
        return "the smallest, since the activations are not known"
    larger = f"with {doubled.micro_batch:,}, this plan"
    if planner.gain(plan, doubled) < WORTHWHILE and not planner.profile.has_batch_norm:
        return f"{larger} would gain under {WORTHWHILE - 1:.1%} in speed"
    return f"{larger} {_outcome(planner.fit(doubled), plan, planner)}"


def _checkpointing(plan: Plan, planner: Planner) -> str:
    profile, other = planner.profile, replace(plan, checkpointing=False, offload_activations=False)
    blocks = " and ".join(f"{count} {name}" for name, count in profile.blocks.items())
    if not blocks:
        return (
            "Checkpointing would save nothing: the model has no repeated blocks. Task.checkpoint_blocks can name some."
        )
    if not plan.checkpointing:
        return f"No checkpointing; it would recompute {blocks} blocks."
    without, kept = (profile.cost(each).peak / GIB for each in (other, replace(plan, offload_activations=False)))
    return (
        f"Checkpointing recomputes {blocks} blocks, which takes activations from {without:.1f} to {kept:.1f} GiB. "
        f"Without it, this plan {_outcome(planner.fit(other), plan, planner)}."
    )


def _offloaded_activations(plan: Plan, planner: Planner) -> str:
    if not (offloaded := planner.profile.cost(plan).offloaded):
        return "Activation offload saves nothing here: no checkpointed block was seen to take an activation."
    outcome = _outcome(planner.fit(replace(plan, offload_activations=False)), plan, planner)
    return f"The blocks' inputs, {offloaded / GIB:.1f} GiB a device, wait in host RAM. Otherwise this plan {outcome}."


def _outcome(other: Candidate, plan: Plan, planner: Planner) -> str:
    """A phrase that compares `other` with `plan`, in memory or in time."""
    for short in (other.plan.device, other.plan.host):
        if short.short_gib and short.limit_gib:
            return (
                f"would need {short.peak_gib:.2f} GiB of {short.name}, above the "
                f"{short.limit_gib * (1 - short.margin):.2f} that a margin of {short.margin:.0%} leaves"
            )
    if not other.fits:
        return "would not be lean enough"
    longer = planner.gain(other.plan, plan) - 1
    paging = f"page {other.plan.paged_share:.0%} and " * (other.plan.paged_share != plan.paged_share)
    return f"would {paging}take {abs(longer):.1%} {'more' if longer >= 0 else 'less'} time"


def suggest(planner: Planner) -> Iterator[list[str]]:
    """Overrides that make the run fit. Those that keep the result come first, and none contains an earlier one."""
    found: list[Change] = []
    for change in _changes(planner):
        if change and not any(earlier.items() <= change.items() for earlier in found):
            with suppress(BadInput):  # it does not go with the rest of the recipe, or needs a library that is absent
                if fitting := _fitting(planner, change):
                    found.append(change)
                    yield _overrides(fitting)


def _changes(planner: Planner) -> list[Change]:
    config = planner.config
    freed: Change = {f"plan.{key}": "auto" for key in config.plan.fixed()}
    if config.deepspeed:
        freed["deepspeed"] = {}
    lighter = planner.profile.task.lighter_settings() if config.task else []
    lighter = [*lighter, *[{"train.optimizer": "adamw_8bit"}] * planner.has_fp32_adamw]
    if planner.profile.task.rows_interact and not planner.requested.micro_batch:
        row_size = planner.profile.row_size
        lighter.append({"plan.micro_batch": range(row_size, planner.largest, row_size)})
    return [freed, {"train.keep": 1}, {"train.save_every": 0}, *lighter, *(freed | each for each in lighter if freed)]


def _fitting(planner: Planner, change: Change) -> Change | None:
    """`change` if it fits, or None. A range in it is replaced by the largest value that fits."""
    if not (key := next((key for key, value in change.items() if isinstance(value, range)), "")):
        return change if _changed(planner, change).anything_fits() else None
    largest = _largest(lambda value: _changed(planner, change | {key: value}), change[key])
    return None if largest is None else change | {key: largest}


def _largest(planner_at: Callable[[int], Planner], values: range) -> int | None:
    """The largest of `values` that fits. Tracing is slow, so the next to try is interpolated from two traces."""
    planner_at, low, high = cache(planner_at), values.start, values.stop
    if not values or not planner_at(low).anything_fits():
        return None

    def looks_too_large(value: int) -> bool:
        return not _between(planner_at(low), planner_at(high), (value - low) / (high - low)).anything_fits()

    while count := bisect_left(range(low + values.step, high, values.step), True, key=looks_too_large):
        tried = low + count * values.step
        low, high = (tried, high) if planner_at(tried).anything_fits() else (low, tried)
    return low


def _changed(planner: Planner, change: Change) -> Planner:
    config, profile = recipe.load(planner.config, _overrides(change)), planner.profile
    if (config.model, config.data) != (planner.config.model, planner.config.data):
        profile = Profile(Splits(load_task(config), config.train.seed, config.hardware.workers), profile.on_gpu)
    return Planner(config, profile, planner.machine)


def _between(low: Planner, high: Planner, share: float) -> Planner:
    """A planner whose row size and costs are interpolated, `share` of the way from `low` to `high`."""

    def cost(settings: Settings) -> Cost:
        ends = (astuple(end.profile.cost(replace(settings, micro_batch=end.smallest))) for end in (low, high))
        return Cost(*(first + share * (last - first) for first, last in zip(*ends, strict=True)))

    profile: Any = copy.copy(low.profile)
    profile.row_size += round(share * (high.profile.row_size - low.profile.row_size))
    profile.cost = cost
    return Planner(low.config, profile, low.machine)


def _overrides(change: Change) -> list[str]:
    return [f"{key}={value}" for key, value in change.items()]
