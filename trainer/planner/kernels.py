"""Where a trace on this CPU would differ from the kernels that a run uses."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from trainer.planner import compat
from trainer.planner.compat import FakeTensor
from trainer.planner.work import PRODUCTS, QUANTIZED_PRODUCT
from trainer.utils.tensors import map_tensors

aten = torch.ops.aten
CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
INDEXED = (aten.index_add, aten.index_add_, aten.index_put, aten.index_put_, aten.index_copy, aten.index_copy_)
HALVES = (torch.float16, torch.bfloat16)


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls one of torch's operations, on fake tensors or real ones."""
    op = func.overloadpacket
    if op is aten.mkldnn_rnn_layer and isinstance(args[0], FakeTensor) and args[-1]:
        return (*func(*args, **kwargs)[:3], args[0].new_empty(_lstm_bytes(args[0], args[10]), dtype=torch.uint8))
    if op in INDEXED:  # as for the products below
        source = [part for part in args if isinstance(part, Tensor)][-1]
        if source.dtype != args[0].dtype:
            raise RuntimeError(f"{op.__name__} is given {args[0].dtype} and {source.dtype}")
    if op not in PRODUCTS and op not in CONVOLUTIONS and op is not compat.GROUPED_PRODUCT:
        return func(*args, **kwargs)
    left, right = args[PRODUCTS.get(op, 0) :][:2]
    if left.dtype != right.dtype:  # real tensors would raise this, and fake ones do not
        raise RuntimeError(f"{op.__name__} is given {left.dtype} and {right.dtype}")
    if isinstance(left, FakeTensor) and op is compat.GROUPED_PRODUCT:  # fake tensors have it in bf16 alone
        return func(left.bfloat16(), right.bfloat16(), *args[2:], **kwargs).to(left.dtype)
    if isinstance(left, FakeTensor) or left.dtype not in HALVES:
        return func(*args, **kwargs)
    # A CPU with no 16-bit arithmetic would take a hundred times as long.
    result = func(*map_tensors(args, lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor), **kwargs)
    return args[0].copy_(result) if compat.mutates(func) else map_tensors(result, lambda t: t.to(left.dtype))


def _lstm_bytes(inputs: Tensor, hidden: int) -> int:
    """The gates and states that oneDNN keeps for the backward pass. Fake tensors give them no size."""
    steps, rows, width = inputs.shape
    return 4 * (steps + 1) * rows * (9 * hidden + 6 * max(width, hidden))


def workspace(func: Any, args: Any, kwargs: dict[str, Any], made: float, on_gpu: bool) -> float:
    """The bytes that an operation holds for a moment, beside the `made` bytes of its result."""
    op = func.overloadpacket
    if op in CONVOLUTIONS:  # their library works on reordered copies of the operands
        return args[0].nbytes + max(made, 0)
    if func.name() == QUANTIZED_PRODUCT:  # the weight in the input's dtype, and two copies of its scales in fp32
        return math.prod(args[2]) * (args[0].itemsize + 8 / args[4])
    if func is aten.exp.out and not on_gpu:  # a CPU rounds its result to 16 bits from an fp32 copy
        return args[0].nbytes * (kwargs["out"].dtype != args[0].dtype)
    if op is aten.mkldnn_rnn_layer_backward:  # the gradients of the four gates
        return 4 * args[7].nbytes
    if op is compat.FUSED_ENCODER_LAYER:
        feed_forward = 2 * args[0].nbytes * (1 + len(args[14]) / args[1])
        return max(feed_forward, _fused_attention(args[0], args[2], args[18:19], on_gpu))
    if op is compat.FUSED_MULTI_HEAD:
        return _fused_attention(args[0], args[4], args[9:10], on_gpu)
    return 0


def _fused_attention(tokens: Tensor, heads: int, masks: list[Tensor | None], on_gpu: bool) -> float:
    """The fast path that torch's Transformer layers take in eval mode. It holds all the scores at once."""
    rows, length, _ = tokens.shape
    masked = any(mask is not None for mask in masks)  # then the softmax and the mask are apart from them
    bytes_per_score = 2 * tokens.itemsize + 2 if masked else 0 if on_gpu else tokens.itemsize
    return rows * heads * length**2 * bytes_per_score + 4 * tokens.nbytes


class AsOnGpu(TorchFunctionMode):
    """Where a GPU's kernels and autocast keep other tensors than the CPU's do."""

    IN_FP32 = frozenset({F.layer_norm, F.group_norm, F.softmax, F.log_softmax, torch.softmax, Tensor.softmax})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Only the CPU's attention goes quadratic for dropout.
        if func is F.scaled_dot_product_attention:
            named = dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False))
            args, kwargs = args[:3], kwargs | named | {"dropout_p": 0.0}
            if kwargs.get("enable_gqa") and args[0].dtype == torch.float32:  # only flash takes grouped keys
                args = (args[0], *(part.repeat_interleave(args[0].shape[1] // part.shape[1], 1) for part in args[1:]))
        elif func is F.multi_head_attention_forward and not kwargs["need_weights"]:
            args = (*args[:10], 0.0, *args[11:])
        elif func in (F.rms_norm, torch.rms_norm) and not torch.is_autocast_enabled("cpu"):
            return F.layer_norm(*args[:2], kwargs.get("weight", *args[2:3]))  # one kernel, as it is on a GPU
        elif func in self.IN_FP32 and torch.is_autocast_enabled("cpu"):
            args, kwargs = map_tensors((args, kwargs), Tensor.float)
        return func(*args, **kwargs)
