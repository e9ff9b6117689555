"""A recipe -> its plan, with its time, its reasons and, when nothing fits, overrides with which something would."""

from collections.abc import Iterator
from dataclasses import replace

from trainer import recipe
from trainer.config import Config, Plan, Settings
from trainer.errors import BadInput, DoesNotFit
from trainer.planner.forecast import own_workload, with_time
from trainer.planner.layouts import layout_of
from trainer.planner.profile import Profile
from trainer.planner.reasons import give_reasons
from trainer.planner.search import Planner
from trainer.planner.suggestions import suggest
from trainer.runtime import cpu_tuning, reports
from trainer.runtime.limits import Machine
from trainer.tasks.splits import Splits


def make_plan(config: Config, splits: Splits, machine: Machine, to_run: bool = False) -> Plan:
    """A built-in task's data is read only for a plan `to_run`, and only once it is known that the run fits."""
    warnings = []
    if config.deepspeed:
        from trainer.engines.deepspeed.check import check_recipe

        warnings = check_recipe(config)
    failed = [Settings(**settings) for settings in reports.failed_settings()]
    profile = Profile(splits, machine.card.is_gpu)
    planner = Planner(config, profile, machine, failed)
    found, dataset = planner.best(), None
    if (to_run and found.plan.fits) or profile.task.largest_row() is None:
        dataset = splits.training
        planner.workload = own_workload(planner, dataset)
        found = planner.best() if found.fits else found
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
    if not (planner.machine.card.is_gpu or cpu_tuning.has_arithmetic(plan.precision)):
        yield f"This CPU has no {plan.precision} arithmetic, so it can be 100 times slower than fp32."
