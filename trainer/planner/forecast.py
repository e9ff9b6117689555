"""How long a plan's steps, and its whole run, will take: on full rows, or on the data's own once they are read."""

import math
from dataclasses import replace

import numpy as np

from trainer.config import Plan
from trainer.modeling.placement import DTYPES
from trainer.planner import speed
from trainer.planner.reasons import explain_time
from trainer.planner.search import Planner, Workload
from trainer.runtime import speeds
from trainer.tasks.splits import Split, read_row


def own_workload(planner: Planner, dataset: Split) -> Workload:
    """Of a stream, the first rows stand for all."""
    profile, step_rows, known = planner.profile, float(planner.config.train.batch_size), dataset.known_rows
    sizes = np.asarray(profile.task.row_sizes(known))
    if dataset.epoch_rows:  # an epoch's last step may be short
        step_rows = dataset.epoch_rows / math.ceil(dataset.epoch_rows / step_rows)
    step_size = step_rows * float(sizes.mean()) / planner.machine.count
    if sizes.min() >= profile.row_size and profile.task.size_unit == "rows":
        return Workload(profile.row, profile.row_size, step_size)
    index = _typical(sizes, np.asarray(profile.task.loss_terms(known)))
    return Workload(read_row(known, index), int(sizes[index]), step_size)


def with_time(plan: Plan, planner: Planner, dataset: Split | None) -> Plan:
    profile, machine, train, work = planner.profile, planner.machine, planner.config.train, planner.workload
    rates = planner.speeds
    if machine.card.timed:
        rates = speeds.timed(machine.card, DTYPES[plan.precision], machine.ranks_per_machine)
    rows = max(1, int(min(plan.micro_batch, work.step_size) // work.row_size))
    cost, traced_size = profile.work(work.row, work.row_size, plan, rows), rows * work.row_size
    terms = planner.terms(replace(plan, micro_batch=max(plan.micro_batch, work.row_size)))
    time = speed.predict(terms, rates, cost, traced_size, work.step_size)
    peak = None
    if machine.card.is_gpu and cost.flops:  # MFU counts no recomputation
        needed = profile.work(work.row, work.row_size, replace(plan, checkpointing=False), rows).flops / traced_size
        peak = machine.count * rates.peak / needed
    steps = train.max_steps if dataset is None else dataset.count_steps(train)
    step_size = train.batch_size * work.row_size if dataset is None else work.step_size * machine.count
    return replace(
        plan,
        on_full_rows=dataset is None,
        step_seconds=time.total,
        tokens_per_second=step_size / time.total,
        steps=steps,
        seconds=steps and steps * time.total,
        peak_tokens_per_second=peak,
        reasons=plan.reasons + list(explain_time(plan, time, planner, on_full_rows=dataset is None)),
    )


def _typical(sizes: np.ndarray, terms: np.ndarray) -> int:
    """The row nearest the mean size and the mean share of loss terms. The share counts more: it sets a head's work."""
    share = terms / np.maximum(sizes, 1) - terms.sum() / sizes.sum()
    return int(np.argmin(4 * np.abs(share) + np.abs(np.log(np.maximum(sizes, 1) / sizes.mean()))))
