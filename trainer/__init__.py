"""One training loop on DeepSpeed and Accelerate that predicts its memory before it starts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer.core.errors import BadInput, DoesNotFit, Stopped, TrainerError

if TYPE_CHECKING:
    from trainer.api import Result, fit, plan
    from trainer.core.task import Task
    from trainer.planner.plan import Plan
    from trainer.tasks.causal_lm.task import CausalLM
    from trainer.tasks.image_classification.task import ImageClassification

__all__ = [
    "BadInput",
    "CausalLM",
    "DoesNotFit",
    "ImageClassification",
    "Plan",
    "Result",
    "Stopped",
    "Task",
    "TrainerError",
    "fit",
    "plan",
]

_HOMES = {
    "fit": "api",
    "plan": "api",
    "Result": "api",
    "Plan": "planner.plan",
    "Task": "core.task",
    "CausalLM": "tasks.causal_lm.task",
    "ImageClassification": "tasks.image_classification.task",
}


def __getattr__(name: str) -> Any:
    # Each name is imported on first use, so that --help and the error for a misspelt key do not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(f"trainer.{_HOMES[name]}"), name)
