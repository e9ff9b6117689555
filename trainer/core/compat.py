"""The private names of torch that are used, and workarounds for the other libraries."""

import importlib
import logging
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Fake tensors, dispatch modes and pytrees are documented, but have no public module.
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.core.errors import BadInput, first_line

__all__ = ["FakeTensor", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

# bitsandbytes warns on import that it could not fetch a kernel for inference on the CPU, which is never used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    """A parameter's shape, even while ZeRO-3 holds only a shard of it."""
    return getattr(parameter, "ds_shape", parameter.shape)


@contextmanager
def deepspeed_hidden() -> Iterator[None]:
    """Keeps Accelerate from importing DeepSpeed, as it does whenever it or transformers unwraps a model."""
    if "deepspeed" in sys.modules:
        yield
        return
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # which is Python's way to say "not installed"
    try:
        yield
    finally:
        del sys.modules["deepspeed"]


def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compiles both passes now, with Inductor. A failure during the backward pass would be too late to recover from."""
    from torch._dynamo import lookup_backend
    from torch._functorch import config
    from torch.utils import cpp_extension

    # Inductor leaves torch's own folder unquoted in the linker's command, where a space would split it.
    folder = cpp_extension.TORCH_LIB_PATH
    cpp_extension.TORCH_LIB_PATH = shlex.quote(folder)
    try:
        with config.patch(force_non_lazy_backward_lowering=True):
            return lookup_backend("inductor")(graph, inputs)
    finally:
        cpp_extension.TORCH_LIB_PATH = folder


def steers_compiler(error: Exception) -> bool:
    """Whether this exception is part of torch.compile's own control flow, and no failure."""
    from torch._dynamo import exc

    return isinstance(error, exc.RestartAnalysis | exc.SkipFrame)


def require_bitsandbytes(what: str) -> None:
    try:
        with torch.device("cpu"):  # it makes its tables as it is imported
            importlib.import_module("bitsandbytes")
    except Exception as error:  # it loads a binary for this machine's CUDA
        raise BadInput(
            f"{what} needs bitsandbytes, which cannot be imported ({first_line(error)}). "
            "Install it with: pip install 'lean-trainer[quantize]'"
        ) from None
