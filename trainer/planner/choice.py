"""Makes a recipe's plan, with its predicted time and reasons, and refuses a run that does not fit or match it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import nn

from trainer import recipe
from trainer.config import Config
from trainer.core.config import Settings
from trainer.core.data import Split, read_row
from trainer.core.errors import BadInput, DoesNotFit
from trainer.core.group import Group
from trainer.core.precision import DTYPES
from trainer.core.task import Task
from trainer.core.torch_utils import whole_shape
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
    warnings = []
    if config.deepspeed:
        from trainer.planner.deepspeed_json import check_recipe

        warnings = check_recipe(config)
    failed = [Settings(**settings) for settings in reports.failed_settings()]
    profile = Profile(splits, machine.card.is_gpu)
    planner = Planner(config, profile, machine, failed)

    # Reading a built-in task's data is slow, so it is read only for a real run, and only if that run will fit.
    dataset = None
    if profile.task.largest_row() is None or (to_run and _will_fit(planner)):
        dataset = splits.training
        planner.workload = _workload(planner, dataset)
    found = planner.best()

    if to_run and found.plan.engine != planner.layouts[0].engine:
        from trainer.engines.deepspeed import require_deepspeed

        try:
            require_deepspeed()
        except BadInput as error:
            without = Planner(recipe.load(config, {"plan.engine": "accelerate"}), profile, machine, failed)
            without.workload = planner.workload
            if (slower := without.best()).fits:
                faster = layout_of(found.plan).name
                warnings.append(f"The run uses Accelerate, though {faster} is predicted to be faster: {error}")
                planner, found = without, slower
    if failed and not found.fits:
        raise DoesNotFit(
            "No leaner plan is left. Free the GPU of other programs, set more of the `plan` keys to auto, or "
            "shorten the rows. The same command resumes from the last checkpoint."
        )

    plan = _explained(found.plan, planner, dataset)
    suggestions = [] if plan.fits else list(suggest(planner))
    return replace(plan, warnings=[*warnings, *_warnings(plan, planner)], suggestions=suggestions)


def _will_fit(planner: Planner) -> bool:
    found = planner.roomy(planner.options[0]) or planner.best()
    return found.plan.fits


def _warnings(plan: Plan, planner: Planner) -> Iterator[str]:
    yield from planner.profile.warnings()
    if not planner.profile.works_with(plan):
        yield (
            "The task's loss failed with half weights, probably because fp32 inputs reach them outside autocast. "
            "If the run fails too, cast those inputs in the model, or set plan.half_weights=false."
        )
    if not (planner.machine.card.is_gpu or cards.has_arithmetic(plan.precision)):
        yield f"This CPU has no {plan.precision} arithmetic, so it can be 100 times slower than fp32."


def _workload(planner: Planner, dataset: Split) -> Workload:
    """Finds the dataset's typical row and mean step size, for timing. For a stream, only its first rows are used."""
    profile, rows = planner.profile, dataset.known_rows
    sizes = np.asarray(profile.task.row_sizes(rows))
    step_rows = float(planner.config.train.batch_size)
    if dataset.epoch_rows:  # an epoch's last step may be short
        step_rows = dataset.epoch_rows / math.ceil(dataset.epoch_rows / step_rows)
    step_size = step_rows * float(sizes.mean()) / planner.machine.count
    if sizes.min() >= profile.row_size and profile.task.size_unit == "rows":
        return Workload(profile.row, profile.row_size, step_size)
    # The typical row is the one nearest to both the mean size and the mean fraction of tokens that are targets.
    # The fraction's error counts four times, since the targets determine the work of the model's output layer.
    targets = np.asarray(profile.task.loss_terms(rows))
    size_error = np.abs(np.log(np.maximum(sizes, 1) / sizes.mean()))
    fraction_error = np.abs(targets / np.maximum(sizes, 1) - targets.sum() / sizes.sum())
    typical = int(np.argmin(size_error + 4 * fraction_error))
    return Workload(read_row(rows, typical), int(sizes[typical]), step_size)


def _explained(plan: Plan, planner: Planner, dataset: Split | None) -> Plan:
    """Returns `plan` with its predicted times, and the reasons for its choices, filled in."""
    machine, train, work = planner.machine, planner.config.train, planner.workload
    speeds = planner.speeds
    if machine.card.timed:
        speeds = cards.timed_speeds(machine.card, DTYPES[plan.precision], machine.ranks_per_machine)
    time = planner.step_time(plan, speeds, exact=True)
    peak = None
    if machine.card.is_gpu:
        cost, size = planner.work_of(replace(plan, checkpointing=False))  # MFU does not count recomputation
        peak = machine.count * speeds.peak / (cost.flops / size) if cost.flops else None
    steps = train.max_steps if dataset is None else dataset.count_steps(train)
    step_size = train.batch_size * work.row_size if dataset is None else work.step_size * machine.count
    plan = replace(
        plan,
        on_full_rows=dataset is None,
        step_seconds=time.total,
        tokens_per_second=step_size / time.total,
        steps=steps,
        seconds=steps and steps * time.total,
        peak_tokens_per_second=peak,
    )
    return replace(plan, reasons=[*give_reasons(plan, planner), *explain_time(plan, time, planner)])


def plan_for_run(config: Config, splits: Splits, group: Group) -> Plan:
    machine = limits.running_machine(config, group.size, len(set(group.hosts)))
    plan = make_plan(config, splits, machine, to_run=True)
    show_plan(plan)
    if not plan.fits and not config.plan.force:
        raise DoesNotFit(refusal(plan))
    if plan.deepspeed:
        from trainer.planner.deepspeed_json import check_merged

        check_merged(plan, plan.deepspeed)
    return plan


def require_planned(task: Task, model: nn.Module, plan: Plan) -> None:
    """Refuses a model whose parameter counts differ from those that the plan was made for."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return  # a lazy parameter has no size until the first batch
    # Under deepspeed.zero.Init, a parameter's numel() is 0, so its unsharded shape is used.
    sizes = [(quantized.element_count(p) or whole_shape(p).numel(), p.requires_grad) for p in model.parameters()]
    parameters = sum(size for size, _ in sizes)
    trainable = sum(size for size, trains in sizes if trains)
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
