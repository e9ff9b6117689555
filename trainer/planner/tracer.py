"""The ways to trace a task, tried in turn: on fake or real tensors, and on all or part of the micro-batch."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn

from trainer.core.config import GIB, Settings
from trainer.core.errors import TrainerError, first_line
from trainer.core.objective import Objective
from trainer.core.precision import held_as, weight_dtype
from trainer.core.task import Task
from trainer.core.torch_utils import map_tensors, seed_everything
from trainer.core.utils import leaves
from trainer.planner.compat import tree_all, tree_leaves, tree_map
from trainer.planner.fakes import QuickFakes
from trainer.planner.kernels import Unfiltered
from trainer.planner.leftovers import leaving_nothing
from trainer.planner.skeleton import Skeleton, copy_model
from trainer.planner.trace import Budget, ConstantLoss, Cost, Counter, TooLong, Trace, kind_of, trace
from trainer.runtime import limits
from trainer.runtime.fusing import fused_objective

# The ways, best first. The plan uses these names to say how it knows the activations.
TRACED = "traced"  # on fake tensors
MEASURED = "measured"  # on real tensors, for a model that needs values
BOUNDED = "bounded"  # on fake tensors, where each mask keeps every element

# A forward pass with more operations than these allow has a loop in it.
OPERATIONS, OPERATIONS_PER_MODULE, MOST_OPERATIONS = 600, 25, 30_000
REAL_BYTES = 16 * GIB  # the most that a trace on real tensors allocates in all, which bounds its time
PATIENCE = 8  # multiplies the budget of operations, when no shorter row is left to try
SHORTEST = 16  # the shortest length that a row is cut to; a half and a quarter of it are traced too
LARGE_BATCH_BYTES = 2**26  # a larger batch is not collated: its shapes follow from those of one row and two

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Way:
    """One way to trace: the kind of tensors, and how much of the micro-batch is run."""

    name: str
    skips: bool  # whether repeated blocks are skipped
    most_rows: float = math.inf  # the cost of more rows is extrapolated
    cut: tuple[int, int] | None = None  # the length of an axis of the row, and the length that it is cut to
    patient: bool = False


class Tracer:
    """Finds the cost of a micro-batch of copies of `rows[0]`. If its loss has no gradient, the next row is tried."""

    def __init__(self, dry_run: "DryRun", rows: list[Any], collate: Collate, training: bool) -> None:
        self._dry_run, self._rows, self._collate, self._training = dry_run, rows, collate, training
        self._traces: dict[Any, Trace] = {}
        self.way: Way | None = None  # the last that worked, which is tried first
        self.failed = False  # no way works
        self.obstacle = ""  # why the better ways failed
        self.takes_half_weights: dict[str, bool] = {}  # by precision

    def cost(self, settings: Settings, rows: int) -> Cost | None:
        """The cost of `rows` copies of the row, or None if that cannot be traced."""
        if self.way:
            with suppress(Exception):  # these settings may need another way
                return self._in_either_dtype(self.way, settings, rows).cost()
        if not self.failed:
            self.way, obstacles = self._find_way(settings, rows)
            self.failed, self.obstacle = not self.way, "; and ".join(dict.fromkeys(obstacles))
        return self._in_either_dtype(self.way, settings, rows).cost() if self.way else None

    def _find_way(self, settings: Settings, rows: int) -> tuple[Way | None, list[str]]:
        """The first way that works, and why each one above it does not."""
        obstacles: list[str] = []
        for name, most_rows in (TRACED, math.inf), (MEASURED, 2), (BOUNDED, math.inf):
            for skips in (True, False) if self._dry_run.has_repeats else (False,):
                try:
                    return self._short_enough(Way(name, skips, most_rows), settings, rows), obstacles
                except Exception as error:  # the model's own code, which may do anything
                    if isinstance(error, TrainerError) and self._training:
                        raise
                    obstacle, too_long = first_line(error), isinstance(error, TooLong)
                if too_long:  # skipping no block would take longer still
                    break
            obstacles.append(obstacle)
            if too_long and name == TRACED:  # real tensors would take too long as well
                break
        return None, obstacles

    def _short_enough(self, whole: Way, settings: Settings, rows: int) -> Way:
        """`whole` if it is within the budget, or else the same way on as much of the micro-batch as is."""
        with suppress(TooLong):
            self._in_either_dtype(whole, settings, rows)
            return whole
        for way in self._shorter_ways(whole, rows):
            with suppress(Exception):  # it is still too long, or the model needs that axis whole
                self._in_either_dtype(way, settings, rows)
                return way
        patient = replace(whole, most_rows=2, patient=True)
        self._in_either_dtype(patient, settings, rows)
        return patient

    def _shorter_ways(self, whole: Way, rows: int) -> Iterator[Way]:
        """Fewer rows, then shorter ones: the model may loop over either. Lengths are powers of two, like its chunks."""
        while min(rows, whole.most_rows) > 2:
            rows = max(2, rows // 8)
            yield replace(whole, most_rows=rows)
        axes = {length for part in tree_leaves(self._rows[0], _is_array) for length in _shape(part)}
        for axis in sorted(axes, reverse=True)[:2]:
            for length in (SHORTEST * 4**power for power in range(6, -1, -1)):
                if 2 * length <= axis:
                    yield replace(whole, most_rows=2, cut=(axis, length), patient=length == SHORTEST)

    def _in_either_dtype(self, way: Way, settings: Settings, rows: int) -> Trace:
        """Traces with the settings' weights or, if that fails, with fp32 ones. It records which worked."""
        if weight_dtype(settings) == torch.float32:
            return self._trace(way, settings, rows)
        if self.takes_half_weights.get(settings.precision, True):
            try:
                found = self._trace(way, settings, rows)
                self.takes_half_weights[settings.precision] = True
                return found
            except TooLong:
                raise
            except Exception:
                pass
        found = self._trace(way, replace(settings, half_weights=False), rows)
        self.takes_half_weights[settings.precision] = False
        return found

    def _trace(self, way: Way, settings: Settings, rows: int) -> Trace:
        if rows > way.most_rows:
            counts = [int(way.most_rows) // 2, int(way.most_rows)]
            return _extrapolated(counts, [self._trace(way, settings, count) for count in counts], rows)
        if (key := (way, rows, traced_settings(settings))) not in self._traces:
            self._traces[key] = (self._from_cut_rows if way.cut else self._run)(way, settings, rows)
        return self._traces[key]

    def _from_cut_rows(self, way: Way, settings: Settings, rows: int) -> Trace:
        """A row's cost is a quadratic in its length, so three lengths give it."""
        axis, longest = way.cut or (0, 0)
        lengths = [longest // 4, longest // 2, longest]
        if way.name == MEASURED:
            traces = [self._run(replace(way, cut=(axis, length)), settings, rows) for length in lengths[::-1]][::-1]
            return _extrapolated(lengths, traces, axis)
        # Fake rows cost nothing, so add rows to keep the token count. Any cost that depends on that alone, such as
        # a head that works in chunks, is then exact. The longest goes first, since it may be too long.
        tokens = math.ceil(rows * axis / longest) * longest
        traces = [self._run(replace(way, cut=(axis, n)), settings, tokens // n) for n in lengths[::-1]][::-1]
        if traces[0].cost().kernels >= traces[1].cost().kernels:  # the shortest was padded to a whole chunk
            del lengths[0], traces[0]
        return _extrapolated(lengths, [each.times(n / axis) for n, each in zip(lengths, traces, strict=True)], axis)

    def _run(self, way: Way, settings: Settings, rows: int) -> Trace:
        run = partial(self._dry_run.run, way, settings, self._collate, rows=rows, training=self._training)
        *earlier, last = self._rows if way.name == MEASURED else self._rows[:1]
        for row in earlier:
            with suppress(ConstantLoss):
                return run(row)
        return run(last)


def traced_settings(settings: Settings) -> tuple[Any, ...]:
    """The settings that a trace depends on."""
    offloads = settings.checkpointing and settings.offload_activations
    return settings.precision, weight_dtype(settings), settings.checkpointing, offloads


def _extrapolated(sizes: Sequence[int], traces: Sequence[Trace], size: int) -> Trace:
    """Extrapolates along a line through two traces, or a parabola through three. It never curves downward."""
    peaks, late_peaks, work, traffic = zip(*map(astuple, traces), strict=True)
    # A peak can also seem to curve, where it moves from one operation to another. The forward pass's memory traffic
    # has no such kinks, and memory cannot grow faster than it does, so it limits the curvature.
    most = _slope_and_bend(sizes, traffic)[1]

    def extend(arrays: Sequence[np.ndarray], most_bend: Any = np.inf) -> np.ndarray:
        if len(set(map(len, arrays))) > 1:  # the spans do not correspond
            arrays = [array.max(keepdims=True) for array in arrays]
        slope, bend = _slope_and_bend(sizes, arrays)
        return arrays[-1] + (size - sizes[-1]) * (slope + np.minimum(bend, most_bend) * (size - sizes[-2]))

    return Trace(extend(peaks, most), extend(late_peaks, most), extend(work), extend(traffic))


def _slope_and_bend(sizes: Sequence[int], arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    slopes = np.diff(np.stack(arrays), axis=0) / np.diff(sizes)[:, None]
    return np.maximum(slopes[-1], 0), np.maximum(slopes[-1] - slopes[0], 0) / (sizes[-1] - sizes[0])


class DryRun:
    """Runs the task's loss on a copy of its model, on the CPU."""

    def __init__(self, task: Task, skeleton: Skeleton, seed: int, on_gpu: bool) -> None:
        self._task, self._skeleton, self._seed, self._on_gpu = task, skeleton, seed, on_gpu
        self._classes = {type(module) for module in skeleton.model.modules()}
        self._fake = QuickFakes()
        self._fake_weights: dict[Any, nn.Parameter] = {}  # making them again would be a third of each trace
        self.inner_gradients = False  # the loss calls autograd
        self.blocks = skeleton.task.checkpoint_blocks(skeleton.model)
        self._kinds = [kind_of(block) for block in self.blocks]
        self._repeats = [block for n, block in enumerate(self.blocks) if self._kinds[n] in self._kinds[1:n]]
        self.has_repeats = bool(self._repeats)

    def run(self, way: Way, settings: Settings, collate: Collate, row: Any, rows: int, training: bool) -> Trace:
        real, row = way.name == MEASURED, _shortened(row, *way.cut) if way.cut else row
        counter = Counter(self._budget(way), self._on_gpu)
        with leaving_nothing(self._task, self._classes), torch.compiler.set_stance("force_eager"):
            seed_everything(self._seed)
            batch = collate([row] * rows) if real else self._fake_batch(collate, row, rows)
            model = self._built if real else self._skeleton.model
            with nullcontext() if real else self._fake, torch.set_grad_enabled(training or self.inner_gradients):
                # One trace serves every engine, compiled or not.
                objective = self._copy(model, replace(settings, compile=False, zero_stage=0), real)
                objective.model.train(training)
                with Unfiltered() if way.name == BOUNDED else nullcontext():
                    found = trace(objective, batch, counter, self._kinds if way.skips else [])
        self.inner_gradients |= counter.inner_gradients
        return found

    def _budget(self, way: Way) -> Budget:
        skipped = sum(len(list(block.modules())) for block in self._repeats) if way.skips else 0
        modules = len(list(self._skeleton.model.modules())) - skipped
        recorded = (OPERATIONS + OPERATIONS_PER_MODULE * modules) * (PATIENCE if way.patient else 1)
        if way.name != MEASURED:
            return Budget(recorded, MOST_OPERATIONS)
        # A small operation takes far less time on real tensors than on fake ones.
        return Budget(5 * recorded, 5 * MOST_OPERATIONS, limits.free_host_gib() * GIB / 2, REAL_BYTES)

    def _fake_batch(self, collate: Collate, row: Any, rows: int) -> Any:
        if rows > 2 and rows * batch_bytes(first := collate([row])) > LARGE_BATCH_BYTES:

            def grown(one: Tensor, two: Tensor) -> Tensor:
                shape = [a + (rows - 1) * (b - a) for a, b in zip(one.shape, two.shape, strict=True)]
                with self._fake:
                    return torch.empty(shape, dtype=one.dtype)

            if tree_all(torch.is_tensor, first):
                return tree_map(grown, first, collate([row] * 2))
        return map_tensors(collate([row] * rows), self._fake.from_tensor)

    @cached_property
    def _built(self) -> nn.Module:
        if 12 * sum(p.numel() for p in self._skeleton.model.parameters()) / GIB > limits.free_host_gib():
            raise TooLong("it is too large to try here")
        return self._skeleton.model if self._task.maps_weights else self._task.build_model()

    def _copy(self, model: nn.Module, settings: Settings, real: bool) -> Objective:
        """A copy of `model`, with its tensors as an engine would hold them."""

        def like(tensor: Tensor) -> Tensor:
            is_weight = isinstance(tensor, nn.Parameter)
            dtype = held_as(tensor, settings, self._task.frozen_in_fp32) if is_weight else tensor.dtype
            if real and not tensor.is_meta:
                return tensor.detach().to("cpu", dtype, copy=True)
            if real or not is_weight:
                return torch.zeros(tensor.shape, dtype=dtype)
            if (key := (id(tensor), dtype)) not in self._fake_weights:
                self._fake_weights[key] = nn.Parameter(torch.empty(tensor.shape, dtype=dtype), tensor.requires_grad)
            self._fake_weights[key].grad = None
            return self._fake_weights[key]

        copied = copy_model(model, like)
        for module in copied.modules():
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False  # it would save nothing on full rows, and needs values
        # The task is copied too, since its loss may keep a tensor, or reach the model through the task.
        task = copy.copy(self._skeleton.task if model is self._skeleton.model else self._task)
        copies = dict(zip(map(id, model.modules()), copied.modules(), strict=True))
        vars(task).update({name: copies[id(value)] for name, value in vars(task).items() if id(value) in copies})
        return fused_objective(task, copied, settings, torch.device("cpu"))


def batch_bytes(batch: Any) -> int:
    return sum(leaf.nbytes for leaf in leaves(batch) if isinstance(leaf, Tensor))


def elements_of(row: Any) -> int:
    return sum(math.prod(_shape(part)) for part in tree_leaves(row, _is_array))


def _shortened(row: Any, axis: int, length: int) -> Any:
    """`row`, with each axis of `axis` elements cut to `length`."""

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
