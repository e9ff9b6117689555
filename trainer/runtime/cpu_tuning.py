"""All the tuning that serves only a CPU: denormals, malloc, and fp32 linear layers through oneDNN."""

import ctypes
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.core.torch_utils import wrap_forward
from trainer.runtime import compat

# oneDNN caches a compiled kernel for each shape, and every packed micro-batch has a new one, so limit the caches.
ENVIRONMENT = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "32"}
# torch uses MKL for linear layers, which leaves AMD's AVX-512 idle.
# Measured: oneDNN is twice as fast as MKL on a Zen 5, and a third slower on a Zen 3, which has no AVX-512.
PAYS = torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
SMALLEST_SIDE = 64  # below this, oneDNN's set-up for each new shape costs more than it gains
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Only the CLI calls this, since it cannot be undone. It must run before any arithmetic starts a thread."""
    torch.set_flush_denormal(True)  # floats under 1e-38 count as zero: Intel's CPUs are slow on them
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # freed memory is reused, which saves page faults in each step
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the largest that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def has_arithmetic(precision: str) -> bool:
    return precision == "fp32" or compat.onednn_supports(precision)


def speed_up(model: nn.Module) -> None:
    for module in model.modules():
        if PAYS and type(module) is nn.Linear and "forward" not in vars(module):
            wrap_forward(module, _forward)


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, for use where no gradient is recorded."""
    if _suits(rows, weight):
        return compat.onednn_linear(rows, weight, bias)
    return F.linear(rows, weight, bias)


def _suits(rows: Tensor, weight: Tensor) -> bool:
    real = type(rows) is Tensor and rows.is_cpu and not torch.compiler.is_compiling()
    fp32 = rows.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return real and fp32 and PAYS and min(rows.shape[:-1].numel(), *weight.shape) >= SMALLEST_SIDE


def _forward(module: nn.Linear, forward: Any, inputs: Tensor) -> Tensor:
    if not _suits(inputs, module.weight):
        return forward(inputs)
    return _Linear.apply(inputs.flatten(0, -2), module.weight, module.bias).unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if for_rows else None,
            product(gradient.T, rows.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def find_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))
