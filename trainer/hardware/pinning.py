"""Pinned host memory that a run can do without."""

from collections.abc import Callable
from functools import cache

from torch import Tensor

from trainer import terminal
from trainer.errors import first_line


def pinned(tensor: Tensor, pin: Callable[[Tensor], Tensor] = Tensor.pin_memory) -> Tensor:
    """`tensor` in pinned memory or, when that is refused, as it is."""
    try:
        return pin(tensor)
    except (RuntimeError, MemoryError) as error:
        _warn_once(first_line(error))
        return tensor


@cache
def _warn_once(cause: str) -> None:
    terminal.warn(
        f"Pinning host memory failed ({cause}). The run goes on unpinned, with slower copies. "
        "plan.pin_memory=false skips the attempt.",
        every_rank=True,
    )
