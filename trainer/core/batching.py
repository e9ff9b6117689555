"""Splits steps into micro-batches. A step's rows never depend on the number of ranks or the micro-batch size."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from trainer.core.config import Settings, Train
from trainer.core.data import Draw, Split
from trainer.core.errors import BadInput
from trainer.core.group import Group, HeldError, failing_together

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # the output of Task.collate
    positions: list[int]  # the positions of its rows within the step
    # All ranks must run equally many micro-batches. A rank with no rows left runs a filler, whose loss counts as 0.
    is_filler: bool
    is_last: bool


@dataclass
class Step:
    """`row_count`, `size` and `target_count` are totals over all ranks; `micro_batches` are this rank's."""

    number: int  # from 1
    is_last: bool
    row_count: int
    size: int  # in the task's unit, such as tokens
    target_count: float  # what the summed loss is divided by: the number of rows, or of target tokens
    failure: HeldError  # if a row fails to load, the error waits here until all ranks can stop together
    data_seconds: float  # the time spent waiting for this step's rows so far
    micro_batches: Iterator[MicroBatch] = field(init=False)  # must be exhausted before the next step is taken


@dataclass(frozen=True)
class _Assignment:
    """A step's rows, and the micro-batches of them that this rank runs."""

    draw: Draw
    size: int
    target_count: float
    own: list[tuple[list[int], bool]]  # for each of this rank's micro-batches: its rows, and whether it is a filler


class BatchLoader:
    """Yields the steps of one split, each with this rank's micro-batches."""

    def __init__(self, split: Split, train: Train, group: Group, settings: Settings) -> None:
        if split.is_empty:
            raise BadInput(f'Task.dataset("{split.name}") has no rows.')
        self.split, self.task = split, split.task
        self.train_config, self.group, self.settings = train, group, settings
        self.steps_per_epoch = math.ceil(split.epoch_rows / train.batch_size) if split.epoch_rows else sys.maxsize
        # Each row's size and target count. For a stream, only the first few rows are measured here.
        self.sizes, self.target_counts = split.measure(split.known_rows)
        self._latest: Any = None  # the last batch that was fetched

    def training(self, done: int) -> Iterator[Step]:
        """Yields the steps after the first `done`. That count is all that a resumed run needs to find its place."""
        return self._steps(self.split.training_draws(self.train_config, done), done)

    def evaluation(self) -> Iterator[Step]:
        return self._steps(self.split.draws(0, self.train_config.batch_size, shuffle=False), 0)

    def position(self, done: int) -> dict[str, int]:
        """Returns the epoch and row reached after `done` steps. Checkpoints store it, but a resume does not use it."""
        epoch, steps = divmod(done, self.steps_per_epoch)
        return {"epoch": epoch, "row": steps * self.train_config.batch_size}

    def _steps(self, draws: Iterator[Draw], done: int) -> Iterator[Step]:
        # The data workers run ahead of the training loop, so they get their own copy of the iterator.
        assignments, ahead = _tee(self._assignments(draws))
        workers, jobs = self.split.start_workers(self.group), _jobs(ahead)
        workers.submit(jobs, self.settings.pin_memory)

        started = time.perf_counter()
        for number, (assignment, is_last) in enumerate(_marking_last(assignments), done + 1):
            if isinstance(assignment, Exception) or self.split.is_streamed or self.split.sampler is not None:
                self._require_same_rows(assignment, is_last, is_first=number == done + 1)
            assert isinstance(assignment, _Assignment)
            if not workers.works_on(jobs):
                raise BadInput(f'Two loops read the Split "{self.split.name}" at once. Make a Split for each.')
            step = Step(
                number,
                is_last,
                row_count=len(assignment.draw.indices),
                size=assignment.size,
                target_count=assignment.target_count,
                failure=HeldError(self.group),
                data_seconds=time.perf_counter() - started,
            )
            step.micro_batches = self._micro_batches(assignment, step)
            yield step
            started = time.perf_counter()

    def _assignments(self, draws: Iterator[Draw]) -> Iterator[_Assignment | Exception]:
        """Yields each step's assignment. An error is yielded, not raised, so that the steps before it still run."""
        try:
            while True:
                with self.group.watchdog.long_task():  # a stream may be slow
                    draw = next(draws, None)
                if draw is None:
                    return
                yield self._assign(draw)
        except Exception as error:
            yield error

    def _assign(self, draw: Draw) -> _Assignment:
        if draw.rows is None:
            sizes, targets = self.sizes[draw.indices], self.target_counts[draw.indices]
        else:
            sizes, targets = self.split.measure(draw.rows)
        # Every rank packs the whole step in the same way, then takes every n-th micro-batch, for n ranks.
        packs = pack_rows(sizes, self.settings.micro_batch, self.group.size, self.task.pads_rows)
        filler = min(filter(None, packs), key=lambda rows: sizes[rows].sum())  # the smallest non-empty one
        own = [(rows, False) if rows else (filler, True) for rows in packs[self.group.rank :: self.group.size]]
        return _Assignment(draw, int(sizes.sum()), float(targets.sum()), own)

    def _micro_batches(self, assignment: _Assignment, step: Step) -> Iterator[MicroBatch]:
        """Yields this rank's micro-batches. After a bad row, it repeats its last batch until all ranks can stop."""
        workers = self.split.start_workers(self.group)
        for place, (rows, is_filler) in enumerate(assignment.own, 1):
            started = time.perf_counter()
            if not step.failure.error:
                with step.failure.holding():
                    self._latest = workers.take()
            if step.failure.error and self._latest is None:
                raise step.failure.error
            step.data_seconds += time.perf_counter() - started
            yield MicroBatch(self._latest, rows, is_filler, is_last=place == len(assignment.own))

    def _require_same_rows(self, assignment: _Assignment | Exception, is_last: bool, is_first: bool) -> None:
        """Checks that all ranks drew the same rows, since a user's stream or sampler may differ between them."""
        with failing_together(self.group):
            if isinstance(assignment, Exception):
                raise assignment
        assert isinstance(assignment, _Assignment)
        if self.group.size == 1:
            return
        draw = assignment.draw
        content = self.task.data_fingerprint(draw.rows) if is_first and draw.rows else None
        if len(set(self.group.gather((draw.indices.tobytes(), is_last, content)))) > 1:
            raise BadInput(
                "The ranks read different rows from the stream or the sampler. Task.dataset must give each rank all "
                "the rows, in one order: the loop deals them out."
            )


