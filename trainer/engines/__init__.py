"""Accelerate and DeepSpeed, behind the interface in core/engine.py. They import nothing of the package but core/."""

from typing import Any

from trainer.core.compat import deepspeed_hidden
from trainer.core.config import Train
from trainer.core.engine import Engine
from trainer.core.errors import BadInput
from trainer.core.group import Group
from trainer.core.objective import Objective


def start_engine(objective: Objective, train: Train, group: Group, deepspeed: dict[str, Any] | None = None) -> Engine:
    """The engine that the objective's settings name. `deepspeed` is its JSON, which by default follows from them."""
    if objective.settings.engine == "deepspeed":
        from trainer.engines.deepspeed.engine import DeepSpeedEngine

        return DeepSpeedEngine(objective, train, group, deepspeed)
    if objective.settings.engine != "accelerate":
        raise BadInput(f"The engine is {objective.settings.engine!r}, but it should be accelerate or deepspeed.")
    from trainer.engines.accelerate import AccelerateEngine

    with deepspeed_hidden():
        return AccelerateEngine(objective, train, group)
