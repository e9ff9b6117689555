"""Rows -> steps -> micro-batches. A step's rows depend on the seed alone, never on the ranks or the plan."""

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
from trainer.core.workers import Pin

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # as Task.collate made it
    rows: list[int]  # their places in the step
    weight: float  # 1; or 0 when this rank has no rows left, and repeats one only to keep pace with the others
    is_last: bool


@dataclass
class Step:
    """`rows`, `size` and `loss_count` are totals over all ranks; `micro_batches` are this rank's."""

    number: int  # from 1
    is_last: bool
    rows: int
    size: int  # in the task's unit, such as tokens
    loss_count: float  # of loss terms, such as supervised tokens: what the summed loss is divided by
    failure: HeldError  # of a row that this rank could not fetch
    data_seconds: float  # waited for rows so far
    micro_batches: Iterator[MicroBatch] = field(init=False)  # to be used up before the next step is taken


@dataclass(frozen=True)
class _Deal:
    """A step's rows, shared out among the ranks."""

    draw: Draw
    size: int
    loss_count: float
    own: list[tuple[list[int], float]]  # the rows and the weight of each of this rank's micro-batches


class BatchLoader:
    """One split's rows, served step by step. `pin` puts a batch's tensor into pinned memory."""

    def __init__(self, split: Split, train: Train, group: Group, settings: Settings, pin: Pin | None = None) -> None:
        self.split, self.task, self.train, self.group, self.settings, self.pin = (
            split,
            split.task,
            train,
            group,
            settings,
            pin,
        )
        self.steps_per_epoch = math.ceil(split.epoch_rows / train.batch_size) if split.epoch_rows else sys.maxsize
        # Of a stream, these are the first rows'.
        self.sizes, self.terms = split.measure(split.known_rows)
        self._latest: Any = None

    def training(self, done: int) -> Iterator[Step]:
        """The run's steps after the first `done`, which is all that a resumed run needs to find its position."""
        return self._steps(self.split.training_draws(self.train, done), done)

    def evaluation(self) -> Iterator[Step]:
        return self._steps(self.split.draws(0, self.train.batch_size, shuffle=False), 0)

    def position(self, done: int) -> dict[str, int]:
        """Where in the data a run stands after `done` steps."""
        epoch, steps = divmod(done, self.steps_per_epoch)
        return {"epoch": epoch, "row": steps * self.train.batch_size}

    def _steps(self, draws: Iterator[Draw], done: int) -> Iterator[Step]:
        """The workers read ahead in one copy of the deals. The other copy numbers the steps."""
        deals, ahead = _tee(self._deals(draws))
        jobs = (deal.draw.part(rows) for deal in ahead if isinstance(deal, _Deal) for rows, _ in deal.own)
        self.split.start_workers(self.group).submit(jobs, self.pin)
        started = time.perf_counter()
        for number, (deal, is_last) in enumerate(_marking_last(deals), done + 1):
            if isinstance(deal, Exception) or self.split.is_streamed or self.split.sampler is not None:
                self._require_same_rows(deal, is_last, is_first=number == done + 1)
            assert isinstance(deal, _Deal)
            totals = len(deal.draw.indices), deal.size, deal.loss_count
            step = Step(number, is_last, *totals, HeldError(self.group), time.perf_counter() - started)
            step.micro_batches = self._micro_batches(deal, step)
            yield step
            started = time.perf_counter()

    def _deals(self, draws: Iterator[Draw]) -> Iterator[_Deal | Exception]:
        """An error in reading ahead takes its place in the line, so that the steps before it are still taken."""
        try:
            while True:
                with self.group.watchdog.long_task():  # a stream may be slow
                    draw = next(draws, None)
                if draw is None:
                    return
                yield self._deal(draw)
        except Exception as error:
            yield error

    def _deal(self, draw: Draw) -> _Deal:
        if draw.rows is None:
            sizes, terms = self.sizes[draw.indices], self.terms[draw.indices]
        else:
            sizes, terms = self.split.measure(draw.rows)
        packs = pack_rows(sizes, self.settings.micro_batch, self.group.size, self.task.pads_rows)
        filler = min(filter(None, packs), key=lambda rows: sizes[rows].sum())
        own = [(rows, 1.0) if rows else (filler, 0.0) for rows in packs[self.group.rank :: self.group.size]]
        return _Deal(draw, int(sizes.sum()), float(terms.sum()), own)

    def _micro_batches(self, deal: _Deal, step: Step) -> Iterator[MicroBatch]:
        """After a bad row, this rank repeats its latest batch to keep pace, until all ranks can stop together."""
        workers = self.split.start_workers(self.group)
        for place, (rows, weight) in enumerate(deal.own, 1):
            started = time.perf_counter()
            if not step.failure.error:
                with step.failure.holding():
                    self._latest = workers.take()
            if step.failure.error and self._latest is None:
                raise step.failure.error
            step.data_seconds += time.perf_counter() - started
            yield MicroBatch(self._latest, rows, weight, is_last=place == len(deal.own))

    def _require_same_rows(self, deal: _Deal | Exception, is_last: bool, is_first: bool) -> None:
        """A stream and a sampler are the user's code. Ranks that disagree would train on the wrong rows, or hang."""
        with failing_together(self.group):
            if isinstance(deal, Exception):
                raise deal
        assert isinstance(deal, _Deal)
        if self.group.size == 1:
            return
        draw = deal.draw
        content = self.task.data_fingerprint(draw.rows) if is_first and draw.rows else None
        if len(set(self.group.gather((draw.indices.tobytes(), is_last, content)))) > 1:
            raise BadInput(
                "The ranks read different rows from the stream or the sampler. Task.dataset must give each rank all "
                "the rows, in one order: the loop deals them out."
            )


def pack_rows(sizes: np.ndarray, capacity: int, ranks: int, padded: bool) -> list[list[int]]:
    """Splits rows into the fewest micro-batches that are the same in number on each rank and within `capacity`.

    Each row, largest first, goes where it leaves the lightest load. One that exceeds `capacity` goes alone.
    """
    order = np.argsort(-sizes, kind="stable")
    count = ranks * max(1, math.ceil(np.minimum(sizes, capacity).sum() / capacity / ranks))
    while True:
        bins: list[list[int]] = [[] for _ in range(count)]
        loads, widest = np.zeros(count, np.int64), np.zeros(count, np.int64)
        for row in order.tolist():
            grown = loads + (np.maximum(widest, sizes[row]) if padded else sizes[row])
            chosen = int(grown.argmin())
            if bins[chosen] and grown[chosen] > capacity:
                break
            bins[chosen].append(row)
            loads[chosen], widest[chosen] = grown[chosen], max(widest[chosen], sizes[row])
        else:
            return [sorted(rows) for rows in bins]
        count += ranks


def _marking_last(items: Iterator[T]) -> Iterator[tuple[T, bool]]:
    """Each item, and whether it is the last."""
    current = next(items, None)
    while current is not None:
        following = next(items, None)
        yield current, following is None
        current = following


def _tee(items: Iterator[T]) -> tuple[Iterator[T], Iterator[T]]:
    """As itertools.tee, which would keep up to 57 steps of a stream's rows that both copies have passed."""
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
