"""Profiles a task without loading its weights: its parameter sizes, its largest row and a micro-batch's cost."""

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
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from trainer.core.config import GIB, Settings
from trainer.core.data import STREAM_BLOCK, Split, read_row
from trainer.core.errors import TrainerError
from trainer.core.precision import stays_in_fp32, weight_dtype
from trainer.core.task import Rows
from trainer.core.torch_utils import random_state_kept
from trainer.core.utils import leaves
from trainer.planner.skeleton import build_skeleton
from trainer.planner.trace import Cost
from trainer.planner.tracer import BOUNDED, TRACED, Collate, DryRun, Tracer, batch_bytes, elements_of, traced_settings
from trainer.runtime import limits
from trainer.tasks import quantized
from trainer.tasks.loading import Splits

IMPORTS_BYTES = GIB // 3  # the host RAM that a process takes for its imports, before it loads any data
# How many rows are sampled to find the largest, if the task gives no sizes: from a lazy dataset, and from a list.
MOST_LAZY_ROWS, MOST_ROWS_IN_A_LIST = 48, 100_000
KEPT_ROWS = 8
UNKNOWN = "unknown"  # the value of `Profile.method` when every tracing strategy fails
BYTES_PER_VALUE = 2 * 4  # the rough estimate assumes that a layer keeps two fp32 copies of its input and output


