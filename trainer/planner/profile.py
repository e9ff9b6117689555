"""What the planner knows of a task without loading its model: its weights, its largest row and its costs."""

import heapq
import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.config import GIB, Settings
from trainer.core.data import Split, read_row
from trainer.core.errors import TrainerError
from trainer.core.precision import weight_dtype
from trainer.core.streams import STREAM_BLOCK
from trainer.core.task import Rows
from trainer.core.torch_utils import random_state_kept
from trainer.core.utils import leaves
from trainer.planner import compat
from trainer.planner.skeleton import build_skeleton
from trainer.planner.trace import Cost
from trainer.planner.tracer import BOUNDED, TRACED, Collate, DryRun, Tracer, batch_bytes, elements_of, traced_settings
from trainer.runtime import limits
from trainer.tasks import quantized
from trainer.tasks.loading import Splits

IMPORTS_BYTES = GIB // 3  # what a process holds before it has any data
REHEARSED_ROWS = 2  # `checks.try_loss` evaluates this many training rows at once, whatever the plan
# How many rows of a split are read to find the largest, where the task does not give their sizes.
MOST_LAZY_ROWS, MOST_ROWS_IN_A_LIST = 48, 100_000
KEPT_ROWS = 8
BYTES_PER_VALUE = 2 * 4  # in an estimate, each layer keeps its input and its output twice over, in fp32


@dataclass(frozen=True)
class Largest:
    """The largest rows of a split."""

    rows: list[Any]  # largest first; the others are traced only if its loss is constant
    size: int  # of the first, in the task's `size_unit`
    collate: Collate
    count: float = math.inf  # of the split's rows
    certain: bool = True  # false if rows differ in size, and some were not read


