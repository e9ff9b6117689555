"""What the planner knows of a task's model: its weights, and the cost of a micro-batch, without loading it."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer.config import GIB, Settings
from trainer.errors import TrainerError, first_line
from trainer.modeling import quantized
from trainer.modeling.placement import weight_dtype
from trainer.planner import compat
from trainer.planner.counter import TooLong
from trainer.planner.dry_run import DryRun, batch_bytes
from trainer.planner.estimate import estimate
from trainer.planner.rows import Largest, count_rows, elements_of, find_largest
from trainer.planner.skeleton import build_skeleton
from trainer.planner.trace import ConstantLoss, Cost, Trace
from trainer.planner.tracer import Tracer
from trainer.runtime import host
from trainer.tasks.splits import Splits
from trainer.utils.seeds import random_state_kept

IMPORTS_BYTES = GIB // 3  # what a process holds before it has any data
REHEARSED_ROWS = 2  # a run evaluates so many training rows at once before its first step, whatever its plan


@dataclass(frozen=True)
class Way:
    """Of learning a cost."""

    real: bool  # on real tensors, for a model that needs values
    skip: bool  # blocks that repeat


class Profile:
    def __init__(self, splits: Splits, on_gpu: bool) -> None:
        self.task, self.on_gpu = splits.task, on_gpu
        with random_state_kept():
            self._read_data(splits)
        skeleton = build_skeleton(self.task, splits.seed)
        self.skeleton, self.built_bytes = skeleton.model, skeleton.built_bytes
        self._blocks = skeleton.task.checkpoint_blocks(skeleton.model)
        self._read_model(skeleton.model)
        self._dry_run = DryRun(self.task, skeleton, splits.seed, on_gpu)
        skips = (True, False) if self._dry_run.has_repeats else (False,)
        self._ways = [Way(real, skip) for real in (False, True) for skip in skips]  # best first
        self._tracers: dict[Any, Tracer] = {}
        self._costs: dict[Any, Cost] = {}
        self._takes_half_weights: dict[str, bool] = {}  # by precision
        self._evaluation_obstacle = ""
        self.obstacle = ""  # why the model cannot be traced

    def _read_data(self, splits: Splits) -> None:
        if known := self.task.largest_row():
            self._train = self._eval = Largest(*known)
            self._eval_rows, self.data_bytes = math.inf, 0
        else:
            self._train = find_largest(self.task, splits.train)
            self._eval = self._train if splits.eval is None else find_largest(self.task, splits.eval)
            self._eval_rows = 1 if splits.eval is None else count_rows(splits.eval)
            # A user's own data lies in this process, as may all that a notebook has made.
            self.data_bytes = max(0, host.resident() - IMPORTS_BYTES)
        self.row, self.row_size = self._train.row, self._train.size
        self.data_bytes += max(1, splits.workers) * self.task.decoding_bytes()
        self.reading_bytes = self.task.reading_bytes()
        self._one_row = self.task.collate([self.row])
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
        self.from_transformers = any(type(m).__module__.startswith("transformers") for m in modules)
        self.is_compiled = any(map(compat.is_compiled, modules))
        self.largest_module = max(sum(p.numel() for p in m.parameters(recurse=False)) for m in modules)
        self.blocks = Counter(type(block).__name__ for block in self._blocks)

    def takes_gradients(self, settings: Settings) -> bool:
        """Whether the loss calls autograd, and so cannot run under no_grad."""
        if not self.task.static_graph:  # which would rule that out, and spare a trace
            self.cost(replace(settings, checkpointing=False))
        return self._dry_run.findings.inner_gradients

    @property
    def method(self) -> str:
        return "unknown" if not self._ways else "measured" if self._ways[0].real else "traced"

    def warnings(self) -> list[str]:
        found = []
        if self.method == "unknown":
            found.append(
                f"Activations are unknown, since the model cannot be traced ({self.obstacle}). The plan counts a "
                "rough estimate from the shapes of its layers, which may be far off."
            )
        elif self._evaluation_obstacle:
            found.append(f"Evaluation cannot be traced ({self._evaluation_obstacle}), so it is counted as training.")
        if not (self._train.certain and self._eval.certain):
            found.append(
                "Rows differ in size, and the plan is for the largest of those that were read, not of all. "
                "Task.largest_row can tell it, as can Task.row_sizes for data that is not streamed."
            )
        return found + self.task.plan_warnings()

    def works_with(self, settings: Settings) -> bool:
        """False if the loss fails with these settings' 16-bit weights, and runs with fp32 ones under autocast."""
        if weight_dtype(settings) == torch.float32:
            return True
        if settings.precision not in self._takes_half_weights:
            self.cost(settings)
        return self._takes_half_weights.get(settings.precision, True)

    def cost(self, settings: Settings) -> Cost:
        rows, settings = math.ceil(settings.micro_batch / self.row_size), _as_traced(settings)
        key = (*_traced(settings), rows)
        while self._ways and key not in self._costs:
            try:
                self._costs[key] = self._in_either_dtype(settings, rows)
            except TrainerError:
                raise
            except Exception as error:  # the model's own code, which may do anything
                self._give_way(error)
        if key not in self._costs:
            self._costs[key] = estimate(self.skeleton, self._blocks * settings.checkpointing, self._one_row, rows)
        return self._costs[key]

    def work(self, row: Any, size: int, settings: Settings, rows: int) -> Cost:
        """Of so many copies of any row, for their time. If it cannot be traced, it counts as part of a full one."""
        if row is not self.row:
            with suppress(Exception):
                return self._trace(row, _as_traced(settings), rows, training=True).cost()
        full = self.cost(settings)
        part = rows * size / (math.ceil(settings.micro_batch / self.row_size) * self.row_size)
        scaled = ("flops", "attention_flops", "convolution_flops", "traffic", "offloaded")
        return replace(full, **{name: part * getattr(full, name) for name in scaled})

    def _give_way(self, error: Exception) -> None:
        """To the next row, if this one has nothing to learn from, and else to the next way."""
        if isinstance(error, ConstantLoss) and self._ways[0].real and self._train.spares:
            row, *spares = self._train.spares
            self._train = replace(self._train, row=row, spares=spares)
        elif isinstance(error, TooLong):  # every later way is slower
            self._ways.clear()
            self.obstacle = f"{self.obstacle}; and {error}" if self.obstacle else str(error)
        else:
            self._ways.pop(0)
            self.obstacle = first_line(error)

    def _in_either_dtype(self, settings: Settings, rows: int) -> Cost:
        """A way that fails only with 16-bit weights is sound: the fault is the loss's."""
        if weight_dtype(settings) == torch.float32:
            return self._cost(settings, rows)
        if self._takes_half_weights.get(settings.precision, True):
            try:
                cost = self._cost(settings, rows)
                self._takes_half_weights[settings.precision] = True
                return cost
            except Exception as error:
                if isinstance(error, (TooLong, *compat.NEEDS_VALUES)):
                    raise
        cost = self._cost(replace(settings, half_weights=False), rows)
        self._takes_half_weights[settings.precision] = False
        return cost

    def _cost(self, settings: Settings, rows: int) -> Cost:
        trained = self._trace(self._train.row, settings, rows, training=True).cost()
        evaluated = [(self._eval.row, int(min(math.ceil(settings.micro_batch / self._eval.size), self._eval_rows)))]
        if self.row_size == 1:  # of rows with sizes, the smallest is rehearsed
            evaluated.append((self._train.row, REHEARSED_ROWS))
        settings = replace(settings, checkpointing=False)
        peaks = [self._evaluation_peak(settings, row, count, rows, trained.peak) for row, count in evaluated]
        return replace(trained, evaluation_peak=max(peaks))

    def _evaluation_peak(self, settings: Settings, row: Any, rows: int, trained_rows: int, trained: float) -> float:
        if not self._evaluation_obstacle:
            try:
                # Rows take no more together than apart. A bound that is below training's peak saves a trace.
                bound = rows * self._trace(row, settings, 1, training=False).cost().peak
                return bound if bound <= trained else self._trace(row, settings, rows, training=False).cost().peak
            except Exception as error:  # if it is a true fault, the run meets it before its first step
                self._evaluation_obstacle = first_line(error)
        return trained * rows * elements_of(row) / max(trained_rows * elements_of(self._train.row), 1)

    def _trace(self, row: Any, settings: Settings, rows: int, training: bool) -> Trace:
        way = self._ways[0]
        if (key := (way, id(row))) not in self._tracers:
            self._tracers[key] = Tracer(row, self._dry_run.budget(way.real, way.skip), way.real)
        run = partial(self._dry_run.run, settings=settings, real=way.real, skip=way.skip, training=training)
        return self._tracers[key].trace((*_traced(settings), training), run, rows)


def _as_traced(settings: Settings) -> Settings:
    """One trace serves every engine, compiled or not."""
    return replace(settings, compile=False, zero_stage=0)


def _traced(settings: Settings) -> tuple[Any, ...]:
    """The settings that a trace depends on."""
    offloads = settings.checkpointing and settings.offload_activations
    return settings.precision, weight_dtype(settings), settings.checkpointing, offloads
