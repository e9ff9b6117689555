"""Collates rows into packed or padded micro-batches, and provides the attention that keeps packed rows apart.

No tokens x tokens mask is built for a whole pack, and nothing synchronizes with the GPU.
"""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import sdpa_attention
from transformers.masking_utils import sdpa_mask

from trainer.tasks.causal_lm.encode import IGNORED

ATTENTION = "packed_rows"  # the name under which `attention` is registered with transformers
FLASH_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # older torch's varlen_attn lacks GQA


class RowLengths:
    """Wraps the row lengths to hide them from torch.compile, which would recompile a block for every new list."""

    def __init__(self, values: list[int]) -> None:
        self.values = values


def collate(rows: list[dict[str, np.ndarray]], packs: bool) -> dict[str, Any]:
    """Packs or pads rows into a micro-batch. Targets are found here, on the CPU, to avoid a GPU sync in the step."""

    def laid_out(parts: list[Any], padding: int) -> Tensor:
        tensors = [torch.as_tensor(part) for part in parts]
        return torch.cat(tensors)[None] if packs else pad_sequence(tensors, batch_first=True, padding_value=padding)

    lengths = [len(row["input_ids"]) for row in rows]
    next_labels = [np.append(row["labels"][1:], IGNORED) for row in rows]
    targets = laid_out(next_labels, IGNORED).flatten()
    target_indices = (targets != IGNORED).nonzero().flatten()
    positions = laid_out([np.arange(length) for length in lengths], 0)
    token_rows = laid_out([np.full(length, number) for number, length in enumerate(lengths)], len(rows))
    inputs: dict[str, Any] = {"input_ids": laid_out([row["input_ids"] for row in rows], 0), "use_cache": False}
    if packs:
        inputs["position_ids"] = positions
        inputs["row_lengths"] = RowLengths(lengths)
        inputs["row_starts"] = torch.tensor([0, *lengths]).cumsum(0).int()
        # Pass the length as an empty tensor's shape, since torch.compile would recompile for each new int.
        inputs["longest_row"] = torch.empty(max(lengths), 0)
    else:
        inputs["attention_mask"] = (token_rows < len(rows)).long()
    return {
        "inputs": inputs,
        "target_indices": target_indices,
        "targets": targets[target_indices],
        "positions": positions,
        "token_rows": token_rows.flatten(),  # the row that each token is in; for padding, one past the last row
        "terms": torch.tensor([np.count_nonzero(labels != IGNORED) for labels in next_labels]),
    }


def without_mask(inputs: dict[str, Any]) -> dict[str, Any]:
    """Adds a dummy mask so that transformers builds none. Packed rows and right-padded rows need only causality.

    transformers passes a 4D mask on unchanged. Given a 2D mask or none, it reads tensor values, which is a GPU sync.
    """
    placeholder = torch.ones_like(inputs["input_ids"], dtype=torch.bool)[:, None, None]
    return inputs | {"attention_mask": placeholder, "unmasked": True}


def attention(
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
    """Attends within each row: [batch, heads, tokens, dim] in, [batch, tokens, heads, dim] out. A pack has batch 1."""
    if unmasked and attention_mask.shape[1:3] != (1, 1):
        raise NotImplementedError("this model's attention needs more than a causal mask")
    if row_lengths is None and not (unmasked or softcap):
        return sdpa_attention.sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, **others
        )
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(query.device.type)) for part in (query, key, value))
    if row_lengths is None:
        mask = _window_mask(query, key, sliding_window) if unmasked else attention_mask
        return _attend(query, key, value, mask, dropout, scaling, softcap), None
    if dropout or softcap or not (_has_flash(query.device) and _suits_flash(query, value)):
        return _row_by_row(query, key, value, row_lengths, sliding_window, dropout, scaling, softcap), None

    # FlashAttention's variable-length kernel handles the whole pack in one call.
    options: dict[str, Any] = {"scale": scaling, "window_size": (sliding_window - 1 if sliding_window else -1, 0)}
    if FLASH_TAKES_GROUPS:
        options["enable_gqa"] = True
    else:
        key, value = _repeat_heads(query, key, value)
    query, key, value = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    starts, longest = others["row_starts"], others["longest_row"].shape[0]
    attended: Any = varlen_attn(query, key, value, starts, starts, longest, longest, **options)
    return attended[None], None


