"""A task's data: which rows each step takes, and how rows become a batch."""

import copy
import math
import operator
import os
import random
import traceback
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice, tee
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, Dataset, default_collate, get_worker_info

from trainer.core.config import Train
from trainer.core.errors import BadInput, TrainerError, first_line
from trainer.core.group import Group
from trainer.core.task import Rows, Task
from trainer.core.torch_utils import RandomState, random_state_kept, seed_cpu, seed_everything
from trainer.core.utils import patched
from trainer.core.workers import Workers

STREAM_BLOCK = 64  # rows that are read at once
SAMPLER_BLOCK = 2**16  # indices that are drawn at once; a sampler may be endless


@contextmanager
def at_row(rows: "Rows | Stream", index: int) -> Iterator[None]:
    """Turns an exception from the user's code, as it reads or augments a row, into a BadInput that names the row."""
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


@dataclass(frozen=True)
class Draw:
    """Which rows a step or a micro-batch takes. They are fetched later, perhaps by a worker process."""

    epoch: int
    indices: np.ndarray  # the rows' indices in the dataset or the stream
    # Each row's augmentation seed: its index, or its position in the epoch if a sampler is used (rows may repeat).
    seeds: np.ndarray
    rows: list[Any] | None = None  # a stream's rows themselves, since they cannot be fetched by index

    def part(self, places: list[int]) -> "Draw":
        rows = None if self.rows is None else [self.rows[place] for place in places]
        return Draw(self.epoch, self.indices[places], self.seeds[places], rows)


