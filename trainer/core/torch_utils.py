"""Small helpers on torch: the tensors in a nested batch, a wrapped forward, pinned memory, and random state."""

import copy
import dataclasses
import importlib
import logging
import random
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.core import terminal
from trainer.core.errors import BadInput, first_line

# bitsandbytes warns on import that it could not fetch a kernel for inference on the CPU, which is never used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

pinning_failures: list[str] = []  # holds the run's first failure to pin memory, so that `pinned` warns only once


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    """Returns a parameter's full shape, even while ZeRO-3 holds only a shard of it."""
    return getattr(parameter, "ds_shape", parameter.shape)


def wrap_forward(module: Any, wrapper: Callable[..., Any]) -> None:
    """Replaces `module.forward` with a call of `wrapper(module, old_forward, *args, **kwargs)`.

    It is a bound method because the alternatives fail. A closure would leave a deep copy of the model using the
    original's weights, and a `partial` would make torch.compile compile every block again.
    """
    former = module.forward
    is_method = getattr(former, "__self__", None) is module
    inner = former.__func__ if is_method else lambda _, *args, **kwargs: former(*args, **kwargs)

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, partial(inner, self), *args, **kwargs)

    module.forward = MethodType(forward, module)


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Returns a copy of `value` with `change` applied to each tensor in it, however deeply nested."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({key: map_tensors(item, change) for key, item in value.items()})
        return changed
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_tensors(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **map_tensors(vars(value), change))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the dense tensors among an operation's arguments or results."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) and value.layout == torch.strided else []


def pinned(tensor: Tensor, pin: Callable[[Tensor], Tensor] = Tensor.pin_memory) -> Tensor:
    """Returns `tensor` in pinned memory. If pinning fails, it warns once and returns `tensor` unpinned."""
    try:
        return pin(tensor)
    except (RuntimeError, MemoryError) as error:
        if not pinning_failures:
            pinning_failures.append(first_line(error))
            terminal.warn(
                f"Pinning host memory failed ({pinning_failures[0]}). The run goes on unpinned, with slower copies. "
                "plan.pin_memory=false skips the attempt.",
                every_rank=True,
            )
        return tensor


def require_bitsandbytes(what: str) -> None:
    try:
        with torch.device("cpu"):  # it builds lookup tables on import, which must not land on the meta device
            importlib.import_module("bitsandbytes")
    except Exception as error:  # the import loads a CUDA library, which can fail in many ways
        raise BadInput(
            f"{what} needs bitsandbytes, which cannot be imported ({first_line(error)}). "
            "Install it with: pip install 'lean-trainer[quantize]'"
        ) from None


def seed_everything(*numbers: int) -> None:
    """Seeds Python, NumPy and torch with one seed derived from `numbers`, such as the run's seed, step and rank."""
    torch.manual_seed(seed_cpu(*numbers))


def seed_cpu(*numbers: int) -> int:
    """Like `seed_everything`, but leaves the GPU's generator alone. Returns the seed derived from `numbers`."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0]) if numbers[1:] else numbers[0]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    return seed


class RandomState:
    """A copy of the state of Python's, NumPy's and torch's global generators, which `restore` puts back."""

    def __init__(self, with_gpus: bool = True) -> None:
        self._python, self._numpy, self._torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if with_gpus and torch.cuda.is_initialized() else []

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        torch.cuda.set_rng_state_all(self._gpus)


@contextmanager
def random_state_kept(others: Iterable[Any] = (), with_gpus: bool = True) -> Iterator[None]:
    """Restores the random state of Python, NumPy and torch afterwards, and that of any generators among `others`."""
    with ExitStack() as undo:
        undo.callback(RandomState(with_gpus).restore)
        for other in others:
            if type(other) is random.Random:
                undo.callback(other.setstate, other.getstate())
            elif type(other) is np.random.Generator:
                undo.callback(setattr, other.bit_generator, "state", other.bit_generator.state)
            elif type(other) in (np.random.RandomState, torch.Generator):
                undo.callback(other.set_state, other.get_state())
        yield
