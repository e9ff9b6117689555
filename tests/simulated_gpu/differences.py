"""Where a CUDA kernel differs from the CPU's: what it refuses, when it makes the host wait, and what it computes."""

import torch
from torch import Tensor

from tests.simulated_gpu import attention
from tests.simulated_gpu.device import CARD, mapped, require, tensors

aten = torch.ops.aten

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "convolution", "convolution_backward", "_grouped_mm"}
INDEXING = {"index", "_index_put_impl_", "index_put_", "index_put"}  # these take their indices from the host too
# The host needs their result, or the size of their result.
READ_BY_THE_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
READ_BY_THE_HOST |= {"_unique2", "unique_consecutive", "unique_dim"}


def check_devices(op, name, args, kwargs, writes):
    """Refuses host tensors, but for a scalar that is only read, and for indices."""
    for tensor in tensors((args, kwargs)):
        is_scalar = tensor.ndim == 0 and not any(tensor is each for each in writes) and not name.startswith("_fused")
        is_index = name in INDEXING and tensor is not args[0] and not tensor.is_floating_point()
        if not (tensor.is_cuda or is_scalar or is_index):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {tensor.device} in {op}")


def check_dtypes(name, args):
    if name in PRODUCTS:
        require(_require_one_float_dtype(name, args), f'"{name}_cuda" not implemented for integers')
    if name.startswith("_fused_adam"):
        state = args[:4]
        require(len({t.dtype for t in tensors(state)}) == 1, "params, grads and moments must have the same dtype")
        for of_one_parameter in zip(*state, strict=True):
            layouts = {(t.shape, t.stride()) for t in of_one_parameter}
            require(len(layouts) == 1, "params, grads and moments must have the same layout")


def causes_of_waits(name, args, kwargs):
    if name in READ_BY_THE_HOST or (name == "repeat_interleave" and not kwargs.get("output_size")):
        yield name
    if name in INDEXING:
        yield from ("an index in host memory" for t in tensors(args[1:]) if not t.is_cuda and t.ndim)
        if any(index.dtype == torch.bool for index in tensors(args[1])):
            yield "a boolean index"


def _require_one_float_dtype(name, args):
    found = {tensor.dtype for tensor in tensors(args) if tensor.is_floating_point()}
    require(len(found) <= 1, f"{name}: expected one scalar type, but found {found}")
    return found


# Kernels that the CPU lacks, or has with other rules. They are handed CPU tensors.


def mm_with_dtype(a, b, out_dtype):
    require(a.dtype == b.dtype and a.ndim == b.ndim == 2, "mm: input dtypes must be the same")
    require(a.dtype != torch.bfloat16 or CARD.is_ampere_or_newer, "bf16 with float output needs capability 8.0")
    return (a.float() @ b.float()).to(out_dtype)


def addmm_with_dtype(bias, a, b, out_dtype, *, beta=1, alpha=1, out=None):
    require(bias.dtype in (a.dtype, out_dtype), "addmm: self dtype must be the same as either out_dtype or mat1 dtype")
    result = (beta * bias + alpha * mm_with_dtype(a, b, torch.float32)).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def layer_norm(x, shape, weight, bias, eps):
    """CUDA keeps the statistics in fp32."""
    _require_one_float_dtype("layer_norm", (x, weight, bias))
    out, mean, rstd = aten.native_layer_norm(*mapped(Tensor.float, (x, shape, weight, bias)), eps)
    return out.to(x.dtype), mean, rstd


def layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    _require_one_float_dtype("layer_norm_backward", (grad, x, weight, bias))
    in_fp32 = mapped(Tensor.float, (grad, x, shape, mean, rstd, weight, bias))
    return mapped(lambda gradient: gradient.to(x.dtype), aten.native_layer_norm_backward(*in_fp32, wanted))


def rms_norm(x, shape, weight, eps):
    """One kernel on CUDA, which works in fp32."""
    _require_one_float_dtype("rms_norm", (x, weight))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    rstd = (x.float().square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (x.float() * rstd * (1 if weight is None else weight.float())).to(x.dtype), rstd


def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    normed = x.float() * rstd
    grad_normed = grad.float() * (1 if weight is None else weight.float())
    grad_x = rstd * (grad_normed - normed * (grad_normed * normed).mean(list(range(-len(shape), 0)), keepdim=True))
    grad_weight = (grad.float() * normed).reshape(-1, *shape).sum(0)
    return grad_x.to(x.dtype) if wanted[0] else None, grad_weight.to(x.dtype) if wanted[1] else None


def group_norm(x, *rest):
    """CUDA's has no channels-last path."""
    _require_one_float_dtype("group_norm", (x, *rest))
    return aten.native_group_norm(x.contiguous(), *rest)


def softmax(op):
    """Only CUDA's takes 16 bits and gives fp32."""
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def softmax_backward(op):
    return lambda grad, out, dim, input_dtype: op(grad, out, dim, grad.dtype).to(input_dtype)


def histc(x, *args, **kwargs):
    """Only CUDA's takes integers."""
    return aten.histc(x.float(), *args, **kwargs).to(x.dtype)


KERNELS = {
    "mm.dtype": mm_with_dtype,
    "addmm.dtype": addmm_with_dtype,
    "addmm.dtype_out": addmm_with_dtype,
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "native_group_norm": group_norm,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "_softmax": softmax(aten._softmax),
    "_log_softmax": softmax(aten._log_softmax),
    "_softmax_backward_data": softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": softmax_backward(aten._log_softmax_backward_data),
    "histc": histc,
    "_flash_attention_forward": attention.varlen,
    "_flash_attention_backward": attention.varlen_backward,
    "_scaled_dot_product_efficient_attention": attention.efficient,
    "_scaled_dot_product_efficient_attention_backward": attention.efficient_backward,
}
# One launch on CUDA. The CPU build would take them apart, or look for cuDNN.
UNDIVIDED = {"convolution", "convolution_backward", "_grouped_mm", "_foreach_add_.Scalar", "_foreach_sub_.List"}
