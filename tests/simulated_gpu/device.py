"""The GPU of this process: which kind it is, the variables of device.cpp, and its tensors as host memory."""

import ctypes
import os

import torch
from torch import Tensor

from tests.simulated_gpu.cards import CARDS

CARD = CARDS[os.environ["SIMULATED_GPU"]]
SHAPES_ONLY = os.environ["SIMULATED_GPU_SHAPES_ONLY"] == "1"
CPU = torch.device("cpu")
HALF = (torch.float16, torch.bfloat16)

native = ctypes.CDLL(os.environ["SIMULATED_GPU_LIBRARY"])
allocated_bytes = ctypes.c_int64.in_dll(native, "allocated_bytes")
peak_bytes = ctypes.c_int64.in_dll(native, "peak_bytes")
limit_bytes = ctypes.c_int64.in_dll(native, "limit_bytes")
pinned_bytes = ctypes.c_int64.in_dll(native, "pinned_bytes")
pinned_limit_bytes = ctypes.c_int64.in_dll(native, "pinned_limit_bytes")
count = ctypes.c_int64.in_dll(native, "gpu_count")
index = ctypes.c_int64.in_dll(native, "gpu_index")
ctypes.c_int64.in_dll(native, "shapes_only").value = SHAPES_ONLY

generator = torch.Generator()  # a GPU draws from its own, and leaves the CPU's as it was


def require(condition, message):
    """Refuses as a CUDA kernel does."""
    if not condition:
        raise RuntimeError(message)


def mapped(change, value):
    """`value`, with `change` applied to each tensor in its lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, item) for item in value)
    return value


def tensors(value):
    found = []
    mapped(found.append, value)
    return found


def on_host(tensor):
    """A CPU tensor over the same memory. It does not keep that memory alive."""
    if not tensor.is_cuda:
        return tensor
    own = tensor.untyped_storage()
    if own.nbytes():
        storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), CPU, own.nbytes())
    else:
        storage = torch.UntypedStorage()
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor):
    """A copy on the GPU, which counts as no transfer."""
    if tensor.numel() and 0 in tensor.stride():  # an expanded tensor cannot be written
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    copy = empty_like(tensor, "cuda")
    if tensor.numel():
        on_host(copy).copy_(tensor)
    return copy


def empty_like(tensor, device):
    """With exactly its strides."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
