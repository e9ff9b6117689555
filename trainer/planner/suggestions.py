"""For a run that does not fit: overrides with which a fresh plan does."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache
from typing import Any

from trainer import recipe
from trainer.config import Settings
from trainer.errors import BadInput
from trainer.planner.profile import Profile
from trainer.planner.search import Planner
from trainer.planner.trace import Cost
from trainer.tasks.loading import load_task
from trainer.tasks.splits import Splits

Change = dict[str, Any]


def suggest(planner: Planner) -> Iterator[list[str]]:
    """Those that keep the result come first. None only adds to an earlier one."""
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
    """`change` if it fits, with the largest value that does in the place of a range."""
    if not (key := next((key for key, value in change.items() if isinstance(value, range)), "")):
        return change if _changed(planner, change).anything_fits() else None
    largest = _largest(lambda value: _changed(planner, change | {key: value}), change[key])
    return None if largest is None else change | {key: largest}


def _largest(planner_at: Callable[[int], Planner], values: range) -> int | None:
    """A trace takes a second, so each value to try is found on the line between two that have been traced."""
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
    """Its rows and their costs lie `share` of the way from those of `low` to those of `high`."""

    def cost(settings: Settings) -> Cost:
        ends = (astuple(end.profile.cost(replace(settings, micro_batch=end.smallest))) for end in (low, high))
        return Cost(*(first + share * (last - first) for first, last in zip(*ends, strict=True)))

    profile: Any = copy.copy(low.profile)
    profile.row_size += round(share * (high.profile.row_size - low.profile.row_size))
    profile.cost = cost
    return Planner(low.config, profile, low.machine)


def _overrides(change: Change) -> list[str]:
    return [f"{key}={value}" for key, value in change.items()]