@torch.compiler.disable
def _row_by_row(query: Tensor, key: Tensor, value: Tensor, lengths: RowLengths, window: Any, *options: Any) -> Tensor:
    rows = zip(*(part.split(lengths.values, dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([_attend(q, k, v, _window_mask(q, k, window), *options) for q, k, v in rows], dim=1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float, scale: Any, cap: Any) -> Tensor:
    """Runs SDPA, or eager attention to soft-cap the scores at `cap`, which SDPA cannot. No `mask` means causal."""
    if cap or mask is not None or not _sdpa_takes_groups(query, value):
        key, value = _repeat_heads(query, key, value)
    if not cap:
        options: dict[str, Any] = {"is_causal": mask is None, "enable_gqa": query.shape[1] != key.shape[1]}
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale, **options).transpose(1, 2)
    scores = cap * torch.tanh(query @ key.mT * ((scale or query.shape[-1] ** -0.5) / cap))
    scores = scores.masked_fill(~(_causal_mask(query, key) if mask is None else mask), torch.finfo(scores.dtype).min)
    return (F.dropout(scores.softmax(-1).to(value.dtype), dropout) @ value).transpose(1, 2)


def _window_mask(query: Tensor, key: Tensor, window: int | None) -> Tensor | None:
    return _causal_mask(query, key).triu(1 - window) if window and window < query.shape[2] else None


def _causal_mask(query: Tensor, key: Tensor) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    return torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)


def _repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    repeats = query.shape[1] // key.shape[1]
    return (key, value) if repeats == 1 else (key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1))


def _sdpa_takes_groups(query: Tensor, value: Tensor) -> bool:
    """Whether SDPA can run GQA without repeating the KV heads. On a GPU that needs FlashAttention (not on a V100)."""
    if not query.is_cpu:
        return _has_flash(query.device) and _suits_flash(query, value)
    if query.dtype == torch.bfloat16:  # the planner traces GPU runs on the CPU, so for bf16 answer as a GPU would
        return FLASH_TAKES_GROUPS and _suits_flash(query, value)
    return query.dtype == torch.float32


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 192


def _has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8


def _build_mask(**arguments: Any) -> Tensor | None:
    """Builds the mask for calls that are not `unmasked`. It skips transformers' padding check, which is a GPU sync."""
    if arguments.get("attention_mask") is not None:
        arguments["allow_is_causal_skip"] = False
    return sdpa_mask(**arguments)


AttentionInterface.register(ATTENTION, attention)
AttentionMaskInterface.register(ATTENTION, _build_mask)


def set_attention(model: Any, name: str) -> None:
    """Sets the attention implementation of the text model only, since a vision or audio encoder may not support it."""
    is_multimodal = "text_config" in model.config.sub_configs
    model.set_attn_implementation({"": name, "text_config": name} if is_multimodal else name)


def repeat_heads_in_transformers() -> None:
    """Makes transformers repeat KV heads below compute capability 8, where SDPA's GQA takes quadratic memory."""
    if torch.cuda.is_initialized() and torch.cuda.get_device_capability() < (8, 0):
        sdpa_attention.use_gqa_in_sdpa = lambda *args, **kwargs: False


def rotate_by_row(model: Any) -> None:
    """Makes length-dependent rotary embeddings (RoPE) use each row's own length, not the micro-batch's longest."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind == "dynamic":  # no row is long enough to need rescaling, so skip dynamic RoPE's check, a GPU sync
            module.rope_type = "default"
        if kind == "longrope" and not hasattr(module, "goes_by_rows"):
            module.register_forward_hook(_longrope_by_row, with_kwargs=True)
            module.goes_by_rows = True


def _longrope_by_row(module: Any, args: Any, kwargs: Any, long: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Picks LongRoPE's long or short factors per row. transformers uses the long ones for all if any row is long."""
    positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    original = module.config.rope_parameters["original_max_position_embeddings"]
    short = module.forward(args[0], positions.clamp(max=original - 1))
    rows = (positions == 0).cumsum(-1)
    last = positions.new_zeros(len(rows), rows.shape[1] + 1).scatter_reduce(1, rows, positions, "amax").gather(1, rows)
    return tuple(torch.where((last >= original)[..., None], *pair) for pair in zip(long, short, strict=True))
