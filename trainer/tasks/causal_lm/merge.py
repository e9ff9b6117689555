"""`export --merge`: a LoRA adapter folded into its base, one layer at a time."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from trainer.core.checkpoint import atomic_folder, spill
from trainer.core.compat import deepspeed_hidden
from trainer.tasks import model_folder, quantized
from trainer.tasks.built_in import Options
from trainer.tasks.causal_lm import vocabulary
from trainer.tasks.causal_lm.adapter import BASE_KEYS
from trainer.tasks.causal_lm.base_model import BaseModel, converting_experts
from trainer.tasks.causal_lm.predict import base_of, is_adapter, with_adapter

handles = is_adapter


@torch.no_grad()
def merge(adapter: Path, folder: Path, options: Options) -> None:
    """Writes the merged model in the adapter's dtype. Each layer is merged in fp32, then moved to disk to save RAM."""
    from peft.tuners.lora import LoraLayer

    dtype = next(iter(load_file(adapter / "adapter_model.safetensors").values())).dtype
    base = base_of(adapter, options)
    with atomic_folder(folder) as draft, TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch:

        def set_aside(tensor: Tensor) -> Tensor:
            return spill([("weight", tensor.to(dtype))], scratch)["weight"]

        def experts_aside(weight: Tensor) -> nn.Parameter:
            values = quantized.values(weight).to(dtype) if base.packs_experts else weight
            return nn.Parameter(spill([("weight", values)], scratch)["weight"])

        with converting_experts(experts_aside):
            model = base.as_stored()
        model = with_adapter(_dequantized(model, base, set_aside) if base.in_4_bits else model, base)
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
        # The adapter's other files hold the stop tokens and the format of the prompts.
        ignored = shutil.ignore_patterns("adapter_*", "README.md", BASE_KEYS, *vocabulary.TOKENIZER_FILES)
        shutil.copytree(adapter, draft, dirs_exist_ok=True, ignore=ignored)
        if base.settings.tokenizer:
            tokenizer = AutoTokenizer.from_pretrained(adapter, trust_remote_code=options.trust_remote_code)
            vocabulary.save_tokenizer(tokenizer, [base.settings.name, str(adapter)], base.settings, draft)


def _dequantized(model: Any, base: BaseModel, set_aside: Callable[[Tensor], Tensor]) -> Any:
    """Plain layers with the values that the 4-bit ones had in training. The 4-bit model is never whole in RAM."""
    with torch.device("meta"):
        names = [name for name, p in base.load(weights=False).named_parameters() if quantized.is_quantized(p)]
    shapes = base.shapes()
    for path in (name.removesuffix(".weight") for name in names if not name.endswith("_4bit.weight")):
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
    """Gives `layer` fp32 copies of its parameters, so that merging does not change a weight that is tied to it."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(parameter.to(torch.float32, copy=True), requires_grad=False))
    return layer
