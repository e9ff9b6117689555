"""Attention over packed rows, row by row: none sees another, and no pack-sized mask is ever built."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface
from transformers.integrations import sdpa_attention

NAME = "packed_rows"
LEARNED_POSITIONS = {"gpt2", "gpt_bigcode", "opt"}  # not rotary, but they look up position_ids as given


def can_pack(model: Any) -> bool:
    """Whether tokens meet only in attention that we can replace, and positions can start again with each row."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    return (
        # A model that supports FlashAttention passes windows and caps as arguments, and not in a mask.
        model._supports_attention_backend
        and model._supports_flash_attn
        and bool(model._supports_sdpa or getattr(config, "attn_logit_softcapping", None))
        and "position_ids" in inspect.signature(model.forward).parameters
        and bool(getattr(config, "rope_parameters", None) or config.model_type in LEARNED_POSITIONS)
        and layers <= {"full_attention", "sliding_attention"}
        and not any(isinstance(module, nn.Conv1d) for module in model.modules())  # as recurrent layers have
    )


def repeat_heads_in_transformers() -> None:
    """For padded rows. Below capability 8, SDPA takes grouped heads only in its quadratic kernel."""
    if torch.cuda.is_initialized() and torch.cuda.get_device_capability() < (8, 0):
        sdpa_attention.use_gqa_in_sdpa = lambda *args, **kwargs: False


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    row_lengths: tuple[int, ...],
    row_starts: Tensor,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width], and returns [1, tokens, heads, width]."""
    if attention_mask is not None or others.get("position_bias") is not None or others.get("s_aux") is not None:
        raise NotImplementedError("this model's attention needs more than a causal mask")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(query.device.type)) for part in (query, key, value))
    # With their heads repeated, grouped keys can use the memory-efficient kernel, which is all that a V100 has.
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if not (dropout or softcap) and _has_flash(query, value):
        from torch.nn.attention.varlen import varlen_attn

        q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
        longest, window = max(row_lengths), (sliding_window - 1 if sliding_window else -1, 0)
        attended: Any = varlen_attn(
            q, k, v, row_starts, row_starts, longest, longest, scale=scaling, window_size=window
        )
        return attended[None], None
    rows = zip(*(part.split(row_lengths, dim=2) for part in (query, key, value)), strict=True)
    each = [_attend(q, k, v, dropout, scaling, sliding_window, softcap).transpose(1, 2) for q, k, v in rows]
    return torch.cat(each, dim=1), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    scale: float | None,
    window: int | None,
    cap: float | None,
) -> Tensor:
    length = query.shape[2]
    if not cap and (window or length) >= length:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, scale=scale)
    seen = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - (window or length))
    if not cap:
        return F.scaled_dot_product_attention(query, key, value, seen, dropout, scale=scale)
    scores = cap * torch.tanh(query @ key.mT * ((scale or query.shape[-1] ** -0.5) / cap))
    return F.dropout(scores.masked_fill(~seen, -torch.inf).softmax(-1).to(value.dtype), dropout) @ value


def _has_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    fits = query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 192
    return query.is_cuda and fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


AttentionInterface.register(NAME, packed_attention)
