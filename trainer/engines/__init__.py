"""Accelerate and DeepSpeed, behind the interface in core/engine.py. They import nothing of the package but core/."""

from typing import Any

from trainer.core.config import Settings, Train
from trainer.core.engine import Engine
from trainer.core.errors import BadInput
from trainer.core.group import Group
from trainer.core.objective import Objective
from trainer.core.utils import deepspeed_hidden


def start_engine(objective: Objective, train: Train, group: Group, deepspeed: dict[str, Any] | None = None) -> Engine:
    """Starts the engine that `objective.settings` names. `deepspeed`, if given, replaces the generated JSON config."""
    _require_supported(objective.settings)
    if objective.settings.engine == "deepspeed":
        from trainer.engines.deepspeed.engine import DeepSpeedEngine

        return DeepSpeedEngine(objective, train, group, deepspeed)
    from trainer.engines.accelerate import AccelerateEngine

    with deepspeed_hidden():
        return AccelerateEngine(objective, train, group)


def _require_supported(settings: Settings) -> None:
    """Refuses settings that contradict each other, as they may when they do not come from the planner."""
    is_mixed = settings.precision != "fp32"
    if settings.engine not in ("accelerate", "deepspeed"):
        raise BadInput(f"The engine is {settings.engine!r}, but it should be accelerate or deepspeed.")
    if settings.half_weights and not is_mixed:
        raise BadInput("half_weights needs a precision of bf16 or fp16.")
    if settings.offload_activations and not settings.checkpointing:
        raise BadInput("offload_activations needs checkpointing.")
    if settings.engine == "accelerate" and (settings.zero_stage or settings.offload != "none"):
        raise BadInput("zero_stage and offload need the engine deepspeed.")
    if settings.engine == "deepspeed" and (settings.zero_stage not in (1, 2, 3) or is_mixed != settings.half_weights):
        raise BadInput("DeepSpeed needs a zero_stage of 1 to 3 and, in bf16 or fp16, half_weights.")
