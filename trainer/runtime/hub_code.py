"""By default, transformers and bitsandbytes download kernels from the hub and run them. A run uses torch's own.

The planner has not seen those, and a machine with no network cannot get them. USE_HUB_KERNELS=1 allows them.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainer.utils.patching import environment, patched

VARIABLES = {
    "USE_HUB_KERNELS": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # or loading a .bin checkpoint asks the hub to convert it
    # bitsandbytes has no switch for its CPU kernel. Told that it is local, it finds none and goes on without.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
}


def turn_off() -> None:
    """For the models that this process loads from now on. A variable that the user set is kept."""
    for name, value in VARIABLES.items():
        os.environ.setdefault(name, value)


@contextmanager
def turned_off() -> Iterator[None]:
    """Also for a model that the caller of `fit` loaded earlier, which would fetch kernels at its next train()."""
    with environment({}):
        turn_off()
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling is None or os.environ["USE_HUB_KERNELS"] != "0":
            yield
            return
        train = modeling.PreTrainedModel.train

        def train_without_kernels(model: Any, mode: bool = True) -> Any:
            if model.use_kernels:
                with environment({"USE_HUB_KERNELS": "1"}):  # transformers refuses even to remove them otherwise
                    model.use_kernels = False
            return train(model, mode)

        with patched(modeling.PreTrainedModel, "train", train_without_kernels):
            yield
