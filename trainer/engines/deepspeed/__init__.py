"""Holds all the code that imports DeepSpeed. If this folder is deleted, runs use Accelerate."""

import importlib

from trainer.core.errors import BadInput, first_line


def require_deepspeed() -> None:
    try:
        importlib.import_module("deepspeed")
    except Exception as error:  # the import looks for compilers, CUDA and Triton, and can fail in many ways
        raise BadInput(
            f"DeepSpeed cannot be imported ({type(error).__name__}: {first_line(error)}). Install it again, or set "
            "plan.engine=accelerate, with no `deepspeed` config."
        ) from None
