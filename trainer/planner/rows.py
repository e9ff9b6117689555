"""The rows that a trace is made of: the largest of a split, and shorter ones made from it."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from trainer.planner.compat import tree_leaves, tree_map
from trainer.tasks.base import Rows, Task
from trainer.tasks.splits import read_row
from trainer.tasks.stream import BLOCK, Stream, peek

# How many rows of a split are read to find the largest, where the task does not give their sizes.
MOST_LAZY_ROWS, MOST_ROWS_IN_A_LIST = 48, 100_000
SPARES = 7


@dataclass(frozen=True)
class Largest:
    row: Any
    size: int  # in the task's `size_unit`
    spares: list[Any] = field(default_factory=list)  # the next largest, in case the row has nothing to learn from
    certain: bool = True  # false if rows differ in size, and some were not read


def count_rows(split: Rows | Stream) -> float:
    """Infinite for a stream that goes on beyond its first rows."""
    count = len(peek(split))
    return math.inf if isinstance(split, Stream) and count == BLOCK else count


def find_largest(task: Task, split: Rows | Stream) -> Largest:
    dataset = peek(split)
    sizes = np.asarray(task.row_sizes(dataset))
    if sizes.max() > 1:
        seen = sizes.tolist()
        largest = [dataset[index] for index in np.argsort(-sizes, kind="stable")[: 1 + SPARES].tolist()]
    else:
        seen, largest = _sample(dataset)
    certain = len(seen) == count_rows(split) or len(set(seen)) <= 1
    row, *spares = largest or [read_row(dataset, 0)]
    return Largest(row, int(sizes.max()), spares, certain)


def axes_of(row: Any) -> list[int]:
    """The lengths of the row's arrays, lists of numbers and texts, longest first."""
    return sorted({length for part in tree_leaves(row, _is_array) for length in _shape(part)}, reverse=True)


def shortened(row: Any, axis: int, length: int) -> Any:
    """`row`, with each axis of `axis` elements cut to `length`."""

    def cut(part: Any) -> Any:
        if axis not in _shape(part):
            return part
        if isinstance(part, Tensor | np.ndarray):
            return part[tuple(slice(length if side == axis else None) for side in part.shape)]
        return part[:length]

    return tree_map(cut, row, is_leaf=_is_array)


def elements_of(row: Any) -> int:
    return sum(math.prod(_shape(part)) for part in tree_leaves(row, _is_array))


def _sample(dataset: Rows) -> tuple[list[int], list[Any]]:
    """The sizes of some rows, and the largest of them. They are drawn at random: a dataset may be sorted by length."""
    count = min(len(dataset), MOST_ROWS_IN_A_LIST if isinstance(dataset, list | tuple) else MOST_LAZY_ROWS)
    sizes: list[int] = []

    def read() -> Iterator[tuple[int, Any]]:
        for index in np.random.default_rng(0).choice(len(dataset), count, replace=False).tolist():
            try:
                row = dataset[index]
            except Exception:  # the run names a bad row when it comes to it
                continue
            sizes.append(elements_of(row))
            yield sizes[-1], row

    largest = heapq.nlargest(1 + SPARES, read(), key=itemgetter(0))
    return sizes, [row for _, row in largest]


def _is_array(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _shape(part: Any) -> tuple[int, ...]:
    if isinstance(part, list | str | bytes):
        return (len(part),)
    if isinstance(part, Image):
        return part.size
    return tuple(part.shape) if isinstance(part, Tensor | np.ndarray) else ()
