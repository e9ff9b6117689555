"""The private names of torch that a trace needs. tests/planner/test_compat.py fails when one of them changes."""

from typing import Any

import torch
from torch import nn

# Fake tensors, dispatch modes and pytrees are documented, but have no public module.
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_all, tree_leaves, tree_map

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "in_kernel_invocation_manager",
    "tree_all",
    "tree_leaves",
    "tree_map",
]

# These private classes are the only common bases of the BatchNorm layers and of the convolutions.
BatchNorm, Convolution = nn.modules.batchnorm._BatchNorm, nn.modules.conv._ConvNd

# A dispatch mode sees these private kernels, and not the public functions that call them.
aten = torch.ops.aten
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward
FUSED_ENCODER_LAYER, FUSED_MULTI_HEAD = aten._transformer_encoder_layer_fwd, aten._native_multi_head_attention
GROUPED_PRODUCT = aten._grouped_mm
UNSAFE_VIEW = aten._unsafe_view


def storage_id(storage: torch.UntypedStorage) -> int:
    """Identifies a storage. A fake or meta one has no data pointer to use for that."""
    return storage._cdata


def mutates(operation: Any) -> bool:
    return operation._schema.is_mutable


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: nn.Module) -> bool:
    """Whether torch.compile(module) or module.compile() was applied."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