@dataclass(frozen=True)
class Largest:
    """The largest rows of a split."""

    rows: list[Any]  # largest first; the rest are fallbacks, in case the first row's loss has no gradient
    size: int  # the size of rows[0], in the task's `size_unit`
    collate: Collate
    count: float = math.inf  # the number of rows in the split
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
        self._tracers: dict[tuple[int, bool], Tracer] = {}  # for other rows and for evaluation, by (id(row), training)
        self._costs: dict[Any, Cost] = {}
        self._estimates: dict[Any, Cost] = {}
        self._takes_half_weights: dict[str, bool] = {}  # by precision

    def _read_data(self, splits: Splits) -> None:
        if known := self.task.largest_row():
            self._train = self._eval = Largest([known[0]], known[1], splits.collate)
            self.data_bytes = 0
        else:
            self._train = _find_largest(splits.training)
            self._eval = _find_largest(splits.evaluation) if splits.evaluation else replace(self._train, count=1)
            # A user's dataset lives in this process, so count all of the process's RAM beyond its imports as data.
            self.data_bytes = max(0, limits.resident() - IMPORTS_BYTES)
        self.row, self.row_size = self._train.rows[0], self._train.size
        self.workers = splits.workers
        self.reading_bytes = self.task.reading_bytes()
        self._one_row = splits.collate([self.row])
        self.row_bytes = batch_bytes(self._one_row)

    def _read_model(self, model: nn.Module) -> None:
        """Records the model's sizes. `trainable`, `frozen` and `quantized` list each parameter's element count."""
        trained = [p for p in model.parameters() if p.requires_grad]
        packed = [p for p in model.parameters() if quantized.is_quantized(p)]
        self.trainable = [p.numel() for p in trained]
        frozen = [p for p in model.parameters() if not (p.requires_grad or quantized.is_quantized(p))]
        self.frozen = [p.numel() for p in frozen]
        self.frozen_in_fp32 = sum(p.numel() for p in frozen if stays_in_fp32(p, self.task))
        self.quantized = list(map(quantized.element_count, packed))  # 4-bit weights, which never train
        self.quantized_bytes = sum(map(quantized.stored_bytes, packed))
        self.complex_elements = sum(p.numel() for p in trained if p.is_complex())  # each holds two real numbers
        self.matrix_elements = sum(p.numel() for p in trained if p.ndim == 2)
        self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self.largest_untied = max((p.numel() for p in trained if uses[id(p)] == 1), default=0)

        modules = list(model.modules())
        self.has_batch_norm = any(isinstance(m, _BatchNorm) for m in modules)
        transformers = sys.modules.get("transformers.modeling_utils")  # not imported here, as that takes seconds
        self.from_transformers = any(transformers and isinstance(m, transformers.PreTrainedModel) for m in modules)
        # torch.compile(module) returns a wrapper with `_orig_mod`, and module.compile() sets `_compiled_call_impl`.
        self.is_compiled = any(hasattr(m, "_orig_mod") or m._compiled_call_impl for m in modules)
        self.largest_module = max(sum(p.numel() for p in m.parameters(recurse=False)) for m in modules)
        self.blocks = Counter(type(block).__name__ for block in self._dry_run.blocks)

    @property
    def method(self) -> str:
        """How the activations have been determined so far: "traced", "measured", "bounded" or "unknown"."""
        if self._training.failed:
            return UNKNOWN
        return self._training.strategy.method if self._training.strategy else TRACED

    @property
    def obstacle(self) -> str:
        """Why the activations could not be traced."""
        return self._training.obstacle

    def warnings(self) -> list[str]:
        found = []
        if self.method == UNKNOWN:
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

    def loss_calls_autograd(self, settings: Settings) -> bool:
        """Whether the loss calls autograd itself, as a gradient penalty does. `static_graph` rules that out."""
        self._trace_once(settings)
        return self._dry_run.inner_gradients

    def has_reentrant_checkpoint(self, settings: Settings) -> bool:
        """Whether the model or the loss calls `checkpoint(use_reentrant=True)`. `static_graph` rules that out."""
        self._trace_once(settings)
        return self._dry_run.reentrant

    def _trace_once(self, settings: Settings) -> None:
        if not (self.task.static_graph or self._training.strategy):
            self._training.cost(replace(settings, checkpointing=False), self._rows_in(settings))

    def works_with(self, settings: Settings) -> bool:
        """Returns False if the loss fails with these settings' 16-bit weights, but runs with fp32 weights."""
        if weight_dtype(settings) == torch.float32:
            return True
        if settings.precision not in self._takes_half_weights:
            self._training.cost(settings, self._rows_in(settings))
            strategy = self._training.strategy
            self._takes_half_weights[settings.precision] = not (strategy and strategy.fp32_weights)
        return self._takes_half_weights[settings.precision]

    def cost(self, settings: Settings) -> Cost:
        """The cost of a micro-batch that is filled with copies of the largest row."""
        key = self._key(settings)
        if key not in self._costs:
            if trained := self._training.cost(settings, self._rows_in(settings)):
                self._costs[key] = replace(trained, evaluation_peak=self._evaluation_peak(settings, trained.peak))
            else:
                self._costs[key] = self.estimate(settings)
        return self._costs[key]

    def cost_if_known(self, settings: Settings) -> Cost:
        """Returns the cost if it is already traced, or else a zero Cost, which serves as a lower bound."""
        return self._costs.get(self._key(settings), Cost())

    def estimate(self, settings: Settings) -> Cost:
        """Returns a rough, deliberately high cost from the layers' shapes, without tracing."""
        rows = self._rows_in(settings)
        key = rows, settings.checkpointing
        if key not in self._estimates:
            recomputed = self._dry_run.blocks if settings.checkpointing else []
            self._estimates[key] = _estimate(self.skeleton, recomputed, self._one_row, rows)
        return self._estimates[key]

    def work(self, row: Any, size: int, settings: Settings, rows: int) -> Cost:
        """Returns the cost of `rows` copies of `row`, for timing. If tracing fails, scales the largest row's cost."""
        if row is not self.row and not self._training.failed:
            with suppress(TrainerError):  # a bad row is reported later, when training reaches it
                if traced := self._tracer(row, self._train.collate, training=True).cost(settings, rows):
                    return traced
        full = self._training.cost(settings, self._rows_in(settings)) or self.estimate(settings)
        fraction = rows * size / (self._rows_in(settings) * self.row_size)
        scaled = ("flops", "attention_flops", "convolution_flops", "traffic", "offloaded")
        return replace(full, **{name: fraction * getattr(full, name) for name in scaled})

    def _evaluation_peak(self, settings: Settings, training_peak: float) -> float:
        settings = replace(settings, checkpointing=False)

        def peak_of(split: Largest, rows: int) -> float:
            tracer = self._tracer(split.rows[0], split.collate, training=False)
            if one := tracer.cost(settings, 1):
                # `rows` times one row's peak is an upper bound. If training needs more anyway, skip the exact trace.
                if rows * one.peak <= training_peak:
                    return rows * one.peak
                if together := tracer.cost(settings, rows):
                    return together.peak
            trained_elements = max(self._rows_in(settings) * elements_of(self.row), 1)
            return training_peak * rows * elements_of(split.rows[0]) / trained_elements

        rows = int(min(math.ceil(settings.micro_batch / self._eval.size), self._eval.count))
        peak = peak_of(self._eval, rows)
        # At startup, `checks.try_loss` evaluates the few smallest training rows. If the task gives no row sizes,
        # those may be the largest rows, so count their peak too.
        tried = 4 if self.task.rows_interact else 2
        is_covered = rows >= tried and elements_of(self._eval.rows[0]) >= elements_of(self.row)
        if self.row_size == 1 and not is_covered:
            peak = max(peak, peak_of(self._train, tried))
        return peak

    def _rows_in(self, settings: Settings) -> int:
        return math.ceil(settings.micro_batch / self.row_size)

    def _key(self, settings: Settings) -> Any:
        return self._rows_in(settings), traced_settings(settings)

    def _tracer(self, row: Any, collate: Collate, training: bool) -> Tracer:
        key = id(row), training
        if key not in self._tracers:
            self._tracers[key] = Tracer(self._dry_run, [row], collate, training)
            self._tracers[key].strategy = self._training.strategy if row is self.row else None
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
    """Samples rows at random, as a dataset may be sorted by length. Returns their sizes, and the largest rows."""
    count = min(len(dataset), MOST_ROWS_IN_A_LIST if isinstance(dataset, list | tuple) else MOST_LAZY_ROWS)
    sizes: list[int] = []

    def read() -> Iterator[tuple[int, Any]]:
        for index in np.random.default_rng(0).choice(len(dataset), count, replace=False).tolist():
            try:
                row = dataset[index]
            except Exception:  # a bad row is reported later, when training reaches it
                continue
            sizes.append(elements_of(row))
            yield sizes[-1], row

    largest = heapq.nlargest(KEPT_ROWS, read(), key=itemgetter(0))
    return sizes, [row for _, row in largest]