def _jobs(assignments: Iterator[_Assignment | Exception]) -> Iterator[Draw]:
    """Yields the data workers' jobs: the rows of each of this rank's micro-batches, step after step."""
    for assignment in assignments:
        if isinstance(assignment, _Assignment):
            for rows, _ in assignment.own:
                yield assignment.draw.part(rows)


def pack_rows(sizes: np.ndarray, capacity: int, ranks: int, padded: bool) -> list[list[int]]:
    """Packs rows into few micro-batches of at most `capacity`, with the same number of micro-batches for each rank.

    Greedy: each row, largest first, joins the micro-batch that ends up smallest. A row above `capacity` goes alone.
    """
    order = np.argsort(-sizes, kind="stable")
    fewest = np.minimum(sizes, capacity).sum() / capacity
    count = ranks * max(1, math.ceil(fewest / ranks))
    while True:
        packs: list[list[int]] = [[] for _ in range(count)]
        loads = np.zeros(count, np.int64)
        widest = np.zeros(count, np.int64)  # each micro-batch's largest row, to which its other rows are padded
        for row in order.tolist():
            grown = loads + (np.maximum(widest, sizes[row]) if padded else sizes[row])
            chosen = int(grown.argmin())
            if packs[chosen] and grown[chosen] > capacity:
                break  # start again with more micro-batches
            packs[chosen].append(row)
            loads[chosen], widest[chosen] = grown[chosen], max(widest[chosen], sizes[row])
        else:
            return [sorted(rows) for rows in packs]
        count += ranks


def _marking_last(items: Iterator[T]) -> Iterator[tuple[T, bool]]:
    current = next(items, None)
    while current is not None:
        following = next(items, None)
        yield current, following is None
        current = following


def _tee(items: Iterator[T]) -> tuple[Iterator[T], Iterator[T]]:
    """Like itertools.tee, but frees an item once both copies have passed it. itertools keeps up to 57 used items."""
    queues: tuple[deque[T], deque[T]] = deque(), deque()

    def copy(own: deque[T]) -> Iterator[T]:
        while True:
            if not own:
                following = list(islice(items, 1))
                for queue in queues:
                    queue.extend(following)
            if not own:
                return
            yield own.popleft()

    return copy(queues[0]), copy(queues[1])
