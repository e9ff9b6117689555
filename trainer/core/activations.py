"""Activation checkpointing: a model's repeated blocks keep only their inputs, and run again in the backward pass.

With activation offload, those inputs are kept in host RAM until the backward pass.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from trainer.core.config import Settings
from trainer.core.torch_utils import pinned, wrap_forward

# torch caches pinned blocks by size. Offloading in pieces of one size lets every micro-batch reuse the same blocks.
PIECE_BYTES = 2**23


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Finds the repeated blocks: the outermost modules with children, weights, and a sibling of the same class."""
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    kinds = Counter(type(child) for child in children)
    blocks = []
    for child in children:
        inside = find_blocks(child)
        # Two containers, such as an encoder and a head, may share a class by accident. Look inside those.
        holds_blocks = isinstance(child, nn.ModuleList | nn.ModuleDict) or (type(child) is nn.Sequential and inside)
        repeated = kinds[type(child)] > 1 and any(True for _ in child.children())
        blocks += [child] if repeated and not holds_blocks else inside
    return blocks


def recompute(block: nn.Module, settings: Settings) -> None:
    """Turns on activation checkpointing for `block`. Only its forward is replaced, so parameter names don't change."""
    wrap_forward(block, partial(_checkpointed, settings))


def _checkpointed(
    settings: Settings, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # `run` closes over the arguments' count and names only. Holding the tensors would keep them on the GPU.
    count, names = len(args), list(kwargs)

    def run(*inputs: Any) -> Any:
        return forward(*inputs[:count], **dict(zip(names, inputs[count:], strict=True)))

    with offloading(settings.pin_memory) if settings.offload_activations else nullcontext():
        return checkpoint(
            run,
            *args,
            *kwargs.values(),  # by position, since torch offloads and finds the GPU's RNG for such arguments only
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), frozen_statistics(block)),
            determinism_check="none",  # the check compares shapes, but ZeRO-3 empties a weight between its uses
        )


class frozen_statistics:
    """A context manager that discards any updates to BatchNorm's running statistics made inside it.

    It is reusable, because a block is recomputed more than once if the loss itself calls autograd.
    """

    def __init__(self, module: nn.Module) -> None:
        self._norms = [norm for norm in module.modules() if getattr(norm, "track_running_stats", False)]

    def __enter__(self) -> None:
        self._saved = [(norm, *named) for norm in self._norms for named in norm.named_buffers(recurse=False)]
        for norm, name, buffer in self._saved:
            setattr(norm, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for norm, name, buffer in self._saved:
            setattr(norm, name, buffer)


def offloading(pin: bool) -> saved_tensors_hooks:
    """Returns hooks that move saved tensors to host RAM. Around `checkpoint`, those are just the block's inputs."""
    return saved_tensors_hooks(partial(_pack, pin), lambda restore: restore())


def _pack(pin: bool, tensor: Tensor) -> Callable[[], Tensor]:
    """Moves a tensor to host RAM, and returns the function that brings it back."""
    if tensor.is_leaf or tensor.layout != torch.strided or not tensor.numel():
        kept = tensor.detach()  # a mask or a weight is held elsewhere too, so moving it would free nothing
        return kept.detach
    # Move the tensor's whole storage, so that it can be restored with the same strides.
    shape, stride, offset, device = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.device
    elements = tensor.untyped_storage().nbytes() // tensor.itemsize
    pieces = to_host(tensor.detach().as_strided((elements,), (1,), 0), pin and tensor.is_cuda)
    return lambda: from_host(pieces, device).as_strided(shape, stride, offset)


# `to_host` and `from_host` are custom operators, so that the planner's trace can tell host RAM from GPU memory.
# They copy on the current stream, in order with the kernels. With pinned memory, the CPU does not wait for a copy.


@torch.library.custom_op("lean_trainer::to_host", mutates_args=())
def to_host(flat: Tensor, pin: bool) -> list[Tensor]:
    pieces, elements = [], PIECE_BYTES // flat.itemsize
    for part in flat.split(elements):
        piece = torch.empty_like(part, device="cpu")
        if pin:
            piece = pinned(piece, lambda piece: piece.new_empty(elements, pin_memory=True)[: len(piece)])
        pieces.append(piece.copy_(part, non_blocking=True))
    return pieces


@torch.library.custom_op("lean_trainer::from_host", mutates_args=())
def from_host(pieces: list[Tensor], device: torch.device) -> Tensor:
    flat = _room_for(pieces, device)
    for part, piece in zip(flat.split(len(pieces[0])), pieces, strict=True):
        part.copy_(piece, non_blocking=True)
    return flat


def _room_for(pieces: list[Tensor], device: Any) -> Tensor:
    return pieces[0].new_empty(sum(map(len, pieces)), device=device)


to_host.register_fake(lambda flat, pin: [torch.empty_like(flat, device="cpu")])
from_host.register_fake(_room_for)
