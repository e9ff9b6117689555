"""Faster forms of RMSNorm and of LoRA, with fewer passes over a GPU's memory than the libraries' code makes."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.core.config import Settings
from trainer.core.objective import Objective
from trainer.core.task import Task
from trainer.core.torch_utils import whole_shape, wrap_forward

LORA_LAYERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")  # by name: peft is slow to import
MODULE_INTERNALS = vars(nn.Module()).keys()
_is_plain: dict[Any, bool] = {}  # whether a norm equals F.rms_norm, cached by its class, shape and attributes


def fused_objective(task: Task, model: nn.Module, settings: Settings, device: torch.device) -> Objective:
    """Swaps in the faster RMSNorm and LoRA, and returns the Objective. Both `fit` and the planner's traces use it."""
    for module in model.modules():
        fuse_rms_norm(module)
        if settings.zero_stage < 3:  # fused LoRA never calls lora_B, so ZeRO-3 would not gather its weight
            fuse_lora(module)
    return Objective(task, model, settings, device)


def fuse_rms_norm(module: Any) -> None:
    """Replaces an RMSNorm's forward, eight fp32 operations in transformers, by torch's single kernel if they agree."""
    if "RMSNorm" not in type(module).__name__ or "forward" in vars(module):
        return
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if eps is None or module.state_dict().keys() != {"weight"} or list(module.children()):
        return
    attributes = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
    key = type(module), whole_shape(module.weight), repr(attributes)
    if key not in _is_plain:
        with ThreadPoolExecutor(1) as thread:  # a new thread runs outside the planner's fake-tensor mode
            _is_plain[key] = thread.submit(_equals_torchs, module, eps).result()
    if _is_plain[key]:
        wrap_forward(module, partial(_rms_norm, eps))


def _equals_torchs(norm: Any, eps: float) -> bool:
    """Tests whether `norm` equals F.rms_norm. Variants add 1 to the weight, use other axes, or detach the variance."""
    shape, generator = whole_shape(norm.weight), torch.Generator().manual_seed(0)
    weight = torch.randn(shape, generator=generator)
    scales = (eps**0.5, 1, 1000)  # inputs of very different sizes reveal where eps is added
    rows = torch.stack([scale * torch.randn(1, 2, *shape, generator=generator) for scale in scales]).requires_grad_()
    trial = copy.copy(norm)
    vars(trial)["weight"] = weight  # an instance attribute hides the parameter of the same name
    try:
        found, wanted = trial.forward(rows), F.rms_norm(rows, shape, weight, eps)
        (d_found,), (d_wanted,) = (torch.autograd.grad(outputs.sum(), rows) for outputs in (found, wanted))
        return torch.allclose(found, wanted, atol=1e-6) and bool((d_found - d_wanted).norm() < 1e-4 * d_wanted.norm())
    except Exception:  # this norm takes other arguments, or another input shape
        return False


def _rms_norm(eps: float, norm: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or args[0].dtype != norm.weight.dtype:
        return forward(*args, **kwargs)
    with torch.autocast(args[0].device.type, enabled=False):  # the kernel already accumulates in fp32
        return F.rms_norm(args[0], norm.weight.shape, norm.weight, eps)


def fuse_lora(module: nn.Module) -> None:
    """Makes a peft LoRA layer add its adapter into the base output with one addmm_, not a matmul, scale and add."""
    if f"{type(module).__module__}.{type(module).__name__}" in LORA_LAYERS and "forward" not in vars(module):
        wrap_forward(module, _lora)


def _lora(layer: Any, forward: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    is_plain = len(names) == 1 and layer.lora_B[names[0]].bias is None and not layer.lora_variant  # DoRA is a variant
    if not is_plain or layer.disable_adapters or layer.merged or args or kwargs:
        return forward(inputs, *args, **kwargs)
    [name] = names
    rows = inputs.reshape(-1, inputs.shape[-1])  # flatten first: addmm_ on a view would cost a copy in backward
    narrow = layer.lora_A[name](layer.lora_dropout[name](rows)) * layer.scaling[name]
    outputs = layer.base_layer(rows)
    outputs.addmm_(narrow.to(outputs.dtype), layer.lora_B[name].weight.to(outputs.dtype).T)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
