"""Finds a built-in task by its name in a recipe, or by its export. A fork may delete either task's folder."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from trainer.config import Config
from trainer.core.errors import BadInput
from trainer.tasks.keys import Data
from trainer.utils import files
from trainer.utils.schema import Section


class BuiltIn(NamedTuple):
    place: str  # the import path of its class, which is imported only when it is needed
    model: type[Section]
    data: type[Data]


BUILT_IN: dict[str, BuiltIn] = {}

with suppress(ModuleNotFoundError):
    from trainer.tasks.causal_lm.keys import LanguageData, LanguageModel

    BUILT_IN["causal_lm"] = BuiltIn("trainer.tasks.causal_lm.task:CausalLM", LanguageModel, LanguageData)

with suppress(ModuleNotFoundError):
    from trainer.tasks.image_classification.keys import ImageData, ImageModel

    BUILT_IN["image_classification"] = BuiltIn(
        "trainer.tasks.image_classification.task:ImageClassification", ImageModel, ImageData
    )

DELETED = {name: f"trainer/tasks/{name}/" for name in ("causal_lm", "image_classification") if name not in BUILT_IN}


def require_task(config: Config) -> str:
    if config.task is None:
        raise BadInput(f"task is missing from the recipe. Set it to {' or '.join([*BUILT_IN, 'file.py:Class'])}.")
    return config.task


MISSING_TASKS = "".join(f" This copy lacks {folder}." for folder in DELETED.values())  # ends an error message


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    trust_remote_code: bool = False
    max_tokens: int = 256  # the longest answer that `predict` generates


def trusts_remote_code(run: Path) -> bool:
    stored = run / "recipe.yaml"
    return stored.exists() and files.read_yaml(stored).get("model", {}).get("trust_remote_code") is True


def module_for(job: str, folder: Path) -> ModuleType | None:
    """The built-in task's module for `job` ("predict" or "merge") whose `handles` accepts `folder`, if any."""
    if not any(folder.glob("*config.json")):  # a task's own export, for which transformers need not be imported
        return None
    for built_in in BUILT_IN.values():
        name = f"{built_in.place.rpartition('.')[0]}.{job}"
        if find_spec(name) and (module := import_module(name)).handles(folder):
            return module
    return None
