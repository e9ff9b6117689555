"""Frozen linear layers and experts in 4 bits, from bitsandbytes: their sizes, their shapes alone, and their packing."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

BLOCK, SCALE_BLOCK = 64, 256  # how many weights share a scale, and how many scales share a second-level one


def is_quantized(parameter: Tensor) -> bool:
    return getattr(parameter, "quant_state", None) is not None


def element_count(parameter: Any) -> int:
    """The weights that a parameter stands for. A 4-bit one packs two in each element."""
    return math.prod(parameter.quant_state.shape) if is_quantized(parameter) else parameter.numel()


def stored_bytes(parameter: Any) -> int:
    """A parameter's bytes, including a 4-bit one's scales and lookup tables."""
    return parameter.nbytes + sum(t.nbytes for t in _scales(getattr(parameter, "quant_state", None)))


def values(weight: Any) -> Tensor:
    """A 4-bit weight's values in fp32. A plain weight is quantized first, as `model.quantize` would do."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    if is_quantized(weight):
        packed, state = weight.data, weight.quant_state
    else:
        packed, state = quantize_4bit(weight.contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4")
    state.dtype = torch.float32
    return dequantize_4bit(packed, state)


def loading_device() -> torch.device:
    """The rank's GPU, or else the CPU. A GPU run has started CUDA by the time that the model is built."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def pack(weight: Tensor, layer: nn.Module | None = None) -> Any:
    """The weight in NF4, on the rank's GPU. `layer` is given its scales."""
    from bitsandbytes.nn import Params4bit

    packed: Any = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer)  # type: ignore[arg-type]
    return _packed_shape(packed) if weight.is_meta else packed.to(loading_device())  # moving it quantizes it


def pack_shapes(model: nn.Module) -> None:
    """Gives the 4-bit layers of a meta model the tensors that loading would give them."""
    from bitsandbytes.nn import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            _hold_scales(layer, _packed_shape(layer.weight))


# Mixtures of experts


class FusedWeight(nn.Module):
    """One matrix of every expert of a layer, in 4 bits."""

    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.weight = weight
        _hold_scales(self, weight)


def is_fused(module: nn.Module, weight: Any) -> bool:
    """Whether the module's weight holds a matrix of every expert."""
    shape = weight.quant_state.shape if is_quantized(weight) else weight.shape
    return "Expert" in type(module).__name__ and len(shape) == 3


def fused_weights(model: nn.Module) -> list[tuple[nn.Module, str]]:
    owned = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    return [(module, name) for module, name, weight in owned if is_fused(module, weight)]


def pack_experts(model: nn.Module) -> None:
    """Holds the fused weights in 4 bits. A layer's experts are in 16 bits only while that layer runs."""
    for experts, name in fused_weights(model):
        weight = getattr(experts, name)
        delattr(experts, name)
        experts.add_module(f"{name}_4bit", FusedWeight(weight if is_quantized(weight) else pack(weight.data)))
        experts.forward = partial(_experts_forward, experts)


def _experts_forward(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    from bitsandbytes.functional import dequantize_4bit

    packed: dict[str, Any] = {name: part for name, part in experts.named_children() if isinstance(part, FusedWeight)}
    for name, part in packed.items():
        setattr(experts, name.removesuffix("_4bit"), dequantize_4bit(part.weight.data, part.quant_state))
    try:
        return type(experts).forward(experts, *args, **kwargs)
    finally:
        for name in packed:
            delattr(experts, name.removesuffix("_4bit"))


def _packed_shape(weight: Any) -> Any:
    """Gives a meta Params4bit the packed shape and the scales that quantizing gives a real one."""
    from bitsandbytes.functional import QuantState

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    scales = math.ceil(weight.numel() / BLOCK)
    state = QuantState(empty(scales), weight.shape, empty(16), BLOCK, weight.quant_type, weight.dtype)
    if weight.compress_statistics:
        state.absmax, state.offset, state.nested = empty(scales, dtype=torch.uint8), empty(), True
        outer = empty(math.ceil(scales / SCALE_BLOCK))
        state.state2 = QuantState(outer, code=empty(256), blocksize=SCALE_BLOCK, dtype=torch.float32)
    weight.data = empty(math.ceil(weight.numel() / 2), 1, dtype=torch.uint8)
    vars(state)["as_dict"] = lambda packed: {}  # for state_dict(): packing it would need its values
    weight.bnb_quantized, weight.quant_state = True, state
    return weight


def _hold_scales(layer: Any, weight: Any) -> None:
    layer.quant_state = weight.quant_state
    if weight.is_meta:  # as the layer's own attributes, they are replaced when the planner copies it with fake tensors
        vars(layer).update({f"scales_{number}": tensor for number, tensor in enumerate(_scales(layer.quant_state))})


def _scales(state: Any) -> list[Tensor]:
    if state is None:
        return []
    return [t for t in (state.absmax, state.code, state.offset) if t is not None] + _scales(state.state2)
