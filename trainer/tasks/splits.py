"""A task's data, fetched once and only when it is needed."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch.utils.data import Dataset

from trainer.errors import BadInput, TrainerError, first_line
from trainer.tasks.base import Rows, Task
from trainer.tasks.stream import Stream, peek
from trainer.utils.content import is_in_memory
from trainer.utils.seeds import seed_everything


@contextmanager
def at_row(rows: Rows | Stream, index: int) -> Iterator[None]:
    """Says which row it was, if the user's code raises while it reads or augments one."""
    try:
        yield
    except (TrainerError, MemoryError):
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        among = "stream" if isinstance(rows, Stream) else f"{len(rows):,} in a {type(rows).__name__}"
        raise BadInput(
            f"data: row {index} (counted from 0) of the {among} raised "
            f"{type(error).__name__}: {first_line(error)} ({place.filename}, line {place.lineno})."
        ) from error


def read_row(rows: Rows, index: int) -> Any:
    with at_row(rows, index):
        return rows[index]


class _Numbered:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return read_row(self.rows, index)


class Splits:
    """Each split is made under the run's seed, so that every rank, and a resumed run, gets the same rows."""

    def __init__(self, task: Task, seed: int) -> None:
        self.task, self.seed = task, seed

    @cached_property
    def train(self) -> Rows | Stream:
        rows = self._fetch("train")
        if rows is None:
            raise BadInput('data.train: the task\'s dataset("train") has no rows.')
        return rows

    @cached_property
    def eval(self) -> Rows | Stream | None:
        return self._fetch("eval")

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        """For the plan: what makes a batch of training rows."""
        return self.task.collate

    @property
    def workers(self) -> int:
        """For the plan: the loader processes of each rank, over both splits."""
        return 2 * self.task.loader_workers

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        seed_everything(self.seed)  # a row may be drawn at random as it is read
        splits = {"data.train": self.train, "data.eval": self.eval}
        return {key: None if rows is None else self._fingerprint(peek(rows)) for key, rows in splits.items()}

    def _fingerprint(self, rows: Rows) -> str:
        # A task's own method is handed its own dataset, of which it may use more than the rows.
        is_default = getattr(self.task.data_fingerprint, "__func__", None) is Task.data_fingerprint
        return self.task.data_fingerprint(_Numbered(rows) if is_default and not is_in_memory(rows) else rows)

    def _fetch(self, split: str) -> Rows | Stream | None:
        rows = self._open(split)
        if rows is not None and not _is_indexed(rows):
            if not isinstance(rows, Iterable):
                raise BadInput(f'Task.dataset("{split}") returned a {type(rows).__name__}, which is not iterable.')
            rows = Stream(rows, lambda: self._open(split), self.seed)
        return rows if rows is not None and len(peek(rows)) else None

    def _open(self, split: str) -> Any:
        seed_everything(self.seed)
        return self.task.dataset(split)


def _is_indexed(rows: Any) -> bool:
    """torch's IterableDataset inherits a [] that only raises."""
    indexes = getattr(type(rows), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    return indexes and hasattr(rows, "__len__")
