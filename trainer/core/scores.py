"""Gathers what `Task.loss` returns under "outputs", row by row over an evaluation, for `Task.score`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.core.batching import MicroBatch, Step
from trainer.core.errors import BadInput
from trainer.core.group import Group
from trainer.core.task import Task
from trainer.core.torch_utils import map_tensors


class Outputs:
    """`score` gets what `loss` would return for all the rows at once: a tensor, a list, or a dict or tuple of them."""

    def __init__(self, task: Task, group: Group) -> None:
        self.task, self.group = task, group
        self._parts: list[
            tuple[list[tuple[int, int]], Any]
        ] = []  # for each micro-batch: its rows' (step, position), its outputs

    def add(self, outputs: Any, step: Step, micro: MicroBatch) -> None:
        if outputs is not None and micro.weight:
            places = [(step.number, place) for place in micro.rows]
            self._parts.append((places, map_tensors(outputs, _to_host)))

    def scores(self, prefix: str, taken: Collection[str]) -> dict[str, float]:
        if not self.task.has_score:
            return {}
        parts = [part for rank in self.group.gather(self._parts) for part in rank]
        if not parts:
            return {}
        scores = self.group.on_first_rank(lambda: self._score(parts))
        if twice := scores.keys() & set(taken):
            raise BadInput(f"Task.score and Task.loss both return a metric named {min(twice)}. Rename one.")
        return {f"{prefix}{name}": value for name, value in scores.items()}

    def _score(self, parts: list[tuple[list[tuple[int, int]], Any]]) -> dict[str, float]:
        places = [place for rows, _ in parts for place in rows]
        order = sorted(range(len(places)), key=places.__getitem__)
        scores = self.task.score(_join([outputs for _, outputs in parts], [len(rows) for rows, _ in parts], order))
        try:
            return {name: float(value) for name, value in scores.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise BadInput(f"Task.score returned {scores!r:.80}. Return a dict of numbers, by name.") from None


def _to_host(tensor: Tensor) -> Tensor:
    """16-bit floats become fp32, since NumPy has no bf16."""
    is_half = tensor.is_floating_point() and tensor.itemsize == 2
    return tensor.to("cpu", torch.float32 if is_half else None, copy=True)


def _join(parts: list[Any], lengths: list[int], order: list[int]) -> Any:
    """The micro-batches' outputs as one, with the rows back in the data set's `order`."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: _join([part[key] for part in parts], lengths, order) for key in first}
    if isinstance(first, tuple):
        return tuple(_join(list(column), lengths, order) for column in zip(*parts, strict=True))
    for part, length in zip(parts, lengths, strict=True):
        if (
            not isinstance(part, list | Tensor | np.ndarray)
            or getattr(part, "shape", None) == ()
            or len(part) != length
        ):
            raise BadInput(
                f'The "outputs" of Task.loss must have one entry a row, but for {length} they are {part!r:.80}.'
            )
    rows = [row for part in parts for row in part]
    rows = [rows[place] for place in order]
    if isinstance(first, list) or len({row.shape for row in rows}) > 1:  # as rows padded to different lengths are
        return rows
    return torch.stack(rows) if isinstance(first, Tensor) else np.stack(rows)
