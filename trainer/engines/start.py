"""A plan -> its engine. Only the library that the plan names is imported."""

from trainer.config import Train
from trainer.engines.base import Engine
from trainer.group import Group
from trainer.objective import Objective
from trainer.planner.plan import Plan


def start_engine(objective: Objective, plan: Plan, train: Train, group: Group) -> Engine:
    if plan.engine == "accelerate":
        from trainer.engines.accelerate import AccelerateEngine

        return AccelerateEngine(objective, plan, train, group)
    from trainer.engines.deepspeed import DeepSpeedEngine

    return DeepSpeedEngine(objective, plan, train, group)
