"""A data set with no length. Every rank reads all of it, in order, and trains on its own part of each step."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import Any

from trainer.errors import BadInput
from trainer.utils.seeds import random_state_kept, seed_everything

BLOCK = 64  # rows that are read at once


class Stream:
    """`head` is its first rows, which stand for all of them in the plan and in the run folder's record."""

    def __init__(self, source: Iterable[Any], reopen: Callable[[], Any], seed: int) -> None:
        self._source, self._reopen, self._seed = source, reopen, seed
        self._unread: Iterator[Any] | None = iter(source)
        self.head = self._read(self._unread, 0)

    def __iter__(self) -> Iterator[Any]:
        rows = self._restart() if self._unread is None else self._unread
        block = self._read(rows, 0) if self._unread is None else self.head
        self._unread = None
        for number in count(1):
            yield from block
            if len(block) < BLOCK:
                return
            block = self._read(rows, number)

    def _restart(self) -> Iterator[Any]:
        """For each evaluation after the first."""
        if isinstance(self._source, Iterator):
            with random_state_kept():
                used, self._source = self._source, self._reopen()
            if self._source is used:
                raise BadInput("Task.dataset returned an iterator that is used up. Make a new one at each call.")
        return iter(self._source)

    def _read(self, rows: Iterator[Any], number: int) -> list[Any]:
        with random_state_kept():  # so that rows drawn at random are the same on each rank, and after a resume
            seed_everything(self._seed, number)
            try:
                return list(islice(rows, BLOCK))
            except Exception as error:
                vars(error)["in_data"] = True  # so the run may go on once the data is mended
                raise


def peek(dataset: Any) -> Any:
    """The rows that can be looked at without reading on."""
    return dataset.head if isinstance(dataset, Stream) else dataset
