"""Handles a single torch operation in a trace: runs it, and counts its temporary memory, FLOPs and memory traffic."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from trainer.core.errors import BadInput
from trainer.core.torch_utils import map_tensors, tensors_in

aten = torch.ops.aten
# These private operators are named because a TorchDispatchMode sees them, not the public functions that call them.
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
FUSED_ENCODER_LAYER, FUSED_MULTI_HEAD = aten._transformer_encoder_layer_fwd, aten._native_multi_head_attention

MOST_REAL_FLOPS = 1e9  # on real tensors, an operation with more FLOPs than this is skipped and returns noise
HALVES = (torch.float16, torch.bfloat16)
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# FILLS do not read their first argument. LOOKUPS and SCATTERS touch only the indexed part of it.
FILLS = {aten.copy_, aten.fill_, aten.zero_, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros}
LOOKUPS = {aten.embedding, aten.index, aten.index_select, aten.gather}
SCATTERS = {aten.scatter_, aten.scatter_add_, aten.index_add_, aten.index_put_, aten.index_copy_}
INDEXED = {aten.index_add, aten.index_add_, aten.index_put, aten.index_put_, aten.index_copy, aten.index_copy_}
# For each matmul, the position of the left operand among its arguments. The right operand comes next.
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.addmm_: 1, aten.baddbmm: 1, aten.baddbmm_: 1}
CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
MULTIPLYING = {*PRODUCTS, *CONVOLUTIONS, aten._grouped_mm}
COSTLY = {*PRODUCTS, *CONVOLUTIONS, ATTENTION, ATTENTION_BACKWARD}
# These operations are matched by name, since they exist only after their modules are imported.
TO_HOST, FROM_HOST = "lean_trainer::to_host", "lean_trainer::from_host"
QUANTIZED_PRODUCT = "bitsandbytes::gemm_4bit"
DEQUANTIZERS = {"bitsandbytes::dequantize_4bit", "bitsandbytes::dequantize_blockwise"}
VIEWS = {aten.alias, aten.detach, aten.expand, aten.permute, aten.select, aten.slice, aten.split, aten.split_with_sizes}
VIEWS |= {aten.squeeze, aten.t, aten.transpose, aten.unbind, aten.unsqueeze, aten.view, aten._unsafe_view}
CPU = torch.device("cpu")
IN_PLACE = "in place"
PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)

# Running an operation


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs one operation. To save time, a large matmul, convolution or attention on real tensors returns noise."""
    op, is_fake = func.overloadpacket, bool(args) and isinstance(args[0], FakeTensor)
    _require_one_dtype(op, args)
    if is_fake and op is aten.mkldnn_rnn_layer and args[-1]:
        return (*func(*args, **kwargs)[:3], args[0].new_empty(_lstm_bytes(args[0], args[10]), dtype=torch.uint8))
    if is_fake and op is aten._grouped_mm:  # fake tensors support it only in bf16
        return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    if op in COSTLY and not any(isinstance(tensor, FakeTensor) for tensor in tensors_in(args)):
        meta_args, meta_kwargs = map_tensors((args, kwargs), lambda tensor: tensor.to("meta"))
        shapes = func(*meta_args, **meta_kwargs)
        if work_of(func, args, kwargs, shapes).flops > MOST_REAL_FLOPS:
            return args[0] if func._schema.is_mutable else map_tensors(shapes, _noise_like)
    if op in MULTIPLYING and not is_fake and (dtype := args[1].dtype) in HALVES:
        # Compute in fp32, since a CPU without native 16-bit arithmetic would take a hundred times as long.
        result = func(*map_tensors(args, lambda t: t.float() if t.dtype in HALVES else t), **kwargs)
        return args[0].copy_(result) if func._schema.is_mutable else map_tensors(result, lambda t: t.to(dtype))
    return func(*args, **kwargs)


