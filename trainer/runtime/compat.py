"""Every private name and patch that the runtime needs of its libraries. tests/runtime guards each."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import distributed_c10d

c10d: Any = distributed_c10d
CAN_PIN_EXACTLY = torch.__version__ >= "2.13"  # older allocators refuse `pinned_max_round_threshold_mb`


def default_store() -> Any:
    """The store of the default process group, which the caller of `fit` may have made."""
    return c10d._get_default_store()


def collectives_started() -> int:
    """The count over all process groups. It shows progress where no Python runs, as in a backward pass."""
    return sum(group._get_sequence_number_for_group() for group in list(c10d._world.pg_map))


def current_frame(thread: int) -> FrameType:
    return sys._current_frames()[thread]


def set_allocator(settings: str) -> None:
    """PYTORCH_ALLOC_CONF is read once in a process, so only this can take a setting back."""
    torch._C._accelerator_setAllocatorSettings(settings)


def empty_host_cache() -> None:
    """The public name is missing from the oldest torch that is supported."""
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def onednn_supports(precision: str) -> bool:
    """Whether this CPU has native bf16 or fp16 arithmetic. torch silently emulates either."""
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The public way to oneDNN would first copy each operand into a layout of its own."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
