"""Makes a recipe's plan, with its time and its reasons. A run starts only if the plan fits and matches its model."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import nn

from trainer import recipe
from trainer.config import Config
from trainer.core.compat import whole_shape
from trainer.core.config import Settings
from trainer.core.data import Split, read_row
from trainer.core.errors import BadInput, DoesNotFit
from trainer.core.group import Group
from trainer.core.precision import DTYPES
from trainer.core.task import Task
from trainer.planner import speed
from trainer.planner.layouts import layout_of
from trainer.planner.plan import Plan, refusal, show_plan
from trainer.planner.profile import Profile
from trainer.planner.reasons import explain_time, give_reasons, suggest
from trainer.planner.search import Planner, Workload
from trainer.runtime import cards, limits, reports
from trainer.runtime.limits import Machine
from trainer.tasks import quantized
from trainer.tasks.loading import Splits


def make_plan(config: Config, splits: Splits, machine: Machine, to_run: bool = False) -> Plan:
    """A built-in task's data is read only for a plan `to_run`, and only once it is known that the run fits."""
    warnings = []
    if config.deepspeed:
        from trainer.planner.deepspeed_check import check_recipe

        warnings = check_recipe(config)
    failed = [Settings(**settings) for settings in reports.failed_settings()]
    profile = Profile(splits, machine.card.is_gpu)
    planner = Planner(config, profile, machine, failed)
    dataset = None
    if profile.task.largest_row() is None or (to_run and (planner.simplest_fits() or planner.best().plan.fits)):
        dataset = splits.training
        planner.workload = own_workload(planner, dataset)
    found = planner.best()
    if to_run and found.plan.engine != (simplest := planner.layouts[0]).engine:
        from trainer.engines.deepspeed import require_deepspeed

        try:
            require_deepspeed()
        except BadInput as error:
            without = Planner(recipe.load(config, {"plan.engine": simplest.engine}), profile, machine, failed)
            without.workload = planner.workload
            if (slower := without.best()).fits:
                faster = layout_of(found.plan).name
                warnings.append(f"The run uses {simplest.name}, though {faster} is predicted to be faster: {error}")
                planner, found = without, slower
    plan = found.plan
    if failed and not found.fits:
        raise DoesNotFit(
            "No leaner plan is left. Free the GPU of other programs, set more of the `plan` keys to auto, or "
            "shorten the rows. The same command resumes from the last checkpoint."
        )
    plan = replace(
        plan,
        reasons=list(give_reasons(plan, planner)),
        warnings=warnings + list(_warnings(plan, planner)),
        suggestions=[] if plan.fits else list(suggest(planner)),
    )
    return with_time(plan, planner, dataset)


def _warnings(plan: Plan, planner: Planner) -> Iterator[str]:
    yield from planner.profile.warnings()
    if not planner.profile.works_with(plan):
        yield (
            "The task's loss failed when it was tried with half weights, which meet its fp32 inputs outside autocast. "
            "If the run fails too, cast them in the model, or set plan.half_weights=false."
        )
    if not (planner.machine.card.is_gpu or cards.has_arithmetic(plan.precision)):
        yield f"This CPU has no {plan.precision} arithmetic, so it can be 100 times slower than fp32."


def own_workload(planner: Planner, dataset: Split) -> Workload:
    """The typical row and the mean step size of the real data. A stream is judged by its first rows."""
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
        rates = cards.timed_speeds(machine.card, DTYPES[plan.precision], machine.ranks_per_machine)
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
    """The index of the row nearest to the mean size and to the mean fraction of target tokens.

    The fraction weighs more, since it sets the work of the model's output layer.
    """
    share = terms / np.maximum(sizes, 1) - terms.sum() / sizes.sum()
    return int(np.argmin(4 * np.abs(share) + np.abs(np.log(np.maximum(sizes, 1) / sizes.mean()))))


def plan_for_run(config: Config, splits: Splits, group: Group) -> Plan:
    machine = limits.running_machine(config, group.size, len(set(group.hosts)))
    plan = make_plan(config, splits, machine, to_run=True)
    show_plan(plan)
    if not plan.fits and not config.plan.force:
        raise DoesNotFit(refusal(plan))
    if plan.deepspeed:
        from trainer.planner.deepspeed_check import check_plan

        check_plan(plan, plan.deepspeed)
    return plan


def require_planned(task: Task, model: nn.Module, plan: Plan) -> None:
    """Refuses a model whose parameter counts differ from those that the plan was made for."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return  # it has no size before its first batch
    # Under deepspeed.zero.Init, a parameter is empty.
    sizes = [(quantized.element_count(p) or whole_shape(p).numel(), p.requires_grad) for p in model.parameters()]
    parameters, trainable = sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
    if task.skeleton_bound and parameters <= plan.parameters and trainable <= plan.trainable:
        return
    if (parameters, trainable) != (plan.parameters, plan.trainable):
        cure = "Task.build_model must give the same model each time, and Task.build_skeleton its shapes."
        if task.skeleton_bound:
            cure = f"Set {task.skeleton_bound}. {cure}"
        raise BadInput(
            f"The model that was built has {parameters:,} parameters, of which {trainable:,} train, but the plan is "
            f"for one of {plan.parameters:,} and {plan.trainable:,}. {cure}"
        )