def _require_one_dtype(op: Any, args: Any) -> None:
    """Raises on mixed dtypes, as real tensors do. Fake tensors would accept them."""
    if op in INDEXED:
        left, right = args[0], tensors_in(args)[-1]
    elif op in MULTIPLYING:
        left, right = args[PRODUCTS.get(op, 0) :][:2]
    else:
        return
    if left.dtype != right.dtype:
        raise RuntimeError(f"{op.__name__} is given {left.dtype} and {right.dtype}")


def _noise_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu").uniform_(-1, 1)


def _lstm_bytes(inputs: Tensor, hidden: int) -> int:
    """Estimates the bytes of LSTM gates and states that oneDNN saves for backward, which fake tensors leave out."""
    steps, rows, width = inputs.shape
    return 4 * (steps + 1) * rows * (9 * hidden + 6 * max(width, hidden))


class QuickFakes(FakeTensorMode):
    """A FakeTensorMode that halves planning time with a simpler cache than torch's, which supports symbolic shapes.

    It runs views directly. For any other operation, it reuses the output shape that torch gave for the same arguments.
    """

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._is_tracing = False
        self._results: dict[Any, Any] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self._is_tracing = True
        try:
            yield
        finally:
            self._is_tracing = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Refuse a fake tensor that is used after planning: whatever training computed from it would have no values.
        if not self._is_tracing and not (func._schema.is_mutable and isinstance(args[0], FakeTensor)):
            raise BadInput(
                "Your code kept a tensor from planning, which has no values, in a place where the planner could not "
                "remove it. Keep it in a buffer of the model, or in an attribute of the task."
            )
        key = func, _form(args), _form(list(kwargs.items()))
        if func.namespace != "aten" or None in key:
            return super().dispatch(func, types, args, kwargs)
        if func.overloadpacket in VIEWS:
            with in_kernel_invocation_manager(self):
                views = func(*args, **kwargs)
            return self._fake(views) if isinstance(views, Tensor) else list(map(self._fake, views))
        known = self._results.get(key)
        if known is IN_PLACE:
            return args[0]
        if known:
            shape, stride, dtype = known
            with in_kernel_invocation_manager(self):
                return self._fake(torch.empty_strided(shape, stride, dtype=dtype, device="meta"))
        result = super().dispatch(func, types, args, kwargs)
        self._results[key] = _to_remember(func, args, result)
        return result

    def _fake(self, meta: Tensor) -> FakeTensor:
        return meta if isinstance(meta, FakeTensor) else FakeTensor(self, meta, CPU)


def _to_remember(func: Any, args: Any, result: Any) -> Any:
    """Returns the cache entry: a new tensor's shape, stride and dtype, IN_PLACE, or None if it cannot be cached."""
    if func._schema.is_mutable:
        return IN_PLACE if result is args[0] and torch.Tag.inplace_view not in func.tags else None
    if func.is_view or not _is_ordinary(result) or result.untyped_storage().nbytes() != result.nbytes:
        return None
    is_new = all(tensor.untyped_storage() is not result.untyped_storage() for tensor in tensors_in(args))
    return _form(result) if is_new else None


def _is_ordinary(value: Any) -> bool:
    is_fake = type(value) is FakeTensor and value.constant is None and value.fake_device == CPU
    return is_fake and value.layout == torch.strided and not value.is_complex()


def _form(value: Any) -> Any:
    """Converts an argument to a cache key. Returns None for an unusual argument, which is left to torch's dispatch."""
    if isinstance(value, PLAIN):
        return type(value), value
    if isinstance(value, list | tuple):
        forms = tuple(map(_form, value))
        return None if None in forms else forms
    return (value.shape, value.stride(), value.dtype) if _is_ordinary(value) else None


