"""Runs one micro-batch, forward and backward or for evaluation, and counts its memory and its work."""

import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from trainer.core.objective import Objective
from trainer.core.torch_utils import map_tensors, tensors_in
from trainer.engines.gradients import has_reentrant_checkpoint
from trainer.planner import kernels
from trainer.planner.kernels import Work


@dataclass(frozen=True)
class Cost(Work):
    """A micro-batch's work, and the memory that it needs on top of the model's states."""

    peak: float = 0  # bytes of inputs, activations and unfinished gradients, not counting offloaded activations
    late_peak: float = 0  # the peak in the second half of backward, once half of the gradients are computed
    evaluation_peak: float = 0  # the peak of a micro-batch in evaluation


@dataclass(frozen=True)
class Trace:
    """A cost as arrays, which can be extrapolated to a larger micro-batch."""

    peaks: np.ndarray  # one per Span, since each span's peak grows with the micro-batch at its own rate
    late_peaks: np.ndarray
    work: np.ndarray  # the fields of Work
    forward_traffic: np.ndarray  # the forward pass's memory traffic in bytes, as an array of one element

    def cost(self) -> Cost:
        return Cost(*self.work.tolist(), float(self.peaks.max()), float(self.late_peaks.max()))  # type: ignore[call-arg]

    def times(self, factor: float) -> "Trace":
        return Trace(*(part * factor for part in astuple(self)))


class TooLong(Exception):
    """Raised when a trace exceeds its Budget."""


class ConstantLoss(Exception):
    """The loss has no gradient, so the trace would have no backward pass."""


@dataclass(frozen=True)
class Budget:
    """The limits of a trace. They count operations, not seconds, so that a model always gets the same plan."""

    recorded: float = math.inf  # operations of the forward pass that autograd records
    operations: float = math.inf
    live: float = math.inf  # bytes alive at one time
    allocated: float = math.inf  # bytes allocated over the whole trace


def trace(objective: Objective, batch: Any, meter: "Meter", kinds: list[Any]) -> Trace:
    """Traces one micro-batch, with a backward pass unless in eval mode. Given block `kinds`, skips repeated blocks."""
    model = objective.model
    repeats = Repeats(objective.task.checkpoint_blocks(model) if kinds else [], kinds, meter)
    meter.ignore([*model.parameters(), *model.buffers()])
    with meter, ExitStack() as stack:
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(meter.take_gradient))
        # Skip AsOnGpu in fp32 evaluation: it would turn off the Transformer fast path, which a GPU takes there.
        if meter.on_gpu and (model.training or objective.compute_dtype != torch.float32):
            stack.enter_context(kernels.AsOnGpu())
        loss = objective(map_tensors(batch, Tensor.clone))["loss"]
        meter.forward = False
        meter.reentrant = not objective.task.static_graph and has_reentrant_checkpoint(loss)
        forward_traffic = np.array([Work(*meter.work).traffic])
        repeats.end_forward()
        if model.training and not loss.requires_grad:
            raise ConstantLoss("its loss depends on no trained parameter, for the rows that were tried")
        if model.training:
            torch.autograd.backward(loss, torch.ones_like(loss))
    repeats.end_backward()
    peaks, elements = np.array([(span.peak, span.elements) for span in meter.spans]).T
    finished_before = elements.cumsum() - elements
    late = finished_before >= elements.sum() / 2
    return Trace(peaks, peaks[late], meter.work, forward_traffic)


@dataclass
class Span:
    """An interval of the trace, which ends when a gradient is finished or when a block begins or ends."""

    peak: float
    elements: int = 0  # the size of the gradients that are finished in this span


class Meter(TorchDispatchMode):
    """Watches torch's operations, and counts the bytes that are alive and the work that is done."""

    def __init__(self, budget: Budget, on_gpu: bool) -> None:
        super().__init__()
        self.budget, self.on_gpu = budget, on_gpu
        self.live = 0.0  # bytes
        self.work = np.array(astuple(Work()), dtype=float)
        self.spans = [Span(0)]
        self.forward = True  # True until the loss has been computed
        self.inner_gradients = False  # whether the loss itself calls autograd
        self.reentrant = False  # whether the loss passes through a reentrant activation checkpoint
        self._operations = self._recorded = self._allocated = 0
        self._known: set[int] = set()  # ids of the storages that are already counted, or ignored

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # a shortcut, since half of all calls ask for the device
        if func.namespace == "prim":
            return func(*args, **kwargs)
        self._spend()
        result = kernels.run(func, args, kwargs)
        if func.is_view:
            return result
        before = self.live
        if func.name() != kernels.TO_HOST:
            for tensor in tensors_in(result):
                self._count(tensor.untyped_storage())
        workspace = kernels.workspace(func, args, kwargs, self.live - before, self.on_gpu)
        self.spans[-1].peak = max(self.spans[-1].peak, self.live + workspace)
        self.work += list(vars(kernels.work_of(func, args, kwargs, result)).values())
        return result

    def ignore(self, tensors: list[Tensor]) -> None:
        self._known.update(kernels.storage_id(tensor.untyped_storage()) for tensor in tensors)

    def take_gradient(self, parameter: Tensor) -> None:
        """Drops a finished gradient, since every engine moves it into memory that is counted separately."""
        parameter.grad = None
        self.end_span(parameter.numel())

    def end_span(self, elements: int = 0, freed: float = 0) -> Span:
        ended = self.spans[-1]
        ended.elements = elements
        self.live -= freed
        self.spans.append(Span(self.live))
        return ended

    def _spend(self) -> None:
        self._operations += 1
        if self.forward:
            self._recorded += torch.is_grad_enabled()
            self.inner_gradients |= torch._C._current_graph_task_id() != -1  # a backward pass is running
        if self._operations > self.budget.operations or self._recorded > self.budget.recorded:
            raise TooLong("it takes too many operations")
        if self.live > self.budget.live or self._allocated > self.budget.allocated:
            raise TooLong("it is too large to try here")

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (key := kernels.storage_id(storage)) not in self._known:
            self._known.add(key)
            self.live += storage.nbytes()
            self._allocated += storage.nbytes()
            weakref.finalize(storage, self._free, key, storage.nbytes())

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size


