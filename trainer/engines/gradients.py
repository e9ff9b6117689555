"""Gradient helpers: accurate 16-bit accumulation, the norm, walking the graph, and accumulation fused into matmuls."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.core.config import Settings
from trainer.core.torch_utils import wrap_forward
from trainer.engines.paging import host_zeros

NORM_ROW, NORM_PIECE = 2**12, 2**24  # elements in each partial norm, and in each piece that is upcast at once
CARRY_EVERY = {"bf16": 32, "fp16": 256}  # the gradients of this many micro-batches sum in 16 bits with under 1% error
CARRY_PIECE = 2**22  # elements that `Carry` copies between the GPU and host RAM at a time

LARGE_WEIGHT = 2**21  # elements; in a smaller layer, `_AddingLinear`'s Python overhead outweighs the GPU time saved


def count_carries(settings: Settings, micro_batches: int) -> int:
    """Returns how many times in a step `Carry` moves the 16-bit gradients to host RAM."""
    return max(0, micro_batches - 2) // CARRY_EVERY[settings.precision] if settings.half_weights else 0


class Carry:
    """Keeps long gradient accumulation accurate. In bf16, rounding loses 14% of the norm over 1,024 micro-batches.

    Every `CARRY_EVERY` micro-batches, it moves the 16-bit gradients into fp32 totals in host RAM. It adds the totals
    back before the step's last micro-batch. For a shorter step it does nothing, and allocates nothing.
    """

    def __init__(self, settings: Settings) -> None:
        self._every = CARRY_EVERY[settings.precision] if settings.half_weights else None
        self._pin = settings.pin_memory
        self._done = 0  # micro-batches run so far in this step
        self._totals: dict[Any, Tensor] = {}
        self._in_use: set[Any] = set()  # the keys of the totals that hold gradients from this step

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
    """Returns the L2 norm of all the gradients together. It synchronizes with the GPU.

    It computes in fp32, since fp16 overflows, and over short runs first, since long sums lose precision on a CPU.
    """
    norms = []
    for gradient in gradients:
        for piece in gradient.view(-1).split(NORM_PIECE):  # in pieces, since a CPU makes an fp32 copy of its input
            rows, rest = piece.tensor_split([len(piece) - len(piece) % NORM_ROW])
            parts = (part for part in (rows.view(-1, NORM_ROW), rest[None]) if part.numel())
            wide = torch.promote_types(piece.dtype, torch.float32)
            norms += [torch.linalg.vector_norm(part, dim=1, dtype=wide) for part in parts]
    return torch.linalg.vector_norm(torch.cat(norms), dtype=torch.float64).item()


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    """Yields each node of the autograd graph of `loss`."""
    waiting, seen = [loss.grad_fn], set[Any]()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
            yield node


def is_reentrant_checkpoint(node: Any) -> bool:
    """Whether `node` is reentrant activation checkpointing, whose own backward pass hides parameters from the graph."""
    return node.name() == "CheckpointFunctionBackward"


def has_reentrant_checkpoint(loss: Tensor) -> bool:
    return any(map(is_reentrant_checkpoint, graph_nodes(loss)))


def are_freed(settings: Settings, ranks: int, on_gpu: bool) -> bool:
    """Whether Accelerate sets the gradients to None after each step, which is faster than zeroing only on a GPU.

    Under DDP they must stay views of its buckets. With half weights they must be None: `fuse_accumulation` gives
    autograd only a step's first gradient, and a weight whose gradient autograd never sees is not updated.
    """
    return ranks == 1 and (on_gpu or settings.half_weights)


def can_fuse_accumulation(settings: Settings, gpus: int, static_graph: bool) -> bool:
    """Whether `fuse_accumulation` can be used. It bypasses autograd's hooks, which DDP, ZeRO and some losses need.

    Under activation checkpointing it would cost more than it saves, as a block's last matmul would be recomputed too.
    """
    needs_hooks = gpus > 1 or settings.zero_stage or not static_graph
    return settings.half_weights and not (needs_hooks or settings.compile or settings.checkpointing)


def fuse_accumulation(model: Any) -> None:
    """Makes large Linear layers compute the weight's gradient and add it to `.grad` in one matmul, not two kernels."""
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
