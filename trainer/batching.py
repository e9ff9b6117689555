"""Rows -> steps -> micro-batches. A step's rows depend on the seed alone, never on the ranks or the plan."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

from trainer.config import Settings, Train
from trainer.errors import BadInput
from trainer.runtime.group import Group
from trainer.runtime.pinning import pinned
from trainer.tasks.base import Rows, Task
from trainer.tasks.splits import at_row
from trainer.tasks.stream import Stream
from trainer.utils.prefetch import marking_last, prefetched, tee
from trainer.utils.tensors import map_tensors

BATCHES_AHEAD = 2  # that each worker holds ready


@dataclass(frozen=True)
class MicroBatch:
    batch: Any  # as Task.collate made it
    rows: list[int]  # their places in the step
    weight: float  # 1; or 0 when this rank has no rows left, and repeats one only to keep pace with the others
    is_last: bool


@dataclass(frozen=True)
class Step:
    """`rows`, `size` and `loss_count` are totals over all ranks; `micro_batches` are this rank's."""

    number: int  # from 1
    is_last: bool
    rows: int
    size: int  # in the task's unit, such as tokens
    loss_count: float  # of loss terms, such as supervised tokens: what the summed loss is divided by
    micro_batches: Iterator[MicroBatch]  # to be used up before the next step is taken


@dataclass(frozen=True)
class Draw:
    """The rows that a step takes, before they are fetched."""

    epoch: int
    source: Any  # indexed by `indices`
    indices: np.ndarray
    sizes: np.ndarray
    terms: np.ndarray


def count_steps(train: Train, dataset: Rows | Stream) -> int:
    if train.max_steps:
        return train.max_steps
    if isinstance(dataset, Stream):
        raise BadInput("The data is streamed, so its epochs cannot be counted. Set train.max_steps.")
    return math.ceil(train.epochs * math.ceil(len(dataset) / train.batch_size))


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


class BatchLoader:
    """One split's rows, served step by step."""

    def __init__(self, task: Task, dataset: Rows | Stream, train: Train, group: Group, plan: Settings) -> None:
        self.task, self.dataset, self.train, self.group, self.plan = task, dataset, train, group, plan
        self.steps_per_epoch = sys.maxsize
        if not isinstance(dataset, Stream):
            self.steps_per_epoch = math.ceil(len(dataset) / train.batch_size)
            self.sizes, self.terms = np.asarray(task.row_sizes(dataset)), np.asarray(task.loss_terms(dataset))

    def training(self, done: int) -> Iterator[Step]:
        """The run's steps after the first `done`, which is all that a resumed run needs to find its position."""
        first_epoch, taken = divmod(done, self.steps_per_epoch)
        epochs = [0] if isinstance(self.dataset, Stream) else count(first_epoch)
        draws = (draw for epoch in epochs for draw in self._epoch(epoch, self.train.shuffle))
        left = count_steps(self.train, self.dataset) - done
        return self._steps(islice(draws, taken, taken + left), done, augment=True)

    def evaluation(self) -> Iterator[Step]:
        return self._steps(self._epoch(0, shuffle=False), 0, augment=False)

    def _epoch(self, epoch: int, shuffle: bool) -> Iterator[Draw]:
        size = self.train.batch_size
        if isinstance(self.dataset, Stream):
            for start, rows in self.dataset.in_steps(size, self.task, self.group):
                sizes, terms = np.asarray(self.task.row_sizes(rows)), np.asarray(self.task.loss_terms(rows))
                yield Draw(epoch, dict(enumerate(rows, start)), start + np.arange(len(rows)), sizes, terms)
            return
        order = np.arange(len(self.dataset))
        if shuffle:
            np.random.default_rng([self.train.seed, epoch]).shuffle(order)
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            yield Draw(epoch, self.dataset, indices, self.sizes[indices], self.terms[indices])

    def _steps(self, draws: Iterator[Draw], done: int, augment: bool) -> Iterator[Step]:
        """One cursor runs ahead and fetches rows. The other numbers the steps, and hands out what was fetched."""
        current, ahead = tee((draw, self._deal(draw)) for draw in draws)
        fetches = (
            [partial(self._fetch, draw, place, augment) for place in rows] for draw, dealt in ahead for rows, _ in dealt
        )
        batches = map(self._collate, prefetched(fetches, self.task.loader_threads))
        for number, ((draw, dealt), is_last) in enumerate(marking_last(current), done + 1):
            micro_batches = (
                MicroBatch(next(batches), rows, weight, is_last=place == len(dealt))
                for place, (rows, weight) in enumerate(dealt, 1)
            )
            totals = len(draw.indices), int(draw.sizes.sum()), float(draw.terms.sum())
            yield Step(number, is_last, *totals, micro_batches)

    def _deal(self, draw: Draw) -> list[tuple[list[int], float]]:
        """The rows and the weight of each of this rank's micro-batches."""
        packs = pack_rows(draw.sizes, self.plan.micro_batch, self.group.size, self.task.pads_rows)
        filler = min(filter(None, packs), key=lambda rows: draw.sizes[rows].sum())
        return [(rows, 1.0) if rows else (filler, 0.0) for rows in packs[self.group.rank :: self.group.size]]

    def _fetch(self, draw: Draw, place: int, augment: bool) -> Any:
        index = int(draw.indices[place])
        with at_row(self.dataset, index):
            row = draw.source[index]
            rng = np.random.default_rng([self.train.seed, draw.epoch, index])
            return self.task.augment(row, rng) if augment else row

    def _collate(self, rows: list[Any]) -> Any:
        batch = self.task.collate(rows)
        # A copy from pinned memory overlaps the GPU's work.
        return map_tensors(batch, pinned) if self.plan.pin_memory and self.group.device.type == "cuda" else batch
