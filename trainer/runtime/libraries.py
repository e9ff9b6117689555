"""Configures third-party libraries before they are imported, so that they are quiet and run no code from the hub.

By default, transformers and bitsandbytes download kernels from the Hugging Face hub. The planner does not model those,
and an offline machine cannot get them, so a run uses torch's own kernels. USE_HUB_KERNELS=1 allows the hub's.
"""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainer.core.utils import environment, patched

SILENCED_LOGGERS = ("DeepSpeed", "torch._subclasses.fake_tensor", "torch.distributed.elastic.multiprocessing.api")

NO_HUB_CODE = {
    "USE_HUB_KERNELS": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # otherwise loading a .bin checkpoint asks the hub to convert it
    # bitsandbytes has no option to skip downloading its CPU kernel, so point it at a local path that holds no kernel.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
}


def quiet_libraries() -> None:
    """Silences the libraries' warnings and logs about the trainer's own calls, unless TRAINER_VERBOSE is set."""
    if not os.environ.get("TRAINER_VERBOSE"):
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "error")
        warnings.filterwarnings("ignore", module=r"(deepspeed|accelerate|torch\.distributed|torch\._subclasses)\b")
        for name in SILENCED_LOGGERS:
            logging.getLogger(name).disabled = True


def quiet_model_libraries() -> None:
    """Silences the model libraries. The CLI skips this when training a user's task, whose bugs they may report."""
    if not os.environ.get("TRAINER_VERBOSE"):
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("DATASETS_VERBOSITY", "error")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        warnings.filterwarnings("ignore", module=r"(torch|peft|transformers)\b")


def turn_off_hub_code() -> None:
    """Stops models that load from now on from running hub code. A variable that the user set is kept."""
    for name, value in NO_HUB_CODE.items():
        os.environ.setdefault(name, value)


@contextmanager
def without_hub_code() -> Iterator[None]:
    """Turns hub code off, even for a model loaded before `fit`, which would fetch kernels at its next train()."""
    with environment({}):
        turn_off_hub_code()
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling is None or os.environ["USE_HUB_KERNELS"] != "0":
            yield
            return
        train = modeling.PreTrainedModel.train

        def train_without_kernels(model: Any, mode: bool = True) -> Any:
            if model.use_kernels:
                with environment({"USE_HUB_KERNELS": "1"}):  # transformers needs this even to turn kernels off
                    model.use_kernels = False
            return train(model, mode)

        with patched(modeling.PreTrainedModel, "train", train_without_kernels):
            yield
