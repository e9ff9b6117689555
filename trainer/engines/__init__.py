"""Accelerate and DeepSpeed, behind the one interface in `base.py`."""

from trainer.config import Plan, Train
from trainer.engines.base import Engine
from trainer.objective import Objective
from trainer.runtime.group import Group
from trainer.utils.compat import deepspeed_hidden


def start_engine(objective: Objective, plan: Plan, train: Train, group: Group) -> Engine:
    """Imports only the library that the plan names."""
    if plan.engine == "deepspeed":
        from trainer.engines.deepspeed.engine import DeepSpeedEngine

        return DeepSpeedEngine(objective, plan, train, group)
    from trainer.engines.accelerate import AccelerateEngine

    with deepspeed_hidden():
        return AccelerateEngine(objective, plan, train, group)
