"""Evaluation, and averaging the loss and metrics over all ranks for logging."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.core.batching import BatchLoader
from trainer.core.engine import Engine
from trainer.core.errors import BadInput
from trainer.core.group import Group
from trainer.core.objective import evaluating
from trainer.core.torch_utils import map_tensors, seed_everything

Metrics = dict[str, Any]  # a step's numbers by name: "step", "train/loss", "train/lr", "eval/loss" and so on
Phase = Callable[[str], AbstractContextManager[Any]]  # a context manager for each named part of a step, for monitoring


class _Outputs(NamedTuple):
    """What `Task.loss` returned under "outputs" for one micro-batch: a tensor, a list, or a dict or tuple of them."""

    places: list[tuple[int, int]]  # each row's step, and its position in that step
    values: Any


def evaluate(engine: Engine, loader: BatchLoader | None, phase: Phase = nullcontext, prefix: str = "eval/") -> Metrics:
    """Returns the mean loss and metrics over `loader`, plus those of `Task.score`. Each name starts with `prefix`.

    You may call it yourself, on all ranks together. It reseeds the generators, and leaves the model in training mode.
    To evaluate on the training rows during training, give `loader` a Split of its own.
    """
    if loader is None:
        return {}
    engine.broadcast_buffers()
    seed_everything(engine.train_config.seed, 0, engine.group.rank)  # so that a random loss is comparable between steps
    sums: Counter[str] = Counter()
    outputs: list[_Outputs] = []
    target_count = 0.0
    with evaluating(engine.model):
        for step in loader.evaluation():
            target_count += step.target_count
            for micro in step.micro_batches:
                # A failing rank holds its error and goes on, except under ZeRO-3, where the others await its shards.
                with step.failure.holding() if engine.settings.zero_stage < 3 else nullcontext():
                    with phase("evaluation"):
                        batch_sums = engine.forward(micro.batch)
                    values = batch_sums.pop("outputs", None)
                    mask = 0.0 if micro.is_filler else 1.0
                    if values is not None and not micro.is_filler:
                        places = [(step.number, position) for position in micro.positions]
                        outputs.append(_Outputs(places, map_tensors(values, _to_host)))
                    sums.update({name: value.double() * mask for name, value in batch_sums.items()})
            step.failure.raise_on_all_ranks()

    metrics = means(sums, target_count, engine.group, prefix)
    outputs = [part for of_rank in engine.group.gather(outputs) for part in of_rank]
    if outputs:
        task = loader.task
        scores = engine.group.on_first_rank(lambda: as_metrics(task.score(_joined(outputs)), "Task.score", sums))
        metrics |= {f"{prefix}{name}": value for name, value in scores.items()}
    return metrics


def means(sums: Counter[str], count: float, group: Group, prefix: str) -> Metrics:
    """Adds up each metric's sum over all ranks, and divides it by `count`."""
    values = [torch.as_tensor(value, dtype=torch.float64, device=group.device) for value in sums.values()]
    own = dict(zip(sums, torch.stack(values).tolist(), strict=True))  # stacked, to synchronize with the GPU only once
    total: Counter[str] = Counter()
    for of_rank in group.gather(own):
        total.update(of_rank)
    return {f"{prefix}{name}": value / (count or 1) for name, value in total.items()}


def as_metrics(returned: Any, method: str, taken: Collection[str]) -> dict[str, float]:
    """Converts what a task's `method` returned to a dict of floats, and refuses any name that is in `taken`."""
    try:
        metrics = {str(name): float(value) for name, value in returned.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise BadInput(f"{method} returned {returned!r:.80}. Return a dict of numbers, by name.") from None
    if twice := metrics.keys() & set(taken):
        raise BadInput(f"{method} returns {min(twice)}, which the run logs already. Rename it.")
    return metrics


def _to_host(tensor: Tensor) -> Tensor:
    """Copies a tensor to host RAM. 16-bit floats become fp32, since NumPy has no bf16."""
    is_half = tensor.is_floating_point() and tensor.itemsize == 2
    return tensor.to("cpu", torch.float32 if is_half else None, copy=True)


def _joined(outputs: list[_Outputs]) -> Any:
    """Concatenates the micro-batches' outputs in dataset order, as if `Task.loss` had seen all the rows at once."""
    first = outputs[0].values
    if isinstance(first, Mapping | tuple):
        keys = first.keys() if isinstance(first, Mapping) else range(len(first))
        joined = {key: _joined([_Outputs(places, values[key]) for places, values in outputs]) for key in keys}
        return joined if isinstance(first, Mapping) else tuple(joined.values())

    by_place: dict[tuple[int, int], Any] = {}
    for places, values in outputs:
        has_rows = isinstance(values, list) or getattr(values, "ndim", 0) > 0
        if not has_rows or len(values) != len(places):
            raise BadInput(
                f'The "outputs" of Task.loss must have one entry a row, but for {len(places)} they are {values!r:.80}.'
            )
        by_place.update(zip(places, values, strict=True))
    rows = [by_place[place] for place in sorted(by_place)]
    if isinstance(first, list) or len({row.shape for row in rows}) > 1:  # rows may be padded to different lengths
        return rows
    return torch.stack(rows) if isinstance(first, Tensor) else np.stack(rows)
