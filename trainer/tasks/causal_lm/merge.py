"""`export --merge`: a LoRA adapter folded into its base, one layer at a time."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.modeling import quantized
from trainer.storage import shards
from trainer.tasks import model_folder
from trainer.tasks.causal_lm import vocabulary
from trainer.tasks.causal_lm.adapter import BASE_KEYS, tokenizer_of
from trainer.tasks.causal_lm.base_model import BaseModel
from trainer.tasks.causal_lm.predict import base_of, is_adapter, with_adapter
from trainer.tasks.exported import Options
from trainer.utils.compat import deepspeed_hidden

handles = is_adapter


@torch.no_grad()
def merge(adapter: Path, folder: Path, options: Options) -> None:
    """In the adapter's dtype, which is its run's precision. Each sum is taken in fp32, and waits in a file."""
    from peft.tuners.lora import LoraLayer

    dtype = next(iter(load_file(adapter / "adapter_model.safetensors").values())).dtype
    base = base_of(adapter, options)
    with shards.atomic_folder(folder) as draft, TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch:

        def set_aside(tensor: Tensor) -> Tensor:
            return shards.spill([("weight", tensor.to(dtype))], scratch)["weight"]

        model = with_adapter(_dequantized(base, set_aside) if base.quantization else base.load(), base)
        for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
            adapted = _in_fp32(layer.get_base_layer())
            layer.merge()
            for parameter in adapted.parameters(recurse=False):
                parameter.data = set_aside(parameter.data)
        for parameter in model.parameters():  # before the new tokens' rows are merged, which takes the base's dtype
            if parameter.is_floating_point() and parameter.dtype != dtype:
                parameter.data = set_aside(parameter.data)
        model = model.merge_and_unload()
        with deepspeed_hidden():
            model_folder.save(model, model.state_dict(), draft, base.settings)
        if tokenizer_of(str(adapter)):
            vocabulary.remove_tokenizer(draft)
        # The tokenizer, the stop tokens and the prompts' format.
        ignored = shutil.ignore_patterns("adapter_*", "README.md", BASE_KEYS)
        shutil.copytree(adapter, draft, dirs_exist_ok=True, ignore=ignored)


def _dequantized(base: BaseModel, set_aside: Callable[[Tensor], Tensor]) -> Any:
    """Plain layers with the values that the 4-bit ones had in training. The 4-bit model is never whole in RAM."""
    with torch.device("meta"):
        names = [name for name, p in base.load(weights=False).named_parameters() if quantized.is_quantized(p)]
    model, shapes = base.as_stored(), base.shapes()
    for path in (name.removesuffix(".weight") for name in names):
        stored, layer = model.get_submodule(path), shapes.get_submodule(path)
        turned = isinstance(layer, Conv1D)  # GPT-2's, whose weight is the transpose of a linear layer's
        values = quantized.values(stored.weight.T if isinstance(stored, Conv1D) else stored.weight)
        layer.weight, layer.bias = nn.Parameter(set_aside(values.T if turned else values)), stored.bias
        model.set_submodule(path, layer)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
        model.is_loaded_in_4bit = False
    return model


def _in_fp32(layer: Any) -> nn.Module:
    """With parameters of its own, so that a sum does not change a weight that was tied to it."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(parameter.to(torch.float32, copy=True), requires_grad=False))
    return layer