class Profile:
    def __init__(self, splits: Splits, on_gpu: bool) -> None:
        self.task, self.on_gpu = splits.task, on_gpu
        with random_state_kept():
            self._read_data(splits)
        skeleton = build_skeleton(self.task, splits.seed)
        self.skeleton, self.built_bytes = skeleton.model, skeleton.built_bytes
        self._dry_run = DryRun(self.task, skeleton, splits.seed, on_gpu)
        self._read_model(skeleton.model)
        self._training = Tracer(self._dry_run, self._train.rows, self._train.collate, training=True)
        self._tracers: dict[tuple[int, bool], Tracer] = {}  # of other rows, and of evaluation
        self._costs: dict[Any, Cost] = {}

    def _read_data(self, splits: Splits) -> None:
        if known := self.task.largest_row():
            self._train = self._eval = Largest([known[0]], known[1], splits.collate)
            self.data_bytes = 0
        else:
            self._train = _find_largest(splits.training)
            self._eval = _find_largest(splits.evaluation) if splits.evaluation else replace(self._train, count=1)
            # A user's own data lies in this process, as may all that a notebook has made.
            self.data_bytes = max(0, limits.resident() - IMPORTS_BYTES)
        self.row, self.row_size, self.workers = self._train.rows[0], self._train.size, splits.workers
        self.reading_bytes = self.task.reading_bytes()
        self._one_row = splits.collate([self.row])
        self.row_bytes = batch_bytes(self._one_row)

    def _read_model(self, model: nn.Module) -> None:
        trained, modules = [p for p in model.parameters() if p.requires_grad], list(model.modules())
        self.trainable = [p.numel() for p in trained]
        packed = [p for p in model.parameters() if quantized.is_quantized(p)]
        self.frozen = [p.numel() for p in model.parameters() if not (p.requires_grad or quantized.is_quantized(p))]
        self.quantized = list(map(quantized.element_count, packed))  # frozen too, in 4 bits
        self.quantized_bytes = sum(map(quantized.stored_bytes, packed))
        self.complex_elements = sum(p.numel() for p in trained if p.is_complex())  # each is two numbers
        self.matrix_elements = sum(p.numel() for p in trained if p.ndim == 2)
        self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        self.has_batch_norm = any(isinstance(m, compat.BatchNorm) for m in modules)
        transformers = sys.modules.get("transformers.modeling_utils")  # importing it would take seconds
        self.from_transformers = any(transformers and isinstance(m, transformers.PreTrainedModel) for m in modules)
        self.is_compiled = any(map(compat.is_compiled, modules))
        self.largest_module = max(sum(p.numel() for p in m.parameters(recurse=False)) for m in modules)
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self.largest_untied = max((p.numel() for p in trained if uses[id(p)] == 1), default=0)
        self.blocks = Counter(type(block).__name__ for block in self._dry_run.blocks)

    @property
    def method(self) -> str:
        """How the activations are known: "traced", "measured", "bounded" or "unknown"."""
        return self._training.way.name if self._training.way else "unknown" if self._training.failed else TRACED

    @property
    def obstacle(self) -> str:
        """Why the activations could not be traced."""
        return self._training.obstacle

    def warnings(self) -> list[str]:
        found = []
        if self.method == "unknown":
            found.append(
                f"Activations are unknown, since the model cannot be traced ({self.obstacle}). The plan counts a "
                "rough estimate from the shapes of its layers, which may be far off."
            )
        if self.method == BOUNDED:
            found.append(
                f"The model filters by value, and could not be run on real rows ({self.obstacle}). The plan counts "
                "each filter as keeping every element, so the run may need less memory."
            )
        if failed := [tracer for (_, training), tracer in self._tracers.items() if tracer.failed and not training]:
            found.append(f"Evaluation cannot be traced ({failed[0].obstacle}), so it is counted as training.")
        if not (self._train.certain and self._eval.certain):
            found.append(
                "Rows differ in size, and the plan is for the largest of those that were read, not of all. "
                "Task.largest_row can tell it, as can Task.row_sizes for data that is not streamed."
            )
        return found + self.task.plan_warnings()

    def takes_gradients(self, settings: Settings) -> bool:
        """Whether the loss calls autograd itself, as a gradient penalty does."""
        if not self._training.way:
            self._training.cost(replace(settings, checkpointing=False), self._rows_in(settings))
        return self._dry_run.inner_gradients

    def works_with(self, settings: Settings) -> bool:
        """False if the loss fails with these settings' 16-bit weights, and runs with fp32 ones under autocast."""
        if weight_dtype(settings) == torch.float32:
            return True
        if settings.precision not in self._training.takes_half_weights:
            self.cost(settings)
        return self._training.takes_half_weights.get(settings.precision, True)

    def cost(self, settings: Settings) -> Cost:
        """The cost of a micro-batch that is filled with copies of the largest row."""
        rows = self._rows_in(settings)
        if (key := (rows, traced_settings(settings))) not in self._costs:
            self._costs[key] = self._cost(settings, rows)
        return self._costs[key]

    def _cost(self, settings: Settings, rows: int) -> Cost:
        trained = self._training.cost(settings, rows)
        if trained is None:
            return _estimate(self.skeleton, self._dry_run.blocks * settings.checkpointing, self._one_row, rows)
        evaluated = [(self._eval, int(min(math.ceil(settings.micro_batch / self._eval.size), self._eval.count)))]
        if self.row_size == 1:  # if rows have sizes, `try_loss` takes the smallest, which cannot set the peak
            evaluated.append((self._train, REHEARSED_ROWS))
        peaks = [self._evaluation_peak(settings, split, count, trained.peak) for split, count in evaluated]
        return replace(trained, evaluation_peak=max(peaks))

    def work(self, row: Any, size: int, settings: Settings, rows: int) -> Cost:
        """The cost of `rows` copies of `row`, for timing. If that cannot be traced, the largest row's is scaled."""
        if row is not self.row and not self._training.failed:
            with suppress(TrainerError):  # the run names a bad row when it comes to it
                if traced := self._tracer(row, self._train.collate, training=True).cost(settings, rows):
                    return traced
        full, fraction = self.cost(settings), rows * size / (self._rows_in(settings) * self.row_size)
        scaled = ("flops", "attention_flops", "convolution_flops", "traffic", "offloaded")
        return replace(full, **{name: fraction * getattr(full, name) for name in scaled})

    def _evaluation_peak(self, settings: Settings, split: Largest, rows: int, training_peak: float) -> float:
        row, settings = split.rows[0], replace(settings, checkpointing=False)
        tracer = self._tracer(row, split.collate, training=False)
        if one := tracer.cost(settings, 1):
            # A batch needs no more memory than its rows do one by one. If that sum is below training's peak, skip a
            # trace.
            if rows * one.peak <= training_peak:
                return rows * one.peak
            if together := tracer.cost(settings, rows):
                return together.peak
        return training_peak * rows * elements_of(row) / max(self._rows_in(settings) * elements_of(self.row), 1)

    def _rows_in(self, settings: Settings) -> int:
        return math.ceil(settings.micro_batch / self.row_size)

    def _tracer(self, row: Any, collate: Collate, training: bool) -> Tracer:
        if (key := (id(row), training)) not in self._tracers:
            self._tracers[key] = Tracer(self._dry_run, [row], collate, training)
            self._tracers[key].way = self._training.way if row is self.row else None
        return self._tracers[key]


