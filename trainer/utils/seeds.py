"""The random state of Python, NumPy and torch."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch


def seed_everything(*numbers: int) -> None:
    torch.manual_seed(seed_cpu(*numbers))


def seed_cpu(*numbers: int) -> int:
    """Leaves the GPU's generator alone. It returns the seed that it made of `numbers`."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0]) if numbers[1:] else numbers[0]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    return seed


@contextmanager
def cpu_random_state_kept() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def random_state_kept(others: Iterable[Any] = ()) -> Iterator[None]:
    """That of Python, numpy and torch, and of any generators among `others`."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as undo, torch.random.fork_rng(devices):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for other in others:
            if type(other) is random.Random:
                undo.callback(other.setstate, other.getstate())
            elif type(other) is np.random.Generator:
                undo.callback(setattr, other.bit_generator, "state", other.bit_generator.state)
            elif type(other) in (np.random.RandomState, torch.Generator):
                undo.callback(other.set_state, other.get_state())
        yield
