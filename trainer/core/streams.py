"""Data that comes in an order of its own: a stream, which has no length, or the sampler of a task's DataLoader."""

import copy
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager
from itertools import chain, count, islice, tee
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, SequentialSampler, distributed

from trainer.core.config import Train
from trainer.core.errors import BadInput
from trainer.core.torch_utils import cpu_random_state_kept, random_state_kept, seed_cpu, seed_everything
from trainer.core.utils import patched

STREAM_BLOCK = 64  # rows that are read at once

SAMPLER_BLOCK = 2**16  # indices that are drawn at once; a sampler may be endless


class Stream:
    """A data set with no length. Every rank reads all of it, in order, and trains on its own part of each step.

    `head` is its first rows, which stand for all of them wherever rows are looked at beforehand.
    """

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
            if len(block) < STREAM_BLOCK:
                return
            block = self._read(rows, number)

    def _restart(self) -> Iterator[Any]:
        """Each evaluation after the first reads the stream again."""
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
                return list(islice(rows, STREAM_BLOCK))
            except Exception as error:
                vars(error)["in_data"] = True  # so the run may go on once the data is mended
                raise


def peek(dataset: Any) -> Any:
    """The rows that can be looked at without reading on."""
    return dataset.head if isinstance(dataset, Stream) else dataset


class Sampled:
    """The row numbers that a DataLoader's sampler gives, for all the ranks together, and seeded for each epoch."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._seed = seed
        batches = loader.batch_sampler
        self._gives_batches = type(batches) is not BatchSampler
        sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
        if isinstance(sampler, DistributedSampler):  # it may have been told its rank
            sampler = copy.copy(sampler)
            sampler.num_replicas, sampler.rank, sampler.seed = 1, 0, sampler.seed + seed
            sampler.num_samples = sampler.total_size = len(sampler.dataset)
        self._sampler = sampler
        self.shuffles = not isinstance(sampler, SequentialSampler) and getattr(sampler, "shuffle", True)
        # A pass may change the sampler, as a shuffle in place does. Checks look at the first epoch too, on some ranks
        # and not after a resume, so that epoch is drawn once and kept.
        self._first_epoch = self._blocks(0)

    def count_rows(self) -> int | None:
        """The rows in an epoch. None if the sampler has no length."""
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
            with cpu_random_state_kept():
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


def as_one_rank() -> AbstractContextManager[None]:
    """Inside it, a DistributedSampler takes all the rows, and needs no process group. The loop deals the rows out."""
    alone = SimpleNamespace(is_available=lambda: True, get_world_size=lambda: 1, get_rank=lambda: 0)
    return patched(distributed, "dist", alone)


def unused_options(loader: DataLoader[Any], train: Train) -> list[str]:
    """The loader's options that a run does not follow, to warn of."""
    batches: Any = loader.batch_sampler
    own_batches = type(batches) is not BatchSampler
    found = {
        "its batch_sampler's batches (their rows are taken in order)": own_batches,
        f"its batch_size (train.batch_size is {train.batch_size})": (
            not own_batches and batches.batch_size not in (1, train.batch_size)
        ),
        "drop_last (an epoch's last step may be short)": not own_batches and batches.drop_last,
        "its class's own __iter__": type(loader).__iter__ is not DataLoader.__iter__,
        "pin_memory (see plan.pin_memory)": loader.pin_memory,
        "timeout (see hardware.timeout_s)": loader.timeout,
        "prefetch_factor": loader.prefetch_factor not in (None, 2),
        "multiprocessing_context (workers are forked)": loader.multiprocessing_context,
    }
    return [name for name, is_set in found.items() if is_set]


def _start_epoch(sampler: Any, epoch: int, seed: int) -> None:
    """Tells the sampler its epoch, and seeds the generators that it holds and the samplers that it wraps."""
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    for name, part in getattr(sampler, "__dict__", {}).items():
        if isinstance(part, torch.Generator):
            part.manual_seed(seed)
        elif isinstance(part, random.Random | np.random.RandomState):
            part.seed(seed)
        elif isinstance(part, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(seed).state
        elif isinstance(part, Sampler) or name == "sampler":
            _start_epoch(part, epoch, seed)