# Repeated blocks: a trace runs one block of each kind, and reuses its measurements for the other blocks of that kind.

_HIDDEN = object()  # marks the place of the hidden state in a block's output


def kind_of(block: nn.Module) -> Any:
    """Returns a key that is equal for blocks doing the same work. It omits numeric attributes, like a layer index."""
    settings = [
        (type(module), [(key, value) for key, value in vars(module).items() if isinstance(value, str | bool | None)])
        for module in block.modules()
    ]
    return repr(settings), tuple((p.shape, p.requires_grad) for p in block.parameters())


class _Pass:
    """Measures the work and peak memory of a block's forward or backward pass, from construction until `end`."""

    def __init__(self, meter: Meter) -> None:
        meter.end_span()
        self._meter = meter
        self._first_span = len(meter.spans) - 1
        self._work_before, self.live_before = meter.work.copy(), meter.live
        self.work = np.zeros_like(meter.work)
        self.rise = 0.0  # the pass's peak bytes above `live_before`

    def end(self) -> None:
        self.work = self._meter.work - self._work_before
        self.rise = max(span.peak for span in self._meter.spans[self._first_span :]) - self.live_before
        self._meter.end_span()


@dataclass
class _Sample:
    """The measurements of the one block of a kind that was really run."""

    forward: _Pass
    output: Any
    kept: float = 0  # the bytes that the block saves for its backward pass
    backward: _Pass | None = None
    skipped: list[Span] = field(default_factory=list)  # the backward spans of the skipped blocks of this kind


class Repeats:
    """Patches the blocks' `forward` to skip repeated blocks. `kinds` has each block's `kind_of`.

    The first block always runs, since it may make tensors that the others use.
    """

    def __init__(self, blocks: list[nn.Module], kinds: list[Any], meter: Meter) -> None:
        self._meter = meter
        self._samples: dict[Any, _Sample] = {}
        self._just_run: _Sample | None = None
        for block, kind in zip(blocks[1:], kinds[1:], strict=True):
            repeated_kind = kind if kinds[1:].count(kind) > 1 else None
            elements = sum(p.numel() for p in block.parameters() if p.requires_grad)
            block.forward = partial(self._call, block.forward, repeated_kind, elements)

    def end_forward(self) -> None:
        for sample in self._samples.values():
            sample.output = None

    def end_backward(self) -> None:
        """Adds the skipped blocks' backward costs. These are known only now, since the sample's backward runs last."""
        for sample in self._samples.values():
            for span in sample.skipped:
                if not (sample.backward and sample.backward.work.any()):
                    raise ValueError("the blocks' gradients do not pass through their first argument")
                span.peak += sample.backward.rise
                self._meter.work += sample.backward.work

    def _call(self, forward: Callable[..., Any], kind: Any, elements: int, /, *args: Any, **kwargs: Any) -> Any:
        if self._just_run:  # by now the caller has freed the previous block's tensors that backward does not need
            self._just_run.kept = self._meter.live - self._just_run.forward.live_before
            self._just_run = None
        if not (kind and args and isinstance(args[0], Tensor) and self._meter.forward):
            return forward(*args, **kwargs)
        # Reentrant activation checkpointing runs the block without a graph, so no hook could measure its backward pass.
        if args[0].requires_grad and not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        key = kind, *(_form(leaf) for leaf in tree_leaves((args, kwargs)))
        if key in self._samples:
            return self._skip(self._samples[key], args[0], elements)
        return self._run(key, lambda hidden: forward(hidden, *args[1:], **kwargs), args[0])

    def _run(self, key: Any, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
        # The gradient hook on `hidden`, below, marks the end of this block's backward pass. It goes on a new view,
        # since a hook on the original tensor would also wait for the gradients from that tensor's other uses.
        hidden = hidden.view_as(hidden)
        whole = _Pass(self._meter)
        output = forward(hidden)
        whole.end()
        result: Any = next(iter(tree_leaves(output)), None)
        if _form(result) != _form(hidden) or result.untyped_storage() is hidden.untyped_storage():
            return output
        shape = tree_map(lambda leaf: _HIDDEN if leaf is result else leaf, output)
        sample = self._samples[key] = self._just_run = _Sample(whole, shape)
        if hidden.requires_grad:
            result.register_hook(lambda _: setattr(sample, "backward", _Pass(self._meter)))
            hidden.register_hook(lambda _: sample.backward.end() if sample.backward else None)
        return output

    def _skip(self, sample: _Sample, hidden: Tensor, elements: int) -> Any:
        meter = self._meter
        meter.end_span()
        meter.end_span(freed=-sample.kept).peak += sample.forward.rise
        meter.work += sample.forward.work

        def backward(_: Tensor) -> None:
            if meter.forward:
                raise ValueError("the loss takes gradients through the blocks")
            meter.end_span()
            sample.skipped.append(meter.end_span(elements, freed=sample.kept))

        result = hidden.view_as(hidden)
        if result.requires_grad:
            result.register_hook(backward)
        return tree_map(lambda leaf: result if leaf is _HIDDEN else leaf, sample.output)


def _form(value: Any) -> Any:
    return (value.shape, value.dtype, value.requires_grad) if isinstance(value, Tensor) else type(value)
