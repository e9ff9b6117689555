"""What torch's own layers need in order to run on any micro-batch, on any engine, and with 16-bit weights."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.config import Settings
from trainer.modeling import fusing, quantized
from trainer.modeling.placement import DTYPES, weight_dtype
from trainer.runtime import cpu_tuning
from trainer.utils.compat import tree_map_only

NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)
# On some device, autocast leaves these an fp32 input beside 16-bit weights, which their kernels refuse.
UNCAST = (nn.RNNBase, nn.Bilinear, nn.EmbeddingBag, nn.AdaptiveLogSoftmaxWithLoss)


def adapt_layers(model: nn.Module, settings: Settings, device: torch.device) -> None:
    for module in model.modules():
        _adapt(module, weight_dtype(settings))
        fusing.fuse_rms_norm(module)
        if settings.zero_stage < 3:  # ZeRO-3 gathers a weight only when its own module is called
            fusing.fuse_lora(module)
    quantized.compute_in(model, DTYPES[settings.precision])
    if device.type == "cpu" and settings.precision == "fp32":
        cpu_tuning.speed_up(model)


def _adapt(module: nn.Module, dtype: torch.dtype) -> None:
    if dtype != torch.float32 and isinstance(module, NORMS):
        _accept_any_width(module)
    if dtype != torch.float32 and isinstance(module, UNCAST):
        _narrow_inputs(module, dtype)
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        _accept_one_value(module)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.sparse = False  # AdamW's update is dense, and DDP would expect a sparse gradient


def _narrow_inputs(module: nn.Module, dtype: torch.dtype) -> None:
    def narrow(_: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))

    module.register_forward_pre_hook(narrow, with_kwargs=True)


def _accept_one_value(norm: nn.Module) -> None:
    """A micro-batch of one row can leave one value a channel, which has no variance. The running one serves."""
    forward = norm.forward

    def accepting(inputs: Tensor) -> Tensor:
        training = norm.training
        norm.training = training and inputs.numel() > inputs.shape[1]
        try:
            return forward(inputs)
        finally:
            norm.training = training

    norm.forward = accepting


def _accept_any_width(norm: nn.Module) -> None:
    """A norm's kernel refuses 16-bit weights beside fp32 statistics or inputs, and takes fp32 ones with any."""
    forward = norm.forward
    plain = type(norm).forward in (nn.LayerNorm.forward, nn.GroupNorm.forward)

    def accepting(*args: Any, **kwargs: Any) -> Any:
        if plain and args and getattr(norm.weight, "dtype", None) == args[0].dtype:
            # The kernel sums in fp32 by itself. A GPU's autocast would widen the weights, the input and the output.
            with torch.autocast(args[0].device.type, enabled=False):
                return forward(*args, **kwargs)
        weights = {name: weight.float() for name, weight in norm.named_parameters(recurse=False)}
        vars(norm).update(weights)  # an instance attribute hides the parameter of the same name
        try:
            return forward(*args, **kwargs)
        finally:
            for name in weights:
                del vars(norm)[name]

    norm.forward = accepting
