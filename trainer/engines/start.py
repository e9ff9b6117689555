"""A plan -> its engine. Only the library that the plan names is imported."""

from trainer.config import Train
from trainer.engines.base import Engine
from trainer.objective import Objective
from trainer.plans import Plan
from trainer.ranks.group import Group


def start_engine(objective: Objective, plan: Plan, train: Train, group: Group) -> Engine:
    if plan.engine == "accelerate":
        from trainer.engines.accelerate import AccelerateEngine

        return AccelerateEngine(objective, plan, train, group)
    from trainer.engines.deepspeed import DeepSpeedEngine

    return DeepSpeedEngine(objective, plan, train, group)
