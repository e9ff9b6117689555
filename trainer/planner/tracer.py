"""Traces a task by the first strategy that works: on fake or real tensors, and on all or part of the micro-batch."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_all, tree_leaves, tree_map

from trainer.core.config import GIB, Settings
from trainer.core.errors import TrainerError, first_line
from trainer.core.objective import Objective
from trainer.core.precision import held_as, weight_dtype
from trainer.core.task import Task
from trainer.core.torch_utils import map_tensors, seed_cpu
from trainer.core.utils import leaves
from trainer.planner.kernels import QuickFakes, Unfiltered
from trainer.planner.skeleton import Skeleton, copy_model, undoing_fake_tensors
from trainer.planner.trace import Budget, ConstantLoss, Cost, Meter, TooLong, Trace, kind_of, trace
from trainer.runtime import limits
from trainer.runtime.fusing import fused_objective

# The tracing methods, best first. The plan reports by these names how its activations were determined.
TRACED = "traced"  # on fake tensors
MEASURED = "measured"  # on one and on two real rows, then extrapolated; for a model that needs tensor values
BOUNDED = "bounded"  # an upper bound: on fake tensors, assuming that x[mask] selects every element

# The most operations in a traced forward pass. A model that needs more is assumed to loop over rows or tokens.
OPERATIONS, OPERATIONS_PER_MODULE = 600, 25
MOST_OPERATIONS = 30_000  # the most operations in a whole trace, including its backward pass
REAL_BYTES = 16 * GIB  # the total that a trace on real tensors may allocate, which bounds its time
PATIENCE = 8  # multiplies the budget of operations, when no shorter row is left to try
CUT_LENGTHS = (65536, 16384, 4096, 1024, 256, 64, 16)  # shorter row lengths; powers of two, to avoid a model's padding
LARGE_BATCH_BYTES = 2**26  # a larger batch is not collated; its shapes are extrapolated from batches of 1 and 2 rows

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Strategy:
    """One way to trace a micro-batch. `Tracer` tries them from the most exact to the least."""

    method: str
    skips_repeats: bool  # run only one of each kind of repeated block
    fp32_weights: bool  # use fp32 weights whatever the settings say, because the loss fails with half weights
    most_rows: float = math.inf  # the cost of more rows is extrapolated
    cut: tuple[int, int] | None = None  # (full length, shortened length) of the row's axis that is truncated
    patient: bool = False  # multiply the budget of operations by PATIENCE


class Tracer:
    """Finds the cost of a micro-batch of copies of `rows[0]`. If its loss has no gradient, the next row is tried."""

    def __init__(self, dry_run: "DryRun", rows: list[Any], collate: Collate, training: bool) -> None:
        self._dry_run, self._rows, self._collate, self._training = dry_run, rows, collate, training
        self._traces: dict[Any, Trace] = {}
        self.strategy: Strategy | None = None  # the last strategy that worked, which is tried first next time
        self.obstacle = ""  # why the better methods failed

    @property
    def failed(self) -> bool:
        return bool(self.obstacle) and not self.strategy

    def cost(self, settings: Settings, rows: int) -> Cost | None:
        """The cost of `rows` copies of the row, or None if that cannot be traced."""
        if self.failed:
            return None
        if not self.strategy or self._error_of(self.strategy, settings, rows):
            self.strategy, obstacles = self._descend(settings, rows)
            self.obstacle = "; and ".join(dict.fromkeys(obstacles))
        return self._trace(self.strategy, settings, rows).cost() if self.strategy else None

    def _descend(self, settings: Settings, rows: int) -> tuple[Strategy | None, list[str]]:
        """Tries the strategies, best first. Returns the first that works, and why each earlier method failed."""
        obstacles: list[str] = []
        skipping = (True, False) if self._dry_run.has_repeats else (False,)
        widening = (False,) if weight_dtype(settings) == torch.float32 else (False, True)
        for method in (TRACED, MEASURED, BOUNDED):
            for skips_repeats, fp32_weights in product(skipping, widening):
                whole = Strategy(method, skips_repeats, fp32_weights, 2 if method == MEASURED else math.inf)
                if not (error := self._error_of(whole, settings, rows)):
                    return whole, obstacles
                if isinstance(error, TooLong):
                    for shorter in self._shorter(whole, rows):
                        if not (error := self._error_of(shorter, settings, rows)):
                            return shorter, obstacles
                if isinstance(error, TooLong):  # running every block would take longer still
                    break
            assert error
            if isinstance(error, TrainerError) and self._training:
                raise error
            obstacles.append(first_line(error) or type(error).__name__)
            if isinstance(error, TooLong) and method == TRACED:  # real tensors would take too long as well
                break
        return None, obstacles

    def _shorter(self, whole: Strategy, rows: int) -> Iterator[Strategy]:
        """Yields fallbacks for a model that loops over rows or tokens: fewer rows, shorter rows, a larger budget."""
        while min(rows, whole.most_rows) > 2:
            rows = max(2, rows // 8)
            yield replace(whole, most_rows=rows)
        axes = {length for part in tree_leaves(self._rows[0], _is_array) for length in _shape(part)}
        for axis, length in product(sorted(axes, reverse=True)[:2], CUT_LENGTHS):
            if 2 * length <= axis:
                yield replace(whole, most_rows=2, cut=(axis, length), patient=length == CUT_LENGTHS[-1])
        yield replace(whole, most_rows=2, patient=True)

    def _error_of(self, strategy: Strategy, settings: Settings, rows: int) -> Exception | None:
        try:
            self._trace(strategy, settings, rows)
        except Exception as error:  # the model's code may raise any exception
            return error.with_traceback(None)  # a traceback would keep the attempt's tensors alive
        return None

    def _trace(self, strategy: Strategy, settings: Settings, rows: int) -> Trace:
        if rows > strategy.most_rows:
            counts = [int(strategy.most_rows) // 2, int(strategy.most_rows)]
            return _extrapolated(counts, [self._trace(strategy, settings, count) for count in counts], rows)
        if strategy.fp32_weights:
            settings = replace(settings, half_weights=False)
        key = strategy, rows, traced_settings(settings)
        if key not in self._traces:
            run = self._run_on_cut_rows if strategy.cut else self._run
            self._traces[key] = run(strategy, settings, rows)
        return self._traces[key]

    def _run_on_cut_rows(self, strategy: Strategy, settings: Settings, rows: int) -> Trace:
        """Traces three shortened rows and extrapolates to the full length, since cost is quadratic in the length."""
        assert strategy.cut
        axis, longest = strategy.cut
        # Fake tensors take no memory, so with them every trace gets the same number of tokens: shorter rows, but more
        # of them. A cost that depends only on that number, such as a chunked output layer's, is then exact.
        real = strategy.method == MEASURED
        tokens = math.ceil(rows * axis / longest) * longest
        traces = {
            length: self._run(replace(strategy, cut=(axis, length)), settings, rows if real else tokens // length)
            for length in (longest, longest // 2, longest // 4)  # longest first, so that TooLong is raised early
        }
        if not real:
            if traces[longest // 4].cost().kernels >= traces[longest // 2].cost().kernels:
                del traces[longest // 4]  # the shortest row took no less work, so the model must have padded it
            traces = {length: found.times(length / axis) for length, found in traces.items()}
        lengths = sorted(traces)
        return _extrapolated(lengths, [traces[length] for length in lengths], axis)

    def _run(self, strategy: Strategy, settings: Settings, rows: int) -> Trace:
        *earlier, last = self._rows if strategy.method == MEASURED else self._rows[:1]
        for row in earlier:
            with suppress(ConstantLoss):
                return self._dry_run.run(strategy, settings, self._collate, row, rows, self._training)
        return self._dry_run.run(strategy, settings, self._collate, last, rows, self._training)


def traced_settings(settings: Settings) -> tuple[Any, ...]:
    """The settings that a trace depends on."""
    offloads = settings.checkpointing and settings.offload_activations
    return settings.precision, weight_dtype(settings), settings.checkpointing, offloads


def _extrapolated(sizes: Sequence[int], traces: Sequence[Trace], size: int) -> Trace:
    """Extrapolates along a line through two traces, or a parabola through three. It never curves downward."""

    def slope_and_bend(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        slopes = np.diff(np.stack(arrays), axis=0) / np.diff(sizes)[:, None]
        return np.maximum(slopes[-1], 0), np.maximum(slopes[-1] - slopes[0], 0) / (sizes[-1] - sizes[0])

    def extend(arrays: Sequence[np.ndarray], most_bend: Any = np.inf) -> np.ndarray:
        if len(set(map(len, arrays))) > 1:  # the traces' intervals do not line up, so use only their overall peaks
            arrays = [array.max(keepdims=True) for array in arrays]
        slope, bend = slope_and_bend(arrays)
        return arrays[-1] + (size - sizes[-1]) * (slope + np.minimum(bend, most_bend) * (size - sizes[-2]))

    peaks, late_peaks, work, traffic = zip(*map(astuple, traces), strict=True)
    # Peak memory can seem quadratic in the size when the peak has only moved to another operation. The bytes that
    # the forward pass reads and writes (`traffic`) grow smoothly, and memory cannot grow faster than they do.
    # So their quadratic coefficient, `most_bend`, caps that of the peaks.
    _, most_bend = slope_and_bend(traffic)
    return Trace(extend(peaks, most_bend), extend(late_peaks, most_bend), extend(work), extend(traffic))


class DryRun:
    """Runs the task's loss on a copy of its model, on the CPU."""

    def __init__(self, task: Task, skeleton: Skeleton, seed: int, on_gpu: bool) -> None:
        self._task, self._skeleton, self._seed, self._on_gpu = task, skeleton, seed, on_gpu
        self._layers = list(skeleton.model.modules())
        self._modules = {type(layer).__module__ for layer in self._layers}  # Python modules that may cache tensors
        self._modules = {name for name in self._modules if not name.startswith("torch.")}
        self._fake = QuickFakes()
        self._fake_weights: dict[Any, nn.Parameter] = {}  # cached: remaking them takes a third of each trace
        self.inner_gradients = False  # whether the loss itself calls autograd
        self.reentrant = False  # whether the loss passes through a reentrant activation checkpoint
        self.blocks = skeleton.task.checkpoint_blocks(skeleton.model)
        self._kinds = [kind_of(block) for block in self.blocks]
        self._repeats = [block for n, block in enumerate(self.blocks) if self._kinds[n] in self._kinds[1:n]]
        self.has_repeats = bool(self._repeats)

    def run(self, strategy: Strategy, settings: Settings, collate: Collate, row: Any, rows: int, train: bool) -> Trace:
        real = strategy.method == MEASURED
        row = _shortened(row, *strategy.cut) if strategy.cut else row
        meter = Meter(self._budget(strategy), self._on_gpu)
        with (
            self._fake.tracing(),
            undoing_fake_tensors(self._task, self._modules),
            torch.compiler.set_stance("force_eager"),
        ):
            seed_cpu(self._seed)
            batch = collate([row] * rows) if real else self._fake_batch(collate, row, rows)
            model = self._built if real else self._skeleton.model
            with nullcontext() if real else self._fake, torch.set_grad_enabled(train or self.inner_gradients):
                # Trace without torch.compile or ZeRO, so that the result can be reused for every engine.
                objective = self._copy(model, replace(settings, compile=False, zero_stage=0), real)
                objective.model.train(train)
                with Unfiltered() if strategy.method == BOUNDED else nullcontext():
                    found = trace(objective, batch, meter, self._kinds if strategy.skips_repeats else [])
        self.inner_gradients |= meter.inner_gradients
        self.reentrant |= meter.reentrant
        return found

    def _budget(self, strategy: Strategy) -> Budget:
        skipped = sum(len(list(block.modules())) for block in self._repeats) if strategy.skips_repeats else 0
        recorded = OPERATIONS + OPERATIONS_PER_MODULE * (len(self._layers) - skipped)
        if strategy.patient:
            recorded *= PATIENCE
        if strategy.method != MEASURED:
            return Budget(recorded, MOST_OPERATIONS)
        # Allow five times the operations, since a small one runs far faster on real tensors than on fake ones.
        return Budget(5 * recorded, 5 * MOST_OPERATIONS, limits.free_host_gib() * GIB / 2, REAL_BYTES)

    def _fake_batch(self, collate: Collate, row: Any, rows: int) -> Any:
        def grown(one: Tensor, two: Tensor) -> Tensor:
            shape = [a + (rows - 1) * (b - a) for a, b in zip(one.shape, two.shape, strict=True)]
            with self._fake:
                return torch.empty(shape, dtype=one.dtype)

        if rows > 2:
            one = collate([row])
            if rows * batch_bytes(one) > LARGE_BATCH_BYTES and tree_all(torch.is_tensor, one):
                return tree_map(grown, one, collate([row] * 2))
        return map_tensors(collate([row] * rows), self._fake.from_tensor)

    @cached_property
    def _built(self) -> nn.Module:
        # A real trace takes 12 bytes per parameter: the fp32 weights, their copy, and the gradients.
        if 12 * sum(p.numel() for p in self._skeleton.model.parameters()) / GIB > limits.free_host_gib():
            raise TooLong("it is too large to try here")
        return self._skeleton.model if self._task.maps_weights else self._task.build_model()

    def _copy(self, model: nn.Module, settings: Settings, real: bool) -> Objective:
        """Returns the objective on a copy of `model`, whose tensors have the dtypes that an engine would give them."""

        def values_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            if real and not tensor.is_meta:
                return tensor.detach().to("cpu", dtype, copy=True)
            return torch.zeros(tensor.shape, dtype=dtype)

        def like(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter):
                return values_of(tensor, tensor.dtype)
            dtype = held_as(tensor, settings, self._task)
            if real:
                return nn.Parameter(values_of(tensor, dtype), tensor.requires_grad)
            if (key := (id(tensor), dtype)) not in self._fake_weights:
                self._fake_weights[key] = nn.Parameter(torch.empty(tensor.shape, dtype=dtype), tensor.requires_grad)
            self._fake_weights[key].grad = None
            return self._fake_weights[key]

        copied = copy_model(model, like)
        for module in copied.modules():
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False  # nested tensors need real values, and save nothing on full rows
        # Copy the task too: its loss may store a fake tensor on `self`, or use a module that `self` holds.
        task = copy.copy(self._skeleton.task if model is self._skeleton.model else self._task)
        copies = dict(zip(map(id, model.modules()), copied.modules(), strict=True))
        vars(task).update({name: copies[id(value)] for name, value in vars(task).items() if id(value) in copies})
        return fused_objective(task, copied, settings, torch.device("cpu"))


def batch_bytes(batch: Any) -> int:
    return sum(leaf.nbytes for leaf in leaves(batch) if isinstance(leaf, Tensor))


def elements_of(row: Any) -> int:
    return sum(math.prod(_shape(part)) for part in tree_leaves(row, _is_array))


def _shortened(row: Any, axis: int, length: int) -> Any:
    """Returns `row` with every dimension of size `axis` truncated to `length`."""

    def cut(part: Any) -> Any:
        if axis not in _shape(part):
            return part
        if isinstance(part, Tensor | np.ndarray):
            return part[tuple(slice(length if side == axis else None) for side in part.shape)]
        return part[:length]

    return tree_map(cut, row, is_leaf=_is_array)


def _is_array(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _shape(part: Any) -> tuple[int, ...]:
    if isinstance(part, list | str | bytes):
        return (len(part),)
    if isinstance(part, Image):
        return part.size
    return tuple(part.shape) if isinstance(part, Tensor | np.ndarray) else ()
