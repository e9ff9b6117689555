"""A copy of a model with other tensors in it, such as fake ones that have shapes and no values."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def twin(model: nn.Module, like: Callable[[Tensor], Tensor]) -> Any:
    """`model` with `like(tensor)` in place of each parameter and buffer. Tied weights stay tied."""
    replacements: dict[int, Any] = {id(buffer): like(buffer) for buffer in model.buffers()}
    replacements |= {id(p): nn.Parameter(like(p), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, replacements)
