"""The engines' work on gradients: an accurate 16-bit sum, a fused sum, their norm, and their graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.core.config import Settings
from trainer.core.torch_utils import wrap_forward
from trainer.engines.paging import host_zeros

NORM_ROW, NORM_PIECE = 2**12, 2**24  # elements
CARRY_EVERY = {"bf16": 32, "fp16": 256}  # micro-batches; a 16-bit sum of this many is still within 1%
CARRY_PIECE = 2**22  # elements that pass through the GPU at a time

LARGE_WEIGHT = 2**21  # elements; a smaller layer saves the GPU less time than `_AddingLinear` costs Python


def count_carries(settings: Settings, micro_batches: int) -> int:
    """How often `Carry` empties the 16-bit sums in a step."""
    return max(0, micro_batches - 2) // CARRY_EVERY[settings.precision] if settings.half_weights else 0


class Carry:
    """A 16-bit sum rounds small terms away: 14% of the gradient's norm after 1,024 micro-batches in bf16.

    So a long step moves its gradients into fp32 sums in host RAM every so often, and takes those back before its last
    micro-batch. A short step does nothing here, and allocates nothing.
    """

    def __init__(self, settings: Settings) -> None:
        self._every = CARRY_EVERY[settings.precision] if settings.half_weights else None
        self._pin = settings.pin_memory
        self._done = 0  # micro-batches of this step
        self._totals: dict[Any, Tensor] = {}
        self._in_use: set[Any] = set()  # the totals that hold a part of this step

    def before_micro_batch(self, running_sums: Callable[[], dict[Any, Tensor]], is_last: bool) -> None:
        if is_last:
            if self._in_use:
                self._take_back(running_sums())
            self._done = 0
            return
        if self._every and self._done and self._done % self._every == 0:
            self._set_aside({key: tensor for key, tensor in running_sums().items() if tensor.itemsize == 2})
        self._done += 1

    def _set_aside(self, sums: dict[Any, Tensor]) -> None:
        new = [key for key in sums if key not in self._totals]
        pin = self._pin and not all(tensor.is_cpu for tensor in sums.values())
        self._totals.update(zip(new, host_zeros([(sums[key].numel(), torch.float32) for key in new], pin), strict=True))
        for key, tensor in sums.items():
            for piece, total in self._pieces(key, tensor):
                if key in self._in_use:
                    widened = total.to(piece.device, non_blocking=True).add_(piece)
                else:
                    widened = piece.float()
                total.copy_(widened, non_blocking=True)
            tensor.zero_()
            self._in_use.add(key)

    def _take_back(self, sums: dict[Any, Tensor]) -> None:
        while self._in_use:
            key = self._in_use.pop()
            for piece, total in self._pieces(key, sums[key]):
                piece.copy_(total.to(piece.device, non_blocking=True).add_(piece))

    def _pieces(self, key: Any, tensor: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        return zip(tensor.view(-1).split(CARRY_PIECE), self._totals[key].split(CARRY_PIECE), strict=True)


def gradient_norm(gradients: Iterable[Tensor]) -> float:
    """The L2 norm of all the gradients together. It waits for the GPU.

    It is taken in fp32, since fp16 overflows, and over short rows first, since a CPU's long sums lose digits.
    """
    norms = []
    for gradient in gradients:
        for piece in gradient.view(-1).split(NORM_PIECE):  # a CPU widens a whole piece at once
            rows, rest = piece.tensor_split([len(piece) - len(piece) % NORM_ROW])
            parts = (part for part in (rows.view(-1, NORM_ROW), rest[None]) if part.numel())
            wide = torch.promote_types(piece.dtype, torch.float32)
            norms += [torch.linalg.vector_norm(part, dim=1, dtype=wide) for part in parts]
    return torch.linalg.vector_norm(torch.cat(norms), dtype=torch.float64).item()


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    """Each node of the autograd graph behind `loss`."""
    waiting, seen = [loss.grad_fn], set[Any]()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node


def is_reentrant_checkpoint(node: Any) -> bool:
    """It runs a backward pass of its own, so the parameters inside it are not in the graph."""
    return node.name() == "CheckpointFunctionBackward"


def can_fuse_accumulation(settings: Settings, gpus: int, static_graph: bool) -> bool:
    """The fused sum bypasses autograd's hooks, on which DDP, ZeRO and a loss that calls autograd all rely.

    Under activation checkpointing it would cost more than it saves: a block's last product would be recomputed too.
    """
    needs_hooks = gpus > 1 or settings.zero_stage or not static_graph
    return settings.half_weights and not (needs_hooks or settings.compile or settings.checkpointing)


def fuse_accumulation(model: Any) -> None:
    """autograd makes a weight's gradient, then adds it to the running sum. Here one matrix product does both."""
    for layer in model.modules():
        is_plain = type(layer) is nn.Linear and "forward" not in vars(layer)
        if is_plain and layer.weight.requires_grad and layer.weight.numel() >= LARGE_WEIGHT:
            wrap_forward(layer, _adding_linear)


def _adding_linear(layer: nn.Linear, _: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1]).to(layer.weight.dtype)
    return _AddingLinear.apply(rows, layer.weight, layer.bias, layer).view(*inputs.shape[:-1], len(layer.weight))


class _AddingLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, layer: nn.Linear) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.layer = layer
        return F.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        weight = ctx.layer.weight
        if weight.grad is None:
            d_weight = d_outputs.T @ rows
        else:
            d_weight = None
            weight.grad.addmm_(d_outputs.T, rows)
        d_rows = d_outputs @ weight if ctx.needs_input_grad[0] else None
        d_bias = d_outputs.sum(0) if ctx.needs_input_grad[2] else None
        return d_rows, d_weight, d_bias, None
