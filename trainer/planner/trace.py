"""Runs one micro-batch, forward and backward or for evaluation, and says what it costs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from trainer.objective import Objective
from trainer.planner.counter import Budget, Counter
from trainer.planner.kernels import AsOnGpu
from trainer.planner.repeats import Repeats
from trainer.utils.tensors import map_tensors


@dataclass(frozen=True)
class Cost:
    """Of one micro-batch."""

    peak: float = 0  # bytes beside the model's own: inputs, activations and the gradients being made
    late_peak: float = 0  # the same, once half of the gradients are finished
    flops: float = 0
    kernels: float = 0
    traffic: float = 0  # bytes that the operations without `flops` read and write
    offloaded: float = 0  # bytes that wait in host RAM, and are no part of `peak`
    offloads: float = 0  # the tensors that they make up
    attention_flops: float = 0  # the part of `flops` that attention kernels do
    convolution_flops: float = 0  # the part of `flops` that convolutions do
    evaluation_peak: float = 0  # as `peak`, for a micro-batch that is evaluated


@dataclass(frozen=True)
class Trace:
    """The peak of each stretch is kept apart, since each grows with the micro-batch in its own way."""

    peaks: np.ndarray
    late_peaks: np.ndarray
    work: np.ndarray
    forward_traffic: np.ndarray  # one number

    def cost(self) -> Cost:
        return Cost(float(self.peaks.max()), float(self.late_peaks.max()), *self.work.tolist())

    def times(self, factor: float) -> "Trace":
        return Trace(*(part * factor for part in astuple(self)))


@dataclass
class Findings:
    """What traces have shown of a task, beside its costs."""

    inner_gradients: bool = False  # its loss calls autograd


class ConstantLoss(Exception):
    pass


def trace(objective: Objective, batch: Any, on_gpu: bool, kinds: list[Any], budget: Budget, found: Findings) -> Trace:
    """In eval mode it runs no backward pass. With the `kinds` of the model's blocks, it skips those that repeat."""
    model = objective.model
    counter = Counter([*model.parameters(), *model.buffers()], budget, on_gpu)
    repeats = Repeats(objective.task.checkpoint_blocks(model) if kinds else [], kinds, counter)
    with counter, _gradients_taken(model, counter, found), ExitStack() as modes:
        modes.enter_context(torch.set_grad_enabled(model.training or found.inner_gradients))
        # Any such mode turns off the fast path of torch's Transformer layers. On a GPU, only autocast does.
        if on_gpu and (model.training or objective.compute_dtype != torch.float32):
            modes.enter_context(AsOnGpu())
        loss = objective(map_tensors(batch, Tensor.clone))["loss"]
        counter.forward, forward_traffic = False, np.array([counter.work.traffic])
        repeats.end_forward()
        found.inner_gradients |= counter.inner_gradients
        if model.training and not loss.requires_grad:
            raise ConstantLoss("its loss depends on no trained parameter, for the rows that were tried")
        if model.training:
            # Given the loss itself, torch would leave AsOnGpu, and recompute other tensors than were saved.
            torch.autograd.backward(get_gradient_edge(loss), torch.ones_like(loss))
    repeats.end_backward()
    peaks, elements = np.array([astuple(stretch) for stretch in counter.stretches]).T
    late = elements.cumsum() - elements >= elements.sum() / 2
    return Trace(peaks, peaks[late], np.array(astuple(counter.work), dtype=float), forward_traffic)


@contextmanager
def _gradients_taken(model: nn.Module, counter: Counter, found: Findings) -> Iterator[None]:
    """Every engine moves a finished gradient into memory that is counted apart."""

    def take(parameter: Tensor) -> None:
        parameter.grad = None
        counter.end_stretch(parameter.numel())

    with ExitStack() as hooks:
        for parameter in model.parameters():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
        yield
