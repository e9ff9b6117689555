"""The patches of transformers, and the private names of it and of peft, that this task needs."""

from typing import Any

import torch
from torch import nn
from transformers.integrations import sdpa_attention


def attention_of(config: Any) -> str:
    """transformers has a public way to set a model's attention, and none to read it."""
    return config._attn_implementation


def choose_kernels(config: Any, attention: str | None, experts: str | None = None) -> None:
    """For a model that is yet to be built from `config` by its own class, which takes no such arguments."""
    config._attn_implementation = attention
    if experts:
        config._experts_implementation = experts


def repeat_heads_in_transformers() -> None:
    """For padded rows. Below capability 8, SDPA takes grouped heads only in its quadratic kernel."""
    if torch.cuda.is_initialized() and torch.cuda.get_device_capability() < (8, 0):
        sdpa_attention.use_gqa_in_sdpa = lambda *args, **kwargs: False


def alternatives(layer: Any) -> list[nn.Module]:
    """The layers, one of which does all the work of `layer`. peft's `modules_to_save` hands a call on as it is."""
    if hasattr(layer, "modules_to_save"):
        return [layer.original_module, *layer.modules_to_save.values()]
    return [layer]
