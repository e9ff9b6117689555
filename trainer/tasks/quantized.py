"""Holds frozen linear layers and experts in 4 bits. bitsandbytes is optional, so it is imported inside functions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trainer.core.precision import quantized_layers

BLOCK = 64  # the number of weights that share one quantization scale
SCALE_BLOCK = 256  # the scales are quantized too, and this many of them share one second-level scale


def is_quantized(parameter: Tensor) -> bool:
    return getattr(parameter, "quant_state", None) is not None


def element_count(parameter: Any) -> int:
    """Returns a parameter's number of weights before packing, since a 4-bit parameter holds two in each byte."""
    return math.prod(parameter.quant_state.shape) if is_quantized(parameter) else parameter.numel()


def stored_bytes(parameter: Any) -> int:
    """A parameter's bytes, including a 4-bit one's scales and lookup tables."""
    return parameter.nbytes + sum(t.nbytes for t in _scales(getattr(parameter, "quant_state", None)))


def _scales(state: Any) -> list[Tensor]:
    if state is None:
        return []
    return [t for t in (state.absmax, state.code, state.offset) if t is not None] + _scales(state.state2)


def values(weight: Any) -> Tensor:
    """Returns a 4-bit weight's values in fp32. A plain weight is quantized first, as `model.quantize` would do."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    if is_quantized(weight):
        packed, state = weight.data, weight.quant_state
    else:
        packed, state = quantize_4bit(weight.contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4")
    state.dtype = torch.float32
    return dequantize_4bit(packed, state)


def loading_device() -> torch.device:
    """Returns the rank's GPU, or else the CPU. A GPU run has initialized CUDA by the time that the model is built."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def pack(weight: Tensor, layer: nn.Module | None = None) -> Any:
    """Quantizes a weight to NF4 on the rank's GPU. If `layer` is given, its `quant_state` is set too."""
    from bitsandbytes.nn import Params4bit

    packed: Any = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer)  # type: ignore[arg-type]
    return _pack_shape(packed) if weight.is_meta else packed.to(loading_device())  # bitsandbytes quantizes in `to`


def pack_linear_layers(model: Any, quantization: Any) -> Any:
    """Replaces the linear layers with 4-bit ones, as `from_pretrained` does. The model may be on the meta device."""
    from transformers.quantizers import AutoHfQuantizer

    before = dict(model.named_modules())
    quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=False)
    quantizer.preprocess_model(model, device_map=None)  # swaps in 4-bit layers, whose weights are set below
    quantizer.postprocess_model(model)
    for path, layer in model.named_modules():
        old = before[path]
        if layer is not old and old.weight.is_meta:
            _hold_scales(layer, _pack_shape(layer.weight))
        elif layer is not old:
            layer.weight, layer.bias = pack(old.weight.data, layer), old.bias
    return model


def fill_randomly(model: Any, quantizes_experts: bool) -> None:
    """Randomly initializes a meta model with 4-bit layers. Each large weight is quantized as soon as it is drawn."""
    layers = quantized_layers(model)
    large = {(layer, "weight"): layer.quant_state.shape for layer in layers}
    if quantizes_experts:
        large |= {(module, name): getattr(module, name).shape for module, name in fused_experts(model)}
    for module in set(model.modules()) - set(layers):
        module.to_empty(device="cpu", recurse=False)
        module._is_hf_initialized = False
    for (module, name), shape in large.items():  # make them meta tensors, so `init_weights` allocates nothing for them
        setattr(module, name, nn.Parameter(torch.empty(shape, device="meta")))
    model.init_weights()
    for (module, name), shape in large.items():
        drawn = torch.randn(shape, device=loading_device()).mul_(shape[-1] ** -0.5)
        setattr(module, name, pack(drawn, module if name == "weight" else None))
    for layer in layers:
        if layer.bias is not None:
            layer.bias = nn.Parameter(torch.zeros(layer.out_features))


def _pack_shape(weight: Any) -> Any:
    """Gives a meta Params4bit the packed shape and the scales that quantizing gives a real one.

    bitsandbytes cannot do this: given a meta tensor, it would cache its lookup table on meta for all later calls.
    """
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
    vars(state)["as_dict"] = lambda packed: {}  # a stub for state_dict(): the real one fails on meta tensors
    weight.bnb_quantized, weight.quant_state = True, state
    return weight


def _hold_scales(layer: Any, weight: Any) -> None:
    layer.quant_state = weight.quant_state
    if weight.is_meta:  # the planner turns a layer's tensor attributes into fake tensors, so add the scales as such
        vars(layer).update({f"scales_{number}": tensor for number, tensor in enumerate(_scales(layer.quant_state))})


# Mixtures of experts. A fused weight is a 3D tensor that stacks one projection's matrices for all of a layer's experts.


def _is_fused(module: nn.Module, weight: Any) -> bool:
    shape = weight.quant_state.shape if is_quantized(weight) else weight.shape
    return "Expert" in type(module).__name__ and len(shape) == 3


def fused_experts(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns (module, parameter name) for every 3D weight that stacks the matrices of a layer's experts."""
    owned = [(module, *named) for module in model.modules() for named in module.named_parameters(recurse=False)]
    return [(module, name) for module, name, weight in owned if _is_fused(module, weight)]


def converting_experts(convert: Callable[[Tensor], Any]) -> Any:
    """A context that applies `convert` to each fused expert weight as it loads, since all may not fit in host RAM."""

    def replace(module: nn.Module, _name: str, weight: Any) -> Any:
        if not (getattr(weight, "_is_hf_initialized", False) and _is_fused(module, weight)):
            return None
        converted = convert(weight.data)
        converted._is_hf_initialized = True  # or transformers would overwrite it with random values
        return converted

    return register_module_parameter_registration_hook(replace)


class FusedWeight(nn.Module):
    """Holds a layer's stacked expert matrices in 4 bits, with a `quant_state` like that of a 4-bit linear layer."""

    def __init__(self, weight: Any) -> None:
        super().__init__()
        self.weight = weight
        _hold_scales(self, weight)


def quantize_experts(model: nn.Module) -> None:
    """Quantizes the fused expert weights to 4 bits. A layer's experts are dequantized only while that layer runs."""
    for experts, name in fused_experts(model):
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
