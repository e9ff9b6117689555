"""Mixed precision: the dtype of each of a model's tensors, and what its layers need in order to run in it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainer.core import terminal
from trainer.core.config import Settings
from trainer.core.task import Task
from trainer.core.torch_utils import wrap_forward

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)
# Autocast does not always cast these layers' inputs, and their kernels refuse fp32 inputs with 16-bit weights.
UNCAST = (nn.RNNBase, nn.Bilinear, nn.EmbeddingBag, nn.AdaptiveLogSoftmaxWithLoss)


def weight_dtype(settings: Settings) -> torch.dtype:
    """Returns the trainable weights' dtype. Without `half_weights` it is fp32, and there are no separate masters."""
    return DTYPES[settings.precision] if settings.half_weights else torch.float32


def narrowed(dtype: torch.dtype) -> torch.dtype:
    return {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(dtype, dtype)


def held_as(parameter: Tensor, settings: Settings, task: Task) -> torch.dtype:
    """Returns the dtype in which this parameter is stored during training."""
    if not parameter.is_floating_point():
        return narrowed(parameter.dtype)
    if parameter.requires_grad:
        return weight_dtype(settings)
    if stays_in_fp32(parameter, task) and settings.zero_stage < 3:  # under ZeRO-3, a task cannot change a weight
        return torch.float32
    # A frozen matrix can be held in 16 bits: it is never updated, and autocast would round it anyway.
    return DTYPES[settings.precision] if parameter.ndim >= 2 else weight_dtype(settings)


def stays_in_fp32(frozen: Tensor, task: Task) -> bool:
    """Whether a frozen weight is held in fp32 under mixed precision, because the task may go on changing it.

    A moving average, as in MoCo, would lose its small updates in 16 bits.
    """
    if not task.saves_frozen:
        return False
    was_built_in_fp32 = frozen.dtype in (torch.float32, torch.float64)
    return task.has_after_step or (was_built_in_fp32 and not task.static_graph)


def place_parameters(model: nn.Module, settings: Settings, device: torch.device, task: Task) -> None:
    """Casts the parameters and moves them to the GPU, one by one, so that no second whole copy ever exists."""
    for parameter in model.parameters():
        dtype, layout = held_as(parameter, settings, task), torch.contiguous_format
        # Always copy a CPU tensor, since it may be memory-mapped from a file, or still held by `unrounded_weights`.
        parameter.data = parameter.data.to(device, dtype, copy=parameter.is_cpu, memory_format=layout)
    for layer in quantized_layers(model):
        layer.quant_state.to(device)


def place_buffers(model: nn.Module, settings: Settings, device: torch.device) -> None:
    """Moves the buffers to the GPU. They keep their dtype, except that a 64-bit model's are cast to 32 bits."""
    wide = any(p.dtype in (torch.float64, torch.complex128) for p in model.parameters())
    if wide:
        terminal.warn(f"The model has 64-bit weights, but it trains in {settings.precision}, with fp32 masters.")
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, narrowed(buffer.dtype) if wide else None))


def unrounded_weights(trainable: dict[str, nn.Parameter], settings: Settings) -> dict[str, Tensor]:
    """Returns the loaded weights that a cast to 16 bits would round, so that the masters can start from them."""
    if not settings.half_weights:
        return {}
    half = weight_dtype(settings)
    return {name: p.data for name, p in trainable.items() if p.is_floating_point() and p.dtype != half}


def adapt_layers(model: nn.Module, settings: Settings) -> None:
    """Patches the layers that would fail with 16-bit or 4-bit weights, one-row micro-batches or sparse gradients."""
    for module in model.modules():
        if settings.half_weights and isinstance(module, NORMS):
            wrap_forward(module, _accept_any_dtype)
        if settings.half_weights and isinstance(module, UNCAST):
            module.register_forward_pre_hook(_cast_inputs_to_weights, with_kwargs=True)
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            wrap_forward(module, _accept_one_value)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # AdamW's update is dense, and DDP would expect a sparse gradient
    compute_4_bit_in(model, DTYPES[settings.precision])


def _cast_inputs_to_weights(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    dtype = next(layer.parameters()).dtype
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))


def _accept_one_value(norm: nn.Module, forward: Callable[..., Tensor], inputs: Tensor) -> Tensor:
    """Runs BatchNorm in eval mode if the input has one value per channel, which training mode refuses."""
    training = norm.training
    norm.training = training and inputs.numel() > inputs.shape[1]
    try:
        return forward(inputs)
    finally:
        norm.training = training


def _accept_any_dtype(norm: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a norm layer that has 16-bit weights, casting them to fp32 if its input or statistics may be fp32."""
    plain = type(norm).forward in (nn.LayerNorm.forward, nn.GroupNorm.forward)
    if plain and args and getattr(norm.weight, "dtype", None) == args[0].dtype:
        # The kernel already accumulates in fp32. On a GPU, autocast would needlessly upcast weights, input and output.
        with torch.autocast(args[0].device.type, enabled=False):
            return forward(*args, **kwargs)
    weights = {name: weight.float() for name, weight in norm.named_parameters(recurse=False)}
    vars(norm).update(weights)  # an instance attribute hides the parameter of the same name
    try:
        return forward(*args, **kwargs)
    finally:
        for name in weights:
            del vars(norm)[name]


def quantized_layers(model: nn.Module) -> list[Any]:
    """Returns the model's bitsandbytes 4-bit layers."""
    return [module for module in model.modules() if getattr(module, "quant_state", None) is not None]


def compute_4_bit_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Makes the 4-bit layers dequantize their weights to `dtype`, and multiply in that dtype."""
    for layer in quantized_layers(model):
        if layer.weight.dtype != torch.uint8:  # the packed bits may be stored as floats, which a cast would corrupt
            layer.weight.data = layer.weight.data.view(torch.uint8).view(-1, 1)
        layer.quant_state.dtype = dtype
        wrap_forward(layer, _forward_4_bit)


def _forward_4_bit(layer: Any, _: Any, inputs: Tensor) -> Tensor:
    """Computes a 4-bit linear layer in its compute dtype, as nn.Linear would under autocast.

    It replaces bitsandbytes' forward, which casts the bias in place and, on a CPU with bf16 arithmetic, repacks the
    weight at the first evaluation for a kernel that has no backward pass.
    """
    from bitsandbytes import matmul_4bit

    dtype = layer.quant_state.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return matmul_4bit(inputs.to(dtype), layer.weight, layer.quant_state, bias=bias)
