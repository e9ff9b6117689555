"""A task's model and loss as one module, with autocast, activation checkpointing and torch.compile applied."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core import terminal
from trainer.core.activations import recompute
from trainer.core.config import Settings
from trainer.core.errors import BadInput, first_line
from trainer.core.precision import DTYPES, adapt_layers, narrowed
from trainer.core.task import Task
from trainer.core.torch_utils import map_tensors
from trainer.core.utils import patched


class Objective(nn.Module):
    """Runs the task's loss inside `forward`, so that DDP and ZeRO see all of it, however it calls the model."""

    def __init__(self, task: Task, model: nn.Module, settings: Settings, device: torch.device) -> None:
        super().__init__()
        self.task, self.model, self.settings, self.device = task, model, settings, device
        self.compute_dtype = DTYPES[settings.precision]
        self._calls_autograd = False  # set once the loss is found to need autograd, as a gradient penalty does
        adapt_layers(model, settings)
        compiler = Compiler()
        for block in task.checkpoint_blocks(model):
            if settings.compile:
                block.forward = compiler.compile(block.forward)
            if settings.checkpointing:
                recompute(block, settings)

    def forward(self, batch: Any) -> dict[str, Any]:
        """Returns the "loss" and metrics, summed over the batch. In evaluation, adds "outputs" for `Task.score`."""
        if torch.is_grad_enabled():
            return self._sums(batch)
        # Evaluation runs without gradients. If that fails, the loss may need autograd, so retry with gradients on.
        if not self._calls_autograd:
            try:
                return self._sums(batch)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                pass
        with torch.enable_grad():
            sums = self._sums(batch)
        self._calls_autograd = True
        return map_tensors(sums, Tensor.detach)

    def autocast(self) -> torch.autocast:
        if self.compute_dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        # Autocast's cache would hold a 16-bit copy of every weight, even under activation checkpointing.
        return torch.autocast(self.device.type, self.compute_dtype, cache_enabled=False)

    def _sums(self, batch: Any) -> dict[str, Any]:
        batch = map_tensors(batch, self._to_device)
        with self.autocast():
            result = self.task.loss(self.model, batch)
        sums = dict(result) if isinstance(result, Mapping) else {"loss": result}
        outputs = sums.pop("outputs", None) if self.task.has_score else None
        if outputs is None or self.model.training:
            return _as_scalars(sums)
        return _as_scalars(sums) | {"outputs": map_tensors(outputs, Tensor.detach)}

    def _to_device(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the GPU. Floats become fp32, not 16-bit, since a regression target must not be rounded."""
        dtype = torch.float32 if tensor.is_floating_point() else narrowed(tensor.dtype)
        return tensor.to(self.device, tensor.dtype if _needs_float64(tensor) else dtype, non_blocking=True)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    model.eval()
    with torch.no_grad():
        yield
    model.train()


def _needs_float64(tensor: Tensor) -> bool:
    """Whether a float64 tensor has values above 2**24 that fp32 would round by whole units, such as timestamps."""
    has_values = type(tensor) is Tensor and not tensor.is_meta  # the planner's fake tensors have no values
    if tensor.dtype != torch.float64 or tensor.layout != torch.strided or not has_values:
        return False
    return bool(((tensor.abs() > 2**24) & (tensor.float() != tensor)).any())


def _as_scalars(sums: dict[str, Any]) -> dict[str, Tensor]:
    """Checks what `Task.loss` returned, and makes each value an fp32 scalar. All but the loss are detached."""
    is_zero = isinstance(sums.get("loss"), int | float) and sums["loss"] == 0  # sum([]) gives a plain 0, so allow it
    if not (is_zero or isinstance(sums.get("loss"), Tensor)):
        found = f"a dict of {list(sums)}" if "loss" not in sums else f"a {type(sums['loss']).__name__}"
        raise BadInput(f'Task.loss returned {found}. Return a scalar tensor, or a dict with one under "loss".')
    outputs = sums.get("outputs", 0)
    if not (isinstance(outputs, int | float) or (isinstance(outputs, Tensor) and outputs.numel() == 1)):
        raise BadInput('Task.loss returned "outputs", but the task has no `score` method to read them.')
    tensors = {name: torch.as_tensor(value) for name, value in sums.items()}
    for name, value in tensors.items():
        if value.numel() != 1:
            raise BadInput(
                f"Task.loss returned a {name} of shape {tuple(value.shape)}, which is not a scalar. "
                "Sum it over the batch, with .sum()."
            )
    scalars = {name: value.float().reshape(()) for name, value in tensors.items()}
    return {name: value if name == "loss" else value.detach() for name, value in scalars.items()}


class Compiler:
    """Wraps torch.compile so that a graph that fails to compile runs eagerly, with one warning, and the run goes on.

    One instance serves all the blocks of a model, so that identical blocks share their compiled code.
    """

    def __init__(self) -> None:
        self._failed = False

    def compile(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(forward, MethodType):  # keep it a method, so that a deep copy of the block uses its own weights
            return MethodType(self.compile(forward.__func__), forward.__self__)
        # Micro-batches vary in size, so use dynamic shapes at once. A first, static compilation would be wasted.
        return torch.compile(forward, backend=self, dynamic=True)

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        """The torch.compile backend. It compiles with Inductor until one graph fails, then runs new graphs eagerly."""
        # Graphs compiled earlier stay compiled, since activation checkpointing must rerun a block in the same way.
        from torch._dynamo import exc

        if not self._failed:
            try:
                return _compile_graph(graph, inputs)
            except (exc.RestartAnalysis, exc.SkipFrame):  # torch.compile's own control flow, not failures
                raise
            except Exception as error:
                self._failed = True
                terminal.warn(
                    f"torch.compile failed ({first_line(error):.300}). The run goes on without it. It needs a C++ "
                    "compiler, and Triton on a GPU. plan.compile=false skips the attempt."
                )
        return graph.forward


def _compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compiles the forward and backward graphs now, since a failure in the backward pass could not be recovered."""
    from torch._dynamo import lookup_backend
    from torch._functorch import config
    from torch.utils import cpp_extension

    # Inductor does not quote torch's library path in the linker command, so a space in the path would break it.
    quoted = patched(cpp_extension, "TORCH_LIB_PATH", shlex.quote(cpp_extension.TORCH_LIB_PATH))
    with quoted, config.patch(force_non_lazy_backward_lowering=True):
        return lookup_backend("inductor")(graph, inputs)
