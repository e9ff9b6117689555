"""Attention over packed rows. No row sees another, no pack-sized mask is built, and nothing waits for the GPU."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import sdpa_attention
from transformers.masking_utils import sdpa_mask

NAME = "packed_rows"
TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters


class RowLengths:
    """Hides the lengths from torch.compile, which would compile a block again for each tuple of them."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.values = list(lengths)


def pack_inputs(lengths: Sequence[int]) -> dict[str, Any]:
    """What the attention needs to tell apart rows that are laid end to end."""
    return {
        "row_lengths": RowLengths(lengths),
        "row_starts": torch.tensor([0, *lengths]).cumsum(0).int(),
        "longest_row": torch.empty(max(lengths), 0),  # a size, unlike an int, does not make torch.compile recompile
    }


def unmasked(inputs: dict[str, Any]) -> dict[str, Any]:
    """Skips building a mask, for rows that are packed, or padded at their ends where no token sees the padding.

    transformers passes a 4D mask on as it is. Given a 2D one or none, it reads values, and so waits for the GPU.
    """
    placeholder = torch.ones_like(inputs["input_ids"], dtype=torch.bool)[:, None, None]
    return inputs | {"attention_mask": placeholder, "unmasked": True}


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    unmasked: bool = False,
    row_lengths: RowLengths | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, width], and returns [batch, tokens, heads, width]. A pack is a batch of one."""
    if unmasked and attention_mask.shape[1:3] != (1, 1):
        raise NotImplementedError("this model's attention needs more than a causal mask")
    if row_lengths is None and not (unmasked or softcap):
        return sdpa_attention.sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, **others
        )
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(query.device.type)) for part in (query, key, value))
    if row_lengths is None:
        seen = _window(query, key, sliding_window) if unmasked else attention_mask
        return _attend(query, key, value, seen, dropout, scaling, softcap), None
    if dropout or softcap or not (_has_flash(query.device) and _suits_flash(query, value)):
        return _row_by_row(query, key, value, row_lengths, sliding_window, dropout, scaling, softcap), None
    return _varlen(query, key, value, others["row_starts"], others["longest_row"], sliding_window, scaling), None


def _varlen(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: Tensor, window: int | None, scale: float | None
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if TAKES_GROUPS:
        options["enable_gqa"] = True
    else:
        key, value = _repeated(query, key, value)
    q, k, v = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    attended: Any = varlen_attn(q, k, v, starts, starts, longest.shape[0], longest.shape[0], **options)
    return attended[None]


@torch.compiler.disable
def _row_by_row(
    query: Tensor, key: Tensor, value: Tensor, lengths: RowLengths, window: int | None, *options: Any
) -> Tensor:
    rows = zip(*(part.split(lengths.values, dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([_attend(q, k, v, _window(q, k, window), *options) for q, k, v in rows], dim=1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor | None,
    dropout: float,
    scale: float | None,
    cap: float | None,
) -> Tensor:
    """`seen` says which keys each query sees. None is causal."""
    if cap or seen is not None or not _sdpa_takes_groups(query, value):
        key, value = _repeated(query, key, value)
    if not cap:
        options: dict[str, Any] = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
        return F.scaled_dot_product_attention(query, key, value, seen, dropout, seen is None, **options).transpose(1, 2)
    scores = cap * torch.tanh(query @ key.mT * ((scale or query.shape[-1] ** -0.5) / cap))
    scores = scores.masked_fill(~(_causal(query, key) if seen is None else seen), torch.finfo(scores.dtype).min)
    return (F.dropout(scores.softmax(-1).to(value.dtype), dropout) @ value).transpose(1, 2)


def _window(query: Tensor, key: Tensor, window: int | None) -> Tensor | None:
    return _causal(query, key).triu(1 - window) if window and window < query.shape[2] else None


def _causal(query: Tensor, key: Tensor) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    return torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)


def _repeated(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    repeats = query.shape[1] // key.shape[1]
    return (key, value) if repeats == 1 else (key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1))


def _sdpa_takes_groups(query: Tensor, value: Tensor) -> bool:
    """Whether SDPA takes grouped key and value heads as they are.

    On a GPU only flash does. The memory-efficient kernel, which is all that a V100 has, needs them repeated.
    """
    if query.is_cpu:  # the planner traces GPU runs on the CPU, so in 16 bits, repeat the heads if a GPU might
        return query.dtype == torch.float32 or (
            query.dtype == torch.bfloat16 and TAKES_GROUPS and _suits_flash(query, value)
        )
    return _has_flash(query.device) and _suits_flash(query, value)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 192


def _has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8


def _mask(**arguments: Any) -> Tensor | None:
    """The mask for calls that are not `unmasked`. It skips the check for padding, which would wait for the GPU."""
    if arguments.get("attention_mask") is not None:
        arguments["allow_is_causal_skip"] = False
    return sdpa_mask(**arguments)


AttentionInterface.register(NAME, packed_attention)
AttentionMaskInterface.register(NAME, _mask)