class AsOnGpu(TorchFunctionMode):
    """Makes a CPU trace save the same tensors for the backward pass as a GPU's kernels and autocast would."""

    IN_FP32 = frozenset({F.layer_norm, F.group_norm, F.softmax, F.log_softmax, torch.softmax, Tensor.softmax})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Keep this mode on in backward, for recomputed blocks. Given tensors, not graph edges, torch would turn it off.
        if func is torch.autograd.backward:
            with self:
                return func([get_gradient_edge(tensor) for tensor in args[0]], **kwargs)
        # With dropout, the CPU's attention takes quadratic memory and a GPU's does not, so turn dropout off.
        if func is F.scaled_dot_product_attention:
            named = dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False))
            args, kwargs = args[:3], kwargs | named | {"dropout_p": 0.0}
            if kwargs.get("enable_gqa") and args[0].dtype == torch.float32:  # no fp32 GQA on a GPU, so repeat K and V
                args = (args[0], *(part.repeat_interleave(args[0].shape[1] // part.shape[1], 1) for part in args[1:]))
        elif func is F.multi_head_attention_forward and not kwargs["need_weights"]:
            args = (*args[:10], 0.0, *args[11:])
        elif func in (F.rms_norm, torch.rms_norm) and not torch.is_autocast_enabled("cpu"):
            # rms_norm is one kernel on a GPU but several on the CPU. Only costs matter here, so layer_norm stands in.
            return F.layer_norm(args[0], args[1], kwargs.get("weight", *args[2:3]))
        elif func in self.IN_FP32 and torch.is_autocast_enabled("cpu"):
            args, kwargs = map_tensors((args, kwargs), Tensor.float)
        return func(*args, **kwargs)


class Unfiltered(TorchDispatchMode):
    """Lets boolean masks index fake tensors, which have no values, by assuming that x[mask] selects every element."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.nonzero.default:
            return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.long)
        if func is aten.masked_select.default:
            return args[0].new_empty(torch.broadcast_shapes(args[0].shape, args[1].shape).numel())
        if func is aten.index.Tensor:
            indices = []
            for index in args[1]:
                if index is not None and index.dtype == torch.bool:  # replace a mask by one index tensor per axis
                    indices += [index.new_empty(index.numel(), dtype=torch.long)] * index.ndim
                else:
                    indices.append(index)
            return func(args[0], indices)
        return func(*args, **kwargs or {})


# Memory


def workspace(func: Any, args: Any, kwargs: dict[str, Any], made: float, on_gpu: bool) -> float:
    """Returns the temporary bytes that an operation needs while it runs, on top of the `made` bytes of its result."""
    op = func.overloadpacket
    if op in CONVOLUTIONS:  # the convolution library works on reordered copies of the operands
        return args[0].nbytes + max(made, 0)
    if func.name() == QUANTIZED_PRODUCT:  # the dequantized weight, and two fp32 copies of its scales
        return math.prod(args[2]) * (args[0].itemsize + 8 / args[4])
    if func is aten.exp.out and not on_gpu and kwargs["out"].dtype != args[0].dtype:
        return args[0].nbytes  # a CPU computes into an fp32 temporary, then rounds it to 16 bits
    if op is aten.mkldnn_rnn_layer_backward:  # the gradients of the LSTM's four gates
        return 4 * args[7].nbytes
    if op is FUSED_ENCODER_LAYER:
        feed_forward = 2 * args[0].nbytes * (1 + len(args[14]) / args[1])
        return max(feed_forward, _fused_attention(args[0], args[2], args[18:19], on_gpu))
    if op is FUSED_MULTI_HEAD:
        return _fused_attention(args[0], args[4], args[9:10], on_gpu)
    return 0


def _fused_attention(tokens: Tensor, heads: int, masks: list[Tensor | None], on_gpu: bool) -> float:
    """Returns the temporary bytes of the eval-mode fast path of torch's Transformer layers, with its score matrix."""
    rows, length, _ = tokens.shape
    bytes_per_score = 0 if on_gpu else tokens.itemsize
    if any(mask is not None for mask in masks):  # with a mask, torch stores the scores, their softmax and the mask
        bytes_per_score = 2 * tokens.itemsize + 2
    return rows * heads * length**2 * bytes_per_score + 4 * tokens.nbytes


# Work


@dataclass(frozen=True)
class Work:
    flops: float = 0
    kernels: float = 0
    traffic: float = 0  # bytes that memory-bound operations read and write
    offloaded: float = 0  # bytes of activations that are copied to host RAM
    offloads: float = 0  # the number of tensors that go to host RAM
    attention_flops: float = 0  # the part of `flops` that attention kernels do
    convolution_flops: float = 0  # the part of `flops` that convolutions do


def work_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work:
    """Counts the FLOPs, kernel launches and memory traffic of one operation, which must not be a view."""
    op = func.overloadpacket
    if op in ALLOCATIONS or op is aten._unsafe_view or torch.Tag.inplace_view in func.tags:
        return Work()
    if func.name() == TO_HOST:
        return Work(kernels=1, offloaded=args[0].nbytes, offloads=1)
    if func.name() == FROM_HOST or func.name() in DEQUANTIZERS:  # speed.py counts their bytes separately
        return Work(kernels=1)
    if func.name() == QUANTIZED_PRODUCT:  # 4 kernels: dequantize the scales, shift them, dequantize the weight, matmul
        return Work(2 * args[0].numel() * args[2][0], kernels=4)
    if op is ATTENTION:
        return _attention(args[:3], causal=any(args[4:5]))
    if op is ATTENTION_BACKWARD:
        return _attention(args[1:4], causal=args[7], passes=2.5)  # the backward pass recomputes the scores
    if op is aten.convolution:
        return _convolution(args[0], args[1], result, transposed=args[6], groups=args[8])
    if op is aten.convolution_backward:  # one pass for the input's gradient, and one for the weight's
        return _convolution(args[1], args[2], args[0], transposed=args[7], groups=args[9], passes=sum(args[10][:2]))
    if flops := _flops(op, args, kwargs, result):
        return Work(flops, kernels=1)
    others, written = _bytes((*args[1:], *kwargs.values())), _bytes(result)
    if op in SCATTERS:
        return Work(kernels=1, traffic=2 * others)
    if op in FILLS:
        return Work(kernels=1, traffic=others + written)
    first = written if op in LOOKUPS else _bytes(args[:1])
    return Work(kernels=1, traffic=first + others + written)


def storage_id(storage: torch.UntypedStorage) -> int:
    """Returns a unique id for a storage. The data pointer would not do, since fake and meta storages have none."""
    return storage._cdata


def _flops(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    if op in PRODUCTS:
        left, right = args[PRODUCTS[op] :][:2]
        return 2 * left.numel() * right.shape[-1]
    if op is aten._grouped_mm:  # if only `left` is 3-D, each of its matrices multiplies just a slice of `right`
        left, right = args[:2]
        return 2 * left.numel() * right.shape[-1] / (len(left) if left.ndim > right.ndim else 1)
    if op in (aten.mkldnn_rnn_layer, aten.mkldnn_rnn_layer_backward):
        forward = 2 * args[0].shape[:-1].numel() * (args[1].numel() + args[2].numel())
        return forward if op is aten.mkldnn_rnn_layer else 2 * forward
    return flop_registry[op](*args, **kwargs, out_val=result) if op in flop_registry else 0


def _attention(operands: list[Tensor], causal: bool, passes: float = 1) -> Work:
    query, key, value = operands
    pairs = query.shape[:-1].numel() * key.shape[-2] / (2 if causal else 1)
    flops = passes * 2 * pairs * (query.shape[-1] + value.shape[-1])
    return Work(flops, kernels=1, attention_flops=flops)


def _convolution(
    inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool, groups: int, passes: int = 1
) -> Work:
    """Counts a convolution's work. torch's FLOP counter is not used: it ignores `groups` in the weight's gradient."""
    flops = passes * 2 * (inputs if transposed else outputs).numel() * weight.shape[1:].numel()
    traffic = inputs.nbytes + outputs.nbytes if groups > 1 else 0  # a grouped convolution is memory-bound
    return Work(flops, kernels=passes, traffic=passes * traffic, convolution_flops=flops)


def _bytes(value: Any) -> int:
    """Sums the bytes of the tensors in `value`. A broadcast tensor counts only as its storage, which is read once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors_in(value))
