"""The table of built-in tasks. It imports no torch, and leaves out a task whose folder a fork has deleted."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from trainer.config import Config
from trainer.core.errors import BadInput
from trainer.tasks.keys import Data
from trainer.utils.schema import Section


@dataclass(frozen=True)
class BuiltIn:
    model: type[Section]  # the schema of the task's `model` keys
    data: type[Data]  # the schema of the task's `data` keys
    place: str  # the task's class, as module:Class
    predictor: str  # the module that runs the task's exports; it defines `handles`, `predict` and `EXAMPLE`


@dataclass(frozen=True)
class Options:
    """How an export is loaded and run."""

    device: str = "cpu"
    trust_remote_code: bool = False
    max_tokens: int = 256  # the longest answer that `predict` generates


BUILT_IN: dict[str, BuiltIn] = {}

with suppress(ModuleNotFoundError):
    from trainer.tasks.causal_lm.keys import LanguageData, LanguageModel

    BUILT_IN["causal_lm"] = BuiltIn(
        LanguageModel, LanguageData, "trainer.tasks.causal_lm.task:CausalLM", "trainer.tasks.causal_lm.export"
    )

with suppress(ModuleNotFoundError):
    from trainer.tasks.image_classification.keys import ImageData, ImageModel

    module = "trainer.tasks.image_classification.task"
    BUILT_IN["image_classification"] = BuiltIn(ImageModel, ImageData, f"{module}:ImageClassification", module)


def require_task(config: Config) -> str:
    if config.task is None:
        raise BadInput(f"task is missing from the recipe. Set it to {' or '.join([*BUILT_IN, 'file.py:Class'])}.")
    return config.task


def predictor_for(folder: Path) -> ModuleType | None:
    """Returns the built-in task's module that can run the export in `folder`, or None."""
    if not any(folder.glob("*config.json")):  # a custom task's export: return before importing transformers
        return None
    modules = (import_module(built_in.predictor) for built_in in BUILT_IN.values())
    return next((module for module in modules if module.handles(folder)), None)
