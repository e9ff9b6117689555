"""CUDA's fused attention kernels: when each is chosen, what it refuses, and its result, computed in fp32."""

import math

import torch

from tests.simulated_gpu import counts
from tests.simulated_gpu.device import CARD, HALF, require, tensors

aten = torch.ops.aten


def scaled_dot_product_attention(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """CUDA's choice among flash, memory-efficient and math. One operation stands for both fused kernels."""
    require(q.dtype == k.dtype == v.dtype, "Expected query, key, and value to have the same dtype")
    require(all(t.is_cuda for t in tensors((q, k, v, mask))), "Expected query, key, value and mask on the same device")
    kernel = _choose_kernel(q, k, v, mask, dropout, causal, enable_gqa)
    counts.attention[kernel] += 1
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(~mask, -math.inf)
    if dropout or kernel == "math":
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, **options)[0]
    if mask is not None:
        require(mask.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
        mask = mask.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, causal, scale=scale)[0]


def _choose_kernel(q, k, v, mask, dropout, causal, enable_gqa):
    if q.ndim != 4 or any(t.stride(-1) != 1 for t in tensors((q, k, v, mask))):
        return "math"
    ampere, width, grouped = CARD.is_ampere_or_newer, q.shape[-1], q.shape[1] != k.shape[1]
    too_wide_for_backward = q.requires_grad and width > 192 and (dropout or width <= 224)
    if (
        ampere
        and q.dtype in HALF
        and mask is None
        and width == v.shape[-1] <= 256
        and (enable_gqa or not grouped)
        and not (causal and q.shape[2] != k.shape[2])
        and not too_wide_for_backward
    ):
        return "flash"
    multiple = 8 if q.dtype in HALF else 4 if ampere else 1
    if not grouped and (ampere or q.dtype != torch.bfloat16) and width % multiple == v.shape[-1] % multiple == 0:
        return "efficient"
    return "math"


# On [batch, heads, tokens, width]


def efficient(q, k, v, bias, with_log_sum_exp, dropout=0.0, causal=False, *, scale=None):
    out, log_sum_exp = _forward(q, k, v, bias, causal, scale)
    seed, offset = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
    return _tokens_first(out), log_sum_exp, seed, offset


def efficient_backward(grad, q, k, v, bias, out, log_sum_exp, seed, offset, dropout, wanted, causal=False, scale=None):
    *gradients, grad_bias = _backward(grad, q, k, v, bias, causal, scale)
    return *map(_tokens_first, gradients), grad_bias if wanted[3] else None


def _tokens_first(tensor):
    """The layout in which the fused kernels write."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


# On [tokens, heads, width], with rows packed end to end


def varlen(q, k, v, starts, key_starts, longest, longest_key, dropout, causal, debug, **options):
    _require_flash(q, k, v)
    counts.attention["varlen flash"] += 1
    rows = [_forward(*row, None, causal, *_scale_and_window(options)) for row in _rows(starts, longest, q, k, v)]
    outs, log_sum_exps = zip(*rows, strict=True)
    random_state, unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return _packed(outs, like=q), torch.cat(log_sum_exps, 1), random_state, unused, torch.empty(0, dtype=q.dtype)


def varlen_backward(grad, q, k, v, out, lse, starts, key_starts, longest, longest_key, dropout, causal, *_, **options):
    _require_flash(q, k, v)
    require(grad.dtype == q.dtype, "query and dout must have the same dtype")
    rows = [_backward(*row, None, causal, *_scale_and_window(options)) for row in _rows(starts, longest, grad, q, k, v)]
    grad_q, grad_k, grad_v, _ = zip(*rows, strict=True)
    return _packed(grad_q, like=q), _packed(grad_k, like=k), _packed(grad_v, like=v)


def _require_flash(q, k, v):
    require(CARD.is_ampere_or_newer, "FlashAttention only supports Ampere GPUs or newer.")
    require(q.dtype in HALF and q.dtype == k.dtype == v.dtype, "FlashAttention only support fp16 and bf16, all alike")
    width = q.shape[-1]
    require(width == k.shape[-1] == v.shape[-1] <= 256 and width % 8 == 0, "head size must be a multiple of 8, to 256")
    for tensor in (q, k, v):
        require(tensor.stride(-1) == 1, "Input tensor must have contiguous last dimension")
        offsets = (tensor.storage_offset(), *tensor.stride()[:-1])
        require(all(offset % 8 == 0 for offset in offsets), "CUDA error: misaligned address")


def _scale_and_window(options):
    return options.get("scale"), (options.get("window_size_left"), options.get("window_size_right"))


def _rows(starts, longest, *packed):
    """Each row's part of every tensor, as [heads, tokens, width]."""
    require(starts.dtype == torch.int32 and starts.is_contiguous(), "cu_seqlens_q must have dtype int32")
    lengths = starts.diff().tolist()
    require(max(lengths) <= longest and sum(lengths) == len(packed[0]), "cu_seqlens_q does not match the tokens")
    return zip(*(tensor.transpose(0, 1).split(lengths, 1) for tensor in packed), strict=True)


def _packed(rows, like):
    return torch.empty_like(like).copy_(torch.cat(rows, 1).transpose(0, 1))


# The arithmetic, on [..., heads, tokens, width]


def _forward(q, k, v, bias, causal, scale, window=(None, None)):
    scores = _scores(q, k, bias, causal, scale, window)
    return (_weights(scores) @ _for_each_head(v, q)).to(q.dtype), scores.logsumexp(-1)


def _backward(grad, q, k, v, bias, causal, scale, window=(None, None)):
    """The gradients of q, k, v and the bias."""
    weights = _weights(_scores(q, k, bias, causal, scale, window))
    grad, keys, values = grad.float(), _for_each_head(k, q), _for_each_head(v, q)
    grad_scores = weights * (grad @ values.mT - (grad * (weights @ values)).sum(-1, keepdim=True))
    grad_products = grad_scores * (scale or q.shape[-1] ** -0.5)

    def summed_by_group(gradient):
        return gradient.unflatten(-3, (k.shape[-3], -1)).sum(-3)

    grad_k, grad_v = summed_by_group(grad_products.mT @ q.float()), summed_by_group(weights.mT @ grad)
    return [gradient.to(q.dtype) for gradient in (grad_products @ keys, grad_k, grad_v, grad_scores)]


def _scores(q, k, bias, causal, scale, window):
    scores = q.float() @ _for_each_head(k, q).mT * (scale or q.shape[-1] ** -0.5)
    if bias is not None:
        scores = scores + bias.float()
    left, right = (math.inf if side is None or side < 0 else side for side in window)
    behind = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])  # how far each key is behind each query
    return scores.masked_fill((behind > left) | (-behind > (0 if causal else right)), -math.inf)


def _weights(scores):
    return scores.softmax(-1).nan_to_num(0)  # a query that sees no key gets zeros


def _for_each_head(shared, q):
    """Keys or values in fp32, repeated for the query heads that share them."""
    return shared.float().repeat_interleave(q.shape[-3] // shared.shape[-3], -3)
