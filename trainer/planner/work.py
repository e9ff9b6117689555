"""The work of one of torch's operations: its arithmetic, or else the bytes that it moves."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from trainer.planner import compat

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# They do not read their first argument, or only the part that they pick from it.
FILLS = {aten.copy_, aten.fill_, aten.zero_, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros}
LOOKUPS = {aten.embedding, aten.index, aten.index_select, aten.gather}
SCATTERS = {aten.scatter_, aten.scatter_add_, aten.index_add_, aten.index_put_, aten.index_copy_}
# The place of the left operand among the arguments. The right one follows it.
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1, aten.baddbmm_: 1}
# By name, since they exist only once their modules are imported.
TO_HOST, FROM_HOST = "lean_trainer::to_host", "lean_trainer::from_host"
QUANTIZED_PRODUCT = "bitsandbytes::gemm_4bit"
DEQUANTIZERS = {"bitsandbytes::dequantize_4bit", "bitsandbytes::dequantize_blockwise"}


@dataclass(frozen=True)
class Work:
    flops: float = 0
    kernels: float = 0
    traffic: float = 0
    offloaded: float = 0  # bytes that go to host RAM
    offloads: float = 0  # the tensors that they make up
    attention_flops: float = 0  # a part of `flops`
    convolution_flops: float = 0  # another

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Work") -> "Work":
        return self + other * -1

    def __mul__(self, times: float) -> "Work":
        return Work(*(amount * times for amount in vars(self).values()))


def work_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work:
    """For an operation that is not a view."""
    op = func.overloadpacket
    if op in ALLOCATIONS or op is compat.UNSAFE_VIEW or torch.Tag.inplace_view in func.tags:
        return Work()
    if func.name() == TO_HOST:
        return Work(kernels=1, offloaded=args[0].nbytes, offloads=1)
    if func.name() == FROM_HOST or func.name() in DEQUANTIZERS:  # the time model counts their bytes
        return Work(kernels=1)
    if func.name() == QUANTIZED_PRODUCT:  # it dequantizes the scales, shifts them, and dequantizes the weight first
        return Work(2 * args[0].numel() * args[2][0], kernels=4)
    if op is compat.ATTENTION:
        return _attention(args[:3], causal=any(args[4:5]))
    if op is compat.ATTENTION_BACKWARD:
        return _attention(args[1:4], causal=args[7], passes=2.5)  # it computes the scores again
    if op is aten.convolution:
        return _convolution(args[0], args[1], result, transposed=args[6], groups=args[8])
    if op is aten.convolution_backward:  # one pass for the input's gradient, and one for the weight's
        return _convolution(args[1], args[2], args[0], transposed=args[7], groups=args[9]) * sum(args[10][:2])
    if flops := _flops(op, args, kwargs, result):
        return Work(flops, kernels=1)
    others, written = _bytes((*args[1:], *kwargs.values())), _bytes(result)
    if op in SCATTERS:
        return Work(0, 1, 2 * others)
    first = 0 if op in FILLS else written if op in LOOKUPS else _bytes(args[:1])
    return Work(0, 1, first + others + written)


def tensors_in(value: Any) -> list[Tensor]:
    """The dense tensors among an operation's arguments or results."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) and value.layout == torch.strided else []


def _flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    if op in PRODUCTS:
        left, right = args[PRODUCTS[op] :][:2]
        return 2 * left.numel() * right.shape[-1]
    if op is compat.GROUPED_PRODUCT:  # with two matrices, the groups divide the side that is summed over
        left, right = args[:2]
        return 2 * left.numel() * right.shape[-1] / (len(left) if left.ndim > right.ndim else 1)
    if op in (aten.mkldnn_rnn_layer, aten.mkldnn_rnn_layer_backward):
        forward = 2 * args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel())
        return forward if op is aten.mkldnn_rnn_layer else 2 * forward
    if op is compat.ONEDNN_LINEAR:
        return 2 * args[0].numel() * len(args[1])
    return flop_registry[op](*args, **kwargs, out_val=result) if op in flop_registry else 0


def _attention(operands: list[Tensor], causal: bool, passes: float = 1) -> Work:
    query, key, value = operands
    pairs = query.shape[:-1].numel() * key.shape[-2] / (2 if causal else 1)
    flops = passes * 2 * pairs * (query.shape[-1] + value.shape[-1])
    return Work(flops, kernels=1, attention_flops=flops)


def _convolution(inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool, groups: int) -> Work:
    """torch's own formula for the weight's gradient ignores the groups."""
    flops = 2 * (inputs if transposed else outputs).numel() * weight.shape[1:].numel()
    traffic = inputs.nbytes + outputs.nbytes if groups > 1 else 0  # with so little arithmetic, it waits for memory
    return Work(flops, kernels=1, traffic=traffic, convolution_flops=flops)


def _bytes(value: Any) -> int:
    """A broadcast tensor is read once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors_in(value))
