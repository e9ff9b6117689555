"""A task's data, fetched once and only when it is needed."""

import random
from functools import cached_property

import numpy as np
import torch

from trainer.errors import BadInput
from trainer.tasks.base import Rows, Task


def seed_everything(*numbers: int) -> None:
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0]) if numbers[1:] else numbers[0]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class Splits:
    """Each split is made under the run's seed, so that every rank, and a resumed run, gets the same rows."""

    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.seed = task, seed

    @cached_property
    def train(self) -> Rows:
        rows = self._fetch("train")
        if rows is None:
            raise BadInput('data.train: the task\'s dataset("train") has no rows.')
        return rows

    @cached_property
    def eval(self) -> Rows | None:
        return self._fetch("eval")

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        seed_everything(self.seed)  # a row may be drawn at random as it is read
        splits = {"data.train": self.train, "data.eval": self.eval}
        return {key: None if rows is None else self.task.data_fingerprint(rows) for key, rows in splits.items()}

    def _fetch(self, split: str) -> Rows | None:
        seed_everything(self.seed)
        rows = self.task.dataset(split)
        if rows is not None and not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
            raise BadInput(f'Task.dataset("{split}") returned a {type(rows).__name__}, which lacks len or [].')
        return rows if rows is not None and len(rows) else None
