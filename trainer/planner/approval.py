"""A run's plan: shown, refused if it does not fit, and checked against the model once that is built."""

from torch import nn

from trainer.config import Config, Plan
from trainer.errors import BadInput, DoesNotFit
from trainer.modeling import quantized
from trainer.planner import table
from trainer.planner.choice import make_plan
from trainer.runtime import limits
from trainer.runtime.group import Group
from trainer.tasks.base import Task
from trainer.tasks.splits import Splits
from trainer.utils.compat import whole_shape


def plan_for_run(config: Config, splits: Splits, group: Group) -> Plan:
    machine = limits.running_machine(config, group.size, len(set(group.hosts)))
    plan = make_plan(config, splits, machine, to_run=True)
    table.show(plan)
    if not plan.fits and not config.plan.force:
        raise DoesNotFit(table.refusal(plan))
    if plan.deepspeed:
        from trainer.engines.deepspeed.check import check_plan

        check_plan(plan, plan.deepspeed)
    return plan


def require_planned(task: Task, model: nn.Module, plan: Plan) -> None:
    """The plan says nothing of another model than the one that it was made for."""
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