# A rough estimate, from the shapes of the layers


def _estimate(model: nn.Module, recomputed: list[nn.Module], one_row: Any, rows: int) -> Cost:
    """Estimates a cost on the high side, assuming that each input position (token, patch) passes every layer once."""
    inputs = [leaf for leaf in leaves(one_row) if isinstance(leaf, Tensor)]
    layers = _layers(model)
    positions = rows * _positions(layers[0], max((tensor.numel() for tensor in inputs), default=1))
    # Later convolutions have more channels but fewer positions, so each is counted like the first.
    channels = next((layer.out_channels for layer in layers if isinstance(layer, _ConvNd)), 0)

    def widths(module: nn.Module) -> list[int]:
        return [channels if isinstance(layer, _ConvNd) else _width(layer) for layer in _layers(module)]

    blocks = [widths(block) for block in recomputed]
    dropped = [sum(block) - min(block, default=0) for block in blocks]
    kept = sum(widths(model)) - sum(dropped) + max(dropped, default=0)
    weights = [parameter.numel() for parameter in model.parameters()]
    activations = BYTES_PER_VALUE * positions * kept + rows * sum(tensor.nbytes for tensor in inputs)
    peak = activations + 4 * max(weights)  # plus the largest fp32 gradient
    flops = 6 * positions * sum(weights)
    kernels = 10 * len(layers)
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
    if isinstance(first, _ConvNd):
        return math.ceil(elements / first.in_channels / math.prod(first.stride))
    return math.ceil(elements / max(1, math.prod(next(first.parameters()).shape[-1:])))
