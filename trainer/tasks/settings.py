"""The built-in tasks, by the names that a recipe gives them. A fork may delete the folder of either."""

from contextlib import suppress
from typing import NamedTuple

from trainer.config import Config
from trainer.errors import BadInput
from trainer.tasks.keys import Data
from trainer.utils.schema import Section


class BuiltIn(NamedTuple):
    place: str  # of its class, which is imported only when it is needed
    model: type[Section]
    data: type[Data]


BUILT_IN: dict[str, BuiltIn] = {}

with suppress(ModuleNotFoundError):
    from trainer.tasks.causal_lm.data_keys import LanguageData
    from trainer.tasks.causal_lm.model_keys import LanguageModel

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