# The largest row


def _find_largest(split: Split) -> Largest:
    dataset = split.known_rows
    count = math.inf if split.is_streamed and len(dataset) == STREAM_BLOCK else len(dataset)
    sizes = np.asarray(split.task.row_sizes(dataset))
    if sizes.max() > 1:
        seen = sizes.tolist()
        rows = [read_row(dataset, index) for index in np.argsort(-sizes, kind="stable")[:KEPT_ROWS].tolist()]
    else:
        seen, rows = _sample(dataset)
    certain = len(seen) == count or len(set(seen)) <= 1
    return Largest(rows or [read_row(dataset, 0)], int(sizes.max()), split.collate, count, certain)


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

    largest = heapq.nlargest(KEPT_ROWS, read(), key=itemgetter(0))
    return sizes, [row for _, row in largest]


# The last resort, for a model that cannot be run


def _estimate(model: nn.Module, recomputed: list[nn.Module], one_row: Any, rows: int) -> Cost:
    """A cautious cost. Every position of the input, such as a token or a patch, passes through every layer once."""
    inputs = [leaf for leaf in leaves(one_row) if isinstance(leaf, Tensor)]
    layers = _layers(model)
    positions = rows * _positions(layers[0], max((tensor.numel() for tensor in inputs), default=1))
    # Later convolutions have more channels but fewer positions, so each is counted like the first.
    channels = next((layer.out_channels for layer in layers if isinstance(layer, compat.Convolution)), 0)

    def widths(module: nn.Module) -> list[int]:
        return [channels if isinstance(layer, compat.Convolution) else _width(layer) for layer in _layers(module)]

    blocks = [widths(block) for block in recomputed]
    dropped = [sum(block) - min(block, default=0) for block in blocks]
    kept = sum(widths(model)) - sum(dropped) + max(dropped, default=0)
    weights = [parameter.numel() for parameter in model.parameters()]
    activations = BYTES_PER_VALUE * positions * kept + rows * sum(tensor.nbytes for tensor in inputs)
    peak = activations + 4 * max(weights)  # and one gradient
    flops, kernels = 6 * positions * sum(weights), 10 * len(layers)
    return Cost(flops, kernels, traffic=3 * activations, peak=peak, late_peak=peak, evaluation_peak=activations)


def _layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if list(module.parameters(recurse=False))]


def _width(layer: nn.Module) -> int:
    if isinstance(layer, nn.Embedding):
        return layer.embedding_dim
    return sum(sum(weight.shape[-2:]) for weight in layer.parameters(recurse=False) if weight.ndim > 1)


def _positions(first: Any, elements: int) -> int:
    if isinstance(first, nn.Embedding):
        return elements
    if isinstance(first, compat.Convolution):
        return math.ceil(elements / first.in_channels / math.prod(first.stride))
    return math.ceil(elements / math.prod(next(first.parameters()).shape[-1:]))