class Split:
    """Wraps the result of `Task.dataset(name)`, called under the run's seed so that every rank gets the same rows."""

    def __init__(self, task: Task, name: str, seed: int, workers: int | None = None) -> None:
        self.task, self.name, self.seed = task, name, seed
        source = self._open()
        self.loader = source if isinstance(source, DataLoader) else None
        self.rows: Any = _rows_of(source)
        self.is_streamed = self.rows is not None and not _is_indexed(self.rows)
        if self.is_streamed:
            if not isinstance(self.rows, Iterable):
                kind = type(self.rows).__name__
                raise BadInput(f'Task.dataset("{name}") gave a {kind}, which is not iterable, and lacks len or [].')
            self.rows = Stream(self.rows, lambda: _rows_of(self._open()), seed)
        self.known_rows = peek(self.rows)  # all the rows, or the first few of a stream

        # If the task returned a DataLoader, reuse its sampler, its collate_fn and its number of workers.
        self.collate: Callable[[list[Any]], Any] = task.collate
        self.sampler: Sampled | None = None
        self.workers = default_workers(task)
        if self.loader is not None:
            self.sampler = None if self.is_streamed else Sampled(self.loader, seed)
            self.workers = self.loader.num_workers or self.workers
            if self.loader.collate_fn is not default_collate:
                self.collate = self.loader.collate_fn
        if workers is not None:
            self.workers = workers
        self._workers: Workers | None = None

    @property
    def is_empty(self) -> bool:
        return self.rows is None or not len(self.known_rows) or self.epoch_rows == 0

    @cached_property
    def epoch_rows(self) -> int | None:
        """The number of rows in an epoch. None for a stream, or a sampler with no length."""
        if self.sampler is not None:
            return self.sampler.count_rows()
        return None if self.is_streamed else len(self.rows)

    def count_steps(self, train: Train) -> int:
        if train.max_steps:
            return train.max_steps
        if self.epoch_rows is None:
            cause = "The data is streamed" if self.is_streamed else "The sampler has no length"
            raise BadInput(f"{cause}, so its epochs cannot be counted. Set train.max_steps.")
        steps_per_epoch = math.ceil(self.epoch_rows / train.batch_size)
        # Round before the ceiling, since in floating point 1.1 * 50 is a little over 55.
        return max(1, math.ceil(round(train.epochs * steps_per_epoch, 6)))

    def measure(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's size and each row's target count."""
        return np.asarray(self.task.row_sizes(rows)), np.asarray(self.task.loss_terms(rows))

    def training_draws(self, train: Train, done: int) -> Iterator[Draw]:
        """Yields the rows of each remaining step, skipping the first `done` steps."""
        if self.epoch_rows and self.sampler is None:
            first_epoch, skipped = divmod(done, math.ceil(self.epoch_rows / train.batch_size))
        else:  # a stream or a sampler is replayed from its start, since it may keep state
            first_epoch, skipped = 0, done
        draws = self._epochs(first_epoch, train)
        steps_left = max(0, self.count_steps(train) - done)
        return islice(draws, skipped, skipped + steps_left)

    def draws(self, epoch: int, size: int, shuffle: bool) -> Iterator[Draw]:
        """Yields the rows of one epoch, `size` at a time."""
        if self.is_streamed or self.sampler is not None:
            yield from self._draws_in_own_order(epoch, size)
            return
        order = np.arange(len(self.rows))
        if shuffle:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            yield Draw(epoch, indices, seeds=indices)

    def seed_row(self, epoch: int, row_seed: int) -> None:
        """Seeds the global generators, so that a row is the same whichever process reads it."""
        tag = 2 if self.name == "train" else 3  # so that train rows, eval rows and the loop never use the same seed
        seed_cpu(self.seed, epoch, row_seed, tag)

    def fetch(self, draw: Draw) -> list[Any]:
        rows = []
        for place, (index, row_seed) in enumerate(zip(draw.indices.tolist(), draw.seeds.tolist(), strict=True)):
            self.seed_row(draw.epoch, row_seed)
            with at_row(self.rows, index):
                row = self.rows[index] if draw.rows is None else draw.rows[place]
                if self.name == "train":
                    row = self.task.augment(row, np.random.default_rng([self.seed, draw.epoch, row_seed]))
            rows.append(row)
        return rows

    def make_batch(self, draw: Draw) -> Any:
        """Reads the rows, augments them if this is the training split, and collates them."""
        with random_state_kept(with_gpus=False):  # `fetch` reseeds, which must not change the model's dropout
            return self.collate(self.fetch(draw))

    def start_workers(self, group: Group) -> Workers:
        """Returns this split's data workers, starting them at the first call."""
        if self._workers is None:
            self._workers = Workers(self.make_batch, self.workers, group, self._init_worker, self.seed)
        return self._workers

    def _draws_in_own_order(self, epoch: int, size: int) -> Iterator[Draw]:
        """Yields one epoch in the stream's or sampler's own order. A stream gives rows, and a sampler indices."""
        items = iter(self.rows) if self.sampler is None else self.sampler.epoch(epoch)
        for start in count(0, size):
            taken = list(islice(items, size))
            if not taken:
                return
            places = np.arange(start, start + len(taken))
            if self.is_streamed:
                yield Draw(epoch, indices=places, seeds=places, rows=taken)
            else:
                yield Draw(epoch, indices=np.array(taken), seeds=places)

    def _init_worker(self, number: int) -> None:
        if self.loader is not None and self.loader.worker_init_fn:
            # The user's worker_init_fn expects their own dataset in the worker info, not our batch-making wrapper.
            object.__setattr__(get_worker_info(), "dataset", self.loader.dataset)
            self.loader.worker_init_fn(number)

    def _epochs(self, first: int, train: Train) -> Iterator[Draw]:
        for epoch in count(first):
            draws = self.draws(epoch, train.batch_size, train.shuffle)
            first_draw = next(draws, None)
            if first_draw is None:  # a sampler that is an iterator is exhausted after one epoch
                return
            yield first_draw
            yield from draws
            if self.is_streamed:  # a stream is read for one epoch only
                return

    def _open(self) -> Any:
        seed_everything(self.seed)
        with _as_one_rank():
            return self.task.dataset(self.name)


def default_workers(task: Task) -> int:
    return min(task.loader_workers, len(os.sched_getaffinity(0)))


def _rows_of(source: Any) -> Any:
    if not isinstance(source, DataLoader):
        return source
    if source.batch_sampler is None:
        raise BadInput(
            "Task.dataset returned a DataLoader with batch_size=None, whose items are whole batches. Give it single "
            "rows: the run makes the batches, of train.batch_size rows."
        )
    return source.dataset


def _is_indexed(rows: Any) -> bool:
    """Whether `rows` supports len and []. The [] that torch's IterableDataset inherits only raises, so it's ignored."""
    indexes = getattr(type(rows), "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__
    return indexes and hasattr(rows, "__len__")


# Data that sets its own order: a stream, or the sampler of a DataLoader


class Stream:
    """A dataset with no length. Every rank reads all of it, in order, and trains on its own part of each step.

    `head` holds its first rows, which the planner and the data checks use as a sample of the whole stream.
    """

    def __init__(self, source: Iterable[Any], reopen: Callable[[], Any], seed: int) -> None:
        self._source, self._reopen, self._seed = source, reopen, seed
        self._state_when_opened = RandomState()
        self._unread: Iterator[list[Any]] | None = self._blocks()
        self.head = next(self._unread)

    def __iter__(self) -> Iterator[Any]:
        blocks, self._unread = self._unread, None
        if blocks is not None:  # the first pass reuses `head`, then continues the iterator that read it
            return chain(self.head, chain.from_iterable(blocks))
        if isinstance(self._source, Iterator):  # it can be read only once, so open it again for each later pass
            with random_state_kept():
                used, self._source = self._source, self._reopen()
            if self._source is used:
                raise BadInput("Task.dataset returned an iterator that is used up. Make a new one at each call.")
        return chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[list[Any]]:
        """Reads the stream once, under a random state of its own that carries on from block to block.

        So each split, rank and pass gets the same random numbers, as holding out rows by a coin toss needs.
        """
        with random_state_kept():
            self._state_when_opened.restore()
            rows = iter(self._source)
            seed_everything(self._seed, 0)
            state = RandomState()
        while True:
            with random_state_kept():
                state.restore()
                try:
                    block = list(islice(rows, STREAM_BLOCK))
                except Exception as error:
                    vars(error)["in_data"] = True  # marks a data error, so a resume accepts the corrected data
                    raise
                state = RandomState()
            yield block
            if len(block) < STREAM_BLOCK:
                return


def peek(dataset: Any) -> Any:
    """Returns the rows that can be inspected without consuming any: a stream's `head`, or else the whole dataset."""
    return dataset.head if isinstance(dataset, Stream) else dataset


class Sampled:
    """Draws row indices from a DataLoader's sampler, reseeded for each epoch. Every rank draws all the indices."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._seed = seed
        batches = loader.batch_sampler
        self._gives_batches = type(batches) is not BatchSampler
        sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
        if isinstance(sampler, data.DistributedSampler):  # undo its sharding, since the loop divides the rows
            sampler = copy.copy(sampler)
            sampler.num_replicas, sampler.rank, sampler.seed = 1, 0, sampler.seed + seed
            sampler.num_samples = sampler.total_size = len(sampler.dataset)
        self._sampler = sampler
        self.shuffles = not isinstance(sampler, data.SequentialSampler) and getattr(sampler, "shuffle", True)
        # Iterating may change the sampler, as an in-place shuffle does. The data checks also read epoch 0, but not on
        # every rank or after a resume. So epoch 0 is drawn once and cached, which keeps all ranks' samplers equal.
        self._first_epoch = self._blocks(0)

    def count_rows(self) -> int | None:
        """Returns the number of rows in an epoch, or None if the sampler has no length."""
        if not isinstance(self._sampler, Sized):
            return None
        return sum(1 for _ in self.epoch(0)) if self._gives_batches else len(self._sampler)

    def epoch(self, number: int) -> Iterator[int]:
        if number > 0:
            return chain.from_iterable(self._blocks(number))
        self._first_epoch, blocks = tee(self._first_epoch)
        return chain.from_iterable(blocks)

    def _blocks(self, epoch: int) -> Iterator[np.ndarray]:
        for number in count():
            with random_state_kept(with_gpus=False):
                block_seed = seed_cpu(self._seed, epoch, number)
                if number == 0:
                    _start_epoch(self._sampler, epoch, block_seed)
                    indices = chain.from_iterable(self._sampler) if self._gives_batches else iter(self._sampler)
                block = list(islice(indices, SAMPLER_BLOCK))
            try:
                rows = np.fromiter(map(operator.index, block), np.int64)
            except TypeError:
                raise BadInput(f"The DataLoader's sampler must give row numbers, not {block[0]!r:.80}.") from None
            yield rows
            if len(block) < SAMPLER_BLOCK:
                return


def _as_one_rank() -> AbstractContextManager[None]:
    """Makes a DistributedSampler created inside it see a world size of 1, since the loop divides the rows itself."""
    alone = SimpleNamespace(is_available=lambda: True, get_world_size=lambda: 1, get_rank=lambda: 0)
    return patched(data.distributed, "dist", alone)


def _start_epoch(sampler: Any, epoch: int, seed: int) -> None:
    """Calls `set_epoch` and seeds the sampler's random generators, then does the same for any sampler it wraps."""
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    for name, part in getattr(sampler, "__dict__", {}).items():
        if isinstance(part, torch.Generator):
            part.manual_seed(seed)
        elif isinstance(part, random.Random | np.random.RandomState):
            part.seed(seed)
        elif isinstance(part, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(seed).state
        elif isinstance(part, data.Sampler) or name == "sampler":
            _start_epoch(part, epoch, seed)
